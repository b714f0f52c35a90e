"""`mini-long` on held-out books, against the same run with blocks alone, and with RoPE in the place of xPos.

python -m scripts.experiments.global_layers --data BOOKS --output runs/global --jobs 2
"""

from pathlib import Path
from typing import Any

from xpos_hf.training import Recipe, load_recipe
from xpos_hf.training.recipe.schema import parse_settings

from ..measuring import measured_once, workers
from .recall_study import RecallStudy, print_figures
from .runs import parser_for_runs, train_once

KINDS: dict[str, dict[str, Any]] = {
    "global": {},
    "rope": {"model.position_embedding_type": "rope"},
    "blocks": {"model.global_layers": None},
}
_LOOKBACK_KEYS = 8


def measure(kind: str, folder: Path, data: str, lengths: list[int]) -> dict[str, float]:
    """`lengths` are three, of which the second must fit in some books twice."""
    study = RecallStudy(folder, data, **{"lookback_keys": _LOOKBACK_KEYS} if kind == "look-back" else {})
    short, middle, longest = lengths
    figures = study.pass_keys(middle) | study.rare_word_losses(short)
    if kind == "look-back":
        return study.recall(lengths[:2]) | figures
    perplexity = study.perplexity([short // 64, short // 16, short, middle]) | study.last_perplexity(longest)
    return perplexity | study.recall(lengths) | figures | study.cost_of_other_books(longest) | study.repetition()


def run(kind: str, recipe: Recipe, folder: Path, data: str, lengths: list[int]) -> dict[str, dict[str, float]]:
    train_once(recipe, data, folder)
    kinds = {folder.name: kind} | ({"look-back": "look-back"} if folder.name == "blocks-1" else {})
    return {
        name: measured_once(folder.with_name(f"{name}.json"), lambda x=x: measure(x, folder, data, lengths))  # type: ignore[misc]
        for name, x in kinds.items()
    }


def main() -> None:
    parser = parser_for_runs(__doc__)
    parser.add_argument("--data", required=True, help="books, with a validation split")
    parser.add_argument("--lengths", type=int, nargs=3, default=[8192, 32_768, 131_072])
    names = [f"{kind}-{seed}" for kind in KINDS for seed in (1, 2)]
    parser.add_argument("--runs", nargs="+", choices=names, default=names, help="each is a kind and a seed")
    args = parser.parse_args()
    given = parse_settings(args.set)
    with workers(args.jobs) as pool:
        jobs = []
        for name in args.runs:
            kind, seed = name.split("-")
            recipe = load_recipe("mini-long", given | KINDS[kind] | {"training.seed": int(seed)})
            jobs.append(pool.submit(run, kind, recipe, args.output / name, args.data, args.lengths))
        results = {name: figures for job in jobs for name, figures in job.result().items()}
    print_figures("mini-long", results)


if __name__ == "__main__":
    main()
