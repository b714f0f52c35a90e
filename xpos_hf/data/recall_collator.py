"""The recipes' recall exercises, for a `Trainer` of your own."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from .mixture.recalling import RecallExercises
from .packing.rows import IGNORED

Example = Mapping[str, Any]

_MOST_HELD_OUT = 100_000


class RecallCollator:
    """A `data_collator` for language modelling that also teaches a model's global layers to recall.

    In a share of the text, it pastes earlier passages of the same sequence in again, and invented facts that are
    stated more than once. Only recall can predict them. The sequences keep their lengths, and are padded on the right.

    The random choices depend on `seed` and on the batch's tokens. So a resumed run gets the same exercises, and a
    sequence gets new ones whenever it is batched with others than before.

    Args:
        tokenizer: The model's tokenizer, with which the facts' numbers are written.
        share: The share of the text that becomes exercises, counted in stretches of 512 tokens.
        eval_dataset: Trainer uses one collator for training and evaluation. Pass your evaluation set here too, and its
            sequences get no exercises, so that its loss is that of plain text.
        seed: Another seed gives other exercises.

    Each example needs `input_ids`, and may have `attention_mask`, `position_ids` and `labels`. A sequence that gets
    exercises becomes one document of plain text, made of the tokens that were labelled.

    Example:
        >>> collator = RecallCollator(tokenizer, eval_dataset=validation)
        >>> Trainer(model, args, train_dataset=training, eval_dataset=validation, data_collator=collator).train()
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        share: float = 0.5,
        eval_dataset: Iterable[Example] = (),
        seed: int = 0,
    ) -> None:
        if not 0 <= share <= 1:
            raise InputError(f"share must be from 0 to 1; got {share!r}.")
        if seed < 0:
            raise InputError(f"seed must be 0 or more; got {seed!r}.")
        self._exercises = RecallExercises(share, 0, 0, tokenizer.all_special_ids, seed, tokenizer)
        self._pad_token_id = tokenizer.pad_token_id or 0
        self._held_out = set()
        for count, example in enumerate(eval_dataset):
            if count == _MOST_HELD_OUT:
                raise InputError(f"eval_dataset is endless, or has more than {count:,} examples. Take a part of it.")
            self._held_out.add(_digest(_columns(example)))

    def __call__(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        rows = [_columns(example) for example in examples]
        digests = [_digest(row) for row in rows]
        salt = zlib.crc32(b"".join(digests))
        for index, digest in enumerate(digests):
            if digest not in self._held_out:
                rows[index] = self._exercises.put_into(rows[index], salt)

        def padded(columns: Iterable[Tensor], value: int) -> Tensor:
            return pad_sequence([column[0] for column in columns], batch_first=True, padding_value=value)

        fillers = {"input_ids": self._pad_token_id, "labels": IGNORED}
        batch = {name: padded((row[name] for row in rows), value) for name, value in fillers.items()}
        if any(example.get("position_ids") is not None for example in examples):
            batch["position_ids"] = padded((row["position_ids"] for row in rows), 0)
        if len({row["input_ids"].shape for row in rows}) > 1:
            batch["attention_mask"] = padded((torch.ones_like(row["input_ids"]) for row in rows), 0)
        return batch


def _digest(row: dict[str, Tensor]) -> bytes:
    return hashlib.blake2b(row["input_ids"].numpy().tobytes(), digest_size=16).digest()


def _columns(example: Example) -> dict[str, Tensor]:
    """As a batch of one, without padding. The first token of a document is no target."""
    if not isinstance(example, Mapping) or example.get("input_ids") is None:
        raise InputError("RecallCollator needs examples with input_ids. Tokenize the dataset first.")

    def column(name: str, default: Any) -> Tensor:
        given = example.get(name)
        return torch.tensor(np.asarray(default if given is None else given), dtype=torch.long)

    ids = column("input_ids", None)
    is_real = column("attention_mask", torch.ones_like(ids)).bool()
    positions = column("position_ids", is_real.cumsum(0) - 1)
    labels = column("labels", ids).masked_fill(positions == 0, IGNORED)
    return {"input_ids": ids[None, is_real], "position_ids": positions[None, is_real], "labels": labels[None, is_real]}
