"""Building `TrainingArguments` from a recipe, with defaults that suit the device."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ...cpu.processor import prefers_bf16
from ...data.mixture.order import Batch
from ...errors import InputError, first_line
from ...model.varlen_kernel import require_varlen
from ...support.loading import best_device
from ..distributed.backends import settle_engine
from ..muon import momentum_in
from .schema import Recipe

logger = logging.getLogger(__name__)

# What Transformers, PEFT and torch raise for a setting that is wrong, or that needs a package which is missing.
SETUP_ERRORS = (ValueError, TypeError, ImportError, RuntimeError)

# The run does these itself. Trainer would upload the whole folder, delete any folder named checkpoint-*, and take
# SIGTERM for the end of training.
_TAKEN_OVER = {"push_to_hub": False, "save_total_limit": None, "enable_jit_checkpoint": False}
# Validation needs every row's figures at once.
_TAKEN_OVER |= {"batch_eval_metrics": False, "eval_do_concat_batches": True, "eval_use_gather_object": False}

_STEPS_THAT_REPAY_COMPILING = 1000


def training_arguments(recipe: Recipe, output: Path, may_use_cpu_bf16: bool = True) -> TrainingArguments:
    given = recipe.training
    device = "cpu" if given.get("use_cpu") else best_device().type
    adamw = "adamw_torch_fused" if device in ("cpu", "cuda", "xpu") else "adamw_torch"
    settings: dict[str, Any] = {
        "use_cpu": device == "cpu",
        "optim": adamw,
        "dataloader_pin_memory": device == "cuda",
        "ddp_find_unused_parameters": False,
        "eval_strategy": "steps",
        "eval_steps": 500,
        "logging_steps": 50,
        "logging_nan_inf_filter": False,
        "prediction_loss_only": True,
    }
    chooses_precision = not {"bf16", "fp16"} & given.keys()
    if device == "cpu" and chooses_precision and may_use_cpu_bf16 and prefers_bf16():
        settings["bf16"] = True
    if device == "cuda" and chooses_precision:
        settings["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    settings |= given | _TAKEN_OVER
    if device == "cuda" and "torch_compile" not in given and _repays_compiling(recipe):
        settings["torch_compile"] = _can_compile()
    if settings.get("include_num_input_tokens_seen") != "non_padding":
        settings["include_num_input_tokens_seen"] = "all"
    # Trainer does not know Muon. `optim` then selects the AdamW variant for the weights that Muon does not update.
    if settings["optim"] == "muon":
        settings["optim"] = adamw
        momentum_in(settings.get("optim_args"))
    if (tokens := settings.pop("tokens_per_step", None)) is not None:
        _check_global_batch(settings, tokens)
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
        raise InputError("A stream has no length, so it cannot be trained on by epochs. Set training.max_steps.")
    try:
        settle_engine(settings, device)
        if recipe.model.get("attn_implementation") == "xpos_varlen":  # Otherwise it would fail only in the first step.
            dtype = torch.bfloat16 if settings.get("bf16") or settings.get("fp16") else torch.float32
            require_varlen(torch.device(device), dtype, recipe.model.get("head_dim") or 8)
        return TrainingArguments(output_dir=str(output), **settings)
    except InputError:
        raise
    except SETUP_ERRORS as error:
        raise InputError(f"The recipe's training section cannot work: {first_line(error)}") from error


def _repays_compiling(recipe: Recipe) -> bool:
    """Whether the run is long enough to gain from `torch.compile`.

    Compiling takes about a minute, and saves a third of each step. It has only been tried in one process.
    """
    is_long = recipe.training.get("max_steps", -1) >= _STEPS_THAT_REPAY_COMPILING
    return is_long and recipe.start_from is None and "LOCAL_RANK" not in os.environ


@functools.cache
def _can_compile() -> bool:
    """Whether `torch.compile` works here. It needs Triton, a C compiler and a GPU that Triton supports."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(1, device="cuda"))
    except RuntimeError as error:
        logger.warning("Training is slower without torch.compile, which fails here: %s", first_line(error))
        return False
    return True


def _check_global_batch(settings: dict[str, Any], tokens: int) -> None:
    if tokens < 1:
        raise InputError(f"training.tokens_per_step must be at least 1; got {tokens}.")
    if "gradient_accumulation_steps" in settings:
        raise InputError("training.tokens_per_step decides training.gradient_accumulation_steps. Give only one.")
    for name, needed in {"auto_find_batch_size": False, "average_tokens_across_devices": True}.items():
        if settings.setdefault(name, needed) != needed:
            logger.warning("Left out training.%s: it would change what training.tokens_per_step has fixed.", name)
            settings[name] = needed


def fit_batch(args: TrainingArguments, tokens_per_step: int | None, row_length: int) -> Batch:
    """Share a step's tokens out among the devices, in as few micro-batches as the batch size allows."""
    if tokens_per_step is None:
        return Batch(args.train_batch_size * args.gradient_accumulation_steps * args.world_size, 0, is_global=False)
    rows = max(1, round(tokens_per_step / row_length))
    each = -(-rows // args.world_size)
    args.gradient_accumulation_steps = micro_batches = -(-each // args.per_device_train_batch_size)
    args.per_device_train_batch_size = size = -(-each // micro_batches)
    return Batch(rows, size * micro_batches * args.world_size - rows, is_global=True)


def use_one_device(args: TrainingArguments) -> None:
    """Train on one GPU. Without a launcher, Trainer would use DataParallel with a larger batch on all GPUs."""
    if args.n_gpu > 1:
        launch = f"torchrun --nproc-per-node {args.n_gpu} -m xpos_hf train ..."
        logger.warning("Training on one of %d GPUs. To use all, run: %s", args.n_gpu, launch)
        args._n_gpu = 1  # noqa: SLF001 (no argument turns DataParallel off)


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed
