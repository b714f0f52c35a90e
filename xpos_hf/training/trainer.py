"""`Trainer`, with arguments that suit the device, readable logs, and guards on checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, wait_for_everyone
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainingArguments

from ..errors import InputError, first_line
from ..support.loading import best_device
from ..support.terminal import console, progress_bar
from .folder import last_whole_checkpoint, seal
from .recipe import Recipe

logger = logging.getLogger(__name__)

# What Transformers, PEFT and torch raise for a setting that is wrong, or that needs a package which is missing.
SETUP_ERRORS = (ValueError, TypeError, ImportError, RuntimeError)


def training_arguments(recipe: Recipe, output: Path) -> TrainingArguments:
    given = recipe.training
    device = "cpu" if given.get("use_cpu") else best_device().type
    settings: dict[str, Any] = {
        "use_cpu": device == "cpu",
        "optim": "adamw_torch_fused" if device in ("cpu", "cuda", "xpu") else "adamw_torch",
        "dataloader_pin_memory": device == "cuda",
        "ddp_find_unused_parameters": False,
        "eval_strategy": "steps",
        "eval_steps": 500,
        "logging_steps": 50,
        "logging_nan_inf_filter": False,
        "include_num_input_tokens_seen": "all",
        "prediction_loss_only": True,
        "save_total_limit": 2,
    }
    if device == "cuda" and not {"bf16", "fp16"} & given.keys():
        settings["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    settings |= given
    if settings["save_total_limit"] == 1:  # Trainer deletes the old checkpoint before the new one is known to be whole.
        settings["save_total_limit"] = 2
    if recipe.lora.rank:  # Until it is merged, an adapter is no model that others could load.
        settings["hub_strategy"] = "end"

    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        if settings.get(name, 1) < 1:
            raise InputError(f"training.{name} must be at least 1; got {settings[name]}.")
    if settings.get("max_steps") == 0 or (
        settings.get("max_steps", -1) < 0 and settings.get("num_train_epochs", 1) <= 0
    ):
        raise InputError("There is nothing to train: set training.max_steps or training.num_train_epochs above 0.")
    if recipe.data.streaming and settings.get("max_steps", -1) < 1:
        raise InputError("A stream has no length. Set training.max_steps.")
    if settings.get("fsdp") and device == "cpu":
        logger.warning("Trainer shards only on accelerators. On the CPU, training.fsdp runs plain DDP.")
    try:
        return TrainingArguments(output_dir=str(output), **settings)
    except SETUP_ERRORS as error:
        raise InputError(f"The recipe's training section cannot work: {first_line(error)}") from error


class RecipeTrainer(Trainer):
    """The stock loop. It adds perplexity to what `report_to` receives, and swaps the callbacks that print."""

    def __init__(self, on_ready: Callable[[], None], **kwargs: Any) -> None:
        """`on_ready` is called before the first step, when everything has been set up."""
        super().__init__(callbacks=[_Guard(on_ready), _Report()], **kwargs)
        self.model.config.use_cache = True  # Trainer turns it off, and would save it so.
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(model, {**inputs, "use_cache": False}, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Without label smoothing, which would make the perplexity that of other targets."""
        smoother, self.label_smoother = self.label_smoother, None  # type: ignore[has-type]
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self.label_smoother = smoother

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "eval_loss" in logs:
            logs["eval_perplexity"] = float(torch.tensor(logs["eval_loss"], dtype=torch.float64).exp())
        super().log(logs, *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self.pop_callback(_Report).bar.stop()


class _Report(TrainerCallback):
    def __init__(self) -> None:
        self.bar = progress_bar(enabled=False)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress_bar(state.is_world_process_zero and not args.disable_tqdm)
        self.task = self.bar.add_task("Training", total=state.max_steps, completed=state.global_step)
        self.bar.start()
        self.first_step, self.started = state.global_step, time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update(self.task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        step = f"step {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            pace = (time.monotonic() - self.started) / max(state.global_step - self.first_step, 1)
            left = timedelta(seconds=round(pace * (state.max_steps - state.global_step)))
            speed = logs.get("train_tokens_per_second", math.nan)
            console.print(f"{step}  loss {logs['loss']:.3f}  {speed:,.0f} tokens/s  {left} left")
        if "eval_perplexity" in logs:
            console.print(f"{step}  validation perplexity {logs['eval_perplexity']:.2f}")


class _Guard(TrainerCallback):
    """Stops before anything that is not finite is saved, and seals each checkpoint."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self.on_ready = on_ready

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_ready()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if control.should_save or control.should_training_stop:
            control.should_log = True
            shards = (getattr(weight, "to_local", weight.detach)() for weight in model.parameters())
            if not all(gather_object([all(bool(shard.isfinite().all()) for shard in shards)])):
                raise _diverged(args, state)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if not all(math.isfinite(logs.get(name, 0)) for name in ("loss", "eval_loss")):
            raise _diverged(args, state)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        wait_for_everyone()
        if args.should_save:
            seal(Path(args.output_dir, f"checkpoint-{state.global_step}"))


def _diverged(args: Any, state: Any) -> InputError:
    checkpoint = last_whole_checkpoint(Path(args.output_dir))
    kept = f"The last good checkpoint is {checkpoint}." if checkpoint else "No checkpoint had been saved yet."
    return InputError(
        f"Stopped at step {state.global_step}: the loss is non-finite. {kept} Try a lower training.learning_rate."
    )
