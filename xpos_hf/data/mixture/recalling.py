"""The exercises of a model with global layers: passages and facts that come again, from anywhere in the row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...text.tokenizing import encode
from .copying import Exercises, drill

# Each is a range of tokens, or of times, without its upper end.
_DRILL_SPAN = (5, 17)
_PASSAGE = (8, 33)
_WORDING = (4, 13)
_SUBJECT = (1, 3)
_AFTER_SUBJECT = (0, 4)
_FACTS_ALIKE = (2, 6)
_DIGITS = (3, 8)
_RARE_TOKENS = (2, 6)
_BETWEEN_PASTES = (0, 15)

_SHARE_OF_FACTS = 0.4
_SHARE_OF_NUMBERS = 0.6
_TOKENS_FOR_A_FACT = 180  # So that each is said about three times.

# Under wider blocks, the other layers learn to copy, and a global one never does. In a longer drill none learns it.
_DRILL_BLOCKS = {"attention_block_size": 2, "blockwise": True, "num_sink_tokens": 0, "reread_tokens": 0}
_DRILL_TOKENS = 128

# A longer row has both text and exercises, so that every step has both.
_STRETCH = 512


@dataclass(frozen=True)
class RecallExercises(Exercises):
    tokenizer: Any

    def model_settings(self, step: int) -> dict[str, Any]:
        return _DRILL_BLOCKS if step < self.drill_steps else {}

    def _choose(self, length: int, chance: np.random.Generator) -> list[range]:
        stretches = (range(length)[start : start + _STRETCH] for start in range(0, length, _STRETCH))
        return [stretch for stretch in stretches if chance.random() < self.share]

    def _make_drill(self, row: np.ndarray, positions: np.ndarray, chance: np.random.Generator) -> None:
        positions %= _DRILL_TOKENS
        for start in range(0, len(row) - 1, _DRILL_TOKENS):
            drill(row[start : start + _DRILL_TOKENS], _DRILL_SPAN, chance)

    def _make_exercise(self, row: np.ndarray, stretches: list[range], chance: np.random.Generator) -> None:
        paste_from_anywhere(row, stretches, self.tokenizer, chance)


def paste_from_anywhere(row: np.ndarray, stretches: list[range], tokenizer: Any, chance: np.random.Generator) -> None:
    """Over most of these stretches of the row."""
    facts: list[list[int]] = []
    while len(facts) * _TOKENS_FOR_A_FACT < sum(map(len, stretches)):
        facts += _facts_alike(row, tokenizer, chance)
    for stretch in stretches:
        at = stretch.start + 2 + int(chance.integers(_PASSAGE[1]))
        while at < stretch.stop:
            is_fact = chance.random() < _SHARE_OF_FACTS
            tokens = facts[chance.integers(len(facts))] if is_fact else _span(row[1:at], _PASSAGE, chance)
            row[at : min(at + len(tokens), stretch.stop)] = tokens[: stretch.stop - at]
            at += len(tokens) + int(chance.integers(*_BETWEEN_PASTES))


def _facts_alike(row: np.ndarray, tokenizer: Any, chance: np.random.Generator) -> list[list[int]]:
    """Some words of the row, with another subject among them each time, and then a value that prose would not teach."""
    wording = _span(row[1:], _WORDING, chance)
    place = max(len(wording) - int(chance.integers(*_AFTER_SUBJECT)), 0)
    are_numbers = chance.random() < _SHARE_OF_NUMBERS
    facts = []
    for _ in range(chance.integers(*_FACTS_ALIKE)):
        if are_numbers:
            [value] = encode(tokenizer, [" " + "".join(map(str, chance.integers(10, size=chance.integers(*_DIGITS))))])
        else:
            drawn = chance.integers(len(tokenizer), size=chance.integers(*_RARE_TOKENS)).tolist()
            value = [token for token in drawn if token not in tokenizer.added_tokens_decoder]
        facts.append(wording[:place] + _span(row[1:], _SUBJECT, chance) + wording[place:] + value)
    return facts


def _span(tokens: np.ndarray, lengths: tuple[int, int], chance: np.random.Generator) -> list[int]:
    length = min(int(chance.integers(*lengths)), len(tokens))
    start = chance.integers(len(tokens) - length + 1)
    return tokens[start : start + length].tolist()
