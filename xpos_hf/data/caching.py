"""Building datasets once in the cache of `datasets`, even when several processes ask for them at the same time."""

import hashlib
import json
import logging
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError
from filelock import FileLock

from ..support.folders import write_atomically, writing_to
from ..support.terminal import console, progress_bar

# This version is hashed into the identity of every unfinished run. Changing it would stop those runs from resuming.
_VERSION = 1

_BLOCK = 1 << 20


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *values], default=str).encode()).hexdigest()[:24]


def checksum_of(files: Iterable[str]) -> str:
    """Return a checksum of the files' contents, which stays the same when they are moved or copied.

    For a file above a gigabyte, it covers only evenly spaced blocks.
    """
    return digest([_summary(file, state_of(file)) if os.path.isfile(file) else file for file in files])


def state_of(file: str) -> tuple[Path, int, int]:
    """Return a file's path, size and change time, which differ whenever its contents may have changed."""
    status = os.stat(file)
    return Path(file).resolve(), status.st_size, status.st_ctime_ns


@lru_cache(1 << 17)
def _summary(file: str, state: tuple[Path, int, int]) -> tuple[int, int]:
    size = state[1]
    checksum = 0
    with open(file, "rb") as stream:
        for start in range(0, size, max(_BLOCK, size // 1024)):
            stream.seek(start)
            checksum = zlib.crc32(stream.read(_BLOCK), checksum)
    return size, checksum


def fingerprint_of(documents: Any) -> str:
    """Return the documents' cache key. Documents without a fingerprint get a random one, and so are never reused."""
    of_a_dataset = getattr(documents, "_fingerprint", None)
    return getattr(documents, "fingerprint", None) or of_a_dataset or uuid.uuid4().hex


def cache_folder(fingerprint: str) -> Path:
    folder = Path(datasets.config.HF_DATASETS_CACHE, "xpos_hf", fingerprint)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached_dataset(
    rows: Callable[[], Iterator[Any]], features: datasets.Features, fingerprint: str, rows_per_write: int
) -> datasets.Dataset:
    """Build a dataset from `rows`, or load it from the cache.

    Messages that were logged while it was built, such as counts of skipped rows, are logged again when it is loaded.
    """
    folder = cache_folder(fingerprint)
    logger = logging.getLogger(__package__)
    remarks = BufferingHandler(10**6)
    record = folder / "remarks.json"

    def tracked_rows() -> Iterator[Any]:
        with progress_bar(console.is_terminal, transient=True) as bar:
            yield from bar.track(rows(), description="Writing rows")

    remedy = "Free disk space, or set HF_DATASETS_CACHE to a folder on another disk, or use --streaming."
    with writing_to(folder.parent, remedy), FileLock(folder / "building.lock"), _without_stock_bar():
        logger.addHandler(remarks)
        try:
            dataset = datasets.Dataset.from_generator(
                tracked_rows, features, str(folder), fingerprint=fingerprint, writer_batch_size=rows_per_write
            )
        except DatasetGenerationError as error:
            raise (error.__cause__ or error) from None
        finally:
            logger.removeHandler(remarks)
        if not logger.hasHandlers():  # Our handler suppressed Python's default printing of warnings.
            for entry in remarks.buffer:
                logger.handle(entry)
        if record.exists() and not remarks.buffer:
            for level, message in json.loads(record.read_text(encoding="utf-8")):
                logger.log(level, "%s", message)
        else:
            write_atomically(record, json.dumps([(entry.levelno, entry.getMessage()) for entry in remarks.buffer]))
    return dataset


@contextmanager
def _without_stock_bar() -> Iterator[None]:
    """Hide the progress bar of `datasets`, which calls every dataset a train split and garbles our messages."""
    was_shown = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if was_shown:
            datasets.enable_progress_bars()
