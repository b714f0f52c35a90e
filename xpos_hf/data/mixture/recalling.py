"""Recall exercises for models with global layers: passages and facts that are repeated from anywhere in a sequence.

The exercises should teach a model to continue a copy once it has begun, but never to begin one, because a model that
learns to begin copies repeats itself when it generates. The first tokens of each pasted piece therefore have no label.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .copying import Exercises, drill
from .facts import Fact, invent_facts, random_span

# A sequence is cut into stretches of this many tokens, each of which may become an exercise. This way every step has
# plain text too.
_STRETCH = 512

# Each stretch picks one of these as the largest number of original tokens left between two pasted pieces.
_LONGEST_GAPS = (8, 16, 64)

# The half-open range of passage lengths in tokens, and the number of a passage's first tokens that have no label.
_PASSAGE = (10, 41)
_CUE_TOKENS = 7

_SHARE_OF_FACTS = 0.4
_TOKENS_FOR_A_FACT = 180  # So that each is stated two or three times.

_SHARE_OF_LOOPS = 0.15
_LONGEST_PERIOD = 32
_TOKENS_AFTER_A_LOOP = 3

# Only a global layer without shifted keys needs drills. With wider blocks, the other layers would learn to copy instead
# of it, and in a longer drill no layer would learn to.
_DRILL_BLOCKS = {"attention_block_size": 2, "blockwise": True, "num_sink_tokens": 0, "reread_tokens": 0}
_DRILL_TOKENS = 128
_DRILL_SPAN = (5, 17)


class _Piece(NamedTuple):
    """A piece to paste: the `given` tokens, which have no labels, followed by the `targets`, which do."""

    given: list[int]
    targets: list[int]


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

    def _make_exercise(
        self, row: np.ndarray, is_target: np.ndarray, stretches: list[range], chance: np.random.Generator
    ) -> None:
        # The facts are worded with text that is about to be overwritten, so that a wording seldom has two different
        # continuations.
        text = np.concatenate([row[max(stretch.start, 1) : stretch.stop] for stretch in stretches])
        facts = invent_facts(text, -(-len(text) // _TOKENS_FOR_A_FACT), self.tokenizer, chance)
        stated: set[int] = set()
        for stretch in stretches:
            longest_gap = chance.choice(_LONGEST_GAPS)
            at = stretch.start + 2 + int(chance.integers(_PASSAGE[1]))
            while at < stretch.stop:
                if chance.random() < _SHARE_OF_LOOPS:
                    piece = _loop(row[at - 1 : stretch.stop], chance)
                elif chance.random() < _SHARE_OF_FACTS:
                    piece = _statement(facts, stated, chance)
                else:
                    passage = random_span(row[1:at], _PASSAGE, chance)
                    piece = _Piece(passage[:_CUE_TOKENS], passage[_CUE_TOKENS:])
                tokens = (piece.given + piece.targets)[: stretch.stop - at]
                row[at : at + len(tokens)] = tokens
                is_target[at : min(at + len(piece.given), stretch.stop)] = False
                at += len(tokens) + int(chance.integers(longest_gap))


def _statement(facts: list[Fact], stated: set[int], chance: np.random.Generator) -> _Piece:
    """State a random fact. Its value has labels from the second statement on, since the first is unpredictable."""
    index = int(chance.integers(len(facts)))
    wording, value = facts[index]
    piece = _Piece(wording, value) if index in stated else _Piece(wording + value, [])
    stated.add(index)
    return piece


def _loop(text: np.ndarray, chance: np.random.Generator) -> _Piece:
    """Repeat a short span of the text after `text[0]`. Only the tokens that leave the loop have labels.

    A model's own loops begin where a token recurs, and so do these: "a dog and | a cat and | a cat and | then".
    """
    ahead = text[: 2 * _LONGEST_PERIOD]
    firsts, seconds = np.triu(np.tril(ahead[:, None] == ahead, _LONGEST_PERIOD), 1).nonzero()
    if not len(firsts):
        return _Piece([], [])
    pair = chance.integers(min(len(firsts), 4))  # One of the nearest, which wastes little room.
    start, stop = int(firsts[pair]) + 1, int(seconds[pair]) + 1
    repeats = int(chance.integers(1, 2 + 12 // (stop - start)))
    given = text[1:stop].tolist() + text[start:stop].tolist() * repeats
    return _Piece(given, text[stop : stop + _TOKENS_AFTER_A_LOOP].tolist())
