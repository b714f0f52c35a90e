"""Chunks of text that are packed independently of each other, so that any process can pack any chunk."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from ...errors import NothingToLearn
from ..left_out import LeftOut
from ..packing.chat_packer import ChatRows
from ..packing.text_packer import TextRows
from ..parts import Part
from .shard_format import as_table

# An overhead in characters that is counted for each part, so that a chunk of very short documents does not take far
# more memory than others.
_CHARACTERS_PER_PART = 64


class TextChunk(NamedTuple):
    parts: list[Part]
    starts_inside: bool  # Whether its first document began in the chunk before.

    @property
    def ends_inside(self) -> bool:
        return bool(self.parts) and self.parts[-1]["continues"]


def take_chunk(parts: Iterator[Part], characters: int, starts_inside: bool) -> TextChunk:
    """Take about `characters` characters from `parts`, without reading ahead. An empty chunk marks the end."""
    taken = []
    for part in parts:
        taken.append(part)
        if (characters := characters - len(part["text"]) - _CHARACTERS_PER_PART) <= 0:
            break
    return TextChunk(taken, starts_inside)


def pack_chunk(chunk: TextChunk, packer: TextRows | ChatRows, left_out: LeftOut | None = None) -> pa.Table:
    """Pack a chunk into a table, keeping the last sequence even if it is short.

    Text that is lost from chats is counted in `left_out` if that is given, and is otherwise reported in a warning.
    """
    tally = LeftOut() if left_out is None else left_out
    rows = []
    with suppress(NothingToLearn):  # The other chunks may have enough.
        if isinstance(packer, TextRows):
            rows = list(replace(packer, keep_remainder=True, starts_inside=chunk.starts_inside).rows([chunk.parts]))
        else:
            rows = list(packer.rows([chunk.parts], left_out=tally))
    if left_out is None:
        tally.warn()
    return as_table(rows, len(packer.tokenizer), isinstance(packer, ChatRows))
