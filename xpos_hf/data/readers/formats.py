"""The table that maps file suffixes to readers. To add a format, write its reader and list it in `FORMATS`."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import pyarrow as pa

from ...text.extraction import EXTRACTORS, extract
from ..left_out import LeftOut
from ..parts import Part, parts_of_rows
from .arrow_rows import read_arrow
from .columns import TextColumn
from .csv_rows import read_csv
from .json_rows import read_json
from .plain_text import read_text

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "xz", ".zst": "zstd", ".zstd": "zstd"}


class Reading(NamedTuple):
    """The options that every reader receives."""

    encoding: str
    separator: str | None
    columns: TextColumn
    left_out: LeftOut


class Format(NamedTuple):
    read: Callable[[IO[bytes], Reading], Iterator[Part]]
    has_rows: bool  # If false, a file is one document, unless a separator splits it.


def _plain_text(stream: IO[bytes], reading: Reading) -> Iterator[Part]:
    return read_text(io.TextIOWrapper(stream, reading.encoding), reading.separator)


def _csv(stream: IO[bytes], reading: Reading) -> Iterator[Part]:
    return parts_of_rows(read_csv(io.TextIOWrapper(stream, reading.encoding), reading.columns))


def _json(stream: IO[bytes], reading: Reading, one_to_a_line: bool) -> Iterator[Part]:
    return parts_of_rows(read_json(io.TextIOWrapper(stream, reading.encoding), reading.columns, one_to_a_line))


def _arrow(stream: IO[bytes], reading: Reading, parquet: bool) -> Iterator[Part]:
    return parts_of_rows(read_arrow(stream, reading.columns, parquet))


def _document(stream: IO[bytes], reading: Reading, suffix: str) -> Iterator[Part]:
    text, pages, _, scanned = extract(stream, suffix, reading.encoding)
    if scanned:
        size = scanned * len(text) // (len(pages) - scanned)
        reading.left_out.add("page(s) of a PDF that are pictures with little or no text", size, scanned)
        reading.left_out.total += size
    return read_text(io.StringIO(text), reading.separator)


PLAIN_TEXT = Format(_plain_text, has_rows=False)

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), PLAIN_TEXT),
    **dict.fromkeys((".jsonl", ".ndjson"), Format(partial(_json, one_to_a_line=True), has_rows=True)),
    ".json": Format(partial(_json, one_to_a_line=False), has_rows=True),
    **dict.fromkeys((".csv", ".tsv"), Format(_csv, has_rows=True)),
    ".parquet": Format(partial(_arrow, parquet=True), has_rows=True),
    ".arrow": Format(partial(_arrow, parquet=False), has_rows=True),
    **{suffix: Format(partial(_document, suffix=suffix), has_rows=False) for suffix in EXTRACTORS},
}
ROW_SUFFIXES = tuple(suffix for suffix, kind in FORMATS.items() if kind.has_rows)


def format_of(file: str) -> tuple[str, str | None]:
    """Return the suffix that names a file's format, and its compression or `None`."""
    path = PurePath(file.lower())
    if path.name.endswith(".parquet.gzip"):  # pandas's name for a Parquet file with compression inside.
        return ".parquet", None
    compression = COMPRESSIONS.get(path.suffix)
    return (path.with_suffix("") if compression else path).suffix, compression


# Arrow's decompressor reports a truncated file, whereas the zstandard package treats it as complete.
_ZSTD = partial(pa.CompressedInputStream, compression="zstd")


DECOMPRESSORS: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zstd": _ZSTD}
