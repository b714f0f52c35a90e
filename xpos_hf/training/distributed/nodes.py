"""Checkpointing on nodes that do not share the first node's output folder.

The run's folder exists only on the first node. Each other node saves its part of a checkpoint in a scratch folder and
sends it to the first, and on resuming receives the whole checkpoint. Only the first node needs a persistent disk.
"""

import logging
import shutil
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import TrainingArguments

from ...errors import InputError
from ...support.folders import RUN_RECORD, UNFINISHED, remove_if_empty, write_atomically, writing_to
from ...support.manifest import files_in, own_files
from ...support.processes import broadcast, gather, on_each, on_main, rank, world_size

logger = logging.getLogger(__name__)

# A network disk may take this long to show another node's new file.
_SECONDS_TO_APPEAR = 5
_BYTES_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class Nodes:
    """Where each node saves.

    `folder` is this process's folder, and `senders` holds the first rank of each node that has a disk of its own.
    """

    folder: Path
    senders: tuple[int, ...] = ()

    @classmethod
    def find(cls, output: Path, args: TrainingArguments, exits: ExitStack) -> "Nodes":
        """Find out which nodes share `output`, and raise if the run could not be restarted from it.

        The first process must hold the lock on `output`.
        """
        if world_size() == 1:
            return cls(output)
        probe = output / broadcast(f"{UNFINISHED}{uuid.uuid4().hex}")
        on_main(lambda: write_atomically(probe, ""))
        is_shared = _appears(probe)
        leader = rank() - args.local_process_index
        senders = tuple(sorted({first for first, shares in gather((leader, is_shared)) if not shares}))
        folder = output / f"{UNFINISHED}node-{leader}" if leader in senders else output
        if rank() in senders:
            exits.callback(remove_if_empty, output)
            exits.callback(shutil.rmtree, folder, ignore_errors=True)
        on_each(lambda: _make_scratch(folder) if rank() in senders else None)
        on_each(lambda: _try_writing(folder / f"{probe.name}-{rank()}"))
        on_main(probe.unlink)
        if senders and args.load_best_model_at_end:
            raise InputError(f"training.load_best_model_at_end needs {output} on a disk that rank {senders[0]} shares.")
        if senders and rank() == 0:
            logger.info("Rank %d does not share %s, so checkpoints will travel over the network.", senders[0], output)
        return cls(folder, senders)

    def hand_out(self, checkpoint: Path) -> Path:
        """Send the first node's checkpoint to the nodes that lack it, and return its path for this process."""
        if not self.senders:
            return checkpoint
        copy = self.folder / checkpoint.name
        _send(0, checkpoint, list(own_files(checkpoint)) if rank() == 0 else [], copy, rank() in self.senders)
        return copy if self.folder.name.startswith(UNFINISHED) else checkpoint

    def collect(self, checkpoint: Path) -> None:
        """Complete the first node's checkpoint. Each process gives the path that it has saved to."""
        for sender in self.senders:
            _send(sender, checkpoint, files_in(checkpoint) if rank() == sender else [], checkpoint, rank() == 0)
        if rank() in self.senders:
            _make_scratch(self.folder)


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while file not in file.parent.glob(f"{UNFINISHED}*"):  # Listing the folder refreshes what NFS has cached.
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _make_scratch(folder: Path) -> None:
    if (folder.parent / RUN_RECORD).exists():
        remedy = "A run resumes only from the first node's folder. Make this node the first, or move its folder away."
        raise InputError(f"{folder.parent} holds a run on a disk that rank 0 does not share. {remedy}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _try_writing(file: Path) -> None:
    write_atomically(file, "")
    file.unlink()


def _send(sender: int, source: Path, names: list[str], target: Path, receives: bool) -> None:
    def append(name: str, data: bytes, is_first: bool) -> None:
        if receives:
            with writing_to(target.parent):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                with (target / name).open("wb" if is_first else "ab") as file:
                    file.write(data)

    def piece(name: str, start: int) -> bytes:
        with (source / name).open("rb") as file:
            file.seek(start)
            return file.read(_BYTES_AT_ONCE)

    for name, size in broadcast({name: (source / name).stat().st_size for name in names}, sender).items():
        for start in range(0, size or 1, _BYTES_AT_ONCE):
            data = broadcast(piece(name, start) if rank() == sender else b"", sender)
            on_each(partial(append, name, data, start == 0))
