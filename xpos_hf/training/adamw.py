"""The shipped recipes' settings for AdamW.

They serve where Muon is not wanted or cannot run. Unfinished runs of format 1 were begun with them, so they must stay.
"""

from typing import Any

# `None` leaves a setting out.
_SHARED = {"model.qk_norm": None, "training.optim": None, "training.optim_args": None}
_RATES = {"tiny": 3e-3, "tiny-mixed": 3e-3, "mini": 3e-3, "small": 6e-4, "medium": 3e-4}

ADAMW_SETTINGS: dict[str, dict[str, Any]] = {
    name: {**_SHARED, "training.lr_scheduler_type": "cosine", "training.learning_rate": rate}
    for name, rate in _RATES.items()
}

# In format 1, the batch also grew with the number of devices.
FORMAT_1_SETTINGS = ADAMW_SETTINGS | {
    name: ADAMW_SETTINGS[name] | {"training.tokens_per_step": None, "training.gradient_accumulation_steps": passes}
    for name, passes in {"small": 32, "medium": 64}.items()
}


def rules_out_muon(training: dict[str, Any]) -> bool:
    """DeepSpeed and FSDP 1 flatten the matrices."""
    sharding = training.get("fsdp_config")
    is_fsdp_1 = training.get("fsdp") and isinstance(sharding, dict) and str(sharding.get("version")) == "1"
    return bool(training.get("optim") != "muon" or training.get("deepspeed") or is_fsdp_1)
