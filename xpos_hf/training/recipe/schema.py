"""The `Recipe` class, which holds a training run's settings, and the loading and checking of recipes."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, get_type_hints

import torch
import yaml
from transformers import TrainingArguments

from ...data.left_out import require_share
from ...data.settings import DataSettings
from ...errors import InputError
from ...model.config_checks import SYNONYMS
from ...model.configuration_xpos import XPosConfig
from ...support.loading import StrPath
from .adamw import ADAMW_SETTINGS, rules_out_muon
from .sources import parse_sources
from .yaml_values import Unquoted, accepts, convert, normal_key, parse_yaml

_MAX_RECIPE_BYTES = 1_000_000

_NOT_FOR_RECIPES = {
    "model.dtype": "Weights are trained in fp32; training.bf16 sets the arithmetic's precision.",
    "training.output_dir": "Use --output.",
    "training.resume_from_checkpoint": "To resume a run, run the same command again.",
    "training.hub_token": "Recipes are saved and published; use `hf auth login` or HF_TOKEN.",
    "training.save_only_model": "A run could not resume without its optimizer.",
}

# Overriding a key on the left removes the recipe's setting on the right, which would take precedence or conflict.
_REPLACES = {
    "training.num_train_epochs": "max_steps",
    "training.gradient_accumulation_steps": "tokens_per_step",
    "training.tokens_per_step": "gradient_accumulation_steps",
}

# What other trainers call our settings.
_SYNONYMS = {other: f"model.{ours}" for other, ours in SYNONYMS.items()}
_SYNONYMS |= {"lr": "training.learning_rate", "batch_size": "training.per_device_train_batch_size"}
_SYNONYMS |= dict.fromkeys(("steps", "max_iters", "num_iterations"), "training.max_steps")
_SYNONYMS |= {"epochs": "training.num_train_epochs"}

_KEYWORD_FIELDS = (
    *("position_embedding_type", "hidden_act", "lr_scheduler_type", "optim"),
    *("eval_strategy", "save_strategy", "logging_strategy", "hub_strategy"),
)


@dataclass
class LoraSettings:
    """The `lora` section of a `Recipe`. LoRA needs PEFT and a `start_from` checkpoint.

    Args:
        rank: The rank of the adapter. With 0, there is no adapter and all weights are trained.
        alpha: The adapter's scaling factor, PEFT's `lora_alpha`.
        dropout: The dropout probability in the adapter.
        target_modules: The names of the modules to adapt, or `["all-linear"]`.
    """

    rank: int = 0
    alpha: float = 32
    dropout: float = 0.0
    target_modules: list[str] = field(default_factory=lambda: ["q_proj", "k_proj", "v_proj", "o_proj"])


@dataclass
class CardSettings:
    """The `card` section of a `Recipe`: what to write in the model card.

    Args:
        license: The licence's identifier. By default the card names only the base model's licence, if there is one.
        language: The code of the model's language.
        data_name: The name of the training data, in place of the sources' names.
        notes: Free text to add to the card.
        prompt: The prompt for the samples that are printed during training. The card has a sample only if this is set.
    """

    license: str | None = None
    language: str | None = None
    data_name: str | None = None
    notes: str | None = None
    prompt: str | None = None


@dataclass
class Recipe:
    """All the settings of a training run, apart from its output folder.

    A recipe is usually read with `load_recipe`, which also checks the keys and their values, and is then passed to
    `train` or `prepare`. docs/training.md lists the keys and the recipes that ship with the package.

    Args:
        start_from: The folder or Hub name of an xPos checkpoint to fine-tune. With `None`, a new model is trained. An
            empty string marks a fine-tuning recipe whose checkpoint has yet to be given, which `train` refuses.
        model: Fields of `XPosConfig`, and optionally `attn_implementation`. With `start_from`, they override the
            checkpoint's config, but cannot change the shapes of its weights.
        training: Fields of `TrainingArguments`. In addition, `optim` may be `"muon"`, and `tokens_per_step` sets the
            batch size in tokens over all devices together.
        data: How the text is read and packed, such as `data.row_length`, the sequence length in tokens.
        lora: The LoRA adapter's `rank`, `alpha`, `dropout` and `target_modules`. With the default rank of 0, all
            weights are trained.
        card: The model card's `license`, `language`, `data_name` and `notes`, and the `prompt` for its sample.

    Example:
        >>> from xpos_hf.training import Recipe
        >>> recipe = Recipe(start_from="my-model", training={"max_steps": 100, "learning_rate": 1e-4})
        >>> recipe.lora.rank = 16
        >>> recipe.to_yaml().splitlines()[0]
        'start_from: my-model'
    """

    start_from: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    data: DataSettings = field(default_factory=DataSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    card: CardSettings = field(default_factory=CardSettings)

    @property
    def uses_muon(self) -> bool:
        """Whether the recipe trains with the Muon optimizer, which `training.optim: muon` selects."""
        return self.training.get("optim") == "muon"

    def to_yaml(self) -> str:
        """Serialize the recipe.

        Returns:
            YAML text that `load_recipe` can read from a file.
        """
        return yaml.safe_dump(dataclasses.asdict(self), sort_keys=False, allow_unicode=True)


_SECTIONS = {
    "model": XPosConfig,
    "training": TrainingArguments,
    "data": DataSettings,
    "lora": LoraSettings,
    "card": CardSettings,
}
_TYPES: dict[str, Any] = {"start_from": str | None} | {
    f"{section}.{entry.name}": annotations[entry.name]
    for section, fields in _SECTIONS.items()
    for annotations in [get_type_hints(fields, localns={"torch": torch})]
    for entry in dataclasses.fields(fields)
    if entry.init
}
# These keys accept more types than their annotations say.
_TYPES |= {"training.fsdp": bool | str | list[str] | None, "training.debug": str | list[str]}
_TYPES |= {"training.tokens_per_step": int | None, "model.attn_implementation": str | None}
for _derived in (
    *("num_key_value_heads", "head_dim", "attention_block_size", "xpos_scale_base", "rope_parameters"),
    *("global_head_dim", "global_key_shift"),
):
    _TYPES[f"model.{_derived}"] |= None
for _written_by_the_model in ("trained_length", "attention_function", "custom_classes", "xpos_format"):
    del _TYPES[f"model.{_written_by_the_model}"]


def shipped_recipes() -> dict[str, Any]:
    return {
        file.name.removesuffix(".yaml"): file for file in resources.files(__package__).joinpath("shipped").iterdir()
    }


def load_recipe(recipe: StrPath, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a recipe that ships with the package, or one from a YAML file, and apply overrides to it.

    An unknown key, or a value of the wrong type, raises a `ValueError` that names the key.

    In a shipped recipe, some settings follow your overrides, unless you override them too. The recipe's
    `model.xpos_scale_base` stays at twice `model.training_length`, and with `start_from` both come from the checkpoint.
    If you choose another optimizer than Muon, or DeepSpeed or FSDP 1, the recipe switches to its settings for AdamW.

    Args:
        recipe: The name of a shipped recipe, such as `"tiny"`, `"small"` or `"tune-lora"`, or the path of a YAML file.
        overrides: Values that replace the recipe's, by dotted key, such as `{"training.max_steps": 100}`.

    Returns:
        The `Recipe`, ready for `train` or `prepare`.

    Example:
        >>> from xpos_hf.training import load_recipe
        >>> recipe = load_recipe("tiny", {"training.max_steps": 100})
        >>> recipe.training["max_steps"], recipe.model["hidden_size"]
        (100, 128)
    """
    result = Recipe()
    try:
        for key, value in _flatten(parse_yaml(_read(recipe))):
            _assign(result, key, value)
    except InputError as error:
        raise InputError(f"Recipe {recipe}: {error}") from None
    overridden = {normal_key(key) for key in overrides or ()}
    for key in overridden & _REPLACES.keys():
        result.training.pop(_REPLACES[key], None)
    for key, value in (overrides or {}).items():
        _assign(result, key, value)
    if str(recipe).lower() in shipped_recipes():
        _follow_overrides(result, overridden)
    if rules_out_muon(result.training):
        for key, value in ADAMW_SETTINGS.get(str(recipe).lower(), {}).items():
            if key not in overridden:
                set_or_remove(result, key, value)
    for name in ("tokenizer_characters", "row_length", "validation_tokens"):
        if (value := getattr(result.data, name)) is not None and value < 2:
            raise InputError(f"data.{name} must be at least 2; got {value}.")
    require_share(result.data.max_left_out)
    if not 0 <= result.data.copying <= 1:
        raise InputError(f"data.copying is a share of the rows, from 0 to 1, such as 0.05; got {result.data.copying}.")
    if not 0 <= result.data.long_rows <= 1:
        raise InputError(f"data.long_rows is a share of the steps, from 0 to 1; got {result.data.long_rows}.")
    if (result.data.copying_drill_steps or 0) < 0:
        raise InputError(f"data.copying_drill_steps must be at least 0; got {result.data.copying_drill_steps}.")
    return result


