"""Reading tables with an `input_ids` column, and copying their ids into flat files without padding."""

import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ..chat_cells import MESSAGES, PROMPT
from ..packing.rows import IGNORED
from ..readers.arrow_rows import arrow_batches
from ..readers.corpus import Corpus
from ..readers.formats import format_of
from ..readers.json_rows import json_values
from .bin_files import FlatFile
from .shard_format import id_type

IDS = "input_ids"

_MASK = "attention_mask"
_LOSS_MASKS = {"labels": IGNORED, "assistant_masks": 0, "completion_mask": 0}
_TABLES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json")
_ROWS_TO_JUDGE_BY = 100


class Marks(NamedTuple):
    """The special token ids: `end` ends a document, `start` begins one, and `pad` is padding."""

    end: int
    start: int | None
    pad: int | None


class IdRow(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray  # The index of each document's first token, as the row's other columns give it.


def holds_ids(corpus: Corpus, text_column: str | None) -> bool:
    """Whether to read a corpus as token ids.

    If it has both text and ids, the text is used unless the user names the column of ids.
    """
    if format_of(corpus.files[0])[0] not in _TABLES or (text_column or IDS).lower() != IDS:
        return False
    try:
        rows = list(islice(table_rows(corpus, corpus.files[0]), _ROWS_TO_JUDGE_BY))
    except InputError:  # It may be text in another encoding. If not, reading it as text tells what is wrong.
        return False
    if not rows or not isinstance(rows[0].get(IDS), np.ndarray | list):
        return False
    return bool(text_column) or not _has_text(rows)


def flattened(documents: Iterable[IdRow], target: Path, vocab_size: int) -> FlatFile:
    """Write the documents' ids to the flat file `target`, unless it exists already, and return it."""
    dtype = np.dtype(id_type(vocab_size))
    starts_file = target.with_suffix(".npy")
    if not target.exists():
        draft = target.with_suffix(".draft")
        starts = [np.zeros(0, np.int64)]
        with draft.open("wb") as stream:
            for row in documents:
                starts.append(row.starts + stream.tell() // dtype.itemsize)
                stream.write(row.ids.astype(dtype).tobytes())
        np.save(starts_file, np.concatenate(starts))
        os.replace(draft, target)
    return FlatFile(str(target), dtype.name, 0, target.stat().st_size // dtype.itemsize, np.load(starts_file))


def require_known(ids: np.ndarray, vocab_size: int, where: str) -> None:
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        known = f"the tokenizer's ids end at {vocab_size - 1:,}"
        raise InputError(f"{where}: there is the id {wrong:,}, but {known}. Give the --tokenizer that made it.")


def documents_in(corpus: Corpus, file: str, vocab_size: int, marks: Marks) -> Iterator[IdRow]:
    """Yield each row's ids with a final EOS, unless the row was cut by packing or by truncation."""

    def rows() -> Iterator[IdRow]:
        for number, row in enumerate(table_rows(corpus, file), 1):
            where = f"{file}, row {number:,}"
            real = _real_ids(row, where, marks)
            require_known(real.ids, vocab_size, where)
            yield real

    is_packed, cut_length = _cut_rows(Counter(len(row.ids) for row in rows()))
    for row in rows():
        if len(row.ids):
            is_ended = is_packed or len(row.ids) == cut_length or row.ids[-1] == marks.end
            yield row if is_ended else row._replace(ids=np.append(row.ids, marks.end))


def _cut_rows(lengths: Counter[int]) -> tuple[bool, int]:
    """Guess from the rows' lengths whether they are slices of packed text, and the length they were cut to, or 0."""
    longest = max(lengths, default=0)
    full = lengths.pop(longest, 0)
    if full < 3 or full < 2 * max(lengths.values(), default=0):
        return False, 0
    return lengths.total() <= 1 + full // 10, longest


def _real_ids(row: Mapping[str, Any], where: str, marks: Marks) -> IdRow:
    names = (IDS, _MASK, "position_ids", "seq_lengths", *_LOSS_MASKS)
    try:
        cells = {name: np.asarray(row[name]) for name in names if row.get(name) is not None}
        cells = {name: _whole_numbers(cell) for name, cell in cells.items() if cell.ndim == 1}
        ids = cells[IDS] if row and row[IDS] is not None else np.zeros(0, np.int64)
        is_real = cells.get(_MASK, np.ones_like(ids)) != 0
        is_real[is_real] = _unpadded(ids[is_real], marks)
        is_start = cells.get("position_ids", np.ones_like(ids))[is_real] == 0
        is_text = (ids != marks.end) & (ids != marks.pad)
        ids = ids[is_real]
    except (ValueError, TypeError, KeyError, IndexError, OverflowError):
        raise InputError(
            f"{where}: {IDS} must be a list of whole numbers, and {_MASK}, if present, must have the same length."
        ) from None
    for name, not_learnt in _LOSS_MASKS.items():
        if len(cells.get(name, ())) == len(is_real) and ((cells[name] == not_learnt) & is_text)[is_real][1:].any():
            raise InputError(
                f"{where}: its {name} leave tokens out of the loss, but a source of token ids is trained on "
                "in full. To train only on replies, give the chats as messages instead of ids."
            )
    starts = np.concatenate([[0], np.flatnonzero(is_start), cells.get("seq_lengths", ids[:0]).cumsum()])
    return IdRow(ids, np.unique(starts[starts < len(ids)]))


def _unpadded(ids: np.ndarray, marks: Marks) -> np.ndarray:
    """Return a mask of the ids that are not padding. In a run of EOS at either end, the one next to the text stays."""
    text = np.flatnonzero((ids != marks.end) & (ids != marks.pad))
    is_kept = np.zeros(len(ids), bool)
    if len(text):
        is_kept[max(text[0] - 1, 0) : text[-1] + 2] = True
        is_kept &= (ids != marks.pad) | (ids == marks.end)
        if text[0] > 1 and marks.start != marks.end:
            is_kept[text[0] - 1] = False
    return is_kept


def _whole_numbers(cell: np.ndarray) -> np.ndarray:
    """Convert ids to int64. A table that has been through pandas may hold them as floats, such as 17.0."""
    numbers = cell if cell.dtype.kind in "iub" else cell.astype(np.float64)
    if numbers.dtype.kind == "f" and not (np.isfinite(numbers).all() and (numbers == numbers.round()).all()):
        raise ValueError
    return numbers.astype(np.int64)


def _has_text(rows: list[dict[str, Any]]) -> bool:
    """Whether the rows also hold the text of their ids, judged by the columns' names or by the amount of text.

    Each distinct id is counted once, so that padding does not count.
    """
    if {"text", *MESSAGES, PROMPT} & rows[0].keys():
        return True
    characters = sum(len(cell) for cell in chain.from_iterable(map(dict.values, rows)) if isinstance(cell, str))
    lists = (row[IDS] for row in rows if isinstance(row.get(IDS), np.ndarray | list))
    return characters >= 2 * sum(len(set(map(str, ids))) for ids in lists)


def table_rows(corpus: Corpus, file: str) -> Iterator[dict[str, Any]]:
    """Yield a table's rows, with the column names in lower case."""
    with corpus.opened(file) as stream:
        for row in _parse(stream, format_of(file)[0]):
            yield {name.strip().lower(): cell for name, cell in row.items()} if isinstance(row, dict) else {}


def _parse(stream: IO[bytes], suffix: str) -> Iterator[Any]:
    if suffix not in (".parquet", ".arrow"):
        text = io.TextIOWrapper(stream, "utf-8", errors="replace")
        yield from (row for _, row in json_values(text, suffix != ".json"))
        return
    schema, batches = arrow_batches(stream, suffix == ".parquet")
    if IDS not in map(str.lower, schema.names):  # The other columns may be large.
        yield dict.fromkeys(schema.names)
        return
    for batch in batches(None):
        yield from ({name: _cell(batch[name][at]) for name in batch.column_names} for at in range(len(batch)))


def _cell(scalar: Any) -> Any:
    is_list = isinstance(scalar, pa.ListScalar) and scalar.is_valid
    return scalar.values.to_numpy(zero_copy_only=False) if is_list else scalar.as_py()
