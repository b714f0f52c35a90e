"""Pushing a run to the Hub: checkpoints in the background, and the final model at the end."""

import json
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from transformers import TrainingArguments

from ...errors import InputError
from ...hub.pushing import Repository, Upload, files_to_publish
from ...support.manifest import own_files
from ...support.model_files import weight_files
from ..callbacks.validation import is_of_one_source
from .keeping import step_of

logger = logging.getLogger(__name__)


class Uploads:
    """Pushes checkpoints and the final model according to the `hub_*` settings of `TrainingArguments`."""

    def __init__(self, args: TrainingArguments, is_adapter: bool) -> None:
        self._folder = Path(args.output_dir)
        self._always = args.hub_always_push
        name = args.hub_model_id or self._folder.resolve().name
        self.repository = Repository.open(name, private=args.hub_private_repo, revision=args.hub_revision)
        # An adapter cannot be loaded as a model until it is merged, so only the final model is pushed.
        self._strategy = "end" if is_adapter else args.hub_strategy
        self._thread = ThreadPoolExecutor(1)
        self._jobs: dict[Path, Future[None]] = {}

    @property
    def waiting(self) -> list[Path]:
        """The checkpoints whose upload has not finished, and which must not be deleted yet."""
        return [checkpoint for checkpoint, job in self._jobs.items() if not job.done()]

    def push_checkpoint(self, checkpoint: Path) -> None:
        if self._strategy != "end" and not weight_files(checkpoint):
            logger.warning("Sharded checkpoints cannot be loaded as models, so only the final model will be pushed.")
            self._strategy = "end"
        if self._strategy != "end" and (self._always or not self.waiting):
            self._jobs[checkpoint] = self._thread.submit(self._push_checkpoint, checkpoint)

    def wait(self, cancel: bool = False) -> None:
        self._thread.shutdown(cancel_futures=cancel)

    def push_model(self) -> None:
        try:
            self.repository.commit(files_to_publish(self._folder, self.repository.name), "Upload the model")
        except InputError as error:
            raise InputError(f"{error} The model is safe in {self._folder}: send it with `xpos-hf push`.") from error
        logger.info("Pushed to %s", self.repository.url)
        self.repository.say_how_to_open()

    def _push_checkpoint(self, checkpoint: Path) -> None:
        try:
            files = files_to_publish(self._folder, self.repository.name, checkpoint)
            if self._strategy in ("checkpoint", "all_checkpoints"):
                place = "last-checkpoint" if self._strategy == "checkpoint" else checkpoint.name
                files |= {f"{place}/{name}": content for name, content in _training_state(checkpoint).items()}
            self.repository.commit(files, f"Training in progress, step {step_of(checkpoint)}")
        except (InputError, OSError) as error:
            logger.warning("%s Training goes on.", error)


def _training_state(checkpoint: Path) -> Upload:
    """Return the files needed to resume, without the pickled arguments, local paths or names of sources."""
    files: Upload = {name: checkpoint / name for name in own_files(checkpoint) if name != "training_args.bin"}
    state = json.loads((checkpoint / "trainer_state.json").read_bytes())
    state["best_model_checkpoint"] = state["best_model_checkpoint"] and Path(state["best_model_checkpoint"]).name
    for entry in state["log_history"]:
        for name in [name for name in entry if is_of_one_source(name)]:
            del entry[name]
    return files | {"trainer_state.json": json.dumps(state, indent=2).encode()}
