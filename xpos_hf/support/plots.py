"""Plots that read well at the width of a README."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from .terminal import printable

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLE: Any = {"font.size": 11, "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


class Line(NamedTuple):
    label: str
    x: Sequence[float]
    y: Sequence[float]
    spread: Sequence[float] | None = None
    colour: int | None = None
    dashed: bool = False


class Grid(NamedTuple):
    label: str
    columns: Sequence[str]
    cells: Sequence[Sequence[tuple[float, float]]]  # For each column and row, a mean and its standard error.


def plot_grids(
    path: Path,
    panels: Mapping[str, Sequence[Grid]],
    rows: Sequence[str],
    *,
    high_is_good: Sequence[bool],
    x_label: str,
    y_label: str,
) -> None:
    """A row of heat maps for each quantity, on one colour scale, in which lighter is better."""
    widths = [len(grid.columns) + 0.6 for grid in next(iter(panels.values()))]
    with rc_context(_STYLE | {"font.size": 9}):
        figure = Figure(figsize=(max(6, 1 + 0.75 * sum(widths)), 3.1 * len(panels)), dpi=110, layout="constrained")
        strips = figure.subfigures(len(panels), squeeze=False)[:, 0]
        for strip, (title, grids), high in zip(strips, panels.items(), high_is_good, strict=True):
            strip.suptitle(f"{title}: mean of n texts ± one standard error", fontsize=11)
            top = max(1.0, *(mean for grid in grids for column in grid.cells for mean, _ in column))
            all_axes = strip.subplots(1, len(grids), width_ratios=widths, sharey=True, squeeze=False)[0]
            for axes, grid in zip(all_axes, grids, strict=True):
                shades = [[mean / top if high else 1 - mean / top for mean, _ in column] for column in grid.cells]
                axes.imshow(list(zip(*shades, strict=True)), cmap="viridis", vmin=0, vmax=1, aspect="auto")
                for x, column in enumerate(grid.cells):
                    for y, (mean, error) in enumerate(column):
                        text = f"{mean:.2f}" + ("" if math.isnan(error) else f"\n± {error:.2f}")
                        axes.text(x, y, text, ha="center", va="center", color="k" if shades[x][y] > 0.55 else "w")
                axes.set_xticks(range(len(grid.columns)), grid.columns)
                axes.set_title(textwrap.fill(printable(grid.label), 8 + 8 * len(grid.columns)), fontsize=10)
            all_axes[0].set_yticks(range(len(rows)), rows)
            all_axes[0].set_ylabel(y_label)
            strip.supxlabel(x_label, fontsize=9)
        figure.savefig(path)


def plot_lines(
    path: Path,
    lines: Sequence[Line],
    *,
    title: str,
    x_label: str,
    y_label: str,
    log_x: bool = False,
    log_y: bool = False,
    marks: Mapping[float, str] | None = None,
) -> None:
    """`marks` are labelled vertical rules, such as the training length."""
    with rc_context(_STYLE):
        figure = Figure(figsize=(8, 4.2 + 0.22 * -(-len(lines) // 3)), dpi=110, layout="constrained")
        axes = figure.subplots()
        handles = []
        for index, line in enumerate(lines):
            colour = _COLOURS[(index if line.colour is None else line.colour) % len(_COLOURS)]
            style: Any = {"color": colour, "linestyle": "--" if line.dashed else "-", "markersize": 4}
            handles += axes.plot(line.x, line.y, marker="o" if len(line.x) <= 24 else None, **style)
            if line.spread is not None:
                low, high = ([y + side * s for y, s in zip(line.y, line.spread, strict=True)] for side in (-1, 1))
                axes.fill_between(line.x, low, high, color=colour, alpha=0.15, linewidth=0)
        for x, label in (marks or {}).items():
            axes.axvline(x, color="grey", linestyle=":", linewidth=1.2)
            place = {"xycoords": ("data", "axes fraction"), "xytext": (4, -2), "textcoords": "offset points"}
            axes.annotate(label, (x, 1), color="dimgrey", verticalalignment="top", fontsize=10, **place)  # type: ignore[arg-type]

        plain = ticker.FuncFormatter(lambda value, _: f"{value:,.10g}")
        if log_x and any(0 in line.x for line in lines):
            axes.set_xscale("symlog", base=2, linthresh=8)
        elif log_x:
            axes.set_xscale("log", base=2)
        if log_y:
            axes.set_yscale("log")
            low_y, high_y = axes.get_ylim()
            narrow = ticker.MaxNLocator(7, steps=[1, 2, 5, 10])
            steps = (1.0,) if high_y > 1000 * low_y else (1.0, 2.0, 5.0)
            axes.yaxis.set_major_locator(narrow if high_y < 6 * low_y else ticker.LogLocator(subs=steps))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
            axes.yaxis.set_major_formatter(plain)
        axes.xaxis.set_major_formatter(plain)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_title(title, loc="left")
        axes.grid(alpha=0.25)

        # Given outright, since matplotlib would hide a label that starts with an underscore.
        labels = ["\u200b" + printable(line.label) for line in lines]
        columns = max(1, min(3, 80 // (max(map(len, labels), default=0) + 6)))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
        figure.savefig(path)


def plot_training(history: Sequence[Mapping[str, float]], path: Path) -> None:
    lines = []
    for key, label in (("loss", "training"), ("eval_loss", "validation")):
        entries = [entry for entry in history if key in entry]
        lines.append(Line(label, [entry["step"] for entry in entries], [entry[key] for entry in entries]))
    plot_lines(path, lines, title="Loss", x_label="Step", y_label="Nats per token")
