"""What all readers of rows agree on."""

import re
from typing import Any

from ..errors import InputError


class Number(str):
    """A number, spelled as in the file."""


def same_name(column: str, name: str) -> bool:
    return column.strip().casefold() == name.strip().casefold()


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def has_surrogates(text: str) -> bool:
    """JSON can spell them, and Python turns a command line's bad bytes into them. No tokenizer takes them."""
    return re.search("[\ud800-\udfff]", text) is not None


def refuse_surrogates(text: str) -> None:
    if has_surrogates(text):
        raise InputError("the text holds half of a surrogate pair, which is no character.")
