"""Packed rows, and batches of them.

A packer reads one or more *lanes* of documents. A stream has several, which take turns at random.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

Row = dict[str, np.ndarray]
Item = TypeVar("Item")

IGNORED = -100
BOTH_KINDS = "This source holds both chats and plain text. Give each kind as a --data of its own."


def at_random_from(lanes: list[Iterator[Item]], generator: random.Random | None) -> Iterator[Item]:
    while len(lanes) > 1 and generator is not None:
        lane = generator.choice(lanes)
        try:
            yield next(lane)
        except StopIteration:
            lanes.remove(lane)
    for lane in lanes:
        yield from lane


def collate_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """A `data_collator` for packed rows. The first token of a document is no target."""

    def padded(name: str) -> torch.Tensor:
        columns = (row["input_ids" if name == "labels" and row.get(name) is None else name] for row in rows)
        return pad_sequence([torch.as_tensor(column, dtype=torch.long) for column in columns], batch_first=True)

    batch = {name: padded(name) for name in ("input_ids", "position_ids", "labels")}
    positions = batch["position_ids"]
    # Padding comes with position 0 too. It is made one document, since FlashAttention needs memory for each.
    is_padding = positions.flip(1).cumsum(1).flip(1) == 0
    renumbered = torch.where(is_padding, is_padding.cumsum(1) - 1, positions)
    return batch | {"position_ids": renumbered, "labels": batch["labels"].masked_fill(positions == 0, IGNORED)}
