"""The file of a saved cache: safetensors, with a format number, JSON fields and a checksum in its metadata."""

import json
import os
import uuid
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT = 1

FileContents = tuple[dict[str, Tensor], dict[str, Any]]


def write_file(path: str | os.PathLike[str], tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
    """An earlier file of ours is replaced in one step, and no other file at all."""
    path = Path(path)
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent}.")
    if path.exists() and (not path.is_file() or (path.stat().st_size and not _is_ours(path))):
        raise ValueError(f"{path} exists, and is no saved cache or conversation. Choose another name.")
    # Safetensors refuses tensors that share memory.
    tensors = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    text, draft = json.dumps(fields), path.with_name(f".xpos-unfinished-{uuid.uuid4().hex}")
    try:
        save_file(tensors, draft, {"xpos_format": str(FORMAT), "fields": text, "crc32": _checksum(tensors, text)})
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_file(path: str | os.PathLike[str]) -> FileContents:
    if not Path(path).is_file():
        raise ValueError(f"There is no file {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "xpos_format" not in metadata:
                raise ValueError(f"{path} is no saved cache or conversation.")
            if metadata["xpos_format"] != str(FORMAT):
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
