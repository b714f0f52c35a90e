"""Extracting search queries from a chat message."""

import re
from typing import NamedTuple

from ..model.rereading_questions import Line, likely_questions
from .sentences import sentence_spans

# In characters: how much is looked at of each end of a long message, and the longest line that is left whole.
_END = 1500
_LONGEST_LINE = 200


class Queries(NamedTuple):
    questions: list[str]
    other_lines: list[str]  # They get passages after the questions' best.


def queries_of(message: str, is_cut: bool = False) -> Queries:
    """Return a message's likely questions and its other lines, as queries.

    A short message that is not cut is also a query as a whole, since one line may say what another asks about.
    """
    message = message.strip()
    is_short = len(message) <= 2 * _END
    lines = _lines(message) if is_short else _lines(message[:_END]) + _lines(message[-_END:])
    questions, others = likely_questions(lines)
    if is_short and not is_cut and len(lines) > 1:
        questions.append(message)
    return Queries(questions, others)


def _lines(text: str) -> list[Line[str]]:
    lines = []
    for line in text.splitlines():
        is_whole = len(line) <= _LONGEST_LINE
        for part in [line] if is_whole else [line[slice(*span)] for span in sentence_spans(line)]:
            if re.search(r"\w", part):
                lines.append(Line(part.strip(), bool(re.search(r"[?؟]\**(\s|$)|？(?![」』”])", part)), is_whole))
    return lines
