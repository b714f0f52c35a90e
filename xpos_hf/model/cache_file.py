"""The file format of a saved cache: safetensors, with a format number, JSON fields and a checksum as metadata."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .history import History
from .positions import BlockRule, Positions
from .storage import Archive, Storage

CACHE_FORMAT = 1


FileContents = tuple[dict[str, Tensor], dict[str, Any]]


def tensors_of(history: History | None, layers: Sequence[Storage]) -> dict[str, Tensor]:
    if history is None:
        return {}
    tensors = {"padding": history.padding, "complete_from": history.complete_from}
    tensors |= {"last": torch.stack(history.last), "slots": torch.stack(history.slots)}
    if history.archive is not None:
        tensors["archive"] = history.archive
    is_empty = ~history.slots.is_real[:, None, :, None]
    for index, layer in enumerate(layers):
        stored = layer.tensors
        if layer.keys is not None and not isinstance(layer, Archive):  # Empty slots may hold cropped keys.
            stored = [tensor.masked_fill(is_empty.to(tensor.device), 0) for tensor in stored]
        for kind, listed in (("layers", stored), ("archives", layer.archive.tensors if layer.archive else ())):
            tensors |= {f"{kind}.{index}.{at}": tensor for at, tensor in enumerate(listed)}
    return tensors


def history_in(tensors: dict[str, Tensor], rule: BlockRule, length: int) -> History:
    counts = tensors["padding"], tensors["complete_from"]
    tokens = Positions(*tensors["last"]), Positions(*tensors["slots"])
    return History(rule, 0, None, length, *counts, *tokens, tensors.get("archive"))


def layer_in(tensors: dict[str, Tensor], index: int, kind: type[Storage]) -> Storage:
    def listed(name: str) -> list[Tensor]:
        return [tensors[key] for at in range(2) if (key := f"{name}.{index}.{at}") in tensors]

    archived = listed("archives")
    return kind(listed("layers")).with_archive(Archive(archived) if archived else None)


def write_file(path: str | os.PathLike[str], tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
    """Write atomically. An earlier saved cache is replaced, and any other file is refused."""
    given = path = Path(path)
    if path.is_symlink():  # The link stays, and points to the new file.
        path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent}.")
    if path.exists() and (not path.is_file() or (path.stat().st_size and not _is_ours(path))):
        raise ValueError(f"{given} exists, and is no saved cache or conversation. Choose another name.")
    # Safetensors refuses tensors that share memory.
    tensors = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    text = json.dumps(fields)
    prefix = f".xpos-unfinished-{zlib.crc32(os.fsencode(path.name)):08x}-"
    metadata = {"xpos_format": str(CACHE_FORMAT), "fields": text, "crc32": _checksum(tensors, text)}
    for left in path.parent.glob(f"{prefix}*"):  # Left by a save of this file that was killed.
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
