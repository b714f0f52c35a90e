"""Perplexity by length, on the same targets at every length, as in the paper."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..data.parts import Documents, parts_of, text_of
from ..errors import InputError
from ..support.loading import inference
from ..support.statistics import mean_loss
from ..support.terminal import progress_bar
from ..text.tokenizing import encode, opening_tokens
from .scoring import batches, token_losses


@dataclass
class Sample:
    """The leading tokens of the documents that have enough.

    Attributes:
        tokens: `[documents, targets + 1]`.
        target_bytes: The UTF-8 size of all targets' text.
        documents_read: How many documents were looked at, long enough or not.
    """

    tokens: Tensor
    target_bytes: int
    documents_read: int


@dataclass
class Perplexity:
    """`loss` is in nats per token. `loss_by_position` is its mean at each position of a piece.

    The errors are the loss's standard error over the documents, in each unit, and `None` for one document.
    """

    loss: float
    perplexity: float
    bits_per_byte: float
    loss_by_position: list[float]
    loss_error: float | None = None
    perplexity_error: float | None = None
    bits_per_byte_error: float | None = None
    loss_by_document: list[float] = field(default_factory=list)
    targets_by_document: list[int] = field(default_factory=list)


def leading_tokens(documents: Documents, tokenizer: Any, targets: int, *, max_documents: int | None = None) -> Sample:
    """The first `targets + 1` tokens of each document that is that long, up to `max_documents` of them."""
    rows = []
    read = 0
    longest = 0
    for tokens in _document_tokens(documents, tokenizer, targets + 1):
        read += 1
        longest = max(longest, len(tokens))
        if len(tokens) > targets:
            rows.append(tokens)
        if len(rows) == max_documents:
            break
    if not rows:
        remedy = f"Lengths up to {longest - 1} would work." if longest > 1 else "Give longer documents."
        raise InputError(f"None of the {read:,} documents is long enough for a length of {targets}. {remedy}")
    return Sample(torch.stack(rows), sum(_target_bytes(tokenizer, row) for row in rows), read)


def perplexity_by_length(
    model: Any, sample: Sample, lengths: Sequence[int], *, progress: bool = False
) -> dict[int, Perplexity]:
    """Cut the sample into pieces of each length. A piece reads tokens a .. a+ℓ-1 and predicts a+1 .. a+ℓ.

    Where a length does not divide the sample, the last piece is shorter.
    """
    results = {}
    targets = sample.tokens.shape[1] - 1
    for length in lengths:
        pieces = cut_pieces(sample, length)
        with inference(model):
            losses = torch.cat([token_losses(model, rows) for rows in batches(pieces, f"Length {length}", progress)])
            totals = losses.view(len(sample.tokens), -1).sum(1)
            if rest := targets % length:
                totals += torch.stack([token_losses(model, row[None, -rest - 1 :]).sum() for row in sample.tokens])
        results[length] = summarize(
            totals.tolist(), [targets] * len(totals), sample.target_bytes, losses.mean(0).tolist()
        )
    return results


def document_perplexity(
    model: Any, tokenizer: Any, documents: Documents, *, max_documents: int | None = None, progress: bool = False
) -> Perplexity:
    """Score each document whole. An xPos model reads it through its cache, with the result of one pass."""
    totals = []
    counts = []
    size = 0
    with inference(model), progress_bar(progress, transient=True) as bar:
        whole = islice(_document_tokens(documents, tokenizer, math.inf), max_documents)
        for tokens in bar.track(whole, description="Whole documents"):
            if len(tokens) > 1:
                totals.append(float(token_losses(model, tokens[None]).sum()))
                counts.append(len(tokens) - 1)
                size += _target_bytes(tokenizer, tokens)
    if not counts:
        raise InputError("No document has the two tokens that it takes to score one.")
    return summarize(totals, counts, size, [])


def cut_pieces(sample: Sample, length: int) -> Tensor:
    """`[pieces, length + 1]`. Each piece's last token is the next one's first."""
    if not 1 <= length < sample.tokens.shape[1]:
        raise InputError(f"Lengths must be from 1 to the sample's {sample.tokens.shape[1] - 1} targets; got {length}.")
    return sample.tokens.unfold(1, length + 1, length).flatten(0, 1)


def _document_tokens(documents: Documents, tokenizer: Any, limit: float) -> Iterator[Tensor]:
    """Up to `limit` tokens of each document. The rest is not tokenized."""
    opening = torch.tensor(opening_tokens(tokenizer), dtype=torch.long)
    parts = [opening]
    count = len(opening)
    for part in parts_of(documents):
        if count < limit:
            text = text_of(part, "these measures need plain text. Name a column of text with --text-column")
            parts.append(torch.tensor(encode(tokenizer, [text])[0], dtype=torch.long))
            count += len(parts[-1])
        if not part["continues"]:
            yield torch.cat(parts)[: int(min(limit, count))]
            parts = [opening]
            count = len(opening)


def _target_bytes(tokenizer: Any, tokens: Tensor) -> int:
    def size(ids: Tensor) -> int:
        return len(tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False).encode())

    return size(tokens) - size(tokens[:1])


def summarize(totals: list[float], counts: list[int], size: int, by_position: list[float]) -> Perplexity:
    loss, error = mean_loss(totals, counts)
    perplexity = math.exp(min(loss, 700))
    bits = sum(counts) / math.log(2) / max(size, 1)
    errors = () if error is None else (error, error * perplexity, error * bits)
    losses = [total / max(count, 1) for total, count in zip(totals, counts, strict=True)]
    result = Perplexity(loss, perplexity, loss * bits, by_position, *errors)
    return replace(result, loss_by_document=losses, targets_by_document=counts)
