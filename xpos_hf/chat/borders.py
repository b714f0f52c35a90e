"""Finding where a text may be cut: between lines in line-based text such as a log, and otherwise between sentences."""

import re
from itertools import pairwise

from .sentences import sentence_spans

# In characters. A cut moves by at most this much, and a longer line counts as a paragraph.
_REACH = 400

_WIDEST_WRAPPED_LINE = 120
_LINE_START = re.compile(r"\n(?=[^\S\n]*\S)")
_STOP_BEFORE_LOWER_CASE = re.compile(r"(?<=\w{3})[.!?]\s+(?=[a-z])")


def borders_around(text: str, start: int, stop: int) -> list[int]:
    """Return the sorted cut points, from the last one at or before `start` to the first one at or after `stop`.

    If there is no cut point near `start` or `stop`, that index itself is used.
    """
    first = max(start - _REACH, 0)
    near = text[first : stop + _REACH]
    found = {first + at for at in _borders(near)} | {0, len(text)}
    before = max((at for at in found if start - _REACH <= at <= start), default=start)
    after = min((at for at in found if stop <= at <= stop + _REACH), default=stop)
    return sorted({before, after, *(at for at in found if start < at < stop)})


def border_before(text: str, at: int, reach: int) -> int:
    border = borders_around(text, at, at)[0]
    return border if at - border <= reach else at


def _borders(text: str) -> list[int]:
    sentences = [start for start, _ in sentence_spans(text)[1:]]
    if sentences and _is_wrapped(text):
        return sentences
    sentences = sentences or [match.end() for match in _STOP_BEFORE_LOWER_CASE.finditer(text)]  # As people type.
    lines = [match.end() for match in _LINE_START.finditer(text)]
    paragraphs = [(start, stop) for start, stop in pairwise([0, *lines, len(text)]) if stop - start > _REACH]
    return lines + [at for at in sentences if any(start < at < stop for start, stop in paragraphs)]


def _is_wrapped(text: str) -> bool:
    """Whether the text is hard-wrapped prose, in which many lines end only because the next word did not fit."""
    lines = [line.rstrip() for line in text.split("\n")[1:-1]]
    width = max(map(len, lines), default=0)
    pairs = [(line, following.split()[0]) for line, following in pairwise(lines) if line and following]
    wraps = sum(word[0].islower() and len(line) + len(word) >= 0.85 * width for line, word in pairs)
    return width <= _WIDEST_WRAPPED_LINE and 3 * wraps >= len(pairs)
