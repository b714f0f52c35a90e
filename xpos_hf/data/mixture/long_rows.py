"""The last phase of a run, which trains on longer sequences so that global layers learn to search more keys."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ...errors import InputError
from ..packing.rows import collate_rows
from ..prepared.shard_format import filled
from ..settings import DataSettings
from .order import Batch, Mixture

# With recall exercises, this share of the long sequences are *medleys*, joined from sequences anywhere in the source
# instead of consecutive ones. They teach the model to find a passage among unrelated texts.
_SHARE_OF_MEDLEYS = 0.5


@dataclass(frozen=True)
class LongRows:
    """From `first_step` on, each step has `count` sequences of `length` tokens, joined from ordinary sequences."""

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
            raise InputError(
                f"data.long_row_length must exceed the usual sequence length of {mixture.row_length:,} tokens "
                f"(data.row_length); got {length:,}."
            )
        for source in mixture.sources:
            if mixture.streaming or "labels" in source.training[0]:
                raise InputError(
                    f"data.long_rows needs plain text that is tokenized in advance, but {source.name} is a stream or "
                    "holds chats. For a stream, run `xpos-hf prepare` first. Otherwise set data.long_rows=0."
                )
            if source.size * mixture.row_length < length:
                remedy = "Add text, or lower data.long_row_length"
                raise InputError(f"{source.name} has too few tokens for one sequence of {length:,}. {remedy}.")
        count = max(round(batch.rows * mixture.row_length / length), 1)
        end = tokenizer.eos_token_id if data.separate_documents else None
        return cls(mixture, length, count, steps - round(data.long_rows * steps), end, seed, medleys)

    def batch_size(self, micro_batches: int) -> int:
        """Return the micro-batch size, given the number of micro-batches per step over all devices."""
        return -(-self.count // micro_batches)

    def micro_batch(self, step: int, index: int, total: int) -> dict[str, Tensor]:
        """Return micro-batch `index` of the `total` in a step over all devices.

        The step's sequences do not depend on `total`.
        """
        size = self.batch_size(total)
        numbers = range(index * size, min((index + 1) * size, self.count))
        return collate_rows([self._row(step, number) for number in numbers] or [self.mixture.padding_row])

    def padding_rows(self, micro_batches: int) -> int:
        """Count the micro-batches that get no long sequence. Each holds one padding row of the usual length."""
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
        # Positions restart in every stored sequence, so only the preceding token shows whether one starts a document.
        borders = np.arange(self.mixture.row_length, len(ids), self.mixture.row_length)
        opens = positions == 0
        opens[borders] = ids[borders - 1] == self.end_of_document
        return filled(ids[: self.length], np.flatnonzero(opens[: self.length]), self.length)
