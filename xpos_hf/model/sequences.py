"""Attention without a full mask, for wide blocks, whose masks would take gigabytes.

In this file, a *sequence* is one block of queries with the keys that they see: the sinks, the block before and their
own block. With those keys in order, the sequence's last query sees them all, and each earlier query sees one fewer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .attention_kernels import is_nvidia, reversed_causal_mask
from .layouts import LayerTokens, Scoring
from .planning import Plan
from .positions import Positions
from .syncing import is_free_to_read, true_without_sync
from .tiles import TileLayout, Tiles, sorted_by_position, true_indices

# Most keys of a wide block's queries are earlier ones, so a strip can be longer at little waste.
QUERIES_IN_A_WIDE_STRIP = 1024

# Up to this many keys, an accelerator is better served by one call with a mask than by a call for each document.
_KEYS_FOR_A_MASK = 4096


def prefers_no_mask(tokens: LayerTokens) -> bool:
    return tokens.queries.position.is_cpu or tokens.keys.seq_len > _KEYS_FOR_A_MASK


class Sequence(NamedTuple):
    """One sequence. Its slices index the sorted queries and keys of its row of the batch."""

    row: int
    block: int  # The index of the block in its document.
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
    block: Tensor  # The block from whose start its sequence measures positions.
    first_sink: Tensor  # This and the next two are places among the sorted keys.
    first_key: Tensor
    own_key: Tensor
    sinks: Tensor  # How many lie before the first key.
    is_last: Tensor  # Whether the query is the last of its sequence.

    @classmethod
    def of(cls, tokens: LayerTokens, joins_first_blocks: bool) -> "Sequences":
        """Find the sequences.

        With `joins_first_blocks`, a document's first two blocks form one sequence, since their attention is plain
        causal attention.
        """
        rule = tokens.rule
        queries, query_order, query_position = sorted_by_position(tokens.queries)
        keys, key_order, key_position = sorted_by_position(tokens.keys)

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
        """The sequences as Python numbers. `count` is the number of sequences, which the caller already knows."""
        last = true_indices(self.is_last, count)
        seq_len = self.queries.seq_len
        fields = self.block, self.first_sink, self.sinks, self.first_key, self.own_key
        table = torch.stack([last // seq_len, last % seq_len + 1, *(x.flatten()[last] for x in fields)], dim=1)
        listed: list[Sequence] = []
        for row, stop, block, first_sink, sinks, first_key, own_key in table.tolist():
            start = listed[-1].queries.stop if listed and listed[-1].row == row else 0
            parts = slice(start, stop), slice(first_sink, first_sink + sinks), slice(first_key, own_key + 1)
            listed.append(Sequence(row, block, *parts, earlier_keys=sinks + own_key + 1 - first_key - (stop - start)))
        return listed


class BlockByBlock(TileLayout):
    """Each of the `Sequences` is a tile, and a kernel call of its own.

    A square tile is causal, and NVIDIA's kernels also take one with more keys than queries. On other devices, such a
    tile's queries stand in reverse order, for `reversed_causal_mask`.
    """

    def __init__(self, tokens: LayerTokens, scoring: Scoring, plan: Plan, found: Sequences, count: int) -> None:
        """`count` is the number of sequences."""
        super().__init__(tokens, scoring, plan)
        self._measure_from_own_blocks()
        self._sequences = found.listed(count)
        self._key_order = found.key_order
        self._needs_masks = not is_nvidia(found.is_last)
        # Other accelerators need whole masks, and autograd would keep them all. Padding a tile to a square costs less.
        keeps_masks = self._needs_masks and torch.is_grad_enabled() and not is_free_to_read(found.is_last)
        fills_up = keeps_masks and not plan.before.slots.seq_len
        self._output_index = found.query_order.new_zeros(found.query_order.shape)
        self._query_indices = []
        done = 0
        for sequence in self._sequences:
            index = found.query_order[sequence.row, sequence.queries] + sequence.row * tokens.queries.seq_len
            padding = sequence.earlier_keys * fills_up
            index = index.flip(0) if self._needs_masks and sequence.earlier_keys > padding else index
            self._query_indices.append(torch.cat([index[:1].expand(padding), index])[None])
            done += padding + len(index)
            self._output_index.view(-1)[index] = torch.arange(done - len(index), done, device=index.device)
        if tokens.rule.blockwise:
            self._groups = list(self.tiles())

    def tiles(self) -> Iterator[Tiles]:
        """Yield the tiles. With full attention, each is built when it is needed, to keep memory linear in length."""
        yield from self._groups or map(self._build, self._sequences, self._query_indices)

    def _build(self, sequence: Sequence, query_index: Tensor) -> Tiles:
        rule, _, _, all_queries, all_keys = self.tokens
        order = self._key_order[sequence.row]
        key_columns = torch.cat([order[sequence.sinks], order[sequence.keys]])[None]
        key_index = key_columns + sequence.row * all_keys.seq_len
        query_columns = query_index % all_queries.seq_len
        queries = all_queries.map(lambda field: field[sequence.row][query_columns])
        keys = all_keys.map(lambda field: field[sequence.row][key_columns])
        factors = self._back_by(rule.blocks_back(queries.slice(0, 1), keys)) if sequence.block else None
        is_whole = len(self._key_order) == 1 and true_without_sync((key_index.diff() == 1).all())
        stored = None if is_whole and keys.seq_len == all_keys.seq_len else key_index  # Mostly nothing is copied.
        if queries.seq_len == keys.seq_len or not self._needs_masks:
            return Tiles(queries, keys, None, factors, query_index, stored)
        mask = reversed_causal_mask(queries.seq_len, keys.seq_len, self.scoring.dtype, order.device)
        starts = range(0, queries.seq_len, QUERIES_IN_A_WIDE_STRIP)
        strips = tuple((slice(at, at + QUERIES_IN_A_WIDE_STRIP), slice(keys.seq_len - at)) for at in starts)
        return Tiles(queries, keys, mask, factors, query_index, stored, strips)
