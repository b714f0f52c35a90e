"""Reading a folder that `xpos-hf prepare` wrote: a tokenizer, shards of packed sequences, and a record of them."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset

from ...errors import InputError
from ..caching import digest
from .shard_format import ShardRows, damaged, is_intact

RECORD = "_prepared.json"
FORMAT = 1
SPLITS = ("train", "validation")

# About this many bytes of shards are checked before a run's first step. The rest are checked on first use.
_BYTES_CHECKED_AHEAD = 1 << 30


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        if record["format"] > FORMAT:
            raise InputError(f"{folder} was prepared by a newer xpos-hf. Upgrade to use it.")
        return {key: record[key] for key in ("format", "finished", "identity", "row_length", "sources")}
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"{folder / RECORD} is damaged. Prepare the data again, with --overwrite.") from None


def finished_record(folder: Path) -> dict[str, Any]:
    if not (record := read_record(folder))["finished"]:
        raise InputError(f"{folder} is not fully prepared. Wait for `xpos-hf prepare`, or run it again to go on.")
    return record


def require_identity(folder: Path, identity: dict[str, Any]) -> None:
    if read_record(folder)["identity"] != identity:
        raise InputError(f"Stopped: another command has begun to prepare other data in {folder}.")


@dataclass(frozen=True)
class PreparedSplit:
    """One split of one prepared source. It rereads the record each time, since each node's copy may differ."""

    folder: Path
    source: int
    split: str

    @property
    def identity(self) -> str:
        self._check_sizes()
        return digest([shard["checksum"] for shard in self._listed()])

    def check(self) -> None:
        self._check_sizes()
        shards = self._listed()
        for shard in shards[:: 1 + sum(shard["bytes"] for shard in shards) // _BYTES_CHECKED_AHEAD]:
            if not is_intact(str(file := self.folder / shard["file"]), shard["checksum"]):
                raise damaged(file)

    def rows(self, tokenizer: Any, row_length: int, separate_documents: bool) -> Any:
        if (prepared := finished_record(self.folder)["row_length"]) != row_length:
            remedy = f"Set data.row_length={prepared}, or prepare it again with this recipe."
            raise InputError(
                f"{self.folder} has rows of {prepared:,} tokens, not the recipe's {row_length:,}. {remedy}"
            )
        shards = [(str(self.folder / shard["file"]), shard["rows"], shard["checksum"]) for shard in self._listed()]
        return ConcatDataset([ShardRows(*x, row_length, separate_documents) for x in shards])  # type: ignore[misc]

    def _check_sizes(self) -> None:
        for shard in self._listed():
            if not os.path.isfile(file := self.folder / shard["file"]) or os.path.getsize(file) != shard["bytes"]:
                raise damaged(file)

    def _listed(self) -> list[dict[str, Any]]:
        return finished_record(self.folder)["sources"][self.source][self.split]
