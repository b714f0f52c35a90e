"""Training a tokenizer, and turning documents into tokens."""

from collections.abc import Iterator
from itertools import takewhile

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..errors import InputError
from .parts import Documents, Part, parts_of

END_OF_TEXT = "<|endoftext|>"

# A batch is spread over all cores by the tokenizer, at about 100 bytes of memory for each character.
_BATCH_CHARACTERS = 1 << 18


def train_tokenizer(
    documents: Documents, vocab_size: int, *, max_characters: int = 100_000_000
) -> PreTrainedTokenizerBase:
    """A byte-level BPE of at most `vocab_size` tokens, learnt from the first `max_characters` of the documents."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise InputError(f"vocab_size must be at least 257, for the bytes and the end of text; got {vocab_size}.")

    def sample() -> Iterator[str]:
        size = 0
        for part in parts_of(documents):
            yield part["text"]
            if (size := size + len(part["text"])) >= max_characters:
                return

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sample(), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text, such as Llama's BOS."""
    first = tokenizer("a", add_special_tokens=False)["input_ids"][0]
    return list(takewhile(lambda token: token != first, tokenizer("a")["input_ids"]))


def encode(tokenizer: PreTrainedTokenizerBase, texts: list[str], special: bool = False) -> list[list[int]]:
    """Unless `special`, text that spells a special token stays text, since it could end a document."""
    options = {"add_special_tokens": False, "split_special_tokens": not special, "return_attention_mask": False}
    return tokenizer(texts, verbose=False, **options)["input_ids"]


def tokenize(
    documents: Documents, tokenizer: PreTrainedTokenizerBase, special: bool = False
) -> Iterator[tuple[list[int], bool]]:
    """The tokens of each part, and whether its document continues."""
    opening, at_start = opening_tokens(tokenizer), True
    for batch in _batches(documents):
        for part, tokens in zip(batch, encode(tokenizer, [part["text"] for part in batch], special), strict=True):
            yield opening + tokens if at_start else tokens, part["continues"]
            at_start = not part["continues"]


def _batches(documents: Documents) -> Iterator[list[Part]]:
    batch, size = [], 0
    for part in parts_of(documents):
        batch.append(part)
        if (size := size + len(part["text"]) + 1) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
