"""Listing the files in a folder, or those that match a glob."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ...support.folders import RUN_RECORD
from ...support.manifest import MANIFEST
from .splits import split_of


def files_in(folder: Path) -> list[Path]:
    return sorted(file for root in _folders(folder) for file in root.glob("[!.]*") if not file.is_dir())


def files_matching(pattern: Path) -> list[Path]:
    """Return the files that match a glob. This expands `**` itself, since Python's loops on a link to a parent."""
    parts = pattern.parts
    fixed = next(index for index, part in enumerate(parts) if re.search(r"[*?[]", part))

    def matches(parts: tuple[str, ...]) -> Iterator[str]:
        if "**" not in parts:
            yield from glob.glob(str(Path(*parts)))
            return
        at = parts.index("**")
        for top in filter(os.path.isdir, glob.glob(str(Path(*parts[:at])))):
            for folder in _folders(Path(top)):
                yield from matches((*Path(glob.escape(str(folder))).parts, *(parts[at + 1 :] or ["*"])))

    files = (Path(match) for match in sorted(set(matches(parts))) if os.path.isfile(match))
    return [file for file in files if not any(map(_is_output, file.parents[: len(file.parts) - fixed - 1]))]


def _folders(top: Path) -> Iterator[Path]:
    """Walk the folders under `top`. Links are followed, except upwards, and each folder is visited once per split."""
    visited = set()
    above = {top.resolve(), *top.resolve().parents}
    for root, names, _ in os.walk(top, followlinks=True):
        yield Path(root)
        folders = [Path(root, name) for name in names if not name.startswith((".", "__MACOSX"))]
        names.clear()
        for folder in sorted(folders, key=lambda folder: (folder.is_symlink(), folder)):
            key = folder.resolve(), split_of(folder, top)
            if key not in visited and key[0] not in above and not _is_output(folder):
                visited.add(key)
                names.append(folder.name)


def _is_output(folder: Path) -> bool:
    """Whether xpos-hf wrote this folder. A run, a model or a report may lie inside the folder of its data."""
    return (folder / RUN_RECORD).exists() or (folder / MANIFEST).exists()
