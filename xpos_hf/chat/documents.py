"""A conversation's documents. They are stored apart from its messages, so that undoing a turn keeps them."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from ..text.extraction import Heading
from .prompts import Message

_DEFINITION = re.compile(
    r"^[ \t]*(?:(?:async|export|default|pub) )*((?:def|class|function|func|fn|struct|interface) \w+) ?[(:<{]", re.M
)
_MARKDOWN_HEADING = re.compile(r"^```(?s:.*?)(?:^```|\Z)|^#{1,6} +(\S.*)", re.M)


class Document(NamedTuple):
    text: str
    name: str
    before: int  # The index of the message that comes after it.
    pages: Sequence[int] = ()  # The character where each starts.
    headings: Sequence[Heading] = ()

    @property
    def file_name(self) -> str:
        """The name that the model is shown: the file name without its folders, or "" if the user gave no name."""
        return "" if re.fullmatch(r"document \d+|-", self.name) else " ".join(PurePath(self.name).name.split())


def headings_in(text: str, name: str) -> list[Heading]:
    """Find the headings of a plain text file: a CSV header, Markdown headings, or the definitions in source code."""
    suffix = PurePath(name).suffix.lower()
    if suffix in (".csv", ".tsv"):  # A title above the header has fewer filled cells.
        lines = text.split("\n", 10)[:10]
        cells = [len(re.findall(r"[^,;\t|\s][^,;\t|]*", re.sub(r'"[^"]*"', "x", line))) for line in lines]
        header = next(
            line for line, count in zip(lines, cells, strict=True) if 2 * count > max(cells) or not max(cells)
        )
        return [(text.index(header), header.strip())]
    pattern = _MARKDOWN_HEADING if suffix in (".md", ".markdown") else _DEFINITION
    return [(match.start(1), match[1]) for match in pattern.finditer(text) if match[1]]


def no_later_than(documents: Sequence[Document], index: int) -> list[Document]:
    return [document if document.before <= index else document._replace(before=index) for document in documents]


def with_documents(messages: list[Message], documents: Sequence[Document], named: bool = False) -> list[Message]:
    """Return the messages with each document put at the start of the message after it, if there is one yet.

    If `named` is set, each document's file name is put above it.
    """
    texts: dict[int, list[str]] = {}
    for document in documents:
        name = f"{document.file_name}:\n" if named and document.file_name else ""
        texts.setdefault(document.before, []).append(f"{name}{document.text}\n\n")
    whole = list(messages)
    for at in filter(range(len(whole)).__contains__, texts):
        content = whole[at]["content"]
        rest = content.lstrip("\n")  # Without a template, line breaks part a message from the reply before it.
        whole[at] = whole[at] | {"content": content.removesuffix(rest) + "".join(texts[at]) + rest}
    return whole
