"""Creating, finding and deleting a run's checkpoints.

A checkpoint holds a marker file while it is being written, and a manifest of its files once it is complete. A folder
with neither belongs to the user, and is never deleted.
"""

import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from ...support.folders import UNFINISHED, remove_if_empty
from ...support.manifest import (
    MANIFEST,
    files_in,
    own_files,
    read_manifest,
    remove_files,
    set_aside,
    sizes_of,
    write_manifest,
)

_MARK = f"{UNFINISHED}checkpoint"


def begin(checkpoint: Path) -> None:
    remove(checkpoint)
    remove_if_empty(checkpoint)
    if checkpoint.exists():
        set_aside(checkpoint)
    checkpoint.mkdir()
    (checkpoint / _MARK).touch()


def seal(checkpoint: Path) -> None:
    """List a checkpoint's files, once every process has written its part."""
    write_manifest(checkpoint, sizes_of(checkpoint, files_in(checkpoint)))
    (checkpoint / _MARK).unlink()


def copy(source: Path, checkpoint: Path) -> None:
    begin(checkpoint)
    for name in own_files(source):
        (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, checkpoint / name)
    seal(checkpoint)


def remove(checkpoint: Path) -> None:
    """Delete a checkpoint. Files that the user has added to a complete one are kept."""
    if (checkpoint / _MARK).exists():
        shutil.rmtree(checkpoint)
    elif (recorded := read_manifest(checkpoint)) is not None:
        remove_files(checkpoint, recorded)
        (checkpoint / MANIFEST).unlink()
        remove_if_empty(checkpoint)


def rotate(folder: Path, limit: int | None, needed: Collection[Path], is_kept: Callable[[int], bool]) -> None:
    """Remove the oldest checkpoints beyond `limit`, as Trainer would, but never the newest or one that is `needed`.

    Checkpoints for whose step `is_kept` returns `True` are neither counted nor removed.
    """
    whole = [x for x in checkpoints_in(folder) if is_whole(x) and not is_kept(step_of(x))]
    spare = [checkpoint for checkpoint in whole[:-1] if checkpoint.name not in {path.name for path in needed}]
    for checkpoint in spare[: max(len(whole) - limit, 0)] if limit and limit > 0 else ():
        remove(checkpoint)


def is_whole(checkpoint: Path) -> bool:
    recorded = read_manifest(checkpoint)
    return bool(recorded) and not (checkpoint / _MARK).exists() and sizes_of(checkpoint, recorded or ()) == recorded


def checkpoints_in(folder: Path) -> list[Path]:
    """Return a folder's checkpoints in order of step. Symbolic links are ignored, since they are not this run's."""
    named = (entry for entry in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", entry.name))
    return sorted((entry for entry in named if not entry.is_symlink()), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def last_whole_checkpoint(folder: Path) -> Path | None:
    return next(filter(is_whole, reversed(checkpoints_in(folder))), None)
