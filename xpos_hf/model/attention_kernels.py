"""The attention kernels. They take rotated `[batch, heads, seq, head_dim]`, and know nothing of blocks or layers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Older versions have no switch for grouped keys.
_VARLEN_ASKS_ABOUT_GROUPS = torch.__version__ >= "2.12"


def sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scaling: float, dropout: float) -> Tensor:
    """Without a bias it is plainly causal."""
    bias = None if bias is None else bias.to(query)  # cuDNN misreads boolean masks, and masks of another dtype.
    if query.device.type != "cpu" and (bias is not None or query.dtype == torch.float32):
        # Only the flash kernel takes grouped keys, and it takes neither masks nor fp32.
        key, value = repeat_kv(key, query), repeat_kv(value, query)
    grouped = bool(key.shape[1] != query.shape[1])
    return nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=bias, dropout_p=dropout, is_causal=bias is None, scale=scaling, enable_gqa=grouped
    )


def sdpa_in_strips(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, strips: Sequence[tuple[slice, slice]], *options: float
) -> Tensor:
    """A CPU scores masked keys too. So each strip of queries is given only the leading keys that it may see."""
    outputs = [sdpa(query[:, :, i], key[:, :, j], value[:, :, j], bias[:, :, i, j], *options) for i, j in strips]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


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


def varlen_kernel(query: Tensor) -> Callable[..., Tensor]:
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"attn_implementation='xpos_varlen' needs CUDA and bf16 or fp16; got {query.device.type} and {query.dtype}."
        )
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"enable_gqa": True} if _VARLEN_ASKS_ABOUT_GROUPS else {}
    return partial(varlen_attn, **options)  # type: ignore[return-value]


def repeat_kv(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def without_autocast(states: Tensor) -> AbstractContextManager[Any]:
    device = states.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
