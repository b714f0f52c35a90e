"""The paper's comparison of xPos, RoPE and ALiBi at small scale, with retention beside them.

    python -m scripts.experiments.paper --data SOURCE --output DIR [--jobs 2] [--set KEY=VALUE ...] [PART ...]

The part `books` trains on the text of --data, and the part `copying` on a task of its own. Every kind of model gets
the same recipe, and for each seed the same rows in the same order. The same command goes on where it was stopped. The
tables are written to DIR/summary.md, and the plots beside it.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from xpos_hf.errors import InputError
from xpos_hf.evaluation import evaluate
from xpos_hf.hub import cards
from xpos_hf.support.plots import Line, plot_lines
from xpos_hf.training import load_recipe
from xpos_hf.training.recipe import parse_settings

from ..measuring import measured_once, workers
from . import copying
from .runs import parser_for_runs, train_once

NAMES = {"xpos": "xPos", "rope": "RoPE", "alibi": "ALiBi", "retention": "Retention", "mixed": "Mixed"}
SCHEMES = list(NAMES)[:3]

# For each kind and mask, one result of `evaluate` per seed.
Runs = dict[tuple[str, str], list[dict[str, Any]]]


def settings_of(kind: str, layers: int) -> dict[str, Any]:
    if kind in SCHEMES:
        return {} if kind == "xpos" else {"model.position_embedding_type": kind}
    return {"model.retention_layers": list(range(0, layers, 1 if kind == "retention" else 2))}


def run_one(args: argparse.Namespace, job: tuple[str, int]) -> dict[str, Any]:
    kind, seed = job
    given = parse_settings(args.set)
    shape = load_recipe(args.recipe, given).model
    recipe = load_recipe(args.recipe, given | settings_of(kind, shape["num_hidden_layers"]) | {"training.seed": seed})
    folder, length = args.output / f"{kind}-seed{seed}", shape["training_length"]
    train_once(recipe, args.data, folder)

    def measured(name: str, **options: Any) -> list[dict[str, Any]]:
        if not (folder / name / "results.json").exists():
            masks = ["blockwise", "full"] if kind in SCHEMES else None
            evaluate(folder, args.data, folder / name, masks=masks, progress=False, **options)
        return json.loads((folder / name / "results.json").read_text(encoding="utf-8"))["models"]

    lengths = [length * quarters // 4 for quarters in (1, 2, 4, 8, 16, 32, 64)]
    distances = [length * sixteenths // 16 for sixteenths in (0, 1, 4, 8, 16, 32)]
    by_length = measured(
        "by-length", lengths=lengths, distances=distances, measures=["perplexity", "recall"], update_card=True
    )
    resolution = measured("resolution", lengths=[length, 2 * length], measures=["resolution"])
    return {
        mask: first | second for mask, first, second in zip(("blockwise", "full"), by_length, resolution, strict=False)
    }


def label(kind: str, mask: str) -> str:
    return f"{NAMES[kind]}, {mask}" if kind in SCHEMES else NAMES[kind]


def statistics(results: list[dict[str, Any]], measure: str, value: str) -> dict[int, tuple[float, float]]:
    """The mean and standard deviation over seeds, by length or distance."""
    columns = {int(key): [result[measure][key][value] for result in results] for key in results[0][measure]}
    return {key: (fmean(values), stdev(values)) for key, values in columns.items()}


def table(runs: Runs, measure: str, value: str, digits: int) -> str:
    rows = {label(*key): statistics(results, measure, value) for key, results in runs.items() if results[0][measure]}
    cells = [[name, *(f"{m:z.{digits}f} ± {s:.{digits}f}" for m, s in row.values())] for name, row in rows.items()]
    return cards.markdown_table(["Model", *next(iter(rows.values()))], cells)


def lines(runs: Runs, measure: str, value: str) -> list[Line]:
    curves = []
    for (kind, mask), results in runs.items():
        points = {key: point for key, point in statistics(results, measure, value).items() if key > 0}
        means, spreads = zip(*points.values(), strict=True)
        curves.append(Line(label(kind, mask), list(points), means, spreads, list(NAMES).index(kind), mask == "full"))
    return curves


def report(runs: Runs, output: Path) -> str:
    first = runs["xpos", "blockwise"][0]
    marks = {first["config"]["training_length"]: "training length"}
    attention = {key: results for key, results in runs.items() if key[0] in SCHEMES}
    blockwise = {key: results for key, results in runs.items() if key[1] == "blockwise"}
    seeds, documents = len(runs["xpos", "blockwise"]), first["documents_used"]
    note = f"Mean ± standard deviation of {seeds} seeds, on {documents} held-out documents"
    labels: dict[str, Any] = {"title": "Perplexity by length", "x_label": "Length (tokens)", "y_label": "Perplexity"}
    perplexity: Any = partial(plot_lines, log_x=True, log_y=True, marks=marks, note=note, **labels)
    perplexity(output / "perplexity.png", lines(attention, "perplexity", "perplexity"))
    perplexity(output / "retention.png", lines(blockwise, "perplexity", "perplexity"))
    plot_lines(
        output / "recall.png",
        lines(blockwise, "recall", "gain"),
        title="Recall by distance",
        note=note,
        x_label="Tokens between the two copies",
        y_label="Fall in loss (nats per token)",
        log_x=True,
        marks=marks | {first["reach"]: "reach"},
    )
    tables = {
        "Perplexity by length": table(runs, "perplexity", "perplexity", 1),
        "Attention resolution by length": table(runs, "resolution", "mean", 4),
        "Recall by distance": table(runs, "recall", "gain", 3),
    }
    return "\n".join(f"## {name}\n\n{text}\n" for name, text in tables.items())


def books_part(args: argparse.Namespace, pool: ProcessPoolExecutor) -> str:
    jobs = [(kind, seed) for seed in range(args.seeds) for kind in NAMES]
    runs: Runs = {}
    for (kind, _), by_mask in zip(jobs, pool.map(partial(run_one, args), jobs), strict=True):
        for mask, result in by_mask.items():
            runs.setdefault((kind, mask), []).append(result)
    return report(runs, args.output)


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
    curves, rows = [], []
    for (kind, count), results in runs.items():
        name, points = NAMES[kind] + ", look-back" * bool(count), statistics(results, "recall", "gain")
        means, spreads = zip(*points.values(), strict=True)
        curves.append(Line(name, list(points), means, spreads, list(NAMES).index(kind), dashed=not count))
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
    parser.add_argument("--data", help="as for `xpos-hf train`; it needs a validation or test split")
    parser.add_argument("--recipe", default="tiny")
    parser.add_argument("--seeds", type=int, default=3)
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
