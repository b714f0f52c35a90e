"""How the planned queries and keys are arranged for a kernel. One layout serves all layers that share a plan.

Keys arrive rotated to their offset in their own block, which is also how the cache keeps them. Those of an earlier
block are then rotated back by whole blocks, so that every score is measured from the start of the query's block.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .attention_kernels import (
    Attended,
    attention_scores,
    beside,
    cast,
    log_denominator,
    pick,
    precise_scores,
    repeat_kv,
    reversed_causal_bias,
    sdpa,
    sdpa_in_strips,
    without_autocast,
)
from .compat import is_exporting, symbolic_int
from .lookback import Fetched
from .planning import Plan, Visibility, is_wide
from .positions import Positions
from .rotation import KEY, QUERY, CosSin, PositionEncoding, rotate, split_cos_sin
from .sequences import Sequence, Sequences, sorted_by_position, true_indices
from .syncing import is_free_to_read, true_without_sync
from .varlen import Varlen

# Full attention builds its masks for this many tiles at a time, and look-back holds this many scores.
_TILES_AT_ONCE = 4
_SCORES_AT_ONCE = 2**22

QUERIES_IN_A_STRIP = 256

# Up to so many keys, an accelerator is better served by one call with a mask than by a call for each document.
_KEYS_FOR_A_MASK = 4096

# Under wide blocks, where most keys are earlier ones, a strip can be longer at little waste.
QUERIES_IN_A_WIDE_STRIP = 1024

# A GPU's kernel copies a mask whose width is no multiple of this.
_MASK_ALIGNMENT = 8

# Older versions cannot compile attention over a number of tiles that might be 1.
_NEEDS_TWO_TILES = torch.__version__ < "2.13"

Kernel = Literal["sdpa", "sdpa_in_strips", "eager", "eager_with_weights"]


def choose_layout(
    plan: Plan, layer: int, encoding: PositionEncoding, implementation: str, weights: bool
) -> "Layout | Varlen":
    """The one place where a layout and its kernel are chosen. It takes at most one sync."""
    view = plan.visibility(layer)
    tokens = plan.tokens
    size = encoding.block_size
    compiling = torch.compiler.is_compiling()
    eager = weights or implementation == "eager"
    is_step = tokens.seq_len == 1 and plan.before.slots.seq_len > 0
    if is_step and plan.columns is None and view.rule.blockwise and not eager and not is_exporting():
        return SingleQuery(view, encoding, plan.padded)

    kernel: Kernel = "sdpa"
    if eager or plan.looks_back is not None:  # Look-back needs the softmax's denominator, which fused kernels hide.
        kernel = "eager_with_weights" if weights else "eager"
    elif implementation == "xpos_varlen" and not is_step:
        return Varlen(view, encoding, plan)
    elif tokens.position.is_cpu and not compiling and not torch.is_grad_enabled():
        kernel = "sdpa_in_strips"

    # An exported graph serves every length.
    is_short = (
        not is_exporting() and not plan.before.slots.seq_len and view.queries.seq_len == tokens.seq_len <= 2 * size
    )
    if is_short and plan.starts_at_0 and (not plan.padded or compiling):
        return WholeRows(view, encoding, plan, kernel, causal=not plan.padded, alike=not plan.padded)
    is_fused = kernel.startswith("sdpa") and encoding.rotates and not compiling
    if is_fused and is_wide(size) and prefers_no_mask(view):
        found = Sequences.of(view, joins_first_blocks=False)
        if count := plan.sync.to_host(found.is_last.sum())[0]:
            return BlockByBlock(view, encoding, plan, found, count)
    tiling = Tiling.of(view)
    if not is_short or compiling:
        return Tiled(view, encoding, plan, kernel, tiling, *plan.sync.to_host(tiling.is_first.sum()))
    position = tokens.position
    facts = position < 2 * size, tokens.is_real & (tokens.document_start == 0), position == position[0]
    count, fits, causal, alike = plan.sync.to_host(tiling.is_first.sum(), *(fact.all() for fact in facts))
    if fits:
        return WholeRows(view, encoding, plan, kernel, bool(causal), bool(alike))
    return Tiled(view, encoding, plan, kernel, tiling, count)


def prefers_no_mask(view: Visibility) -> bool:
    return view.queries.position.is_cpu or view.keys.seq_len > _KEYS_FOR_A_MASK


class Layout:
    """A plain class, as FSDP would round the tensors in a dataclass or a tuple to the precision of the weights."""

    query_cos_sin: CosSin
    key_cos_sin: CosSin  # For the new keys, before they are cached.

    def __init__(self, view: Visibility, encoding: PositionEncoding) -> None:
        self.rule = view.rule
        self.queries = view.queries
        self.keys = view.keys
        self.encoding = encoding

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, fetched: Fetched | None) -> Attended:
        """The inputs are rotated, and `[batch, heads, seq, head_dim]`. `fetched` joins the same softmax."""
        raise NotImplementedError

    def _visible(self, queries: Positions, keys: Positions, padded: bool = True) -> Tensor:
        visible = self.rule.visible(queries, keys)
        if padded:  # A query that sees no key would give NaN.
            visible[..., 0] |= ~queries.is_real
        return visible

    def _bias(self, queries: Positions, keys: Positions, blocks_back: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The additive mask, with ALiBi's slopes if it has them: `[tiles, 1 or heads, queries, keys]`."""
        visible = self._visible(queries, keys)
        bias = torch.zeros((), dtype=dtype, device=visible.device)
        if not self.encoding.rotates:
            query_offset = queries.position
            key_offset = keys.position
            size = self.rule.size
            if blocks_back is not None:
                query_offset = query_offset % size
                key_offset = key_offset % size - blocks_back * size
            distance = query_offset[:, None, :, None] - key_offset[:, None, None, :]
            bias = self.encoding.alibi_bias(distance).to(dtype)
        return torch.where(visible[:, None], bias, -torch.inf)


