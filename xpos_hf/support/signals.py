"""Ending on Ctrl-C or SIGTERM without losing work or leaving scratch files."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


def stop(number: int, frame: Any = None) -> NoReturn:
    """Raise the exception that ends the program with the signal's usual exit code."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def handling(number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install a signal handler for the duration of the block.

    Only the main thread can handle a signal, and a signal that is being ignored, as in a background job, stays so.
    """
    previous = signal.getsignal(number)
    if threading.current_thread() is not threading.main_thread() or previous in (signal.SIG_IGN, None):
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


class StopRequest:
    """Defers Ctrl-C and SIGTERM until it is safe to stop. A second Ctrl-C is not deferred."""

    def __init__(self) -> None:
        self.signal = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with handling(signal.SIGINT, self._note), handling(signal.SIGTERM, self._note):
            yield

    def _note(self, number: int, frame: Any) -> None:
        if number == self.signal == signal.SIGINT:
            stop(number)
        self.signal = number
