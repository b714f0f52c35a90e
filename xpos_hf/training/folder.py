"""Which run a folder holds, and where that run stands.

While a process has the folder's lock, the run is being set up or running. Without the lock it is stopped, and the same
command resumes it, until the model of its last step is saved: only that marks it as finished.
"""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..support.folders import RUN_RECORD, require_unused, write_atomically
from ..support.manifest import adopt, own_files, remove_files, write_manifest
from . import checkpoints
from .adamw import FORMAT_1_SETTINGS
from .recipe import Recipe, load_recipe, set_or_remove, settings_of

logger = logging.getLogger(__name__)

# Format 1 streamed files in their order, and its shipped recipes used AdamW. A run keeps the format that it began in.
_FORMAT = 2
_BASE = "the weights to start from"

# Settings that change the weights by rounding at most, and so may change when a run is resumed.
_INCIDENTAL = (
    *("card.", "data.validation_tokens", "training.hub_", "training.push_to_hub", "training.report_to"),
    *("training.log", "training.save_", "training.eval_", "training.disable_tqdm", "training.run_name"),
    *("training.per_device_eval_batch_size", "training.project", "training.trackio_", "training.debug"),
    *("training.dataloader_num_workers", "training.dataloader_p", "training.dataloader_multiprocessing_context"),
    *("training.activation_checkpointing", "training.gradient_checkpointing", "training.torch_", "training.ddp_"),
    *("training.skip_memory_metrics", "training.enable_jit_checkpoint", "model.attn_implementation"),
    "data.sources",  # "The data" covers those.
)


class RunFolder:
    def __init__(self, path: Path, recipe: Recipe, data: str, base: str | None, devices: int, overwrite: bool) -> None:
        """Refuses a folder that this run may not use. `data` and `base` are checksums."""
        self.path, self.resumes, self.recipe, self.format = path, False, recipe, _FORMAT
        self._inputs = {"the data": data} | ({_BASE: base} if base else {})
        self._devices = devices
        if not (path / RUN_RECORD).is_file():
            require_unused(path, "Choose a new or empty folder: --overwrite replaces only an earlier run.")
            return
        try:
            record = _read_record(path)
            begun = _as_begun(recipe, record["identity"]) if record["format"] == 1 else recipe
            self._check_resumable(record, begun)
        except InputError:
            if not overwrite:
                raise
        else:
            self.resumes, self.recipe, self.format = True, begun, record["format"]
            if begun != recipe:
                logger.warning("The recipe has changed since this run began. The run keeps its own settings.")

    def _identity(self, recipe: Recipe) -> dict[str, Any]:
        devices = {} if recipe.training.get("tokens_per_step") else {"the number of devices": self._devices}
        return _identity_of(recipe) | self._inputs | devices

    def _check_resumable(self, record: dict[str, Any], recipe: Recipe) -> None:
        remedy = "Choose another --output, or pass --overwrite to replace it."
        if record["format"] > _FORMAT:
            raise InputError(f"{self.path} was written by a newer xpos-hf. Upgrade to resume it.")
        if record["finished"]:
            further = f"To train its model further, give --from {self.path} and another --output."
            raise InputError(f"{self.path} holds a finished run. {further} To start afresh there, pass --overwrite.")
        ours = self._identity(recipe)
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
        record = {"format": self.format, "finished": finished, "identity": self._identity(self.recipe)}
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
        identity = _essential(record["identity"])  # Earlier releases recorded more.
        return {"format": record["format"], "finished": record["finished"], "identity": identity}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path / RUN_RECORD} is damaged. Choose another --output, or pass --overwrite.") from None


def _as_begun(recipe: Recipe, identity: dict[str, Any]) -> Recipe:
    """Put a shipped recipe's earlier settings back, where `recipe` has today's and the run had those."""
    ours, changed = _identity_of(recipe), set().union(*FORMAT_1_SETTINGS.values())
    for name, earlier in FORMAT_1_SETTINGS.items():
        begun, today = copy.deepcopy(recipe), _identity_of(load_recipe(name))
        for key, value in earlier.items():
            if ours.get(key) == today.get(key) and identity.get(key) == value:
                set_or_remove(begun, key, value)
        if all(_identity_of(begun).get(key) == identity.get(key) for key in changed):
            return begun
    return recipe


def _identity_of(recipe: Recipe) -> dict[str, Any]:
    settings = settings_of(recipe)
    if settings.get("training.tokens_per_step"):  # It then only says how much of a step a device takes at once.
        settings.pop("training.per_device_train_batch_size", None)
    return _essential(settings)


def _essential(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(_INCIDENTAL)}
