"""Training sequences from data that another tool tokenized: flat `.bin` files, or tables with an `input_ids` column."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from filelock import FileLock
from torch.utils.data import ConcatDataset

from ...errors import InputError
from ...support.folders import writing_to
from ...text.tokenizing import special_tokens
from ..caching import cache_folder, digest
from ..readers.corpus import Corpus
from ..readers.formats import format_of
from .bin_files import ID_TYPES, FlatFile, open_bin
from .id_tables import IDS, Marks, documents_in, flattened, holds_ids, require_known
from .shard_format import filled, mapped

_IDS_AT_ONCE = 1 << 24

# A run of this many zeros, or of one special token, counts as padding.
_FILLER_RUN = 8

# A file of more tokens than this, none of them special, more likely comes from another tokenizer than is one document.
_LONGEST_DOCUMENT = 2_000_000


@dataclass(frozen=True)
class TokenFiles:
    """Concatenated token ids. Documents end at EOS or the separator, begin at BOS, or are listed by their file."""

    corpus: Corpus

    @classmethod
    def of(cls, corpus: Corpus, text_column: str | None) -> "TokenFiles | None":
        """Return the corpus as token files, or `None` if it holds text."""
        is_flat = all(format_of(file) == (".bin", None) for file in corpus.files)
        return cls(corpus) if is_flat or holds_ids(corpus, text_column) else None

    @property
    def identity(self) -> str:
        return digest(IDS, self.corpus.identity)

    def check(self, tokenizer: Any, separate_documents: bool) -> None:
        """Read every id, and raise if the ids do not fit the tokenizer or hold too much padding."""
        marks = self._marks(tokenizer)
        special = tokenizer.convert_tokens_to_ids(special_tokens(tokenizer))
        files = list(self._flat(tokenizer))
        found: set[int] = set()
        for name, file in zip(self.corpus.files, files, strict=True):
            ids = _ids_in(file)
            padding = 0
            for start in range(0, len(ids), _IDS_AT_ONCE):
                part = ids[start : start + _IDS_AT_ONCE]
                require_known(part, len(tokenizer), f"{name}, read as {ids.dtype}")
                found.update(np.unique(part[np.isin(part, special)]).tolist())
                padding += _count_padding(part, [0, *special])
            if padding > self.corpus.max_left_out * len(ids):
                raise InputError(
                    f"{padding / len(ids):.0%} of {name} is padding: runs of zeros or of a special token. Was it "
                    "padded, or left unfinished? Save it without padding. To train on it as it is, pass "
                    "--max-left-out 1."
                )
        if separate_documents and not found & {marks.end, marks.start} and any(x.starts is None for x in files):
            self._refuse_unless_one_document(files, tokenizer.convert_ids_to_tokens(sorted(found)))

    def rows(self, tokenizer: Any, row_length: int, separate_documents: bool) -> Any:
        marks = self._marks(tokenizer) if separate_documents else None
        return ConcatDataset([_FlatRows(x, row_length, marks) for x in self._flat(tokenizer)])  # type: ignore[misc]

    def _marks(self, tokenizer: Any) -> Marks:
        if (separator := self.corpus.separator) is None:
            return Marks(tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id)
        if (end := tokenizer.get_vocab().get(separator)) is None:
            raise InputError(f"With token ids, --separator must be one token, but the tokenizer has no {separator!r}.")
        return Marks(end, None, tokenizer.pad_token_id)

    def _refuse_unless_one_document(self, files: list[FlatFile], others: list[str]) -> None:
        is_long = max(file.size for file in files) > _LONGEST_DOCUMENT
        if others or is_long or any(file.promises_separators for file in files):
            remedy = f"If {others[0]} ends its documents, give that as the --separator. " if others else ""
            raise InputError(
                f"{self.corpus.files[0]} never has the tokenizer's EOS or BOS. Is this the --tokenizer that made it? "
                f"{remedy}To read it as one text, set data.separate_documents=false."
            )

    def _flat(self, tokenizer: Any) -> Iterator[FlatFile]:
        corpus = self.corpus
        if format_of(corpus.files[0])[0] == ".bin":
            stated_type = corpus.encoding if corpus.encoding in ID_TYPES else None
            yield from (open_bin(file, len(tokenizer), stated_type) for file in corpus.files)
            return
        marks = self._marks(tokenizer)
        folder = cache_folder(digest(type(self).__name__, corpus.fingerprint, len(tokenizer), marks))
        for index, file in enumerate(corpus.files):
            with writing_to(folder, "Free disk space, or set HF_DATASETS_CACHE."), FileLock(folder / "building.lock"):
                flat = flattened(
                    documents_in(corpus, file, len(tokenizer), marks), folder / f"{index}.bin", len(tokenizer)
                )
            yield flat


class _FlatRows:
    def __init__(self, file: FlatFile, row_length: int, marks: Marks | None) -> None:
        """If `marks` is `None`, each sequence is one document."""
        self._file = file
        self._row_length = row_length
        self._marks = marks

    def __len__(self) -> int:
        return max(-(-(self._file.size - 1) // self._row_length), 0)  # One token alone teaches nothing.

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        first = index * self._row_length
        ids = self._ids[first : first + self._row_length]
        is_start = np.zeros(len(ids), bool)
        if marks := self._marks:
            is_start[1:] = ids[:-1] == marks.end
            if marks.start not in (None, marks.end):
                is_start |= ids == marks.start
            if (listed := self._file.starts) is not None:
                is_start[listed[slice(*listed.searchsorted([first, first + len(ids)]))] - first] = True
        return filled(ids, np.flatnonzero(is_start), self._row_length)

    def __reduce__(self) -> Any:
        return type(self), (self._file, self._row_length, self._marks)

    @cached_property
    def _ids(self) -> np.ndarray:
        return _ids_in(self._file)


def _ids_in(file: FlatFile) -> np.ndarray:
    return np.frombuffer(mapped(file.path), file.dtype, file.size, file.offset)


def _count_padding(ids: np.ndarray, pad_ids: list[int]) -> int:
    repeats = np.flatnonzero(ids[1:] == ids[:-1])
    repeats = repeats[np.isin(ids[repeats], pad_ids)]
    steps = _FILLER_RUN - 2
    return int(np.count_nonzero(repeats[steps:] - repeats[:-steps] == steps))
