"""Rereading in a chat: a long transcript becomes its system prompt, quotations of far text, and the recent turns."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ..model.rereading_outline import end_tokens, recent_tokens
from ..model.rereading_questions import Span
from ..text.tokenizing import encode
from .documents import Document
from .finding import Finder, subject_of
from .index import Found, Index
from .passages import Passage, label_of, quote, readable, source_note
from .prompts import Message, count_system_messages
from .queries import Queries, queries_of

_SPEAKERS = {"user": "I wrote earlier: ", "assistant": "You wrote earlier: "}

# No text is tokenized to learn that it is too long: hardly any has more characters than this for each token.
_CHARACTERS_IN_A_TOKEN = 12

# About what a template adds to each message.
_TEMPLATE_TOKENS = 6


Cuts = dict[int, list[Span]]  # For each message that is too long, what is kept of it.


class ShortChat(NamedTuple):
    messages: list[Message]
    passages: list[Passage]
    quotations: str  # With these, and the ends of any pasted text, the user's first message begins. They are pinned.
    source_note: str


class Memory:
    """Of one conversation. It indexes each text once, however the transcript changes."""

    def __init__(self, config: Any, tokenizer: Any, budget: int, index: Index, is_plain: bool) -> None:
        """A model without a chat template, `is_plain`, gets the passages as they are."""
        self._tokenizer = tokenizer
        self._size = config.attention_block_size
        self._budget = budget
        self.index = index
        self._is_plain = is_plain

    def shorten(self, messages: list[Message], documents: Sequence[Document]) -> ShortChat:
        messages = _as_one_turn(messages)
        system = count_system_messages(messages)
        recent = recent_tokens(self._size)
        asked = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "user"), system)
        cut = {
            at: [self._opening(messages[at]["content"], recent // 2)]
            for at in range(system)
            if self._cost(messages[at]) > self._size
        }
        room = 2 * self._size - self._budget - sum(self._cost(_part(messages[at], cut.get(at))) for at in range(system))
        for at in range(asked, len(messages)):
            if self._cost(messages[at]) > max(room, self._size // 2):
                cut[at] = self._ends(messages[at]["content"])
        first = asked if asked in cut else self._first_recent(messages, system, asked, min(room, recent))

        passages, quotations, note = self._reread(messages, documents, [*range(system, first), *cut], cut, asked)
        kept = [_part(messages[at], cut.get(at)) for at in (*range(system), *range(first, len(messages)))]
        if quotations and len(kept) > system:
            content = kept[system]["content"]
            if asked in cut:
                opening, ending = (messages[asked]["content"][slice(*span)] for span in cut[asked])
                queries = queries_of(messages[asked]["content"], is_cut=True)
                before, content = ("", ending) if self._is_plain else _question_last(ending, queries)
                quotations = _paragraphs(opening, before) + quotations
            kept[system] = kept[system] | {"content": quotations + content}
        return ShortChat(kept, passages, quotations, note)

    def _reread(
        self, messages: list[Message], documents: Sequence[Document], far: list[int], cut: Cuts, asked: int
    ) -> tuple[list[Passage], str, str]:
        """The passages of the documents and the `far` messages, their quotations, and the note for the user."""
        sources = {}
        speakers = {}
        for at in far:
            text = messages[at]["content"]
            role = messages[at]["role"]
            sources[text] = Document(text, f"message {at + 1} ({role})", at)
            is_pasted = at in cut or len(text) > 4 * self._size
            speakers[text] = "" if is_pasted else _SPEAKERS.get(role, "")
        wholes = [document.text for document in documents] or [text for text in sources if not speakers[text]]
        sources |= {document.text: document for document in documents}
        files = {document.text for document in documents}
        unread = {messages[at]["content"]: (spans[0][1], (*spans, (2**62,))[1][0]) for at, spans in cut.items()}
        self.index.hold(sources.values(), {text: span for text, span in unread.items() if text not in files})

        def label(found: Found) -> str:
            return label_of(sources[found.text], found.start) if found.text in files else speakers[found.text]

        def size_of(found: Found) -> int:
            words = readable(found.words)
            return len(encode(self._tokenizer, [words if self._is_plain else label(found) + words])[0])

        since = max((document.before for document in documents), default=0)
        subject = subject_of(messages[: asked + 1], min(since, asked), asked in cut)
        finder = Finder(self.index, {text: sources[text] for text in sources if text in files}, self._budget, size_of)
        found, is_overview = finder.passages(subject, list(dict.fromkeys(wholes)))
        passages = [Passage.of(sources[text], start, stop) for text, start, stop, _ in found]
        quoted = [(label(each), passage.text) for each, passage in zip(found, passages, strict=True)]
        used = {each.text for each in found}
        counted = files | used if files & used else used
        note = source_note(passages, [sources[text] for text in sources if text in counted], is_overview)
        return passages, quote(quoted if is_overview else quoted[::-1], self._is_plain), note

    def _first_recent(self, messages: list[Message], system: int, asked: int, room: int) -> int:
        """The first message of the whole turns that fit."""
        first = asked
        for at in reversed(range(system, len(messages))):
            if (room := room - self._cost(messages[at])) < 0:
                break
            first = at if messages[at]["role"] == "user" and at < first else first
        return first

    def _opening(self, text: str, count: int) -> Span:
        """The whole chunks within a text's first `count` tokens."""
        return 0, max(at for at, tokens in self._borders(text) if tokens <= count)

    def _borders(self, text: str) -> list[tuple[int, int]]:
        """Where each chunk of a text starts, in characters and in tokens; and then where the text ends."""
        chunks = self.index.chunks(Document(text, "", 0))
        return [(0, 0), *zip((x.stop for x in chunks), accumulate(x.size for x in chunks), strict=True)]

    def _ends(self, text: str) -> list[Span]:
        """Those of a long message, where its question may stand: at least a chunk of each."""
        borders = self._borders(text)
        count = end_tokens(self._size)
        *starts, (_, total) = borders
        ending = next((at for at, tokens in starts if total - tokens <= count), starts[-1][0])
        if questions := queries_of(text, is_cut=True).questions:  # Its options may follow it.
            asked = text.rindex(questions[0])
            at, tokens = max(start for start in starts if start[0] <= asked)
            ending = min(ending, at) if total - tokens <= self._size // 2 else ending
        return [(0, min(max(self._opening(text, count)[1], borders[1][0]), ending)), (ending, len(text))]

    def _cost(self, message: Message) -> int:
        """In tokens. It is exact enough up to two blocks."""
        text = message["content"]
        if len(text) > 2 * self._size * _CHARACTERS_IN_A_TOKEN:
            return len(text)
        return len(encode(self._tokenizer, [text])[0]) + _TEMPLATE_TOKENS


