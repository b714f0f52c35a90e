"""Reading the documents of a source: a file, a folder, a glob or a Hub dataset."""

import io
import logging
import lzma
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any

import datasets
import pyarrow as pa
from datasets.utils.file_utils import xopen
from huggingface_hub import hf_hub_download

from ...errors import InputError, first_line
from ...text.extraction import EXTRACTORS
from .. import parts
from ..caching import cached_dataset, checksum_of, digest, state_of
from ..left_out import MAX_LEFT_OUT, LeftOut, require_share
from ..parts import Part, text_of
from ..prepared.bin_files import ID_TYPES
from .columns import TextColumn
from .finding_files import Files, find_files
from .formats import DECOMPRESSORS, FORMATS, PLAIN_TEXT, Reading, format_of
from .splits import ALL, choose_split

logger = logging.getLogger(__name__)

# Increase this when the same files and options would give different documents. It invalidates the cache.
_READERS_VERSION = 6

_DAMAGED_FILE = (OSError, EOFError, RecursionError, pa.ArrowException, lzma.LZMAError, zlib.error)
_HUB_FILE = re.compile(r"hf://datasets/(?P<repo_id>[^@]+)@(?P<revision>\w+)/(?P<filename>.+)")


@dataclass(frozen=True)
class Corpus:
    """The documents in a file, a folder, a glob or a Hub dataset, read lazily and in constant memory.

    Create one with `Corpus.open`. The files are read again on each iteration. Unlike `load_documents`, a `Corpus` also
    reads chats, and text files of any size. The other functions of `xpos_hf.data` and `xpos_hf.evaluation` accept it
    wherever they accept a dataset.

    Iterating yields dictionaries with the keys `text` and `continues`. A long document is yielded in several parts, and
    `continues` is `True` in all but the last. A chat is yielded whole, with its messages under the extra key `chat`.

    Args:
        files: The paths or URLs of the files, in the order in which they are read.
        text_column: The column of a table that holds the text or the chats, or `None` to detect it.
        separator: The string between documents in plain text files, or `None` if each file is one document.
        encoding: The character encoding of text, JSON, CSV and HTML files.
        streaming: Whether a Hub dataset's files are read over the network instead of being downloaded.
        max_left_out: The largest share of the text, from 0 to 1, that may be skipped without an error.

    Example:
        >>> from xpos_hf.data import Corpus
        >>> corpus = Corpus.open("my-texts")
        >>> len(corpus.files)
        3
        >>> sorted(next(iter(corpus)))
        ['continues', 'text']
    """

    files: tuple[str, ...]
    text_column: str | None
    separator: str | None
    encoding: str
    streaming: bool = False
    max_left_out: float = MAX_LEFT_OUT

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
        streaming: bool = False,
        max_left_out: float = MAX_LEFT_OUT,
    ) -> "Corpus":
        """Find a source's files and return them as a `Corpus`. Their text is read only when the corpus is iterated.

        Args:
            source: A file, a folder, a glob or the name of a Hub dataset. docs/data.md lists the file formats.
            text_column: The column of a table that holds the text or the chats, with dots for a nested one, as in
                `"doc.body"`. By default it is the column named `text` in any letter case, or else the columns of a
                chat, or else the only column of strings.
            split: The split to read, if the source has several. The default is `"train"`, and `"all"` reads every file.
            config: The configuration name of a Hub dataset.
            separator: The string between documents in plain text files. By default each file is one document.
            encoding: The character encoding of text, JSON, CSV and HTML files.
            streaming: Whether to read a Hub dataset's files over the network instead of downloading them.
            max_left_out: The largest share of the text, from 0 to 1, that may be skipped, such as a folder's files of
                unknown types. A larger loss raises a `ValueError`, and a smaller one logs a warning.

        Returns:
            The corpus of the chosen split.
        """
        return Splits(source, text_column, config, separator, encoding, streaming, max_left_out).open(split)

    def __iter__(self) -> Iterator[Part]:
        found = False
        left_out = LeftOut()
        for _, part in self.parts_in(range(len(self.files)), left_out):
            found = True
            yield part
        left_out.report(self.max_left_out, self.name)
        if not found:
            raise InputError(f"There is no text in {self.files[0]}{' or the other files' * (len(self.files) > 1)}.")

    def parts_in(self, indices: Iterable[int], left_out: LeftOut | None = None) -> Iterator[tuple[int, Part]]:
        """Yield `(file index, part)` for each part of a document in the files at `indices`.

        Skipped text is counted in `left_out` if that is given, and is otherwise reported in a warning.
        """
        tally = LeftOut() if left_out is None else left_out
        choice = TextColumn(self.text_column, tally, may_lose_text=self.max_left_out == 1)
        for index in indices:
            at_start = True
            for part in self._read(self.files[index], choice, tally):
                if at_start and not part["continues"] and not part["text"].strip():
                    tally.add("empty row(s) or file(s)", 0)
                else:
                    tally.total += len(part["text"])
                    yield index, part
                at_start = not part["continues"]
        if left_out is None:
            tally.warn()

    @property
    def name(self) -> str:
        """The first file's path, followed by "and the other files" if there are more. Messages use it."""
        return self.files[0] + " and the other files" * (len(self.files) > 1)

    @property
    def fingerprint(self) -> str:
        """The key under which datasets built from this corpus are cached."""
        return digest(_READERS_VERSION, self.stamp, self.streaming, self.max_left_out)

    @property
    def stamp(self) -> str:
        """A hash of the reading options and of the files' paths, sizes and times, which changes when a file may have.

        Prepared data records it, so its inputs must not change between releases.
        """
        options = {"_text_column": self.text_column, "_separator": self.separator, "_encoding": self.encoding}
        states = [state_of(file) for file in self.files if os.path.isfile(file)]  # A Hub file names its revision.
        options |= {"_extracted": "yes"} if any(format_of(file)[0] in EXTRACTORS for file in self.files) else {}
        return digest(4, {"files": self.files, **options, "_streaming": False}, states)

    @property
    def identity(self) -> str:
        """A checksum of the files' contents, which stays the same when they are moved or copied."""
        return checksum_of(self.files)

    def _read(self, file: str, choice: TextColumn, left_out: LeftOut) -> Iterator[Part]:
        with self.opened(file) as stream:
            reader = FORMATS.get(format_of(file)[0], PLAIN_TEXT)
            yield from reader.read(stream, Reading(self.encoding, self.separator, choice, left_out))

    @contextmanager
    def opened(self, file: str) -> Iterator[IO[bytes]]:
        """Open one of the files as a decompressed binary stream. Errors in reading it are raised with its name."""
        compression = format_of(file)[1]
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(self._open(file))
                yield stack.enter_context(DECOMPRESSORS[compression](stream)) if compression else stream
        except UnicodeError:
            others = "cp1252, latin-1, utf-16, or utf-16-le without a byte-order mark"
            raise InputError(
                f"{file} is not {self.encoding.upper()}. Give its encoding with --encoding, such as {others}."
            ) from None
        except Exception as error:
            # The Hub client's network errors share no base class.
            if "://" not in file and not isinstance(error, (InputError, *_DAMAGED_FILE)):
                raise
            raise InputError(f"{file}: {first_line(error)}") from None

    def _open(self, file: str) -> IO[bytes]:
        """Open a file. A Hub file is downloaded to the Hub cache or streamed, with retries after network errors."""
        if "://" in file and (self.streaming or not _HUB_FILE.match(file)):
            return xopen(file, "rb")
        on_hub: Any = _HUB_FILE.match(file)
        return open(hf_hub_download(**on_hub.groupdict(), repo_type="dataset") if on_hub else file, "rb")


