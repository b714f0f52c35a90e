"""Reading a tensor's value on the host, which makes it wait for an accelerator."""

import torch
from torch import Tensor

from .compat import symbolic_int

# Where the host gets a tensor's value without waiting.
SYNC_FREE_DEVICES = ("cpu",)


class Sync:
    """Reads values in batches. A call's input checks are put off until the first read, so they add no wait."""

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
    """For a shortcut: the condition's value, but False on an accelerator and in a compiled graph."""
    return not torch.compiler.is_compiling() and is_free_to_read(condition) and bool(condition)


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.device.type in SYNC_FREE_DEVICES
