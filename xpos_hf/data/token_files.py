"""Text that was tokenized elsewhere: flat `.bin` files of ids, or tables with an `input_ids` column."""

import io
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from filelock import FileLock
from torch.utils.data import ConcatDataset

from ..errors import InputError
from ..support.folders import writing_to
from .caching import cache_folder, digest
from .chats import MESSAGES, PROMPT
from .corpus import Corpus
from .json_rows import json_values
from .rows import IGNORED
from .shards import filled, id_type, mapped
from .sources import format_of
from .tables import arrow_batches

logger = logging.getLogger(__name__)

_IDS, _MASK = "input_ids", "attention_mask"
_LOSS_MASKS = {"labels": IGNORED, "assistant_masks": 0, "completion_mask": 0}
_TABLES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json")
_ROWS_TO_JUDGE_BY, _IDS_AT_ONCE = 100, 1 << 24

# llm.c starts a file with 256 integers, of which the first tells the ids' type.
_LLM_C_TYPES, _LLM_C_HEADER = {20240520: np.uint16, 20240801: np.uint32}, 1024


@dataclass(frozen=True)
class TokenFiles:
    """Ids end to end. A document ends with the tokenizer's EOS."""

    corpus: Corpus

    @classmethod
    def of(cls, corpus: Corpus, text_column: str | None) -> "TokenFiles | None":
        """`None` for text. Where a table holds both text and ids, the text counts, unless the ids are asked for."""
        if all(format_of(file) == (".bin", None) for file in corpus.files):
            return cls(corpus)
        if format_of(corpus.files[0])[0] not in _TABLES or (text_column or _IDS).lower() != _IDS:
            return None
        try:
            rows = list(islice(_rows_of(corpus, corpus.files[0]), _ROWS_TO_JUDGE_BY))
        except InputError:  # It may be text in another encoding. If not, reading it as text tells what is wrong.
            return None
        if not rows or not isinstance(rows[0].get(_IDS), np.ndarray | list):
            return None
        return cls(corpus) if text_column or not _has_text(rows) else None

    @property
    def identity(self) -> str:
        return digest(_IDS, self.corpus.identity)

    def check(self, tokenizer: Any) -> None:
        """Reads every id."""
        for file, (flat, dtype, start) in zip(self.corpus.files, self._flat(tokenizer), strict=True):
            ids = np.frombuffer(mapped(flat), dtype, offset=start)
            for at in range(0, len(ids), _IDS_AT_ONCE):
                _require_known(ids[at : at + _IDS_AT_ONCE], len(tokenizer), f"{file}, read as {ids.dtype}")

    def rows(self, tokenizer: Any, row_length: int, separate_documents: bool) -> Any:
        end = tokenizer.eos_token_id if separate_documents else None
        return ConcatDataset([_FlatRows(*x, row_length, end) for x in self._flat(tokenizer)])  # type: ignore[misc]

    def _flat(self, tokenizer: Any) -> Iterator[tuple[str, Any, int]]:
        """For each file: a flat file of its ids, their type, and the byte that they start at."""
        if format_of(self.corpus.files[0])[0] == ".bin":
            yield from ((file, *_layout(file, len(tokenizer))) for file in self.corpus.files)
            return
        folder = cache_folder(digest(_IDS, self.corpus.fingerprint, len(tokenizer), tokenizer.eos_token_id))
        for index, file in enumerate(self.corpus.files):
            with writing_to(folder, "Make room, or set HF_DATASETS_CACHE."), FileLock(folder / "building.lock"):
                if not (flat := folder / f"{index}.bin").exists():
                    with (folder / "draft").open("wb") as draft:
                        for ids in _documents(self.corpus, file, tokenizer):
                            draft.write(ids.astype(id_type(len(tokenizer))).tobytes())
                    os.replace(folder / "draft", flat)
            yield str(flat), id_type(len(tokenizer)), 0


