"""The two operators behind torch's `varlen_attn`, for a CPU, so that torch's own wrapper runs in tests."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def _sequences(query, key, value, query_bounds, key_bounds, max_q, max_k, is_causal, scale):
    """Each one's rows, states and weights. As in FlashAttention 2, the last query sees the last key."""
    assert is_causal
    assert query.ndim == key.ndim == 3
    assert key.shape == value.shape
    assert query.dtype == key.dtype == value.dtype
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds[0], query_bounds[-1], key_bounds[0], key_bounds[-1]) == (0, len(query), 0, len(key))
    precise, groups = torch.promote_types(query.dtype, torch.float32), query.shape[1] // key.shape[1]
    for rows, columns in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        rows, columns = slice(*rows), slice(*columns)
        q, k, v = query[rows].to(precise), *(x[columns].to(precise).repeat_interleave(groups, 1) for x in (key, value))
        assert 0 < len(q) <= max_q
        assert len(q) <= len(k) <= max_k
        hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        yield rows, q, k, v, (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf).softmax(-1)


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, query_bounds, key_bounds, max_q, max_k, _dropout, is_causal, *_, scale, **__):
    sequences = _sequences(query, key, value, query_bounds, key_bounds, max_q, max_k, is_causal, scale)
    output = torch.empty_like(query)
    for rows, _, _, v, weights in sequences:
        output[rows] = torch.einsum("hqk,khd->qhd", weights, v)
    return output, torch.zeros(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))


@torch.autocast("cpu", enabled=False)
def _backward(gradient, query, key, value, _output, _sums, *others, scale, **_):
    *shapes, _dropout, is_causal = others[:6]
    parts = []
    for rows, q, k, v, weights in _sequences(query, key, value, *shapes, is_causal, scale):
        of_output = gradient[rows].to(q.dtype)
        of_weights = torch.einsum("qhd,khd->hqk", of_output, v)
        of_scores = scale * weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        of_key, of_value = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((of_scores, q), (weights, of_output)))
        of_shared = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (of_key, of_value))
        parts.append((torch.einsum("hqk,khd->qhd", of_scores, k), *of_shared))
    states = query, key, value
    return tuple(torch.empty_like(x).copy_(torch.cat(each)) for x, *each in zip(states, *parts, strict=True))


@contextmanager
def flash_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
