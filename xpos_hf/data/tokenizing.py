"""Training a tokenizer, and turning documents into tokens."""

import logging
import re
from collections.abc import Iterator
from itertools import takewhile

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..errors import InputError
from .parts import Documents, Part, parts_of

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"

# BPE training holds every distinct word, at about 75 times its size. Where words have no spaces between them, as in
# Chinese, nearly all are distinct. So such text has a budget in bytes, which grows with the tokens to learn.
_UNSPACED = re.compile(r"\S{32,}|[^\s\0-\u0dff]{3,}")
_UNSPACED_BYTES_PER_TOKEN, _UNSPACED_BYTES = 200, 2_000_000

# A private-use character, which no tokenizer merges with what follows it.
_ANCHOR = "\ue000"

# A batch is spread over all cores by the tokenizer, at about 100 bytes of memory for each character.
_BATCH_CHARACTERS = 1 << 18
_BATCH_PIECES = 4096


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
    size, left_out, budget = 0, 0, max(_UNSPACED_BYTES, _UNSPACED_BYTES_PER_TOKEN * vocab_size)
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


def anchor_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Some tokenizers, such as Llama 2's, put a space before each text. These tokens take it, ahead of a later part."""
    anchor, alone, joined = encode(tokenizer, [_ANCHOR, "a", f"{_ANCHOR}a"])
    return anchor if joined[: len(anchor)] == anchor and joined[len(anchor) :] != alone else []


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text, such as Llama's BOS."""
    first = tokenizer("a", add_special_tokens=False)["input_ids"][0]
    return list(takewhile(lambda token: token != first, tokenizer("a")["input_ids"]))


def encode(tokenizer: PreTrainedTokenizerBase, texts: list[str], special: bool = False) -> list[list[int]]:
    """Unless `special`, text that spells a special token stays text, since it could end a document."""
    options = {"add_special_tokens": False, "split_special_tokens": not special, "return_attention_mask": False}
    return tokenizer(texts, verbose=False, **options)["input_ids"]


def encode_pieces(tokenizer: PreTrainedTokenizerBase, pieces: list[str]) -> list[int]:
    """One rendered text, in which no token may lie across the end of a piece."""
    anchor = anchor_tokens(tokenizer)
    [tokens] = encode(tokenizer, pieces[:1], special=True)
    for start in range(1, len(pieces), _BATCH_PIECES):
        batch = pieces[start : start + _BATCH_PIECES]
        anchored = encode(tokenizer, [_ANCHOR * bool(anchor) + piece for piece in batch], special=True)
        for piece, ids in zip(batch, anchored, strict=True):
            tokens += ids[len(anchor) :] if ids[: len(anchor)] == anchor else encode(tokenizer, [piece], True)[0]
    return tokens


def tokenize(
    documents: Documents, tokenizer: PreTrainedTokenizerBase, special: bool = False, at_start: bool = True
) -> Iterator[tuple[list[int], bool]]:
    """The tokens of each part, and whether its document continues."""
    opening, anchor = opening_tokens(tokenizer), anchor_tokens(tokenizer)
    for batch in _batches(documents):
        starts = [at_start, *(not part["continues"] for part in batch)]
        at_start = starts.pop()
        texts = [_ANCHOR * bool(anchor and not start) + part["text"] for start, part in zip(starts, batch, strict=True)]
        for start, part, tokens in zip(starts, batch, encode(tokenizer, texts, special), strict=True):
            if start:  # A prompt may spell its own BOS.
                tokens = tokens if special and tokens[: len(opening)] == opening else opening + tokens
            elif tokens[: len(anchor)] == anchor:
                tokens = tokens[len(anchor) :]
            else:
                [tokens] = encode(tokenizer, [part["text"]], special)
            yield tokens, part["continues"]


def _batches(documents: Documents) -> Iterator[list[Part]]:
    batch, size = [], 0
    for part in parts_of(documents):
        batch.append(part)
        if (size := size + len(part["text"]) + 1) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
