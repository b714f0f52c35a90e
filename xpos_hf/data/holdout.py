"""Setting validation text aside, in a way that also works on a stream."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import InputError
from .caching import digest, fingerprint_of
from .parts import Documents, Part, parts_of

logger = logging.getLogger(__name__)

# Validation text is drawn from this much of the start of a corpus.
_SURVEY_CHARACTERS = 200_000_000
_SURVEY_DOCUMENTS = 100_000


@dataclass(frozen=True)
class _Side:
    """The text inside, or outside, some ranges of characters, counted through all documents."""

    documents: Documents
    ranges: tuple[tuple[int, int], ...]
    inside: bool

    @property
    def fingerprint(self) -> str:
        return digest(fingerprint_of(self.documents), self.ranges, self.inside)

    def __iter__(self) -> Iterator[Part]:
        borders = [border for span in reversed(self.ranges) for border in reversed(span)]
        at = 0
        for part in parts_of(self.documents):
            text = part["text"]
            while text:
                while borders and borders[-1] <= at:
                    borders.pop()
                if self.inside and not borders:
                    return
                size = min(len(text), borders[-1] - at) if borders else len(text)
                at += size
                if len(borders) % 2 == self.inside:
                    at_border = bool(borders) and at == borders[-1]
                    yield Part(text=text[:size], continues=part["continues"] and not at_border)
                text = text[size:]


def hold_out(documents: Documents, fraction: float = 0.02, seed: int = 0) -> tuple[Documents, Documents]:
    """Split into training and validation text: whole documents at random, or the end of an only long one.

    `documents` must give the same text each time that it is iterated.
    """
    if not 0 < fraction < 1:
        raise InputError(f"The validation fraction must lie between 0 and 1; got {fraction}.")
    if isinstance(documents, Iterator):
        raise InputError("hold_out reads the documents more than once. Pass a list or a dataset, not an iterator.")
    spans, start, at = [], 0, 0
    for part in parts_of(documents):
        at += len(part["text"])
        if not part["continues"] and at > start:
            spans.append((start, at))
            start = at
        if at >= _SURVEY_CHARACTERS or len(spans) >= _SURVEY_DOCUMENTS:
            break

    if at > start:  # The survey ended inside a document.
        spans = [(0, at)] if start < at * fraction else spans
    ranges = tuple(sorted(_choose(spans, max(1, int(at * fraction)), seed)))
    size = sum(stop - start for start, stop in ranges)
    level = logging.WARNING if size > 5 * fraction * at else logging.INFO
    logger.log(level, "Holding out %s of %s characters for validation.", f"{size:,}", f"{at:,}")
    return _Side(documents, ranges, inside=False), _Side(documents, ranges, inside=True)


def _choose(documents: list[tuple[int, int]], budget: int, seed: int) -> list[tuple[int, int]]:
    chosen, too_long, left = [], [], budget
    for start, stop in random.Random(seed).sample(documents, len(documents)):
        if stop - start <= left:
            chosen.append((start, stop))
            left -= stop - start
        else:
            too_long.append((start, stop))
    if 2 * left <= budget or not too_long:
        return chosen
    start, stop = min(too_long, key=lambda span: span[1] - span[0])
    return [*chosen, (start if len(too_long) > 1 else stop - left, stop)]
