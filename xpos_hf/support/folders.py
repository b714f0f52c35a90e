"""Output folders, which never lose other work."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError
from ..saving import read_code

# Marks a training run's folder. Trainer does not upload files whose names start with an underscore.
RUN_RECORD = "_run.json"

LEGAL_FILES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")

# Named one by one, since a folder may also hold optimizer states, logs and the user's own files.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.*", "tokenizer_config.json", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "recipe.yaml", "loss.png"),
)

_SCRATCH = ".xpos-unfinished-"


def files_matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def model_files(folder: Path) -> set[Path]:
    """A saved model's weights, settings, tokenizer and code."""
    code = {folder / f"{module}.py" for module in read_code(folder)}
    return code | files_matching(folder, _MODEL_FILES)


def copy_legal_files(source: Path, target: Path) -> None:
    for file in files_matching(source, LEGAL_FILES):
        shutil.copyfile(file, target / file.name)


def require_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a new or empty folder for the output.")
    if folder.exists() and any(not entry.name.startswith(_SCRATCH) for entry in folder.iterdir()):
        raise InputError(f"{folder} is not empty. Choose a new or empty folder for the output.")


@contextmanager
def all_or_nothing(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files become `folder`'s only if the block succeeds."""
    require_unused(folder)
    folder = folder.resolve()
    existed = folder.exists()
    scratch = (folder if existed else folder.parent) / f"{_SCRATCH}{uuid.uuid4().hex[:8]}"
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if not existed:
            scratch.rename(folder)
            return
        for path in list(scratch.iterdir()):  # The folder may be a mount point, or someone's working directory.
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f"_{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, path)
