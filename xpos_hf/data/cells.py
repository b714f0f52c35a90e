"""What all readers of rows agree on."""

import re

from ..errors import InputError


class Number(str):
    """A number, spelled as in the file."""


def same_name(column: str, name: str) -> bool:
    return column.strip().casefold() == name.strip().casefold()


def refuse_surrogates(text: str) -> None:
    """JSON can spell them, but no tokenizer takes them."""
    if re.search("[\ud800-\udfff]", text):
        raise InputError("the text holds half of a surrogate pair, which is no character.")
