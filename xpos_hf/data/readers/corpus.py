"""Reading a source's documents."""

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

# Change this when the same files and options would give other documents.
_READERS_VERSION = 6

_DAMAGED_FILE = (OSError, EOFError, RecursionError, pa.ArrowException, lzma.LZMAError, zlib.error)
_HUB_FILE = re.compile(r"hf://datasets/(?P<repo_id>[^@]+)@(?P<revision>\w+)/(?P<filename>.+)")


@dataclass(frozen=True)
class Corpus:
    """A source's documents, read afresh and in constant memory on each iteration. Make one with `Corpus.open`.

    It yields `{"text": ..., "continues": ...}`: a long document comes in parts, all but the last with `continues`.
    A chat comes whole, with its messages under `"chat"`.
    The other functions of `xpos_hf.data` and `xpos_hf.evaluation` take it wherever they take a dataset.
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
        """The arguments are those of `load_documents`."""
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
        """Those of some files, each with its file's index. What is skipped goes into `left_out`, or else a warning."""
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
        return self.files[0] + " and the other files" * (len(self.files) > 1)

    @property
    def fingerprint(self) -> str:
        return digest(_READERS_VERSION, self.stamp, self.streaming, self.max_left_out)

    @property
    def stamp(self) -> str:
        """Changes whenever a file may have. Prepared data records it, so what goes into it must stay."""
        options = {"_text_column": self.text_column, "_separator": self.separator, "_encoding": self.encoding}
        states = [state_of(file) for file in self.files if os.path.isfile(file)]  # A Hub file names its revision.
        options |= {"_extracted": "yes"} if any(format_of(file)[0] in EXTRACTORS for file in self.files) else {}
        return digest(4, {"files": self.files, **options, "_streaming": False}, states)

    @property
    def identity(self) -> str:
        return checksum_of(self.files)

    def _read(self, file: str, choice: TextColumn, left_out: LeftOut) -> Iterator[Part]:
        with self.opened(file) as stream:
            reader = FORMATS.get(format_of(file)[0], PLAIN_TEXT)
            yield from reader.read(stream, Reading(self.encoding, self.separator, choice, left_out))

    @contextmanager
    def opened(self, file: str) -> Iterator[IO[bytes]]:
        """Decompressed. What goes wrong in reading it is told with its name."""
        compression = format_of(file)[1]
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(self._open(file))
                yield stack.enter_context(DECOMPRESSORS[compression](stream)) if compression else stream
        except UnicodeError:
            others = "cp1252, latin-1, utf-16, or utf-16-le without a byte-order mark"
            raise InputError(f"{file} is not {self.encoding.upper()}. Name its --encoding: {others}.") from None
        except Exception as error:
            # The Hub client's network errors share no base class.
            if "://" not in file and not isinstance(error, (InputError, *_DAMAGED_FILE)):
                raise
            raise InputError(f"{file}: {first_line(error)}") from None

    def _open(self, file: str) -> IO[bytes]:
        """A Hub file comes through the client's cache, or is streamed. Both try again after a network error."""
        if "://" in file and (self.streaming or not _HUB_FILE.match(file)):
            return xopen(file, "rb")
        on_hub: Any = _HUB_FILE.match(file)
        return open(hf_hub_download(**on_hub.groupdict(), repo_type="dataset") if on_hub else file, "rb")


class Splits:
    """A source whose files have been looked up once. The arguments are those of `load_documents`."""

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
    """A dataset with a `text` column and a document in each row.

    Args:
        source: A file, a folder, a glob or the name of a Hub dataset.
        text_column: The column of a table that holds the text. By default the one named "text", in any case.
        split: Which split to read, where the source has several. By default "train"; "all" is every file.
        config: The configuration of a Hub dataset.
        separator: The text between documents in plain text files. By default a file is one document.
        encoding: That of text, JSON, CSV and HTML files.
        streaming: Read as the rows are asked for, and write nothing to disk, not even a Hub dataset's files.
        max_left_out: The share of the text that may be left out, such as files of other types. More is refused.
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
