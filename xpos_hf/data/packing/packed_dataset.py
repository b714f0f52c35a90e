"""Documents as a dataset of packed rows."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from ...errors import InputError
from ...text.tokenizing import anchor_tokens, opening_tokens, special_tokens
from ..caching import cached_dataset, digest, fingerprint_of
from ..left_out import MAX_LEFT_OUT, require_share
from ..parts import Documents, files_of, holds_chats
from .chat_packer import ChatRows
from .rows import Row
from .survey import check_sample
from .text_packer import TextRows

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
        are_chats = holds_chats(first)
        documents = chain(first, documents)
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
    **of_text: Any,
) -> TextRows | ChatRows:
    require_share(max_left_out)
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no eos_token to end documents with. Choose one that has.")
    if row_length < 2:
        raise InputError(f"A row must hold at least 2 tokens; got {row_length}.")
    if are_chats:
        return ChatRows(tokenizer, row_length, keep_special_tokens, max_left_out)
    return TextRows(tokenizer, row_length, keep_special_tokens=keep_special_tokens, **of_text)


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


_SHUFFLED_TOKENS = 1 << 22


# One file may be far larger than the buffer, so shuffling their order is not enough.
_FILES_AT_ONCE = 8


def endless_rows(packer: TextRows | ChatRows, documents: Any, seed: int, shuffle_files: bool) -> Iterator[Row]:
    """In an order that follows from the seed."""
    if isinstance(packer, ChatRows):  # A run that is under way does not stop for what a sample of its chats missed.
        packer = replace(packer, max_left_out=1)
    generator = random.Random(seed)
    capacity = max(1, _SHUFFLED_TOKENS // packer.row_length)
    count = len(files_of(documents)) if shuffle_files else 0
    while True:
        lanes = [documents]
        if count > 1:
            order = generator.sample(range(count), count)
            width = min(count, _FILES_AT_ONCE)
            lanes = [map(itemgetter(1), documents.parts_in(order[lane::width])) for lane in range(width)]
        waiting: list[Row] = []
        for row in packer.rows(lanes, generator):
            waiting.append(row)
            if len(waiting) > capacity:
                yield waiting.pop(generator.randrange(len(waiting)))
        generator.shuffle(waiting)
        yield from waiting
