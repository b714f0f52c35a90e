"""Choosing between copying exercises and recall exercises for a run."""

from typing import Any

from ..settings import DataSettings
from .copying import Exercises
from .recalling import RecallExercises

_DRILL_STEPS = 200  # A model starts to copy after about 150 steps.


def exercises_for(data: DataSettings, is_pretrained: bool, config: Any, tokenizer: Any, seed: int) -> Exercises | None:
    if not data.copying:
        return None
    if (drills := data.copying_drill_steps) is None:
        drills = 0 if is_pretrained or config.shifted_layers else _DRILL_STEPS
    fields = data.copying, drills, config.attention_block_size, tokenizer.all_special_ids, seed
    return RecallExercises(*fields, tokenizer) if config.global_layers else Exercises(*fields)
