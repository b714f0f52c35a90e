"""The files that we write: the model's code, and saved caches. None replaces a file that is someone else's.

A saved cache is safetensors, with a format number, JSON fields and a checksum in its metadata.
"""

import json
import os
import re
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

CACHE_FORMAT = 1

FileContents = tuple[dict[str, Tensor], dict[str, Any]]

_HEADER = "# Saved by xpos-hf with a model. Saving again replaces this file.\n"
_RELATIVE_IMPORT = re.compile(r"(?<=from \.)\w+(?= import )")

# `config.json` names these two, so they cannot be renamed.
_ENTRY_POINTS = {"modeling_xpos": "class XPosModel(", "configuration_xpos": "class XPosConfig("}


def save_code(folder: Path) -> None:
    """A module whose name is taken by a user's file is saved under a longer one."""
    sources, existing = read_code(Path(__file__).parent), read_code(folder)
    # The first release wrote no header. Its files are those that its model imports.
    ours = set() if existing.get("modeling_xpos", "").startswith(_HEADER) else set(existing)
    names = {}
    for module in sources:
        names[module] = module
        while (text := _read(folder, names[module])) is not None:
            if module in _ENTRY_POINTS and _ENTRY_POINTS[module] not in text:
                raise ValueError(f"Saving the model would replace {folder / module}.py. Choose another folder.")
            if module in _ENTRY_POINTS or names[module] in ours or text.startswith(_HEADER):
                break
            names[module] += "_xpos"
    folder.mkdir(parents=True, exist_ok=True)
    for module, source in sources.items():
        source = _RELATIVE_IMPORT.sub(lambda match: names[match[0]], source.removeprefix(_HEADER))
        (folder / f"{names[module]}.py").write_text(_HEADER + source, encoding="utf-8")
    for module, source in existing.items():  # An earlier release's would leave a reader wondering which code runs.
        if module not in names.values() and source.startswith(_HEADER):
            (folder / f"{module}.py").unlink()


def save_code_beside(checkpoint: Path) -> None:
    """During training, Trainer pushes the folder around its checkpoints, and copies no code there."""
    entry_points = [_read(checkpoint.parent, module) or _HEADER for module in _ENTRY_POINTS]
    if is_trainer_checkpoint(checkpoint) and all(text.startswith(_HEADER) for text in entry_points):
        with suppress(OSError, ValueError):  # The checkpoint itself is whole.
            save_code(checkpoint.parent)


def is_trainer_checkpoint(folder: Path) -> bool:
    return bool(re.fullmatch(r"checkpoint-\d+", folder.name))


def read_code(folder: Path) -> dict[str, str]:
    """The source of the model in `folder`, and of all that it imports, by module name."""
    sources, waiting = {}, ["modeling_xpos"]
    while waiting:
        if (module := waiting.pop()) not in sources and (source := _read(folder, module)) is not None:
            sources[module] = source
            waiting += _RELATIVE_IMPORT.findall(source)
    return sources


def without_code(timestamps: dict[str, float], folder: Path) -> dict[str, float]:
    """Transformers pushes the files that are missing from these, and so the code that we saved before it looked."""
    code = {f"{module}.py" for module in read_code(folder)}
    return {name: time for name, time in timestamps.items() if name not in code}


def _read(folder: Path, module: str) -> str | None:
    file = folder / f"{module}.py"
    return file.read_text(encoding="utf-8", errors="replace") if file.exists() else None


def write_file(path: str | os.PathLike[str], tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
    """An earlier file of ours is replaced in one step, and no other file at all."""
    given = path = Path(path)
    if path.is_symlink():  # It stays, and leads to the new file.
        path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent}.")
    if path.exists() and (not path.is_file() or (path.stat().st_size and not _is_ours(path))):
        raise ValueError(f"{given} exists, and is no saved cache or conversation. Choose another name.")
    # Safetensors refuses tensors that share memory.
    tensors = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    text, prefix = json.dumps(fields), f".xpos-unfinished-{zlib.crc32(os.fsencode(path.name)):08x}-"
    metadata = {"xpos_format": str(CACHE_FORMAT), "fields": text, "crc32": _checksum(tensors, text)}
    for left in path.parent.glob(f"{prefix}*"):  # By a save of this file that was killed.
        shutil.rmtree(left, ignore_errors=True)
    try:
        # A folder, since safetensors writes a temporary file of its own.
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
            save_file(tensors, draft := Path(folder, "draft"), metadata)
            os.replace(draft, path)
    except (SafetensorError, OSError) as error:
        raise OSError(f"Cannot write {given}: {getattr(error, 'strerror', None) or error}") from error


def read_file(path: str | os.PathLike[str]) -> FileContents:
    if not Path(path).is_file():
        raise ValueError(f"There is no file {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "xpos_format" not in metadata:
                raise ValueError(f"{path} is no saved cache or conversation.")
            if metadata["xpos_format"] != str(CACHE_FORMAT):
                raise ValueError(f"{path} has the format {metadata['xpos_format']!r}. Upgrade xpos-hf to open it.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError:
        raise ValueError(f"{path} is damaged, or is no saved cache or conversation.") from None
    if metadata.get("crc32") != _checksum(tensors, metadata.get("fields", "")):
        raise ValueError(f"{path} is damaged: its checksum is wrong.")
    return tensors, json.loads(metadata["fields"])


def _is_ours(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return "xpos_format" in (file.metadata() or {})
    except SafetensorError:
        return False


def _checksum(tensors: dict[str, Tensor], text: str) -> str:
    checksum = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)