def fits(
    config: Any, messages: list[Message], documents: Sequence[Document], length_of: Callable[[list[Message]], int]
) -> bool:
    """Whether a chat lies within two blocks, and so stays as it is. `length_of` counts with the documents."""
    window = 2 * config.attention_block_size
    characters = sum(len(x["content"]) for x in messages) + sum(len(document.text) for document in documents)
    is_small = characters <= window * _CHARACTERS_IN_A_TOKEN and len(messages) <= window
    return is_small and length_of(messages) <= window


def _as_one_turn(messages: list[Message]) -> list[Message]:
    """A document, a question and an instruction may come as messages of their own."""
    first = next((at + 1 for at in reversed(range(len(messages))) if messages[at]["role"] != "user"), 0)
    if len(messages) - first < 2:
        return messages
    return [*messages[:first], messages[first] | {"content": "\n\n".join(x["content"] for x in messages[first:])}]


def _question_last(ending: str, queries: Queries) -> tuple[str, str]:
    """What of a long message's end goes before the passages, and what after. A small model heeds what it read last."""
    if queries.questions and queries.questions[0] not in ending:
        return ending, queries.questions[0]
    starts = (ending.rindex(line) for line in queries.questions or queries.other_lines[:1] if line in ending)
    start = min(starts, default=0)
    return ending[:start], ending[start:]


def _paragraphs(*texts: str) -> str:
    return "".join(f"{text.rstrip()}\n\n" for text in texts if text.strip())


def _part(message: Message, spans: list[Span] | None) -> Message:
    if spans is None:
        return message
    *others, last = (message["content"][slice(*span)] for span in spans)
    return message | {"content": _paragraphs(*others) + last}
