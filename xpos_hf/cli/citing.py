"""Showing what a reply has reread."""

from collections.abc import Sequence

from ..chat import Passage
from ..support.terminal import console, printable


def print_passages(passages: Sequence[Passage], if_none: str) -> None:
    """On standard error, best first."""
    for rank, passage in enumerate(passages, 1):
        console.print(printable(f"[{rank}] {passage.source}, {passage.location}:"), style="bold")
        console.print(printable(passage.text.strip("\n")), style="dim")
    if not passages:
        console.print(if_none, style="yellow")
