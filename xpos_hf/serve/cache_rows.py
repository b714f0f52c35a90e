"""One cache for several sequences that decode together, so that a step takes as many kernel calls as for one.

A sequence's own `XPosCache` moves into a row when it joins, and gets its contents back when it leaves. Only then are
keys copied, and each time that the rows need more slots. A step writes one slot of each row in place.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.cache import XPosCache
from ..model.history import History
from ..model.planning import Plan
from ..model.positions import BlockRule, Positions
from ..model.storage import RingStorage, Storage, gather_slots

# Rows grow by so many slots at a time.
_SLOTS_STEP = 64


class _Contents(NamedTuple):
    """The cache contents of some rows. `layers` changes in place, so each layer is freed before the next is copied."""

    history: History
    layers: list[list[Tensor]]

    def mapped(self, history: History, function: Callable[[list[Tensor]], list[Tensor]]) -> "_Contents":
        for index, tensors in enumerate(self.layers):
            self.layers[index] = function(tensors)
        return _Contents(history, self.layers)

    def resized(self, rule: BlockRule, slots: int) -> "_Contents":
        """Return the contents with empty slots added or dropped, so that each row has `slots` of them."""
        history = self.history.replace(rule=rule, static_slots=slots)
        if history.slots.seq_len == slots:
            return _Contents(history, self.layers)
        history, kept = history.evict()
        return self.mapped(history, lambda tensors: gather_slots(tensors, kept))

    def selected(self, rows: Tensor) -> "_Contents":
        history = self.history.map_rows(lambda field: field[rows])
        return self.mapped(history, lambda tensors: [tensor[rows.to(tensor.device)] for tensor in tensors])


class CacheRows:
    """Stands in for an `XPosCache` in decoding steps. Each sequence is one document without padding."""

    is_initialized = True

    def __init__(self) -> None:
        self._rows: list[XPosCache | None] = []  # `None` for one that has left since the last `hold`.
        self._lengths: list[int] = []
        self._contents: _Contents | None = None

    def hold(self, caches: Collection[XPosCache]) -> list[XPosCache]:
        """Make these the rows of the next step, and return them in their order. Any other row is dropped."""
        staying = [row for row, cache in enumerate(self._rows) if cache in caches]
        joining = [cache for cache in caches if cache not in self._rows]
        parts = [self._contents] if self._contents and staying else []
        if parts and len(staying) < len(self._rows):
            parts = [parts[0].selected(parts[0].history.padding.new_tensor(staying))]
        is_changed = bool(joining) or len(staying) < len(self._rows)
        rows = [cache for cache in self._rows if cache is not None and cache in caches] + joining
        self._lengths = [self._lengths[row] for row in staying] + [cache.get_seq_length() for cache in joining]
        self._rows = [*rows]
        parts += [_taken_from(cache) for cache in joining]

        # All rows follow the rule with the most sinks. Slots that a row's own rule hides are emptied before each step.
        rule = parts[0].history.rule._replace(sinks=max(cache.num_sink_tokens for cache in rows))
        slots = min((max(self._lengths) // _SLOTS_STEP + 1) * _SLOTS_STEP, rule.max_keys)
        self._contents = _joined([part.resized(rule, slots) for part in parts])
        if is_changed:
            self._sinks = self._contents.history.padding.new_tensor([[cache.num_sink_tokens] for cache in rows])
        return rows

    def give_back(self, cache: XPosCache) -> None:
        """If the cache has a row here, it gets its contents back and leaves."""
        if self._contents is None or cache not in self._rows:
            return
        row = self._rows.index(cache)
        length = self._lengths[row]
        history = self._contents.history.map_rows(lambda field: field[row, None].clone())
        rule = history.rule._replace(sinks=cache.num_sink_tokens)
        history, kept = history.replace(rule=rule, static_slots=min(length, rule.max_keys)).evict()
        last, slots = (_as_if_alone(tokens) for tokens in (history.last, history.slots))
        layers: list[Storage] = [
            RingStorage(gather_slots([tensor[row, None] for tensor in tensors], kept))
            for tensors in self._contents.layers
        ]
        cache.restore((history.replace(static_slots=0, length=length, last=last, slots=slots), layers))
        self._rows[row] = None

    def transaction(self) -> AbstractContextManager[None]:
        """A failed step ends all its sequences, so nothing is undone."""
        return nullcontext()

    def is_recording_past(self) -> bool:
        return False

    def history_for(self, decoder: Any, inputs: Tensor) -> History:
        assert self._contents is not None
        history = self._contents.history
        position = history.slots.position
        is_seen = (position < self._sinks) | (position >= history.rule.window_start(history.last.shifted(1)))
        return history.replace(length=max(self._lengths), slots=history.slots.masked(is_seen))

    def stage(self, plan: Plan) -> list[Storage]:
        assert self._contents is not None
        storages = [RingStorage(tensors, plan.write) for tensors in self._contents.layers]
        for storage in storages:
            storage.needs_undo = False
        self._contents = _Contents(plan.after, self._contents.layers)
        self._lengths = [length + 1 for length in self._lengths]
        return [*storages]


def can_batch(config: Any) -> bool:
    """Whether a model's sequences can share a batch: its cache must hold only two blocks and the sinks."""
    return not config.retention_layers and not config.keeps_every_key


def _taken_from(cache: XPosCache) -> _Contents:
    assert cache.history is not None
    contents = _Contents(cache.history, [layer.tensors for layer in cache.layers])
    cache.clear()
    return contents


def _joined(parts: list[_Contents]) -> _Contents:
    if len(parts) == 1:
        return parts[0]
    fields = map(torch.cat, zip(*(part.history.tensors()[1:] for part in parts), strict=True))
    layers = []
    while parts[0].layers:
        layers.append([torch.cat(rows) for rows in zip(*(part.layers.pop(0) for part in parts), strict=True)])
    return _Contents(parts[0].history.map_rows(lambda _: next(fields)), layers)


def _as_if_alone(tokens: Positions) -> Positions:
    """Convert positions for a cache with one sequence, in which a token's index equals its position.

    In the shared cache, the index counts from the start of the longest row.
    """
    return Positions(tokens.position, tokens.document_start, tokens.position).masked(tokens.is_real)
