"""The order of training sequences: each source gets its share, and the order is the same on any number of devices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Sampler


class StreamedText(NamedTuple):
    documents: Any
    packer: Any


class SourceRows(NamedTuple):
    name: str
    training: Any  # Rows, or a `StreamedText`.
    validation: Any
    size: int  # The number of training sequences. For a stream it is an estimate.


class Batch(NamedTuple):
    """The number of sequences in a step, and of the padding rows that give every device an equal number."""

    rows: int
    padding_rows: int
    is_global: bool  # Whether `tokens_per_step` fixes the batch, whatever the number of devices.


@dataclass(frozen=True)
class Mixture:
    sources: list[SourceRows]
    weights: list[float] | None
    row_length: int

    @property
    def streaming(self) -> bool:
        return isinstance(self.sources[0].training, StreamedText)

    @property
    def names(self) -> list[str]:
        """The names of the sources that get validation metrics of their own. A single source gets none."""
        return [source.name for source in self.sources if len(self.sources) > 1]

    @property
    def shares(self) -> list[float]:
        weights = self.weights or [source.size for source in self.sources]
        return [weight / sum(weights) for weight in weights]

    @property
    def size(self) -> int:
        """The number of sequences in an epoch: that of all sources together, whatever their weights."""
        return sum(source.size for source in self.sources)

    @property
    def validation_rows(self) -> Any:
        return ConcatDataset([source.validation for source in self.sources])

    def steps_per_epoch(self, batch: Batch) -> int:
        return -(-self.size // batch.rows)

    @property
    def padding_row(self) -> dict[str, list[int]]:
        return dict.fromkeys(("input_ids", "position_ids"), [0] * self.row_length)

    def stored_rows(self, batch: Batch) -> Any:
        """Return one dataset of all sources, when not streaming. If a padding row is needed, it comes last."""
        rows = [source.training for source in self.sources]
        if len(rows) == 1 and not batch.padding_rows:
            return rows[0]
        return ConcatDataset([*rows, [self.padding_row] * bool(batch.padding_rows)])  # type: ignore[list-item]

    def order(self, batch: Batch, seed: int, step: Callable[[], int]) -> Sampler[int] | None:
        """Return the sampler, or `None` if none of ours is needed. `step` returns the number of steps taken."""
        return None if self.streaming or self.is_plain(batch) else _Order(self, batch, seed, step)

    def is_plain(self, batch: Batch) -> bool:
        """Whether Trainer's own shuffling is sufficient."""
        return not batch.is_global and (len(self.sources) == 1 or not self.weights)


class Shifted(Sampler[int]):
    """A sampler that skips the first `shift` sequences of another.

    Epochs keep their length, so each one extends into the next.
    """

    def __init__(self, order: Any, shift: int, epoch: Callable[[], int]) -> None:
        self._order = order
        self._shift = shift
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[int]:
        first, start = divmod(self._epoch() * len(self) + self._shift, len(self))
        return islice(chain.from_iterable(map(self._rows_of, (first, first + 1))), start, start + len(self))

    def _rows_of(self, epoch: int) -> Iterator[int]:
        if isinstance(self._order, _Order):
            return self._order.rows_of(epoch)
        if hasattr(self._order, "set_epoch"):
            self._order.set_epoch(epoch)
        return iter(self._order)


class _Order(Sampler[int]):
    """A sampler whose epochs are whole steps.

    No sequence of a source repeats until all have been used, even across epochs.
    """

    def __init__(self, mixture: Mixture, batch: Batch, seed: int, step: Callable[[], int]) -> None:
        self._sizes = [source.size for source in mixture.sources]
        self._shares = np.array(mixture.shares)
        self._batch = batch
        self._seed = seed
        self._step = step
        self._steps = mixture.steps_per_epoch(batch)

    def __len__(self) -> int:
        return self._steps * (self._batch.rows + self._batch.padding_rows)

    def __iter__(self) -> Iterator[int]:
        return self.rows_of(self._step() // self._steps)  # Accelerate's wrappers do not all pass `set_epoch` on.

    def rows_of(self, epoch: int) -> Iterator[int]:
        count = self._steps * self._batch.rows
        quotas = self._quotas(count)
        turns = np.random.default_rng([self._seed, epoch]).permutation(np.arange(len(quotas)).repeat(quotas))
        rows = np.empty(count, dtype=np.int64)
        for source, quota in enumerate(quotas):
            rows[turns == source] = sum(self._sizes[:source]) + self._stretch(source, epoch * quota, quota)
        padding = np.full((self._steps, self._batch.padding_rows), sum(self._sizes))
        return map(int, np.hstack([rows.reshape(self._steps, -1), padding]).flat)

    def _quotas(self, count: int) -> np.ndarray:
        """Divide `count` sequences among the sources by share. Each gets at least one, if there are enough."""
        least = int(count >= len(self._sizes))
        wanted = np.maximum(self._shares * count - least, 0) + 1e-9
        borders = (wanted.cumsum() / wanted.sum() * (count - least * len(wanted))).round().astype(int)
        return least + np.diff(borders, prepend=0)

    def _stretch(self, source: int, start: int, count: int) -> np.ndarray:
        """Return `count` indices from `start` on, out of the source's endless series of shuffled epochs."""
        size = self._sizes[source]
        epochs = range(start // size, (start + count) // size + 1)
        shuffles = [np.random.default_rng([self._seed, each, 1 + source]).permutation(size) for each in epochs]
        return np.concatenate(shuffles)[start % size :][:count]