def _follow_overrides(shipped: Recipe, overridden: set[str]) -> None:
    """Adapt a shipped recipe's training length and scale base, which the user did not choose, to the overrides.

    With `start_from`, both come from the checkpoint. Otherwise the scale base stays at twice the training length.
    """
    if shipped.start_from is not None:
        for key in {"model.training_length", "model.xpos_scale_base"} - overridden:
            set_or_remove(shipped, key, None)
    elif "xpos_scale_base" in shipped.model and "model.xpos_scale_base" not in overridden:
        shipped.model["xpos_scale_base"] = 2 * shipped.model["training_length"]


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """Return a recipe's settings by dotted key.

    Defaults are omitted, so that adding a setting in a later release does not change the identity of existing runs.
    """
    settings: dict[str, Any] = {"start_from": recipe.start_from}
    defaults = dataclasses.asdict(Recipe())
    for section, values in dataclasses.asdict(recipe).items():
        if isinstance(values, dict):
            settings |= {f"{section}.{key}": v for key, v in values.items() if v != defaults[section].get(key)}
    return settings


def set_or_remove(recipe: Recipe, key: str, value: Any) -> None:
    """Set a dotted key. In the `model` and `training` sections, a value of `None` removes the key."""
    section, name = key.split(".")
    if section == "data":
        setattr(recipe.data, name, value)
    elif value is None:
        getattr(recipe, section).pop(name, None)
    else:
        getattr(recipe, section)[name] = value


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """Overrides from `KEY=VALUE` strings. Only lists and mappings are read as YAML, so that text stays text."""
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as training.max_steps=100; got {setting!r}.")
        annotation = _TYPES.get(normal_key(key), str)
        structured = value.lstrip().startswith(("[", "{")) and (accepts(annotation, []) or accepts(annotation, {}))
        try:
            overrides[key] = parse_yaml(value) if structured else Unquoted(value)
        except InputError as error:
            raise InputError(f"--set {key}: {error}") from None
    return overrides


