"""Reading texts and chats from CSV files, one row at a time and exactly as they were written."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from ...errors import InputError
from ...text.messages import Chat, Number
from .. import parts
from ..cells import same_name
from ..chat_cells import COMPLETION, MESSAGES, PROMPT, with_lists
from .columns import SAMPLE_CHARACTERS, ChatColumn, TextColumn, take_sample, unclear

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_NOT_WORDS = re.compile(r"(?i)\s*([-+]?[\d.,]+(e[-+]?\d+)?|true|false)\s*")
_COLUMN_NAME = re.compile(r"\s*\w+([ .-]\w+){0,2}\s*")


def read_csv(stream: IO[str], choice: TextColumn) -> Iterator[str | Chat]:
    """Yield the texts or chats of a CSV file with any usual delimiter, and with or without titles above the header.

    This uses Python's `csv` because pyarrow silently joins rows after an unclosed quotation mark, and DuckDB silently
    reads a ragged file as one column.
    """
    csv.field_size_limit(max(csv.field_size_limit(), parts.MAX_ROW_CHARACTERS))
    lines = _bounded_lines(stream)
    sample = []
    size = 0
    for line in lines:
        sample.append(line)
        if (size := size + len(line)) > SAMPLE_CHARACTERS:
            break
    sample[:1] = [line.removeprefix("\ufeff") for line in sample[:1]]
    if not any(line.strip() for line in sample):
        return
    parts.refuse_nul(sample[0])

    header_line, delimiter, header = _find_header(sample, choice.wanted)
    body = sample[header_line + 1 :]
    # Many programs write tabs and single columns without quoting, and then a quotation mark is text.
    literal = delimiter not in ",;|" and not _is_quoted(body, delimiter, len(header), size <= SAMPLE_CHARACTERS)
    padded = f"{delimiter} " in sample[header_line]
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": padded}
    column = _text_column(header, take_sample(csv.reader(body, **dialect)), choice)
    index = 0 if isinstance(column, ChatColumn) else header.index(column)
    if titles := [line.strip() for line in sample[:header_line] if line.strip(_DELIMITERS + " \n")]:
        logger.warning("Skipped %d line(s) above a header as titles, such as %r.", len(titles), titles[0][:60])
    rows = csv.reader(chain(body, lines), strict=True, **dialect)
    try:
        for row in rows:
            if not any(cell.strip() for cell in row):
                text: str | Chat | None = ""
            elif len(row) <= index or any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"it has {len(row)} cells and the header {len(header)}")
            elif isinstance(column, ChatColumn):
                text = choice.text_of(with_lists(dict(zip(header, row, strict=False)), choice.wanted), column)
            else:
                text = row[index] if row[index].strip() else choice.empty(dict(zip(header, row, strict=False)))
            if text is not None:
                yield text
    except InputError as error:
        raise InputError(f"line {header_line + 1 + rows.line_num}: {error}") from None
    except csv.Error as error:
        if "field limit" in str(error):
            raise parts.too_large() from None
        raise InputError(
            f"line {header_line + 1 + rows.line_num}: {error}. Put text that holds delimiters, line breaks or "
            "quotation marks in quotation marks, and double those inside it."
        ) from None


def _text_column(header: list[str], rows: list[list[str]], choice: TextColumn) -> str:
    is_named = any(same_name(name, choice.name) for name in header)
    is_data = not choice.wanted and len(header) > 1 and header[0].strip().isdecimal()
    # A guess would lose the first row of a file that has no header.
    if is_data or not (is_named or _are_names(header)):
        raise unclear(header, choice.wanted)
    typed = ([Number(cell) if _NOT_WORDS.fullmatch(cell) else cell or None for cell in row] for row in rows)
    column = choice.choose([with_lists(dict(zip(header, row, strict=False)), choice.wanted) for row in typed], header)
    if same_name(column, "input_ids"):
        raise InputError(
            "it holds token ids, which cannot be read from CSV. Save them as Parquet, Arrow, JSON or .bin."
        )
    if header.count(column) > 1:
        raise unclear(header, choice.wanted)
    return column


def _bounded_lines(stream: IO[str]) -> Iterator[str]:
    while line := stream.readline(parts.MAX_ROW_CHARACTERS + 1):
        if len(line) > parts.MAX_ROW_CHARACTERS:
            raise parts.too_large()
        yield line


def _find_header(sample: list[str], wanted: str | None) -> tuple[int, str, list[str]]:
    """Return the header's line number, the delimiter and the column names.

    The header is the first line that names the text column, unless that may be a row under an earlier header. If no
    line names it, the header is the line with the most columns.
    """
    widest: tuple[int, str, list[str]] = (0, ",", [])
    filled = [(number, line) for number, line in enumerate(sample) if line.strip(_DELIMITERS + ' \n"')]
    for (number, line), (_, below) in zip(filled[:_TITLE_LINES], [*filled[1:], (0, "")], strict=False):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            may_hold_chats = len(cells) > 1 or "[{" in below  # A title may well be "Messages".
            names = [wanted] if wanted else ["text", *(MESSAGES if may_hold_chats else ())]
            is_pair = not wanted and {PROMPT, COMPLETION} <= {cell.strip().casefold() for cell in cells}
            is_named = is_pair or any(same_name(cell, name) for cell in cells for name in names)
            if is_named and (len(cells) > 1 or delimiter == "|"):
                for at, earlier in filled[:_TITLE_LINES] if len(cells) > 1 and not wanted else ():
                    above = next(csv.reader([earlier], delimiter=delimiter, skipinitialspace=True))
                    if at < number and _may_be_header(above, cells):
                        return at, delimiter, above
                return number, delimiter if len(cells) > 1 else "\x1f", cells
            if max((at for at, cell in enumerate(cells) if cell), default=0) >= len(widest[2]):
                widest = number, delimiter, cells
    return widest


def _are_names(cells: list[str]) -> bool:
    return all(not name or (_COLUMN_NAME.fullmatch(name) and not _NOT_WORDS.fullmatch(name)) for name in cells)


def _may_be_header(line: list[str], row: list[str]) -> bool:
    """Whether `line` could be the header of `row`.

    A header may leave columns unnamed, as pandas does for its index, or omit the first, as R does.
    """
    has_names = sum(map(bool, line)) > 1 and _are_names(line)
    return any(line[len(row) - 1 :]) or (has_names and (len(line) >= len(row) or not _are_names(row)))


def _is_quoted(lines: list[str], delimiter: str, columns: int, whole: bool) -> bool:
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, strict=True))
    except csv.Error as error:
        return not whole and "end of data" in str(error)
    # If quotation marks would join lines that are each a full row, they are part of the text and not CSV quoting.
    full_rows = columns > 1 and all(line.count(delimiter) == columns - 1 for line in lines if line.strip())
    return not (full_rows and len(rows) < len(lines))
