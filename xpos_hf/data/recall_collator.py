"""A data collator that adds the recipes' recall exercises to the batches of any `Trainer`."""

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
    """A data collator for causal language modelling that also trains a model's global layers to recall earlier text.

    Global layers (`XPosConfig.global_layers`) attend to the whole document, but a small model is slow to learn to use
    them from ordinary text. This collator overwrites a share of each sequence with *recall exercises*: copies of
    earlier passages of the same sequence, and invented facts that are stated more than once. The model can predict
    these only by recalling them. Sequences keep their lengths, and are padded on the right.

    Each example needs `input_ids`, and may have `attention_mask`, `position_ids` and `labels`. A sequence that gets
    exercises becomes one document of plain text, made of those of its tokens that had labels. The batch has `input_ids`
    and `labels` of shape `[batch, seq]`, with `position_ids` if any example had them, and with `attention_mask` if the
    sequences differ in length.

    The random choices depend only on `seed` and on the batch's tokens. A resumed run therefore gets the same exercises,
    and a sequence gets new ones whenever it is batched with different sequences.

    Args:
        tokenizer: The model's tokenizer, which encodes the numbers in the invented facts.
        share: The share of the text that becomes exercises, from 0 to 1. Each stretch of 512 tokens is chosen with this
            probability.
        eval_dataset: Your evaluation set, of at most 100,000 examples. `Trainer` uses one collator for training and
            evaluation. Sequences that are given here get no exercises, so the evaluation loss is that of plain text.
        seed: The seed for the exercises, 0 or more.

    Example:
        >>> from transformers import AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.data import Corpus, RecallCollator, pack_documents
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> dataset = pack_documents(Corpus.open("book.txt"), tokenizer, row_length=512)
        >>> collator = RecallCollator(tokenizer, share=0.5)  # Pass it to Trainer as data_collator.
        >>> collator([dataset[0], dataset[1]])["input_ids"].shape
        torch.Size([2, 512])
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
                raise InputError(
                    f"eval_dataset is endless, or has more than {count:,} examples. Pass a smaller subset."
                )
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
    """Return an example as a batch of one without padding. The first token of a document gets no label."""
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
