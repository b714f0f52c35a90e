"""A run's last phase, on longer rows, in which a global layer learns to tell its key from many more others."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ...errors import InputError
from ..packing.rows import collate_rows
from ..prepared.shard_format import filled
from ..settings import DataSettings
from .order import Batch, Mixture

# With recall exercises, this share of the long rows is joined from rows of anywhere in the data. A model then learns to
# find a passage among unrelated texts too.
_SHARE_OF_MEDLEYS = 0.5


@dataclass(frozen=True)
class LongRows:
    """From `first_step` on, a step has `count` rows of `length`. Each is joined from rows of the usual length."""

    mixture: Mixture
    length: int
    count: int
    first_step: int
    end_of_document: int | None  # `None` if documents are not kept apart.
    seed: int
    has_medleys: bool = False

    @classmethod
    def of(
        cls, data: DataSettings, mixture: Mixture, batch: Batch, steps: int, tokenizer: Any, seed: int, medleys: bool
    ) -> "LongRows | None":
        if not data.long_rows:
            return None
        length = data.long_row_length
        if length <= mixture.row_length:
            raise InputError(f"data.long_row_length must be above the rows' {mixture.row_length:,}; got {length:,}.")
        for source in mixture.sources:
            if mixture.streaming or "labels" in source.training[0]:
                raise InputError(
                    f"Long rows are joined from stored text, and {source.name} is a stream or holds chats. Prepare "
                    "a stream first, or set data.long_rows=0."
                )
            if source.size * mixture.row_length < length:
                remedy = "Add text, or lower data.long_row_length"
                raise InputError(f"{source.name} has too few tokens for a long row of {length:,}. {remedy}.")
        count = max(round(batch.rows * mixture.row_length / length), 1)
        end = tokenizer.eos_token_id if data.separate_documents else None
        return cls(mixture, length, count, steps - round(data.long_rows * steps), end, seed, medleys)

    def batch_size(self, micro_batches: int) -> int:
        """If all devices together take so many in a step."""
        return -(-self.count // micro_batches)

    def micro_batch(self, step: int, index: int, total: int) -> dict[str, Tensor]:
        """One of the `total` that all devices take in a step. The step's rows do not depend on that number."""
        size = self.batch_size(total)
        numbers = range(index * size, min((index + 1) * size, self.count))
        return collate_rows([self._row(step, number) for number in numbers] or [self.mixture.padding_row])

    def padding_rows(self, micro_batches: int) -> int:
        """One of the usual length stands in each micro-batch that gets no long row."""
        size = self.batch_size(micro_batches)
        return micro_batches - -(-self.count // size)

    def _row(self, step: int, number: int) -> dict[str, list[int]]:
        chance = np.random.default_rng([self.seed, step, number, self.length])
        source = self.mixture.sources[chance.choice(len(self.mixture.sources), p=self.mixture.shares)]
        needed = -(-self.length // self.mixture.row_length)
        first = int(chance.integers(source.size - needed + 1))
        indices = list(range(first, first + needed))
        if self.has_medleys and chance.random() < _SHARE_OF_MEDLEYS:
            indices = chance.choice(source.size, needed, replace=False).tolist()
        rows = [source.training[index] for index in indices]
        ids, positions = (np.concatenate([row[name] for row in rows]) for name in ("input_ids", "position_ids"))
        # Every row counts from 0, so only the token before it tells whether it opens a document.
        borders = np.arange(self.mixture.row_length, len(ids), self.mixture.row_length)
        opens = positions == 0
        opens[borders] = ids[borders - 1] == self.end_of_document
        return filled(ids[: self.length], np.flatnonzero(opens[: self.length]), self.length)
