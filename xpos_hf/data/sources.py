"""Which files a source stands for: a file, a folder, a glob or a Hub dataset, and its splits."""

import logging
import os
import re
from pathlib import Path, PurePath

from datasets import load_dataset_builder

from ..errors import InputError, one_line
from ..support.loading import nearest_path
from .files import SPLIT_ALIASES, files_in, files_matching, split_of

logger = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "xz", ".zst": "zstd", ".zstd": "zstd"}
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")

_UNREADABLE = (".zip", ".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".epub")
_METADATA = re.compile(r"(readme|licen[cs]e|citation)(\.txt|\.md|\.rst)?|(dataset_infos?|dataset_dict|state)\.json")


def format_of(file: str) -> tuple[str, str | None]:
    """The suffix that names the format, and the compression."""
    path = PurePath(file.lower())
    if path.name.endswith(".parquet.gzip"):  # pandas's name for a Parquet file with compression inside.
        return ".parquet", None
    compression = COMPRESSIONS.get(path.suffix)
    return (path.with_suffix("") if compression else path).suffix, compression


def find_splits(source: str, config: str | None) -> dict[str, list[str]]:
    """The files of each split. A source that names no splits is all "train".

    `datasets.data_files` would silently drop the files that name no split, such as all notes beside a `test.md`.
    """
    path = Path(source).expanduser()
    if path.is_dir() and (config is not None or _declares_configs(path)):
        return _dataset_splits(str(path), config)
    if path.is_dir():
        return _by_split(_readable_files(path), path)
    if path.is_file():
        files = [path]
    elif any(character in source for character in "*?["):
        files = _without_metadata(files_matching(path))
        if not files:
            raise InputError(f"No file matches {source}.")
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and format_of(source)[0] not in TEXT_SUFFIXES + ROW_SUFFIXES:
        return _dataset_splits(source, config)
    else:
        raise InputError(f"There is no file or folder {source}.{nearest_path(path)}")

    if config is not None:
        raise InputError(f"Only a dataset has configs, and {source} is none. Leave out --config.")
    for file in files:
        if format_of(file.name)[0] in _UNREADABLE:
            raise InputError(f"Cannot read {file}. Unpack it, or save it as text, JSON, CSV or Parquet.")
    return _by_split(files, Path(os.path.commonpath([file.parent for file in files])))


def choose_split(splits: dict[str, list[str]], name: str | None, source: str, option: str) -> str:
    if name is None and len(splits) == 1:
        return next(iter(splits))
    wanted = "train" if name is None else name
    for spelling in (wanted, SPLIT_ALIASES.get(wanted.lower(), wanted.lower())):
        if spelling in splits:
            return spelling
    raise InputError(f"{source} has no split {wanted!r}. Choose with {option} from: {', '.join(splits)}.")


def _readable_files(folder: Path) -> list[Path]:
    found = files_in(folder)
    files = sorted(file for file in found if format_of(file.name)[0] in TEXT_SUFFIXES + ROW_SUFFIXES)
    if all(_METADATA.fullmatch(file.name.lower()) for file in files) and (ids := _flat_files(found)):
        return ids
    if not files:
        suffixes = ", ".join(TEXT_SUFFIXES + ROW_SUFFIXES)
        raise InputError(f"{folder} holds no file ending in {suffixes}. To read others as plain text, give a glob.")
    if others := sorted(set(found) - set(files)):
        logger.warning("Left out %d file(s) of other types, such as %s.", len(others), others[0])
    return _without_metadata(files)


def _flat_files(files: list[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() == ".bin"]


def _without_metadata(files: list[Path]) -> list[Path]:
    """Beside tables or splits, a README or a licence describes the data. Among other text files, it is one of them."""
    data = [file for file in files if not _METADATA.fullmatch(file.name.lower())]
    if not data or len(data) == len(files):
        return files
    root = Path(os.path.commonpath([file.parent for file in files]))
    splits = {split_of(file, root) for file in data}
    if not all(format_of(file.name)[0] in ROW_SUFFIXES for file in data) and (None in splits or "train" not in splits):
        return files
    names = sorted({file.name for file in set(files) - set(data)})
    logger.warning("Left out as a description of the data: %s.", ", ".join(names))
    return data


def _by_split(files: list[Path], root: Path) -> dict[str, list[str]]:
    """Names count as splits only if every file has one, so that `test.md` among other notes stays in the corpus."""
    splits: dict[str, list[str]] = {}
    for file in files:
        splits.setdefault(split_of(file, root) or "", []).append(str(file))
    if "" in splits and "train" in splits and len(splits) > 2:
        logger.warning(
            "Reading all splits as one, since %s belongs to none. Move it to keep them apart.", splits[""][0]
        )
    splits = {"train": [str(file) for file in files]} if "" in splits else splits
    # A link leads to a file that may also be there under its own name.
    return {name: list({os.path.realpath(file): file for file in files}.values()) for name, files in splits.items()}


def _declares_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and re.match(rb"---\r?\n(?:(?!---).*\n)*?configs:", card.read_bytes()) is not None


def _dataset_splits(name: str, config: str | None) -> dict[str, list[str]]:
    """`datasets` finds the files, but does not read them: its CSV and JSON loaders turn "007" into 7."""
    try:
        data_files = load_dataset_builder(name, config).config.data_files
    except Exception as error:  # The Hub, the network and the card each have errors of their own.
        what = "Cannot open the dataset" if Path(name).is_dir() else "There is no file, folder or reachable Hub dataset"
        hint = "" if Path(name).is_dir() else nearest_path(Path(name))
        raise InputError(f"{what} {name}{'.' + hint if hint else ': ' + one_line(error)}") from error
    splits = {str(split): list(files) for split, files in data_files.items()}
    for file in (file for files in splits.values() for file in files):
        if format_of(file)[0] not in TEXT_SUFFIXES + ROW_SUFFIXES:
            raise InputError(f"Cannot read {file}: it is not text, JSON, CSV or Parquet.")
    return splits
