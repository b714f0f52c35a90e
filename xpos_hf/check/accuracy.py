"""Running every test case in every dtype and attention implementation, and comparing with float64 on the CPU."""

import copy
import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import first_line
from ..model.config_checks import check_decay_fits
from ..model.varlen_kernel import require_varlen
from .cases import CASES, worst_error
from .probe import probe_model

# In 16 bits, three to five times the errors that a CPU shows. A mask that is wrong by one token is outside them.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05, torch.float16: 0.007}

_KERNEL = re.compile(r"_scaled_dot_product_(\w+)|_(varlen_attn\w*)")


class Result(NamedTuple):
    """The results of one attention implementation in one dtype: each case's relative error, or its exception's text."""

    implementation: str
    dtype: torch.dtype
    errors: dict[str, float | str]
    kernels: list[str]

    @property
    def failed(self) -> list[str]:
        return [name for name, x in self.errors.items() if isinstance(x, str) or not x <= TOLERANCES[self.dtype]]


@torch.no_grad()
def compare(config: Any, device: torch.device, left_out: list[str]) -> Iterator[Result]:
    """Yield a result for each implementation and dtype. For any that cannot run, add the reason to `left_out`."""
    exact = probe_model(config, "eager").double()
    expected = {name: case(exact) for name, case in CASES.items()}
    for implementation in ("xpos_blockwise", "xpos_varlen", "sdpa", "eager"):
        for dtype in TOLERANCES:
            try:
                model = probe_model(config, implementation)
                check_decay_fits(config, dtype, config.attention_block_size)
                torch.ones(1, dtype=dtype, device=device)  # The device may lack the dtype.
                if implementation in ("xpos_varlen", "sdpa"):  # Without that kernel, the default is the same as SDPA.
                    require_varlen(device, dtype, config.head_dim)
            except (ValueError, TypeError, RuntimeError) as error:
                if dtype == torch.float32 and not isinstance(error, ValueError):  # So the device runs nothing.
                    yield Result(implementation, dtype, dict.fromkeys(CASES, first_line(error)), [])
                    return
                left_out.append(first_line(error).partition("; got")[0].rstrip(".") + ".")
            else:
                yield _run(model, implementation, device, dtype, expected)


def _run(model: Any, implementation: str, device: torch.device, dtype: torch.dtype, expected: dict[str, Any]) -> Result:
    errors: dict[str, float | str] = {}
    kernels = _KernelNames()
    for name, case in CASES.items():
        # Training keeps its weights in fp32, and inference does not.
        is_mixed = name == "Gradients" and dtype != torch.float32
        try:
            with torch.autocast(device.type, dtype) if is_mixed else nullcontext(), kernels:
                actual = case(copy.deepcopy(model).to(device, torch.float32 if is_mixed else dtype))
            errors[name] = worst_error(actual, expected[name])
        except Exception as error:  # A kernel may raise anything, and the report is to show it.
            errors[name] = first_line(error)
    return Result(implementation, dtype, errors, sorted(kernels.names))


class _KernelNames(TorchDispatchMode):
    """Records the names of the fused attention kernels that torch calls."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (found := _KERNEL.search(str(function))) and "backward" not in found[0]:
            self.names.add(found[1] or found[2])
        return function(*args, **(kwargs or {}))
