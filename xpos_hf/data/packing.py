"""Packing tokenized documents into full rows, and rows into batches."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import datasets
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from .caching import cached_dataset, digest, fingerprint_of
from .parts import Documents, holds_chats, parts_of
from .rows import IGNORED, ChatRows, TextRows
from .streams import endless_rows
from .tokenizing import anchor_tokens, opening_tokens

_TOKENS_PER_WRITE = 1 << 20

# Change this when the same chats and template would give other rows.
_CHATS_VERSION = 2

# A stream's warnings come when it has been read, so this many of its chats are read ahead.
_CHATS_AHEAD = 1000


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
) -> datasets.Dataset | datasets.IterableDataset:
    """End each document with EOS, and cut the whole into rows of `input_ids` and `position_ids` for `collate_rows`.

    Chats go through the tokenizer's template, and are cut only if they are longer than a row. Their rows also have
    `labels`, which leave out all but the assistant's turns.

    Args:
        separate_documents: Restart positions at each document, so that none sees or predicts another. Chats always do.
        training_length: If given, warn when most documents are too short to train offsets of this length.
        keep_remainder: Keep the tokens after the last full row as a shorter row, as suits validation.
        streaming: Write nothing to disk. The rows then never end, and are shuffled in a buffer by `seed`.
        shuffle_files: Stream the files of a `Corpus` in random order, and several at a time.
        keep_special_tokens: Read text that spells a special token as that token, as rendered chats need.
    """
    if isinstance(documents, Iterator):  # The first one shows whether they are chats, and has to be put back.
        first = list(islice(documents, 1))
        are_chats, documents = holds_chats(first), chain(first, documents)
    else:
        are_chats = holds_chats(documents)
    options = separate_documents, training_length, keep_remainder, keep_special_tokens
    packer = packer_for(are_chats, tokenizer, row_length, *options)
    features = datasets.Features(dict.fromkeys(packer.columns, datasets.List(datasets.Value("int32"))))
    if streaming:
        try_packing(packer, documents)
        rows = partial(endless_rows, packer, documents, seed, shuffle_files)
        return datasets.IterableDataset.from_generator(rows, features)

    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = None if backend is None else [backend.model, backend.normalizer, backend.pre_tokenizer]
    fingerprint = digest(
        fingerprint_of(documents),
        sorted(tokenizer.get_vocab().items()),
        [rule and rule.__getstate__() for rule in rules or ()],
        [tokenizer.eos_token_id, opening_tokens(tokenizer), anchor_tokens(tokenizer)],
        [row_length, *options, are_chats and [tokenizer.chat_template, tokenizer.special_tokens_map, _CHATS_VERSION]],
    )
    return cached_dataset(partial(packer.rows, [documents]), features, fingerprint, -(-_TOKENS_PER_WRITE // row_length))


def packer_for(are_chats: bool, tokenizer: Any, row_length: int, *args: Any, **kwargs: Any) -> TextRows | ChatRows:
    """The other arguments are those of `TextRows`."""
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no eos_token to end documents with. Choose one that has.")
    if row_length < 2:
        raise InputError(f"A row must hold at least 2 tokens; got {row_length}.")
    return ChatRows(tokenizer, row_length) if are_chats else TextRows(tokenizer, row_length, *args, **kwargs)


def try_packing(packer: TextRows | ChatRows, documents: Documents) -> None:
    """Refuse a corpus that is too small, and warn of what its chats lose, before the real work begins."""
    next(packer.rows([documents]))
    if isinstance(packer, ChatRows):
        deque(packer.rows([islice(parts_of(documents), _CHATS_AHEAD)]), maxlen=0)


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
