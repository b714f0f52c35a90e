"""Keeping the names of the author's files, and the text in them, out of what is published."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError

LOCAL_TEXT = "local text"
LOCAL_MODEL = "a local model"
LOCAL_PATH = "local"

# Any other split is named after a file.
USUAL_SPLITS = ("train", "validation", "test")

_OWN_WORDS = re.compile(r"separator|text_column|run_name|project|logging_dir|metric_for_best_model|trackio_.*")
_PATH = re.compile(r"[/\\~]|\.\.?[/\\]|\w:[/\\]|([\w.-]+[/\\]){2}|.*\.(json|ya?ml)$")


def short_name(name: str) -> str:
    """Return a Hub name unchanged, or the last component of a local path."""
    on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not os.path.exists(name)
    return name if on_hub else Path(os.path.abspath(name)).name


def is_on_hub(name: str) -> bool:
    return "/" in short_name(name)


def public_sources(names: Sequence[str]) -> list[str]:
    """Replace the names of local sources with "local text". Among short names, only a Hub name has a slash."""
    numbers = [""] if len(names) == 1 else [f" {number}" for number in range(1, len(names) + 1)]
    return [name if "/" in name else LOCAL_TEXT + number for name, number in zip(names, numbers, strict=True)]


def public_recipe(recipe: dict[str, Any], is_public: Callable[[str], bool] = is_on_hub) -> dict[str, Any]:
    """Return a recipe without local names or settings that quote the data. Its `card` section is meant to be public."""

    def named(name: Any) -> Any:
        return name if not isinstance(name, str) or is_public(name) else LOCAL_PATH

    def cleaned(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(str(name).lower(), item) for name, item in value.items() if is_shown(name, item)}
        if isinstance(value, list):
            return [cleaned(key, item) for item in value]
        if key in ("start_from", "tokenizer", "sources", "path"):
            return named(value)
        return LOCAL_PATH if isinstance(value, str) and (_PATH.match(value) or os.path.isfile(value)) else value

    def is_shown(key: Any, value: Any) -> bool:
        key = str(key).lower()
        return value is None or not (_OWN_WORDS.fullmatch(key) or (key.endswith("split") and value not in USUAL_SPLITS))

    return {key: value if key == "card" else cleaned(key, value) for key, value in recipe.items()}


def read_recipe(file: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(file.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"{file} is not a valid recipe, so it cannot be published. Fix it, or move it away.") from None
