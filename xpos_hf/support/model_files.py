"""The exact names of a saved model's files, as `from_pretrained` looks for them."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from transformers.utils import find_adapter_config_file

from ..errors import InputError
from ..model.saving import OUR_MODULE, modules_in, read_code

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
TEMPLATES_FOLDER = "additional_chat_templates"

# Where it finds these, `from_pretrained` puts an adapter on the weights, or another `generate()` on the model.
ADAPTER_CONFIG = "adapter_config.json"
OVERRIDING_FILES = (ADAPTER_CONFIG, "custom_generate/generate.py")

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
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json")


def model_files(folder: Path) -> set[str]:
    """Return the names of a saved model's files: its weights, settings, tokenizer and code."""
    names = ["config.json", "generation_config.json", *weight_files(folder), *TOKENIZER_FILES, *code_files(folder)]
    if (folder / "tokenizer_config.json").is_file():
        names += extra_templates(folder)
        names += () if (folder / "tokenizer.json").is_file() else _VOCABULARY_FILES
    return existing(folder, names)


def extra_templates(folder: Path) -> list[str]:
    return [f"{TEMPLATES_FOLDER}/{file.name}" for file in folder.glob(f"{TEMPLATES_FOLDER}/*.jinja")]


def code_files(folder: Path) -> set[str]:
    return {f"{module}.py" for module in read_code(folder, entry_points(folder))}


def entry_points(folder: Path) -> list[str]:
    """The modules that loading the model or its tokenizer may run, such as a user's subclass, and then ours."""
    modules = []
    for name in ("config.json", "tokenizer_config.json"):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            modules += modules_in(json.loads((folder / name).read_bytes())["auto_map"])
    theirs = set(modules) - {OUR_MODULE.stem, "configuration_xpos"}
    return [module for module in (*sorted(theirs), OUR_MODULE.stem) if (folder / f"{module}.py").is_file()]


def weight_files(folder: Path) -> list[str]:
    """Return the name of the weights file, or of the index and its shards. The config may name a non-standard file."""
    names = [WEIGHTS, WEIGHTS_INDEX]
    with suppress(OSError, ValueError, KeyError, TypeError):
        names = [json.loads((folder / "config.json").read_bytes())["transformers_weights"] + ""]
    first = next((name for name in names if existing(folder, [name])), None)
    if first is None or not is_index(first):
        return [first] if first else []
    try:
        shards = json.loads((folder / first).read_text(encoding="utf-8-sig"))["weight_map"].values()
        return [first, *sorted(set(shards))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{folder / first} is damaged.") from None


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def refuse_adapter(model: str | Path, purpose: str) -> None:
    """Raise `InputError` if the model has an unmerged adapter, which the `purpose` would silently drop."""
    if Path(model, ADAPTER_CONFIG).is_file() or (not Path(model).exists() and _has_adapter_on_hub(str(model))):
        raise InputError(
            f"{model} holds an adapter that is not merged, and {purpose} would leave that out. Merge it with PEFT's "
            f"merge_and_unload and save the result in a new folder, or remove {ADAPTER_CONFIG}."
        )


def _has_adapter_on_hub(name: str) -> bool:
    with suppress(OSError, ValueError):
        return find_adapter_config_file(name) is not None
    return False


def existing(folder: Path, names: Iterable[str]) -> set[str]:
    """Return the `names` that are files inside the folder. A name that was read from a file may point anywhere."""
    inside = (name for name in names if not Path(name).anchor and ".." not in Path(name).parts)
    return {name for name in inside if (folder / name).is_file()}


def copy_legal_files(source: Path, target: Path) -> None:
    for name in existing(source, LEGAL_FILES):
        shutil.copyfile(source / name, target / name)
