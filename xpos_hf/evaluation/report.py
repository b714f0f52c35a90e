"""Presenting evaluation results as tables and plots."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from ..hub import cards
from ..hub.evaluation_section import add_results
from ..hub.model_index import Metric, Scores
from ..hub.privacy import USUAL_SPLITS, public_sources
from ..support.plots import Curve, Grid, plot_grids, plot_lines
from .recall import TRIALS
from .resolution import attention_resolution, design_curve
from .retrieval import DEPTHS, mean_and_error

Results = dict[str, Any]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


_TABLES = (
    ("Perplexity by length", "perplexity", "perplexity", ".2f"),
    ("Bits per byte by length", "perplexity", "bits_per_byte", ".3f"),
    ("Attention resolution by length (mean of the attention layers only)", "resolution", "mean", ".4f"),
    ("Recall by distance (fall in loss, nats per token)", "recall", "gain", "z.3f"),
    ("Retrieval by length: share of pass keys right", "retrieval", "pass_keys", ".2f"),
    ("Retrieval by length: loss on repeated passages", "retrieval", "passages", ".2f"),
    ("Retrieval by length: loss on the text itself", "retrieval", "text", ".3f"),
    ("Perplexity of whole documents", "documents", "perplexity", ".2f"),
    ("Perplexity of chats", "replies", "perplexity", ".2f"),
    ("Bits per byte of chats", "replies", "bits_per_byte", ".3f"),
)
_DIFFERENCES = tuple(
    (f"Loss {which}, less the first model's (nats per token, paired)", measure, "difference", "+z.4f")
    for which, measure in (("by length", "perplexity"), ("of whole documents", "documents"), ("of chats", "replies"))
)
_CARD_PLOTS = ("perplexity", "resolution", "recall", "retrieval")


def tables(results: Results, differences: bool = True) -> Iterator[Table]:
    for title, measure, value, style in _TABLES + _DIFFERENCES * differences:
        entries = [x for x in results["models"] if any(value in point for point in x.get(measure, {}).values())]
        keys = sorted({key for entry in entries for key in entry[measure]}, key=lambda key: key.zfill(12))
        rows = [[entry["label"], *(_cell(entry[measure].get(k), value, style) for k in keys)] for entry in entries]
        if value in ("pass_keys", "passages") and results["settings"].get("separately"):
            title += ", each asked on its own"
        if rows:
            yield Table(title, ["Model", *keys], rows)


def _cell(point: dict[str, Any] | None, value: str, style: str) -> str:
    if point is None or value not in point:
        return ""
    figures = point[value], point.get("standard_error" if value == "gain" else f"{value}_error")
    return " ± ".join(
        format(x, each) for x, each in zip(figures, (style, style.lstrip("+")), strict=True) if x is not None
    )


def add_to_card(results: Results, folder: Path) -> None:
    settings = results["settings"]
    used = results["models"][0]["documents_used"]
    [name] = public_sources([settings["data"]])
    split = settings["split"] if name == settings["data"] or settings["split"] in USUAL_SPLITS else None
    data = cards.as_text(name) + (f" ({cards.as_text(split)})" if split else "")
    scored = f"the replies in {used} chat(s)"
    if settings["targets"]:
        scored = f"the first {settings['targets']:,} tokens of {used} document(s)"
    parts = [
        f"Measured with `xpos-hf eval` on {scored} of {data}. "
        "Errors are standard errors: over the documents, or over the trials of recall and retrieval."
    ]
    for table in tables(results, differences=False):  # The first model may be another card's.
        parts.append(f"{table.title}:\n\n{cards.markdown_table(table.header, table.rows)}")
    metrics = [
        Metric(kind, f"{name} {where.format(key)} ({entry['label']})", point[kind])
        for entry in results["models"]
        for measure, where in (("perplexity", "at {} tokens"), ("replies", "of {}"))
        for key, point in entry.get(measure, {}).items()
        for kind, name in (("perplexity", "Perplexity"), ("bits_per_byte", "Bits per byte"))
    ]
    with tempfile.TemporaryDirectory() as scratch:
        draw_plots(results, Path(scratch))
        plots = {name: Path(scratch, f"{name}.png") for name in _CARD_PLOTS}
        figures = {name: plot.read_bytes() for name, plot in plots.items() if plot.exists()}
    add_results(folder, "\n\n".join(parts), figures, [Scores(name, split, metrics)])


def draw_plots(results: Results, folder: Path) -> None:
    if not results["settings"]["targets"]:  # Chats have one figure.
        return
    entries = results["models"]
    configs = [entry["config"] for entry in entries if "config" in entry]
    trained = {config["training_length"]: "training length" for config in configs}
    reaches = {entry["reach"]: "reach" for entry in entries if entry["reach"]}
    used = " or ".join(map(str, sorted({entry["documents_used"] for entry in entries})))
    documents = f"{used} document(s) of {results['settings']['targets']:,} tokens"

    def lines(measure: str, value: str, spread: str) -> list[Curve]:
        return [
            Curve(
                entry["label"],
                [int(key) for key in entry[measure]],
                [point[value] for point in entry[measure].values()],
                [point.get(spread) for point in entry[measure].values()],
                colour=index,
            )
            for index, entry in enumerate(entries)
            if entry.get(measure)
        ]

    def draw(name: str, curves: list[Curve], title: str, x_label: str, y_label: str, **options: Any) -> None:
        if curves:
            options.setdefault("log_x", True)
            options.setdefault("marks", trained)
            options.setdefault("note", f"± one standard error over {documents}")
            plot_lines(folder / f"{name}.png", curves, title=title, x_label=x_label, y_label=y_label, **options)

    length = "Length (tokens)"
    curves = lines("perplexity", "perplexity", "perplexity_error")
    draw("perplexity", curves, "Perplexity by length", length, "Perplexity", log_y=True)
    curves = lines("resolution", "mean", "mean_error")
    draw("resolution", curves, "Attention resolution by length", length, "R, mean of layers")
    draw(
        "recall",
        lines("recall", "gain", "standard_error"),
        "Recall by distance",
        "Tokens between the two copies",
        "Fall in loss (nats per token)",
        marks=reaches | trained,
        note=f"± one standard error over {TRIALS} passages from {documents}",
    )
    for value, quantity in (("pass_keys", "Share of pass keys right"), ("passages", "Loss on repeated passages")):
        note = f"± one standard error over {len(DEPTHS)} planted in each of {documents}"
        draw(value, lines("retrieval", value, f"{value}_error"), quantity, length, quantity, note=note)
    if retrieved := {entry["label"]: entry["retrieval"] for entry in entries if entry.get("retrieval")}:
        plot_retrieval(folder / "retrieval.png", retrieved)
    binned = {"log_x": False, "note": f"± one standard error over each point's positions, in {documents}"}
    by_position = [_loss_by_position(entry, index) for index, entry in enumerate(entries) if entry.get("perplexity")]
    draw("loss_by_position", by_position, "Loss by position", "Position", "Nats per token", **binned)
    in_block = [_loss_in_block(entry, index) for index, entry in enumerate(entries) if _has_borders(entry)]
    title = "Loss by position in the block, from the third block on"
    draw("loss_in_block", in_block, title, "Position in the block", "Nats per token", marks={}, **binned)
    if configs:
        config = configs[0]
        settings = config["head_dim"], config["xpos_gamma"], config["xpos_scale_base"]
        plot_design(folder / "design_curve.png", max(results["settings"]["lengths"]) + 1, *settings, marks=trained)


def plot_retrieval(path: Path, models: dict[str, dict[Any, dict[str, Any]]]) -> None:
    """Plot the retrieval results by depth and length, from each model's results by length."""

    def grid(label: str, field: str) -> Grid:
        texts = {int(length): result[field] for length, result in models[label].items()}
        by_length = [[mean_and_error(trials) for trials in zip(*rows, strict=True)] for rows in texts.values()]
        return Grid(label, [f"{length:,}\nn = {len(rows)}" for length, rows in texts.items()], by_length)

    fields = {"Share of pass keys right": "pass_key_right", "Loss on repeated passages": "passage_loss"}
    panels = {title: [grid(label, field) for label in models] for title, field in fields.items()}
    rows = [f"{depth:.0%}" for depth in DEPTHS]
    plot_grids(path, panels, rows, high_is_good=[True, False], x_label="Length (tokens)", y_label="Depth in the text")


