"""Support for Trainer's distributed backends, here called engines: DDP, FSDP and DeepSpeed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from transformers import TrainingArguments
from transformers.integrations import deepspeed as integration

from ...errors import InputError

logger = logging.getLogger(__name__)

_FULL = "FSDP with FULL_STATE_DICT"
_SHARDED = "FSDP with SHARDED_STATE_DICT"
_PLAIN = "one process or DDP"


class ShardCounts(NamedTuple):
    """The number of shards into which the weights, the gradients and the optimizer state are each divided."""

    weights: int = 1
    gradients: int = 1
    optimizer: int = 1


def settle_engine(settings: dict[str, Any], device: str) -> None:
    """Check the distributed settings before `TrainingArguments` is built from them.

    This drops or warns about those that cannot apply, and on a CPU starts the process group if it needs a timeout.
    """
    is_launched = "LOCAL_RANK" in os.environ
    if settings.get("deepspeed") and not is_launched:
        raise InputError("training.deepspeed needs a launcher, even for one process: torchrun -m xpos_hf train ...")
    if settings.get("fsdp") and not is_launched:
        logger.warning("Left out training.fsdp: sharding needs several processes. Launch them with torchrun.")
        settings["fsdp"] = settings["fsdp_config"] = None
    elif _wants_fsdp(settings.get("fsdp")) and device == "cpu":
        logger.warning("Trainer shards only on accelerators. On the CPU, FSDP runs as plain DDP.")
    if settings.pop("save_on_each_node", False):
        logger.warning(
            "Left out training.save_on_each_node: checkpoints are always collected on the first node, "
            "with or without a shared disk."
        )
    is_gloo = device == "cpu" and settings.get("ddp_backend") in (None, "gloo")
    if is_launched and is_gloo and "ddp_timeout" in settings and not dist.is_initialized():
        # Trainer would not pass the timeout on.
        dist.init_process_group("gloo", timeout=timedelta(seconds=settings["ddp_timeout"]))


def fit_deepspeed(args: TrainingArguments, is_global_batch: bool) -> None:
    """Update DeepSpeed's config, which was filled in before the batch was divided among the devices."""
    if args.deepspeed_plugin is None:
        return
    config = args.deepspeed_plugin.deepspeed_config
    config.setdefault("gradient_clipping", args.max_grad_norm)
    if is_global_batch:
        size = args.per_device_train_batch_size
        micro_batches = args.gradient_accumulation_steps
        config |= {"train_micro_batch_size_per_gpu": size, "gradient_accumulation_steps": micro_batches}
        config["train_batch_size"] = size * micro_batches * args.world_size
    if _zero_stage(args) == 3:  # Trainer would otherwise save no model.
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True


@contextmanager
def whole_weights(args: TrainingArguments) -> Iterator[None]:
    """Load models unsharded inside this context.

    Under ZeRO-3, Transformers otherwise shards a model as it loads it, and waits for all processes to do the same.
    """
    integration.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if args.deepspeed_plugin is not None:
            integration.set_hf_deepspeed_config(args.deepspeed_plugin.hf_ds_config)


def shards_of(args: TrainingArguments) -> ShardCounts:
    stage = 3 if _wants_fsdp(args.fsdp) and args.device.type != "cpu" else _zero_stage(args)
    return ShardCounts(*(args.world_size if stage >= needed else 1 for needed in (3, 2, 1)))


def own_part(weight: Any) -> Any:
    """Return this process's shard of a weight, or the whole weight if it is not sharded."""
    part = getattr(weight, "ds_tensor", weight)
    return getattr(part, "to_local", part.detach)()


def require_same_engine(checkpoint: Path, accelerator_state: Any) -> None:
    """Raise if this backend cannot resume the checkpoint.

    Each backend reads only its own optimizer files, and ZeRO also needs the same number of processes.
    """
    fsdp, deepspeed = (getattr(accelerator_state, name, None) for name in ("fsdp_plugin", "deepspeed_plugin"))
    if deepspeed is not None and deepspeed.deepspeed_config.get("checkpoint", {}).get("load_universal"):
        return
    ours = _zero(accelerator_state.num_processes) if deepspeed else _PLAIN
    if fsdp is not None:
        ours = _FULL if "FULL" in str(fsdp.state_dict_type) else _SHARDED
    theirs = _FULL if (checkpoint / "pytorch_model_fsdp.bin").exists() else _PLAIN
    if (checkpoint / "pytorch_model_fsdp_0").exists():
        theirs = _SHARDED
    elif parts := list(checkpoint.glob("global_step*/*optim_states.pt")):
        theirs = _zero(len(parts))
    elif any(checkpoint.glob("global_step*")):  # Without ZeRO, DeepSpeed keeps one whole optimizer.
        theirs = ours if deepspeed else "DeepSpeed"
    if ours != theirs:
        remedy = "Launch it as before."
        if theirs in (_FULL, _SHARDED):
            remedy = "Launch it as before, with torchrun or accelerate, on any number of GPUs."
        if any(checkpoint.glob("model*.safetensors")):
            remedy += f" Or keep only its weights: --from {checkpoint}, with another --output."
        raise InputError(f"{checkpoint} was saved by {theirs}, and cannot be resumed by {ours}. {remedy}")


def _zero(processes: int) -> str:
    return f"DeepSpeed on {processes} process{'es' * (processes > 1)}"


def _zero_stage(args: TrainingArguments) -> int:
    return 0 if args.deepspeed_plugin is None else args.deepspeed_plugin.zero_stage or 0


def _wants_fsdp(setting: Any) -> bool:
    """`accelerate launch` asks for it through the environment."""
    return bool(setting) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
