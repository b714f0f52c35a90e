"""Training a byte-level BPE tokenizer."""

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
    """Train a byte-level BPE tokenizer on documents.

    The tokenizer's only special token is `<|endoftext|>`, which is both its end-of-sequence (EOS) token and its padding
    token. It pads on the left, as batched generation needs.

    Text without spaces between its words, such as Chinese, takes much memory in BPE training. The tokenizer therefore
    learns from at most 200 bytes of such text per vocabulary entry, or 2 MB if that is more, and skips the rest.

    Args:
        documents: A list of strings, a `Corpus`, or a dataset whose rows hold a `text` or a chat.
        vocab_size: The largest size of the vocabulary, at least 257: the 256 bytes and the EOS token. A short text may
            give fewer tokens, so size the model by `len(tokenizer)`.
        max_characters: The number of characters to learn from, counted from the start of the documents.

    Returns:
        A fast Transformers tokenizer, which `save_pretrained` can save.

    Example:
        >>> from xpos_hf.data import Corpus, train_tokenizer
        >>> tokenizer = train_tokenizer(Corpus.open("book.txt"), vocab_size=270)
        >>> len(tokenizer), tokenizer.eos_token
        (270, '<|endoftext|>')
    """
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise InputError(f"vocab_size must be at least 257, for the 256 bytes and the EOS token; got {vocab_size}.")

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
