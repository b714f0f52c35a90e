"""A linear layer that picks the fastest of torch's matmuls for fp32 inference on a CPU."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

# Below this many weights, starting the other cores costs more than it saves.
MIN_WEIGHTS = 2**16

# Up to this many tokens, a matmul is bound by memory bandwidth.
FEW_TOKENS = 16

_STOCK_FORWARD = nn.Linear.forward


class CpuLinear(nn.Linear):
    """Anything but plain fp32 inference is left to `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if _is_plain_inference(input, weight):
            tokens = input.numel() // weight.shape[1]
            if 0 < tokens <= FEW_TOKENS and (parts := _number_of_parts(weight)) > 1:
                output = _matmul_in_parts(input, weight, parts)
                return output if bias is None else output + bias
            if tokens > FEW_TOKENS and _suits_onednn(input, weight):
                output = torch.ops.mkldnn._linear_pointwise(input, weight, None, "none", [], "")  # noqa: SLF001
                return output if bias is None else output + bias
        return super().forward(input)


def _is_plain_inference(states: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    # Another type is sharded, quantized or being differentiated.
    is_plain = type(weight) is nn.Parameter and type(states) is Tensor and nn.Linear.forward is _STOCK_FORWARD
    is_fp32 = states.dtype is weight.dtype is torch.float32
    return is_plain and is_fp32 and states.is_cpu and weight.is_contiguous() and weight.numel() >= MIN_WEIGHTS


def _number_of_parts(weight: Tensor) -> int:
    return math.gcd(weight.shape[0], torch.get_num_threads())


def _matmul_in_parts(states: Tensor, weight: Tensor, parts: int) -> Tensor:
    """On some CPUs, MKL shares a thin matmul out badly among the cores, but a batch of them well."""
    rows = states.reshape(1, -1, states.shape[-1]).expand(parts, -1, -1)
    output = torch.bmm(rows, weight.view(parts, -1, weight.shape[1]).mT)
    return output.transpose(0, 1).reshape(*states.shape[:-1], -1)


def _suits_onednn(states: Tensor, weight: Tensor) -> bool:
    """That operator has no derivative, and would give a tangent of zero."""
    is_differentiated = any(unpack_dual(tensor).tangent is not None for tensor in (states, weight))
    return prefers_onednn() and bool(torch.backends.mkldnn.enabled) and not is_differentiated


@cache
def prefers_onednn() -> bool:
    """On AMD's processors, MKL leaves AVX-512 unused."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in cpu_name() and has_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def cpu_name() -> str:
    """Empty where torch does not know it."""
    return torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
