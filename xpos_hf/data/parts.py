"""Splitting documents into *parts* of bounded size, so that memory use does not depend on the longest document."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NotRequired, TypedDict

from ..errors import InputError
from ..text.extraction import HOLDS_NUL
from ..text.messages import Chat
from .cells import without_nulls
from .chat_cells import chat_column, chat_of, words_of

PART_CHARACTERS = 1 << 14

# About fifteen times the length of War and Peace.
MAX_ROW_CHARACTERS = 50_000_000

# Strings, or rows with a "text" or a chat: a `Dataset`, a `Corpus` or a list.
Documents = Iterable[str | Mapping[str, Any]]

# Tokenizers do not merge across the start of a word, so cutting there leaves the tokens as they would be.
_BEFORE_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)
_BEFORE_LAST_LINE_END = re.compile(r".*\w(?=\n)", re.DOTALL)


class Part(TypedDict):
    text: str
    continues: bool  # Whether the next part belongs to the same document.
    chat: NotRequired[Chat]  # A chat is never cut. Its text is only its words, without any template.


def parts_of(documents: Documents) -> Iterator[Part]:
    if isinstance(documents, str):
        raise InputError("Expected documents, such as a list of strings or load_documents(path), not one string.")
    for document in documents:
        row = {"text": document} if isinstance(document, str) else document
        if row.get("text") is None and hasattr(documents, "features"):  # The row of a dataset comes from Arrow.
            row = without_nulls(row)
        chat = row.get("chat") if row.get("text") is not None else chat_of(row, chat_column([row]) or "messages")
        if isinstance(chat, Chat):
            yield Part(text=words_of(chat), continues=False, chat=chat)
            continue
        if row.get("text") is None:
            raise InputError(f'A row needs a "text", "messages", or "prompt" and "completion"; got {list(row)}.')
        text = row["text"]
        start = 0
        while len(text) - start > 2 * PART_CHARACTERS:
            stop = safe_cut(text, start)
            yield Part(text=text[start:stop], continues=True)
            start = stop
        yield Part(text=text[start:], continues=bool(row.get("continues")))


def parts_of_rows(rows: Iterable[str | Chat]) -> Iterator[Part]:
    """Split the texts and chats that a reader found in a table into parts."""
    for row in rows:
        words = words_of(row) if isinstance(row, Chat) else row
        if len(words) > MAX_ROW_CHARACTERS:
            raise too_large()
        yield from [Part(text=words, continues=False, chat=row)] if isinstance(row, Chat) else parts_of([row])


def holds_chats(documents: Documents) -> bool:
    return "chat" in next(parts_of(documents), ())


def files_of(documents: Any) -> tuple[str, ...]:
    """Return the documents' files if `parts_in` can read them one by one, and otherwise an empty tuple."""
    return documents.files if hasattr(documents, "parts_in") else ()


def text_of(part: Part, purpose: str) -> str:
    if "chat" in part:
        raise InputError(f"These rows are chats, and {purpose}.")
    return part["text"]


def too_large() -> InputError:
    return InputError(
        f"a row holds more than {MAX_ROW_CHARACTERS:,} characters. Split it, or save it as a plain text file, which "
        "`xpos-hf train` reads at any size."
    )


def refuse_nul(text: str) -> None:
    if "\0" in text:
        raise InputError(HOLDS_NUL)


def safe_cut(text: str, start: int) -> int:
    stop = start + PART_CHARACTERS
    match = _BEFORE_LAST_WORD.match(text, start, stop) or _BEFORE_LAST_LINE_END.match(text, start, stop)
    return match.end() if match else stop
