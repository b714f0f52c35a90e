"""How the planned queries and keys are arranged for a kernel. One layout serves all layers that share a plan.

Keys arrive rotated to their offset in their own block, which is also how the cache keeps them. Those of an earlier
block are then rotated back by whole blocks, so that every score is measured from the start of the query's block.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .compat import is_exporting
from .lookback import LookBack
from .planning import Plan, Visibility, true_without_sync
from .positions import Positions
from .rotation import KEY, QUERY, CosSin, PositionEncoding, rotate

# Full attention builds its masks for this many tiles at a time, to keep memory linear in length.
_TILES_AT_ONCE = 4
_SCORES_AT_ONCE = 2**22

# A CPU takes a tile's queries in strips of this many, each without the later keys that it cannot see.
QUERIES_IN_A_STRIP = 256

# A GPU's kernel copies a mask whose width is no multiple of this.
_MASK_ALIGNMENT = 8

# Older versions cannot compile attention over a number of tiles that might be 1.
_NEEDS_TWO_TILES = torch.__version__ < "2.13"


class Backend(NamedTuple):
    """How one pass computes attention."""

    encoding: PositionEncoding
    eager: bool
    weight_columns: int  # The width of the attention weights, or 0 if they are not wanted.
    lookback: LookBack | None


class Tiles(NamedTuple):
    """The input of one kernel call. Without indices, each row is a tile; without a bias, it is plainly causal."""

    queries: Positions
    keys: Positions
    bias: Tensor | None
    key_cos_sin: CosSin = None
    query_index: Tensor | None = None
    key_index: Tensor | None = None
    strips: tuple[tuple[slice, slice], ...] = ()  # Runs of queries, each with the leading keys that it needs.

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `[batch, heads, seq, head_dim]` to `[tiles, heads, width, head_dim]`."""
        query = pick(query.transpose(1, 2), self.query_index)
        key = rotate(pick(key.transpose(1, 2), self.key_index), self.key_cos_sin)
        value = pick(value.transpose(1, 2), self.key_index)
        return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)


