"""A conversation's documents, which stand apart from its messages so that taking a turn back keeps them."""

from collections.abc import Sequence
from typing import NamedTuple

from .prompts import Message


class Document(NamedTuple):
    text: str
    name: str
    before: int  # The index of the message that comes after it.


def no_later_than(documents: Sequence[Document], index: int) -> list[Document]:
    return [document._replace(before=min(document.before, index)) for document in documents]


def with_documents(messages: list[Message], documents: Sequence[Document]) -> list[Message]:
    """Each document goes at the start of the message after it, if there is one yet."""
    whole = list(messages)
    for text, _, at in reversed(documents):
        if at < len(whole):
            content = whole[at]["content"]
            rest = content.lstrip("\n")  # Without a template, line breaks part a message from the reply before it.
            whole[at] = whole[at] | {"content": f"{content.removesuffix(rest)}{text}\n\n{rest}"}
    return whole
