"""The functions that compute attention: the scores, the softmax and the weighted sum.

They take tensors of shape `[batch, heads, seq, head_dim]` to which xPos has been applied, and know nothing of blocks.

To change the scores or the softmax in training, prefill and decoding alike, copy `eager_attention_forward` into a file
of your own, and change it there. Then call `AttentionInterface.register("mine", your_function)`, and load the model
with `attn_implementation="mine"`. If you edit it here instead, load with `attn_implementation="eager"`. Either choice
is saved with the model. The default implementation does not call `eager_attention_forward`. It calls `sdpa`, or
`precise_scores` in a decoding step.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import CausalVariant

from .compat import LowerRightBias, is_exporting

# The output, `[batch, seq, heads, head_dim]`, and the attention weights, `[batch, heads, seq, keys]`, if there are any.
Attended = tuple[Tensor, Tensor | None]

# What a user registers with `AttentionInterface`. It is called as `eager_attention_forward` is.
AttentionFunction = Callable[..., Attended]

# On MPS, older torch versions let a causal query in 16 bits see up to three later keys (pytorch/pytorch#195910).
_CAUSAL_MAY_LEAK = torch.__version__ < "2.13"

# The CUDA compute capability from which NVIDIA GPUs have FlashAttention and bf16 kernels.
AMPERE = 8
LARGEST_FLASH_HEAD = 256
HALF_DTYPES = (torch.bfloat16, torch.float16)


def eager_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float,
    dropout: float = 0.0,
    **kwargs: object,
) -> Attended:
    """Compute attention in plain PyTorch, as Llama's function of this name does.

    The mask is additive, `[batch, 1 or heads, queries, keys]`. Keys and values may have fewer heads than queries.
    """
    scores = attention_scores(query, key, scaling)
    scores = scores + attention_mask  # Change the scores before this line, so that hidden keys stay at -inf.
    weights = scores.softmax(dim=-1)
    weights = nn.functional.dropout(weights, dropout).to(value.dtype)
    return weighted_sum(weights, value).transpose(1, 2), weights


def attention_scores(query: Tensor, key: Tensor, scaling: float) -> Tensor:
    """The scaled dot products, in at least fp32 and without a mask: `[batch, heads, queries, keys]`."""
    precise = torch.promote_types(query.dtype, torch.float32)
    with without_autocast(query):
        return (query.to(precise) * scaling) @ repeat_kv(key, query).to(precise).mT


def weighted_sum(weights: Tensor, value: Tensor) -> Tensor:
    """`weights @ value`. Query heads that share values become rows of one matrix, so that no value is copied."""
    return (weights.reshape(*value.shape[:2], -1, value.shape[2]) @ value).view(*weights.shape[:3], -1)


def causal_mask(query: Tensor) -> Tensor:
    return query.new_full((query.shape[2], query.shape[2]), -torch.inf).triu(1)[None, None]


@torch.compiler.assume_constant_result
def nvidia_generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA GPU, or 0 for any other device."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0


@torch.compiler.assume_constant_result
def has_flash_attention() -> bool:
    """Whether this build of torch includes FlashAttention. Some do not, such as those for Windows."""
    return torch.backends.cuda.is_flash_attention_available()


def suits_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    fits = dtype in HALF_DTYPES and head_dim <= LARGEST_FLASH_HEAD
    return fits and nvidia_generation(device) >= AMPERE and has_flash_attention()


def is_nvidia(states: Tensor) -> bool:
    return not states.is_cpu and nvidia_generation(states.device) > 0


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, dropout: float) -> Tensor:
    """PyTorch's fused attention. Without a mask it is causal, and the last query sees the last key."""
    dtype = query.dtype
    shape = query.shape
    if not query.is_cpu:
        query, key, value, mask = _for_a_fused_kernel(query, key, value, mask)
    mask = None if mask is None else mask.to(query)  # cuDNN misreads boolean masks, and masks of another dtype.
    if mask is None and query.shape[2] != key.shape[2]:  # Only NVIDIA's kernels do this without building a mask.
        mask = LowerRightBias(CausalVariant.LOWER_RIGHT, query.shape[2], key.shape[2])
    is_grouped = bool(key.shape[1] != query.shape[1])
    with without_autocast(query) if query.dtype != dtype else nullcontext():
        output = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout_p=dropout, is_causal=mask is None, scale=scaling, enable_gqa=is_grouped
        )
    if output.requires_grad and is_nvidia(output):
        output = _with_gradient_by_token(output)
    return cast(output if query.is_cpu else output.reshape(*shape[:3], -1), dtype)


