"""A search index over chunks of sentences. It only grows, and each search names the texts that count."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..model.rereading_passages import QUESTION_THRESHOLD, best_windows, bm25, merged, ranking_of, terms_of
from ..model.rereading_questions import Ranking, Span, in_turns
from ..support.terminal import long_task
from ..text.tokenizing import encode
from .embeddings import Embedder, key_of
from .queries import Queries
from .sentences import chunks_of, search_tokens

# A chunk has at least so many tokens, and a passage grows around it up to about so many.
CHUNK_TOKENS = 16
PASSAGE_TOKENS = 96

# A sentence's meaning often rests on those beside it, so their similarity to the query counts a little too.
NEIGHBOUR_WEIGHT = 0.25

# Indexing a text of this many characters takes about a second.
_LONG_TEXT = 500_000


class Index:
    """A search returns passages of at most `budget` tokens in all."""

    def __init__(self, tokenizer: Any, budget: int, embedder: Embedder | None = None) -> None:
        self._tokenizer = tokenizer
        self._budget = budget
        self._embedder = embedder
        self.checkpoint: Callable[[], None] = _go_on  # Called often during long work, which it may end by raising.
        self._numbers: dict[str, int] = {}
        self._texts: list[str] = []
        self._chunks = torch.zeros(0, 4, dtype=torch.long)  # Each one's text, start, stop and number of tokens.
        self._postings = Postings()
        self._vectors = torch.zeros(0, 0)  # With room for later chunks.

    @property
    def characters(self) -> int:
        return sum(map(len, self._texts))

    def add(self, text: str) -> int:
        """The text's number. One that is known is not read again, and an interrupt leaves the index as it was."""
        if (number := self._numbers.get(text)) is not None:
            return number
        number = len(self._texts)
        first = len(self._chunks)
        chunks = []
        with long_task("Indexing the text", len(text), len(text) > _LONG_TEXT) as advance:
            for chunk in chunks_of(text, self._tokenizer, min(CHUNK_TOKENS, self._budget // 8), self._budget // 3):
                self.checkpoint()
                chunks.append(chunk)
                advance(chunk.stop - chunk.start)
        if self._embedder and chunks:
            sentences = [text[start:stop] for start, stop, _ in chunks]
            self._store_vectors(first, self._embedder.embed(sentences, self.checkpoint))
        rows = torch.tensor([[number, start, stop, len(tokens)] for start, stop, tokens in chunks]).long().view(-1, 4)
        tokens, pairs = terms_of(torch.tensor(list(chain.from_iterable(x.tokens for x in chunks)), dtype=torch.long))
        owner = first + torch.repeat_interleave(rows[:, 3])
        postings = self._postings.adding(torch.cat([tokens, pairs]), torch.cat([owner, owner[1:]]))
        rows = torch.cat([self._chunks, rows])
        # No call stands between these, so an interrupt leaves the index whole.
        self._postings = postings
        self._chunks = rows
        self._texts = [*self._texts, text]
        return self._numbers.setdefault(text, number)

    def borders(self, text: str) -> list[tuple[int, int]]:
        """Where each chunk of a text starts, in characters and in tokens; and then where the text ends."""
        number = self.add(text)
        chunks = self._chunks[self._chunks[:, 0] == number]
        return [(0, 0), *zip(chunks[:, 2].tolist(), chunks[:, 3].cumsum(0).tolist(), strict=True)]

    def embeddings(self, texts: Iterable[str]) -> dict[str, Tensor]:
        """Those of some texts, for `Embedder.remember` in another process."""
        chosen = self._chunks_of([self._numbers[text] for text in dict.fromkeys(texts) if text in self._numbers])
        if not self._embedder or not len(chosen):
            return {}
        keys = [key_of(self._texts[number][start:stop]) for number, start, stop, _ in self._chunks[chosen].tolist()]
        return {"embedded": torch.tensor(keys), "embeddings": self._vectors[chosen]}

    def search(
        self, queries: Queries, texts: Iterable[str], left_out: Mapping[str, Sequence[Span]]
    ) -> list[tuple[str, Span]]:
        """The best passages first, each as its text and its span. `left_out` has spans of some of the `texts`."""
        chosen = self._chunks_of([self.add(text) for text in texts])
        for text, spans in left_out.items():
            for start, stop in spans:
                owner, first, last, _ = self._chunks[chosen].T
                chosen = chosen[(owner != self._numbers[text]) | (last <= start) | (first >= stop)]
        chunks = self._chunks[chosen]
        if not len(chunks):
            return []
        follows = torch.zeros(len(chunks) + 1, dtype=torch.bool)  # Whether a chunk goes on from the one before.
        follows[1:-1] = (chunks[1:, 0] == chunks[:-1, 0]) & (chunks[1:, 1] == chunks[:-1, 2])

        ranked = in_turns(*([self._ranking(query, chosen, follows) for query in kind] for kind in queries))

        # Spans of all texts lie on one line, with room between them.
        room = max(len(self._texts[int(chunks[chunk, 0])]) for chunk in ranked) + 1 if ranked else 0

        def located(span: Span) -> tuple[str, Span]:
            return self._texts[span[0] // room], (span[0] % room, span[1] % room)

        @lru_cache
        def size_of(span: Span) -> int:
            text, (start, stop) = located(span)
            return len(encode(self._tokenizer, [text[start:stop].strip()])[0])

        def passage(chunk: int) -> Span:
            first, last = self._around(chunk, chunks[:, 3], follows)
            return int(chunks[first, 0] * room + chunks[first, 1]), int(chunks[last, 0] * room + chunks[last, 2])

        return [located(span) for span in merged(map(passage, ranked), size_of, self._budget)]

    def _chunks_of(self, numbers: list[int]) -> Tensor:
        """In the order of these texts, so that a tie does not depend on which was indexed first."""
        rank = torch.full((len(self._texts),), -1)
        rank[numbers] = torch.arange(len(numbers))
        ranks, order = rank[self._chunks[:, 0]].sort(stable=True)
        return order[ranks >= 0]

    def _ranking(self, query: str, chosen: Tensor, follows: Tensor) -> Ranking:
        """The best chunks by words and by meaning, in turns."""
        [tokens] = search_tokens(self._tokenizer, [query])
        by_words = ranking_of(self._token_scores(tokens, chosen, follows), len(tokens))
        if self._embedder:
            similarity = self._vectors[chosen] @ self._embedder.embed_query(query)
            neighbours = similarity.roll(1) * follows[:-1] + similarity.roll(-1) * follows[1:]
            by_meaning = Ranking(best_windows(similarity + NEIGHBOUR_WEIGHT * neighbours, QUESTION_THRESHOLD))
            return Ranking(in_turns([by_words, by_meaning]), by_words.strength or by_meaning.strength)
        return by_words

    def _token_scores(self, tokens: list[int], chosen: Tensor, follows: Tensor) -> Tensor:
        """BM25 of each chunk alone, plus that of it with its two neighbours."""
        terms = torch.cat(terms_of(torch.tensor(tokens, dtype=torch.long))).unique()
        term, chunk = self._postings.hits(terms)
        place = torch.full((len(self._chunks),), -1).index_put((chosen,), torch.arange(len(chosen)))[chunk]
        term = term[place >= 0]
        chunk = place[place >= 0]
        weights = torch.ones(len(terms), dtype=torch.float64)
        count = len(follows) - 1
        has_previous = follows[chunk]
        has_next = follows[chunk + 1]
        near = torch.cat([chunk, chunk[has_previous] - 1, chunk[has_next] + 1])
        near_terms = torch.cat([term, term[has_previous], term[has_next]])
        return bm25(term, chunk, weights, count) + bm25(near_terms, near, weights, count)

    def _around(self, chunk: int, sizes: Tensor, follows: Tensor) -> Span:
        """The first and last chunk of a passage. It grows at each end in turn."""
        first = chunk
        last = chunk
        limit = min(PASSAGE_TOKENS, self._budget // 2)
        for _ in range(2):
            last += bool(follows[last + 1] and sizes[first : last + 2].sum() <= limit)
            first -= bool(follows[first] and sizes[first - 1 : last + 1].sum() <= limit)
        return first, last

    def _store_vectors(self, first: int, vectors: Tensor) -> None:
        if (needed := first + len(vectors)) > len(self._vectors):
            larger = vectors.new_zeros(needed + needed // 4, vectors.shape[1])
            larger[:first, : self._vectors.shape[1]] = self._vectors[:first]
            self._vectors = larger
        self._vectors[first:needed] = vectors


def _go_on() -> None:
    pass


class Postings:
    """Which chunks hold each term, in a few sorted runs. Runs of like size are merged, so adding stays cheap."""

    def __init__(self, runs: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self._runs = list(runs)

    def adding(self, terms: Tensor, chunks: Tensor) -> "Postings":
        runs = self._runs.copy()
        while runs and len(runs[-1][0]) <= 2 * len(terms):
            terms, chunks = (torch.cat(pair) for pair in zip(runs.pop(), (terms, chunks), strict=True))
        terms, order = terms.sort()
        return Postings([*runs, (terms, chunks[order])])

    def hits(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        """For each time that one of `terms` occurs: its index among them, and the chunk."""
        found = []
        for stored, chunks in self._runs:
            start, stop = (torch.searchsorted(stored, terms, right=side) for side in (False, True))
            term = torch.repeat_interleave(stop - start)
            found.append(torch.stack([term, chunks[torch.arange(len(term)) + (stop - (stop - start).cumsum(0))[term]]]))
        term, chunk = torch.cat(found, dim=1)
        return term, chunk
