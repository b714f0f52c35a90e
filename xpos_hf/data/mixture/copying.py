"""Copying exercises, which teach a model to use its context. Small models learn that slowly from text alone."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..packing.rows import IGNORED

# Half-open ranges, counted in tokens or in repetitions.
_DRILL_SPAN = (3, 14)
_DRILL_REPEATS = (2, 5)
_PASSAGE = (8, 33)
_BETWEEN_PASSAGES = (0, 17)

_COLUMNS = ("input_ids", "position_ids", "labels")


@dataclass(frozen=True)
class Exercises:
    """Rewrites training batches into copying exercises.

    In the first `drill_steps` steps, every sequence is a *drill*: short random spans of tokens, each repeated a few
    times. After that, a `share` of the sequences get copies of their own earlier passages.
    """

    share: float
    drill_steps: int
    block_size: int
    special_tokens: list[int]
    seed: int

    def model_settings(self, step: int) -> dict[str, Any]:
        """Return the config fields to override during this step."""
        return {}

    def describe(self) -> str:
        drills = f"all rows of the first {self.drill_steps:,} steps, and then " * bool(self.drill_steps)
        return f"{drills}{100 * self.share:.3g}% of the rows"

    def put_into(self, batch: dict[str, Tensor], step: int) -> dict[str, Tensor]:
        """Return the batch with exercises in it.

        The random choices depend only on the seed, the step and the sequence, so they are the same after resuming and
        on any device.
        """
        ids, positions, labels = (batch[name].cpu().numpy().copy() for name in _COLUMNS)
        for row in range(len(ids)):
            chance = np.random.default_rng([self.seed, step, zlib.crc32(ids[row].tobytes())])
            if step < self.drill_steps:
                stretches = [range(ids.shape[1])]
            elif not (stretches := self._choose(ids.shape[1], chance)):
                continue
            words = ids[row, (labels[row] != IGNORED) & ~np.isin(ids[row], self.special_tokens)]
            if len(words):  # A padding row has no words.
                ids[row, 1:] = np.resize(words, ids.shape[1] - 1)  # The first token may be one that the model needs.
                positions[row] = range(ids.shape[1])
                is_target = np.ones(ids.shape[1], dtype=bool)
                if step < self.drill_steps:
                    self._make_drill(ids[row], positions[row], chance)
                else:
                    self._make_exercise(ids[row], is_target, stretches, chance)
                labels[row, 1:] = np.where(is_target & (positions[row] > 0), ids[row], IGNORED)[1:]
        return {x: torch.from_numpy(y).to(batch[x]) for x, y in zip(_COLUMNS, (ids, positions, labels), strict=True)}

    def _choose(self, length: int, chance: np.random.Generator) -> list[range]:
        """Choose the ranges of a sequence that become exercises."""
        return [range(length)] if chance.random() < self.share else []

    def _make_drill(self, row: np.ndarray, positions: np.ndarray, chance: np.random.Generator) -> None:
        drill(row, _DRILL_SPAN, chance)

    def _make_exercise(
        self, row: np.ndarray, is_target: np.ndarray, stretches: list[range], chance: np.random.Generator
    ) -> None:
        _repeat_passages(row, self.block_size, chance)


def drill(row: np.ndarray, span: tuple[int, int], chance: np.random.Generator) -> None:
    """Overwrite a sequence with short random spans of its tokens, each repeated. Only copying can predict them."""
    tokens: list[int] = []
    while len(tokens) < len(row):
        tokens += chance.choice(row[1:], chance.integers(*span)).tolist() * int(chance.integers(*_DRILL_REPEATS))
    row[1:] = tokens[: len(row) - 1]


def _repeat_passages(row: np.ndarray, block_size: int, chance: np.random.Generator) -> None:
    """Overwrite parts of a sequence with earlier passages, from as far back as blockwise attention reaches."""
    half = max(2, min(len(row) // 2, block_size))
    at = int(chance.integers(max(2, half // 8), half + 1))
    while at < len(row):
        length = min(int(chance.integers(*_PASSAGE)), len(row) - at, block_size)
        oldest = max(1, ((at + length - 1) // block_size - 1) * block_size)
        length = min(length, at - oldest)
        start = chance.integers(oldest, at - length + 1)
        row[at : at + length] = row[start : start + length]
        at += length + int(chance.integers(*_BETWEEN_PASSAGES))
