"""The choices of a run that have changed between formats, as they are today. `legacy.py` has the earlier ones."""

from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ..data.mixture.opening import Opening
from ..data.mixture.order import Batch, Mixture
from ..data.mixture.stream import Stream
from .models import model_config, row_length_of
from .recipe.arguments import use_one_device
from .recipe.schema import Recipe

RUN_FORMAT = 4


class Rules:
    opening = Opening()
    fits_rows_to_chats = True
    clips_in_deepspeed = True

    def recipe_as_begun(self, recipe: Recipe, identity: dict[str, Any]) -> Recipe:
        """`identity` is that of the run's record."""
        return recipe

    def config_and_row_length(self, recipe: Recipe, output: Path) -> tuple[Any, int]:
        config = model_config(recipe, output)
        return config, row_length_of(recipe, config)

    def choose_devices(self, args: TrainingArguments, checkpoint: Path | None) -> None:
        use_one_device(args)

    def dataset(self, mixture: Mixture, batch: Batch, seed: int, skipped_batches: int) -> Any:
        """The one that Trainer is given, and that a dry run shows."""
        return Stream(mixture, seed) if mixture.streaming else mixture.stored_rows(batch)
