"""Where each token stands, new or cached, and who sees whom.

All later stages work from `Positions`, so padding, packed documents, a cache and a skipped prompt are one case.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .configuration_xpos import XPosConfig

# Which tokens `crop` must be able to take back: all, or the drafts that a model verifies, or an assistant's own.
Recording = Literal["all", "drafts", "assistant"]


class Positions(NamedTuple):
    """Those of some tokens, as integer tensors of one shape, usually `[batch, seq]`.

    Attributes:
        position: The position in its document. Padding repeats that of the last real token, or -1 before the first.
        document_start: Where its document starts, if a row's documents are laid end to end on block borders.
        column: The column in the row, counting all earlier calls; -1 for padding and for empty cache slots.
    """

    position: Tensor
    document_start: Tensor
    column: Tensor

    @classmethod
    def before_start(cls, batch_size: int, device: torch.device) -> "Positions":
        position = torch.full((batch_size, 1), -1, device=device)
        return cls(position, torch.zeros_like(position), position)

    @property
    def is_real(self) -> Tensor:
        return self.column >= 0

    @property
    def row_position(self) -> Tensor:
        """The position across all of a row's documents."""
        return self.document_start + self.position

    @property
    def seq_len(self) -> int:
        return self.position.shape[-1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Positions":
        return Positions(function(self.position), function(self.document_start), function(self.column))

    def gather(self, index: Tensor) -> "Positions":
        return self.map(lambda field: field.gather(1, index))

    def slice(self, start: int | None, stop: int | None) -> "Positions":
        return self.map(lambda field: field[:, start:stop])

    def concat(self, later: "Positions") -> "Positions":
        return Positions(*[torch.cat(pair, dim=1) for pair in zip(self, later, strict=True)])

    def masked(self, kept: Tensor) -> "Positions":
        """Make all tokens padding, except where `kept`."""
        return Positions(self.position, self.document_start, self.column.masked_fill(~kept, -1))

    def shifted(self, distance: Tensor | int) -> "Positions":
        return Positions(self.position + distance, self.document_start, self.column)

    def last_real(self) -> "Positions":
        """Of each row; its first token if it has no real one."""
        return self.gather(self.column.argmax(dim=1, keepdim=True))


class BlockRule(NamedTuple):
    """A query sees its own block, the block before and the sinks; or its whole document, if not `blockwise`."""

    size: int
    sinks: int
    blockwise: bool

    @classmethod
    def from_config(cls, config: XPosConfig, sinks: int | None = None) -> "BlockRule":
        """`sinks` takes the place of the config's number."""
        size = config.attention_block_size
        sinks = config.num_sink_tokens if sinks is None else sinks
        if type(sinks) is not int or not 0 <= sinks <= size:
            raise ValueError(f"num_sink_tokens must be from 0 to attention_block_size ({size}); got {sinks!r}.")
        # Full attention sees the first tokens anyway, where they really stand.
        return cls(size, sinks if config.blockwise else 0, config.blockwise)

    @property
    def max_keys(self) -> int:
        return self.sinks + 2 * self.size

    def window_start(self, queries: Positions) -> Tensor:
        """The first row position that each query sees, sinks aside."""
        if not self.blockwise:
            return queries.document_start
        return torch.add(queries.document_start, (queries.position // self.size - 1).clamp(min=0), alpha=self.size)

    def visible(self, queries: Positions, keys: Positions) -> Tensor:
        """`[..., queries, keys]`"""
        key_position = keys.row_position.masked_fill_(keys.column < 0, -1).unsqueeze(-2)
        seen = key_position >= self.window_start(queries).unsqueeze(-1)
        if self.sinks:
            seen |= (key_position >= queries.document_start[..., None]) & (keys.position < self.sinks)[..., None, :]
        return seen & (key_position <= queries.row_position.unsqueeze(-1))

    def blocks_back(self, query: Positions, keys: Positions) -> Tensor:
        """How many blocks each key stands before one query per row. A sink stands in the previous block."""
        distance = query.position // self.size - keys.position // self.size
        return (distance * (query.document_start == keys.document_start)).clamp(0, 1 if self.blockwise else None)


class KeptColumns(NamedTuple):
    """The `first` so many and the `last` so many columns of a row."""

    first: int
    last: int

    def select(self, states: Tensor) -> Tensor:
        """Of `[batch, seq, ...]`."""
        if self.first + self.last >= (seq_len := states.shape[1]):
            return states
        return torch.cat([states[:, : self.first], states[:, seq_len - self.last :]], dim=1)

    def spread(self, states: Tensor, seq_len: int) -> Tensor:
        """The reverse, for `[batch, heads, seq, head_dim]`, with zeros in the other columns."""
        if (missing := seq_len - states.shape[2]) == 0:
            return states
        first, last = states.tensor_split([self.first], dim=2)
        return torch.cat([first, states.new_zeros(*states.shape[:2], missing, states.shape[3]), last], dim=2)


def locate(
    last: Positions,
    seen: int | Tensor,
    length: int,
    is_real: Tensor | None,
    position_ids: Tensor | None,
    block_size: int,
) -> Positions:
    """Locate `length` new columns after `seen` earlier ones, whose last real token in each row was `last`."""
    batch_size = last.position.shape[0]
    device = last.position.device
    counts = torch.arange(1, length + 1, device=device)
    column = (counts + (seen - 1)).expand(batch_size, -1)
    if is_real is not None:
        is_real = is_real.to(device)
        column = column.masked_fill(~is_real, -1)
    if position_ids is None:
        position = last.position + (counts if is_real is None else is_real.cumsum(1))
        return Positions(position, last.document_start.expand(-1, length), column)

    fits = position_ids.shape[-1:] == (length,) and position_ids.shape[:-1] in ((), (1,), (batch_size,))
    if position_ids.is_floating_point() or not fits:
        found = f"{position_ids.dtype} of the shape {tuple(position_ids.shape)}"
        raise ValueError(f"position_ids must be integers of the shape {(batch_size, length)}; got {found}.")
    position = position_ids.to(device, torch.long).expand(batch_size, -1)
    if is_real is not None:
        latest_real = (counts * is_real).cummax(1).values
        position = torch.cat([last.position, position], dim=1).gather(1, latest_real)
    previous = torch.cat([last.position, position], dim=1)[:, :-1]
    restarts = (position <= previous) & (column >= 0)
    document_start = last.document_start + (restarts * (previous // block_size + 1) * block_size).cumsum(1)
    return Positions(position, document_start, column)


class Write(NamedTuple):
    """How a pass's keys enter each layer: into one `slot`; or appended, after which only the indices `kept` stay."""

    slot: Tensor | None = None  # [batch, 1, 1, 1]
    kept: Tensor | None = None


class History(NamedTuple):
    """What a cache has seen, for all layers. No method changes a tensor: each returns a new history."""

    rule: BlockRule
    static_slots: int  # How many a static cache has; 0 for any other.
    recording: Recording | None
    length: int | Tensor  # All columns so far, with padding and those no longer stored.
    padding: Tensor  # How many of each row's columns were padding.
    complete_from: Tensor  # The row position from which no key has been dropped.
    last: Positions  # Each row's last real token.
    slots: Positions  # The token in each slot of the layers' storage.
    archive: Tensor | None = None  # Each column's row position, if every key is kept; -1 for those to leave out.

    @classmethod
    def empty(cls, rule: BlockRule, batch_size: int, device: torch.device) -> "History":
        start = Positions.before_start(batch_size, device)
        return cls(rule, 0, None, 0, start.document_start, start.document_start, start, start.slice(0, 0))

    @classmethod
    def of_visible_keys(cls, rule: BlockRule, length: int, last: Positions, slots: Positions) -> "History":
        """For a stand-in that brings just the keys that each row sees. A plan then only appends the new ones."""
        zeros = torch.zeros_like(last.position)
        return cls(rule, 0, "all", length, zeros, zeros, last, slots)

    @property
    def capacity(self) -> int:
        return self.static_slots or self.rule.max_keys

    def replace(self, **changes: Any) -> "History":
        """As `_replace`, which torch 2.11 cannot compile."""
        return History(**{**self._asdict(), **changes})

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "History":
        padding = function(self.padding)
        complete_from = function(self.complete_from)
        archive = None if self.archive is None else function(self.archive)
        return History(*self[:4], padding, complete_from, self.last.map(function), self.slots.map(function), archive)

    def tensors(self) -> list[Tensor | int]:
        """Those of a static cache: the length, and then the others in the order of `map_rows`."""
        return [self.length, self.padding, self.complete_from, *self.last, *self.slots]

    def agrees_with(self, attention_mask: Tensor) -> bool:
        """Whether a mask of the whole text has as much padding in the cached columns as they had."""
        padding = (attention_mask[:, : int(self.length)] == 0).count_nonzero(dim=1)
        return torch.equal(padding[:, None].to(self.padding.device), self.padding)

    def dropping_keys_before(self, query: Positions) -> "History":
        """Note that keys before this query's window may be gone."""
        return self.replace(complete_from=torch.maximum(self.complete_from, self.rule.window_start(query)))

    def archiving(self, tokens: Positions, is_left_out: Tensor) -> "History":
        position = tokens.row_position.masked_fill(is_left_out, -1)
        return self.replace(archive=position if self.archive is None else torch.cat([self.archive, position], dim=1))

    def store(self, tokens: Positions, needed: KeptColumns | None, in_place: bool) -> tuple["History", Write]:
        """Find room for the keys of `tokens`, of which `self.last` is the last. Later calls see only the `needed`."""
        evicts = self.rule.blockwise and self.recording is None
        seq_len = self.slots.seq_len
        if evicts and in_place and seq_len == self.capacity:
            slot = self._priority().argmin(dim=1, keepdim=True)
            slots = Positions(*[old.scatter(1, slot, new) for old, new in zip(self.slots, tokens, strict=True)])
            # Padding takes a slot too: the one that the next real token would have taken.
            history = self.dropping_keys_before(tokens.shifted(tokens.column < 0))
            return history.replace(slots=slots), Write(slot=slot.view(-1, 1, 1, 1))
        history = self.replace(slots=self.slots.concat(tokens))
        kept = None
        if evicts and (self.static_slots or history.slots.seq_len > self.rule.max_keys):
            history, kept = history.evict()
        elif needed is not None and sum(needed) < tokens.seq_len:
            index = torch.arange(seq_len + tokens.seq_len, device=tokens.column.device).expand(len(tokens.column), -1)
            kept = KeptColumns(seq_len + needed.first, needed.last).select(index)
            history = history.replace(slots=history.slots.gather(kept))
        return history, Write(kept=kept)

    def evict(self) -> tuple["History", Tensor]:
        """Keep exactly `capacity` slots. Also returns where each one was."""
        count = self.capacity
        seq_len = self.slots.seq_len
        priority, kept = torch.nn.functional.pad(self._priority(), (0, max(count - seq_len, 0)), value=-1).topk(count)
        kept = kept.clamp(max=seq_len - 1)
        history = self.replace(slots=self.slots.gather(kept).masked(priority >= 0))
        return history.dropping_keys_before(self.last), kept

    def cropped(self, length: int) -> "History":
        slots = self.slots.masked(self.slots.column < length)
        last = Positions.before_start(len(slots.column), slots.column.device).concat(slots).last_real()
        needed_from = self.rule.window_start(last.shifted(1))
        # An assistant's tokens are verified, so it may forget.
        if self.recording != "assistant" and (needed_from < self.complete_from).any():
            raise ValueError(
                f"The cache cannot go back to {length} tokens, since the block before them has been dropped. Keep a "
                "copy.deepcopy; or call activate_past_recording() before it takes them, and go back in one crop."
            )
        real_removed = (self.slots.column >= length).sum(dim=1, keepdim=True)
        padding = self.padding - (self.length - length - real_removed)
        archive = None if self.archive is None else self.archive[:, :length]
        return self.replace(length=length, padding=padding, last=last, slots=slots, archive=archive)

    def _priority(self) -> Tensor:
        """Empty slots are given up first, then the oldest keys, and never the sinks of the current document."""
        slots = self.slots
        if not self.rule.sinks:
            return slots.column
        is_sink = (slots.position < self.rule.sinks) & (slots.document_start == self.last.document_start)
        return slots.column.masked_fill(is_sink & slots.is_real, 2**62)
