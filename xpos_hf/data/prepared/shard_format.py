"""The shard format: packed sequences as Arrow tables and files, in little more than two bytes per token.

Each row has `input_ids` without padding, and the `seq_lengths` of its documents. A row of chats also has
`assistant_masks`, which marks the tokens that count in the loss. TRL and Transformers use these names too.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ..packing.rows import IGNORED, Row


def id_type(vocab_size: int) -> Any:
    return np.uint16 if vocab_size <= 1 << 16 else np.uint32


def as_table(rows: Sequence[Row], vocab_size: int, are_chats: bool) -> pa.Table:
    types = {"input_ids": id_type(vocab_size), "seq_lengths": np.int32}
    columns: dict[str, list[np.ndarray]] = {"input_ids": [], "seq_lengths": [], "assistant_masks": []}
    for row in rows:
        positions = np.trim_zeros(row["position_ids"], "b") if are_chats else row["position_ids"]
        columns["input_ids"].append(row["input_ids"][: len(positions)].astype(types["input_ids"]))
        columns["seq_lengths"].append(np.diff(np.flatnonzero(positions == 0), append=len(positions)).astype(np.int32))
        if are_chats:
            columns["assistant_masks"].append(row["labels"][: len(positions)] != IGNORED)
    types |= {"assistant_masks": np.bool_} if are_chats else {}
    return pa.table({name: pa.array(columns[name], pa.list_(pa.from_numpy_dtype(x))) for name, x in types.items()})


def row_at(table: pa.Table, index: int, row_length: int, separate_documents: bool) -> dict[str, list[int]]:
    """Return one row of a shard in the form that `collate_rows` takes."""
    cells = {name: table[name][index].values.to_numpy(zero_copy_only=False) for name in table.column_names}
    ids = cells["input_ids"].astype(np.int64)
    is_learnt = cells.get("assistant_masks")
    lengths = cells["seq_lengths"] if separate_documents or is_learnt is not None else [len(ids)]
    row = filled(ids, np.cumsum(lengths) - lengths, row_length)
    if is_learnt is not None:
        row["labels"] = np.where(is_learnt, ids, IGNORED).tolist() + [IGNORED] * (row_length - len(ids))
    return row


def filled(ids: np.ndarray, starts: Any, row_length: int) -> dict[str, list[int]]:
    """Pad `ids` to `row_length`, and give them positions that restart at each index in `starts`."""
    first = np.zeros(len(ids), dtype=np.int64)
    padding = [0] * (row_length - len(ids))
    first[starts] = starts
    positions = np.arange(len(ids)) - np.maximum.accumulate(first)
    return {"input_ids": ids.tolist() + padding, "position_ids": positions.tolist() + padding}


def as_bytes(table: pa.Table) -> bytes:
    """Serialize a table in Arrow's stream format, which `datasets` can memory-map."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def mapped(file: str) -> pa.Buffer:
    """Memory-map a file. Unlike NumPy's maps, this keeps no file open, which matters with thousands of shards."""
    with pa.memory_map(file) as source:
        return source.read_buffer()


def checksum_of_rows(table: pa.Table) -> int:
    checksum = 0
    for column in table.columns:
        checksum = zlib.crc32(column.combine_chunks().flatten().to_numpy(zero_copy_only=False), checksum)
    return checksum


def read_shard(file: str) -> pa.Table:
    return pa.ipc.open_stream(mapped(file)).read_all()


def is_intact(file: str, checksum: int) -> bool:
    with suppress(pa.ArrowException, OSError):
        table = read_shard(file)
        table.validate(full=True)
        return checksum_of_rows(table) == checksum
    return False


def damaged(file: object) -> InputError:
    return InputError(f"{file} is missing or damaged. Copy it again, or rerun `prepare`.")


class ShardRows:
    """One shard's sequences. The file is opened and checked on first access, so that a run starts at once."""

    def __init__(self, file: str, count: int, checksum: int, row_length: int, separate_documents: bool) -> None:
        self._file = file
        self._count = count
        self._checksum = checksum
        self._shape = row_length, separate_documents

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        return row_at(self._table, index, *self._shape)

    def __reduce__(self) -> Any:
        """Pickle only the arguments, so that a spawned worker maps the file itself."""
        return type(self), (self._file, self._count, self._checksum, *self._shape)

    @cached_property
    def _table(self) -> pa.Table:
        if not is_intact(self._file, self._checksum):
            raise damaged(self._file)
        return read_shard(self._file)
