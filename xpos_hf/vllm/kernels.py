"""Attention over pages: FlashAttention where it can run, and elsewhere the same call in plain torch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ..model.attention_kernels import attention_scores, repeat_kv

logger = init_logger(f"vllm.{__name__}")  # vLLM shows only the messages of its own loggers.

Kernel = Callable[..., tuple[Tensor, Tensor]]


def choose_kernel(dtype: torch.dtype, head_dim: int) -> Kernel:
    is_able = current_platform.is_cuda() and current_platform.has_device_capability(80)
    if not is_able or dtype == torch.float32 or head_dim % 8 or head_dim > 256:
        needs = "an Ampere GPU or later, 16 bits, and a head size that is a multiple of 8 up to 256"
        logger.warning_once("xPos attention runs in plain torch, which is slow. FlashAttention needs %s.", needs)
        return paged_attention
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    logger.warning_once("xPos attention with FlashAttention is unverified: its test has not yet run on a GPU.")
    version = get_flash_attn_version(head_size=head_dim)
    return partial(flash_attn_varlen_func, return_softmax_lse=True, fa_version=version)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    causal: bool,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Of queries `[tokens, heads, head_dim]` and pages `[pages, page, kv_heads, head_dim]`.

    Returns the outputs, and the logarithms of the softmax's denominators, `[heads, tokens]`. As in FlashAttention, a
    sequence's last query sees its last key.
    """
    outputs = []
    denominators = []
    for rows, count, pages in zip(pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), block_table.long(), strict=True):
        query = q[slice(*rows)].transpose(0, 1)[None]
        key, value = (pool[pages].flatten(0, 1)[:count].transpose(0, 1)[None] for pool in (k, v))
        hidden = torch.full((query.shape[2], count), -torch.inf, device=q.device)
        bias = hidden.triu(count - query.shape[2] + 1 if causal else count)
        scores = attention_scores(query, key, softmax_scale) + bias.to(query.device)
        outputs.append((scores.softmax(-1) @ repeat_kv(value, query).to(scores))[0].transpose(0, 1))
        denominators.append(scores.logsumexp(-1)[0])
    return torch.cat(outputs).to(q.dtype), torch.cat(denominators, dim=1)
