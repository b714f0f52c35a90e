"""How a run reads and packs its sources: the `data` section of a recipe."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from ..hub.privacy import short_name
from .left_out import MAX_LEFT_OUT


@dataclass
class DataSettings:
    text_column: str | None = None
    config: str | None = None
    split: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    streaming: bool = False
    tokenizer: str | None = None
    tokenizer_characters: int = 100_000_000
    row_length: int | None = None
    separate_documents: bool = True
    validation_split: str | None = None
    validation_fraction: float = 0.02
    validation_tokens: int = 262_144
    keep_special_tokens: bool = False
    max_left_out: float = MAX_LEFT_OUT
    sources: list[Any] = field(default_factory=list)
    copying: float = 0.0
    copying_drill_steps: int | None = None
    long_rows: float = 0.0
    long_row_length: int = 8192


def name_of(source: dict[str, Any]) -> str:
    """A glob goes by its folder."""
    path = source["path"]
    folder = os.path.dirname(re.split(r"[*?[]", path)[0])
    return short_name(
        os.path.join(os.curdir, folder) if re.search(r"[*?[]", path) and not os.path.exists(path) else path
    )
