"""Datasets that are built once, in the cache of `datasets`, however many processes ask for them."""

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

# It is part of every unfinished run's identity, so it must stay.
_VERSION = 1

_BLOCK = 1 << 20


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *values], default=str).encode()).hexdigest()[:24]


def checksum_of(files: Iterable[str]) -> str:
    """Survives moving or copying the files. Of one above a gigabyte, it covers evenly spaced blocks."""
    return digest([_summary(file, state_of(file)) if os.path.isfile(file) else file for file in files])


def state_of(file: str) -> tuple[Path, int, int]:
    """It changes whenever the file may have."""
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
    """Documents that cannot say whether they have changed never match the cache."""
    of_a_dataset = getattr(documents, "_fingerprint", None)
    return getattr(documents, "fingerprint", None) or of_a_dataset or uuid.uuid4().hex


def cache_folder(fingerprint: str) -> Path:
    folder = Path(datasets.config.HF_DATASETS_CACHE, "xpos_hf", fingerprint)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached_dataset(
    rows: Callable[[], Iterator[Any]], features: datasets.Features, fingerprint: str, rows_per_write: int
) -> datasets.Dataset:
    """What was logged while the rows were made, such as counts of skipped rows, is logged again on later calls."""
    folder = cache_folder(fingerprint)
    logger = logging.getLogger(__package__)
    remarks = BufferingHandler(10**6)
    record = folder / "remarks.json"

    def tracked_rows() -> Iterator[Any]:
        with progress_bar(console.is_terminal, transient=True) as bar:
            yield from bar.track(rows(), description="Writing rows")

    remedy = "Make room, or set HF_DATASETS_CACHE to a folder on another disk, or use --streaming."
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
        if not logger.hasHandlers():  # Ours kept Python from printing warnings as it would have.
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
    """It calls every dataset a train split, and runs into our messages."""
    was_shown = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if was_shown:
            datasets.enable_progress_bars()
