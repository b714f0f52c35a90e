"""Output folders: locking them for one writer at a time, and leaving nothing half written in them."""

import os
import re
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from ..errors import InputError, WriteError
from .signals import handling, stop

# Marks a training run's folder.
RUN_RECORD = "_run.json"

# The start of the name of whatever is still being written.
UNFINISHED = ".xpos-unfinished-"

_LOCK = ".xpos-lock"
_FORMAT_1_DRAFT = "__run.json.draft"

# Python, safetensors and tokenizers quote the system. torch.save has its own words.
_NO_ROOM = re.compile(
    "No space left|not enough space|quota exceeded|File too large|PytorchStreamWriter failed|unexpected pos|basic_ios"
)


def require_unused(folder: Path, remedy: str = "Choose a new or empty folder for the output.") -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a new or empty folder for the output.")
    if folder.exists() and any(entry.name != _LOCK and not _is_unfinished(entry) for entry in folder.iterdir()):
        raise InputError(f"{folder} is not empty. {remedy}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, refuses a second writer, and takes the folder away again if nothing came of it.

    The system frees the lock of a process that is killed. Meanwhile SIGTERM raises, so that clean-ups run.
    """
    if folder.is_file():
        require_unused(folder)
    with ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.enter_context(handling(signal.SIGTERM, stop))
        for new in [path for path in (*reversed(folder.parents), folder) if not path.exists()]:
            stack.callback(remove_if_empty, new)
        try:
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise InputError(f"Another process is writing to {folder}. Wait, or choose another --output.") from None
        stack.callback(_remove, folder / _LOCK)
        stack.callback(_remove_unfinished, folder)
        _remove_unfinished(folder)
        yield


@contextmanager
def writing_to(folder: Path, remedy: str = "Make room, and run the command again.") -> Iterator[None]:
    """Turns each library's way of reporting a full disk into one message."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not _NO_ROOM.search(str(error)):
            raise
        disk = next(path for path in (folder.resolve(), *folder.resolve().parents) if os.path.ismount(path))
        room = f"the disk at {disk} is full or over a quota, with {decimal(shutil.disk_usage(disk).free)} free"
        raise WriteError(f"Cannot write to {folder}: {room}. {remedy}") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f"{UNFINISHED}{path.name}")
    try:
        with writing_to(path.parent):
            draft.write_text(content, encoding="utf-8") if isinstance(content, str) else draft.write_bytes(content)
            os.replace(draft, path)
    finally:
        _remove(draft)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _is_unfinished(entry: Path) -> bool:
    return entry.name.startswith(UNFINISHED) or entry.name == _FORMAT_1_DRAFT


def _remove_unfinished(folder: Path) -> None:
    for entry in filter(_is_unfinished, list(folder.iterdir())):
        _remove(entry)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
