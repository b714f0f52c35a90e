"""Which run a folder holds, and where that run stands.

While a process has the folder's lock, the run is being set up or running. Without the lock it is stopped, and the same
command resumes it, until the model of its last step is saved: only that marks it as finished.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..support.folders import RUN_RECORD, require_unused, write_atomically
from ..support.manifest import adopt, own_files, remove_files, write_manifest
from . import checkpoints
from .recipe import Recipe

_FORMAT = 1
_BASE = "the weights to start from"

# Settings that cannot change the weights, and so may change when a run is resumed.
_INCIDENTAL = (
    *("card.", "data.validation_tokens", "training.hub_", "training.push_to_hub", "training.report_to"),
    *("training.log", "training.save_", "training.eval_", "training.disable_tqdm", "training.run_name"),
    *("training.per_device_eval_batch_size", "training.ddp_timeout"),
)


class RunFolder:
    def __init__(self, path: Path, recipe: Recipe, data: str, base: str | None, devices: int, overwrite: bool) -> None:
        """Refuses a folder that this run may not use. `data` and `base` are checksums."""
        self.path, self.resumes = path, False
        self._identity = _identity_of(recipe) | {"the data": data, "the number of devices": devices}
        self._identity |= {_BASE: base} if base else {}
        if not (path / RUN_RECORD).is_file():
            require_unused(path, "Choose a new or empty folder: --overwrite replaces only an earlier run.")
            return
        try:
            self._check_resumable(_read_record(path))
            self.resumes = True
        except InputError:
            if not overwrite:
                raise

    def _check_resumable(self, record: dict[str, Any]) -> None:
        remedy = "Choose another --output, or pass --overwrite to replace it."
        if record["format"] > _FORMAT:
            raise InputError(f"{self.path} was written by a newer xpos-hf. Upgrade to resume it.")
        if record["finished"]:
            further = f"To train its model further, give --from {self.path} and another --output."
            raise InputError(f"{self.path} holds a finished run. {further} To start afresh there, pass --overwrite.")
        ours = self._identity
        theirs = {_BASE: ours.get(_BASE)} | record["identity"]  # The first records did not hold it.
        if changed := sorted(key for key in theirs.keys() | ours.keys() if theirs.get(key) != ours.get(key)):
            raise InputError(f"{self.path} holds another run, which differs in {', '.join(changed)}. {remedy}")

    def claim(self) -> None:
        """Clear away what an earlier run wrote, or what a stopped one left broken. The user's own files stay."""
        if (self.path / RUN_RECORD).is_file():
            adopt(self.path)
        for checkpoint in checkpoints.checkpoints_in(self.path):
            if not self.resumes or not checkpoints.is_whole(checkpoint):
                checkpoints.remove(checkpoint)
        if not self.resumes:
            remove_files(self.path, own_files(self.path))
        self._record(finished=False)
        if not self.resumes:
            write_manifest(self.path, {})

    def finish(self) -> None:
        self._record(finished=True)

    def _record(self, finished: bool) -> None:
        record = {"format": _FORMAT, "finished": finished, "identity": self._identity}
        write_atomically(self.path / RUN_RECORD, json.dumps(record, indent=2))


def is_finished(path: Path, recipe: Recipe) -> bool:
    """Whether the folder holds a finished run of this recipe."""
    if not (path / RUN_RECORD).is_file():
        return False
    record = _read_record(path)
    settings = {key: value for key, value in record["identity"].items() if not key.startswith("the ")}
    return record["finished"] and settings == _identity_of(recipe)


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads((path / RUN_RECORD).read_text(encoding="utf-8"))
        return {key: record[key] for key in ("format", "finished", "identity")}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path / RUN_RECORD} is damaged. Choose another --output, or pass --overwrite.") from None


def _identity_of(recipe: Recipe) -> dict[str, Any]:
    """Only what differs from the defaults, so that a setting added later does not strand an unfinished run."""
    settings: dict[str, Any] = {"start_from": recipe.start_from}
    defaults = dataclasses.asdict(Recipe())
    for section, values in dataclasses.asdict(recipe).items():
        if isinstance(values, dict):
            settings |= {f"{section}.{key}": v for key, v in values.items() if v != defaults[section].get(key)}
    return {key: value for key, value in settings.items() if not key.startswith(_INCIDENTAL)}