class _FlatRows:
    def __init__(self, file: str, dtype: Any, start: int, row_length: int, end: int | None) -> None:
        self._arguments = file, dtype, start, row_length, end
        tokens = (os.path.getsize(file) - start) // np.dtype(dtype).itemsize
        self._count = -(-(tokens - 1) // row_length)  # One token alone teaches nothing.

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        *_, length, end = self._arguments
        ids = self._ids[index * length : (index + 1) * length]
        return filled(ids, np.flatnonzero(ids[:-1] == end) + 1, length)

    def __reduce__(self) -> Any:
        return type(self), self._arguments

    @cached_property
    def _ids(self) -> np.ndarray:
        file, dtype, start, *_ = self._arguments
        return np.frombuffer(mapped(file), dtype, offset=start)


def _has_text(rows: list[dict[str, Any]]) -> bool:
    """By its name, or since there is enough of it to be the ids' text. Counting each id once leaves out padding."""
    if {"text", *MESSAGES, PROMPT} & rows[0].keys():
        return True
    characters = sum(len(cell) for row in rows for cell in row.values() if isinstance(cell, str))
    return characters >= 2 * sum(
        len(set(map(str, row[_IDS]))) for row in rows if isinstance(row.get(_IDS), np.ndarray | list)
    )


def _layout(file: str, vocab_size: int) -> tuple[Any, int]:
    """Two 16-bit ids that are read as one of 32 bits are nearly always far too large."""
    if (size := Path(file).stat().st_size) % 2 or not size:
        raise InputError(f"{file} has {size:,} bytes, and so is no file of 16- or 32-bit ids. Is it cut short?")
    wide = np.fromfile(file, np.uint32, min(size // 4, 1 << 16))
    if size > _LLM_C_HEADER and int(wide[0]) in _LLM_C_TYPES:
        return _LLM_C_TYPES[int(wide[0])], _LLM_C_HEADER
    is_wide = size % 4 == 0 and (wide < max(vocab_size, 1 << 16)).mean() > 0.9
    return np.uint32 if is_wide else np.uint16, 0


def _require_known(ids: np.ndarray, vocab_size: int, place: str) -> None:
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
        wrong, known = ids.min() if ids.min() < 0 else ids.max(), f"the tokenizer's end at {vocab_size - 1:,}"
        raise InputError(f"{place}: there is the id {wrong:,}, but {known}. Give the --tokenizer that made it.")


def _documents(corpus: Corpus, file: str, tokenizer: Any) -> Iterator[np.ndarray]:
    """Rows of one length are packed already. Others are documents, and get an EOS if they lack it."""
    rows = (_real_ids(row, f"{file}, row {at:,}", tokenizer) for at, row in enumerate(_rows_of(corpus, file), 1))
    first = list(islice(rows, _ROWS_TO_JUDGE_BY))
    are_packed = len({len(ids) for ids in first[:-1]}) == 1 and len(first) > 2
    for ids in filter(len, chain(first, rows)):
        yield ids if are_packed or ids[-1] == tokenizer.eos_token_id else np.append(ids, tokenizer.eos_token_id)


def _real_ids(row: Mapping[str, Any], place: str, tokenizer: Any) -> np.ndarray:
    try:
        cells = {name: np.asarray(row[name]) for name in (_IDS, _MASK, *_LOSS_MASKS) if row.get(name) is not None}
        cells = {name: _whole_numbers(cell) for name, cell in cells.items() if cell.ndim == 1}
        ids = cells[_IDS] if row and row[_IDS] is not None else np.zeros(0, np.int64)
        is_real = cells.get(_MASK, np.ones_like(ids)) != 0
        ids = ids[is_real]
    except (ValueError, TypeError, KeyError, IndexError, OverflowError):
        raise InputError(f"{place}: {_IDS} must be a list of whole numbers, and any {_MASK} as long.") from None
    for name, not_learnt in _LOSS_MASKS.items():
        if len(cells.get(name, ())) == len(is_real) and (cells[name][is_real][1:] == not_learnt).any():
            raise InputError(f"{place}: its {name} leave tokens out, but all would be learnt. Give chats as messages.")
    _require_known(ids, len(tokenizer), place)
    return ids


def _whole_numbers(cell: np.ndarray) -> np.ndarray:
    """A table that has been through pandas may spell them as 17.0."""
    numbers = cell if cell.dtype.kind in "iub" else cell.astype(np.float64)
    if numbers.dtype.kind == "f" and not (np.isfinite(numbers).all() and (numbers == numbers.round()).all()):
        raise ValueError
    return numbers.astype(np.int64)


def _rows_of(corpus: Corpus, file: str) -> Iterator[dict[str, Any]]:
    """With the columns' names in lower case."""
    with corpus.opened(file) as stream:
        for row in _parse(stream, format_of(file)[0]):
            yield {name.strip().lower(): cell for name, cell in row.items()} if isinstance(row, dict) else {}


def _parse(stream: IO[bytes], suffix: str) -> Iterator[Any]:
    if suffix in (".parquet", ".arrow"):
        schema, batches = arrow_batches(stream, suffix == ".parquet")
        if _IDS not in map(str.lower, schema.names):  # The other columns may be large.
            yield dict.fromkeys(schema.names)
            return
        for batch in batches(None):
            yield from ({name: _cell(batch[name][at]) for name in batch.column_names} for at in range(len(batch)))
    else:
        yield from (
            row for _, row in json_values(io.TextIOWrapper(stream, "utf-8", errors="replace"), suffix != ".json")
        )


def _cell(scalar: Any) -> Any:
    is_list = isinstance(scalar, pa.ListScalar) and scalar.is_valid
    return scalar.values.to_numpy(zero_copy_only=False) if is_list else scalar.as_py()
