"""The cache's bookkeeping, which all layers share. Nothing here changes a tensor: each method returns a new history."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .positions import BlockRule, KeptColumns, Tokens

# Which tokens `crop` must be able to take back: all, or the drafts that a model verifies, or an assistant's own.
Recording = Literal["all", "drafts", "assistant"]


class Write(NamedTuple):
    """How a pass's keys enter each layer: into one `slot`; or appended, after which only the indices `kept` stay."""

    max_keys: int
    columns: KeptColumns | None = None  # The new columns to store, if not all.
    slot: Tensor | None = None
    kept: Tensor | None = None


class History(NamedTuple):
    """What a cache has seen."""

    rule: BlockRule
    static: bool
    recording: Recording | None
    length: int | Tensor  # All columns so far, with padding and those no longer stored.
    padding: Tensor  # How many of each row's columns were padding.
    complete_from: Tensor  # The row position from which no key has been dropped.
    last: Tokens  # Each row's last real token.
    slots: Tokens  # The token in each slot of the layers' storage.
    archive: Tensor | None = None  # For look-back, each column's row position; -1 for padding and sinks.

    @classmethod
    def empty(cls, rule: BlockRule, batch_size: int, device: torch.device) -> "History":
        start = Tokens.before_start(batch_size, device)
        return cls(rule, False, None, 0, start.document_start, start.document_start, start, start.slice(0, 0))

    def replace(self, **changes: Any) -> "History":
        """As `_replace`, which torch 2.11 cannot compile."""
        return History(**{**self._asdict(), **changes})

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "History":
        padding, complete_from = function(self.padding), function(self.complete_from)
        archive = None if self.archive is None else function(self.archive)
        return History(*self[:4], padding, complete_from, self.last.map(function), self.slots.map(function), archive)

    def tensors(self) -> list[Tensor | int]:
        """Those of a static cache: the length, and then the others in the order of `map_rows`."""
        return [self.length, self.padding, self.complete_from, *self.last, *self.slots]

    def agrees_with(self, attention_mask: Tensor) -> bool:
        """Whether a mask of the whole text has as much padding in the cached columns as they had."""
        padding = (attention_mask[:, : int(self.length)] == 0).count_nonzero(dim=1)
        return torch.equal(padding[:, None].to(self.padding.device), self.padding)

    def dropping_keys_before(self, query: Tokens) -> "History":
        """Note that keys before this query's window may be gone."""
        return self.replace(complete_from=torch.maximum(self.complete_from, self.rule.window_start(query)))

    def archiving(self, tokens: Tokens) -> "History":
        position = tokens.row_position.masked_fill(~tokens.is_real | (tokens.position < self.rule.sinks), -1)
        return self.replace(archive=position if self.archive is None else torch.cat([self.archive, position], dim=1))

    def store(self, tokens: Tokens, columns: KeptColumns | None, in_place: bool) -> tuple["History", Write]:
        """Find room for the keys of `tokens`, of which `self.last` is the last."""
        max_keys, evicts = self.rule.max_keys, self.rule.blockwise and self.recording is None
        if evicts and in_place and self.slots.width == max_keys:
            slot = self._priority().argmin(dim=1, keepdim=True)
            slots = Tokens(*[old.scatter(1, slot, new) for old, new in zip(self.slots, tokens, strict=True)])
            # Padding takes a slot too: the one that the next real token would have taken.
            history = self.dropping_keys_before(tokens.shifted(~tokens.is_real))
            return history.replace(slots=slots), Write(max_keys, slot=slot)
        history = self.replace(slots=self.slots.concat(tokens if columns is None else tokens.map(columns.select)))
        if evicts and (self.static or history.slots.width > max_keys):
            history, kept = history.evict()
            return history, Write(max_keys, columns, kept=kept)
        return history, Write(max_keys, columns)

    def evict(self) -> tuple["History", Tensor]:
        """Keep exactly `max_keys` slots. Also returns where each one was."""
        count, width = self.rule.max_keys, self.slots.width
        priority, kept = torch.nn.functional.pad(self._priority(), (0, max(count - width, 0)), value=-1).topk(count)
        kept = kept.clamp(max=width - 1)
        history = self.replace(slots=self.slots.gather(kept).masked(priority >= 0))
        return history.dropping_keys_before(self.last), kept

    def cropped(self, length: int) -> "History":
        slots = self.slots.masked(self.slots.column < length)
        last = Tokens.before_start(len(slots.column), slots.column.device).concat(slots).last_real()
        needed_from = self.rule.window_start(last.shifted(1))
        # An assistant's tokens are verified, so it may forget.
        if self.recording != "assistant" and (needed_from < self.complete_from).any():
            raise ValueError(
                f"The cache cannot go back to {length} tokens, since the block before them has been dropped. Keep a "
                "copy.deepcopy; or call activate_past_recording() before it reads them, and go back in one crop."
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
