"""The search index of a chat, which splits its documents and earlier messages into overlapping passages.

It holds only the texts that are being searched, so that no other text can affect a score.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.rereading_questions import Ranking, Span, in_turns
from ..support.terminal import long_task
from .documents import Document
from .embeddings import Embedder
from .reranking import Reranker
from .sentences import Sentences, chunks_of
from .subjects import NOT_WORTH_A_SEARCH
from .word_search import Row, WordSearch, terms_in

# The minimum number of tokens in a chunk, and the approximate maximum in the passage that is built around it.
CHUNK_TOKENS = 16
PASSAGE_TOKENS = 96

# A sentence's meaning often rests on those beside it, so their similarity to the query counts a little too.
NEIGHBOUR_WEIGHT = 0.5

# The number of candidate passages, from the word search and the embeddings together. A reranker reads each.
CANDIDATES = 40

# A passage needs this share of the best score, unless it is reranked. A small model is misled by weak matches.
THRESHOLD = 0.3

# Indexing a text of this many characters takes about a second.
_LONG_TEXT = 300_000
_ROWS_AT_ONCE = 256
_MOST_COPIES = 3000

# A row's number is its text's times this, plus its chunk's.
_CHUNKS_IN_A_TEXT = 2**24


class Found(NamedTuple):
    text: str
    start: int
    stop: int
    chunk: Span = (0, 0)  # The one that it grew around.

    @property
    def words(self) -> str:
        return self.text[self.start : self.stop]


@dataclass
class _Entry:
    source: Document
    number: int
    chunks: list[Sentences]
    vectors: Tensor | None
    searched: range = range(0)  # Which of the chunks are rows.


class Index:
    def __init__(
        self, tokenizer: Any, budget: int, embedder: Embedder | None = None, reranker: Reranker | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._budget = budget
        self._embedder = embedder
        self._reranker = reranker
        self.checkpoint: Callable[[], None] = _go_on  # Called often during long work, which it may end by raising.
        self._entries: dict[str, _Entry] = {}
        self._last_number = 0
        self._words: WordSearch | None = None  # None if it has to be written afresh.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_words": None}  # A connection cannot be copied.

    @property
    def characters(self) -> int:
        return sum(map(len, self._entries))

    @property
    def knows_meaning(self) -> bool:
        return bool(self._embedder or self._reranker)

    def chunks(self, source: Document) -> list[Sentences]:
        """Return a document's chunks. Each distinct text is split and embedded only once."""
        if (text := source.text) not in self._entries:
            chunks = []
            with long_task("Indexing the text", len(text), len(text) > _LONG_TEXT) as advance:
                for chunk in chunks_of(text, self._tokenizer, min(CHUNK_TOKENS, self._budget // 8), self._budget // 3):
                    self.checkpoint()
                    chunks.append(chunk)
                    advance(chunk.stop - chunk.start)
            sentences = [text[start:stop] for start, stop, _ in chunks]
            vectors = self._embedder.embed(sentences, self.checkpoint) if self._embedder and chunks else None
            self._last_number += 1
            self._entries[text] = _Entry(source, self._last_number, chunks, vectors)
        return self._entries[text].chunks

    def hold(self, sources: Iterable[Document], within: Mapping[str, Span]) -> None:
        """Make `sources` the texts that are searched. `within` limits some of them to a span of characters.

        Between passages with equal scores, the later one ranks higher.
        """
        sources = list(sources)
        wanted = {}
        for source in sources:
            starts = [chunk.start for chunk in self.chunks(source)]
            start, stop = within.get(source.text, (0, 2**62))
            wanted[source.text] = range(max(bisect_right(starts, start) - 1, 0), bisect_left(starts, stop))
        is_new = self._words is None
        words = self._words or WordSearch()
        self._words = None  # Until it agrees with the entries again.
        for text, entry in self._entries.items():
            if is_new or entry.searched != wanted.get(text):
                if not is_new:
                    self._write(words, entry, delete=True)
                entry.searched = wanted.get(text, range(0))
                self._write(words, entry, delete=False)
        self._entries = {text: self._entries[text] for text in wanted}
        self._words = words

    def embeddings(self, texts: Iterable[str]) -> dict[str, Tensor]:
        """Return the embeddings of some texts, in a form that can be saved and given to `Embedder.remember`."""
        entries = [self._entries[text] for text in dict.fromkeys(texts) if text in self._entries]
        vectors = [entry.vectors for entry in entries if entry.vectors is not None]
        if self._embedder is None or not vectors:
            return {}
        key_of = self._embedder.key_of
        keys = [key_of(entry.source.text[start:stop]) for entry in entries for start, stop, _ in entry.chunks]
        return {"embedded": torch.tensor(keys), "embeddings": torch.cat(vectors)}

    def ranking(self, query: str, weights: Mapping[str, float], reranks: bool = True) -> Ranking:
        """The best passages by words and by meaning. `weights` multiply the scores of some texts."""
        assert self._words is not None
        self.checkpoint()
        entries = {entry.number: (rank, entry) for rank, entry in enumerate(self._entries.values())}
        scored = []
        for row, score in self._words.scores(query, NOT_WORTH_A_SEARCH).items():
            rank, entry = entries[row // _CHUNKS_IN_A_TEXT]
            scored.append((round(score * weights.get(entry.source.text, 1), 9), rank, row % _CHUNKS_IN_A_TEXT, entry))
        scored.sort(key=lambda item: item[:3], reverse=True)
        reranker = self._reranker if reranks else None
        stems = {_stem(word) for word in terms_in(query) if word not in NOT_WORTH_A_SEARCH}
        distinct, copies = self._distinct(query, stems, scored, 0 if reranker else THRESHOLD)
        by_words = distinct + copies
        # A match by meaning may be any line of its passage, and every word begins with the empty stem.
        by_meaning = [*chain(*self._distinct(query, {""}, self._by_meaning(query, weights), 0 if reranker else 0.5))]
        found = list(dict.fromkeys(in_turns([Ranking(by_words), Ranking(by_meaning)])))[:CANDIDATES]
        if reranker and found:
            scores = reranker.scores(query, [" ".join(each.words.split()) for each in found])
            found = [found[at] for at in sorted(range(len(found)), key=lambda at: -scores[at])]
            # A reranker knows little of other languages or of code, so the best by words stays.
            found = list(dict.fromkeys([*found[:2], *by_words[:1], *found[2:]]))
        # Copies make the query's words common, and all scores nearly 0. The lines that are no copies still match.
        strength = max(scored[0][0] if scored else 0, bool(by_meaning or copies), 1e-9)
        return Ranking(found, strength / max(len(terms_in(query)), 1))  # A longer line matches more by chance.

    def evenly_spaced(self, texts: Iterable[str], number: int) -> list[Found]:
        """Return `number` evenly spaced passages, from the start of these texts to their end."""
        rows = [(entry, chunk) for entry in map(self._entries.__getitem__, texts) for chunk in entry.searched]
        chosen = dict.fromkeys(torch.linspace(0, len(rows) - 1, number).round().long().tolist() if rows else ())
        return [self._passage(*rows[at]) for at in chosen]

    def _by_meaning(self, query: str, weights: Mapping[str, float]) -> list[tuple[float, int, int, _Entry]]:
        if self._embedder is None:
            return []
        scored = []
        vector = self._embedder.embed_query(query)
        for rank, (text, entry) in enumerate(self._entries.items()):
            if entry.vectors is not None and entry.searched:
                own = entry.vectors[entry.searched.start : entry.searched.stop] @ vector
                beside = torch.nn.functional.pad(own, (1, 1))
                scores = (own + NEIGHBOUR_WEIGHT * (beside[:-2] + beside[2:])) * min(weights.get(text, 1), 1)
                best, chunks = (part.tolist() for part in scores.topk(min(len(scores), 5 * CANDIDATES)))
                scored += [(score, rank, entry.searched[at], entry) for score, at in zip(best, chunks, strict=True)]
        return sorted(scored, key=lambda item: item[:3], reverse=True)

    def _distinct(
        self, query: str, stems: set[str], scored: list[tuple[float, int, int, _Entry]], threshold: float
    ) -> tuple[list[Found], list[Found]]:
        """Drop the passages whose centres lie within a better passage, and split the rest into originals and copies.

        A copy, such as a repeated page footer, is a passage in which every line with one of the `stems` was seen
        before. At most two copies are returned.
        """
        asked = set(terms_in(query))
        starts = tuple(stems)
        found: list[Found] = []
        copies: list[Found] = []
        seen: set[str] = set()
        bar = 0.0
        for score, _, chunk, entry in scored[:_MOST_COPIES]:
            if score <= bar or len(found) == CANDIDATES:
                break
            passage = self._passage(entry, chunk)
            centre = sum(passage.chunk) // 2
            if any(x.text is passage.text and x.start <= centre < x.stop for x in (*found, *copies[-9:])):
                continue
            parts = re.split(r"\n|(?<=[.!?。])\s", passage.words)
            lines = ([x for x in terms_in(part) if x in asked or not x.isdigit()] for part in parts)
            matching = {" ".join(line) for line in lines if any(word.startswith(starts) for word in line)}
            (copies if matching and matching <= seen else found).append(passage)
            seen |= matching
            bar = 0 if copies else threshold * scored[0][0]
        return found, copies[:2]

    def _passage(self, entry: _Entry, chunk: int) -> Found:
        """Build a passage around a chunk, by adding neighbouring chunks at each end in turn while they fit."""
        first = last = chunk
        room = min(PASSAGE_TOKENS, self._budget // 2) - entry.chunks[chunk].size
        for side in (1, -1, 1, -1):
            at = last + 1 if side > 0 else first - 1
            if at in entry.searched and entry.chunks[at].size <= room:
                room -= entry.chunks[at].size
                first = min(first, at)
                last = max(last, at)
        centre = entry.chunks[chunk].start, entry.chunks[chunk].stop
        return Found(entry.source.text, entry.chunks[first].start, entry.chunks[last].stop, centre)

    def _rows(self, entry: _Entry) -> Iterator[tuple[int, Row]]:
        headings = entry.source.headings
        starts = [start for start, _ in headings]
        for number, chunk in zip(count(entry.number * _CHUNKS_IN_A_TEXT + entry.searched.start), entry.searched):
            start, stop, _ = entry.chunks[chunk]
            own = slice(bisect_left(starts, start), bisect_right(starts, stop - 1))
            above = headings[own.start - 1][1][:200] if own.start else ""
            titles = "\n".join(words for _, words in headings[own])
            text, first, last, _ = self._passage(entry, chunk)
            yield number, (text[start:stop], f"{text[first:start]}\n\n{text[stop:last]}", above, titles)

    def _write(self, words: WordSearch, entry: _Entry, delete: bool) -> None:
        rows = self._rows(entry)
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            self.checkpoint()
            words.write(batch, delete)


def _stem(word: str) -> str:
    """Return the prefix that a word shares with its other forms, such as "cat" for "cats" and "cit" for "city"."""
    return re.sub(r"(?<=\w{3})(ies|ied|ing|e[ds]?|[sy])$", "", word)[:5]


def _go_on() -> None:
    pass
