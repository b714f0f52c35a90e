"""Which rows a step trains on: each source in its share, and the same rows on any number of devices."""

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
    size: int  # In training rows. That of a stream is an estimate.


class Batch(NamedTuple):
    """A step's `rows`, and the empty rows that give every device an equal number."""

    rows: int
    padding_rows: int
    is_global: bool  # Whether the recipe has fixed it, whatever the number of devices.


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
        """Of the sources that get figures of their own. An only one needs none."""
        return [source.name for source in self.sources if len(self.sources) > 1]

    @property
    def shares(self) -> list[float]:
        weights = self.weights or [source.size for source in self.sources]
        return [weight / sum(weights) for weight in weights]

    @property
    def size(self) -> int:
        """An epoch has as many rows as all sources together, whatever their weights."""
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
        """Of sources that are not streamed. A padding row comes last."""
        rows = [source.training for source in self.sources]
        if len(rows) == 1 and not batch.padding_rows:
            return rows[0]
        return ConcatDataset([*rows, [self.padding_row] * bool(batch.padding_rows)])  # type: ignore[list-item]

    def order(self, batch: Batch, seed: int, step: Callable[[], int]) -> Sampler[int] | None:
        """`step` tells how many steps the run has taken."""
        return None if self.streaming or self.is_plain(batch) else _Order(self, batch, seed, step)

    def is_plain(self, batch: Batch) -> bool:
        """Whether Trainer's own shuffle will do."""
        return not batch.is_global and (len(self.sources) == 1 or not self.weights)


class Shifted(Sampler[int]):
    """An order from which the first `shift` rows are left out. Its epochs stay as long, and so reach into the next."""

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
    """An epoch of whole steps. Each source shows all its rows before any again, also from one epoch to the next."""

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
        """No source is rounded away, if there is room for all."""
        least = int(count >= len(self._sizes))
        wanted = np.maximum(self._shares * count - least, 0) + 1e-9
        borders = (wanted.cumsum() / wanted.sum() * (count - least * len(wanted))).round().astype(int)
        return least + np.diff(borders, prepend=0)

    def _stretch(self, source: int, start: int, count: int) -> np.ndarray:
        """A stretch of the source's endless sequence of shuffles."""
        size = self._sizes[source]
        epochs = range(start // size, (start + count) // size + 1)
        shuffles = [np.random.default_rng([self._seed, each, 1 + source]).permutation(size) for each in epochs]
        return np.concatenate(shuffles)[start % size :][:count]
