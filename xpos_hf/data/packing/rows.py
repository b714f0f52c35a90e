"""The type of a packed sequence, and the collator that batches such sequences.

A packer reads documents from one or more iterators, called *lanes*. A stream has several, which take turns at random.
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
BOTH_KINDS = "This source holds both chats and plain text. Put them in separate files, each with its own --data."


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
    """Collate packed sequences into a batch. Pass this function to `Trainer` as its `data_collator`.

    Shorter sequences are padded on the right. The label of each document's first token is -100, so that the model is
    not trained to predict one document from another, and so are the labels of the padding. The batch has no attention
    mask: the model finds the documents' boundaries from `position_ids`, in which the padding is one more document.

    Args:
        rows: Sequences as `pack_documents` returns them. Each is a mapping with `input_ids` and `position_ids`, and
            optionally `labels`, which default to `input_ids`.

    Returns:
        A dictionary of `input_ids`, `position_ids` and `labels`, each an int64 tensor of shape `[batch, seq]`. The
        labels are not shifted, since the model shifts them.

    Example:
        >>> from xpos_hf.data import collate_rows
        >>> two_documents = {"input_ids": [5, 6, 7, 8, 9], "position_ids": [0, 1, 2, 0, 1]}
        >>> collate_rows([two_documents])["labels"].tolist()
        [[-100, 6, 7, -100, 9]]
    """

    def padded(name: str) -> torch.Tensor:
        columns = (row["input_ids" if name == "labels" and row.get(name) is None else name] for row in rows)
        return pad_sequence([torch.as_tensor(column, dtype=torch.long) for column in columns], batch_first=True)

    batch = {name: padded(name) for name in ("input_ids", "position_ids", "labels")}
    positions = batch["position_ids"]
    # Padding has position 0 too. It is renumbered as one document, since FlashAttention needs memory per document.
    is_padding = positions.flip(1).cumsum(1).flip(1) == 0
    renumbered = torch.where(is_padding, is_padding.cumsum(1) - 1, positions)
    return batch | {"position_ids": renumbered, "labels": batch["labels"].masked_fill(positions == 0, IGNORED)}
