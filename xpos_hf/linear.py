"""A linear layer on a decoding step's few tokens, on all of a CPU's cores.

It is no subclass of `nn.Linear`, since quantizers replace only modules of exactly that type.
"""

import math

import torch
from torch import Tensor, nn

# Below this many weights, starting the other cores costs more than it saves.
SMALLEST_SHARED = 2**16

# On more tokens, the layer's own product is as fast.
MOST_TOKENS = 16


def linear(layer: nn.Module, states: Tensor) -> Tensor:
    """`layer(states)`. On some CPUs, MKL shares a thin product out badly among the cores, but a batch of them well."""
    if (
        torch.compiler.is_compiling()
        or not 0 < states.numel() <= MOST_TOKENS * states.shape[-1]
        or not _is_fp32_inference(states)
        or not is_plain_linear(layer)
    ):
        return layer(states)
    weight, width = layer.weight, states.shape[-1]
    assert isinstance(layer, nn.Linear) and isinstance(weight, Tensor)
    parts = math.gcd(len(weight), 4 * torch.get_num_threads())
    if weight.numel() < SMALLEST_SHARED or parts < torch.get_num_threads() or not weight.is_contiguous():
        return layer(states)
    weights, rows = weight.view(parts, -1, width), states.reshape(1, -1, width).expand(parts, -1, -1)
    output = torch.bmm(weights, rows.mT) if rows.shape[1] == 1 else torch.bmm(rows, weights.mT).transpose(0, 1)
    output = output.reshape(*states.shape[:-1], -1)
    return output if layer.bias is None else output + layer.bias


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether calling the layer would do nothing but its product: no adapter, hook or quantizer."""
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter or "forward" in vars(layer):
        return False
    everywhere = vars(nn.modules.module)
    hooks = layer._forward_hooks or layer._forward_pre_hooks  # noqa: SLF001
    return not (hooks or everywhere.get("_global_forward_hooks") or everywhere.get("_global_forward_pre_hooks"))


def _is_fp32_inference(states: Tensor) -> bool:
    is_fp32 = states.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return states.is_cpu and is_fp32 and not torch.is_grad_enabled()


def cpu_name() -> str:
    """Empty where torch does not know it."""
    return torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
