"""Reading values off a device. Each read makes the host wait for an accelerator, so a pass asks for all in one."""

from typing import Any

import torch
from torch import Tensor

# Where a read costs nothing.
FREE_DEVICES = ("cpu",)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked from outside the graph: inside, torch 2.11 says yes to `torch.compile` too."""
    return torch.compiler.is_exporting()


def holds_cheaply(condition: Tensor) -> bool:
    """For a shortcut: the condition's value, but False on an accelerator and in a compiled graph."""
    return _is_free(condition) and bool(condition)


class Reads:
    """One call's reads. On an accelerator, the checks of its input wait for the first."""

    def __init__(self) -> None:
        self._checks: list[tuple[Tensor, str]] = []

    def refuse(self, is_wrong: Tensor, message: str) -> None:
        """Raise a `ValueError` if `is_wrong`: now, or at the next read. A compiled graph checks nothing."""
        if not torch.compiler.is_compiling():
            self._checks.append((is_wrong, message))
            if _is_free(is_wrong):
                self.integers()

    def integers(self, *values: Tensor) -> list[int]:
        """In a compiled graph they are symbols, which can be sizes but decide nothing."""
        if torch.compiler.is_compiling():
            return [_as_symbol(value) for value in values]
        checks, self._checks = self._checks, []
        asked = [*values, *(is_wrong for is_wrong, _ in checks)]
        answers = torch.stack([value.long().to(asked[0].device) for value in asked]).tolist() if asked else []
        for is_wrong, (_, message) in zip(answers[len(values) :], checks, strict=True):
            if is_wrong:
                raise ValueError(message)
        return answers[: len(values)]


def true_indices(flags: Tensor, count: int) -> Tensor:
    """`flags.flatten().nonzero()`, without a read, where they are known to number `count`."""
    return torch.searchsorted(flags.flatten().cumsum(0), torch.arange(1, count + 1, device=flags.device))


def _is_free(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and tensor.device.type in FREE_DEVICES


def _as_symbol(value: Tensor) -> int:
    """`item()` would break the graph, unless it was compiled with `fullgraph=True`. An operator of our own does not."""
    count = value.item() if is_exporting() else torch.ops.xpos.count(value)
    torch._check(count > 0)
    return count  # type: ignore[return-value]


def _traced_count(value: Tensor) -> Any:
    context = torch.library.get_ctx()
    shapes = getattr(context, "_shape_env", None)  # The public way, too, asks for `fullgraph=True`.
    return context.new_dynamic_size() if shapes is None else shapes.create_unbacked_symint()


if not hasattr(torch.ops.xpos, "count"):  # Each loaded checkpoint brings its own copy of this file.
    torch.library.define("xpos::count", "(Tensor value) -> SymInt", tags=(torch.Tag.cudagraph_unsafe,))
    torch.library.impl("xpos::count", "CompositeExplicitAutograd", lambda value: int(value))
    torch.library.register_fake("xpos::count", _traced_count)
