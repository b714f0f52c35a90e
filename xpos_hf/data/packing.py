"""Packing tokenized documents into full rows, and rows into batches."""

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from .caching import cached_dataset, digest, fingerprint_of
from .parts import Documents
from .tokenizing import anchor_tokens, opening_tokens, tokenize

logger = logging.getLogger(__name__)

Row = dict[str, np.ndarray]

_IGNORED = -100
_TOKENS_PER_WRITE = 1 << 20
_SHUFFLED_TOKENS = 1 << 22
_DOCUMENTS_TO_JUDGE_BY = 1000


def pack_documents(
    documents: Documents,
    tokenizer: PreTrainedTokenizerBase,
    row_length: int,
    *,
    separate_documents: bool = True,
    training_length: int | None = None,
    keep_remainder: bool = False,
    streaming: bool = False,
    seed: int = 0,
) -> datasets.Dataset | datasets.IterableDataset:
    """End each document with EOS, and cut the whole into rows of `input_ids` and `position_ids` for `collate_rows`.

    Args:
        separate_documents: Restart positions at each document, so that none sees or predicts another.
        training_length: If given, warn when most documents are too short to train offsets of this length.
        keep_remainder: Keep the tokens after the last full row as a shorter row, as suits validation.
        streaming: Write nothing to disk. The rows then never end, and are shuffled in a buffer by `seed`.
    """
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no eos_token to end documents with. Choose one that has.")
    if row_length < 2:
        raise InputError(f"A row must hold at least 2 tokens; got {row_length}.")
    packer = _Packer(documents, tokenizer, row_length, separate_documents, training_length, keep_remainder)
    column = datasets.List(datasets.Value("int32"))
    features = datasets.Features({"input_ids": column, "position_ids": column})
    if streaming:
        list(islice(packer.rows(), 1))  # Refuse a corpus that is too small now, not in the training loop.
        return datasets.IterableDataset.from_generator(partial(packer.endless_rows, seed), features)

    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = None if backend is None else [backend.model, backend.normalizer, backend.pre_tokenizer]
    fingerprint = digest(
        fingerprint_of(documents),
        sorted(tokenizer.get_vocab().items()),
        [rule and rule.__getstate__() for rule in rules or ()],
        [tokenizer.eos_token_id, opening_tokens(tokenizer), anchor_tokens(tokenizer)],
        [row_length, separate_documents, training_length, keep_remainder],
    )
    return cached_dataset(packer.rows, features, fingerprint, max(1, _TOKENS_PER_WRITE // row_length))


def collate_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """A `data_collator` for packed rows. The first token of a document is no target."""
    batch = {
        name: pad_sequence([torch.as_tensor(row[name], dtype=torch.long) for row in rows], batch_first=True)
        for name in ("input_ids", "position_ids")
    }
    # Filler has position 0 too, so each of its tokens is a document that nothing sees.
    return batch | {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, _IGNORED)}


@dataclass(frozen=True)
class _Packer:
    documents: Documents
    tokenizer: PreTrainedTokenizerBase
    row_length: int
    separate_documents: bool
    training_length: int | None
    keep_remainder: bool

    def rows(self) -> Iterator[Row]:
        tokens: list[int] = []
        opens: list[bool] = []
        total = count = short = length = 0
        for part, continues in tokenize(self.documents, self.tokenizer):
            part = part if continues else [*part, self.tokenizer.eos_token_id]
            tokens += part
            opens += [length == 0 and self.separate_documents][: len(part)] + [False] * (len(part) - 1)
            total, length = total + len(part), length + len(part)
            if not continues:
                count, short, length = count + 1, short + (length < (self.training_length or 0)), 0
                if count == _DOCUMENTS_TO_JUDGE_BY:  # A stream may never end.
                    self._warn_if_short(short, count)
            full = len(tokens) - len(tokens) % self.row_length
            for start in range(0, full, self.row_length):
                yield _row(tokens[start : start + self.row_length], opens[start : start + self.row_length])
            del tokens[:full], opens[:full]

        if total < (2 if self.keep_remainder else self.row_length):
            raise InputError(
                f"The text has only {total:,} tokens, too few to fill a row of {self.row_length:,}. Add text, or "
                "shorten the rows: data.row_length, which by default is model.training_length."
            )
        if count < _DOCUMENTS_TO_JUDGE_BY:
            self._warn_if_short(short, count)
        if self.keep_remainder and len(tokens) > 1:
            yield _row(tokens, opens)
        elif not self.keep_remainder:
            summary = f"{total:,} tokens of {count:,} document(s) fill {total // self.row_length:,} rows"
            logger.info("%s; the last %d are left over.", summary, len(tokens))

    def endless_rows(self, seed: int) -> Iterator[Row]:
        """One unbroken sequence, so that a resumed run can count its way back to the same row."""
        generator, capacity = random.Random(seed), max(1, _SHUFFLED_TOKENS // self.row_length)
        while True:
            waiting: list[Row] = []
            for row in self.rows():
                waiting.append(row)
                if len(waiting) > capacity:
                    yield waiting.pop(generator.randrange(len(waiting)))
            generator.shuffle(waiting)
            yield from waiting

    def _warn_if_short(self, short: int, count: int) -> None:
        if self.separate_documents and 2 * short > count:
            logger.warning(
                "%d of %d documents are shorter than training_length (%d tokens), so long offsets will get little "
                "training. Lower model.training_length, or set data.separate_documents=false.",
                short,
                count,
                self.training_length,
            )


def _row(tokens: list[int], opens: list[bool]) -> Row:
    column = np.arange(len(tokens), dtype=np.int32)
    positions = column - np.maximum.accumulate(column * np.array(opens))
    return {"input_ids": np.array(tokens, dtype=np.int32), "position_ids": positions}
