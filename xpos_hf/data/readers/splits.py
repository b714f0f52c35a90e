"""Assigning files to training, validation and test splits by their names. Ambiguous names raise an error."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import InputError
from .formats import ROW_SUFFIXES, format_of

# The name of the split that holds every file, whatever its name.
ALL = "all"

_ALIASES = {"training": "train", "valid": "validation", "val": "validation", "dev": "validation"}
_ALIASES |= dict.fromkeys(("eval", "evaluation", "holdout", "heldout", "validate"), "validation") | {"testing": "test"}

USUAL_NAME = re.compile(r"(?:^|[-_.])(train|training|validation|valid|val|dev|test)(?:$|[-_.\d])")
_WORD = r"(train|training|validation|validate|valid|val|dev|test|testing|eval|evaluation|hold-?_?out|held-?_?out)"
_ANY_NAME = re.compile(rf"(?:^|[-_. (]){_WORD}(?:set|data)?(?:$|[-_. )\d])")
_NOTHING_ELSE = re.compile(rf"{_WORD}(?:[-_. ]?(?:set|data|split|of|\d))*(?:\.\w+){{0,2}}")

# Notes and source code are seldom split, and often have such words in their names.
_SUFFIXES_OF_DATA = (*ROW_SUFFIXES, ".txt", ".text", ".bin")


def split_of(path: Path, root: Path, patterns: Sequence[re.Pattern[str]] = (USUAL_NAME, _ANY_NAME)) -> str | None:
    for pattern in patterns:
        for part in _parts(path, root):
            if match := pattern.search(part):
                return _canonical(re.sub("[-_]", "", match[1]))
    return None


def by_split(files: list[Path], root: Path) -> dict[str, list[str]]:
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        splits.setdefault(split_of(file, root), []).append(file)
    if None in splits and _are_one_corpus(splits, root):
        splits = {"train": files}
    return {name or "train": without_repeats(listed) for name, listed in splits.items()}


def names_held_out_text(file: Path) -> bool:
    return _is_plainly_named(file, file.parent) and split_of(file, file.parent) != "train"


def without_repeats(files: list[Path]) -> list[str]:
    """Remove duplicates, which arise when a link points to a file that is also listed under its own name."""
    return list({os.path.realpath(file): str(file) for file in files}.values())


def choose_split(names: list[str], name: str | None, source: str, option: str) -> str:
    if name is None and len(names) == 1:
        return names[0]
    wanted = "train" if name is None else name
    for spelling in (wanted, _canonical(wanted.lower())):
        if spelling in names:
            return spelling
    raise InputError(f"{source} has no split {wanted!r}. Choose with {option} from: {', '.join([*names, ALL])}.")


def _are_one_corpus(splits: dict[str | None, list[Path]], root: Path) -> bool:
    """Decide how to read a source in which some files name no split.

    Returns `True` if all files are one corpus, and `False` if the files without a split are the training text. Raises
    if that is unclear.
    """
    training = splits.get("train", [])
    held_out = [file for name in ("validation", "test") for file in splits.get(name, ())]
    plainly_training = [file for file in training if _is_plainly_named(file, root)]
    if not plainly_training and not (training and held_out) and not any(map(_is_data, held_out)):
        return True
    if not training and all(_is_plainly_named(file, root) for file in held_out):
        return False
    raise InputError(
        f"{(plainly_training or held_out)[0]} is named as a split, but {splits[None][0]} is not, so it is not clear "
        "what is held out. Move or rename one of them. To read all files as one, pass --split all."
    )


def _is_plainly_named(file: Path, root: Path) -> bool:
    return _is_data(file) and any(map(_NOTHING_ELSE.fullmatch, _parts(file, root)))


def _is_data(file: Path) -> bool:
    return format_of(file.name)[0] in _SUFFIXES_OF_DATA


def _parts(path: Path, root: Path) -> list[str]:
    return path.relative_to(root).as_posix().lower().split("/")


def _canonical(name: str) -> str:
    return _ALIASES.get(name, name)
