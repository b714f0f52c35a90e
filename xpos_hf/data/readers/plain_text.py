"""Reading plain text files in parts of bounded size."""

from collections.abc import Iterator
from typing import IO

from ..parts import PART_CHARACTERS, Part, refuse_nul, safe_cut


def read_text(stream: IO[str], separator: str | None) -> Iterator[Part]:
    """Yield the parts of a plain text file. Line breaks around a separator are removed with it."""
    buffer = stream.read(1).removeprefix("\ufeff")
    at_start = True

    def part(text: str, continues: bool) -> Part:
        nonlocal at_start
        if separator:
            text = text.lstrip("\n") if at_start else text
            text = text if continues else text.rstrip("\n")
        at_start = not continues
        return Part(text=text, continues=continues)

    while block := stream.read(PART_CHARACTERS):
        refuse_nul(block)
        *finished, buffer = (buffer + block).split(separator) if separator else [buffer + block]
        for text in finished:
            yield part(text, continues=False)
        while len(buffer) > 2 * PART_CHARACTERS:
            stop = safe_cut(buffer, 0)
            yield part(buffer[:stop], continues=True)
            buffer = buffer[stop:]
    if buffer.strip() or not (separator and at_start):
        yield part(buffer, continues=False)
