"""Training a tokenizer."""

import logging
import re
from collections.abc import Iterator

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ...errors import InputError
from ..parts import Documents, parts_of

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"


# BPE training holds every distinct word, at about 75 times its size. Where words have no spaces between them, as in
# Chinese, nearly all are distinct. So such text has a budget in bytes, which grows with the tokens to learn.
_UNSPACED = re.compile(r"\S{32,}|[^\s\0-\u0dff]{3,}")


_UNSPACED_BYTES_PER_TOKEN = 200
_UNSPACED_BYTES = 2_000_000


def train_tokenizer(
    documents: Documents, vocab_size: int, *, max_characters: int = 100_000_000
) -> PreTrainedTokenizerBase:
    """A byte-level BPE of at most `vocab_size` tokens, learnt from the first `max_characters` of the documents."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise InputError(f"vocab_size must be at least 257, for the bytes and the end of text; got {vocab_size}.")

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_sample(documents, max_characters, vocab_size), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


def _sample(documents: Documents, max_characters: int, vocab_size: int) -> Iterator[str]:
    seen: set[str] = set()
    size = 0
    left_out = 0
    budget = max(_UNSPACED_BYTES, _UNSPACED_BYTES_PER_TOKEN * vocab_size)
    for part in parts_of(documents):
        new = set(_UNSPACED.findall(part["text"])) - seen
        if (cost := sum(len(run.encode()) for run in new)) <= budget:
            seen |= new
            budget -= cost
            yield part["text"]
        else:
            left_out += len(part["text"])
        if (size := size + len(part["text"])) >= max_characters:
            break
    if left_out:
        logger.info("To bound memory, the tokenizer skipped %s characters with few spaces.", f"{left_out:,}")
