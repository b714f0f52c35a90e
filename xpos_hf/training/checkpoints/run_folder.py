"""Identifying the run in an output folder, and deciding whether to start, resume or continue it.

While a process holds the folder's lock, the run is being set up or is running. Otherwise the run is stopped, and the
same command resumes it. A run is marked as finished only once its final model has been saved.
"""

import dataclasses
import filecmp
import json
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ...data.provenance import Trained
from ...errors import InputError
from ...support.folders import RUN_RECORD, UNFINISHED, require_unused, write_atomically
from ...support.manifest import MANIFEST, adopt, own_files, remove_files, write_manifest
from ..legacy import recipe_as_begun
from ..recipe.identity import essential, identity_of
from ..recipe.schema import Recipe
from . import keeping
from .changes import Change, Continuation, with_change

logger = logging.getLogger(__name__)

RUN_FORMAT = 6

_BASE = "the weights to start from"


class RunFolder:
    """A run's output folder.

    The constructor raises if this run may not use it. `base` is the checksum of the weights under a LoRA adapter, and
    `data` returns the data's checksum for a given version of the run format.
    """

    def __init__(
        self,
        path: Path,
        recipe: Recipe,
        data: Callable[[int], str],
        base: str | None,
        devices: int,
        overwrite: bool,
        continuation: Continuation | None = None,
    ) -> None:
        self.path = path
        self.resumes = False
        self.recipe = recipe
        self.base = base
        self.format = RUN_FORMAT
        self.checkpoint: Path | None = None
        self.changes: list[Change] = []
        self.trained_on: list[Trained] = []
        self._data = data
        self._devices = devices
        self._overwrite = overwrite
        self._goes_back = False
        if continuation is not None and not self._has_begun(continuation):
            self._continue(continuation)
        elif not (path / RUN_RECORD).is_file():
            require_unused(path, "Choose a new or empty folder: --overwrite replaces only an earlier run.")
        else:
            try:
                self._resume(_read_record(path))
            except InputError:
                if not overwrite or continuation is not None:
                    raise
        if self.recipe != recipe:
            logger.warning("The recipe has changed since this run began. The run keeps its own settings.")

    def _identity(self, recipe: Recipe, run_format: int) -> dict[str, Any]:
        devices = {} if recipe.training.get("tokens_per_step") else {"the number of devices": self._devices}
        base = {_BASE: self.base} if self.base else {}
        return identity_of(recipe) | {"the data": self._data(run_format)} | base | devices

    def _compare(self, record: dict[str, Any]) -> tuple[Recipe, dict[str, Any], dict[str, Any]]:
        """Return our recipe with the recorded run's legacy settings, its identity, and that run's identity."""
        recipe = recipe_as_begun(self.recipe, record["identity"], record["format"])
        ours = self._identity(recipe, record["format"])
        return recipe, ours, {_BASE: ours.get(_BASE)} | record["identity"]  # Early records lack the base's checksum.

    def _differences(self, record: dict[str, Any]) -> list[str]:
        _, ours, theirs = self._compare(record)
        return sorted(key for key in theirs | ours if theirs.get(key) != ours.get(key))

    def _resume(self, record: dict[str, Any]) -> None:
        if record["finished"]:
            further = f"To train it further, raise training.max_steps with --continue, or give --from {self.path} and "
            afresh = "To start afresh there, pass --overwrite."
            raise InputError(f"{self.path} holds a finished run. {further}another --output. {afresh}")
        if changed := self._differences(record):
            remedy = "To continue it with a new schedule, pass --continue. Otherwise choose another --output, "
            remedy += "or pass --overwrite to replace it."
            raise InputError(f"{self.path} holds another run, which differs in {', '.join(changed)}. {remedy}")
        self.recipe = self._compare(record)[0]
        self.resumes = True
        self.format = record["format"]
        self.checkpoint = keeping.last_whole_checkpoint(self.path)
        self.changes = record["changes"] if self.checkpoint else []

    def _has_begun(self, asked: Continuation) -> bool:
        """Whether this continuation changes nothing new, as when a job is requeued.

        The run then resumes from its last checkpoint, instead of going back again.
        """
        if not (self.path / RUN_RECORD).is_file() or keeping.last_whole_checkpoint(self.path) is None:
            return False
        record = _read_record(self.path)
        last = [Continuation(change.asked_for, change.skipped_batches) for change in record["changes"][-1:]]
        return asked in (*last, Continuation(None, 0)) and not self._differences(record)

    def _continue(self, asked: Continuation) -> None:
        self.checkpoint = asked.find_checkpoint(self.path)
        self.resumes = self._goes_back = self.checkpoint.parent.resolve() == self.path.resolve()
        if not self.resumes and not (self.path / RUN_RECORD).is_file():
            require_unused(self.path)
        elif not (self.resumes or self._overwrite) and _has_weights(self.path):
            raise InputError(f"{self.path} holds a run. Choose another --output, or pass --overwrite to replace it.")
        record = _read_record(self.checkpoint.parent)
        step = keeping.step_of(self.checkpoint)
        (self.recipe, ours, theirs) = self._compare(record)
        self.format = record["format"]
        keeps = self.resumes and not self._overwrite
        self.changes = with_change(record["changes"], theirs, ours, step, asked, keeps)

    def claim(self) -> None:
        """Remove an earlier run's files, or a stopped run's incomplete checkpoints. The user's own files stay."""
        if (self.path / RUN_RECORD).is_file():
            adopt(self.path)
        if self._goes_back:
            self._clear_what_came_later()
        for checkpoint in keeping.checkpoints_in(self.path):
            if not self.resumes or not keeping.is_whole(checkpoint):
                keeping.remove(checkpoint)
        if not self.resumes:
            remove_files(self.path, own_files(self.path))
        self._record(finished=False)
        if not self.resumes:
            write_manifest(self.path, {})
        if not self.resumes and self.checkpoint is not None:  # The other run may delete its own.
            keeping.copy(self.checkpoint, self.path / self.checkpoint.name)

    def _clear_what_came_later(self) -> None:
        """Move what was saved after the chosen checkpoint into a subfolder, which becomes a run of its own.

        With `overwrite`, it is deleted instead.
        """
        ours = [x for x in keeping.checkpoints_in(self.path) if (x / MANIFEST).exists()]
        # A checkpoint whose optimizer state the user removed goes too, since a resumed run would treat it as broken.
        later = [x for x in ours if keeping.step_of(x) > self.changes[-1].step or not keeping.is_whole(x)]
        if not later and not _read_record(self.path)["finished"]:
            return
        if self._overwrite:
            for checkpoint in later:
                keeping.remove(checkpoint)
            remove_files(self.path, own_files(self.path))
        else:
            aside = _copy_aside(self.path, [checkpoint.name for checkpoint in later])
            for checkpoint in later:
                checkpoint.rename(aside / checkpoint.name)
            remove_files(self.path, own_files(self.path))
            logger.info("What came after step %d is now in %s.", self.changes[-1].step, aside)
        write_manifest(self.path, {})

    def finish(self) -> None:
        self._record(finished=True)

    def _record(self, finished: bool) -> None:
        identity = self._identity(self.recipe, self.format)
        record = {"format": self.format, "finished": finished, "identity": identity, "trained_on": self.trained_on}
        record["changes"] = [dataclasses.asdict(change) for change in self.changes]
        write_atomically(self.path / RUN_RECORD, json.dumps(record, indent=2))


