"""A linear layer that picks the fastest of torch's matmuls for fp32 inference on a CPU."""

import math

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from ..model.compat import STOCK_LINEAR_FORWARD
from .processor import is_amd, prefers_onednn

# Below this many weights, starting the other cores costs more than it saves.
MIN_WEIGHTS = 2**16

# Up to this many tokens, a matmul is bound by memory bandwidth.
FEW_TOKENS = 16


class CpuLinear(nn.Linear):
    """Anything but plain fp32 inference is left to `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        # Only on AMD's processors does MKL fail to share a single token's matmul out among the cores.
        if not torch.compiler.is_compiling() and (input.numel() > self.in_features or is_amd()):
            weight = self.weight
            bias = self.bias
            if (
                is_plain_inference(input)
                and _is_plain_weight(weight)
                and (output := _matmul(input, weight)) is not None
            ):
                return output if bias is None else output + bias
        return super().forward(input)


def fp32_linear(states: Tensor, weight: Tensor) -> Tensor:
    """For a weight that is no layer's own."""
    output = _matmul(states, weight) if is_plain_inference(states) and weight.is_contiguous() else None
    return nn.functional.linear(states, weight) if output is None else output


def is_plain_inference(states: Tensor) -> bool:
    """In fp32 on a CPU. Another type of tensor is sharded or being traced."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return type(states) is Tensor and states.dtype is torch.float32 and states.is_cpu


def _is_plain_weight(weight: Tensor) -> bool:
    """Another type is sharded, quantized or being differentiated."""
    is_stock = type(weight) is nn.Parameter and nn.Linear.forward is STOCK_LINEAR_FORWARD
    return is_stock and weight.dtype is torch.float32 and weight.is_contiguous() and weight.numel() >= MIN_WEIGHTS


def _matmul(states: Tensor, weight: Tensor) -> Tensor | None:
    """`None` where torch's default is best."""
    tokens = states.numel() // weight.shape[1]
    if 0 < tokens <= FEW_TOKENS and (parts := math.gcd(weight.shape[0], torch.get_num_threads())) > 1:
        return _matmul_in_parts(states, weight, parts)
    if tokens > FEW_TOKENS and _suits_onednn(states, weight):
        return torch.ops.mkldnn._linear_pointwise(states, weight, None, "none", [], "")  # noqa: SLF001 (no public way in)
    return None


def _matmul_in_parts(states: Tensor, weight: Tensor, parts: int) -> Tensor:
    """MKL shares a thin matmul out badly among the cores, but a batch of them well."""
    rows = states.reshape(1, -1, states.shape[-1]).expand(parts, -1, -1)
    output = torch.bmm(rows, weight.view(parts, -1, weight.shape[1]).mT)
    return output.transpose(0, 1).reshape(*states.shape[:-1], -1)


def _suits_onednn(states: Tensor, weight: Tensor) -> bool:
    """That operator has no derivative, and would give a tangent of zero."""
    if not prefers_onednn() or not torch.backends.mkldnn.enabled:
        return False
    return all(unpack_dual(tensor).tangent is None for tensor in (states, weight))
