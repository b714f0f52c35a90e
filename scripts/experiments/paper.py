"""The paper's comparison of xPos, RoPE and ALiBi at small scale.

    python -m scripts.experiments.paper --data SOURCE --output DIR [--jobs 2] [--set KEY=VALUE ...] [PART ...]

The part `books` trains on the text of --data, and the part `copying` on a task of its own. Every kind of model gets
the same recipe but for the learning rate, and for each seed the same rows in the same order. The same command goes on
where it was stopped. The tables are written to DIR/summary.md, and the plots beside it.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from xpos_hf.data import Corpus
from xpos_hf.errors import InputError
from xpos_hf.evaluation import evaluate, leading_tokens, recall_by_distance
from xpos_hf.hub import cards
from xpos_hf.support.loading import load_for_inference, load_tokenizer
from xpos_hf.support.plots import Curve, plot_lines

from ..measuring import measured_once, workers
from . import copying
from .kinds import ATTENTION, NAMES, recipe_of
from .rates import RATES, tune
from .runs import parser_for_runs, train_once

# For each kind and mask, one result of `evaluate` per seed.
Runs = dict[tuple[str, str], list[dict[str, Any]]]


def recall_by_mask(args: argparse.Namespace, folder: Path, masks: list[str], length: int) -> list[dict[int, Any]]:
    """Over more trials than `evaluate` makes, which are too few to rank models that all copy."""
    sample = leading_tokens(Corpus.open(args.data, split="validation"), load_tokenizer(folder), args.targets)
    distances = [length * sixteenths // 16 for sixteenths in (1, 4, 8, 11, 16, 32)]
    models = (load_for_inference(folder, blockwise=mask == "blockwise") for mask in masks)
    recalls = (recall_by_distance(model, sample, distances, trials=args.trials) for model in models)
    return [{distance: vars(result) for distance, result in recall.items()} for recall in recalls]


def run_one(args: argparse.Namespace, rates: dict[str, float], job: tuple[str, int]) -> dict[str, Any]:
    kind, seed = job
    recipe = recipe_of(args, kind, {"training.learning_rate": rates[kind], "training.seed": seed})
    folder = args.output / f"{kind}-seed{seed}"
    length = recipe.model["training_length"]
    train_once(recipe, args.data, folder)
    masks = ["blockwise", "full"] if kind in ATTENTION else ["blockwise"]

    def measured(name: str, **options: Any) -> list[dict[str, Any]]:
        if not (folder / name / "results.json").exists():
            own_masks = masks if kind in ATTENTION else None
            evaluate(folder, args.data, folder / name, masks=own_masks, progress=False, **options)
        return json.loads((folder / name / "results.json").read_text(encoding="utf-8"))["models"]

    lengths = [length * quarters // 4 for quarters in (1, 2, 4, 8, 16, 32, 64)]
    by_length = measured("by-length", lengths=lengths, targets=args.targets, measures=["perplexity"], update_card=True)
    resolution = measured("resolution", lengths=[length, 2 * length], measures=["resolution"])
    recall = measured_once(folder.with_suffix(".json"), partial(recall_by_mask, args, folder, masks, length))
    return {mask: by_length[at] | resolution[at] | {"recall": recall[at]} for at, mask in enumerate(masks)}


def label(kind: str, mask: str) -> str:
    return f"{NAMES[kind]}, {mask}" if kind in ATTENTION else NAMES[kind]


def statistics(results: list[dict[str, Any]], measure: str, value: str) -> dict[int, tuple[float, float]]:
    """The mean and standard deviation over seeds, by length or distance."""
    columns = {int(key): [result[measure][key][value] for result in results] for key in results[0][measure]}
    return {key: (fmean(values), stdev(values)) for key, values in columns.items()}


def table(runs: Runs, measure: str, value: str, digits: int) -> str:
    rows = {label(*key): statistics(results, measure, value) for key, results in runs.items() if results[0][measure]}
    cells = [[name, *(f"{m:z.{digits}f} ± {s:.{digits}f}" for m, s in row.values())] for name, row in rows.items()]
    return cards.markdown_table(["Model", *next(iter(rows.values()))], cells)


def lines(runs: Runs, measure: str, value: str) -> list[Curve]:
    curves = []
    for (kind, mask), results in runs.items():
        points = {key: point for key, point in statistics(results, measure, value).items() if key > 0}
        means, spreads = zip(*points.values(), strict=True)
        curves.append(Curve(label(kind, mask), list(points), means, spreads, list(NAMES).index(kind), mask == "full"))
    return curves


def report(runs: Runs, output: Path) -> str:
    by_seed = next(iter(runs.values()))
    first = by_seed[0]
    marks = {first["config"]["training_length"]: "training length"}
    note = f"Mean ± standard deviation of {len(by_seed)} seeds, on {first['documents_used']} held-out documents"
    main_runs = {(kind, mask): results for (kind, mask), results in runs.items() if kind in ("xpos", "rope")}
    plot_lines(
        output / "perplexity.png",
        lines(main_runs or runs, "perplexity", "perplexity"),
        title="Perplexity by length",
        note=note,
        x_label="Length (tokens)",
        y_label="Perplexity",
        log_x=True,
        log_y=True,
        marks=marks,
    )
    plot_lines(
        output / "recall.png",
        lines(runs, "recall", "gain"),
        title="Recall by distance",
        note=note,
        x_label="Tokens between the two copies",
        y_label="Fall in loss (nats per token)",
        log_x=True,
        marks=marks,
    )
    tables = {
        "Perplexity by length": table(runs, "perplexity", "perplexity", 1),
        "Attention resolution by length": table(runs, "resolution", "mean", 4),
        "Recall by distance": table(runs, "recall", "gain", 2),
    }
    return "\n".join(f"## {name}\n\n{text}\n" for name, text in tables.items())


def books_part(args: argparse.Namespace, pool: ProcessPoolExecutor) -> str:
    rates, trials = tune(args, pool)
    jobs = [(kind, seed) for seed in range(args.seeds) for kind in args.kinds]
    runs: Runs = {}
    for (kind, _), by_mask in zip(jobs, pool.map(partial(run_one, args, rates), jobs), strict=True):
        for mask, result in by_mask.items():
            runs.setdefault((kind, mask), []).append(result)
    return trials + report(runs, args.output)


def copy_one(args: argparse.Namespace, job: tuple[str, int]) -> dict[str, Any]:
    folder = args.output / "copying-{}-seed{}".format(*job)
    measure = partial(copying.learn_and_recall, *job, args.copying_steps, folder)
    return measured_once(folder.with_suffix(".json"), measure)


def copying_part(args: argparse.Namespace, pool: ProcessPoolExecutor) -> str:
    jobs = [(kind, seed) for seed in range(args.seeds) for kind in copying.KINDS]
    runs: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for (kind, _), result in zip(jobs, pool.map(partial(copy_one, args), jobs), strict=True):
        for count, recall in result["recall"].items():
            runs.setdefault((kind, int(count)), []).append({"recall": recall, "loss": result["loss"]})
    curves = []
    rows = []
    for (kind, count), results in runs.items():
        name = NAMES[kind] + ", look-back" * bool(count)
        points = statistics(results, "recall", "gain")
        means, spreads = zip(*points.values(), strict=True)
        curves.append(Curve(name, list(points), means, spreads, list(NAMES).index(kind), dashed=not count))
        losses = ", ".join(f"{result['loss']:.2f}" for result in results)
        rows.append([name, losses, *(f"{mean:z.1f} ± {spread:.1f}" for mean, spread in points.values())])
    plot_lines(
        args.output / "copying.png",
        curves,
        title="Recall on the copying task",
        note=f"Mean ± standard deviation of {args.seeds} seeds, with {copying.TRIALS} trials each",
        x_label="Tokens between the two copies",
        y_label="Fall in loss (nats per token)",
        log_x=True,
        marks={copying.LENGTH: "training length"},
    )
    return f"## Recall on the copying task\n\n{cards.markdown_table(['Model', 'Training loss', *points], rows)}\n"


PARTS = {"books": books_part, "copying": copying_part}


def main() -> None:
    parser = parser_for_runs(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="books or copying; by default both")
    parser.add_argument("--data", help="as for `xpos-hf train`; it needs a validation split of long documents")
    parser.add_argument("--recipe", default="mini")
    parser.add_argument("--kinds", nargs="+", choices=NAMES, default=ATTENTION)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="to choose from")
    parser.add_argument("--trial-steps", type=int, default=1000, help="with each rate")
    parser.add_argument("--targets", type=int, default=16_384, help="scored in each document")
    parser.add_argument("--trials", type=int, default=256, help="of recall")
    parser.add_argument("--copying-steps", type=int, default=6000)
    args = parser.parse_args()
    parts = args.parts or list(PARTS)
    if set(parts) - PARTS.keys() or ("books" in parts and not args.data):
        parser.error("the parts are books, which needs --data, and copying")
    if args.seeds < 2 or args.jobs < 1:
        parser.error("a spread takes at least 2 seeds, and the work at least 1 job")

    try:
        with workers(args.jobs) as pool:
            summary = "\n".join(PARTS[part](args, pool) for part in parts)
    except InputError as error:
        parser.exit(1, f"Error: {error}\n")
    (args.output / "summary.md").write_text(summary, encoding="utf-8")
    print(summary)


if __name__ == "__main__":
    main()
