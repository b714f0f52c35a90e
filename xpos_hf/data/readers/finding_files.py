"""Finding the files and splits of a source, which is a file, a folder, a glob or a Hub dataset."""

import logging
import mimetypes
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from datasets import load_dataset_builder

from ...errors import InputError, one_line
from ...support.loading import access_problem, nearest_path
from ...text.extraction import UNREADABLE
from ..left_out import LeftOut
from .formats import FORMATS, ROW_SUFFIXES, format_of
from .splits import ALL, by_split, split_of, without_repeats
from .walking_folders import files_in, files_matching

logger = logging.getLogger(__name__)

_METADATA = re.compile(r"(readme|licen[cs]e|citation)(\.txt|\.md|\.rst)?|(dataset_infos?|dataset_dict|state)\.json")
_WITHOUT_TEXT = re.compile(r"thumbs\.db|desktop\.ini|meta\.pkl|.*\.(idx|pyc|lock|crc|webp|heic|woff2?|ttf|otf)")
_MEDIA = ("image/", "audio/", "video/")

# A function from a file and the root folder to the file's split, or `None` if its name shows none.
SplitOf = Callable[[Path, Path], str | None]


class Files(NamedTuple):
    """A source's files. A dataset declares its splits, and other sources' follow from the paths under `root`."""

    paths: list[Path]
    root: Path
    left_out: LeftOut
    declared: dict[str, list[str]] | None = None

    def splits(self) -> dict[str, list[str]]:
        return self.declared or by_split(self.paths, self.root)

    def all(self) -> list[str]:
        if self.declared is None:
            return without_repeats(self.paths)
        return self.declared.get(ALL) or [file for files in self.declared.values() for file in files]


def find_files(
    source: str, config: str | None, name_of: SplitOf = split_of, suffixes: Collection[str] = FORMATS
) -> Files:
    """Find a source's files.

    This avoids `datasets.data_files`, which silently drops files that name no split, such as all the notes beside a
    `test.md`.
    """
    path = Path(source).expanduser()
    if path.is_dir() and (config is not None or _declares_configs(path)):
        return Files([], path, LeftOut(), _dataset_splits(str(path), config))
    if path.is_dir():
        return _readable_files(path, name_of, suffixes)
    if path.is_file():
        files = [path]
    elif any(character in source for character in "*?["):
        files = _without_metadata(files_matching(path), name_of)
        if not files:
            raise InputError(f"No file matches {source}.")
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and format_of(source)[0] not in FORMATS:
        return Files([], path, LeftOut(), _dataset_splits(source, config))
    else:
        raise InputError(f"There is no file or folder {source}.{nearest_path(path)}")

    if config is not None:
        raise InputError(f"--config applies only to datasets, and {source} is not one. Leave out --config.")
    for file in files:
        if format_of(file.name)[0] in UNREADABLE:
            raise InputError(f"Cannot read {file}. Unpack it, or save it as text, JSON, CSV, Parquet, PDF or .docx.")
    if any(map(_is_flat, files)):
        files = [file for file in files if file.suffix.lower() != ".idx"]
    return Files(files, _root_of(files), LeftOut())


def _readable_files(folder: Path, name_of: SplitOf, suffixes: Collection[str]) -> Files:
    found = files_in(folder)
    files = [file for file in found if format_of(file.name)[0] in suffixes and not file.name.startswith("~$")]
    if all(map(_is_metadata, files)) and any(map(_is_flat, found)):
        files = list(filter(_is_flat, found))
    if not files:
        known = ", ".join(suffixes)
        raise InputError(f"{folder} holds no file ending in {known}. To read others as plain text, give a glob.")
    left_out = LeftOut(sum(map(_size_of, files)))
    if others := sorted(file for file in set(found) - set(files) if not _is_metadata(file) and file.suffix != ".idx"):
        sizes = {file: _size_of(file) if _may_hold_text(file) else 0 for file in others}
        kind = f"file(s) of other types, such as {max(others, key=sizes.__getitem__)} (use a glob to read them)"
        left_out.add(kind, sum(sizes.values()), len(others))
        left_out.total += sum(sizes.values())
    return Files(_without_metadata(files, name_of), folder, left_out)


def _without_metadata(files: list[Path], name_of: SplitOf) -> list[Path]:
    """Drop a README or licence that accompanies tables or splits. Among ordinary text files, it is kept as text."""
    data = [file for file in files if not _is_metadata(file)]
    if not data or len(data) == len(files):
        return files
    root = _root_of(files)
    splits = {name_of(file, root) for file in data}
    if not all(format_of(file.name)[0] in ROW_SUFFIXES for file in data) and (None in splits or "train" not in splits):
        return files
    names = sorted({file.name for file in set(files) - set(data)})
    logger.warning("Left out as a description of the data: %s.", ", ".join(names))
    return data


def _is_flat(file: Path) -> bool:
    return file.suffix.lower() == ".bin"


def _is_metadata(file: Path) -> bool:
    return bool(_METADATA.fullmatch(file.name.lower()))


def _may_hold_text(file: Path) -> bool:
    is_media = (mimetypes.guess_type(file.name)[0] or "").startswith(_MEDIA)
    return not is_media and not _WITHOUT_TEXT.fullmatch(file.name.lower())


def _size_of(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _root_of(files: list[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))


def _declares_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and re.match(rb"---\r?\n(?:(?!---).*\n)*?configs:", card.read_bytes()) is not None


def _dataset_splits(name: str, config: str | None) -> dict[str, list[str]]:
    """Return a dataset's files by split.

    `datasets` only finds them, since its CSV and JSON loaders would turn "007" into 7.
    """
    try:
        data_files = load_dataset_builder(name, config).config.data_files
    except Exception as error:  # The Hub, the network and the card each have errors of their own.
        if problem := access_problem(name, error, "datasets/"):
            raise InputError(problem) from error
        what = "Cannot open the dataset" if Path(name).is_dir() else "There is no file, folder or reachable Hub dataset"
        hint = "" if Path(name).is_dir() else nearest_path(Path(name))
        raise InputError(f"{what} {name}{'.' + hint if hint else ': ' + one_line(error)}") from error
    splits = {str(split): list(files) for split, files in data_files.items()}
    for file in (file for files in splits.values() for file in files):
        if format_of(file)[0] not in FORMATS:
            raise InputError(f"Cannot read {file}: it is not text, JSON, CSV or Parquet.")
    return splits
