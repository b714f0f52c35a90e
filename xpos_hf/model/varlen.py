"""Blockwise attention without masks, on `torch.nn.attention.varlen`.

A block of queries is one sequence, whose keys are its sinks, the block before and its own. The kernel's causal rule is
aligned to a sequence's end, so it hides exactly the later keys. A document's first two blocks share one sequence.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .layout import Backend, Layout, pick, sorted_by_position, true_indices
from .planning import Plan
from .rotation import KEY, QUERY, rotate

# Older versions have no switch for grouped keys.
_ASKS_ABOUT_GROUPS = torch.__version__ >= "2.12"


class Sequences(Layout):
    """All rows' real queries end to end, and beside them the keys of each sequence."""

    def __init__(self, plan: Plan, layer: int, backend: Backend) -> None:
        super().__init__(plan, layer, backend)
        rule, size, encoding = self.rule, self.rule.size, self.encoding
        queries, query_order, query_position = sorted_by_position(self.queries)
        keys, key_order, key_position = sorted_by_position(self.keys)

        def index_of(position: Tensor) -> Tensor:
            return torch.searchsorted(key_position, position.contiguous())

        # For each query: where its keys lie among the sorted ones, and whether it is the last of its sequence.
        origin = (queries.position // size).clamp(min=1) * size
        own_key, first_key = index_of(query_position), index_of(rule.window_start(queries))
        first_sink = index_of(queries.document_start)
        sinks = torch.minimum(index_of(queries.document_start + rule.sinks), first_key) - first_sink
        block, is_real = queries.document_start + origin, queries.is_real
        goes_on = (block[:, 1:] == block[:, :-1]) & (own_key[:, 1:] == own_key[:, :-1] + 1) & is_real[:, 1:]
        closes = is_real & ~nn.functional.pad(goes_on, (0, 1))
        key_counts = (sinks + own_key + 1 - first_key) * closes
        count, query_count, key_count = plan.sync.to_host(closes.sum(), is_real.sum(), key_counts.sum())

        last = true_indices(closes, count)
        ends = (each.flatten().cumsum(0)[last] for each in (is_real, key_counts))
        self._query_bounds, self._key_bounds = (nn.functional.pad(each, (1, 0)).int() for each in ends)
        rows = torch.arange(len(is_real), device=last.device)[:, None]
        self._query_index: Tensor | None = (rows * queries.width + query_order).flatten()[
            true_indices(is_real, query_count)
        ]

        # For each key of each sequence: its sequence's last query, and its own place among the sorted keys.
        numbers = torch.arange(key_count, device=last.device)
        sequence = torch.searchsorted(self._key_bounds[1:].long(), numbers, right=True)
        last, rank = last[sequence], numbers - self._key_bounds[sequence]
        sinks, first_sink, first_key, origin = (each.flatten()[last] for each in (sinks, first_sink, first_key, origin))
        row, column = last // queries.width, torch.where(rank < sinks, first_sink + rank, first_key + rank - sinks)
        self._key_index: Tensor | None = row * keys.width + key_order[row, column]

        position = self.queries.position.clamp(min=0)
        self.query_cos_sin = encoding.cos_sin(position - (position // size).clamp(min=1) * size, QUERY)
        position = keys.position[row, column]
        offset = torch.where(position < origin, -size, 0)
        if plan.after.slots.width:  # The cache keeps keys rotated within their own block.
            self.key_cos_sin = encoding.cos_sin(self.new_keys.position % size, KEY)
        else:
            self.key_cos_sin, offset = None, offset + position % size
        self._key_cos_sin = encoding.cos_sin(offset, KEY)

        # Rows of training mostly are their own sequences, and then nothing is copied.
        self.is_empty = not torch.compiler.is_compiling() and count == 0
        if not torch.compiler.is_compiling() and query_count == is_real.numel():
            self._query_index = None
            self._key_index = None if key_count == query_count == keys.column.numel() else self._key_index

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From `[batch, heads, seq, head_dim]` to `[batch, seq, heads, head_dim]`."""
        query, key, value = (states.transpose(1, 2) for states in (query, key, value))
        if self.is_empty:
            return query * 0
        queries = pick(query, self._query_index).flatten(0, -3)
        key, value = (pick(states, self._key_index).flatten(0, -3) for states in (key, value))
        bounds = (each.to(query.device) for each in (self._query_bounds, self._key_bounds))
        longest = min(2 * self.rule.size, self.queries.width), min(self.rule.max_keys, self.keys.width)
        key = rotate(key, self._key_cos_sin)
        output = kernel(query)(queries, key, value, *bounds, *longest, scale=self.scaling, window_size=(-1, 0))
        if self._query_index is not None:
            blank = output.new_zeros(query.shape[0] * query.shape[1], *query.shape[2:])
            output = blank.index_copy(0, self._query_index.to(query.device), output)
        return output.view(query.shape)


def kernel(query: Tensor) -> Callable[..., Tensor]:
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"attn_implementation='xpos_varlen' needs CUDA and bf16 or fp16; got {query.device.type} and {query.dtype}."
        )
    from torch.nn.attention.varlen import varlen_attn

    return partial(varlen_attn, enable_gqa=True) if _ASKS_ABOUT_GROUPS else varlen_attn  # type: ignore[return-value]
