"""Writing a corpus's shards with any number of workers, on any number of machines that share the folder.

The files are read in batches, and a batch's text is cut into chunks, each of which becomes a shard. Neither batches nor
chunks depend on which worker does the work, and shards are written atomically. Locks are therefore needed only to keep
workers from duplicating work.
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

# The subfolder for locks, drafts, and notes of each finished batch's number of shards and skipped text.
PROGRESS = ".xpos-progress"

SHARD_CHARACTERS = 16_000_000
_BATCH_BYTES = 64_000_000


@dataclass(frozen=True)
class FileBatch:
    """The files of `documents` at `indices`, or all if that is `None`. Its shards are `{name}-00000.arrow` onwards."""

    folder: Path
    name: str
    documents: Any
    indices: Sequence[int] | None
    packer: TextRows | ChatRows
    identity: dict[str, Any]  # It matches the folder's record, unless another preparation has taken over.

    @property
    def shards(self) -> list[Path] | None:
        """The paths of the batch's shards, or `None` until the batch has been read to its end."""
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
        """Write the shards that are missing and that no other worker is writing."""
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
            del chunk  # Otherwise two chunks would be in memory at once.

    def wait(self) -> None:
        """Wait until the workers that have locked the missing shards have written them, or have died."""
        for index, shard in enumerate(self.shards or ()):
            if not shard.exists():
                with _lock(self._note(f"{index}.lock"), wait=True):
                    pass

    def left_out(self, kind: str) -> LeftOut:
        """Return what a finished batch skipped: `kind` is "unread" for rows, or "unpacked" for losses from chats."""
        notes = [kind] if kind == "unread" else [f"{index}.{kind}" for index in range(len(self.shards or ()))]
        total = LeftOut()
        for note in filter(Path.exists, map(self._note, notes)):
            total.merge(LeftOut.from_json(note.read_bytes()))
        return total

    def remove_damaged(self, checksums: Mapping[Path, int]) -> None:
        """Delete the batch's shards that are corrupt or were renamed. `checksums` come from the folder's record."""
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
        """Return a hash of the shard's name and the preparation, which exposes a copy of a different shard."""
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
        with writing_to(self.folder, "Free disk space, then rerun the command to resume."), draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        require_identity(self.folder, self.identity)
        path.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # Another worker has finished the whole, and has tidied up.
            os.replace(draft, path)


def batches_of(files: Sequence[str]) -> list[range]:
    """Group small files into batches, so that shards are not small.

    Each remote file is a batch of its own, since finding its size would take a request.
    """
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
    """Run one worker, until all batches are done. It takes unclaimed batches first, and then helps with the rest."""
    for batch in batches:
        batch.write_if_free()
    while batches := [batch for batch in batches if not batch.is_done]:
        for batch in batches:
            batch.write()
        for batch in batches:
            batch.wait()


def tidy_up(folder: Path) -> None:
    """Remove locks and drafts at the end. The shard counts stay, so that a lost shard can be rewritten quickly."""
    for note in (folder / PROGRESS).iterdir():
        if note.suffix in (".lock", ".draft"):
            note.unlink(missing_ok=True)


def description_of(shard: Path) -> dict[str, int] | None:
    """Return a shard's `rows`, `tokens` and `checksum`, or `None` if the file is not a complete shard of ours."""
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
