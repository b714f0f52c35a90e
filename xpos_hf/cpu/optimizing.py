"""Swapping a model's modules for faster ones."""

from typing import TypeVar

from torch import nn

from ..model.modeling_xpos import XPosRMSNorm
from .linear import CpuLinear
from .norm import CpuRMSNorm

Model = TypeVar("Model", bound=nn.Module)

_FASTER: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: CpuLinear, XPosRMSNorm: CpuRMSNorm}


def optimize(model: Model) -> Model:
    """Opt in to faster fp32 inference on a CPU. The model is changed in place, and returned.

    Its weights, hooks, state dict and saved files stay as they are, and its results agree to rounding. Training, other
    dtypes and other devices run as before. Quantize first, since quantizers look for `nn.Linear` itself.
    """
    for name, module in reversed(list(model.named_modules(remove_duplicate=False))):
        # A `forward` on the instance, such as Accelerate's for offloading, is bound to the old module.
        if name and (kind := _FASTER.get(type(module))) and "forward" not in vars(module):
            faster = kind.__new__(kind)
            faster.__dict__ = vars(module)  # Shared, so that references to the old module stay good.
            model.set_submodule(name, faster)
    return model
