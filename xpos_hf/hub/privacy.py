"""Keeping the paths of the author's machine out of what is published."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError


def public_name(name: str) -> str:
    """A Hub name as it is; of a path, only the last part."""
    on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not os.path.exists(name)
    return name if on_hub else Path(os.path.abspath(name)).name


def without_paths(recipe: dict[str, Any]) -> dict[str, Any]:
    """A recipe whose files and folders go by their names. Free text, such as a separator or notes, stays."""

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item) for key, item in value.items()}
        if isinstance(value, list):
            return [shortened(item) for item in value]
        is_path = isinstance(value, str) and re.match(r"[/\\~]|\.\.?[/\\]|\w:[/\\]|([\w.-]+[/\\]){2}", value)
        return public_name(value) if is_path or (isinstance(value, str) and os.path.isfile(value)) else value

    public = {key: shortened(value) if key in ("model", "training") else value for key, value in recipe.items()}
    if isinstance(base := recipe.get("start_from"), str):
        public["start_from"] = public_name(base)
    if isinstance(data := recipe.get("data"), dict):
        public["data"] = data | {key: _named(data[key]) for key in ("tokenizer", "sources") if key in data}
    return public


def _named(source: Any) -> Any:
    if isinstance(source, list):
        return [_named(each) for each in source]
    if isinstance(source, dict):
        return {key: _named(value) if str(key).lower() == "path" else value for key, value in source.items()}
    return public_name(source) if isinstance(source, str) else source


def recipe_without_paths(file: Path) -> str:
    try:
        recipe = dict(yaml.safe_load(file.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"{file} is no recipe that can be published. Mend it, or move it away.") from None
    return yaml.safe_dump(without_paths(recipe), sort_keys=False, allow_unicode=True)
