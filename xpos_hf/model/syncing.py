"""Reading tensor values on the host. Each read waits for the accelerator, so reads are batched or avoided."""

import torch
from torch import Tensor

from .compat import symbolic_int

# Where the host gets a tensor's value without waiting.
SYNC_FREE_DEVICES = ("cpu",)


class Sync:
    """Reads several values with one wait. A call's input checks are deferred to the first read, so they add no wait."""

    def __init__(self) -> None:
        self._checks: list[tuple[Tensor, str]] = []

    def refuse(self, is_wrong: Tensor, message: str) -> None:
        """Raise a `ValueError` if `is_wrong`: now, or at the next sync. A compiled graph checks nothing."""
        if not torch.compiler.is_compiling():
            self._checks.append((is_wrong, message))
            if is_free_to_read(is_wrong):
                self.to_host()

    def to_host(self, *values: Tensor) -> list[int]:
        """The values as integers. In a compiled graph they are symbolic: usable as sizes, but not in an `if`."""
        if torch.compiler.is_compiling():
            return [symbolic_int(value) for value in values]
        checks = self._checks
        self._checks = []
        asked = [*values, *(is_wrong for is_wrong, _ in checks)]
        answers = torch.stack([value.long().to(asked[0].device) for value in asked]).tolist() if asked else []
        for is_wrong, (_, message) in zip(answers[len(values) :], checks, strict=True):
            if is_wrong:
                raise ValueError(message)
        return answers[: len(values)]


def true_without_sync(condition: Tensor) -> bool:
    """The condition's value if it can be read without waiting; `False` on an accelerator and in a compiled graph.

    Use it only to decide on an optional shortcut.
    """
    return not torch.compiler.is_compiling() and is_free_to_read(condition) and bool(condition)


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.device.type in SYNC_FREE_DEVICES
