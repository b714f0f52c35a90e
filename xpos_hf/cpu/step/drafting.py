"""Drafting from the text so far, also known as prompt lookup. A reply about a document often repeats a part of it.

A compiled step of a few tokens costs far less than a step for each, since it reads the weights once. So when the
text's last tokens have occurred before, the step also computes the tokens that followed them then: the drafts. It
returns only the logits that it was asked for, and keeps the others. If the next call brings the first draft, its
answer is ready. Whoever chooses the tokens sees none of this, so it changes neither greedy decoding nor sampling.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from ...model.planning import Plan
from ...model.positions import Positions

_REMEMBERED_TOKENS = 32_768

# A step of four tokens takes about 1.5 times as long as one of one. One of eight takes twice as long again.
_DRAFTS = 3

# How many of the text's last tokens must have occurred before. A step whose drafts were all wrong raises the number.
_SHORTEST_MATCH = 2
_LONGEST_MATCH = 10


class Computed(NamedTuple):
    """The outputs of a step, in which the tokens of all rows are laid end to end."""

    logits: Tensor  # [1, tokens, vocabulary]
    new: Sequence[Sequence[Tensor]]  # Each layer's keys and values, [1, heads, tokens, head_dim].


class Drafts:
    """The drafts of one cache. Their text is only a hint, so it need not follow a cropped or copied cache."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, since `str.rfind` is fast.
        self._match = _SHORTEST_MATCH + 1
        self._computed: Computed | None = None
        self._tokens: list[int] = []  # Those that were computed.
        self._used = 0
        self._slots: Positions | None = None  # What the cache holds if it has taken the used tokens, and no other.

    def read(self, ids: Tensor) -> None:
        """Add tokens to the text."""
        new = "".join(chr(token % sys.maxunicode) for token in ids[-_REMEMBERED_TOKENS:].tolist())
        self._text = (self._text + new)[-_REMEMBERED_TOKENS:]

    def guess(self) -> list[int]:
        """The drafts for the text's end."""
        for match in (_LONGEST_MATCH, self._match):
            end = self._text[-match:]
            if (at := self._text.rfind(end, 0, -1)) >= 0:
                # If they run past the text's end, the text is in a loop, and would go round again.
                return [ord(x) for x in (self._text[at + len(end) :][:_DRAFTS] * _DRAFTS)[:_DRAFTS]]
        return []

    def keep(self, tokens: list[int], computed: Computed, plan: Plan) -> None:
        """`plan` is that of the first token alone."""
        self._tokens = tokens
        self._computed = computed
        self._used = 1
        self._slots = plan.after.slots

    def take(self, token: int, plan: Plan) -> tuple[Computed, int] | None:
        """If this token was the next draft: the step that computed it, and its place there."""
        computed = self._computed
        if computed is None:
            return None
        if self._slots is plan.before.slots and self._tokens[self._used :][:1] == [token]:
            self._slots = plan.after.slots
            self._used += 1
            return computed, self._used - 1
        if self._used == 1:
            self._match = min(self._match + 1, _LONGEST_MATCH)
        elif self._used == len(self._tokens):
            self._match = max(self._match // 2, _SHORTEST_MATCH)
        self._computed = None
        return None


# Each cache has its own, so that one user's text cannot show in how fast the server answers another.
_drafts: WeakKeyDictionary[object, Drafts] = WeakKeyDictionary()


def drafts_of(cache: object) -> Drafts:
    if cache not in _drafts:
        _drafts[cache] = Drafts()
    return _drafts[cache]