def is_finished(path: Path, recipe: Recipe) -> bool:
    """Whether the folder holds a finished run of this recipe."""
    if not (path / RUN_RECORD).is_file():
        return False
    record = _read_record(path)
    settings = {key: value for key, value in record["identity"].items() if not key.startswith("the ")}
    return record["finished"] and settings == identity_of(recipe)


def _copy_aside(folder: Path, checkpoints: list[str]) -> Path:
    """Copy the run's own files into a new subfolder, atomically. A copy left by an interrupted attempt is reused."""
    names = [RUN_RECORD, *own_files(folder)]
    asides = (folder / f"before-change-{number}" for number in count(1))
    while os.path.lexists(aside := next(asides)):
        is_same = filecmp.cmpfiles(folder, aside, names, shallow=False)[0] == names
        if is_same and not any((aside / name).exists() for name in checkpoints):
            return aside
    draft = folder / f"{UNFINISHED}aside"
    for name in (*names, MANIFEST):
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Not every disk has hard links.
            os.link(folder / name, draft / name)
        if not (draft / name).exists():
            shutil.copy(folder / name, draft / name)
    return draft.rename(aside)


def _has_weights(path: Path) -> bool:
    return _read_record(path)["finished"] or keeping.last_whole_checkpoint(path) is not None


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads((path / RUN_RECORD).read_text(encoding="utf-8"))
        if record["format"] <= RUN_FORMAT:
            identity = essential(record["identity"])  # Earlier releases recorded more.
            changes = [Change(**change) for change in record.get("changes", ())]
            return {key: record[key] for key in ("format", "finished")} | {"identity": identity, "changes": changes}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path / RUN_RECORD} is damaged. Choose another --output, or pass --overwrite.") from None
    raise InputError(f"{path} was written by a newer xpos-hf. Upgrade to resume it.")
