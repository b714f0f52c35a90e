"""Splitting a text into chunks of whole sentences.

Saved conversations hold the embeddings of these chunks, so the chunk boundaries must not change between releases.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from ..text.tokenizing import encode

# A full stop that ends no title or initial, a stop of a script without spaces, or an empty line.
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)[.!?…।؟]['\"’”»)\]_]{0,3}\s+(?![a-z\s])"
    r"|[。！？][」』”）]?\s*|\n[^\S\n]{0,80}\n\s*"
)

# A tokenizer takes a hundred times a text's size in memory, so it gets so many sentences of at most this length.
_SENTENCES_AT_ONCE = 512
_LONGEST_SENTENCE = 2000

# A text without words, which has nothing to match, still takes room in a prompt.
_MOST_CHARACTERS_IN_A_TOKEN = 8


class Sentences(NamedTuple):
    start: int  # In characters.
    stop: int
    size: int  # In tokens of its words, without case and punctuation.


def _sizes(tokenizer: Any, texts: list[str]) -> list[int]:
    words = ["".join(f" {word}" for word in re.findall(r"\w+", text.casefold())) for text in texts]
    space, *rows = encode(tokenizer, [" ", *words])
    return [sum(token not in space for token in row) for row in rows]


def sentence_spans(text: str) -> list[tuple[int, int]]:
    return list(pairwise(sorted({0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)})))


def chunks_of(text: str, tokenizer: Any, shortest: int, longest: int) -> Iterator[Sentences]:
    """Sentences are joined until they have `shortest` tokens. Only one with more than `longest` is cut."""
    chunk = Sentences(0, 0, 0)
    for sentence in _tokenized(text, sentence_spans(text), tokenizer, longest):
        chunk = Sentences(chunk.start, sentence.stop, chunk.size + sentence.size)
        if _size(chunk) >= shortest or chunk.stop == len(text):
            yield chunk
            chunk = Sentences(chunk.stop, chunk.stop, 0)


def _tokenized(text: str, spans: list[tuple[int, int]], tokenizer: Any, longest: int) -> Iterator[Sentences]:
    for first in range(0, len(spans), _SENTENCES_AT_ONCE):
        batch = spans[first : first + _SENTENCES_AT_ONCE]
        texts = [text[start:stop] if stop - start <= _LONGEST_SENTENCE else "" for start, stop in batch]
        for (start, stop), size in zip(batch, _sizes(tokenizer, texts), strict=True):
            sentence = Sentences(start, stop, size)
            if stop - start == 1 or (stop - start <= _LONGEST_SENTENCE and _size(sentence) <= longest):
                yield sentence
            else:
                middle = _middle(text, start, stop)
                yield from _tokenized(text, [(start, middle), (middle, stop)], tokenizer, longest)


def _middle(text: str, start: int, stop: int) -> int:
    """Return where to split a long span: after a line break near its middle, or else after a space there."""
    quarter = (stop - start) // 4
    cuts = (text.rfind(gap, start + quarter, stop - quarter - 1) + 1 for gap in "\n ")
    return next(filter(None, cuts), (start + stop) // 2)


def _size(chunk: Sentences) -> int:
    return max(chunk.size, (chunk.stop - chunk.start) // _MOST_CHARACTERS_IN_A_TOKEN)