class SingleQuery(Layout):
    """One new token per row. It is rotated twice, so that the cached keys need not be touched.

    One rotation is for its own block, and one for the block before and the sinks. The mask,
    `[batch, heads, rotations, keys]`, leaves each key the score of the right one. No fused kernel can do that.
    """

    def __init__(self, view: Visibility, encoding: PositionEncoding, padded: bool) -> None:
        super().__init__(view, encoding)
        size = self.rule.size
        offset = self.queries.position % size
        is_earlier = self.keys.position < self.queries.position - offset  # Other documents' keys are hidden anyway.
        self.key_cos_sin = encoding.cos_sin(offset, KEY)
        if not encoding.rotates:
            self.query_cos_sin = None
            self._mask = self._bias(self.queries, self.keys, is_earlier, encoding.log_decay.dtype).contiguous()
            return
        shown = self._visible(self.queries, self.keys, padded)
        is_short = not torch.compiler.is_compiling() and self.keys.seq_len <= size
        if not (is_short and true_without_sync(~is_earlier.any())):  # In the first block, one rotation will do.
            offset = torch.cat([offset, offset + size], dim=1)
            shown = shown & torch.stack([~is_earlier, is_earlier], dim=1)
        self.query_cos_sin = encoding.cos_sin(offset, QUERY)
        self._mask = encoding.log_decay.new_full((shown.shape[0], encoding.num_heads, *shown.shape[1:]), -torch.inf)
        self._mask.masked_fill_(shown.unsqueeze(1), 0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, fetched: Fetched | None) -> Attended:
        batch, heads, rotations, slots = self._mask.shape
        groups = batch * key.shape[1]  # Query heads that share keys become rows of one matmul.
        bias = beside(query, self._mask).view(groups, -1, slots)
        query = query.reshape(groups, -1, key.shape[3])
        with without_autocast(query):
            scores = precise_scores(query, key.flatten(0, 1), bias, self.encoding.scaling)
            if rotations > 1:
                scores = scores.view(groups, -1, rotations, slots).amax(dim=2)
            weights = scores.softmax(dim=-1)
        dropped = cast(nn.functional.dropout(weights, dropout) if dropout else weights, value.dtype)
        output = torch.bmm(dropped, value.flatten(0, 1)).view(batch, 1, heads, -1)
        if fetched is not None:
            output = fetched.joined(output, log_denominator(scores, weights).view(batch, 1, heads, 1))
        return output, None


