"""A progress bar for prefilling a long prompt."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from .loading import reach
from .terminal import long_task

_LONG_PROMPT = 4096


class PrefillBar(NamedTuple):
    advance: Callable[[int], None]  # For the model's `on_chunk`.
    close: Callable[[], None]  # So that it does not run into the reply.


@contextmanager
def prefill_progress(config: Any, length: int) -> Iterator[PrefillBar]:
    """Show the progress of prefilling `length` new tokens."""
    total = min(length, reach(config) or length)
    with ExitStack() as shown:
        yield PrefillBar(shown.enter_context(long_task("Prefilling", total, total > _LONG_PROMPT)), shown.close)