class Splits:
    """The splits of a source, whose files are looked up only once. It takes `load_documents`' arguments."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        text_column: str | None = None,
        config: str | None = None,
        separator: str | None = None,
        encoding: str = "utf-8",
        streaming: bool = False,
        max_left_out: float = MAX_LEFT_OUT,
    ) -> None:
        require_share(max_left_out)
        self._source = str(source)
        self._files = self.find_files(config)
        self._files.left_out.report(max_left_out, self._source)
        is_flat = all(format_of(file)[0] == ".bin" for file in self._files.all())
        if not (is_flat and encoding in ID_TYPES):
            _require_text_encoding(encoding)
        self._reading = text_column, separator and separator.replace("\r\n", "\n"), encoding, streaming, max_left_out

    def find_files(self, config: str | None) -> Files:
        return find_files(self._source, config)

    @property
    def names(self) -> list[str]:
        return list(self._splits)

    def open(self, split: str | None, option: str = "--split") -> Corpus:
        if split is not None and split.lower() == ALL:
            return Corpus(tuple(self._files.all()), *self._reading)
        chosen = choose_split(self.names, split, self._source, option)
        if split is None and len(self.names) > 1:
            logger.warning("%s has the splits %s. Reading %s.", self._source, ", ".join(self.names), chosen)
        return Corpus(tuple(self._splits[chosen]), *self._reading)

    @cached_property
    def _splits(self) -> dict[str, list[str]]:
        return self._files.splits()


def _require_text_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding. Try utf-8, utf-16, cp1252 or latin-1.") from None


def load_documents(
    source: str | os.PathLike[str],
    *,
    text_column: str | None = None,
    split: str | None = None,
    config: str | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
    streaming: bool = False,
    max_left_out: float = MAX_LEFT_OUT,
) -> datasets.Dataset | datasets.IterableDataset:
    """Load a file, a folder, a glob or a Hub dataset as a dataset with one document in each row.

    The files may be plain text, JSON, JSON Lines, CSV, Parquet, Arrow, PDF, DOCX, EPUB or HTML: see docs/data.md. Text
    is kept as it was written, so a cell such as `007` is not turned into a number. For chats, or for a document of more
    than 50 million characters, use `Corpus.open` instead.

    Args:
        source: A file, a folder, a glob or the name of a Hub dataset.
        text_column: The column of a table that holds the text, with dots for a nested one, as in `"doc.body"`. By
            default it is the column named `text` in any letter case, or else the only column of strings.
        split: The split to read, if the source has several. The default is `"train"`, and `"all"` reads every file.
        config: The configuration name of a Hub dataset.
        separator: The string between documents in plain text files. By default each file is one document.
        encoding: The character encoding of text, JSON, CSV and HTML files.
        streaming: Whether to read the documents on demand and write nothing to disk, not even a Hub dataset's files.
            Otherwise they are written to the cache of `datasets`.
        max_left_out: The largest share of the text, from 0 to 1, that may be skipped, such as a folder's files of
            unknown types. A larger loss raises a `ValueError`, and a smaller one logs a warning.

    Returns:
        A `datasets.Dataset`, or a `datasets.IterableDataset` when streaming, with the single column `text`.

    Example:
        >>> from xpos_hf.data import load_documents
        >>> documents = load_documents("my-texts")
        >>> len(documents), documents.column_names
        (3, ['text'])
    """
    corpus = Splits(source, text_column, config, separator, encoding, streaming, max_left_out).open(split)
    documents = partial(_whole_documents, corpus, source)
    features = datasets.Features({"text": datasets.Value("string")})
    if streaming:
        return datasets.IterableDataset.from_generator(documents, features)
    return cached_dataset(documents, features, corpus.fingerprint, rows_per_write=32)


def _whole_documents(corpus: Corpus, source: object) -> Iterator[dict[str, str]]:
    pieces = []
    size = 0
    for part in corpus:
        pieces.append(
            text_of(part, "load_documents gives only text. Read them with Corpus.open, or name a text_column")
        )
        if (size := size + len(part["text"])) > parts.MAX_ROW_CHARACTERS:
            raise InputError(
                f"{source} has a document of more than {parts.MAX_ROW_CHARACTERS:,} characters, too large for a "
                "row. Give a separator, or read it in parts with Corpus.open."
            )
        if not part["continues"]:
            yield {"text": "".join(pieces)}
            pieces = []
            size = 0
