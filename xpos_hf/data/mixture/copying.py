"""Exercises that teach a model to use its context, which a small one is slow to learn from text alone."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..packing.rows import IGNORED

# Each is a range of tokens, or of times, without its upper end.
_DRILL_SPAN = (3, 14)
_DRILL_REPEATS = (2, 5)
_PASSAGE = (8, 33)
_BETWEEN_PASSAGES = (0, 17)

_COLUMNS = ("input_ids", "position_ids", "labels")


@dataclass(frozen=True)
class Exercises:
    """In the first `drill_steps` every row is a drill. After them, a `share` of the rows repeat their own passages."""

    share: float
    drill_steps: int
    block_size: int
    special_tokens: list[int]
    seed: int

    def model_settings(self, step: int) -> dict[str, Any]:
        """What takes the place of the config's own in this step."""
        return {}

    def describe(self) -> str:
        drills = f"all rows of the first {self.drill_steps:,} steps, and then " * bool(self.drill_steps)
        return f"{drills}{100 * self.share:.3g}% of the rows"

    def put_into(self, batch: dict[str, Tensor], step: int) -> dict[str, Tensor]:
        """Chance depends on the step and the row alone, so it is the same after resuming and on any device."""
        ids, positions, labels = (batch[name].cpu().numpy().copy() for name in _COLUMNS)
        for row in range(len(ids)):
            chance = np.random.default_rng([self.seed, step, zlib.crc32(ids[row].tobytes())])
            if step < self.drill_steps:
                stretches = [range(ids.shape[1])]
            elif not (stretches := self._choose(ids.shape[1], chance)):
                continue
            words = ids[row, (labels[row] != IGNORED) & ~np.isin(ids[row], self.special_tokens)]
            if len(words):  # Padding has none.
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
        """The stretches of a row that become exercises."""
        return [range(length)] if chance.random() < self.share else []

    def _make_drill(self, row: np.ndarray, positions: np.ndarray, chance: np.random.Generator) -> None:
        drill(row, _DRILL_SPAN, chance)

    def _make_exercise(
        self, row: np.ndarray, is_target: np.ndarray, stretches: list[range], chance: np.random.Generator
    ) -> None:
        _repeat_passages(row, self.block_size, chance)


def drill(row: np.ndarray, span: tuple[int, int], chance: np.random.Generator) -> None:
    """Short spans of the row's tokens at random, each said a few times. Only copying can predict them."""
    tokens: list[int] = []
    while len(tokens) < len(row):
        tokens += chance.choice(row[1:], chance.integers(*span)).tolist() * int(chance.integers(*_DRILL_REPEATS))
    row[1:] = tokens[: len(row) - 1]


def _repeat_passages(row: np.ndarray, block_size: int, chance: np.random.Generator) -> None:
    """Earlier passages are pasted over the text, from as far back as attention sees."""
    half = max(2, min(len(row) // 2, block_size))
    at = int(chance.integers(max(2, half // 8), half + 1))
    while at < len(row):
        length = min(int(chance.integers(*_PASSAGE)), len(row) - at, block_size)
        oldest = max(1, ((at + length - 1) // block_size - 1) * block_size)
        length = min(length, at - oldest)
        start = chance.integers(oldest, at - length + 1)
        row[at : at + length] = row[start : start + length]
        at += length + int(chance.integers(*_BETWEEN_PASSAGES))
