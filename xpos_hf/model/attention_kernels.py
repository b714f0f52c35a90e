"""The attention kernels. They take rotated `[batch, heads, seq, head_dim]`, and know nothing of blocks or layers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .compat import is_exporting

# On MPS, older versions let a causal query in 16 bits see up to three later keys (pytorch/pytorch#195910).
_CAUSAL_MAY_LEAK = torch.__version__ < "2.13"

# FlashAttention and bf16 kernels came with the cards of this generation.
AMPERE = 8
LARGEST_FLASH_HEAD = 256
HALF_DTYPES = (torch.bfloat16, torch.float16)


@torch.compiler.assume_constant_result
def nvidia_generation(device: torch.device) -> int:
    """The major compute capability, or 0 for any other make."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0


@torch.compiler.assume_constant_result
def has_flash_attention() -> bool:
    """Some builds of torch lack it, such as those for Windows."""
    return torch.backends.cuda.is_flash_attention_available()


def sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scaling: float, dropout: float) -> Tensor:
    """Without a bias it is plainly causal."""
    dtype = query.dtype
    if not query.is_cpu:
        query, key, value, bias = _for_a_fused_kernel(query, key, value, bias)
    bias = None if bias is None else bias.to(query)  # cuDNN misreads boolean masks, and masks of another dtype.
    options: dict[str, Any] = {
        "dropout_p": dropout,
        "scale": scaling,
        "enable_gqa": bool(key.shape[1] != query.shape[1]),
    }
    with without_autocast(query) if query.dtype != dtype else nullcontext():
        output = nn.functional.scaled_dot_product_attention(query, key, value, bias, is_causal=bias is None, **options)
    return output.to(dtype) if query.dtype != dtype else output


def _for_a_fused_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """The same attention, in a form that an accelerator has a fused kernel for, and without their known faults."""
    generation = nvidia_generation(query.device)
    if bias is not None and bias.stride(-2) == 1:  # Only a CPU's kernel reads rows that overlap.
        bias = bias.contiguous()
    if query.dtype == torch.bfloat16 and 0 < generation < AMPERE:
        query = query.float()
        key = key.float()
        value = value.float()
    if bias is None and _CAUSAL_MAY_LEAK and query.dtype in HALF_DTYPES and not query.is_cuda:
        bias = query.new_full((query.shape[2], key.shape[2]), -torch.inf).triu(1)
    if bias is not None and generation and not is_exporting() and key.shape[2] % 128 == 64:
        # With a mask of that width, cuDNN's gradients can be NaN (pytorch/pytorch#196678).
        key, value = (nn.functional.pad(states, (0, 0, 0, 64)) for states in (key, value))
        bias = nn.functional.pad(bias, (0, 64), value=-torch.inf)
    suits_flash = generation >= AMPERE and has_flash_attention() and bias is None and query.dtype in HALF_DTYPES
    if not suits_flash or query.shape[3] > LARGEST_FLASH_HEAD:  # No other fused kernel takes grouped keys.
        key = repeat_kv(key, query)
        value = repeat_kv(value, query)
    return query, key, value, bias


def precise_scores(query: Tensor, key: Tensor, bias: Tensor, scaling: float) -> Tensor:
    """Of `[groups, seq, head_dim]`, in at least fp32. Scores of 200, as Qwen2 has, are a whole unit apart in bf16."""
    least_generation = AMPERE if key.dtype == torch.bfloat16 else 1
    is_narrow = query.dtype == key.dtype and key.dtype in HALF_DTYPES and not torch.is_grad_enabled()
    if is_narrow and nvidia_generation(key.device) >= least_generation:  # Elsewhere, all keys have to be copied.
        return torch.add(bias, torch.bmm(query, key.mT, out_dtype=torch.float32), alpha=scaling)
    return torch.baddbmm(bias, cast(query, bias.dtype), cast(key, bias.dtype).mT, alpha=scaling)


def sdpa_in_strips(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, strips: Sequence[tuple[slice, slice]], *options: float
) -> Tensor:
    """A CPU scores masked keys too. So each strip of queries is given only the leading keys that it may see."""
    outputs = [sdpa(query[:, :, i], key[:, :, j], value[:, :, j], bias[:, :, i, j], *options) for i, j in strips]
    return outputs[0] if len(outputs) == 1 else torch.cat([x.transpose(1, 2) for x in outputs], dim=1).transpose(1, 2)


def reversed_causal_bias(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[1, 1, queries, keys]`, where query i sees all keys but the last i. Its rows are views of one vector."""
    line = torch.zeros(keys + queries - 1, dtype=dtype, device=device)
    line[keys:] = -torch.inf
    return line.unfold(0, keys, 1)[None, None]


def attention_scores(query: Tensor, key: Tensor, bias: Tensor | None, scaling: float) -> Tensor:
    """Before the softmax, in at least fp32 and -inf where hidden: `[batch, heads, queries, keys]`."""
    precise = torch.promote_types(query.dtype, torch.float32)
    with without_autocast(query):
        scores = (query.to(precise) * scaling) @ repeat_kv(key, query).to(precise).mT
    return scores + (scores.new_full(scores.shape[-2:], -torch.inf).triu(1) if bias is None else bias.to(scores.device))


def log_denominator(scores: Tensor, weights: Tensor) -> Tensor:
    """`scores.logsumexp(-1)`, taken from their softmax without a second round of exponentials."""
    if scores.requires_grad:
        return scores.logsumexp(dim=-1, keepdim=True)
    return scores.amax(dim=-1, keepdim=True) - weights.amax(dim=-1, keepdim=True).log()


def cast(states: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` costs a decoding step as much as a small operation, even when it has nothing to do."""
    return states if states.dtype is dtype else states.to(dtype)


def beside(states: Tensor, planned: Tensor) -> Tensor:
    """As `cast`, to the device of `states`. A model's layers may be on several."""
    return planned if planned.device == states.device else planned.to(states.device)


def repeat_kv(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def without_autocast(states: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(states.device.type, enabled=False) if autocast_dtype(states) else nullcontext()


def autocast_dtype(states: Tensor) -> torch.dtype | None:
    device = "cpu" if states.is_cpu else states.device.type  # Making a device object is slow.
    return torch.get_autocast_dtype(device) if not states.is_meta and torch.is_autocast_enabled(device) else None


# The output, `[batch, seq, heads, head_dim]`; and if asked for, `[batch, heads, seq, all columns so far]` of weights.
Attended = tuple[Tensor, Tensor | None]


def pick(states: Tensor, index: Tensor | None) -> Tensor:
    """`states.flatten(0, 1)[index]`, in the form with the fastest backward pass."""
    if index is None:
        return states
    picked = states.flatten(0, 1).index_select(0, index.flatten().to(states.device))
    return picked.view(*index.shape, *states.shape[2:])
