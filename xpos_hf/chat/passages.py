"""Retrieved passages: how they are quoted in the model's prompt, and how they are reported to the user."""

import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..text.prompt_format import INTRODUCTION
from .documents import Document

QUOTATION = '{label}"{text}"\n\n'
QUOTATIONS = INTRODUCTION + "{quotations}"

_LONGEST_HEADING = 160
_SOURCES_NAMED = 3


@dataclass(frozen=True)
class Passage:
    """A piece of a document, or of an earlier message, that was retrieved and shown to the model for a reply.

    `Conversation.passages` lists the passages of the last reply, so that you can cite or check its sources.

    Args:
        text: The text of the passage.
        source: The name of the document or message that it comes from.
        start: The index of its first character in the source's text.
        line: The line on which it starts, counted from 1. It is `None` for a PDF.
        page: The page on which it starts, counted from 1, if the source is a PDF, and otherwise `None`.

    Example:
        >>> from xpos_hf.chat import Passage
        >>> passage = Passage("The gate is locked at dusk.", source="rules.pdf", start=5120, page=3)
        >>> print(f"{passage.source}, {passage.location}: {passage.text}")
        rules.pdf, page 3: The gate is locked at dusk.
    """

    text: str
    source: str
    start: int
    line: int | None = field(default=None, compare=False)
    page: int | None = field(default=None, compare=False)

    @classmethod
    def of(cls, source: Document, start: int, stop: int) -> "Passage":
        """Cut a passage out of a document.

        Whitespace around it is removed, except that a passage of several lines keeps its first line's indentation.

        Args:
            source: The document.
            start: The index of the first character.
            stop: The index after the last character.

        Returns:
            The passage, with its page or line.
        """
        text = source.text[start:stop].rstrip()
        space = text[: len(text) - len(text.lstrip())]
        start += space.rfind("\n") + 1 if "\n" in text.lstrip() and len(space) > 1 else len(space)
        text = source.text[start:stop].rstrip()
        if source.pages:
            return cls(text, source.name, start, page=bisect_right(source.pages, start))
        return cls(text, source.name, start, line=source.text.count("\n", 0, start) + 1)

    @property
    def location(self) -> str:
        """Where the passage starts, for display: "page 3", "line 120" or "from character 5,120"."""
        if self.page or self.line:
            return f"page {self.page:,}" if self.page else f"line {self.line:,}"
        return f"from character {self.start:,}"


def label_of(source: Document, start: int) -> str:
    """Return the label that tells the model a passage's file name and the heading above it."""
    above = bisect_right(source.headings, start, key=lambda heading: heading[0] + len(heading[1]))
    heading = source.headings[above - 1][1][:_LONGEST_HEADING] if above else ""
    is_at_the_next = above < len(source.headings) and not source.text[start : source.headings[above][0]].strip(" \n#")
    context = ", ".join(filter(None, (source.file_name, "" if is_at_the_next else heading)))
    return f"From {context}: " if context else ""


def readable(text: str) -> str:
    """Compose letters (NFC) and remove soft hyphens, which would otherwise take several tokens each."""
    return unicodedata.normalize("NFC", text).replace("\u00ad", "").strip()


def quote(passages: list[tuple[str, str]], is_plain: bool = False) -> str:
    """Format `(label, text)` pairs for the prompt. A label names the passage's file or speaker, and may be empty."""
    if is_plain or not passages:
        return "".join(f"{readable(text)}\n\n" for _, text in passages)
    quotations = "".join(QUOTATION.format(label=label, text=readable(text)) for label, text in passages)
    return QUOTATIONS.format(quotations=quotations)


def source_note(passages: Sequence[Passage], sources: Sequence[Document], is_overview: bool) -> str:
    """One line, such as "From 4 passages, 0.4% of book.pdf"."""
    if not passages:
        return ""
    share = sum(len(passage.text) for passage in passages) / sum(len(source.text) for source in sources)
    listed = ", ".join(x.name for x in sources) if len(sources) <= _SOURCES_NAMED else f"{len(sources):,} texts"
    if share >= 1:
        return f"From all of {listed}"
    percent = f"{max(100 * share, 0.001):.1g}" if share < 0.01 else f"{min(100 * share, 99):.0f}"
    count = f"{len(passages)} passage{'s' * (len(passages) > 1)}"
    if is_overview:
        return f"Nothing to search for, so from the opening, the end and between: {count}, {percent}% of {listed}"
    return f"From {count}, {percent}% of {listed}"
