"""Removing local file names and quoted text from a saved model card before it is published.

The card on disk is not changed.
"""

import re
from typing import Any

import yaml

from .cards import as_text, fenced
from .evaluation_section import without_labels
from .model_index import data_names, renamed
from .privacy import LOCAL_MODEL, LOCAL_TEXT, public_recipe

_TRAINED_ON = re.compile(r"(?m)^(Trained from scratch|Tuned from .*?) on: (.*)$")
_BASE = re.compile(r"(?m)^(Tuned from|This is) [^/\n]+? (on:|with other attention, and no further training)")
_SAMPLE = re.compile(r"(?ms)^A sample from these weights, with its prompt:\n\n(`{3,})text\n.*?^\1\n\n?")
_RECIPE = re.compile(r"(?ms)^(`{3,})yaml\n((?:model|training):\n.*?)^\1$")
_EVALUATED_ON = re.compile(r"(?m)^(Measured with `xpos-hf eval` on .*\(s\) of )(?!local text)[^/\n]+(\. Errors are)")
_PLOT = "![Loss by step](loss.png)\n\n"


def without_local_names(card: str, asked: dict[str, Any], is_edited: bool) -> str:
    """Return the card without local names. `asked` is the recipe's `card` section.

    If the user has edited the card, only the names that also appear in the metadata that xpos-hf wrote are removed.
    """
    data_name = " ".join(str(asked.get("data_name") or "").split())
    names = [x for x in data_names(card) if "/" not in x and x != data_name and not x.startswith(LOCAL_TEXT)]
    card = renamed(without_labels(card), dict.fromkeys(names, LOCAL_TEXT))
    shown = set(map(as_text, names))
    for name in shown:
        card, rows = re.subn(rf"(?m)^\| {re.escape(name)} \|(?= [\d.]+% \|)", f"| {LOCAL_TEXT} |", card)
        card = card.replace(_PLOT, "") if rows else card  # Its legend has the same names.

    def trained_on(line: re.Match[str]) -> str:
        def is_local(part: str) -> bool:
            return part in shown or not (is_edited or data_name or "/" in part or part.startswith(LOCAL_TEXT))

        return f"{line[1]} on: " + ", ".join(LOCAL_TEXT if is_local(part) else part for part in line[2].split(", "))

    card = _EVALUATED_ON.sub(rf"\1{LOCAL_TEXT}\2", _TRAINED_ON.sub(trained_on, card))
    card = card if is_edited else _BASE.sub(rf"\1 {LOCAL_MODEL} \2", card)
    card = card if asked.get("prompt") else _SAMPLE.sub("", card)
    return _RECIPE.sub(_public_block, card)


def _public_block(block: re.Match[str]) -> str:
    try:
        recipe = public_recipe(yaml.safe_load(block[2]))
    except yaml.YAMLError:  # Then it is the user's own.
        return block[0]
    return fenced("yaml", yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))
