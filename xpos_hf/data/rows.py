"""The text column of JSON, CSV, Parquet and Arrow files, a row at a time and exactly as it was written."""

import csv
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import InputError

logger = logging.getLogger(__name__)

# About fifteen times the length of War and Peace.
MAX_ROW_CHARACTERS = 50_000_000

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS = 1 << 20
_TITLE_LINES = 20
_ROW_KEYS = ("data", "rows", "records", "documents", "examples", "items", "texts")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def too_large() -> InputError:
    return InputError(
        f"a row holds more than {MAX_ROW_CHARACTERS:,} characters. Split it, or save it as a plain text file, which "
        "`xpos-hf train` reads at any size."
    )


def find_column(names: Sequence[str], wanted: str | None, with_text: Sequence[str] = ()) -> str:
    """The column named `wanted`, in any case; by default the one named "text", or else the only one `with_text`."""
    name = wanted or "text"
    matches = [column for column in names if column == name] or [c for c in names if _same_name(c, name)]
    if not matches and wanted is None:
        matches = list(with_text)
    if len(matches) != 1:
        raise _unclear_column(names, wanted)
    return matches[0]


def _unclear_column(names: Sequence[str], wanted: str | None) -> InputError:
    problem = "it is not clear which column holds the text" if wanted is None else f"no one column is {wanted!r}"
    listed = ", ".join(repr(column[:40]) for column in names[:30])
    return InputError(f"{problem}. Name it with --text-column; the columns are {listed}.")


def _same_name(column: str, name: str) -> bool:
    return column.strip().casefold() == name.strip().casefold()


def read_arrow(stream: IO[bytes], wanted: str | None, parquet: bool) -> Iterator[str]:
    if not parquet and stream.read(8) != b"ARROW1\0\0":  # Arrow's file format is this, and then its stream format.
        stream.seek(0)
    reader = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) if parquet else pa.ipc.open_stream(stream)
    schema = reader.schema_arrow if parquet else reader.schema
    with_text = [field.name for field in schema if _holds_text(field.type)]
    column = find_column(schema.names, wanted, with_text)
    if column not in with_text:
        raise InputError(f"the column {column!r} holds {schema.field(column).type}, not text. See --text-column.")
    for batch in reader.iter_batches(batch_size=16, columns=[column], use_threads=False) if parquet else reader:
        for cell in batch.column(column):
            yield cell.as_py() or ""


def _holds_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


class _Number(str):
    """A JSON number, spelled as in the file."""


def read_json(stream: IO[str], wanted: str | None) -> Iterator[str]:
    """JSON Lines or a JSON list, of strings or of objects; or one object that wraps such a list."""
    values = _json_values(stream)
    first = list(islice(values, 2))
    if len(first) == 1:
        first = [(first[0][0], row) for row in _unwrap(first[0][1], wanted)]
    column, guessed = None, False
    for line, row in chain(first, values):
        try:
            if isinstance(row, dict) and row:
                # Beside anything but numbers, a lone string may well be an id or a title.
                others = [key for key, cell in row.items() if not isinstance(cell, _Number | bool)]
                if column is None:
                    column = find_column(list(row), wanted, others)
                    guessed = not _same_name(column, wanted or "text")
                keys = [column] if column in row else [key for key in row if _same_name(key, column)]
                if (guessed or not keys) and any(row[key] for key in others if key not in keys):
                    raise _unclear_column(list(row), wanted)
                row = row[keys[0]] if keys else None
            if row not in (None, {}) and not isinstance(row, str):
                raise InputError(f"the text is a {type(row).__name__}, not a string. See --text-column.")
            if row and re.search("[\ud800-\udfff]", row):
                raise InputError("the text holds half of a surrogate pair, which is no character.")
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        yield str(row or "")


def _unwrap(value: Any, wanted: str | None) -> Iterable[Any]:
    """The rows of a file that holds a single value."""
    if not isinstance(value, dict):
        return [value]
    text = next((cell for key, cell in value.items() if _same_name(key, wanted or "text")), None)
    if isinstance(text, dict) and all(key.isdigit() for key in text):  # As pandas saves a table.
        return text.values()
    if text is not None:
        return text if isinstance(text, list) else [value]
    lists = [key for key, cell in value.items() if isinstance(cell, list)]
    return value[lists[0]] if len(lists) == 1 and (len(value) == 1 or lists[0].lower() in _ROW_KEYS) else [value]


