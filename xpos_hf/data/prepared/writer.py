"""Writing a corpus's shards with any number of workers, on any number of machines that share the folder.

The files are read in batches, and a batch's text is cut into chunks, each of which becomes a shard. Neither depends on
who does the work, and a shard appears whole or not at all. So locks only spare workers from doing one thing twice.
"""

import logging
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from ...support.folders import writing_to
from ...support.workers import is_orphan
from ..caching import digest
from ..left_out import LeftOut
from ..packing.chat_packer import ChatRows
from ..packing.text_packer import TextRows
from ..parts import Part, parts_of
from .chunks import TextChunk, pack_chunk, take_chunk
from .record import require_identity
from .shard_format import as_bytes, checksum_of_rows, is_intact, mapped, read_shard

logger = logging.getLogger(__name__)

# The folder of locks, drafts, and each finished batch's number of shards and what it left out.
PROGRESS = ".xpos-progress"

SHARD_CHARACTERS = 16_000_000
_BATCH_BYTES = 64_000_000


@dataclass(frozen=True)
class FileBatch:
    """Some of the files of `documents`, or with `None` all. Its shards are `{name}-00000.arrow` and so on."""

    folder: Path
    name: str
    documents: Any
    indices: Sequence[int] | None
    packer: TextRows | ChatRows
    identity: dict[str, Any]  # That in the folder's record, unless another preparation has taken the folder over.

    @property
    def shards(self) -> list[Path] | None:
        """`None` until it has been read to its end."""
        try:
            return [self._shard(index) for index in range(int(self._note("count").read_text()))]
        except FileNotFoundError:
            return None

    @property
    def is_done(self) -> bool:
        return self.shards is not None and all(shard.exists() for shard in self.shards or ())

    def write_if_free(self) -> None:
        with _lock(self._note("lock"), wait=False) as is_ours:
            if is_ours:
                self.write()

    def write(self) -> None:
        """Those shards that are missing, and that nobody else is writing."""
        if self.is_done:
            return
        unread = LeftOut()
        parts = self._parts(unread)
        starts_inside = False
        for index in count():
            if is_orphan():
                raise SystemExit
            if not (chunk := take_chunk(parts, SHARD_CHARACTERS, starts_inside)).parts:
                self._publish(self._note("unread"), unread.to_json().encode())
                return self._publish(self._note("count"), str(index).encode())
            with _lock(self._note(f"{index}.lock"), wait=False) as is_ours:
                if is_ours and not self._shard(index).exists():
                    self._write_shard(index, chunk)
            starts_inside = chunk.ends_inside
            del chunk  # Or two would be in memory at once.

    def wait(self) -> None:
        """Until the workers that hold its missing shards have written them, or have died."""
        for index, shard in enumerate(self.shards or ()):
            if not shard.exists():
                with _lock(self._note(f"{index}.lock"), wait=True):
                    pass

    def left_out(self, kind: str) -> LeftOut:
        """Once it is done: the rows that were "unread", or what was "unpacked" of the chats."""
        notes = [kind] if kind == "unread" else [f"{index}.{kind}" for index in range(len(self.shards or ()))]
        total = LeftOut()
        for note in filter(Path.exists, map(self._note, notes)):
            total.merge(LeftOut.from_json(note.read_bytes()))
        return total

    def remove_damaged(self, checksums: Mapping[Path, int]) -> None:
        """Shards of ours that are not as they were written under that name. `checksums` are the record's."""
        for shard in self.folder.glob(f"{self.name}-*.arrow"):
            facts = _facts_in(shard)
            if not facts and shard not in checksums:
                continue  # It may be the user's.
            label = self._label(shard)
            checksum = checksums.get(shard, int(facts.get("checksum", -1)))
            if facts.get("label", label) != label or not is_intact(str(shard), checksum):
                logger.warning("%s is damaged, and will be written again.", shard)
                shard.unlink()

    def _write_shard(self, index: int, chunk: TextChunk) -> None:
        unpacked = LeftOut()
        table = pack_chunk(chunk, self.packer, unpacked)
        facts = {"rows": len(table), "tokens": len(table[0].combine_chunks().flatten())}
        facts |= {"checksum": checksum_of_rows(table)}
        metadata = {f"xpos_{name}": str(value) for name, value in facts.items()}
        metadata["xpos_label"] = self._label(self._shard(index))
        self._publish(self._note(f"{index}.unpacked"), unpacked.to_json().encode())
        self._publish(self._shard(index), as_bytes(table.replace_schema_metadata(metadata)))

    def _label(self, shard: Path) -> str:
        """It tells a shard from a copy of another."""
        return digest(shard.relative_to(self.folder).as_posix(), self.identity)

    def _parts(self, left_out: LeftOut) -> Iterator[Part]:
        if self.indices is None:
            return parts_of(self.documents)
        return map(itemgetter(1), self.documents.parts_in(self.indices, left_out))

    def _shard(self, index: int) -> Path:
        return self.folder / f"{self.name}-{index:05}.arrow"

    def _note(self, kind: str) -> Path:
        return self.folder / PROGRESS / f"{self.name.replace('/', '-')}.{kind}"

    def _publish(self, path: Path, content: bytes) -> None:
        draft = self._note(f"{uuid.uuid4().hex}.draft")
        with writing_to(self.folder, "Make room, and the same command goes on."), draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        require_identity(self.folder, self.identity)
        path.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # Another worker has finished the whole, and has tidied up.
            os.replace(draft, path)


def batches_of(files: Sequence[str]) -> list[range]:
    """Small files go together, so that shards are not small. A remote file goes alone: its size takes a request."""
    batches = []
    first = 0
    size = 0
    for index, file in enumerate(files, 1):
        size += _BATCH_BYTES if "://" in file else os.path.getsize(file)
        if size >= _BATCH_BYTES or index == len(files):
            batches.append(range(first, index))
            first = index
            size = 0
    return batches


def write_shards(batches: Sequence[FileBatch]) -> None:
    """One worker's task: first the batches that nobody has, then help with the others. It ends when all are done."""
    for batch in batches:
        batch.write_if_free()
    while batches := [batch for batch in batches if not batch.is_done]:
        for batch in batches:
            batch.write()
        for batch in batches:
            batch.wait()


def tidy_up(folder: Path) -> None:
    """Once all is done. The counts stay, so that a shard which gets lost is soon written again."""
    for note in (folder / PROGRESS).iterdir():
        if note.suffix in (".lock", ".draft"):
            note.unlink(missing_ok=True)


def description_of(shard: Path) -> dict[str, int] | None:
    """Its `rows`, `tokens` and `checksum`, or `None` for a file that is not as we wrote it."""
    facts = _facts_in(shard)
    with suppress(pa.ArrowException, OSError, KeyError, ValueError):
        numbers = {name: int(facts[name]) for name in ("rows", "tokens", "checksum")}
        return numbers if numbers["rows"] == len(read_shard(str(shard))) else None
    return None


def _facts_in(shard: Path) -> dict[str, str]:
    with suppress(pa.ArrowException, OSError, UnicodeError):
        metadata = pa.ipc.open_stream(mapped(str(shard))).schema.metadata or {}
        return {key[5:].decode(): value.decode() for key, value in metadata.items() if key.startswith(b"xpos_")}
    return {}


@contextmanager
def _lock(path: Path, wait: bool) -> Iterator[bool]:
    lock = FileLock(path)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
