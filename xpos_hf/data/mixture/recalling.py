"""The exercises of a model with global layers: passages and facts that come again, from anywhere in the row."""

from typing import Any

import numpy as np

from ...text.tokenizing import encode

# Each is a range of tokens, or of times, without its upper end.
_PASSAGE = (8, 33)
_WORDING = (4, 13)
_SUBJECT = (1, 3)
_AFTER_SUBJECT = (0, 4)
_FACTS_ALIKE = (2, 6)
_DIGITS = (3, 8)
_RARE_TOKENS = (2, 6)

_SHARE_OF_FACTS = 0.6
_SHARE_OF_NUMBERS = 0.6
_TIMES_A_FACT_IS_SAID = 3
_MEAN_PASTE = 16


def paste_from_anywhere(row: np.ndarray, density: float, tokenizer: Any, chance: np.random.Generator) -> None:
    """Over about this share of the row."""
    gap = 2 * _MEAN_PASTE * (1 / density - 1)
    facts: list[list[int]] = []
    while len(facts) * _TIMES_A_FACT_IS_SAID * _MEAN_PASTE < _SHARE_OF_FACTS * density * len(row):
        facts += _facts_alike(row, tokenizer, chance)
    at = 2 + int(chance.integers(_PASSAGE[1]))
    while at < len(row):
        is_fact = chance.random() < _SHARE_OF_FACTS
        tokens = facts[chance.integers(len(facts))] if is_fact else _span(row[1:at], _PASSAGE, chance)
        row[at : at + len(tokens)] = tokens[: len(row) - at]
        at += len(tokens) + round(chance.random() * gap)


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
