"""The layouts for training and prefill, which compute attention in tiles.

A *tile* is a group of queries with the keys that they see. It forms one row of the batch that the kernel is given.

Keys arrive with the xPos factor of their position in their own block. In a tile, those of an earlier block are moved
back by whole blocks, so that all its positions are measured from the start of the queries' block.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .attention_kernels import (
    Attended,
    attention_scores,
    causal_mask,
    eager_attention_forward,
    pick,
    sdpa,
    sdpa_in_strips,
    weighted_sum,
)
from .compat import is_exporting, symbolic_int
from .layouts import LayerTokens, Layout, ScoreFunction, Scoring
from .planning import Plan, is_wide
from .positions import Positions
from .syncing import true_without_sync
from .xpos import KEY, QUERY, Factors, apply_factors, as_factors

# Full attention builds its masks for this many tiles at a time, and an attention function gets about this many scores.
_TILES_AT_ONCE = 4
_SCORES_AT_ONCE = 2**22

QUERIES_IN_A_STRIP = 256

# A GPU's kernel copies a mask whose width is no multiple of this.
_MASK_ALIGNMENT = 8

# Older torch versions cannot compile attention over a number of tiles that might be 1.
_NEEDS_TWO_TILES = torch.__version__ < "2.13"


class Tiles(NamedTuple):
    """The input of one kernel call. Without indices, each row is a tile. Without a mask, attention is causal."""

    queries: Positions
    keys: Positions
    mask: Tensor | None
    key_factors: Factors  # They move the keys back by whole blocks.
    query_index: Tensor | None = None
    key_index: Tensor | None = None
    strips: tuple[tuple[slice, slice], ...] = ()

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `[batch, heads, seq, head_dim]` to `[tiles, heads, seq, head_dim]`."""
        query = pick(query.transpose(1, 2), self.query_index).transpose(1, 2)
        key, value = (pick(states.transpose(1, 2), self.key_index).transpose(1, 2) for states in (key, value))
        return query, apply_factors(key, self.key_factors), value

    def explicit_mask(self, query: Tensor) -> Tensor:
        return causal_mask(query) if self.mask is None else self.mask.to(query)