class Layout:
    """A plain class, as FSDP would round the tensors in a dataclass or a tuple to the precision of the weights."""

    query_cos_sin: CosSin
    key_cos_sin: CosSin

    def __init__(self, plan: Plan, layer: int, backend: Backend) -> None:
        self.write, self.backend, self.encoding = plan.write, backend, backend.encoding
        self.rule, self.queries, self.new_keys, self.keys, self.query_columns = plan.visibility(layer)
        self.scaling = self.encoding.scaling
        self._spread = None if plan.is_whole or plan.columns is None else (plan.columns[layer], plan.tokens.width)
        self.archive_length = 0 if plan.after.archive is None else plan.after.archive.shape[1]

    def as_stored(self, states: Tensor) -> Tensor:
        """New keys or values, `[batch, heads, seq, head_dim]`, with a column for each that the cache expects."""
        return states if self._spread is None else self._spread[0].spread(states, self._spread[1], dim=2)

    def tiles(self) -> Iterator[Tiles]:
        raise NotImplementedError

    def merge(self, results: list[Tensor]) -> Tensor:
        """From one `[tiles, heads, width, n]` for each of `tiles()` to `[batch, seq, heads, n]`."""
        return results[0].transpose(1, 2)

    def _bias(self, queries: Positions, keys: Positions, blocks_back: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The additive mask, with ALiBi's slopes if it has them: `[tiles, 1 or heads, queries, keys]`."""
        visible = self.rule.visible(queries, keys)
        visible[..., 0] |= ~queries.is_real  # A query that sees no key would give NaN.
        bias = torch.zeros((), dtype=dtype, device=visible.device)
        if not self.encoding.rotates:
            query_offset, key_offset, size = queries.position, keys.position, self.rule.size
            if blocks_back is not None:
                query_offset, key_offset = query_offset % size, key_offset % size - blocks_back * size
            distance = query_offset[:, None, :, None] - key_offset[:, None, None, :]
            bias = (-self.encoding.alibi_slope[:, None, None] * distance).to(dtype)
        return torch.where(visible[:, None], bias, -torch.inf)


class WholeRows(Layout):
    """Rows within the first two blocks, as in training. Nothing is gathered, and mostly no mask is needed."""

    def __init__(self, plan: Plan, layer: int, backend: Backend, causal: bool, alike: bool) -> None:
        """`causal` if each row is one document without padding, and `alike` if all have the same positions."""
        super().__init__(plan, layer, backend)
        tokens, encoding, size, cached = self.queries, self.encoding, self.rule.size, plan.after.slots.width > 0
        offset = tokens.position[: 1 if alike else None].clamp(min=0) - size  # From the start of the second block.
        self.query_cos_sin = encoding.cos_sin(offset, QUERY)
        self.key_cos_sin = encoding.cos_sin(offset % size if cached else offset, KEY)
        bias = None if causal and encoding.rotates else self._bias(tokens, tokens, None, encoding.dtype)
        self._tiles = Tiles(tokens, tokens, bias, encoding.cos_sin(offset // size * size, KEY) if cached else None)

    def tiles(self) -> Iterator[Tiles]:
        yield self._tiles


class SingleQuery(Layout):
    """One new token per row. It is rotated twice, so that the cached keys need not be touched.

    One rotation is for its own block, and one for the block before and the sinks. The `bias`,
    `[batch, heads, 2, keys]`, shows each key to the right one, and one softmax spans both.
    """

    def __init__(self, plan: Plan, layer: int, backend: Backend) -> None:
        super().__init__(plan, layer, backend)
        encoding, offset = self.encoding, self.queries.position % self.rule.size
        is_earlier = self.keys.row_position < self.queries.row_position - offset
        self.query_cos_sin = encoding.cos_sin(torch.cat([offset, offset + self.rule.size], dim=1), QUERY)
        self.key_cos_sin = encoding.cos_sin(offset, KEY)
        bias = self._bias(self.queries, self.keys, is_earlier, encoding.log_decay.dtype)
        if encoding.rotates:
            bias = bias.masked_fill(torch.stack([is_earlier, ~is_earlier], dim=1)[:, None], -torch.inf)
        self.bias = bias.expand(-1, len(encoding.alibi_slope), -1, -1).contiguous()


class Tiled(Layout):
    """Any queries against any keys. Up to B queries, with the keys that they see, are gathered into each tile."""

    def __init__(self, plan: Plan, layer: int, backend: Backend, cuts: "Cuts", count: int) -> None:
        """`count` is the number of tiles."""
        super().__init__(plan, layer, backend)
        rule, encoding, queries = self.rule, self.encoding, self.queries
        self.query_cos_sin = encoding.cos_sin(queries.position % rule.size, QUERY)
        self.key_cos_sin = encoding.cos_sin(self.new_keys.position % rule.size, KEY)
        self._padding = None if true_without_sync(queries.is_real.all()) else ~queries.is_real[..., None, None]
        self._queries, self._query_order, rank, opens = cuts
        self._keys, self._key_order, key_position = sorted_by_position(self.keys)

        self._tile = opens.flatten().cumsum(0).view_as(opens) - 1
        self._width = _at_most(rule.size, queries.width)
        output_index = self._tile * self._width + rank * self._queries.is_real
        self._output_index = torch.empty_like(output_index).scatter(1, self._query_order, output_index)

        self._first_key = torch.searchsorted(key_position, rule.window_start(self._queries).contiguous())
        self._first_sink = torch.searchsorted(key_position, self._queries.document_start.contiguous())
        starts = true_indices(opens, count)
        self._starts, self._groups = torch.stack([starts // queries.width, starts % queries.width], dim=1), []
        if _NEEDS_TWO_TILES and torch.compiler.is_compiling():
            self._starts = torch.cat([self._starts, self._starts[:1]])
        if rule.blockwise:
            # Look-back holds a group's scores in memory, which the fused kernel does not.
            at_once = max(1, _SCORES_AT_ONCE // (len(encoding.alibi_slope) * rule.size * rule.max_keys))
            groups = [self._starts] if backend.lookback is None else self._starts.split(at_once)
            key_width = _at_most(2 * rule.size, self.keys.width)
            key_width += -(key_width + rule.sinks) % _MASK_ALIGNMENT
            self._groups = [self._build(starts, key_width) for starts in groups]
        elif is_exporting():
            self._groups = [self._build(self._starts, self.keys.width)]
        else:
            self._keys_seen = torch.searchsorted(key_position, self._queries.row_position) - self._first_key

    def tiles(self) -> Iterator[Tiles]:
        if self._groups:
            yield from self._groups
            return
        for starts in self._starts.split(_TILES_AT_ONCE):
            yield self._build(starts, max(int(self._keys_seen[starts[:, 0], starts[:, 1]].max()), 0) + self._width)

    def merge(self, results: list[Tensor]) -> Tensor:
        outputs = results[0].transpose(1, 2) if len(results) == 1 else torch.cat([r.transpose(1, 2) for r in results])
        merged = pick(outputs, self._output_index)
        return merged if self._padding is None else merged.masked_fill(self._padding.to(merged.device), 0)

    def _build(self, starts: Tensor, key_width: int) -> Tiles:
        """The tiles that open at `starts`, `[tiles, 2]`: a row, and a column among that row's sorted queries."""
        rule, encoding, device, row, start = self.rule, self.encoding, starts.device, starts[:, :1], starts[:, 1:]

        # A tile with too few queries is filled up with copies of its first one.
        column = start + torch.arange(self._width, device=device)
        column = torch.where(column < self._queries.width, column, start)
        column = torch.where(self._tile[row, column] == self._tile[row, start], column, start)
        queries = self._queries.map(lambda field: field[row, column])

        first_key = self._first_key[row, start]
        window = first_key + torch.arange(key_width, device=device)
        sinks = self._first_sink[row, start] + torch.arange(rule.sinks, device=device)
        exists = torch.cat([sinks < first_key, window < self._keys.width], dim=1)
        key_column = torch.cat([sinks, window], dim=1).clamp(max=self._keys.width - 1)
        keys = self._keys.map(lambda field: field[row, key_column]).masked(exists)

        blocks_back = rule.blocks_back(queries.slice(0, 1), keys)
        if rule.blockwise or not encoding.rotates:
            cos_sin = encoding.cos_sin(-blocks_back * rule.size, KEY)
        else:  # Far keys underflow harmlessly.
            distinct, index = blocks_back.unique(return_inverse=True)
            cos_sin = encoding.compute(-distinct * rule.size, KEY)[index].chunk(2, dim=-2)
        query_index = row * self._queries.width + self._query_order[row, column]
        key_index = row * self._keys.width + self._key_order[row, key_column]
        bias = self._bias(queries, keys, blocks_back, encoding.dtype)
        return Tiles(queries, keys, bias, cos_sin, query_index, key_index, _strips(queries, keys))


class Cuts(NamedTuple):
    """Queries in the order of their positions, cut into tiles."""

    queries: Positions
    order: Tensor
    rank: Tensor  # Each one's place in its tile.
    opens: Tensor

    @classmethod
    def of(cls, view: Visibility) -> "Cuts":
        queries, order, _ = sorted_by_position(view.queries)
        rank = _rank_in_tile(queries, view.rule.size, has_past=view.keys.width > queries.width)
        opens = (rank == 0) & queries.is_real
        opens[:, 0] = True
        return cls(queries, order, rank, opens)


def choose_layout(plan: Plan, layer: int, backend: Backend) -> Layout:
    """It takes at most one read."""
    rule, tokens = plan.before.rule, plan.tokens
    reads_all = plan.columns is None or (plan.is_whole and plan.columns[layer + 1] == (0, tokens.width))
    reads_all = reads_all and not is_exporting()  # An exported graph serves every length.
    if reads_all and is_single_query(plan, backend):
        return SingleQuery(plan, layer, backend)
    is_short = reads_all and not plan.before.slots.width and tokens.width <= 2 * rule.size
    if is_short and plan.starts_at_0 and (not plan.padded or torch.compiler.is_compiling()):
        return WholeRows(plan, layer, backend, causal=not plan.padded, alike=not plan.padded)
    cuts = Cuts.of(plan.visibility(layer))
    if not is_short or torch.compiler.is_compiling():
        return Tiled(plan, layer, backend, cuts, *plan.sync.to_host(cuts.opens.sum()))
    facts = (
        tokens.position < 2 * rule.size,
        tokens.is_real & (tokens.document_start == 0),
        tokens.position == tokens.position[0],
    )
    count, fits, causal, alike = plan.sync.to_host(cuts.opens.sum(), *(fact.all() for fact in facts))
    return (
        WholeRows(plan, layer, backend, bool(causal), bool(alike)) if fits else Tiled(plan, layer, backend, cuts, count)
    )


def is_step(plan: Plan) -> bool:
    return plan.tokens.width == 1 and plan.before.slots.width > 0


def is_single_query(plan: Plan, backend: Backend) -> bool:
    return is_step(plan) and plan.columns is None and plan.before.rule.blockwise and not backend.eager


def _strips(queries: Positions, keys: Positions) -> tuple[tuple[slice, slice], ...]:
    if torch.compiler.is_compiling() or not keys.position.is_cpu or queries.width < 2 * QUERIES_IN_A_STRIP:
        return ()
    strips = []
    for start in range(0, queries.width, QUERIES_IN_A_STRIP):
        rows = slice(start, start + QUERIES_IN_A_STRIP)
        needed = keys.is_real & (keys.row_position <= queries.row_position[:, rows].amax(dim=1, keepdim=True))
        strips.append((rows, slice(int((needed * torch.arange(keys.width)).max()) + 1)))
    return tuple(strips)


def _at_most(limit: int, width: int) -> int:
    return limit if is_exporting() else min(limit, width)


def _rank_in_tile(queries: Positions, size: int, has_past: bool) -> Tensor:
    """Cut sorted queries into tiles of at most `size`, and number those in each from 0.

    A tile has room for one block of earlier keys, which goes to its first query. So a block that continues a document
    opens a tile, while the first blocks of documents share tiles, and short documents cost no more than long ones.
    """
    block = queries.row_position // size
    previous_block = block.roll(1, dims=1)
    needs_own_tile = queries.document_start == queries.document_start.roll(1, dims=1)
    if has_past:  # The row's first block may be part full of cached keys, which leaves no room for another document.
        needs_own_tile |= previous_block == block[:, :1]
    index = torch.arange(queries.width, device=block.device)
    opened_at = (index * (needs_own_tile & (block != previous_block))).cummax(dim=1).values
    return (index - opened_at) % size


def sorted_by_position(tokens: Positions) -> tuple[Positions, Tensor, Tensor]:
    """Sort each row by position, with padding last. Also returns the order, and the positions sorted by."""
    position, order = tokens.row_position.masked_fill(~tokens.is_real, 2**63 - 1).sort(dim=1, stable=True)
    return tokens.gather(order), order, position.contiguous()


def pick(states: Tensor, index: Tensor | None) -> Tensor:
    """`states.flatten(0, 1)[index]`, in the form with the fastest backward pass."""
    if index is None:
        return states
    picked = states.flatten(0, 1).index_select(0, index.flatten().to(states.device))
    return picked.view(*index.shape, *states.shape[2:])


def true_indices(flags: Tensor, count: int) -> Tensor:
    """`flags.flatten().nonzero()`, without a sync, where they are known to number `count`."""
    return torch.searchsorted(flags.flatten().cumsum(0), torch.arange(1, count + 1, device=flags.device))
