"""Invented facts for the recall exercises. Each is worded with a span of the training text, and not a template."""

from typing import Any, NamedTuple

import numpy as np

from ...text.tokenizing import encode

# Half-open ranges, counted in tokens, digits or facts.
_WORDING = (4, 13)
_SUBJECT = (1, 3)
_AFTER_SUBJECT = (0, 5)
_FACTS_ALIKE = (2, 5)
_DIGITS = (2, 9)
_RARE_TOKENS = (2, 6)

# The share of facts that come in similar groups. At 0.25, a small model often confused facts that differ in one word.
_SHARE_ALIKE = 0.75
_SHARE_OF_NUMBERS = 0.6


class Fact(NamedTuple):
    """A few words of text, followed by a value that the model cannot predict from them."""

    wording: list[int]
    value: list[int]


def invent_facts(text: np.ndarray, count: int, tokenizer: Any, chance: np.random.Generator) -> list[Fact]:
    """Return at least `count` facts.

    Most come in groups whose wordings differ only in a subject, by which the model must tell them apart.
    """
    facts: list[Fact] = []
    while len(facts) < count:
        wording = random_span(text, _WORDING, chance)
        wordings = [wording]
        if chance.random() < _SHARE_ALIKE:
            place = max(len(wording) - int(chance.integers(*_AFTER_SUBJECT)), 0)
            subjects = [_subject(text, tokenizer, chance) for _ in range(chance.integers(*_FACTS_ALIKE))]
            wordings = [wording[:place] + subject + wording[place:] for subject in subjects]
        if chance.random() < _SHARE_OF_NUMBERS:
            values = encode(tokenizer, [_number(chance) for _ in wordings])
        else:
            values = [_rare_tokens(tokenizer, _RARE_TOKENS, chance) for _ in wordings]
        facts += map(Fact, wordings, values)
    return facts


def random_span(tokens: np.ndarray, lengths: tuple[int, int], chance: np.random.Generator) -> list[int]:
    length = min(int(chance.integers(*lengths)), len(tokens))
    start = chance.integers(len(tokens) - length + 1)
    return tokens[start : start + length].tolist()


def _subject(text: np.ndarray, tokenizer: Any, chance: np.random.Generator) -> list[int]:
    is_common = chance.random() < 0.5
    return random_span(text, _SUBJECT, chance) if is_common else _rare_tokens(tokenizer, _SUBJECT, chance)


def _number(chance: np.random.Generator) -> str:
    """Return a random number as text: plain, grouped, or after a sign or letter, and usually with punctuation after."""
    digits = [str(digit) for digit in chance.integers(10, size=chance.integers(*_DIGITS))]
    if chance.random() < 0.25:
        digits.insert(int(chance.integers(1, len(digits))), chance.choice([*",.-/: "]))
    before = chance.choice([*"$#(ABKX"]) if chance.random() < 0.1 else ""
    return f" {before}{''.join(digits)}{chance.choice(['', '.', '.', ',', ';'])}"


def _rare_tokens(tokenizer: Any, counts: tuple[int, int], chance: np.random.Generator) -> list[int]:
    """Draw tokens uniformly from the vocabulary, most of which is rare in text."""
    drawn = chance.integers(tokenizer.vocab_size, size=chance.integers(*counts)).tolist()
    added = tokenizer.added_tokens_decoder
    return [token for token in drawn if token not in added]