def plot_design(
    path: Path, length: int, head_dim: int, gamma: float, scale_base: float, marks: dict[float, str] | None = None
) -> None:
    curves = []
    for colour, name, base in ((1, "RoPE", None), (0, "xPos", scale_base)):
        curve = design_curve(length, head_dim=head_dim, gamma=gamma, scale_base=base)
        curves.append(
            Curve(f"{name}, R = {attention_resolution(curve):.5f}", range(length), curve.tolist(), None, colour)
        )
    title = f"Design curve: head size {head_dim}, γ = {gamma:g}, scale base {scale_base:g}"
    plot_lines(path, curves, title=title, x_label="Offset (tokens)", y_label="Expected score", marks=marks)


def _longest_curve(entry: dict[str, Any]) -> list[float]:
    return list(entry["perplexity"].values())[-1]["loss_by_position"]


def _has_borders(entry: dict[str, Any]) -> bool:
    config = entry.get("config", {})
    measured = config.get("blockwise") and entry.get("perplexity")
    return bool(measured) and len(_longest_curve(entry)) >= 3 * config["attention_block_size"]


def _loss_by_position(entry: dict[str, Any], colour: int) -> Curve:
    return _smoothed(entry["label"], _longest_curve(entry), 64, colour)


def _loss_in_block(entry: dict[str, Any], colour: int) -> Curve:
    """Average the loss by position within a block, so that any jump at block boundaries stands out from the noise."""
    size = entry["config"]["attention_block_size"]
    losses = _longest_curve(entry)
    return _smoothed(entry["label"], [fmean(losses[2 * size + at :: size]) for at in range(size)], 16, colour)


def _smoothed(label: str, values: list[float], points: int, colour: int) -> Curve:
    step = -(-len(values) // points)
    bins = {at + (step - 1) / 2: values[at : at + step] for at in range(0, len(values), step)}
    errors = [stdev(each) / len(each) ** 0.5 if len(each) > 1 else None for each in bins.values()]
    return Curve(label, list(bins), list(map(fmean, bins.values())), errors, colour)