def _json_values(stream: IO[str]) -> Iterator[tuple[int, Any]]:
    """Top-level values, or the items of top-level lists, with their line numbers. `json.load` would hold them all."""
    decoder = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None, strict=False)
    buffer, at, line, in_list, ended = "", 0, 1, False, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, at)
        assert gap is not None
        line, at = line + gap[0].count("\n"), gap.end()
        if buffer.startswith("]" if in_list else "[", at):
            in_list, at = not in_list, at + 1
            continue
        if ended and at == len(buffer):
            if in_list:
                raise InputError(f"line {line}: the list is never closed. Is the file cut short?")
            return
        try:
            value, end = decoder.raw_decode(buffer, at)
            if ended or end + 32 < len(buffer):  # A number may go on in the next block.
                yield line, value
                line, at = line + buffer.count("\n", at, end), end
                continue
        except json.JSONDecodeError as error:
            if ended or not (error.msg.startswith("Unterminated string") or error.pos + 32 > len(buffer)):
                line += buffer.count("\n", at, error.pos)
                raise InputError(f"line {line} is not valid JSON: {error.msg}.") from None
        if (pending := len(buffer) - at) > MAX_ROW_CHARACTERS:
            raise too_large()
        more = stream.read(max(1 << 16, pending))
        buffer, at, ended = buffer[at:] + more, 0, not more


def read_table(stream: IO[str], wanted: str | None) -> Iterator[str]:
    """CSV or TSV with any usual delimiter, and with or without titles above the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines, sample, size = _bounded_lines(stream), [], 0
    for line in lines:
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    if not any(line.strip() for line in sample):
        return

    header_line, delimiter, header = _find_header(sample, wanted)
    index, body = header.index(find_column(header, wanted)), sample[header_line + 1 :]
    if titles := [line.strip() for line in sample[:header_line] if line.strip(_DELIMITERS + " \n")]:
        logger.warning("Skipped %d line(s) above a header as titles, such as %r.", len(titles), titles[0][:60])
    # Many programs write tabs and single columns without quoting, and then a quotation mark is text.
    literal = delimiter not in ",;|" and not _is_quoted(body, delimiter, len(header), size <= _SAMPLE_CHARACTERS)
    padded = f"{delimiter} " in sample[header_line]
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    rows = csv.reader(chain(body, lines), delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
    try:
        for row in rows:
            if not any(cell.strip() for cell in row):
                yield ""
            elif len(row) <= index or any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"it has {len(row)} cells and the header {len(header)}")
            else:
                yield row[index]
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large() from None
        raise InputError(
            f"line {header_line + 1 + rows.line_num}: {error}. Put text that holds delimiters, line breaks or "
            "quotation marks in quotation marks, and double those inside it."
        ) from None


def _bounded_lines(stream: IO[str]) -> Iterator[str]:
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large()
        yield line


def _find_header(sample: list[str], wanted: str | None) -> tuple[int, str, list[str]]:
    """The first line that names the text column, unless it looks like data; else the widest, for the error message."""
    widest: tuple[int, str, list[str]] = (0, ",", [])
    filled = [(number, line) for number, line in enumerate(sample) if line.strip(_DELIMITERS + ' \n"')]
    for number, line in filled[:_TITLE_LINES]:
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if any(_same_name(cell, wanted or "text") for cell in cells) and (len(cells) > 1 or delimiter == "|"):
                above = csv.reader(
                    (earlier for at, earlier in filled[:_TITLE_LINES] if at < number), delimiter=delimiter
                )
                if wanted or len(cells) == 1 or all(sum(map(bool, row)) < len(cells) for row in above):
                    return number, delimiter if len(cells) > 1 else "\x1f", cells
            elif max((at for at, cell in enumerate(cells) if cell), default=0) >= len(widest[2]):
                widest = number, delimiter, cells
    return widest


def _is_quoted(lines: list[str], delimiter: str, columns: int, whole: bool) -> bool:
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, strict=True))
    except csv.Error as error:
        return not whole and "end of data" in str(error)
    # Quotation marks that would join lines, each of which is a full row, are speech.
    full_rows = columns > 1 and all(line.count(delimiter) == columns - 1 for line in lines if line.strip())
    return not (full_rows and len(rows) < len(lines))
