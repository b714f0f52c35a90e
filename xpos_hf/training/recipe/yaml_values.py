"""Reading YAML values by the type of their field, so that `3e-4` is a number and `no` is not always false."""

import re
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import Any

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ...errors import InputError

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAX_VALUES = 10_000


class Unquoted(str):
    """An unquoted YAML scalar, whose type has not been decided yet."""


def normal_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def parse_yaml(text: str) -> Any:
    """Parse YAML into dictionaries, lists, quoted strings and `Unquoted` scalars."""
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


def convert(key: str, value: Any, annotation: Any) -> Any:
    """Return the first interpretation of `value` that has the field's type."""
    for reading in _readings(value):
        if accepts(annotation, reading):
            return reading
    examples = {"true or false": True, "a number": 0.5, "a whole number": 1, "text": "a", "a mapping": {}}
    examples |= {"a list of whole numbers": [1], "a list of names": ["a"]}
    allowed = [name for name, example in examples.items() if accepts(annotation, example)]
    if "a number" in allowed:
        allowed.remove("a whole number")
    raise InputError(f"{key} must be {' or '.join(allowed) or 'left out'}; got {value!r}.")


def accepts(annotation: Any, value: Any) -> bool:
    try:
        _adapter(annotation).validate_python(value)
    except ValidationError:
        return False
    return True


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(strict=True, arbitrary_types_allowed=True))


def _readings(value: Any) -> Iterator[Any]:
    """Yield every possible interpretation of a value, the most likely first."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, list | tuple):
        yield [_guess(item) for item in value]
        yield [str(item) if isinstance(item, str) else item for item in value]
    elif isinstance(value, str):
        word = value.strip().lower()
        if isinstance(value, Unquoted) and word in _NULLS and not value.isspace():
            yield None
        if word in _BOOLEANS:
            yield _BOOLEANS[word]
        if _NUMBER.fullmatch(word):
            number = int(word) if word.lstrip("+-").replace("_", "").isdigit() else float(word)
            yield from (number, int(number)) if number % 1 == 0 else (number,)
        yield str(value)
        if isinstance(value, Unquoted) and word == "none":  # As text it is a value of report_to.
            yield None
        yield from _readings([Unquoted(item.strip()) for item in value.split(",")])
    else:
        yield from [_guess(value)] if isinstance(value, dict | None) else _readings(Unquoted(value))


def _guess(value: Any) -> Any:
    """Return the most likely interpretation of a value inside a list or mapping, where no type is declared."""
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    return next(_readings(value)) if isinstance(value, Unquoted) else value
