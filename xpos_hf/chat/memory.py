"""Rereading in a chat: a long transcript becomes its system prompt, quotations of far text, and the recent turns."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..data.tokenizing import encode
from ..model.rereading import Span
from .documents import Document, with_documents
from .embeddings import Embedder
from .index import Index
from .prompts import Message, count_system_messages

# The wording was chosen by measuring: see docs/rereading.md.
QUOTATION, QUOTATIONS = '{speaker}"{text}"\n\n', "Here are some quotations from the text:\n\n{quotations}"
_SPEAKERS = {"user": "I wrote earlier: ", "assistant": "You wrote earlier: "}

# No text is tokenized to learn that it is too long: hardly any has more characters than this for each token.
_CHARACTERS_IN_A_TOKEN = 12

# About what a template adds to each message.
_TEMPLATE_TOKENS = 6

# Of a message that is cut, the query is its last lines: at least and at most so many characters.
_SHORTEST_QUERY, _LONGEST_QUERY = 24, 400


@dataclass(frozen=True)
class Passage:
    """What a reply reread. `source` names a document or a message, in which `text` begins at character `start`."""

    text: str
    source: str
    start: int


class ShortChat(NamedTuple):
    messages: list[Message]
    passages: list[Passage]
    quotations: str  # With these the first message of the user begins. They are to be pinned.


class Memory:
    """Of one conversation. It indexes each text once, however the transcript changes."""

    def __init__(self, config: Any, tokenizer: Any, budget: int, embedder: Embedder | None, is_plain: bool) -> None:
        """A model without a chat template, `is_plain`, gets the passages as they are."""
        self._tokenizer, self._size, self._budget = tokenizer, config.attention_block_size, budget
        self.index, self._is_plain, self._lock = Index(tokenizer, budget, embedder), is_plain, threading.Lock()

    def shorten(
        self, messages: list[Message], documents: Sequence[Document], length_of: Callable[[list[Message]], int]
    ) -> ShortChat:
        """A chat within two blocks is left as it is. `length_of` counts the tokens of a prompt."""
        characters = sum(len(x["content"]) for x in messages) + sum(len(document.text) for document in documents)
        is_small = characters <= 2 * self._size * _CHARACTERS_IN_A_TOKEN and len(messages) <= 2 * self._size
        if is_small and length_of(whole := with_documents(messages, documents)) <= 2 * self._size:
            return ShortChat(whole, [Passage(document.text, document.name, 0) for document in documents], "")
        with self._lock:
            return self._shorten(messages, documents)

    def _shorten(self, messages: list[Message], documents: Sequence[Document]) -> ShortChat:
        system = count_system_messages(messages)
        asked = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "user"), system)
        cut = {
            at: self._opening(messages[at]["content"]) for at in range(system) if self._cost(messages[at]) > self._size
        }
        room = 2 * self._size - self._budget - sum(self._cost(_part(messages[at], cut.get(at))) for at in range(system))
        for at in range(asked, len(messages)):
            if self._cost(messages[at]) > max(room, self._size // 2):
                cut[at] = self._ending(messages[at]["content"])
        first = asked if asked in cut else self._first_recent(messages, system, asked, min(room, self._size))

        far = [*range(system, first), *cut]
        sources: dict[str, int | Document] = {messages[at]["content"]: at for at in far}
        sources |= {document.text: document for document in documents}
        query = self._query(messages[: asked + 1], asked in cut)
        found = self.index.search(query, sources, {messages[at]["content"]: span for at, span in cut.items()})

        passages, quoted = [], []
        for text, (start, stop) in found:
            source, words = sources[text], text[start:stop].strip()
            if isinstance(source, Document):
                name, speaker = source.name, ""
            else:
                role = messages[source]["role"]
                is_pasted = source in cut or self._cost(messages[source]) > self._size
                name, speaker = f"message {source + 1} ({role})", "" if is_pasted else _SPEAKERS.get(role, "")
            passages.append(Passage(words, name, text.index(words, start)))
            quoted.append((speaker, words))
        quotations = quote(quoted[::-1], self._is_plain)
        kept = [_part(messages[at], cut.get(at)) for at in (*range(system), *range(first, len(messages)))]
        if quotations and len(kept) > system:
            kept[system] = kept[system] | {"content": quotations + kept[system]["content"]}
        return ShortChat(kept, passages, quotations)

    def _first_recent(self, messages: list[Message], system: int, asked: int, room: int) -> int:
        """The first message of the whole turns that fit."""
        first = asked
        for at in reversed(range(system, len(messages))):
            if (room := room - self._cost(messages[at])) < 0:
                break
            first = at if messages[at]["role"] == "user" and at < first else first
        return first

    def _query(self, messages: list[Message], is_cut: bool) -> str:
        """The last message. If it holds a long text, the question is taken to be at its end."""
        text = next((x["content"].rstrip() for x in reversed(messages) if x["content"].strip()), "")
        if is_cut or not messages[-1]["content"].strip():
            ending = text[-_LONGEST_QUERY:]
            return ending[ending.rfind("\n", 0, max(len(ending) - _SHORTEST_QUERY, 0)) + 1 :]
        return text

    def _opening(self, text: str) -> Span:
        """Half a block of a system prompt."""
        return 0, max(at for at, tokens in self.index.borders(text) if tokens <= self._size // 2)

    def _ending(self, text: str) -> Span:
        """An eighth of a block of a message, and at least its last chunk."""
        *starts, (_, total) = self.index.borders(text)
        return next((at for at, tokens in starts if total - tokens <= self._size // 8), starts[-1][0]), len(text)

    def _cost(self, message: Message) -> int:
        """In tokens. It is exact enough up to two blocks."""
        text = message["content"]
        if len(text) > 2 * self._size * _CHARACTERS_IN_A_TOKEN:
            return len(text)
        return len(encode(self._tokenizer, [text])[0]) + _TEMPLATE_TOKENS


def quote(passages: list[tuple[str, str]], is_plain: bool = False) -> str:
    """Each passage comes with the words that name its speaker, if it has one."""
    if is_plain or not passages:
        return "".join(f"{text}\n\n" for _, text in passages)
    quotations = "".join(QUOTATION.format(speaker=speaker, text=text) for speaker, text in passages)
    return QUOTATIONS.format(quotations=quotations)


def _part(message: Message, span: Span | None) -> Message:
    return message if span is None else message | {"content": message["content"][slice(*span)]}
