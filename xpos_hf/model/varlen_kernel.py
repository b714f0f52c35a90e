"""PyTorch's FlashAttention kernel for variable-length sequences: where it can run, and a self-check of its results."""

import functools
import warnings
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from .attention_kernels import AMPERE, LARGEST_FLASH_HEAD, sdpa, suits_flash, without_autocast

# Older torch versions have no `enable_gqa` argument.
_ASKS_ABOUT_GROUPS = torch.__version__ >= "2.12"

# The lengths of the self-check's sequences. In a short one, a wrong key shows. A long one spans the kernel's tiles.
_QUERY_COUNTS = (1, 3, 5, 150)
_KEY_COUNTS = (9, 5, 5, 290)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: tuple[Tensor, Tensor], longest: tuple[int, int], scaling: float
) -> Tensor:
    """Causal attention of `[tokens, heads, head_dim]`, in which each sequence's last query sees its last key.

    `bounds` are the sequences' borders, and `longest` at least their lengths: first in queries, and then in keys.
    """
    # Told of only one query, the kernel takes another path, which the self-check does not cover.
    most_queries, most_keys = (max(count, 2) for count in longest)
    borders = (each.to(query.device) for each in bounds)
    return _kernel()(query, key, value, *borders, most_queries, most_keys, scale=scaling, window_size=(-1, 0))


def _kernel() -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    return functools.partial(varlen_attn, enable_gqa=True) if _ASKS_ABOUT_GROUPS else varlen_attn  # type: ignore[return-value]


@torch.compiler.assume_constant_result
def can_run_varlen(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether the kernel can run. Every visible GPU must support it, since a model's layers may be spread over them."""
    if head_dim % 8 or not suits_flash(device, dtype, head_dim):
        return False
    cards = range(torch.get_device_module(device).device_count())
    return all(suits_flash(torch.device(device.type, index), dtype, head_dim) for index in cards)


def require_varlen(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    if not can_run_varlen(device, dtype, head_dim):
        raise ValueError(
            f"attn_implementation='xpos_varlen' needs CUDA cards of compute capability {AMPERE} or more, a build of "
            f"torch with FlashAttention, bf16 or fp16, and a head_dim of 8, 16, ... or {LARGEST_FLASH_HEAD}; got "
            f"{device.type}, {dtype} and {head_dim}. Leave attn_implementation out."
        )


@torch.compiler.assume_constant_result
def can_trust_varlen(device: torch.device, dtype: torch.dtype, head_dim: int, is_grouped: bool) -> bool:
    return can_run_varlen(device, dtype, head_dim) and _passes_self_check(device, dtype, head_dim, is_grouped)


@functools.cache
def _passes_self_check(device: torch.device, dtype: torch.dtype, head_dim: int, is_grouped: bool) -> bool:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            error = _error_against_sdpa(device, dtype, head_dim, is_grouped)
        if error < 4 * torch.finfo(dtype).eps:
            return True
        problem = f"its results are off by {error:.1%}"
    except Exception as raised:  # A kernel may raise anything.
        problem = f"it raised {raised!r}"
    message = f"The varlen attention kernel is not used on {device}: {problem}. The slower SDPA kernel is used instead."
    warnings.warn(message, stacklevel=1)
    return False


def _error_against_sdpa(device: torch.device, dtype: torch.dtype, head_dim: int, is_grouped: bool) -> float:
    """The worst relative error of the output and the three gradients, against SDPA in fp32."""
    generator = torch.Generator().manual_seed(0)  # The user's random numbers stay as they are.

    def random(counts: tuple[int, ...], heads: int) -> Tensor:
        return torch.randn(sum(counts), heads, head_dim, generator=generator, device="cpu").to(device, dtype)

    def with_gradients(output: Tensor) -> tuple[Tensor, ...]:
        return output, *torch.autograd.grad(output, (query, key, value), direction.to(output.dtype))

    query, direction = (random(_QUERY_COUNTS, 4).requires_grad_() for _ in range(2))
    key, value = (random(_KEY_COUNTS, 2 if is_grouped else 4).requires_grad_() for _ in range(2))
    query_bounds, key_bounds = (
        torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
        for counts in (_QUERY_COUNTS, _KEY_COUNTS)
    )
    scaling = 1.5 * head_dim**-0.5  # It differs from the kernel's default.
    with without_autocast(query):
        longest = max(_QUERY_COUNTS), max(_KEY_COUNTS)
        actual = with_gradients(varlen_attention(query, key, value, (query_bounds, key_bounds), longest, scaling))
        outputs = []
        for states in zip(query.split(_QUERY_COUNTS), key.split(_KEY_COUNTS), value.split(_KEY_COUNTS), strict=True):
            q, k, v = (each.float().transpose(0, 1)[None] for each in states)
            mask = q.new_full((1, 1, q.shape[2], k.shape[2]), -torch.inf).triu(k.shape[2] - q.shape[2] + 1)
            outputs.append(sdpa(q, k, v, mask, scaling, 0.0)[0].transpose(0, 1))
        expected = with_gradients(torch.cat(outputs))
    errors = [(x.float() - y.float()).norm() / y.float().norm() for x, y in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()
