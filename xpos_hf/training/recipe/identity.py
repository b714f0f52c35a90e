"""A run's *identity*: the settings that must stay the same when it is resumed. The others may change."""

from typing import Any

from .schema import Recipe, settings_of

# Settings that change the weights by rounding at most, and so may change when a run is resumed.
_INCIDENTAL = (
    *("card.", "data.validation_tokens", "training.hub_", "training.push_to_hub", "training.report_to"),
    *("training.log", "training.save_", "training.eval_", "training.disable_tqdm", "training.run_name"),
    *("training.per_device_eval_batch_size", "training.project", "training.trackio_", "training.debug"),
    *("training.dataloader_num_workers", "training.dataloader_p", "training.dataloader_multiprocessing_context"),
    *("training.activation_checkpointing", "training.gradient_checkpointing", "training.torch_", "training.ddp_"),
    *("training.skip_memory_metrics", "training.enable_jit_checkpoint", "model.attn_implementation"),
    "data.sources",  # "The data" covers those.
    "data.max_left_out",
)


def identity_of(recipe: Recipe) -> dict[str, Any]:
    settings = settings_of(recipe)
    if settings.get("training.tokens_per_step"):  # The per-device batch size then only sets the size of a micro-batch.
        settings.pop("training.per_device_train_batch_size", None)
    return essential(settings)


def essential(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(_INCIDENTAL)}
