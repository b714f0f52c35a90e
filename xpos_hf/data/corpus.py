"""Reading a source's documents."""

import codecs
import io
import logging
import lzma
import os
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import datasets
import fsspec
import pyarrow as pa
from zstandard import ZstdError

from ..errors import InputError, first_line
from . import rows
from .caching import cached_dataset, digest
from .parts import Part, parts_of, read_text
from .sources import ROW_SUFFIXES, choose_split, find_splits, format_of

logger = logging.getLogger(__name__)

_DAMAGED_FILE = (OSError, EOFError, RecursionError, pa.ArrowException, lzma.LZMAError, zlib.error, ZstdError)


@dataclass(frozen=True)
class Corpus:
    """A source's documents, read afresh and in constant memory on each iteration. Make one with `Corpus.open`.

    It yields `{"text": ..., "continues": ...}`: a long document comes in parts, all but the last with `continues`.
    The other functions of `xpos_hf.data` and `xpos_hf.evaluation` take it wherever they take a dataset.
    """

    files: tuple[str, ...]
    _text_column: str | None
    _separator: str | None
    _encoding: str

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str],
        *,
        text_column: str | None = None,
        split: str | None = None,
        config: str | None = None,
        separator: str | None = None,
        encoding: str = "utf-8",
    ) -> "Corpus":
        """The arguments are those of `load_documents`."""
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise InputError(f"{encoding!r} is not a text encoding. Try utf-8, utf-16, cp1252 or latin-1.") from None
        splits = find_splits(str(source), config)
        chosen = choose_split(splits, split, str(source))
        if split is None and len(splits) > 1:
            logger.warning("%s has the splits %s. Reading %s.", source, ", ".join(splits), chosen)
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        return cls(tuple(splits[chosen]), text_column, separator, encoding)

    def __iter__(self) -> Iterator[Part]:
        found = empty = 0
        for file in self.files:
            at_start = True
            for part in self._read(file):
                if at_start and not part["continues"] and not part["text"].strip():
                    empty += 1
                else:
                    found += 1
                    yield part
                at_start = not part["continues"]
        if not found:
            raise InputError(f"There is no text in {self.files[0]}{' or the other files' * (len(self.files) > 1)}.")
        if empty:
            logger.warning("Skipped %d empty row(s) or file(s).", empty)

    @property
    def fingerprint(self) -> str:
        """Changes whenever a file may have. The address of a Hub file names its revision."""
        paths = [Path(file) for file in self.files if os.path.isfile(file)]
        return digest(asdict(self), [(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) for path in paths])

    @property
    def identity(self) -> str:
        """Survives moving or copying the files. Of one above a gigabyte, it covers evenly spaced blocks."""
        block = 1 << 20

        def summary(file: str) -> tuple[int, int]:
            size, checksum = os.path.getsize(file), 0
            with open(file, "rb") as stream:
                for start in range(0, size, max(block, size // 1024)):
                    stream.seek(start)
                    checksum = zlib.crc32(stream.read(block), checksum)
            return size, checksum

        return digest([summary(file) if os.path.isfile(file) else file for file in self.files])

    def _read(self, file: str) -> Iterator[Part]:
        suffix, compression = format_of(file)
        filesystem = fsspec.filesystem(file.partition("://")[0] if "://" in file else "file")
        try:
            with filesystem.open(file, "rb", compression=compression) as stream:
                yield from self._parse(stream, suffix)
        except UnicodeError:
            name = "UTF-8" if self._encoding == "utf-8-sig" else self._encoding
            raise InputError(f"{file} is not {name}. Name its encoding with --encoding: utf-16, cp1252, ...") from None
        except (InputError, *_DAMAGED_FILE) as error:
            raise InputError(f"{file}: {first_line(error)}") from None

    def _parse(self, stream: IO[bytes], suffix: str) -> Iterator[Part]:
        if suffix in (".parquet", ".arrow"):
            texts = rows.read_arrow(stream, self._text_column, parquet=suffix == ".parquet")
        else:
            text = io.TextIOWrapper(stream, self._encoding)
            if suffix not in ROW_SUFFIXES:
                yield from read_text(text, self._separator)
                return
            texts = (rows.read_table if suffix in (".csv", ".tsv") else rows.read_json)(text, self._text_column)
        for row in texts:
            if len(row) > rows.MAX_ROW_CHARACTERS:
                raise rows.too_large()
            yield from parts_of([row])


def load_documents(
    source: str | os.PathLike[str],
    *,
    text_column: str | None = None,
    split: str | None = None,
    config: str | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
    streaming: bool = False,
) -> datasets.Dataset | datasets.IterableDataset:
    """A dataset with a `text` column and a document in each row.

    Args:
        source: A file, a folder, a glob or the name of a Hub dataset.
        text_column: The column of a table that holds the text. By default the one named "text", in any case.
        split: Which split to read, where the source has several. By default "train".
        config: The configuration of a Hub dataset.
        separator: The text between documents in plain text files. By default a file is one document.
        encoding: That of text, JSON and CSV files.
        streaming: Read as the rows are asked for, and write nothing to disk.
    """
    corpus = Corpus.open(
        source, text_column=text_column, split=split, config=config, separator=separator, encoding=encoding
    )

    def documents() -> Iterator[dict[str, str]]:
        pieces, size = [], 0
        for part in corpus:
            pieces.append(part["text"])
            if (size := size + len(part["text"])) > rows.MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{source} has a document of more than {rows.MAX_ROW_CHARACTERS:,} characters, too large for a "
                    "row. Give a separator, or read it in parts with Corpus.open."
                )
            if not part["continues"]:
                yield {"text": "".join(pieces)}
                pieces, size = [], 0

    features = datasets.Features({"text": datasets.Value("string")})
    if streaming:
        return datasets.IterableDataset.from_generator(documents, features)
    return cached_dataset(documents, features, corpus.fingerprint, rows_per_write=32)
