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
_MARKERS = "os^Dvxp"

# The y-axis spans at least this share of its values, so that a change of 1% looks like one.
_SMALLEST_SPAN = 0.25

_STYLE: Any = {"font.size": 11, "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


class Curve(NamedTuple):
    label: str
    x: Sequence[float]
    y: Sequence[float]
    spread: Sequence[float | None] | None = None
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
    lines: Sequence[Curve],
    *,
    title: str,
    x_label: str,
    y_label: str,
    log_x: bool = False,
    log_y: bool = False,
    marks: Mapping[float, str] | None = None,
    note: str = "",
) -> None:
    """`marks` are labelled vertical rules, such as the training length, and `note` says what the errors are."""
    with rc_context(_STYLE):
        figure = Figure(figsize=(8, 4.2 + 0.22 * -(-len(lines) // 3)), dpi=110, layout="constrained")
        axes = figure.subplots()
        handles = [_draw(axes, line, index, len(lines)) for index, line in enumerate(lines)]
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
        if (missing := _SMALLEST_SPAN * max(abs(low_y), abs(high_y)) - (high_y - low_y)) > 0:
            axes.set_ylim(low_y - missing / 2, high_y + missing / 2)
        if log_y:
            low_y, high_y = axes.get_ylim()
            narrow = ticker.MaxNLocator(7, steps=[1, 2, 5, 10])
            steps = (1.0,) if high_y > 1000 * low_y else (1.0, 2.0, 5.0)
            axes.yaxis.set_major_locator(narrow if high_y < 6 * low_y else ticker.LogLocator(subs=steps))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
            axes.yaxis.set_major_formatter(plain)
        axes.xaxis.set_major_formatter(plain)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_title(title, loc="left", pad=20 if note else None)
        above = {"xycoords": "axes fraction", "xytext": (0, 6), "textcoords": "offset points"}
        axes.annotate(note, (0, 1), color="dimgrey", fontsize=9.5, **above)  # type: ignore[arg-type]
        axes.grid(alpha=0.25)

        # Given outright, since matplotlib would hide a label that starts with an underscore.
        labels = ["\u200b" + printable(line.label) for line in lines]
        columns = max(1, min(3, 80 // (max(map(len, labels), default=0) + 6)))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
        figure.savefig(path)


def _draw(axes: Any, line: Curve, index: int, count: int) -> Any:
    """Each curve is thinner than those under it and has its own hollow marker, so that none hides another."""
    colour = _COLOURS[(index if line.colour is None else line.colour) % len(_COLOURS)]
    below = (count - 1 - index) / (count - 1) if count > 1 else 0.3
    style = {"color": colour, "linestyle": "--" if line.dashed else "-", "linewidth": 1.2 + 2.2 * below}
    if len(line.x) <= 24:
        style |= {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 5 + 5 * below, "markerfacecolor": "none"}
    if line.spread is not None:
        spread = [math.nan if error is None else error for error in line.spread]
        if len(line.x) <= 24:
            axes.errorbar(line.x, line.y, spread, fmt="none", color=colour, alpha=0.6, lw=1, capsize=3 + 4 * below)
        else:
            low, high = ([y + side * s for y, s in zip(line.y, spread, strict=True)] for side in (-1, 1))
            axes.fill_between(line.x, low, high, color=colour, alpha=0.15, linewidth=0)
    return axes.plot(line.x, line.y, **style)[0]


def plot_training(history: Sequence[Mapping[str, float]], path: Path, sources: Mapping[str, str]) -> None:
    """Where there are several `sources`, it maps each one's name to that of its validation loss."""
    curves = {"eval_loss": "validation"} | {key: f"validation, {name}" for name, key in sources.items()}
    lines = []
    for key, label in ({"loss": "training"} | curves).items():
        points = [(x["step"], x[key], x.get(f"{key}_error")) for x in history if key in x]
        if points:
            lines.append(Curve(label, *zip(*points, strict=True)))  # type: ignore[arg-type]
    last = next((entry for entry in reversed(history) if "eval_rows" in entry), None)
    note = f"Validation: ± one standard error over {last['eval_rows']:,} rows" if last else ""
    plot_lines(path, lines, title="Loss", x_label="Step", y_label="Nats per token", note=note)
