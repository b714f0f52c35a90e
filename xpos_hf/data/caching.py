"""Datasets that are built once, in the cache of `datasets`, however many processes ask for them."""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError
from filelock import FileLock

from ..support.folders import write_atomically
from ..support.terminal import console, progress_bar

# Change this when the same files and options would give other rows.
_VERSION = 1


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *values], default=str).encode()).hexdigest()[:24]


def fingerprint_of(documents: Any) -> str:
    """Documents that cannot say whether they have changed never match the cache."""
    of_a_dataset = getattr(documents, "_fingerprint", None)
    return getattr(documents, "fingerprint", None) or of_a_dataset or uuid.uuid4().hex


def cached_dataset(
    rows: Callable[[], Iterator[Any]], features: datasets.Features, fingerprint: str, rows_per_write: int
) -> datasets.Dataset:
    """What was logged while the rows were made, such as counts of skipped rows, is logged again on later calls."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "xpos_hf", fingerprint)
    folder.mkdir(parents=True, exist_ok=True)
    logger, remarks, record = logging.getLogger(__package__), BufferingHandler(10**6), folder / "remarks.json"

    def tracked_rows() -> Iterator[Any]:
        with progress_bar(console.is_terminal, transient=True) as bar:
            yield from bar.track(rows(), description="Writing rows")

    with FileLock(folder / "building.lock"), _without_stock_bar():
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
