"""Reading texts and chats from JSON and JSON Lines files, one row at a time and exactly as they were written."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from ...errors import InputError
from ...text.messages import Chat, Number
from ...text.tokenizing import refuse_surrogates
from .. import parts
from ..cells import same_name
from ..chat_cells import chat_column
from .columns import TextColumn, take_sample

_ROW_KEYS = ("data", "rows", "records", "documents", "examples", "items", "texts")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def read_json(stream: IO[str], choice: TextColumn, one_to_a_line: bool) -> Iterator[str | Chat]:
    """Read strings or objects from JSON Lines, from a JSON list, or from one object that wraps such a list."""
    values = json_values(stream, one_to_a_line)
    first = list(islice(values, 2))
    if len(first) == 1:
        first = [(first[0][0], row) for row in _unwrap(first[0][1], choice.name)]
    rows = chain(first, values)
    column = None
    while sample := take_sample(rows) if column is None else list(islice(rows, 1)):
        if column is None and (objects := [row for _, row in sample if isinstance(row, dict) and row]):
            column = choice.choose(objects)
        for line, row in sample:
            try:
                text = choice.text_of(row, column) if isinstance(row, dict) and row and column else _bare(row)
                if isinstance(text, str):
                    refuse_surrogates(text)
            except InputError as error:
                raise InputError(f"line {line}: {error}") from None
            if text is not None:
                yield text


def _bare(row: Any) -> str:
    if row not in (None, {}) and (isinstance(row, Number) or not isinstance(row, str)):
        raise InputError(f"the row is a {type(row).__name__.lower()}, not a string or an object with named fields.")
    return row or ""


def _unwrap(value: Any, name: str) -> Iterable[Any]:
    """The rows of a file that holds a single value."""
    if not isinstance(value, dict):
        return [value]
    text = next((cell for key, cell in value.items() if same_name(key, name)), None)
    if value and all(map(_is_pandas_column, value.values())) and not any((text or {}).values()):
        return [{key: column.get(row) for key, column in value.items()} for row in next(iter(value.values()))]
    if chat_column([value], None if text is None else name):
        return [value]
    if _is_pandas_column(text):
        text = list(text.values())  # type: ignore[union-attr]
    if isinstance(text, list):
        return [cell if isinstance(cell, dict) else {name: cell} for cell in text]
    lists = [key for key, cell in value.items() if isinstance(cell, list) and text is None]
    return value[lists[0]] if len(lists) == 1 and (len(value) == 1 or lists[0].lower() in _ROW_KEYS) else [value]


def _is_pandas_column(value: Any) -> bool:
    return isinstance(value, dict) and all(key.isdigit() for key in value)


def json_values(stream: IO[str], one_to_a_line: bool) -> Iterator[tuple[int, Any]]:
    """Yield the top-level values, or the items of top-level lists, with their line numbers.

    This does not use ijson, which rejects the NaN that Python writes for a missing value, rewrites numbers such as 1e3,
    and turns a lone surrogate into "?".
    """
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)
    buffer = ""
    at = 0
    line = 1
    ended = False
    started = False
    opened = bare_list = 0  # The line of the open list, and that of the first list of anything but objects.
    is_whole_file = True
    while True:
        gap = _BETWEEN_VALUES.match(buffer, at)
        assert gap is not None
        line = line + gap[0].count("\n")
        at = gap.end()
        if not opened and at < len(buffer):
            is_whole_file = is_whole_file and not started
            started = True
        if buffer.startswith("]" if opened else "[", at):
            is_whole_file &= not (one_to_a_line and opened == line)
            opened = 0 if opened else line
            at += 1
            continue
        if bare_list and not is_whole_file:
            raise InputError(
                f'line {bare_list}: the row is a list. Save each row as an object, such as {{"text": ...}}.'
            )
        if ended and at == len(buffer):
            if opened:
                raise InputError(f"line {line}: the list is never closed. Is the file cut short?")
            return
        try:
            value, end = decoder.raw_decode(buffer, at)
            if ended or end + 32 < len(buffer):  # A number may go on in the next block.
                bare_list = bare_list or opened * (not isinstance(value, dict | None))
                yield line, value
                line = line + buffer.count("\n", at, end)
                at = end
                continue
        except json.JSONDecodeError as error:
            if ended or not (error.msg.startswith("Unterminated string") or error.pos + 32 > len(buffer)):
                line += buffer.count("\n", at, error.pos)
                parts.refuse_nul(buffer[at:])
                raise InputError(f"line {line} is not valid JSON: {error.msg}.") from None
        if (pending := len(buffer) - at) > parts.MAX_ROW_CHARACTERS:
            raise parts.too_large()
        more = stream.read(max(1 << 16, pending))
        buffer = buffer[at:] + more
        at = 0
        ended = not more
