"""Setting validation text aside, in a way that also works on a stream."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import InputError
from .caching import digest, fingerprint_of
from .parts import Documents, Part, parts_of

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
    def _fingerprint(self) -> str:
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
    """Split into training and validation text: whole documents at random, or the end of an only document.

    At least one document is held out. `documents` must give the same text each time that it is iterated.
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

    budget = int(at * fraction)
    chosen = []
    if len(spans) < 2:
        chosen = [(at - budget, at)]
    else:
        for start, stop in random.Random(seed).sample(spans, len(spans)):
            if stop - start <= budget:
                chosen.append((start, stop))
                budget -= stop - start
    ranges = tuple(sorted(chosen or [min(spans, key=lambda span: span[1] - span[0])]))
    return _Side(documents, ranges, inside=False), _Side(documents, ranges, inside=True)
