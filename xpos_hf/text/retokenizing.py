"""Incremental tokenizing of a text that changes only near its end, as a chat does from turn to turn."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Text is tokenized again from this many characters before a change, and this many tokens before it must agree.
_CONTEXT_CHARACTERS = 256
_AGREEING_TOKENS = 8


class Retokenizer:
    """Tokenizes successive texts exactly, but only re-encodes what differs from the previous text.

    `opening` holds the tokens to put before each text, such as BOS.
    """

    def __init__(self, encode: Callable[[str], list[int]], opening: Sequence[int] = ()) -> None:
        self._encode = encode
        self._opening = list(opening)
        self._last = "", _tensor([])

    def tokens_of(self, text: str) -> Tensor:
        old_text, old = self._last
        unchanged = common_characters(old_text, text)
        context = _CONTEXT_CHARACTERS
        while (start := unchanged - context) > 0:
            old_end = _tensor(self._encode(old_text[start:]))
            end = _tensor(self._encode(text[start:]))
            # A tokenizer that starts in mid-text may be out of step at first.
            agreed = common_length(old_end, end) - _AGREEING_TOKENS
            if agreed > 0 and torch.equal(old[agreed - len(old_end) :], old_end[agreed:]):
                tokens = torch.cat([old[: agreed - len(old_end)], end[agreed:]])
                break
            context *= 4
        else:
            tokens = _tensor(self.afresh(text))
        self._last = text, tokens
        return tokens

    def afresh(self, text: str) -> list[int]:
        tokens = self._encode(text)
        return tokens if tokens[: len(self._opening)] == self._opening else self._opening + tokens


def common_characters(old: str, new: str) -> int:
    """Return the length of two strings' common prefix."""
    if new.startswith(old):
        return len(old)
    return bisect_left(range(len(old) + 1), True, key=lambda length: not new.startswith(old[:length])) - 1


def common_length(first: Tensor, second: Tensor) -> int:
    """Return the length of two token sequences' common prefix."""
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.nonzero()[0]) if differs.any() else shorter


def _tensor(tokens: list[int]) -> Tensor:
    return torch.tensor(tokens, dtype=torch.int32)
