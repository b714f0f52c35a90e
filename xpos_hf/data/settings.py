"""The `data` section of a recipe: how a training run reads and packs its text."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from ..hub.privacy import short_name
from .left_out import MAX_LEFT_OUT


@dataclass
class DataSettings:
    """The `data` section of a `Recipe`. docs/data.md explains the settings in full.

    Args:
        text_column: The column of a table that holds the text or the chats. By default it is detected.
        config: The configuration name of a Hub dataset.
        split: The split to train on. The default is `"train"`, and `"all"` reads every file.
        separator: The string between documents in plain text files. By default each file is one document.
        encoding: The character encoding of text files.
        streaming: Whether to tokenize during training instead of beforehand. It needs `training.max_steps`.
        tokenizer: The folder or Hub name of a tokenizer. By default a run uses the tokenizer of `start_from` or of its
            prepared data, or else trains a new one.
        tokenizer_characters: The number of characters that a new tokenizer learns from.
        row_length: The length of each training sequence in tokens. By default it follows the model's training length,
            up to 2,048 with `start_from`, and grows to hold the longest chat, up to 4,096.
        separate_documents: Whether documents that are packed into one sequence are kept from attending to each other.
        validation_split: The split to validate on. By default it is `"validation"`, if the source has one.
        validation_fraction: The share of the text to hold out if there is no validation split.
        validation_tokens: The number of tokens to score at each validation.
        keep_special_tokens: Whether text that spells a special token is encoded as that token.
        max_left_out: The largest share of a source's text that may be skipped without stopping the run.
        sources: The sources to train on if none is passed to `train`. Each is a path, or a mapping with a `path` and
            options such as `weight`.
        copying: The share of the text that is replaced with copying exercises, in which passages repeat so that the
            model learns to use its context. A model with global layers gets recall exercises: see `RecallCollator`.
        copying_drill_steps: With `copying`, the number of initial steps that train only on repeated random tokens. The
            default is 200, or 0 with `start_from` or with global layers that use `global_key_shift`.
        long_rows: The share of the steps, at the end of the run, that train on longer sequences.
        long_row_length: The length of those longer sequences in tokens.
    """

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
    """Return the name under which a source appears in logs. A glob is named after its folder."""
    path = source["path"]
    folder = os.path.dirname(re.split(r"[*?[]", path)[0])
    return short_name(
        os.path.join(os.curdir, folder) if re.search(r"[*?[]", path) and not os.path.exists(path) else path
    )
