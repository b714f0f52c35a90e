"""Reading the files and folders that a user adds to a chat."""

import logging
import mimetypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import IO

from ..errors import InputError
from ..support.loading import StrPath, nearest_path
from ..text.extraction import EXTRACTORS, HOLDS_NUL, UNREADABLE, FileText, extract

logger = logging.getLogger(__name__)

# About six times the length of War and Peace.
MAX_TEXT_BYTES = 20_000_000

MAX_FOLDER_FILES = 20_000
MAX_FOLDER_CHARACTERS = 100_000_000

_NOT_THE_USERS = (".", "~$", "__pycache__", "__MACOSX", "node_modules")
_FILES_NAMED = 5


def text_of_file(path: Path, encoding: str) -> FileText:
    """Read the text of one file. The path `-` means standard input."""
    suffix = path.suffix.lower()
    name = "Standard input" if str(path) == "-" else path
    if suffix in UNREADABLE:
        raise InputError(f"Cannot read {name}. Unpack it, or save it as text, PDF, .docx, EPUB or HTML.")
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            found = extract(file, suffix, encoding) if suffix in EXTRACTORS else _plain(file, encoding)
    except (UnicodeError, LookupError):
        raise InputError(f"Cannot read {name} as {encoding.upper()}. Name its encoding with --encoding.") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if found.scanned_pages:
        logger.warning(
            "%d page(s) of %s are pictures with little or no text, and were not read.", found.scanned_pages, name
        )
    return found


def _plain(file: IO[bytes], encoding: str) -> FileText:
    if len(data := file.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_TEXT_BYTES // 10**6} MB.")
    if data.startswith((b"%PDF-", b"PK\3\4", b"{\\rtf")):
        raise InputError("it is a PDF, rich text or an archive. Give it as a file with its own suffix, such as .pdf.")
    if "\0" in (text := data.decode(encoding)):
        raise InputError(HOLDS_NUL)
    return FileText(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def read_files(paths: list[StrPath], encoding: str, longest: int) -> list[tuple[str, FileText]]:
    """Return the name and text of each file, with folders expanded.

    Inside a folder, a file that is unreadable or has more than `longest` characters is skipped with a warning.
    """
    files: list[tuple[str, FileText]] = []
    for path in require_existing(paths):
        files += _read_folder(path, encoding, longest) if path.is_dir() else [(str(path), text_of_file(path, encoding))]
    return files


def require_existing(paths: Sequence[StrPath]) -> list[Path]:
    expanded = [Path(os.path.expanduser(path)) for path in paths]
    for path in expanded:
        if not path.exists() and str(path) != "-":
            raise InputError(f"There is no file or folder {path}.{nearest_path(path)}")
    return expanded


def _read_folder(folder: Path, encoding: str, longest: int) -> list[tuple[str, FileText]]:
    if len(paths := list(islice(_walk(folder), MAX_FOLDER_FILES + 1))) > MAX_FOLDER_FILES:
        raise InputError(f"{folder} holds more than {MAX_FOLDER_FILES:,} files. Give a subfolder, or fewer files.")
    files = []
    problems = []
    characters = 0
    for path in paths:
        try:
            if len((found := text_of_file(path, encoding)).text) > longest:
                problems.append(f"{path}: it is longer than the limit of {longest:,} characters. Split it.")
            elif found.text.strip():
                files.append((str(path), found))
                characters += len(found.text)
        except (InputError, OSError) as error:
            problems.append(str(error))
        if characters > MAX_FOLDER_CHARACTERS:
            raise InputError(f"{folder} holds more than {MAX_FOLDER_CHARACTERS:,} characters. Give fewer files.")
    if not files:
        raise InputError(" ".join([f"There is no text in {folder}.", *problems[:1]]))
    for problem in problems[:_FILES_NAMED]:
        logger.warning("Left out a file. %s", problem)
    if problems[_FILES_NAMED:]:
        logger.warning("Left out %d more file(s) of %s.", len(problems) - _FILES_NAMED, folder)
    return files


def _walk(folder: Path) -> Iterator[Path]:
    """Yield a folder's files, except images, sound and video. Links to folders are not followed."""
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(_NOT_THE_USERS))
        for name in sorted(names):
            kind = mimetypes.guess_type(name)[0] or ""
            is_media = kind.startswith(("image/", "audio/", "video/")) and not name.endswith(".ts")  # TypeScript.
            if not name.startswith(_NOT_THE_USERS) and not is_media and Path(root, name).is_file():
                yield Path(root, name)