class Tiles(NamedTuple):
    """The input of one kernel call. Without indices, each row is a tile; without a bias, it is plainly causal."""

    queries: Positions
    keys: Positions
    bias: Tensor | None
    key_cos_sin: CosSin
    query_index: Tensor | None = None
    key_index: Tensor | None = None
    strips: tuple[tuple[slice, slice], ...] = ()

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `[batch, heads, seq, head_dim]` to `[tiles, heads, seq, head_dim]`."""
        query = pick(query.transpose(1, 2), self.query_index).transpose(1, 2)
        key, value = (pick(states.transpose(1, 2), self.key_index).transpose(1, 2) for states in (key, value))
        return query, rotate(key, self.key_cos_sin), value


class TileLayout(Layout):
    """Attention over groups of tiles, whose results are merged."""

    def __init__(self, view: Visibility, encoding: PositionEncoding, plan: Plan, kernel: Kernel) -> None:
        super().__init__(view, encoding)
        self._kernel = kernel
        self._weight_columns = int(plan.after.length) if kernel == "eager_with_weights" else 0
        self._groups: list[Tiles] = []

    def tiles(self) -> Iterator[Tiles]:
        yield from self._groups

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, fetched: Fetched | None) -> Attended:
        results = []
        log_sums = []
        scaling = self.encoding.scaling
        for tiles in self.tiles():
            q, k, v = tiles.gather(query, key, value)
            if self._kernel.startswith("eager"):
                scores = attention_scores(q, k, tiles.bias, scaling)
                weights = scores.softmax(dim=-1)
                if fetched is not None:
                    log_sums.append(log_denominator(scores, weights))
                weights = nn.functional.dropout(weights, dropout).to(value.dtype)
                results.append(
                    self._by_column(weights, tiles.keys) if self._weight_columns else weights @ repeat_kv(v, q)
                )
            elif tiles.strips and tiles.bias is not None:
                results.append(sdpa_in_strips(q, k, v, tiles.bias, tiles.strips, scaling, dropout))
            else:
                results.append(sdpa(q, k, v, tiles.bias, scaling, dropout))
        merged = self._merge(results)
        if not self._weight_columns:
            return merged if fetched is None else fetched.joined(merged, self._merge(log_sums)), None

        # The output is computed from the very weights that are returned, so that it has gradients with respect to them.
        if fetched is None:
            weights = merged.transpose(1, 2)
            value = self._by_column(value.mT, self.keys).mT
        else:
            weights = fetched.joined_weights(merged, self._merge(log_sums)).transpose(1, 2)
            value = fetched.values
        return (weights @ repeat_kv(value, query)).transpose(1, 2), weights

    def _merge(self, results: list[Tensor]) -> Tensor:
        """From one `[tiles, heads, seq, n]` for each of `tiles()` to `[batch, seq, heads, n]`."""
        return results[0].transpose(1, 2) if len(results) == 1 else torch.cat([r.transpose(1, 2) for r in results])

    def _back_by(self, blocks: Tensor) -> CosSin:
        """What rotates each key back by so many whole blocks. Far keys underflow harmlessly."""
        encoding = self.encoding
        if not encoding.rotates or (self.rule.blockwise and encoding.tables):
            return encoding.cos_sin(-blocks * self.rule.size, KEY)
        distinct = torch.arange(2, device=blocks.device)
        if not self.rule.blockwise:
            distinct, blocks = blocks.unique(return_inverse=True)
        return split_cos_sin(encoding.compute(-distinct * self.rule.size, KEY)[blocks])

    def _by_column(self, states: Tensor, keys: Positions) -> Tensor:
        """Move each entry of the last dimension to its key's column. Those of padding are left out."""
        index = (keys.column + 1).to(states.device)[:, None, None, :].expand_as(states)
        return states.new_zeros(*states.shape[:-1], self._weight_columns + 1).scatter_add(-1, index, states)[..., 1:]


