"""The record of the files that we wrote in a folder. Only these are ever replaced or deleted.

It maps each file's name to its size. A file whose size has changed has been edited, and then counts as the user's.
"""

import filecmp
import json
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from ..model.saving import read_code, save_code
from .folders import UNFINISHED, remove_if_empty, write_atomically, writing_to
from .model_files import (
    OVERRIDING_FILES,
    TOKENIZER_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
    code_files,
    entry_points,
    existing,
    extra_templates,
    model_files,
)

logger = logging.getLogger(__name__)

MANIFEST = "_manifest.json"

# What a folder from before manifests holds beside its model. A licence is left out, since users add their own.
_FORMAT_1_FILES = ("README.md", "recipe.yaml", "loss.png", "perplexity.png", "training_args.bin")
_FORMAT_1_ADAPTER = ("README.md", "adapter_config.json", "adapter_model.safetensors", "training_args.bin")


def read_manifest(folder: Path) -> dict[str, int] | None:
    try:
        return dict(json.loads((folder / MANIFEST).read_text(encoding="utf-8")))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def write_manifest(folder: Path, sizes: dict[str, int]) -> None:
    write_atomically(folder / MANIFEST, json.dumps(sizes, indent=1, sort_keys=True))


def sizes_of(folder: Path, names: Iterable[str]) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in existing(folder, names)}


def files_in(folder: Path) -> list[str]:
    files = (file for file in folder.rglob("*") if file.is_file() and not file.name.startswith(UNFINISHED))
    return sorted(file.relative_to(folder).as_posix() for file in files if file.name != MANIFEST)


def own_files(folder: Path) -> dict[str, int]:
    """The recorded files that are still as we wrote them."""
    recorded = read_manifest(folder) or {}
    return {name: size for name, size in sizes_of(folder, recorded).items() if size == recorded[name]}


def adopt(folder: Path) -> None:
    """Give a manifest to a folder that is known to be ours but has none, from the exact names that format 1 wrote."""
    if read_manifest(folder) is None:
        adapter = [f"adapter/{name}" for name in (*_FORMAT_1_ADAPTER, *model_files(folder / "adapter"))]
        write_manifest(folder, sizes_of(folder, [*model_files(folder), *_FORMAT_1_FILES, *adapter]))


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Delete the files, and any subfolders that this leaves empty."""
    for name in existing(folder, names):
        (folder / name).unlink()
        for parent in Path(name).parents[:-1]:
            remove_if_empty(folder / parent)


def set_aside(path: Path) -> None:
    """Rename a user's file or folder that is in the way of one that xpos-hf is about to write."""
    names = (path.with_name(f"{path.stem}.kept{number or ''}{path.suffix}") for number in count())
    kept = path.rename(next(name for name in names if not name.exists()))
    logger.warning("%s was edited, or not written by xpos-hf, so it was kept as %s.", path, kept.name)


def amend(folder: Path, name: str, text: str) -> None:
    """Change a file at the user's request. It counts as written by xpos-hf only if it did before."""
    own = own_files(folder)
    write_atomically(folder / name, text)
    if name in own:
        write_manifest(folder, (read_manifest(folder) or {}) | sizes_of(folder, [name]))


def scratch_of(folder: Path) -> Path:
    return folder / f"{UNFINISHED}files"


@contextmanager
def staged(folder: Path, replace_all: bool = False) -> Iterator[Path]:
    """A scratch folder, whose files move into the locked `folder` and onto its record if the block succeeds.

    With `replace_all`, our earlier files are deleted first.
    """
    scratch = scratch_of(folder)
    try:
        with writing_to(folder):
            scratch.mkdir()
            yield scratch
            if replace_all:
                remove_files(folder, own_files(folder))
            _move_in(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _would_be_loaded(folder: Path, new: Collection[str]) -> set[str]:
    """What `from_pretrained` would take in place of the `new` files, or on top of them."""
    names = {WEIGHTS} if WEIGHTS_INDEX in new else set()
    if "config.json" in new:
        names |= {*OVERRIDING_FILES, "generation_config.json"}
    if "tokenizer_config.json" in new:
        names |= {*TOKENIZER_FILES, *extra_templates(folder)}
    return names


def _move_in(scratch: Path, folder: Path) -> None:
    code = code_files(scratch)
    own = own_files(folder)
    new = sizes_of(scratch, set(files_in(scratch)) - code)
    for name in new.keys() | _would_be_loaded(folder, new):
        target = folder / name
        if name in own or (name in new and target.is_file() and filecmp.cmp(target, scratch / name, shallow=False)):
            target.unlink()
        elif target.exists():
            set_aside(target)
    # The record comes first, so that a kill leaves no file of ours off it.
    write_manifest(folder, sizes := (read_manifest(folder) or {}) | new)
    if code:
        # This renames our modules, where moving a user's would break their imports.
        save_code(folder, [scratch / f"{module}.py" for module in entry_points(scratch)])
        saved = read_code(folder, entry_points(scratch))
        write_manifest(folder, sizes | sizes_of(folder, [f"{module}.py" for module in saved]))
    for name in sorted(new, key=lambda name: name == "config.json"):  # Nothing loads until all is there.
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).rename(folder / name)
