"""Progress bars and messages, on standard error. Users' text is never read as markup or as control codes."""

import logging
import re

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control codes other than newline and tab."""
    return _CONTROL_CODES.sub(lambda match: ascii(match[0])[1:-1], text)


def progress_bar(enabled: bool = True) -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, disable=not enabled, redirect_stdout=False)


class _SayOnce(logging.Handler):
    """A corpus is read more than once, and each reading makes the same remarks."""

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
    logger.setLevel(logging.INFO)
