"""Resuming a run that an earlier release began. It keeps its weights, optimizer state, step and settings.

Its data is read by the current rules. This module only recognizes such a run, by the format version in its record, and
restores the settings that it began with.

| Up to format | What was different |
|---|---|
| 1 | The shipped recipes used AdamW, and one process used all GPUs |
| 3 | The shipped recipes had the paper's scale base, blocks did not follow rows, and a source had other files |
| 4 | The weights held no trained length |
| 5 | Global layers had narrow heads and unshifted keys, and their shipped recipes began with drills |
| 5 | A CPU trained in fp32 by default |
"""

import copy
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ..data.mixture.opening import OpenSource, open_sources
from ..data.readers.corpus import Splits
from ..data.readers.finding_files import Files, find_files
from ..data.readers.formats import FORMATS
from ..data.readers.splits import ALL, USUAL_NAME, split_of, without_repeats
from ..data.settings import DataSettings
from ..errors import InputError
from ..model.migration import unshifted_settings
from ..support.loading import load_config
from ..text.extraction import EXTRACTORS
from .models import model_config, row_length_of
from .recipe.adamw import ADAMW_SETTINGS
from .recipe.identity import identity_of
from .recipe.schema import Recipe, load_recipe, set_or_remove, shipped_recipes

# In format 1, the batch also grew with the number of devices.
FORMAT_1_SETTINGS = ADAMW_SETTINGS | {
    name: ADAMW_SETTINGS[name]
    | {"training.tokens_per_step": None, "training.gradient_accumulation_steps": micro_batches}
    for name, micro_batches in {"small": 32, "medium": 64}.items()
}

LAST_FORMAT_IN_FP32_ON_A_CPU = 5

FORMAT_5_SETTINGS: dict[str, dict[str, Any]] = {
    "mini-long": {"data.copying_drill_steps": 250, "data.long_rows": 0.15, "training.max_steps": 2400}
    | {"model.training_length": 128, "model.xpos_scale_base": 256},
    "small-long": {"data.copying_drill_steps": 100},
}


def recipe_as_begun(recipe: Recipe, identity: dict[str, Any], run_format: int) -> Recipe:
    """Restore the shipped settings that the run began with. `identity` comes from the run's record."""
    recipe = _with_its_decay(recipe, identity) if run_format <= 3 else recipe
    recipe = _with_earlier_settings(recipe, identity, FORMAT_5_SETTINGS) if run_format <= 5 else recipe
    return _with_earlier_settings(recipe, identity, FORMAT_1_SETTINGS) if run_format == 1 else recipe


def with_unshifted_keys(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.update(unshifted_settings(config.head_dim))
    return config


def config_as_begun(recipe: Recipe, output: Path, run_format: int, checkpoint: Path | None) -> tuple[Any, int]:
    """Return the model's config and the sequence length for a run of format 4 or earlier.

    The block size is set explicitly, so that the model has no buffer for the trained length, which a sharded checkpoint
    of those formats lacks.
    """
    config = model_config(replace(recipe, data=replace(recipe.data, long_rows=0)), output)
    row_length = row_length_of(recipe, config) if run_format == 4 else recipe.data.row_length or config.training_length
    size = config.attention_block_size
    if checkpoint is not None and (checkpoint / "config.json").is_file():
        size = load_config(checkpoint).attention_block_size
    elif run_format <= 3 and recipe.start_from is not None:
        size = load_config(recipe.start_from).attention_block_size
    elif run_format <= 3 or (recipe.start_from is not None and "training_length" in recipe.model):
        size = config.training_block_size
    return model_config(replace(recipe, model={"attention_block_size": size} | recipe.model), output), row_length


def began_on_all_gpus(args: TrainingArguments, run_format: int, checkpoint: Path | None) -> bool:
    if run_format > 1 or checkpoint is None:
        return False
    return json.loads((checkpoint / "trainer_state.json").read_bytes()).get("train_batch_size") == args.train_batch_size


class _RecordedSplits(Splits):
    """Finds files as formats up to 3 did: no documents such as PDFs, and splits only if every file names one."""

    def find_files(self, config: str | None) -> Files:
        name_of = partial(split_of, patterns=[USUAL_NAME])
        found = find_files(self._source, config, name_of, FORMATS.keys() - EXTRACTORS.keys())
        if found.declared is None and None in (name_of(file, found.root) for file in found.paths):
            return found._replace(declared={"train": without_repeats(found.paths)})
        return found


def recorded_sources(sources: list[dict[str, Any]], data: DataSettings) -> list[OpenSource]:
    """Open the sources as formats up to 3 did. They serve only to check that the data is unchanged."""
    return open_sources(sources, replace(data, max_left_out=1), _RecordedSplits, refuses_held_out=False)


def todays_sources(sources: list[dict[str, Any]], data: DataSettings) -> list[OpenSource]:
    """Open the sources to train on, for a run of format 3 or earlier.

    Errors that an option would avoid are not raised, since a resumed run cannot take a new option.
    """
    data = replace(data, max_left_out=1)
    try:
        return open_sources(sources, data, refuses_held_out=False)
    except InputError:  # It is unclear which files are held out.
        return open_sources(sources, replace(data, split=data.split or ALL), refuses_held_out=False)


def _with_earlier_settings(recipe: Recipe, identity: dict[str, Any], shipped: dict[str, dict[str, Any]]) -> Recipe:
    """Put a shipped recipe's earlier settings back, where `recipe` has today's and the run had those."""
    ours = identity_of(recipe)
    changed = set().union(*shipped.values())
    for name, earlier in shipped.items():
        begun = copy.deepcopy(recipe)
        today = identity_of(load_recipe(name))
        for key, value in earlier.items():
            if ours.get(key) == today.get(key) and identity.get(key) == value:
                set_or_remove(begun, key, value)
        if all(identity_of(begun).get(key) == identity.get(key) for key in changed):
            return begun
    return recipe


def _with_its_decay(recipe: Recipe, identity: dict[str, Any]) -> Recipe:
    """Undo two later changes to the shipped recipes.

    This removes the scale base that they gained, and restores the training length that they used to impose under
    --from.
    """
    begun = copy.deepcopy(recipe)
    model = recipe.model
    if "model.xpos_scale_base" not in identity and model.get("xpos_scale_base") == 2 * model.get("training_length", 0):
        del begun.model["xpos_scale_base"]
    shipped = {load_recipe(name).model.get("training_length") for name in shipped_recipes()}
    if recipe.start_from and "training_length" not in model and identity.get("model.training_length", 0) in shipped:
        begun.model["training_length"] = identity["model.training_length"]
    return begun
