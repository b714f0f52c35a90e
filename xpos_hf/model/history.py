"""`History`: the record of which tokens a cache has seen, and which token's key it holds in each slot.

A slot is one index along the sequence dimension of a layer's stored keys and values. All layers share one history.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .positions import BlockRule, Positions, Selection

# Which tokens `crop` must be able to remove: all of them, the draft tokens that the model verifies in assisted
# decoding, or the tokens that an assistant model has drafted.
Recording = Literal["all", "drafts", "assistant"]


class Write(NamedTuple):
    """How each layer stores new keys.

    If `slot` is set, they overwrite that slot. Otherwise they are appended, and then, if `kept` is set, only the slots
    that it lists are kept.
    """

    slot: Tensor | None = None  # [batch, 1, 1, 1]
    kept: Tensor | None = None


class History(NamedTuple):
    """The bookkeeping of a cache. It is immutable: methods return a new history, and change no tensor."""

    rule: BlockRule
    static_slots: int  # The number of slots of a static cache; 0 for any other cache.
    recording: Recording | None
    length: int | Tensor  # The number of tokens so far, with padding and those no longer stored.
    padding: Tensor  # How many of each row's tokens were padding.
    complete_from: Tensor  # The row position from which no key has been dropped.
    last: Positions  # Each row's last real token.
    slots: Positions  # The token in each slot of the layers' storage.
    archive: Tensor | None = None  # If every key is kept: each token's row position, or -1 if it is never fetched.

    @classmethod
    def empty(cls, rule: BlockRule, batch_size: int, device: torch.device) -> "History":
        start = Positions.before_start(batch_size, device)
        return cls(rule, 0, None, 0, start.document_start, start.document_start, start, start.slice(0, 0))

    @property
    def capacity(self) -> int:
        return self.static_slots or self.rule.max_keys

    def replace(self, **changes: object) -> "History":
        """As `_replace`, which torch 2.11 cannot compile."""
        return History(**{**self._asdict(), **changes})

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "History":
        padding = function(self.padding)
        complete_from = function(self.complete_from)
        archive = None if self.archive is None else function(self.archive)
        return History(*self[:4], padding, complete_from, self.last.map(function), self.slots.map(function), archive)

    def tensors(self) -> list[Tensor | int]:
        """The tensors of a static cache: the length, and then the others in the order of `map_rows`."""
        return [self.length, self.padding, self.complete_from, *self.last, *self.slots]

    def agrees_with(self, attention_mask: Tensor) -> bool:
        """Whether a mask of the whole text has as much padding among the cached tokens as they had."""
        padding = (attention_mask[:, : int(self.length)] == 0).count_nonzero(dim=1)
        return torch.equal(padding[:, None].to(self.padding.device), self.padding)

    def dropping_keys_before(self, query: Positions) -> "History":
        """Record that keys before this query's attention window may have been dropped."""
        return self.replace(complete_from=torch.maximum(self.complete_from, self.rule.window_start(query)))

    def store(self, tokens: Positions, needed: Selection, in_place: bool) -> tuple["History", Write]:
        """Find slots for the keys of `tokens`, which end with `self.last`. Later calls can see only the `needed`."""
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
        elif needed.last is not None and needed.first + needed.last < tokens.seq_len:
            index = torch.arange(seq_len + tokens.seq_len, device=tokens.column.device).expand(len(tokens.column), -1)
            kept = Selection(seq_len + needed.first, needed.last).select(index)
            history = history.replace(slots=history.slots.gather(kept))
        return history, Write(kept=kept)

    def evict(self) -> tuple["History", Tensor]:
        """Keep exactly `capacity` slots, the newest first. Also returns where each one was."""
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
        # An assistant model may lack some keys, since the main model verifies its tokens.
        if self.recording != "assistant" and (needed_from < self.complete_from).any():
            raise ValueError(
                f"The cache cannot go back to {length} tokens, since it has dropped keys that the next token would "
                "attend to. Keep a copy.deepcopy of the cache at that point; or call activate_past_recording() before "
                "adding the later tokens, and remove them in a single crop()."
            )
        real_removed = (self.slots.column >= length).sum(dim=1, keepdim=True)
        padding = self.padding - (self.length - length - real_removed)
        archive = None if self.archive is None else self.archive[:, :length]
        return self.replace(length=length, padding=padding, last=last, slots=slots, archive=archive)

    def _priority(self) -> Tensor:
        """Rank the slots for eviction: empty ones go first, then the oldest keys, and never the document's sinks."""
        slots = self.slots
        if not self.rule.sinks:
            return slots.column
        is_sink = (slots.position < self.rule.sinks) & (slots.document_start == self.last.document_start)
        return slots.column.masked_fill(is_sink & slots.is_real, 2**62)
