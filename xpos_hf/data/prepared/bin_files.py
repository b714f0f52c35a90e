"""Opening flat binary files of token ids (raw, NumPy, llm.c or Megatron), and checking them against their headers."""

import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError

ID_TYPES = ("uint8", "uint16", "int16", "uint32", "int32", "int64")

# llm.c starts a file with 256 integers: a date that tells the ids' type, a version, and the number of ids.
_LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}
_LLM_C_HEADER = 1024
_LLM_C_DATES = range(20240101, 20300101)

# Megatron's index has a version, a code for the type, and the numbers of sequences and of document borders. Then come
# each sequence's length, its first byte, and the borders, counted in sequences.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}

_OTHER_FORMATS = {b"PK\3\4": "torch.save", b"\x80\4\x95": "pickle", b"LITPKDS": "litgpt"}
_SAMPLE_BYTES = 1 << 18


class FlatFile(NamedTuple):
    """A file with `size` token ids from byte `offset` on. `starts` has each document's first index, if known."""

    path: str
    dtype: str
    offset: int
    size: int
    starts: np.ndarray | None = None

    @property
    def promises_separators(self) -> bool:
        """Whether the format puts a separator token before every document, as llm.c does."""
        return self.offset == _LLM_C_HEADER


def open_bin(file: str, vocab_size: int, stated_type: str | None) -> FlatFile:
    with open(file, "rb") as stream:
        head = stream.read(_SAMPLE_BYTES)
    if writer := next((name for magic, name in _OTHER_FORMATS.items() if head.startswith(magic)), None):
        raise InputError(f"{file} was written by {writer}. Save its ids with NumPy's tofile, or as a column input_ids.")
    indexes = [path for suffix in (".idx", ".IDX") if (path := Path(file).with_suffix(suffix)).is_file()]
    if indexes:
        flat = _of_megatron(file, indexes[0])
    elif head.startswith(np.lib.format.MAGIC_PREFIX):
        flat = _of_numpy(file)
    elif int.from_bytes(head[:4], "little") in _LLM_C_DATES and _has_llm_c_header(head):
        flat = _of_llm_c(file, head)
    else:
        dtype = stated_type or _widest_type(head, vocab_size)
        count, rest = divmod(os.path.getsize(file), np.dtype(dtype).itemsize)
        if rest or not count:
            raise InputError(f"{file} does not end with a whole id of the type {dtype}. Is it cut short?")
        return FlatFile(file, dtype, 0, count)
    held = (os.path.getsize(file) - flat.offset) / np.dtype(flat.dtype).itemsize
    if held != flat.size:
        raise InputError(f"{file} should hold {flat.size:,} ids, but has {max(held, 0):,.10g}. Is it cut short?")
    return flat


def _widest_type(head: bytes, vocab_size: int) -> str:
    """Guess the ids' dtype, widest first. Ids that are read with too wide a dtype are nearly always far too large."""
    for dtype in ("int64", "uint32"):
        ids = np.frombuffer(head, dtype, len(head) // np.dtype(dtype).itemsize)
        ids = ids[ids != 0]  # Zeros read alike in any width.
        if len(ids) and (np.abs(ids) < max(vocab_size, 1 << 16)).mean() > 0.9:
            return dtype
    return "uint16"


def _has_llm_c_header(head: bytes) -> bool:
    """Check for a real llm.c header, since two ordinary ids could spell one of its dates by chance."""
    return int.from_bytes(head[:4], "little") in _LLM_C_TYPES or not any(head[_LLM_C_HEADER // 2 : _LLM_C_HEADER])


def _of_llm_c(file: str, head: bytes) -> FlatFile:
    magic, _, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if magic not in _LLM_C_TYPES:
        raise InputError(f"{file} is one of llm.c's files, but holds no training text. Leave it out.")
    return FlatFile(file, _LLM_C_TYPES[magic], _LLM_C_HEADER, count)


def _of_numpy(file: str) -> FlatFile:
    """Open a NumPy file. In a two-dimensional array, each row starts a document."""
    try:
        array: Any = np.load(file, mmap_mode="r")
    except ValueError as error:
        raise InputError(f"{file} is a damaged NumPy file: {error}.") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise InputError(
            f"{file} holds {array.dtype} values of shape {array.shape}. "
            "Token ids must be a C-contiguous integer array with one or two dimensions."
        )
    starts = np.arange(len(array)) * array.shape[1] if array.ndim == 2 else None
    return FlatFile(file, array.dtype.str, array.offset, array.size, starts)


def _of_megatron(file: str, index: Path) -> FlatFile:
    data = index.read_bytes()
    try:
        magic, version, code, sequences, borders = _MEGATRON_HEADER.unpack_from(data)
        if magic != _MEGATRON_MAGIC or version != 1:
            raise ValueError
        dtype = _MEGATRON_TYPES[code]
        lengths = np.frombuffer(data, "<i4", sequences, _MEGATRON_HEADER.size)
        first_sequences = np.frombuffer(data, "<i8", borders, _MEGATRON_HEADER.size + 12 * sequences)
        ends = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
        return FlatFile(file, dtype, 0, int(ends[-1]), np.unique(ends[first_sequences]))
    except (struct.error, ValueError, KeyError, IndexError, OverflowError):
        raise InputError(f"{index} is damaged, or is not a Megatron index of integer token ids for {file}.") from None
