"""How queries and keys are arranged for the attention kernel. A layout is planned once and serves many layers.

Keys arrive turned to their place in their own block, which is also how the cache keeps them. Those of an earlier
block are then moved back by whole blocks, so every score is measured from the start of the query's block.

- `Tiling` is the general case: it gathers up to B queries, with the keys that they see, into each tile.
- `WholeRows` serves rows within the first two blocks, as in training. It gathers nothing, and mostly needs no mask.
- `Step` serves one new token per row. It turns the query twice, and so leaves cached keys alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .cache import Write
from .positions import Blocks, Span, Tokens, known
from .rotation import PositionEncoding, Turn, rotate

_NEVER = torch.iinfo(torch.long).max

# Full attention builds its masks for this many tiles at a time, to keep memory linear in length.
_TILES_AT_ONCE = 4


@dataclass(frozen=True)
class Frame:
    """What all layouts of one forward pass share."""

    blocks: Blocks
    encoding: PositionEncoding
    dtype: torch.dtype
    eager: bool
    weight_columns: int | None  # The width of the attention weights, if they are wanted.

    def turn(self, role: str, place: Tensor) -> Turn:
        return self.encoding.turn(role, place, self.dtype)

    def turn_in_own_block(self, role: str, tokens: Tokens) -> Turn:
        return self.turn(role, tokens.position % self.blocks.size)

    def bias(self, queries: Tokens, keys: Tokens, key_behind: Tensor | None = None) -> Tensor:
        """The additive mask, with ALiBi's slopes if it has them: `[tiles, 1 or heads, queries, keys]`."""
        visible = self.blocks.visible(queries, keys)
        visible[..., 0] |= ~queries.real  # A query that sees no key would give NaN.
        bias = torch.zeros((), dtype=self.dtype, device=visible.device)
        if not self.encoding.rotates:
            query_place, key_place, size = queries.position, keys.position, self.blocks.size
            if key_behind is not None:
                query_place, key_place = query_place % size, key_place % size - key_behind * size
            slope = self.encoding.table("alibi_slope", visible.device, self.dtype)[:, None, None]
            bias = (slope * (key_place[:, None, None, :] - query_place[:, None, :, None])).to(self.dtype)
        return torch.where(visible[:, None], bias, -torch.inf)


