"""Estimating how long a run would take, by timing a few real steps whose results are discarded."""

import math
import time
from statistics import median
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import IntervalStrategy, TrainerCallback, TrainingArguments
from transformers.trainer_utils import SaveStrategy

from .plan import RunPlan

# The first step is slower than the rest, and is not counted.
_MOST_STEPS = 12
_ENOUGH_SECONDS = 20


class Stopwatch(TrainerCallback):
    """Times steps of one micro-batch each, since a full step could take hours. The optimizer is timed separately."""

    def __init__(self, plan: RunPlan, steps_done: int) -> None:
        args = plan.args
        self._steps = plan.steps - steps_done
        self._batches = (plan.work(plan.steps) - plan.work(steps_done)) * args.gradient_accumulation_steps
        every = plan.steps_per_epoch if args.eval_strategy == "epoch" else plan.steps
        if args.eval_strategy == "steps":
            every = args.eval_steps if args.eval_steps >= 1 else math.ceil(args.eval_steps * plan.steps)
        batches = len(plan.mixture.validation_rows) / (args.per_device_train_batch_size * args.world_size)
        self._validation_batches = math.ceil(self._steps / every) * batches / 3  # Validation has no backward pass.
        self._ticks: list[float] = []

    @staticmethod
    def silence(args: TrainingArguments, scratch: str) -> None:
        """Change `args` so that the run only takes a few steps, without logging, validating or saving."""
        args.output_dir = scratch
        args.gradient_accumulation_steps = 1
        args.report_to = []
        args.eval_strategy = args.logging_strategy = IntervalStrategy.NO
        args.save_strategy = SaveStrategy.NO
        args.max_steps = _MOST_STEPS
        args.eval_on_start = args.load_best_model_at_end = args.logging_first_step = False

    def on_step_begin(self, args: Any, *_: Any, **kwargs: Any) -> None:
        if not self._ticks:
            self._tick(args)

    def on_pre_optimizer_step(self, args: Any, *_: Any, **kwargs: Any) -> None:
        self._tick(args)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tick(args)
        if state.global_step > 1 and any(gather_object([self._ticks[-1] - self._ticks[2] > _ENOUGH_SECONDS])):
            control.should_training_stop = True

    @property
    def seconds(self) -> float:
        """The estimated time in seconds for the remaining steps and their validations."""
        spans = [later - earlier for earlier, later in zip(self._ticks[2:], self._ticks[3:], strict=False)]
        one_batch = median(spans[::2])
        optimizer = median(spans[1::2])
        return (self._batches + self._validation_batches) * one_batch + self._steps * optimizer

    def _tick(self, args: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        self._ticks.append(time.perf_counter())
