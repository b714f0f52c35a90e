"""The shipped recipes' settings for AdamW, used when Muon is not chosen or cannot run, and by runs of format 1."""

from typing import Any

# `None` leaves a setting out.
_SHARED = {"model.qk_norm": None, "training.optim": None, "training.optim_args": None}
_RATES = {"tiny": 3e-3, "tiny-mixed": 3e-3, "mini": 3e-3, "small": 6e-4, "medium": 3e-4}
_RATES |= {"mini-long": _RATES["mini"], "demo-model": 2e-3, "small-long": _RATES["small"]}

ADAMW_SETTINGS: dict[str, dict[str, Any]] = {
    name: {**_SHARED, "training.lr_scheduler_type": "cosine", "training.learning_rate": rate}
    for name, rate in _RATES.items()
}


def rules_out_muon(training: dict[str, Any]) -> bool:
    """Whether Muon is not chosen, or cannot run because DeepSpeed or FSDP 1 flattens the weight matrices."""
    sharding = training.get("fsdp_config")
    is_fsdp_1 = training.get("fsdp") and isinstance(sharding, dict) and str(sharding.get("version")) == "1"
    return bool(training.get("optim") != "muon" or training.get("deepspeed") or is_fsdp_1)
