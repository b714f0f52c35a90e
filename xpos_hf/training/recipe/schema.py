"""Recipes: everything about a run but its folder."""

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
    "training.resume_from_checkpoint": "The same command resumes by itself.",
    "training.hub_token": "Recipes are saved and published; use `hf auth login` or HF_TOKEN.",
    "training.save_only_model": "A run could not resume without its optimizer.",
}

# An override of the first takes the place of a recipe's second, which would win over it or clash with it.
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
    rank: int = 0
    alpha: float = 32
    dropout: float = 0.0
    target_modules: list[str] = field(default_factory=lambda: ["q_proj", "k_proj", "v_proj", "o_proj"])


@dataclass
class CardSettings:
    license: str | None = None
    language: str | None = None
    data_name: str | None = None
    notes: str | None = None
    prompt: str | None = None


@dataclass
class Recipe:
    """`model` holds fields of `XPosConfig`, and `training` those of `TrainingArguments`. See docs/training.md."""

    start_from: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    data: DataSettings = field(default_factory=DataSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    card: CardSettings = field(default_factory=CardSettings)

    @property
    def uses_muon(self) -> bool:
        return self.training.get("optim") == "muon"

    def to_yaml(self) -> str:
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
# These take more than their annotations say.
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
    """A shipped recipe by name, or a YAML file, with overrides such as `{"training.max_steps": 100}`."""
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
    """A shipped recipe's length and scale base are no choice of the user's. A checkpoint brings its own."""
    if shipped.start_from is not None:
        for key in {"model.training_length", "model.xpos_scale_base"} - overridden:
            set_or_remove(shipped, key, None)
    elif "xpos_scale_base" in shipped.model and "model.xpos_scale_base" not in overridden:
        shipped.model["xpos_scale_base"] = 2 * shipped.model["training_length"]


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """By their dotted keys. Only what differs from the defaults, so that a setting added later changes nothing."""
    settings: dict[str, Any] = {"start_from": recipe.start_from}
    defaults = dataclasses.asdict(Recipe())
    for section, values in dataclasses.asdict(recipe).items():
        if isinstance(values, dict):
            settings |= {f"{section}.{key}": v for key, v in values.items() if v != defaults[section].get(key)}
    return settings


def set_or_remove(recipe: Recipe, key: str, value: Any) -> None:
    """`None` removes a key of the model or of training."""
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
