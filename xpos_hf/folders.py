"""Output folders, which never lose other work."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError


def require_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a new or empty folder for the output.")
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Choose a new or empty folder for the output.")


@contextmanager
def all_or_nothing(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files become `folder`'s only if the block succeeds."""
    require_unused(folder)
    folder = folder.resolve()
    existed = folder.exists()
    scratch = (folder if existed else folder.parent) / f".{folder.name}-{uuid.uuid4().hex[:8]}"
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if not existed:
            scratch.rename(folder)
            return
        for path in list(scratch.iterdir()):  # The folder may be a mount point, or someone's working directory.
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f"_{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, path)