def _read(recipe: StrPath) -> str:
    shipped = shipped_recipes()
    if str(recipe).lower() in shipped:
        return shipped[str(recipe).lower()].read_text(encoding="utf-8")
    if not Path(recipe).is_file():
        raise InputError(f"there is no such file, and the shipped recipes are {', '.join(sorted(shipped))}.")
    if Path(recipe).stat().st_size > _MAX_RECIPE_BYTES:
        raise InputError(f"it is larger than {_MAX_RECIPE_BYTES:,} bytes.")
    try:
        return Path(recipe).read_text(encoding="utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
    except UnicodeError:
        raise InputError("it is not UTF-8. Save it in that encoding.") from None


def _flatten(document: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(document, dict):
        raise InputError(f"it must be a mapping with the sections {', '.join(_SECTIONS)}.")
    for key, value in document.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{name}", entry) for name, entry in value.items())
        elif normal_key(key) not in _SECTIONS:
            yield key, value
        elif value not in ("", "null", "~"):
            raise InputError(f"{key} must hold indented `name: value` lines; got {value!r}.")


def _hint(key: str) -> str:
    name = key.rpartition(".")[2]
    by_name = {known.rpartition(".")[2]: known for known in reversed(_TYPES)}
    if meant := by_name.get(name) or _SYNONYMS.get(name):
        return f"Did you mean {meant}?"
    nearest = difflib.get_close_matches(name, by_name, n=1)
    return f"Did you mean {by_name[nearest[0]]}?" if nearest else "The keys are listed in docs/training.md."


def _assign(recipe: Recipe, key: str, value: Any) -> None:
    key = normal_key(key)
    if key in _NOT_FOR_RECIPES:
        raise InputError(f"{key} cannot be set. {_NOT_FOR_RECIPES[key]}")
    if key not in _TYPES:
        raise InputError(f"{key} is not a known key. {_hint(key)}")
    section, _, name = key.rpartition(".")
    target = getattr(recipe, section) if section else recipe
    fields = target if isinstance(target, dict) else vars(target)
    fields[name] = parse_sources(value) if key == "data.sources" else convert(key, value, _TYPES[key])
    if name == "report_to" and isinstance(fields[name], str) and "," in fields[name]:
        fields[name] = convert(key, fields[name], list[str])
    if name in _KEYWORD_FIELDS:
        fields[name] = fields[name].lower()
