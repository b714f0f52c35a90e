"""Splitting documents into training and validation text, in a way that also works on a streamed corpus."""

import logging
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

from ..errors import InputError
from .caching import digest, fingerprint_of
from .left_out import LeftOut
from .parts import Documents, Part, files_of, parts_of

logger = logging.getLogger(__name__)

# Validation text is drawn from this much of the start of a corpus.
_SURVEY_CHARACTERS = 200_000_000
_SURVEY_DOCUMENTS = 100_000


@dataclass(frozen=True)
class _Side:
    """One side of the split: the text inside or outside some character ranges, counted across all documents."""

    documents: Documents
    ranges: tuple[tuple[int, int], ...]
    inside: bool

    @property
    def fingerprint(self) -> str:
        return digest(fingerprint_of(self.documents), self.ranges, self.inside)

    @property
    def files(self) -> tuple[str, ...]:
        return files_of(self.documents)

    def __iter__(self) -> Iterator[Part]:
        return self._cut(parts_of(self.documents), 0)

    def parts_in(self, indices: Iterable[int], left_out: LeftOut | None = None) -> Iterator[tuple[int, Part]]:
        """Like `Corpus.parts_in`. This side gets the same text in whatever order the files are read."""
        corpus: Any = self.documents
        for index, parts in groupby(corpus.parts_in(indices, left_out), itemgetter(0)):
            start = self._file_starts.get(index, self.ranges[-1][1])
            yield from ((index, part) for part in self._cut(map(itemgetter(1), parts), start))

    @cached_property
    def _file_starts(self) -> dict[int, int]:
        """The character offset of each file that begins before the last range ends."""
        corpus: Any = self.documents
        starts: dict[int, int] = {}
        at = 0
        for index, part in corpus.parts_in(range(len(self.files))):
            starts.setdefault(index, at)
            if (at := at + len(part["text"])) >= self.ranges[-1][1]:
                break
        return starts

    def _cut(self, parts: Iterable[Part], at: int) -> Iterator[Part]:
        borders = [border for span in reversed(self.ranges) for border in reversed(span)]
        for part in parts:
            end = at + len(part["text"])
            text = part["text"][:1] if "chat" in part else part["text"]  # A chat goes whole to the side of its start.
            while text:
                while borders and borders[-1] <= at:
                    borders.pop()
                if self.inside and not borders:
                    return
                size = min(len(text), borders[-1] - at) if borders else len(text)
                at += size
                if len(borders) % 2 == self.inside:
                    continues = part["continues"] and not (borders and at == borders[-1])
                    yield part if "chat" in part else Part(text=text[:size], continues=continues)
                text = text[size:]
            at = end


def hold_out(documents: Documents, fraction: float = 0.02, seed: int = 0) -> tuple[Documents, Documents]:
    """Split documents into training text and validation text.

    Whole documents are chosen at random for validation. If a document is too long for the validation share and no other
    could take its place, as when the corpus is a single book, the end of that document is held out instead. A chat is
    never cut. Only the first 200 million characters or 100,000 documents are considered, and `fraction` is a share of
    those, so the function also works on a large streamed corpus.

    Args:
        documents: A list of strings, a `Corpus`, or a dataset whose rows hold a `text` or a chat. It is read more than
            once and must give the same text each time, so it cannot be an iterator.
        fraction: The share of the characters to hold out, above 0 and below 1.
        seed: The seed for the random choice of documents.

    Returns:
        A pair `(training, validation)`. Both are lazy views of `documents` that can be passed to `train_tokenizer` and
        `pack_documents`. Like a `Corpus`, they yield dictionaries with the keys `text` and `continues`.

    Example:
        >>> from xpos_hf.data import hold_out
        >>> documents = [f"This is document {number:02}." for number in range(100)]
        >>> training, validation = hold_out(documents, fraction=0.1)
        >>> len(list(training)), len(list(validation))
        (90, 10)
    """
    if not 0 < fraction < 1:
        raise InputError(f"The validation fraction must lie between 0 and 1; got {fraction}.")
    if isinstance(documents, Iterator):
        raise InputError("hold_out reads the documents more than once. Pass a list or a dataset, not an iterator.")
    spans = []
    start = 0
    at = 0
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
    chosen = []
    too_long = []
    left = budget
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
