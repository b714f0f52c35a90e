"""Packing tokenized documents into full rows, and rows into batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import datasets
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from .caching import cached_dataset, digest, fingerprint_of
from .left_out import MAX_LEFT_OUT, require_share
from .parts import Documents, holds_chats
from .rows import IGNORED, ChatRows, TextRows
from .streams import endless_rows
from .survey import check_sample
from .tokenizing import anchor_tokens, opening_tokens, special_tokens

_TOKENS_PER_WRITE = 1 << 20

# Change this when the same documents and tokenizer would give other rows.
_ROWS_VERSION = 3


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
    shuffle_files: bool = True,
    keep_special_tokens: bool = False,
    max_left_out: float = MAX_LEFT_OUT,
) -> datasets.Dataset | datasets.IterableDataset:
    """End each document with EOS, and cut the whole into rows of `input_ids` and `position_ids` for `collate_rows`.

    Chats go through the tokenizer's template. Of one that is longer than a row, only the start is kept. Their rows
    also have `labels`, which leave out all but the assistant's turns.

    Args:
        separate_documents: Restart positions at each document, so that none sees or predicts another. Chats always do.
        training_length: If given, warn when most documents are too short to train offsets of this length.
        keep_remainder: Keep the tokens after the last full row as a shorter row, as suits validation.
        streaming: Write nothing to disk. The rows then never end, and are shuffled in a buffer by `seed`.
        shuffle_files: Stream the files of a `Corpus` in random order, and several at a time.
        keep_special_tokens: Read text that spells a special token as that token, as rendered chats need.
        max_left_out: The share of the chats that the template or the rows' length may leave out. More is refused.
    """
    if isinstance(documents, Iterator):  # The first one shows whether they are chats, and has to be put back.
        first = list(islice(documents, 1))
        are_chats, documents = holds_chats(first), chain(first, documents)
    else:
        are_chats = holds_chats(documents)
    options: dict[str, Any] = {"separate_documents": separate_documents, "training_length": training_length}
    packer = packer_for(are_chats, tokenizer, row_length, keep_special_tokens, max_left_out, **options)
    return pack(packer, documents, keep_remainder, streaming, seed, shuffle_files)


def packer_for(
    are_chats: bool,
    tokenizer: Any,
    row_length: int,
    keep_special_tokens: bool = False,
    max_left_out: float = MAX_LEFT_OUT,
    legacy: bool = False,
    **of_text: Any,
) -> TextRows | ChatRows:
    require_share(max_left_out)
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no eos_token to end documents with. Choose one that has.")
    if row_length < 2:
        raise InputError(f"A row must hold at least 2 tokens; got {row_length}.")
    if are_chats:
        return ChatRows(tokenizer, row_length, keep_special_tokens, max_left_out, legacy)
    return TextRows(tokenizer, row_length, keep_special_tokens=keep_special_tokens, legacy=legacy, **of_text)


def pack(
    packer: TextRows | ChatRows,
    documents: Documents,
    keep_remainder: bool = False,
    streaming: bool = False,
    seed: int = 0,
    shuffle_files: bool = True,
) -> datasets.Dataset | datasets.IterableDataset:
    if isinstance(packer, TextRows):
        packer = replace(packer, keep_remainder=keep_remainder)
    features = datasets.Features(dict.fromkeys(packer.columns, datasets.List(datasets.Value("int32"))))
    if streaming:
        check_sample(packer, documents)
        rows = partial(endless_rows, packer, documents, seed, shuffle_files)
        return datasets.IterableDataset.from_generator(rows, features)

    tokenizer = packer.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = None if backend is None else [backend.model, backend.normalizer, backend.pre_tokenizer]
    fingerprint = digest(
        fingerprint_of(documents),
        sorted(tokenizer.get_vocab().items()),
        [rule and rule.__getstate__() for rule in rules or ()],
        [tokenizer.eos_token_id, opening_tokens(tokenizer), anchor_tokens(tokenizer)],
        [tokenizer.chat_template, tokenizer.special_tokens_map, special_tokens(tokenizer)],
        [_ROWS_VERSION, repr(replace(packer, tokenizer=None))],
    )
    rows_per_write = -(-_TOKENS_PER_WRITE // packer.row_length)
    return cached_dataset(partial(packer.rows, [documents]), features, fingerprint, rows_per_write)


def collate_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """A `data_collator` for packed rows. The first token of a document is no target."""

    def padded(name: str) -> torch.Tensor:
        columns = (row["input_ids" if name == "labels" and row.get(name) is None else name] for row in rows)
        return pad_sequence([torch.as_tensor(column, dtype=torch.long) for column in columns], batch_first=True)

    batch = {name: padded(name) for name in ("input_ids", "position_ids", "labels")}
    positions = batch["position_ids"]
    # Filler comes with position 0 too. It is made one document, since FlashAttention needs memory for each.
    is_filler = positions.flip(1).cumsum(1).flip(1) == 0
    renumbered = torch.where(is_filler, is_filler.cumsum(1) - 1, positions)
    return batch | {"position_ids": renumbered, "labels": batch["labels"].masked_fill(positions == 0, IGNORED)}