class WholeRows(TileLayout):
    """Rows within the first two blocks, as in training. Nothing is gathered, and mostly no mask is needed."""

    def __init__(
        self, view: Visibility, encoding: PositionEncoding, plan: Plan, kernel: Kernel, causal: bool, alike: bool
    ) -> None:
        """`causal` if each row is one document without padding, and `alike` if all have the same positions."""
        super().__init__(view, encoding, plan, kernel)
        tokens = self.queries
        size = self.rule.size
        cached = plan.is_cached
        offset = tokens.position[: 1 if alike else None].clamp(min=0) - size  # From the start of the second block.
        self.query_cos_sin = encoding.cos_sin(offset, QUERY)
        self.key_cos_sin = encoding.cos_sin(offset % size if cached else offset, KEY)
        bias = None if causal and encoding.rotates else self._bias(tokens, tokens, None, encoding.dtype)
        self._groups = [Tiles(tokens, tokens, bias, encoding.cos_sin(offset // size * size, KEY) if cached else None)]


class Tiling(NamedTuple):
    """Queries in the order of their positions, cut into tiles of at most a block."""

    queries: Positions
    order: Tensor
    rank: Tensor  # Each one's place in its tile.
    is_first: Tensor

    @classmethod
    def of(cls, view: Visibility) -> "Tiling":
        """A tile has room for one block of earlier keys, which goes to its first query.

        So a block that continues a document starts a tile, while the first blocks of documents share tiles, and short
        documents cost no more than long ones.
        """
        queries, order, _ = sorted_by_position(view.queries)
        size = view.rule.size
        block = queries.row_position // size
        previous_block = block.roll(1, dims=1)
        needs_own_tile = queries.document_start == queries.document_start.roll(1, dims=1)
        if view.keys.seq_len > queries.seq_len:  # Cached keys in the first block leave no room for another document.
            needs_own_tile |= previous_block == block[:, :1]
        index = torch.arange(queries.seq_len, device=block.device)
        rank = (index - (index * (needs_own_tile & (block != previous_block))).cummax(dim=1).values) % size
        return cls(queries, order, rank, (rank == 0) & (queries.is_real | (index == 0)))


class Tiled(TileLayout):
    """Any queries against any keys. Up to B queries, with the keys that they see, are gathered into each tile."""

    def __init__(
        self, view: Visibility, encoding: PositionEncoding, plan: Plan, kernel: Kernel, tiling: Tiling, count: int
    ) -> None:
        """`count` is the number of tiles."""
        super().__init__(view, encoding, plan, kernel)
        rule = self.rule
        queries = self.queries
        self.query_cos_sin = encoding.cos_sin(queries.position % rule.size, QUERY)
        self.key_cos_sin = encoding.cos_sin(view.new_keys.position % rule.size, KEY)
        self._padding = None if true_without_sync(queries.is_real.all()) else ~queries.is_real[..., None, None]
        self._queries, self._query_order, rank, is_first = tiling
        self._keys, self._key_order, key_position = sorted_by_position(self.keys)

        self._tile = is_first.flatten().cumsum(0).view_as(is_first) - 1
        self._tile_len = _at_most(rule.size, queries.seq_len, rule.size)
        output_index = self._tile * self._tile_len + rank * self._queries.is_real
        self._output_index = torch.empty_like(output_index).scatter(1, self._query_order, output_index)

        self._first_key = torch.searchsorted(key_position, rule.window_start(self._queries).contiguous())
        self._first_sink = torch.searchsorted(key_position, self._queries.document_start.contiguous())
        starts = true_indices(is_first, count)
        self._starts = torch.stack([starts // queries.seq_len, starts % queries.seq_len], dim=1)
        if _NEEDS_TWO_TILES and torch.compiler.is_compiling():
            self._starts = torch.cat([self._starts, self._starts[:1]])
        if rule.blockwise:
            at_once = max(1, _SCORES_AT_ONCE // (encoding.num_heads * rule.size * rule.max_keys))
            groups = [self._starts] if plan.looks_back is None else self._starts.split(at_once)
            key_len = _at_most(2 * rule.size, self.keys.seq_len, rule.size)
            key_len += -(key_len + rule.sinks) % _MASK_ALIGNMENT
            self._groups = [self._build(starts, key_len) for starts in groups]
        elif is_exporting():
            self._groups = [self._build(self._starts, self.keys.seq_len)]
        else:
            self._keys_seen = torch.searchsorted(key_position, self._queries.row_position) - self._first_key

    def tiles(self) -> Iterator[Tiles]:
        """Those of full attention are built as they are needed, to keep memory linear in length."""
        yield from self._groups
        for starts in () if self._groups else self._starts.split(_TILES_AT_ONCE):
            yield self._build(starts, max(int(self._keys_seen[starts[:, 0], starts[:, 1]].max()), 0) + self._tile_len)

    def _merge(self, results: list[Tensor]) -> Tensor:
        merged = pick(super()._merge(results), self._output_index)
        return merged if self._padding is None else merged.masked_fill(self._padding.to(merged.device), 0)

    def _build(self, starts: Tensor, key_len: int) -> Tiles:
        """The tiles that begin at `starts`, `[tiles, 2]`: a row, and a column among that row's sorted queries."""
        rule = self.rule
        encoding = self.encoding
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
        cos_sin = self._back_by(blocks_back)
        query_index = row * self._queries.seq_len + self._query_order[row, column]
        key_index = row * self._keys.seq_len + self._key_order[row, key_column]
        bias = self._bias(queries, keys, blocks_back, encoding.dtype)
        strips = _strips(queries, keys) if self._kernel == "sdpa_in_strips" else ()
        return Tiles(queries, keys, bias, cos_sin, query_index, key_index, strips)


class BlockByBlock(TileLayout):
    """For wide blocks, whose masks would take gigabytes: each of the `Sequences` is a tile, and a call of its own.

    A square tile is plainly causal. In any other, the queries stand in reverse, for `reversed_causal_bias`.
    """

    def __init__(self, view: Visibility, encoding: PositionEncoding, plan: Plan, found: Sequences, count: int) -> None:
        """`count` is the number of sequences."""
        super().__init__(view, encoding, plan, "sdpa")
        self.query_cos_sin = encoding.cos_sin(self.queries.position % self.rule.size, QUERY)
        self.key_cos_sin = encoding.cos_sin(view.new_keys.position % self.rule.size, KEY)
        is_real = self.queries.is_real
        self._padding = None if true_without_sync(is_real.all()) else ~is_real[..., None, None]
        self._sequences = found.listed(count)
        self._key_order = found.key_order
        # An accelerator needs whole masks, and autograd would keep them all. Padding queries cost less.
        fills_up = torch.is_grad_enabled() and not is_free_to_read(is_real) and not plan.before.slots.seq_len
        self._output_index = torch.zeros_like(found.query_order)
        self._query_indices = []
        done = 0
        for sequence in self._sequences:
            index = found.query_order[sequence.row, sequence.queries] + sequence.row * self.queries.seq_len
            padding = sequence.earlier_keys * fills_up
            index = index.flip(0) if sequence.earlier_keys > padding else index
            self._query_indices.append(torch.cat([index[:1].expand(padding), index])[None])
            done += padding + len(index)
            self._output_index.put_(index, torch.arange(done - len(index), done, device=index.device))
        if self.rule.blockwise:
            self._groups = list(self.tiles())

    def tiles(self) -> Iterator[Tiles]:
        """Those of full attention are built as they are needed, to keep memory linear in length."""
        yield from self._groups or map(self._build, self._sequences, self._query_indices)

    def _merge(self, results: list[Tensor]) -> Tensor:
        parts = [result.transpose(1, 2) for result in results]
        merged = pick(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), self._output_index)
        return merged if self._padding is None else merged.masked_fill(self._padding.to(merged.device), 0)

    def _build(self, sequence: Sequence, query_index: Tensor) -> Tiles:
        rule = self.rule
        encoding = self.encoding
        order = self._key_order[sequence.row]
        key_index = torch.cat([order[sequence.sinks], order[sequence.keys]])[None] + sequence.row * self.keys.seq_len
        queries = self.queries.map(lambda field: field.take(query_index))
        keys = self.keys.map(lambda field: field.take(key_index))
        cos_sin = self._back_by(rule.blocks_back(queries.slice(0, 1), keys)) if sequence.block else None
        is_whole = len(self._key_order) == 1 and true_without_sync((key_index.diff() == 1).all())
        stored = None if is_whole and keys.seq_len == self.keys.seq_len else key_index  # Mostly nothing is copied.
        if queries.seq_len == keys.seq_len:
            return Tiles(queries, keys, None, cos_sin, query_index, stored)
        bias = reversed_causal_bias(queries.seq_len, keys.seq_len, encoding.dtype, order.device)
        starts = range(0, queries.seq_len, QUERIES_IN_A_WIDE_STRIP)
        strips = tuple((slice(at, at + QUERIES_IN_A_WIDE_STRIP), slice(keys.seq_len - at)) for at in starts)
        return Tiles(queries, keys, bias, cos_sin, query_index, stored, strips)


def _strips(queries: Positions, keys: Positions) -> tuple[tuple[slice, slice], ...]:
    """Runs of a tile's queries, each with the leading keys that it needs."""
    strips = []
    for start in range(0, queries.seq_len, QUERIES_IN_A_STRIP) if queries.seq_len >= 2 * QUERIES_IN_A_STRIP else ():
        rows = slice(start, start + QUERIES_IN_A_STRIP)
        needed = keys.is_real & (keys.row_position <= queries.row_position[:, rows].amax(dim=1, keepdim=True))
        strips.append((rows, slice(int((needed * torch.arange(keys.seq_len)).max()) + 1)))
    return tuple(strips)


def _at_most(limit: int, seq_len: int, block_size: int) -> int:
    """An exported graph may not compare a length with a limit. But it can take a size from a tensor."""
    if not is_exporting():
        return min(limit, seq_len)
    return (
        symbolic_int(torch.scalar_tensor(seq_len, dtype=torch.long).clamp(max=limit)) if is_wide(block_size) else limit
    )
