"""Reading YAML by the type of the field that a value is for: `3e-4` is a number, and `no` is not always false."""

import re
from typing import Any

import yaml

from ..errors import InputError

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "none")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAX_VALUES = 10_000


class Unquoted(str):
    """A scalar whose type is still open."""


def parse_yaml(text: str) -> Any:
    """Dictionaries, lists, quoted strings and `Unquoted` scalars."""
    budget = iter(range(_MAX_VALUES))  # Aliases can multiply a small file.

    def build(node: yaml.Node) -> Any:
        if next(budget, None) is None:
            raise InputError(f"it holds more than {_MAX_VALUES:,} values.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        mapping = {}
        for key, value in node.value:
            if str(key.value) in mapping:
                raise InputError(f"line {key.start_mark.line + 1} gives {key.value} a second time.")
            mapping[str(key.value)] = build(value)
        return mapping

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return {} if root is None else build(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise InputError(f"line {line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError("it is not valid YAML.") from None


def kinds_of(annotation: Any) -> set[str]:
    """The outer types of an annotation, by name."""
    text = annotation.__name__ if type(annotation) is type else str(annotation)
    return set(re.findall(r"\w+", re.sub(r"\b(list|dict)\[[^]]*\]+", r"\1", text)))


def convert(key: str, value: Any, kinds: set[str]) -> Any:
    if isinstance(value, dict | list):
        if type(value).__name__ in kinds:
            return _guess(value)
    elif not isinstance(value, str):
        return convert(key, Unquoted(value), kinds)
    else:
        word = value.strip().lower()
        if (
            isinstance(value, Unquoted)
            and word in _NULLS
            and "None" in kinds
            and (word != "none" or "str" not in kinds)
        ):
            return None
        if "bool" in kinds and word in _BOOLEANS:
            return _BOOLEANS[word]
        if kinds & {"int", "float"} and _NUMBER.fullmatch(word):
            if word.lstrip("+-").replace("_", "").isdigit():
                return int(word)
            if "float" in kinds or float(word).is_integer():
                return float(word) if "float" in kinds else int(float(word))
        if "str" in kinds:
            return str(value)
        if "list" in kinds:
            return [_guess(Unquoted(item.strip())) for item in value.split(",")]
    names = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text", "list": "a list"}
    allowed = " or ".join(name for kind, name in names.items() if kind in kinds) or "a mapping"
    raise InputError(f"{key} must be {allowed}; got {value!r}.")


def _guess(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    return convert("", value, {"None", "bool", "int", "float", "str"}) if isinstance(value, Unquoted) else value
