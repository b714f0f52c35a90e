"""`train --continue`: continuing from a chosen checkpoint with a new schedule, or after skipping some batches."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from ...errors import InputError
from ...support.folders import RUN_RECORD
from .keeping import checkpoints_in, is_whole, last_whole_checkpoint, step_of

logger = logging.getLogger(__name__)

_SCHEDULE = (
    "learning_rate",
    "max_steps",
    "num_train_epochs",
    "warmup_steps",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
)
_CHANGEABLE = [f"training.{name}" for name in (*_SCHEDULE, "max_grad_norm")]
_STATEFUL = (
    "--continue can change the learning rate schedule only if it is one of Trainer's and is a function of the step. "
    "Schedules that keep a state, such as reduce_lr_on_plateau or DeepSpeed's, cannot be changed."
)


@dataclass(frozen=True)
class Continuation:
    """A request to continue a run. `checkpoint` is a step or a path, or `None` for the last checkpoint."""

    checkpoint: str | None
    skipped_batches: int

    def find_checkpoint(self, output: Path) -> Path:
        if self.checkpoint is None:
            chosen = last_whole_checkpoint(output)
        elif (step := self.checkpoint.removeprefix("checkpoint-").rstrip("/")).isdecimal():
            chosen = output / f"checkpoint-{int(step)}"
        else:
            chosen = Path(os.path.abspath(os.path.expanduser(self.checkpoint)))
        folder = chosen.parent if chosen else output
        if not (folder / RUN_RECORD).is_file():
            raise InputError(f"{folder} holds no run to continue.")
        whole = list(filter(is_whole, checkpoints_in(folder)))
        if chosen is None or chosen not in whole:
            steps = ", ".join(str(step_of(checkpoint)) for checkpoint in whole) or "none"
            raise InputError(
                f"{chosen or 'There'} {'is not a' if chosen else 'is no'} complete checkpoint to continue from. "
                f"Steps with a complete checkpoint in {folder}: {steps}."
            )
        return chosen


@dataclass(frozen=True)
class Change:
    """A change that was made to a run after `step`.

    `settings` has each changed setting's old and new value, where `None` stands for Trainer's default.
    """

    step: int
    date: str
    settings: dict[str, list[Any]]
    skipped_batches: int
    asked_for: str | None  # The checkpoint as the user named it, used to recognize a repeat of the same command.
    keeps_checkpoints: bool  # Whether the checkpoints up to `step` are exempt from rotation.

    def describe(self) -> str:
        def shown(value: Any) -> str:
            return "the default" if value is None else value if isinstance(value, str) else json.dumps(value)

        parts = [f"{key.split('.')[1]} from {shown(old)} to {shown(new)}" for key, (old, new) in self.settings.items()]
        parts += [f"skipped {self.skipped_batches:,} batch(es)"] * bool(self.skipped_batches)
        return "; ".join(parts) or "went back to this step"


def with_change(
    changes: Sequence[Change], theirs: dict[str, Any], ours: dict[str, Any], step: int, asked: Continuation, keeps: bool
) -> list[Change]:
    """Return a run's list of changes after its identity changes from `theirs` to `ours`.

    Earlier changes that were made at or after `step` are undone.
    """
    for change in reversed(changes):
        theirs = theirs | {key: old for key, (old, _) in change.settings.items() if change.step >= step}
    settings = {key: [theirs.get(key), ours.get(key)] for key in theirs | ours if theirs.get(key) != ours.get(key)}
    if others := sorted(settings.keys() - set(_CHANGEABLE)):
        raise InputError(
            f"--continue cannot change {', '.join(others)}. It can change only {', '.join(_CHANGEABLE)}. "
            "Repeat the run's original command with only those changed, or start a new run from its weights with "
            "--from."
        )
    if {"reduce_lr_on_plateau", "greedy"} & set(settings.get("training.lr_scheduler_type", ())):
        raise InputError(_STATEFUL)
    new = Change(step, date.today().isoformat(), settings, asked.skipped_batches, asked.checkpoint, keeps)
    return [*(change for change in changes if change.step < step), new]


class Rescheduling(TrainerCallback):
    """Applies a changed schedule on resuming, since Trainer restores the old learning rate with the optimizer."""

    def __init__(self, changes: Sequence[Change]) -> None:
        names = ((change.step, key.removeprefix("training.")) for change in changes for key in change.settings)
        self._steps = {step for step, name in names if name in _SCHEDULE}

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **kwargs: Any) -> None:
        if state.global_step not in self._steps:
            return
        scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)  # DeepSpeed's may be wrapped.
        if not isinstance(scheduler, LambdaLR):
            raise InputError(_STATEFUL)
        before = scheduler.get_last_lr()[0]
        scheduler.base_lrs = [args.learning_rate] * len(scheduler.base_lrs)
        scheduler.last_epoch -= 1
        scheduler.step()
        logger.info("The learning rate goes from %.3g to %.3g.", before, scheduler.get_last_lr()[0])
