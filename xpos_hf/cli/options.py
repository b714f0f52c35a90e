"""Parsing command-line options into the arguments of the Python functions behind the commands."""

import re
from typing import Any

import torch

from ..errors import InputError
from ..support.loading import parse_device, parse_dtype
from ..training.recipe.schema import Recipe, load_recipe, parse_settings
from ..training.recipe.sources import unescaped


def recipe_with(name: str, settings: list[str] | None, reading: dict[str, Any], others: dict[str, Any]) -> Recipe:
    """Load a recipe with the command's overrides. A dedicated option takes precedence over `--set`."""
    overrides = parse_settings(settings or []) | {f"data.{key}": value for key, value in reading.items()}
    return load_recipe(name, overrides | others)


def training_overrides(device: str | None, dtype: str | None) -> dict[str, bool]:
    overrides = {}
    if device is not None and (chosen := parse_device(device)).index:
        raise InputError(
            f"Training uses the first visible GPU, so --device takes no index. Set CUDA_VISIBLE_DEVICES={chosen.index} "
            "instead."
        )
    if device is not None and chosen.type == "cpu":
        overrides["training.use_cpu"] = True
    if (precision := parse_dtype(dtype)) is not None:
        overrides |= {"training.bf16": precision == torch.bfloat16, "training.fp16": precision == torch.float16}
    return overrides


def reading_options(sources: int, *given: list[str] | None) -> dict[str, Any]:
    """Collect the options for reading data, which apply to all sources. With one source, the last value counts."""
    options = {}
    for name, values in zip(("text_column", "split", "config", "separator", "encoding"), given, strict=True):
        if values and sources != 1 and len(set(values)) > 1:
            raise InputError(
                f"--{name.replace('_', '-')} applies to all sources, so it takes one value. Give each source its own "
                f"as in --data 'PATH,{name}=VALUE'."
            )
        if values:
            options[name] = unescaped(values[-1]) if name == "separator" else values[-1]
    return options


def only_source(sources: list[str]) -> str:
    if len(set(sources)) > 1:
        raise InputError("eval takes one --data. Run it once for each, or give a folder or a glob that holds them all.")
    return sources[0]


def words(text: str) -> list[str]:
    return re.findall(r"[^,;\s]+", text.lower())


def numbers(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    given = words(text)
    if not given or not all(re.fullmatch(r"0|[1-9]\d*", word) for word in given):
        raise InputError(f"{option} takes whole numbers between commas, such as 256,1024; got {text!r}.")
    return [int(word) for word in given]
