"""A run's folder: whose it is, whether it has finished, and which checkpoints are whole."""

import dataclasses
import json
import re
import shutil
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..support.folders import RUN_RECORD, model_files, require_unused, write_atomically
from .recipe import Recipe

_MANIFEST = "_manifest.json"
_FORMAT = 1

# Settings that cannot change the weights, and so may change when a run is resumed.
_INCIDENTAL = (
    *("card.", "data.validation_tokens", "training.hub_", "training.push_to_hub", "training.report_to"),
    *("training.log", "training.save_", "training.eval_", "training.disable_tqdm", "training.run_name"),
    *("training.per_device_eval_batch_size", "training.ddp_timeout"),
)


class RunFolder:
    def __init__(self, path: Path, recipe: Recipe, data: str, devices: int, overwrite: bool) -> None:
        """Refuses a folder that this run may not use."""
        self.path, self.resumes = path, False
        self._identity = _identity_of(recipe) | {"the data": data, "the number of devices": devices}
        if not (path / RUN_RECORD).is_file():
            require_unused(path)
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
            raise InputError(f"{self.path} holds a finished run. {remedy}")
        theirs, ours = record["identity"], self._identity
        if changed := sorted(key for key in theirs.keys() | ours.keys() if theirs.get(key) != ours.get(key)):
            raise InputError(f"{self.path} holds another run, which differs in {', '.join(changed)}. {remedy}")

    def claim(self) -> None:
        """Clear away what an earlier run wrote, or what a stopped one left broken. The user's own files stay."""
        self.path.mkdir(parents=True, exist_ok=True)
        for checkpoint in _checkpoints(self.path):
            # Trainer would count a broken one among those to keep, and delete whole ones instead.
            if not self.resumes or not _is_whole(checkpoint):
                shutil.rmtree(checkpoint)
        if not self.resumes:
            shutil.rmtree(self.path / "adapter", ignore_errors=True)
            for file in model_files(self.path):
                file.unlink()
        self._record(finished=False)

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


def seal(checkpoint: Path) -> None:
    """List a checkpoint's files, once every process has written its part."""
    files = (file for file in checkpoint.rglob("*") if file.is_file() and file.name != _MANIFEST)
    sizes = {file.relative_to(checkpoint).as_posix(): file.stat().st_size for file in files}
    write_atomically(checkpoint / _MANIFEST, json.dumps(sizes))


def _is_whole(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / _MANIFEST).read_text(encoding="utf-8"))
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, json.JSONDecodeError):
        return False


def _checkpoints(folder: Path) -> list[Path]:
    found = [entry for entry in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", entry.name)]
    return sorted(found, key=lambda entry: int(entry.name.split("-")[1]))


def last_whole_checkpoint(folder: Path) -> Path | None:
    return next(filter(_is_whole, reversed(_checkpoints(folder))), None)