@dataclass
class Tiles:
    """The input of one kernel call. Without indices, each row is a tile; without a bias, it is plainly causal."""

    queries: Tokens
    keys: Tokens
    bias: Tensor | None
    key_turn: Turn = None
    query_index: Tensor | None = None
    key_index: Tensor | None = None

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `[batch, heads, seq, head_dim]` to `[tiles, heads, width, head_dim]`."""
        query = _pick(query.transpose(1, 2), self.query_index)
        key = rotate(_pick(key.transpose(1, 2), self.key_index), self.key_turn)
        value = _pick(value.transpose(1, 2), self.key_index)
        return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)


class Layout:
    """A plain class, as FSDP would round the tables in a dataclass or a tuple to the precision of the weights."""

    query_turn: Turn
    key_turn: Turn
    outputs: Span | None = None  # The columns whose outputs are wanted, if not all.
    write: Write | None = None  # How the new keys enter the cache.

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.scaling = frame.encoding.scaling if frame.encoding.rotates else frame.encoding.head_dim**-0.5

    def tiles(self) -> Iterator[Tiles]:
        raise NotImplementedError

    def restore(self, results: list[Tensor]) -> Tensor:
        """From one `[tiles, heads, width, n]` for each of `tiles()` to `[batch, seq, heads, n]`."""
        return results[0].transpose(1, 2)


class WholeRows(Layout):
    """Rows whose positions all lie below 2B, measured from B."""

    def __init__(self, frame: Frame, tokens: Tokens, causal: bool, cached: bool) -> None:
        super().__init__(frame)
        size = frame.blocks.size
        place = tokens.position.clamp(min=0) - size
        if known((place == place[0]).all()):  # Then one row of each table serves the batch.
            place = place[:1]
        self.query_turn = frame.turn("query", place)
        self.key_turn = frame.turn("key", place % size if cached else place)
        bias = None if causal and frame.encoding.rotates else frame.bias(tokens, tokens)
        # Keys for a cache are turned to their own block first, and those of block 0 moved back afterwards.
        self._tiles = Tiles(tokens, tokens, bias, frame.turn("key", place // size * size) if cached else None)

    def tiles(self) -> Iterator[Tiles]:
        yield self._tiles


class Step(Layout):
    """One query per row, against the first `keys.width` slots of the cache.

    The query is turned twice: for its own block, and for the block before and the sinks. The bias,
    `[batch, heads, 2, keys]`, shows each key to the right one, and one softmax spans both.
    """

    def __init__(self, frame: Frame, query: Tokens, keys: Tokens, heads: int) -> None:
        super().__init__(frame)
        size = frame.blocks.size
        place = query.position % size
        is_earlier = keys.time < query.time - place
        self.query_turn = frame.turn("query", torch.cat([place, place + size], dim=1))
        self.key_turn = frame.turn("key", place)
        bias = frame.bias(query, keys, is_earlier)
        if frame.encoding.rotates:
            bias = bias.masked_fill(torch.stack([is_earlier, ~is_earlier], dim=1)[:, None], -torch.inf)
        self.bias = bias.expand(-1, heads, -1, -1).contiguous()


class Tiling(Layout):
    """Any queries against any keys, in any order. Queries are among the new keys, and those among all keys."""

    def __init__(self, frame: Frame, queries: Tokens, new_keys: Tokens, keys: Tokens) -> None:
        super().__init__(frame)
        self.query_turn = frame.turn_in_own_block("query", queries)
        self.key_turn = frame.turn_in_own_block("key", new_keys)
        self._padding = None if known(queries.real.all()) else ~queries.real
        self._queries, query_order, _ = _in_order(queries)
        self._keys, key_order, key_time = _in_order(keys)
        self._query_order, self._key_order = _flat(query_order), _flat(key_order)

        size = frame.blocks.size
        rank = _rank_in_tile(self._queries, size, has_past=keys.width > queries.width)
        opens = (rank == 0) & self._queries.real
        opens[:, 0] = True
        self._tile = opens.flatten().cumsum(0).view_as(opens) - 1
        self._width = min(size, queries.width)
        seat = self._tile * self._width + rank * self._queries.real
        self._seat = torch.empty_like(seat).scatter(1, query_order, seat)

        self._first_key = torch.searchsorted(key_time, frame.blocks.horizon(self._queries).contiguous())
        self._first_sink = torch.searchsorted(key_time, self._queries.document.contiguous())
        self._starts = opens.nonzero()
        torch._check(self._starts.shape[0] > 0)  # torch.compile cannot tell by itself.
        if frame.blocks.bounded:
            self._all_tiles = self._build(self._starts, min(2 * size, keys.width))
        else:
            self._keys_seen = torch.searchsorted(key_time, self._queries.time.contiguous()) - self._first_key

    def tiles(self) -> Iterator[Tiles]:
        if self.frame.blocks.bounded:
            yield self._all_tiles
            return
        for starts in self._starts.split(_TILES_AT_ONCE):
            earlier_keys = int(self._keys_seen[starts[:, 0], starts[:, 1]].max())
            yield self._build(starts, max(earlier_keys, 0) + self._width)

    def restore(self, results: list[Tensor]) -> Tensor:
        seats = results[0].transpose(1, 2) if len(results) == 1 else torch.cat([r.transpose(1, 2) for r in results])
        restored = _pick(seats, self._seat)
        if self._padding is None:
            return restored
        return restored.masked_fill(self._padding[:, :, None, None].to(restored.device), 0)

    def _build(self, starts: Tensor, key_width: int) -> Tiles:
        """The tiles that open at `starts`, `[tiles, 2]`: a row, and a column among that row's ordered queries."""
        frame, device = self.frame, starts.device
        row, start = starts[:, :1], starts[:, 1:]

        # Seats beyond a tile's last query repeat its first one.
        column = start + torch.arange(self._width, device=device)
        column = torch.where(column < self._queries.width, column, start)
        column = torch.where(self._tile[row, column] == self._tile[row, start], column, start)
        queries = self._queries.map(lambda field: field[row, column])

        first_key = self._first_key[row, start]
        window = first_key + torch.arange(key_width, device=device)
        sinks = self._first_sink[row, start] + torch.arange(frame.blocks.sinks, device=device)
        exists = torch.cat([window < self._keys.width, sinks < first_key], dim=1)
        key_column = torch.cat([window, sinks], dim=1).clamp(max=self._keys.width - 1)
        keys = self._keys.map(lambda field: field[row, key_column]).only(exists)

        behind = frame.blocks.behind(queries.cut(0, 1), keys)
        if frame.blocks.bounded:
            key_turn = frame.turn("key", -behind * frame.blocks.size)
        else:
            key_turn = frame.encoding.move_keys_back(behind, frame.dtype)
        indices = self._query_order[row, column], self._key_order[row, key_column]
        return Tiles(queries, keys, frame.bias(queries, keys, behind), key_turn, *indices)


def _rank_in_tile(queries: Tokens, size: int, has_past: bool) -> Tensor:
    """Cut ordered queries into tiles of at most `size`, and number those in each from 0.

    A tile has room for one block of earlier keys, which goes to its first query. So a block that continues a document
    opens a tile, while the first blocks of documents share tiles, and short documents cost no more than long ones.
    """
    block = queries.time // size
    previous_block = block.roll(1, dims=1)
    needs_own_tile = queries.document == queries.document.roll(1, dims=1)
    if has_past:  # The row's first block may be part full of cached keys, which leaves no room for another document.
        needs_own_tile |= previous_block == block[:, :1]
    index = torch.arange(queries.width, device=block.device)
    opened_at = (index * (needs_own_tile & (block != previous_block))).cummax(dim=1).values
    return (index - opened_at) % size


def _in_order(tokens: Tokens) -> tuple[Tokens, Tensor, Tensor]:
    """Sort each row by time, with padding last. Also returns the order and the times."""
    time, order = tokens.time.masked_fill(~tokens.real, _NEVER).sort(dim=1, stable=True)
    return tokens.take(order), order, time.contiguous()


def _flat(index: Tensor) -> Tensor:
    return index + torch.arange(index.shape[0], device=index.device)[:, None] * index.shape[1]


def _pick(states: Tensor, index: Tensor | None) -> Tensor:
    """`states.flatten(0, 1)[index]`, in the form with the fastest backward pass."""
    if index is None:
        return states
    picked = states.flatten(0, 1).index_select(0, index.flatten().to(states.device))
    return picked.view(*index.shape, *states.shape[2:])
