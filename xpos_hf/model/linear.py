"""Linear layers in fp32 inference on a CPU, by the fastest of torch's products.

There is no subclass of `nn.Linear`, since quantizers replace only modules of exactly that type.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

# Below this many weights, starting the other cores costs more than it saves.
SMALLEST_SHARED = 2**16

# Up to here, a product is bound by reading the weights.
MOST_TOKENS = 16

_MODULES = vars(nn.modules.module)


def linear(layer: nn.Module, states: Tensor) -> Tensor:
    """`layer(states)`."""
    if not is_fp32_inference(states) or not is_plain_linear(layer):
        return layer(states)
    weight, bias = layer._parameters["weight"], layer._parameters["bias"]  # noqa: SLF001
    assert weight is not None
    if weight.numel() < SMALLEST_SHARED or not weight.is_contiguous() or weight.dtype != states.dtype:
        return layer(states)
    tokens = states.numel() // states.shape[-1]
    if tokens > MOST_TOKENS and prefers_onednn() and torch.backends.mkldnn.enabled:
        return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")  # noqa: SLF001
    if not 0 < tokens <= MOST_TOKENS or (parts := number_of_parts(weight)) == 1:
        return layer(states)
    output = _in_parts(weight, states, tokens, parts)
    return output if bias is None else output + bias


def gated(gate: nn.Module, activation: nn.Module, up: nn.Module, states: Tensor) -> Tensor:
    """`activation(gate(states)) * up(states)`. Where nothing can see the parts, it spares two large allocations."""
    is_unseen = is_fp32_inference(states) and is_plain_linear(gate)
    if is_unseen and type(activation).__name__ in ("SiLU", "SiLUActivation") and not is_hooked(activation):
        return nn.functional.silu(linear(gate, states), inplace=True).mul_(linear(up, states))
    return activation(linear(gate, states)) * linear(up, states)


def number_of_parts(weight: Tensor) -> int:
    """On some CPUs, MKL shares a thin product out badly among the cores, but a batch of them well."""
    threads = torch.get_num_threads()
    parts = math.gcd(weight.shape[0], 4 * threads)
    return parts if parts >= threads and weight.numel() >= SMALLEST_SHARED else 1


def _in_parts(weight: Tensor, states: Tensor, tokens: int, parts: int) -> Tensor:
    (outputs, width), leading = weight.shape, states.shape[:-1]
    weights = weight.view(parts, -1, width)
    if tokens == 1:
        column = states.as_strided((parts, width, 1), (0, states.stride(-1), width))
        return torch.bmm(weights, column).view(*leading, outputs)
    rows = states.reshape(1, tokens, width).expand(parts, -1, -1)
    return torch.bmm(rows, weights.mT).transpose(0, 1).reshape(*leading, outputs)


@cache
def prefers_onednn() -> bool:
    """On AMD's processors, MKL leaves the widest instructions unused."""
    return "AMD" in cpu_name() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def cpu_name() -> str:
    """Empty where torch does not know it."""
    return torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether calling the layer would do nothing but its product: no adapter, hook or quantizer."""
    is_linear = type(layer) is nn.Linear and type(vars(layer)["_parameters"].get("weight")) is nn.Parameter
    return is_linear and not is_hooked(layer)


def is_hooked(module: nn.Module) -> bool:
    fields = vars(module)
    own = "forward" in fields or fields["_forward_hooks"] or fields["_forward_pre_hooks"]
    return bool(own or _MODULES.get("_global_forward_hooks") or _MODULES.get("_global_forward_pre_hooks"))


def is_fp32_inference(states: Tensor) -> bool:
    """On a CPU, and not being compiled."""
    if torch.compiler.is_compiling():
        return False
    is_fp32 = states.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return states.is_cpu and is_fp32 and not torch.is_grad_enabled()
