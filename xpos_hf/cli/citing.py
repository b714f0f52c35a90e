"""Printing the passages that were retrieved (reread) for a reply."""

from collections.abc import Sequence

from ..chat import Passage
from ..support.terminal import console, printable


def print_passages(passages: Sequence[Passage], if_none: str) -> None:
    """Print the passages to standard error, best match first, or the message `if_none` if there are none."""
    for rank, passage in enumerate(passages, 1):
        console.print(printable(f"[{rank}] {passage.source}, {passage.location}:"), style="bold")
        console.print(printable(passage.text.strip("\n")), style="dim")
    if not passages:
        console.print(if_none, style="yellow")
