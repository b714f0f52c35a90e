"""`TrainingArguments` from a recipe, with defaults that suit the device."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ..errors import InputError, first_line
from ..support.loading import best_device
from .recipe import Recipe

logger = logging.getLogger(__name__)

# What Transformers, PEFT and torch raise for a setting that is wrong, or that needs a package which is missing.
SETUP_ERRORS = (ValueError, TypeError, ImportError, RuntimeError)

# The run does these itself. Trainer would upload the whole folder, delete any folder named checkpoint-*, and take
# SIGTERM for the end of training.
_TAKEN_OVER = {"push_to_hub": False, "save_total_limit": None, "enable_jit_checkpoint": False}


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
    }
    if device == "cuda" and not {"bf16", "fp16"} & given.keys():
        settings["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    settings |= given | _TAKEN_OVER
    for name in ("bf16_full_eval", "fp16_full_eval"):
        if settings.pop(name, False):
            logger.warning("Left out training.%s: it would round the weights themselves to 16 bits.", name)

    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        if settings.get(name, 1) < 1:
            raise InputError(f"training.{name} must be at least 1; got {settings[name]}.")
    if settings.get("max_steps") == 0 or (
        settings.get("max_steps", -1) < 0 and settings.get("num_train_epochs", 1) <= 0
    ):
        raise InputError("There is nothing to train: set training.max_steps or training.num_train_epochs above 0.")
    if recipe.data.streaming and settings.get("max_steps", -1) < 1:
        raise InputError("A stream has no length. Set training.max_steps.")
    if settings.get("fsdp") and "LOCAL_RANK" not in os.environ:  # A launcher sets it for each of several processes.
        logger.warning("Left out training.fsdp: one process has none to share the model with. Use torchrun for more.")
        settings["fsdp"] = settings["fsdp_config"] = None
    elif settings.get("fsdp") and device == "cpu":
        logger.warning("Trainer shards only on accelerators. On the CPU, training.fsdp runs plain DDP.")
    try:
        return TrainingArguments(output_dir=str(output), **settings)
    except SETUP_ERRORS as error:
        raise InputError(f"The recipe's training section cannot work: {first_line(error)}") from error


def use_one_device(args: TrainingArguments, checkpoint: Path | None) -> None:
    """Without a launcher, Trainer would spread a larger batch over all GPUs. A run that began so goes on so."""
    if args.n_gpu < 2:
        return
    state = json.loads((checkpoint / "trainer_state.json").read_bytes()) if checkpoint else {}
    if state.get("train_batch_size") != args.train_batch_size:
        launch = f"torchrun --nproc-per-node {args.n_gpu} -m xpos_hf train ..."
        logger.warning("Training on one of %d GPUs. To use all, run: %s", args.n_gpu, launch)
        args._n_gpu = 1  # noqa: SLF001
