"""Turning documents into tokens, part by part."""

from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from ...text.tokenizing import ANCHOR, anchor_tokens, encode, opening_tokens
from ..parts import Documents, Part, parts_of

# A batch is spread over all cores by the tokenizer, at about 100 bytes of memory for each character.
_BATCH_CHARACTERS = 1 << 18


def tokenize(
    documents: Documents, tokenizer: PreTrainedTokenizerBase, special: bool = False, at_start: bool = True
) -> Iterator[tuple[list[int], bool]]:
    """Yield the tokens of each part, and whether its document continues in the next part."""
    opening = opening_tokens(tokenizer)
    anchor = anchor_tokens(tokenizer)
    for batch in _batches(documents):
        starts = [at_start, *(not part["continues"] for part in batch)]
        at_start = starts.pop()
        texts = [ANCHOR * bool(anchor and not start) + part["text"] for start, part in zip(starts, batch, strict=True)]
        for start, part, tokens in zip(starts, batch, encode(tokenizer, texts, special), strict=True):
            if start:  # A prompt may spell its own BOS.
                tokens = tokens if special and tokens[: len(opening)] == opening else opening + tokens
            elif tokens[: len(anchor)] == anchor:
                tokens = tokens[len(anchor) :]
            else:
                [tokens] = encode(tokenizer, [part["text"]], special)
            yield tokens, part["continues"]


def _batches(documents: Documents) -> Iterator[list[Part]]:
    batch = []
    size = 0
    for part in parts_of(documents):
        batch.append(part)
        if (size := size + len(part["text"]) + 1) >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
