"""Attention without a mask: a block of queries is one sequence, whose keys are its sinks, the block before and its own.

Among the real keys in order, a sequence's last query sees them all, and each earlier query sees one fewer.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .planning import Visibility
from .positions import Positions


class Sequence(NamedTuple):
    """The slices are of its row's sorted queries and keys."""

    row: int
    block: int  # In its document.
    queries: slice
    sinks: slice
    keys: slice
    earlier_keys: int  # How many of them come before the first query's own.


class Sequences(NamedTuple):
    """Queries and keys in the order of their positions. From `block` on, each field is `[batch, queries]`."""

    queries: Positions
    query_order: Tensor
    keys: Positions
    key_order: Tensor
    block: Tensor  # That of its document from whose start its sequence measures.
    first_sink: Tensor  # This and the next two are places among the sorted keys.
    first_key: Tensor
    own_key: Tensor
    sinks: Tensor  # How many lie before the first key.
    is_last: Tensor  # Of its sequence.

    @classmethod
    def of(cls, view: Visibility, joins_first_blocks: bool) -> "Sequences":
        """A document's first two blocks are plainly causal, and so can be one sequence."""
        rule = view.rule
        queries, query_order, query_position = sorted_by_position(view.queries)
        keys, key_order, key_position = sorted_by_position(view.keys)

        def index_of(position: Tensor) -> Tensor:
            return torch.searchsorted(key_position, position.contiguous())

        block = (queries.position // rule.size).clamp(min=int(joins_first_blocks))
        first_sink = index_of(queries.document_start)
        first_key = index_of(rule.window_start(queries))
        own_key = index_of(query_position)
        sinks = torch.minimum(index_of(queries.document_start + rule.sinks), first_key) - first_sink
        origin = queries.document_start + block * rule.size
        goes_on = (origin[:, 1:] == origin[:, :-1]) & (own_key[:, 1:] == own_key[:, :-1] + 1) & queries.is_real[:, 1:]
        is_last = queries.is_real & ~nn.functional.pad(goes_on, (0, 1))
        return cls(queries, query_order, keys, key_order, block, first_sink, first_key, own_key, sinks, is_last)

    def listed(self, count: int) -> list[Sequence]:
        """On the host. They are known to number `count`."""
        last = true_indices(self.is_last, count)
        seq_len = self.queries.seq_len
        fields = self.block, self.first_sink, self.sinks, self.first_key, self.own_key
        table = torch.stack([last // seq_len, last % seq_len + 1, *(field.take(last) for field in fields)], dim=1)
        listed: list[Sequence] = []
        for row, stop, block, first_sink, sinks, first_key, own_key in table.tolist():
            start = listed[-1].queries.stop if listed and listed[-1].row == row else 0
            parts = slice(start, stop), slice(first_sink, first_sink + sinks), slice(first_key, own_key + 1)
            listed.append(Sequence(row, block, *parts, earlier_keys=sinks + own_key + 1 - first_key - (stop - start)))
        return listed


def sorted_by_position(tokens: Positions) -> tuple[Positions, Tensor, Tensor]:
    """Sort each row by position, with padding last. Also returns the order, and the positions sorted by."""
    position, order = tokens.row_position.masked_fill(~tokens.is_real, 2**63 - 1).sort(dim=1, stable=True)
    return tokens.gather(order), order, position.contiguous()


def true_indices(flags: Tensor, count: int) -> Tensor:
    """`flags.flatten().nonzero()`, without a sync, where they are known to number `count`."""
    return torch.searchsorted(flags.flatten().cumsum(0), torch.arange(1, count + 1, device=flags.device))
