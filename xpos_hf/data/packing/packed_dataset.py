"""Turning documents into a dataset of packed sequences, cached on disk or streamed."""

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

# Increase this when the same documents and tokenizer would give different sequences. It invalidates the cache.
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
    """Tokenize documents and pack them into training sequences of one length.

    Each document is ended with the tokenizer's end-of-sequence (EOS) token. The documents are then concatenated and cut
    into sequences of `row_length` tokens, each of which is one row of the returned dataset. The `position_ids` restart
    at 0 with each document, which is how the model keeps documents from attending to each other. Use `collate_rows` as
    the data collator.

    Chats are rendered with the tokenizer's chat template and packed whole, with padding at the end of a row. A chat
    that is longer than `row_length` is truncated to its start. Rows of chats also have `labels`, which are -100 except
    in the assistant's replies.

    Unless `streaming` is set, the rows are written to the cache of `datasets`, under `HF_DATASETS_CACHE`.

    Args:
        documents: A list of strings, a `Corpus`, or a dataset whose rows hold a `text` or a chat. Plain text and chats
            cannot be mixed in one call.
        tokenizer: The model's tokenizer. It must have an `eos_token`.
        row_length: The length of each sequence in tokens, at least 2.
        separate_documents: Whether to restart the positions at each document, so that no document attends to or
            predicts another. Chats are always separated.
        training_length: The model's `training_length` in tokens. If it is given, a warning is logged when most
            documents are shorter, since attention over long distances then gets little training.
        keep_remainder: Whether to keep the tokens after the last full sequence of plain text as one shorter sequence.
            This suits validation data.
        streaming: Whether to tokenize on the fly and write nothing to disk. The dataset then repeats without end, so
            set `max_steps` in `TrainingArguments`. Its rows are shuffled in a buffer.
        seed: The seed for shuffling, when streaming.
        shuffle_files: When streaming a `Corpus`, whether to read its files in random order and several at a time.
        keep_special_tokens: Whether text that spells a special token, such as `<|endoftext|>`, is encoded as that
            token. By default it is encoded as ordinary text. Set this for chats that are already rendered as text.
        max_left_out: The largest share of the chats' characters, from 0 to 1, that may be lost to truncation or
            dropped by the chat template. A larger loss raises a `ValueError`, and a smaller one logs a warning.

    Returns:
        A `datasets.Dataset`, or a `datasets.IterableDataset` when streaming, with the columns `input_ids` and
        `position_ids`, and `labels` for chats.

    Example:
        >>> from transformers import AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.data import Corpus, pack_documents
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> dataset = pack_documents(Corpus.open("my-texts"), tokenizer, row_length=64)
        >>> dataset.column_names, len(dataset[0]["input_ids"])
        (['input_ids', 'position_ids'], 64)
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
        raise InputError(f"row_length must be at least 2 tokens; got {row_length}.")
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
    """Yield shuffled sequences without end, in an order that the seed determines."""
    if isinstance(packer, ChatRows):  # Do not stop mid-run for losses that the initial sample missed.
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
