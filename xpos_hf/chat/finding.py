"""Choosing the passages for a reply: the best matches for the message's subject, or else an overview of the text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from pathlib import PurePath
from typing import NamedTuple

from ..model.rereading_passages import merged
from ..model.rereading_questions import Ranking, Span, in_turns
from .borders import borders_around
from .documents import Document
from .index import PASSAGE_TOKENS, Found, Index
from .prompts import Message
from .queries import Queries, queries_of
from .subjects import NOT_WORTH_A_SEARCH, asks_for_an_overview, is_empty, is_follow_up, refers_back
from .word_search import terms_in

# Of a long line of follow-ups, only the first question and this many of the last are searched for.
_LAST_FOLLOW_UPS = 2
_MOST_TURNS = 100

# What a file's scores are multiplied by, if a message has its name without the suffix.
_NAMED_WEIGHT = 1.5

# FTS5 gives next to nothing for a word that half of all passages have.
_NO_MATCH = 1e-4

_MOST_LINES_RERANKED = 2
_LONGEST_QUERY = 3000
_CHARACTERS_IN_A_TEXT = 2**32


class Subject(NamedTuple):
    """What the user is asking about: the message that raised it (empty if none did), and its follow-up messages."""

    origin: str
    queries: Queries
    follow_ups: list[str]
    later_messages: int  # How many follow the one that raised it.


def subject_of(messages: list[Message], since: int, is_cut: bool) -> Subject:
    """Return the subject of the user's last message.

    Messages before the index `since`, at which the latest document was added, are ignored.
    """
    asked = [at for at, message in enumerate(messages) if message["role"] == "user" and at >= since][-_MOST_TURNS:]
    follow_ups: list[str] = []
    while len(asked) > 1:
        turn_before = " ".join(message["content"][-1000:] for message in messages[asked[-2] : asked[-1]])
        if not is_follow_up(text := messages[asked[-1]]["content"], turn_before):
            break
        follow_ups[:0] = [] if is_empty(text) else [text]
        is_cut = False
        asked.pop()
    first = messages[asked[-1]]["content"] if asked else ""
    if is_empty(first, is_first=True):
        first, *follow_ups = follow_ups or [""]
    queries = queries_of(first, is_cut)
    asks_for_all = any(map(asks_for_an_overview, queries.questions or queries.other_lines[:2]))
    if len(first) > _LONGEST_QUERY and asks_for_all:  # Of a text that is pasted beside it.
        first, *follow_ups = follow_ups or [""]
        queries = queries_of(first)
    return Subject(first, queries, follow_ups[-_LAST_FOLLOW_UPS:], len(messages) - 1 - max(asked, default=0))


@dataclass
class Finder:
    """Finds the passages for one reply, within `budget` tokens.

    `sources` maps each document's text to the document. `size_of` counts a passage's tokens, including its label.
    """

    index: Index
    sources: Mapping[str, Document]
    budget: int
    size_of: Callable[[Found], int]

    def passages(self, subject: Subject, wholes: Sequence[str]) -> tuple[list[Found], bool]:
        """Return the passages, best first, and whether they are an overview of the texts `wholes` and not matches."""
        named, rest = self._without_names([subject.origin, *subject.follow_ups][-1][:_LONGEST_QUERY])
        if subject.origin and not (named and is_empty(rest)):
            found, strength = self._of_origin(subject)
            first = " ".join(subject.queries.questions[:1] or subject.queries.other_lines[:1])
            for message in subject.follow_ups:
                own, together = (self._ranking(query, subject) for query in (message, f"{first} {message}"))
                order = [Ranking(found), together, own] if refers_back(message) else [own, Ranking(found), together]
                found = in_turns(order)
            is_large = sum(map(len, wholes)) > 20 * self.budget  # Among a few passages, no word is rare.
            if found and (strength > _NO_MATCH or subject.follow_ups or not is_large):
                return self._chosen(found), False
        number = max(self.budget // (PASSAGE_TOKENS + 16), 3)
        overview = [found._replace(chunk=(0, 0)) for found in self.index.evenly_spaced(named or wholes, number)]
        share = self.budget // number
        return self._chosen([self._cut(found, set(), share, share) for found in overview]), True

    def _of_origin(self, subject: Subject) -> Ranking:
        questions, others = subject.queries
        rankings = [self._ranking(x, subject, at < _MOST_LINES_RERANKED) for at, x in enumerate(questions + others)]
        found = in_turns(rankings[: len(questions)], rankings[len(questions) :])
        return Ranking(found, max((ranking.strength for ranking in rankings), default=0))

    def _ranking(self, query: str, subject: Subject, reranks: bool = True) -> Ranking:
        """Rank passages for a query, only in the files that it names, if any. The question itself is never a match."""
        named, query = self._without_names(query)
        stems = {text: PurePath(source.file_name).stem for text, source in self.sources.items()}
        weights = {text: _NAMED_WEIGHT for text, stem in stems.items() if _mention(stem, query)}
        weights |= dict.fromkeys(self.sources.keys() - set(named), 0) if named else {}
        found, strength = self.index.ranking(query, weights, reranks)
        asked = subject.queries.questions[:1]
        is_other = (x.text != subject.origin or not any(y in x.words for y in asked) for x in found)
        words = set(terms_in(query)) - NOT_WORTH_A_SEARCH
        passages = [self._cut(x, words, self.budget // 2, self.budget) for x in compress(found, is_other)]
        return Ranking(passages, strength)

    def _without_names(self, query: str) -> tuple[list[str], str]:
        """Return the texts of the files that the query names, and the query without those names."""
        mentions = {text: _mention(x.file_name, query) for text, x in self.sources.items() if "." in x.file_name}
        for mention in filter(None, mentions.values()):
            query = query.replace(mention, "")
        return [text for text, mention in mentions.items() if mention], query

    def _chosen(self, candidates: list[Found]) -> list[Found]:
        """Return as many of the candidates as fit in the budget, with adjacent ones merged."""
        texts = list(dict.fromkeys(found.text for found in candidates))

        def located(span: Span) -> Found:
            start, stop = (at % _CHARACTERS_IN_A_TEXT for at in span)
            return Found(texts[span[0] // _CHARACTERS_IN_A_TEXT], start, stop)

        def on_one_line(found: Found) -> Span:
            offset = texts.index(found.text) * _CHARACTERS_IN_A_TEXT
            return offset + found.start, offset + found.stop

        size_of = cache(lambda span: self.size_of(located(span)))
        return [located(span) for span in merged(map(on_one_line, dict.fromkeys(candidates)), size_of, self.budget)]

    def _cut(self, found: Found, words: set[str], wanted: int, largest: int) -> Found:
        """Trim a passage to whole lines or sentences, with at most `wanted` tokens in all.

        A single line or sentence is cut only if it has more than `largest` tokens.
        """
        borders = borders_around(found.text, found.start, found.stop)
        found = found._replace(start=borders[0], stop=borders[-1])
        while found.stop - found.start > 1:
            inner = [at for at in borders if found.start < at < found.stop]
            # A match by meaning may be in any line of its chunk, and no word tells which.
            is_only_chunk = all(found.chunk[0] < at < found.chunk[1] for at in inner)
            is_whole = not inner or (is_only_chunk and words.isdisjoint(terms_in(found.words)))
            if self.size_of(found) <= (largest if is_whole else wanted):
                break
            largest = largest if inner else wanted  # If it cannot stay whole, it may as well leave room for others.
            inner = inner or [found.start + at for at in _near_the_ends(found.words)]
            parts = [found._replace(stop=inner[-1]), found._replace(start=inner[0])]
            parts = parts[::-1] if found.start and found.stop == len(found.text) else parts  # A text's own ends stay.
            found = max(parts, key=lambda part: _merits(part, words))
        return found


def _merits(found: Found, words: set[str]) -> tuple[int, int, int]:
    """Score a trimmed passage by its query words, its overlap with its chunk, and the query words in its middle."""
    quarter = (found.stop - found.start) // 4
    inner = found.text[found.start + quarter : found.stop - quarter]
    counts = [len(words & set(terms_in(part))) for part in (found.words, inner)]
    return counts[0], max(min(found.stop, found.chunk[1]) - max(found.start, found.chunk[0]), 0), counts[1]


def _near_the_ends(text: str) -> list[int]:
    """Where a sentence may be cut: after a space near a fifth from either end."""
    fifth = max(len(text) // 5, 1)
    return [min(text.find(" ", at, at + fifth - 1) + 1 or at, len(text) - 1) for at in (fifth, len(text) - fifth)]


def _mention(name: str, query: str) -> str:
    """Return `name` as the query spells it, or "" if the query does not have it as a whole word."""
    if not name or name.lower() not in query.lower():
        return ""
    match = re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", query, re.IGNORECASE)
    return match[0] if match else ""