class TileLayout(Layout):
    """Calls the kernel for each of `tiles()`, and puts the results back in the order of the queries."""

    _along = 1  # The dimension in which the results of `tiles()` follow each other.
    _output_index: Tensor | None = None  # Each query's place among the tiles' results.
    _padding: Tensor | None = None

    def __init__(self, tokens: LayerTokens, scoring: Scoring, plan: Plan) -> None:
        super().__init__(tokens, scoring)
        self._total_length = int(plan.after.length) if scoring.output_attentions else 0
        self._groups: list[Tiles] = []

    def tiles(self) -> Iterator[Tiles]:
        yield from self._groups

    def compute(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, dropout: float, **kwargs: object
    ) -> Attended:
        function = self.scoring.function
        scaling = self.scoring.scaling
        outputs = []
        all_weights = []
        for tiles in self.tiles():
            q, k, v = tiles.gather(query, key, value)
            if function is not None:
                output, weights = function(
                    module, q, k, v, tiles.explicit_mask(q), scaling=scaling, dropout=dropout, **kwargs
                )
                if self.scoring.output_attentions and weights is not None:
                    all_weights.append(tiles.keys.by_column(weights, self._total_length).transpose(1, 2))
            elif tiles.strips and tiles.mask is not None:
                output = sdpa_in_strips(q, k, v, tiles.mask, tiles.strips, scaling, dropout).transpose(1, 2)
            else:
                output = sdpa(q, k, v, tiles.mask, scaling, dropout).transpose(1, 2)
            outputs.append(output)
        weights = self._merge(all_weights).transpose(1, 2) if all_weights else None
        if weights is None or function is not eager_attention_forward:
            return self._merge(outputs), weights
        # As in Llama, the output is computed from the very weights that are returned, so that they have gradients.
        value = self.tokens.keys.by_column(value.mT, self._total_length).mT
        return weighted_sum(weights, value).transpose(1, 2), weights

    def map_scores(self, function: ScoreFunction, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        results = []
        for tiles in self.tiles():
            q, k, v = tiles.gather(query, key, value)
            scores = attention_scores(q, k, self.scoring.scaling) + tiles.explicit_mask(q)
            results.append(function(scores, v, tiles.keys).transpose(1, 2))
        return self._merge(results)

    def _merge(self, results: list[Tensor]) -> Tensor:
        """From one `[tiles, seq, heads, n]` for each of `tiles()` to `[batch, seq, heads, n]`."""
        merged = pick(results[0] if len(results) == 1 else torch.cat(results, self._along), self._output_index)
        return merged if self._padding is None else merged.masked_fill(self._padding.to(merged.device), 0)

    def _measure_from_own_blocks(self) -> None:
        """Measure each token's xPos factors from the start of its own block, for layouts that gather their tiles."""
        position = self.tokens.inputs.position % self.tokens.rule.size
        self.query_factors = self.factors(position, QUERY)
        self.key_factors = self.factors(position, KEY)
        is_real = self.tokens.queries.is_real
        self._padding = None if true_without_sync(is_real.all()) else ~is_real[..., None, None]

    def _back_by(self, blocks: Tensor) -> Factors:
        """The xPos factors that move each key back by `blocks` whole blocks. For far keys they underflow harmlessly."""
        rule = self.tokens.rule
        xpos = self.scoring.xpos
        if xpos is None or (rule.blockwise and xpos.tables):
            return self.factors(-blocks * rule.size, KEY)
        distinct = torch.arange(2, device=blocks.device)
        if not rule.blockwise:
            distinct, blocks = blocks.unique(return_inverse=True)
        return as_factors(xpos.compute(-distinct * rule.size, KEY)[blocks])


class WholeRows(TileLayout):
    """Sequences within the first two blocks, as in training. Nothing is gathered, and mostly no mask is needed."""

    def __init__(self, tokens: LayerTokens, scoring: Scoring, plan: Plan, causal: bool, alike: bool) -> None:
        """`causal` if each row is one document without padding, and `alike` if all have the same positions."""
        super().__init__(tokens, scoring, plan)
        rule, inputs, *_ = tokens
        is_cached = plan.after.slots.seq_len > 0
        # All positions are measured from the start of the second block.
        position = inputs.position[: 1 if alike else None].clamp(min=0) - rule.size
        self.query_factors = self.factors(position, QUERY)
        self.key_factors = self.factors(position % rule.size if is_cached else position, KEY)
        back = self.factors(position // rule.size * rule.size, KEY) if is_cached else None
        mask = None if causal and scoring.xpos else self.mask(inputs, inputs, None, scoring.dtype)
        self._groups = [Tiles(inputs, inputs, mask, back)]


class Tiling(NamedTuple):
    """Queries in the order of their positions, cut into tiles of at most a block."""

    queries: Positions
    order: Tensor
    rank: Tensor  # Each query's place in its tile.
    is_first: Tensor

    @classmethod
    def of(cls, tokens: LayerTokens) -> "Tiling":
        """A tile has room for one block of earlier keys, which goes to its first query.

        So a block that continues a document starts a tile, while the first blocks of documents share tiles, and short
        documents cost no more than long ones.
        """
        queries, order, _ = sorted_by_position(tokens.queries)
        size = tokens.rule.size
        block = queries.row_position // size
        previous_block = block.roll(1, dims=1)
        needs_own_tile = queries.document_start == queries.document_start.roll(1, dims=1)
        if tokens.keys.seq_len > queries.seq_len:  # Cached keys in the first block leave no room for another document.
            needs_own_tile |= previous_block == block[:, :1]
        index = torch.arange(queries.seq_len, device=block.device)
        rank = (index - (index * (needs_own_tile & (block != previous_block))).cummax(dim=1).values) % size
        return cls(queries, order, rank, (rank == 0) & (queries.is_real | (index == 0)))


class Tiled(TileLayout):
    """Any queries against any keys. Up to B queries, with the keys that they see, are gathered into each tile."""

    _along = 0

    def __init__(self, tokens: LayerTokens, scoring: Scoring, plan: Plan, tiling: Tiling, count: int) -> None:
        """`count` is the number of tiles."""
        super().__init__(tokens, scoring, plan)
        self._measure_from_own_blocks()
        rule, _, _, queries, keys = tokens
        compiling = torch.compiler.is_compiling()
        self._queries, self._query_order, rank, is_first = tiling
        self._keys, self._key_order, key_position = sorted_by_position(keys)

        self._tile = is_first.flatten().cumsum(0).view_as(is_first) - 1
        self._tile_len = _at_most(rule.size, queries.seq_len, rule.size)
        output_index = self._tile * self._tile_len + rank * self._queries.is_real
        self._output_index = torch.empty_like(output_index).scatter(1, self._query_order, output_index)

        self._first_key = torch.searchsorted(key_position, rule.window_start(self._queries).contiguous())
        self._first_sink = torch.searchsorted(key_position, self._queries.document_start.contiguous())
        starts = true_indices(is_first, count)
        self._starts = torch.stack([starts // queries.seq_len, starts % queries.seq_len], dim=1)
        if _NEEDS_TWO_TILES and compiling:
            self._starts = torch.cat([self._starts, self._starts[:1]])
        if rule.blockwise:
            at_once = max(1, _SCORES_AT_ONCE // (scoring.num_heads * rule.size * rule.max_keys))
            groups = [self._starts] if scoring.function is None or compiling else self._starts.split(at_once)
            key_len = _at_most(2 * rule.size, keys.seq_len, rule.size)
            key_len += -(key_len + rule.sinks) % _MASK_ALIGNMENT
            self._groups = [self._build(starts, key_len) for starts in groups]
        elif is_exporting():
            self._groups = [self._build(self._starts, keys.seq_len)]
        else:
            self._keys_seen = torch.searchsorted(key_position, self._queries.row_position) - self._first_key

    def tiles(self) -> Iterator[Tiles]:
        """Yield the tiles. With full attention, they are built as they are needed, to keep memory linear in length."""
        yield from self._groups
        for starts in () if self._groups else self._starts.split(_TILES_AT_ONCE):
            yield self._build(starts, max(int(self._keys_seen[starts[:, 0], starts[:, 1]].max()), 0) + self._tile_len)

    def _build(self, starts: Tensor, key_len: int) -> Tiles:
        """The tiles that begin at `starts`, `[tiles, 2]`: a row, and an index among that row's sorted queries."""
        rule = self.tokens.rule
        device = starts.device
        row = starts[:, :1]
        start = starts[:, 1:]

        # A tile with too few queries is filled up with copies of its first one.
        column = start + torch.arange(self._tile_len, device=device)
        column = torch.where(column < self._queries.seq_len, column, start)
        column = torch.where(self._tile[row, column] == self._tile[row, start], column, start)
        queries = self._queries.map(lambda field: field[row, column])

        first_key = self._first_key[row, start]
        window = first_key + torch.arange(key_len, device=device)
        sinks = self._first_sink[row, start] + torch.arange(rule.sinks, device=device)
        exists = torch.cat([sinks < first_key, window < self._keys.seq_len], dim=1)
        key_column = torch.cat([sinks, window], dim=1).clamp(max=self._keys.seq_len - 1)
        keys = self._keys.map(lambda field: field[row, key_column]).masked(exists)

        blocks_back = rule.blocks_back(queries.slice(0, 1), keys)
        query_index = row * self._queries.seq_len + self._query_order[row, column]
        key_index = row * self._keys.seq_len + self._key_order[row, key_column]
        mask = self.mask(queries, keys, blocks_back, self.scoring.dtype)
        return Tiles(queries, keys, mask, self._back_by(blocks_back), query_index, key_index, _strips(queries, keys))


def sorted_by_position(tokens: Positions) -> tuple[Positions, Tensor, Tensor]:
    """Sort each row by position, with padding last. Also returns the order, and the positions sorted by."""
    position, order = tokens.row_position.masked_fill(~tokens.is_real, 2**63 - 1).sort(dim=1, stable=True)
    return tokens.gather(order), order, position.contiguous()


def true_indices(flags: Tensor, count: int) -> Tensor:
    """`flags.flatten().nonzero()` without waiting for the device, given that `count` of the flags are true."""
    return torch.searchsorted(flags.flatten().cumsum(0), torch.arange(1, count + 1, device=flags.device))


def _strips(queries: Positions, keys: Positions) -> tuple[tuple[slice, slice], ...]:
    """For inference on a CPU: runs of a tile's queries, each with the leading keys that it needs."""
    is_cpu_inference = queries.position.is_cpu and not torch.compiler.is_compiling() and not torch.is_grad_enabled()
    if not is_cpu_inference or queries.seq_len < 2 * QUERIES_IN_A_STRIP:
        return ()
    strips = []
    for start in range(0, queries.seq_len, QUERIES_IN_A_STRIP):
        rows = slice(start, start + QUERIES_IN_A_STRIP)
        needed = keys.is_real & (keys.row_position <= queries.row_position[:, rows].amax(dim=1, keepdim=True))
        strips.append((rows, slice(int((needed * torch.arange(keys.seq_len)).max()) + 1)))
    return tuple(strips)


def _at_most(limit: int, seq_len: int, block_size: int) -> int:
    """`min(limit, seq_len)`. An exported graph may not compare a length, but it can take a size from a tensor."""
    if not is_exporting():
        return min(limit, seq_len)
    if not is_wide(block_size):
        return limit
    return symbolic_int(torch.scalar_tensor(seq_len, dtype=torch.long).clamp(max=limit))
