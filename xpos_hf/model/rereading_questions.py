"""Finding the question in a long prompt. It may stand before its document, after it, or before a last instruction.

`generate()` has no tokenizer, so the token ids that it needs, such as line ends, are in `config.prompt_format`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

Span = tuple[int, int]
Text = TypeVar("Text")

# How many lines at each end of a message count as a question if they have a question mark, and if they have none.
_NEAR_LINES = 8
_FIRST_LINES = 2
_LAST_LINES = 3

# A line of more tokens is cut into its sentences.
_LONGEST_LINE = 48

# A cut moves by at most this many tokens, to leave a line or a sentence whole.
_REACH = 64

# When rankings are interleaved, that of a line without a question mark starts this many turns late.
_HEAD_START = 1


class Line(NamedTuple, Generic[Text]):
    """A short line, or a sentence of a long one. Its `text` is a string, or a range of token indices."""

    text: Text
    has_mark: bool
    stands_alone: bool


def likely_questions(lines: Sequence[Line[Text]]) -> tuple[list[Text], list[Text]]:
    """Pick a message's likely questions.

    Returns the lines near either end that have a question mark, and, as a second list, the other outermost lines.
    """

    def outermost(first: int, last: int) -> list[Line[Text]]:
        pairs = zip_longest(lines[::-1][:last], lines[:first])
        return list(dict.fromkeys(line for pair in pairs for line in pair if line is not None))

    marked = [line for line in outermost(_NEAR_LINES, _NEAR_LINES) if line.has_mark]
    # One within a paragraph is more likely the document's own.
    questions = [line for line in marked if line.stands_alone] or marked
    others = [line for line in outermost(_FIRST_LINES, _LAST_LINES) if line not in questions]
    return [line.text for line in questions], [line.text for line in others]


class Ranking(NamedTuple):
    """The search results of one line, best first, and the `strength` of the best match for a line of that length."""

    found: list[Any]
    strength: float = 1.0


def in_turns(of_questions: Sequence[Ranking], of_others: Sequence[Ranking] = ()) -> list[Any]:
    """Interleave the rankings of several lines. Among lines without a question mark, stronger ones get more turns."""
    turns = [(float(rank), found) for ranking in of_questions for rank, found in enumerate(ranking.found)]
    strongest = max((ranking.strength for ranking in of_others), default=1)
    for ranking in of_others:
        for rank, found in enumerate(ranking.found):
            turns.append((_HEAD_START + (rank + 1) * math.sqrt(strongest / ranking.strength), found))
    return [found for _, found in sorted(turns, key=lambda turn: turn[0])]


class Turns(NamedTuple):
    """Where the user's turns are in a chat's prompt, as token indices."""

    header: int  # Where the template's tokens before the user's first words begin.
    starts: list[int]  # Where the user's words start in each turn. A turn ends where the model is asked to reply.
    first_closing: int  # Where the user's words end in the first turn.
    closing: int  # Where they end in the last turn.


class PromptFormat(NamedTuple):
    """The token ids that mark a prompt's structure.

    The first three fields are sets of ids. The others are sequences of ids, which are empty if there is no such text.
    """

    line_ends: Tensor  # These include the special tokens.
    sentence_ends: Tensor
    question_marks: Tensor
    gap: Tensor  # An empty line.
    introduction: Tensor  # The text that introduces a chat's passages. Each passage stands between two `quote`s.
    quote: Tensor
    before_user: Tensor
    after_user: Tensor  # Up to the reply.
    after_system: Tensor  # For a template that puts the system prompt inside the user's first turn.

    @classmethod
    def parse(cls, saved: dict[str, str]) -> "PromptFormat":
        """Each field is saved as one line of numbers, which keeps `config.json` short."""
        return cls(*(torch.tensor([int(x) for x in saved.get(name, "").split()]).long() for name in cls._fields))

    def turns(self, ids: Tensor) -> Turns | None:
        """Find the user's turns in a prompt. Returns `None` if the chat template did not make the prompt."""
        if not len(closings := _occurrences(ids, self.after_user)):
            return None
        headers = _occurrences(ids, self.before_user)
        firsts = _occurrences(ids[: closings[0]], self.after_system)
        marker = self.after_system if len(firsts) else self.before_user
        if not len(firsts := firsts if len(firsts) else headers[headers < closings[0]]):
            header = start = 0
        else:
            header = int(firsts[0])
            start = int(firsts[0]) + len(marker)
        later = torch.searchsorted(headers, closings[:-1])
        later = headers[later[later < len(headers)]] + len(self.before_user)
        starts = [start, *later[later <= closings[-1]].unique().tolist()]
        return Turns(header, starts, int(closings[0]), int(closings[-1]))

    def borders(self, ids: Tensor, start: int, stop: int) -> list[int]:
        """The best kind of place to cut from `start` to `stop`: after a line with a full stop, a line, or a sentence.

        Lines come before sentences, since one may be a record, such as an example with its label.
        """
        first = max(start - 2, 0)
        ends_line = torch.isin(ids[first:stop], self.line_ends)
        ends_sentence = torch.isin(ids[first:stop], self.sentence_ends)
        ends_both = ends_line & torch.nn.functional.pad(ends_sentence | ends_line, (1, 0))[:-1]
        for ends in (ends_both, ends_line, ends_sentence):
            if found := [at for at in (ends.nonzero()[:, 0] + first + 1).tolist() if at >= start]:
                return found
        return []

    def border_before(self, ids: Tensor, column: int, least: int) -> int:
        return max(self.borders(ids, max(column - _REACH, least), column), default=column)

    def whole(self, ids: Tensor, core: Span, wanted: Span, limits: Span, budget: int) -> Span:
        """Whole lines or sentences around `core`: nearly `wanted`, or as few as can be, to stay within the budget."""
        starts = self.borders(ids, max(wanted[0] - _REACH, limits[0]), core[0])
        stops = self.borders(ids, core[1], min(wanted[1] + _REACH, limits[1]))
        for goals in (wanted, core):
            start = min(starts, key=lambda at: abs(at - goals[0]), default=goals[0])
            stop = min(stops, key=lambda at: abs(at - goals[1]), default=goals[1])
            if stop - start <= budget:
                return start, stop
        return wanted

    def lines(self, ids: Tensor, start: int, stop: int) -> list[Line[Span]]:
        """The lines between `start` and `stop`, without the chat template's tokens."""
        ids = ids[start:stop]
        is_break = torch.isin(ids, self.line_ends)
        for at in _occurrences(ids, self.before_user).tolist():
            is_break[at : at + len(self.before_user)] = True
        is_mark = torch.isin(ids, self.question_marks).tolist()
        lines = []
        for before, last in pairwise([-1, *is_break.nonzero()[:, 0].tolist(), len(ids)]):
            first = before + 1
            cuts = []
            is_whole = last - first <= _LONGEST_LINE
            if not is_whole:
                cuts = (torch.isin(ids[first:last], self.sentence_ends).nonzero()[:, 0] + first + 1).tolist()
            for a, b in pairwise([first, *cuts, last]):
                if b - a > 1:  # A question mark may share its token with the line's end.
                    lines.append(Line((start + a, start + b), any(is_mark[b - 1 : b + 1]), is_whole))
        for at in (0, -1) if lines else ():  # An instruction may follow on the question's line.
            a, b = lines[at].text
            lines[at] = lines[at]._replace(has_mark=any(is_mark[a - start : b - start + 1]))
        return lines


def _occurrences(ids: Tensor, marker: Tensor) -> Tensor:
    if not 0 < len(marker) <= len(ids):
        return ids[:0]
    starts = (ids[: len(ids) - len(marker) + 1] == marker[0]).nonzero()[:, 0]
    return starts[(ids[starts[:, None] + torch.arange(len(marker))] == marker).all(dim=1)]
