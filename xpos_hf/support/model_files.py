"""The exact names of a saved model's files, as `from_pretrained` looks for them."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError
from ..model.saving import read_code

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_LEGAL_NAMES = (
    "LICENSE",
    "LICENCE",
    "NOTICE",
    "USE_POLICY",
    "LICENSE-MODEL",
    "LICENSE-CODE",
    "LICENSE-APACHE",
    "LICENSE-MIT",
)
LEGAL_FILES = tuple(name + suffix for name in _LEGAL_NAMES for suffix in ("", ".txt", ".md"))

# Only a tokenizer without a tokenizer.json reads these. Otherwise they may well be a user's word list.
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")


def model_files(folder: Path) -> set[str]:
    """The weights, settings, tokenizer and code."""
    names = ["config.json", "generation_config.json", *weight_files(folder), *TOKENIZER_FILES, *code_files(folder)]
    if (folder / "tokenizer_config.json").is_file():
        names += [f"{file.parent.name}/{file.name}" for file in folder.glob("additional_chat_templates/*.jinja")]
        names += () if (folder / "tokenizer.json").is_file() else _VOCABULARY_FILES
    return existing(folder, names)


def code_files(folder: Path) -> set[str]:
    return {f"{module}.py" for module in read_code(folder)}


def weight_files(folder: Path) -> list[str]:
    """One file, or else the index and its shards."""
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    if not (folder / WEIGHTS_INDEX).is_file():
        return []
    try:
        shards = json.loads((folder / WEIGHTS_INDEX).read_text(encoding="utf-8-sig"))["weight_map"].values()
        return [WEIGHTS_INDEX, *sorted(set(shards))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{folder / WEIGHTS_INDEX} is damaged.") from None


def existing(folder: Path, names: Iterable[str]) -> set[str]:
    """Those that are files inside the folder. A name that was read from a file may point anywhere."""
    inside = (name for name in names if not Path(name).anchor and ".." not in Path(name).parts)
    return {name for name in inside if (folder / name).is_file()}


def copy_legal_files(source: Path, target: Path) -> None:
    for name in existing(source, LEGAL_FILES):
        shutil.copyfile(source / name, target / name)
