"""Tokenizing text, including text that continues other text."""

import re
from itertools import takewhile

from transformers import PreTrainedTokenizerBase

from ..errors import InputError

# A private-use character, which no tokenizer merges with what follows it.
ANCHOR = "\ue000"

_BATCH_PIECES = 4096


def anchor_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens of `ANCHOR` if the tokenizer adds a space before each text, as Llama 2's does, or else [].

    Put before a later piece of a text, the anchor absorbs that space.
    """
    anchor, alone, joined = encode(tokenizer, [ANCHOR, "a", f"{ANCHOR}a"])
    return anchor if joined[: len(anchor)] == anchor and joined[len(anchor) :] != alone else []


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text, such as Llama's BOS."""
    first = tokenizer("a", add_special_tokens=False)["input_ids"][0]
    return list(takewhile(lambda token: token != first, tokenizer("a")["input_ids"]))


def encode(tokenizer: PreTrainedTokenizerBase, texts: list[str], special: bool = False) -> list[list[int]]:
    """Tokenize texts. Unless `special` is set, text that spells a special token, such as EOS, stays text."""
    options = {"add_special_tokens": False, "split_special_tokens": not special, "return_attention_mask": False}
    return tokenizer(texts, verbose=False, **options)["input_ids"]


def encode_pieces(tokenizer: PreTrainedTokenizerBase, pieces: list[str]) -> list[int]:
    """Tokenize the pieces as one text, in which no token may cross the end of a piece."""
    anchor = anchor_tokens(tokenizer)
    [tokens] = encode(tokenizer, pieces[:1], special=True)
    for start in range(1, len(pieces), _BATCH_PIECES):
        batch = pieces[start : start + _BATCH_PIECES]
        anchored = encode(tokenizer, [ANCHOR * bool(anchor) + piece for piece in batch], special=True)
        for piece, ids in zip(batch, anchored, strict=True):
            tokens += ids[len(anchor) :] if ids[: len(anchor)] == anchor else encode(tokenizer, [piece], True)[0]
    return tokens


def has_surrogates(text: str) -> bool:
    """Whether the text has surrogates, which no tokenizer accepts. They come from JSON, or from invalid arguments."""
    return re.search("[\ud800-\udfff]", text) is not None


def refuse_surrogates(text: str) -> None:
    if has_surrogates(text):
        raise InputError("the text holds half of a surrogate pair, which is no character.")
