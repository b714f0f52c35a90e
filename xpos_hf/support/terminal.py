"""Progress bars and messages, on standard error. Users' text is never read as markup or as control codes."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control codes other than newline and tab."""
    return _CONTROL_CODES.sub(lambda match: ascii(match[0])[1:-1], text)


def print_text(text: str) -> None:
    """Print a model's text to standard output. Control codes are escaped only if that is a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def progress_bar(enabled: bool = True, transient: bool = False) -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, disable=not enabled, transient=transient, redirect_stdout=False)


@contextmanager
def long_task(description: str, total: int, is_long: bool) -> Iterator[Callable[[int], None]]:
    """Yields the function that reports work done. A terminal gets a bar, and a log gets a line."""
    if not is_long or not console.is_terminal:
        if is_long:
            logging.getLogger(__name__).info("%s ...", description)
        yield lambda _: None
        return
    with progress_bar(transient=True) as bar:
        yield partial(bar.advance, bar.add_task(description, total=total))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table to standard output, since tables are results and not messages."""
    figures = (Column(name, justify="right", no_wrap=True) for name in header[1:])
    table = Table(Column(header[0], overflow="fold"), *figures, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    output = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    output.print(f"\n{title}", style="bold")
    output.print(table)


class _SayOnce(logging.Handler):
    """Prints each log message only once, since a corpus is read several times and gives the same messages."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.said:
            self.said.add(message)
            console.print(printable(message), style="yellow" if record.levelno >= logging.WARNING else None)


def show_messages() -> None:
    """Print what the package logs."""
    logger = logging.getLogger("xpos_hf")
    logger.handlers = [_SayOnce()]
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)  # The others repeat it.
