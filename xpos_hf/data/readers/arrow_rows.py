"""Reading texts and chats from Parquet and Arrow files, one row at a time."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...text.messages import Chat
from ..cells import same_name
from ..chat_cells import BESIDE_A_CHAT, MESSAGES
from .columns import TextColumn, take_sample


def arrow_batches(stream: IO[bytes], parquet: bool) -> tuple[pa.Schema, Callable[[list[str] | None], Any]]:
    """Return the schema, and a function that reads batches with at least the named columns, or all for `None`."""
    if parquet:
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        return file.schema_arrow, lambda names: file.iter_batches(batch_size=16, columns=names, use_threads=False)
    if stream.read(8) != b"ARROW1\0\0":  # Arrow's file format is this, and then its stream format.
        stream.seek(0)
    reader = pa.ipc.open_stream(stream)
    return reader.schema, lambda names: reader


def read_arrow(stream: IO[bytes], choice: TextColumn, parquet: bool) -> Iterator[str | Chat]:
    schema, batches = arrow_batches(stream, parquet)

    def rows(names: list[str]) -> Iterator[dict[str, Any]]:
        for batch in batches(names):
            for start in range(0, len(batch), 16):
                for row in batch.select(names).slice(start, 16).to_pylist():
                    yield {name: _decoded(cell, schema.field(name).type) for name, cell in row.items()}

    # Binary and nested columns may be far larger than the text, so they are read only if the column must be guessed.
    named = [
        name for name in schema.names if same_name(name, choice.name) or same_name(name, choice.name.split(".")[0])
    ]
    names = list(named) or [field.name for field in schema if not pa.types.is_primitive(field.type)] or schema.names[:1]
    names += [field.name for field in schema if field.name not in names and _may_hold_text(field)]
    wanted = rows(names)
    if sample := take_sample(wanted):
        column = choice.choose(
            sample, [name for name in schema.names if not pa.types.is_struct(schema.field(name).type)]
        )
        texts = (choice.text_of(row, column) for row in chain(sample, wanted) if row)
        yield from (text for text in texts if text is not None)


def _may_hold_text(field: pa.Field) -> bool:
    is_string = pa.types.is_string(field.type) or pa.types.is_large_string(field.type)
    return is_string or field.name.strip().lower() in (*MESSAGES, *BESIDE_A_CHAT)


def _decoded(cell: Any, kind: Any) -> Any:
    """Remove the nulls that pad a struct, and decode the values of `datasets`' Json features."""
    if isinstance(cell, dict) and pa.types.is_struct(kind):
        return {name: _decoded(item, kind.field(name).type) for name, item in cell.items() if item is not None}
    if isinstance(cell, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in cell]
    return json.loads(cell) if isinstance(cell, str) and isinstance(kind, pa.JsonType) else cell