def _with_gradient_by_token(output: Tensor) -> Tensor:
    """Return `output` unchanged, but make its gradient's memory layout always `[batch, seq, heads, head_dim]`.

    In torch 2.11, cuDNN's backward pass gives wrong results if a gradient's memory layout differs from that of the
    first gradient of the same shape in the process. A compiled and an eager pass can differ in exactly that way.
    """
    by_token = output.transpose(1, 2)
    return by_token.flatten(1).view(by_token.shape).transpose(1, 2)


def _for_a_fused_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Rearrange the inputs so that an accelerator's fused kernels accept them, and avoid those kernels' known bugs."""
    generation = nvidia_generation(query.device)
    if mask is not None and mask.stride(-2) == 1:  # Only a CPU's kernel reads rows that overlap.
        mask = mask.contiguous()
    if query.dtype == torch.bfloat16 and 0 < generation < AMPERE:
        query = query.float()
        key = key.float()
        value = value.float()
    if mask is None and _CAUSAL_MAY_LEAK and query.dtype in HALF_DTYPES and not query.is_cuda:
        mask = causal_mask(query)
    if mask is not None and generation and torch.is_grad_enabled() and not is_exporting() and key.shape[2] % 128 == 64:
        # With a mask of that width, cuDNN's gradients can be NaN (pytorch/pytorch#196678).
        key, value = (nn.functional.pad(states, (0, 0, 0, 64)) for states in (key, value))
        mask = nn.functional.pad(mask, (0, 64), value=-torch.inf)
    if mask is not None and mask.shape[1:3] == (1, 1) and query.shape[2] == 1:
        # One token's heads that share keys become the queries of one head, so that no key is copied.
        query = query.reshape(*key.shape[:2], -1, query.shape[3])
    elif mask is not None or not suits_flash(query.device, query.dtype, query.shape[3]):
        # No other fused kernel takes grouped keys.
        key = repeat_kv(key, query)
        value = repeat_kv(value, query)
    return query, key, value, mask


def precise_scores(query: Tensor, key: Tensor, mask: Tensor, scaling: float) -> Tensor:
    """Scores of `[groups, seq, head_dim]` in at least fp32, since bf16 rounds Qwen2's scores of 200 to integers."""
    least_generation = AMPERE if key.dtype == torch.bfloat16 else 1
    is_half = query.dtype == key.dtype and key.dtype in HALF_DTYPES and not torch.is_grad_enabled()
    if is_half and nvidia_generation(key.device) >= least_generation:  # Elsewhere, all keys have to be copied.
        return torch.add(mask, torch.bmm(query, key.mT, out_dtype=torch.float32), alpha=scaling)
    return torch.baddbmm(mask, cast(query, mask.dtype), cast(key, mask.dtype).mT, alpha=scaling)


def sdpa_in_strips(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, strips: Sequence[tuple[slice, slice]], *options: float
) -> Tensor:
    """Compute attention in strips: runs of consecutive queries, each given only the leading keys that it may see.

    This saves time on a CPU, whose kernel also computes the scores of masked keys.
    """
    outputs = [sdpa(query[:, :, i], key[:, :, j], value[:, :, j], mask[:, :, i, j], *options) for i, j in strips]
    return outputs[0] if len(outputs) == 1 else torch.cat([x.transpose(1, 2) for x in outputs], dim=1).transpose(1, 2)


def reversed_causal_mask(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[1, 1, queries, keys]`, where query i sees all keys but the last i. Its rows are views of one vector."""
    line = torch.zeros(keys + queries - 1, dtype=dtype, device=device)
    line[keys:] = -torch.inf
    return line.unfold(0, keys, 1)[None, None]


def cast(states: Tensor, dtype: torch.dtype) -> Tensor:
    """`states.to(dtype)`, which itself costs as much as a small operation even when it has nothing to do."""
    return states if states.dtype is dtype else states.to(dtype)


def beside(states: Tensor, planned: Tensor) -> Tensor:
    """Move `planned` to the device of `states`, since a model's layers may be on several devices."""
    return planned if planned.device == states.device else planned.to(states.device)


def repeat_kv(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def without_autocast(states: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(states.device.type, enabled=False) if autocast_dtype(states) else nullcontext()


def autocast_dtype(states: Tensor) -> torch.dtype | None:
    device = "cpu" if states.is_cpu else states.device.type  # Making a device object is slow.
    return torch.get_autocast_dtype(device) if not states.is_meta and torch.is_autocast_enabled(device) else None


def pick(states: Tensor, index: Tensor | None) -> Tensor:
    """`states.flatten(0, 1)[index]`, in the form with the fastest backward pass."""
    if index is None:
        return states
    picked = states.flatten(0, 1).index_select(0, index.flatten().to(states.device))
    return picked.view(*index.shape, *states.shape[2:])
