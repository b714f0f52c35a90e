"""Estimating the size of a corpus without reading all of it."""

from collections.abc import Iterator
from statistics import fmean

from datasets.utils.file_utils import xgetsize

from ...errors import InputError, first_line
from ...text.tokenizing import encode
from ..left_out import LeftOut
from ..parts import Documents, Part, parts_of
from ..readers.corpus import Corpus
from .chat_packer import ChatRows
from .text_packer import TextRows

# The order of a mixed stream depends on these constants, so changing them would alter unfinished runs.
_READ_CHARACTERS = 20_000_000
_TOKENIZED_CHARACTERS = 200_000
_MEASURED_FILES = 64


def estimated_characters(corpus: Corpus) -> float:
    """Count a small corpus's characters exactly, and estimate a larger one's from its file sizes."""
    characters = before = current = 0
    for index, part in corpus.parts_in(range(len(corpus.files))):
        before = characters if index != current else before
        current = index
        if (characters := characters + len(part["text"])) > _READ_CHARACTERS:
            per_byte = before / _bytes(corpus.files[:index]) if before else 1
            return max(characters, per_byte * _bytes(corpus.files))
    return characters


def tokens_per_character(documents: Documents, packer: TextRows | ChatRows) -> float:
    parts = list(leading(documents, _TOKENIZED_CHARACTERS))
    texts = [part["text"] for part in parts]
    if isinstance(packer, ChatRows):
        tokens = [ids for ids, _ in packer.examples(parts, LeftOut())]
    else:
        tokens = encode(packer.tokenizer, texts)
    return sum(len(ids) + 1 for ids in tokens) / sum(map(len, texts))


def leading(documents: Documents, characters: float) -> Iterator[Part]:
    """Yield parts from the start of the documents, until they hold `characters` characters."""
    for part in parts_of(documents):
        yield part
        if (characters := characters - len(part["text"])) <= 0:
            return


def _bytes(files: tuple[str, ...]) -> float:
    """Return the files' total size in bytes. Remote files are sampled, since each one takes a request."""
    step = -(-len(files) // _MEASURED_FILES) if "://" in files[0] else 1
    try:
        return fmean(map(xgetsize, files[::step])) * len(files)
    except Exception as error:  # The Hub client's network errors share no base class.
        raise InputError(f"Cannot find the size of {files[0]} or the other files: {first_line(error)}") from error
