"""Perplexity by sequence length. As in the xPos paper, the same target tokens are scored at every length."""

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
    """The first tokens of several documents, on which the measures are computed. `leading_tokens` makes one.

    Attributes:
        tokens: The token ids, `[documents, targets + 1]`. All but a document's first token are targets to predict.
        target_bytes: The size of all the targets' text, in UTF-8 bytes.
        documents_read: The number of documents that were read, including those that were too short.
    """

    tokens: Tensor
    target_bytes: int
    documents_read: int


@dataclass
class Perplexity:
    """A model's loss on some documents. The errors are standard errors over documents, and `None` for one document.

    Attributes:
        loss: The mean loss, in nats per token.
        perplexity: The exponential of `loss`.
        bits_per_byte: The loss in bits per UTF-8 byte, which is comparable between tokenizers.
        loss_by_position: The mean loss at each position of a sequence. It is empty for whole documents.
        loss_error: The standard error of `loss`.
        perplexity_error: The standard error of `perplexity`.
        bits_per_byte_error: The standard error of `bits_per_byte`.
        loss_by_document: Each document's mean loss, in nats per token.
        targets_by_document: The number of tokens that were scored in each document.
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
    """Tokenize the start of each document, to make the sample that the other evaluation functions take.

    Args:
        documents: The documents, such as a list of strings or the result of `load_documents`.
        tokenizer: The tokenizer of the model to evaluate.
        targets: The number of tokens to predict in each document. The sample holds the first `targets + 1` tokens, and
            documents with fewer are skipped.
        max_documents: The maximum number of documents in the sample. By default all that are long enough.

    Returns:
        A `Sample`, whose `tokens` have the shape `[documents, targets + 1]`.

    Raises:
        InputError: If no document is long enough.

    Example:
        >>> from transformers import AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.data import load_documents
        >>> from xpos_hf.evaluation import leading_tokens
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> leading_tokens(load_documents("my-texts"), tokenizer, 256).tokens.shape
        torch.Size([3, 257])
    """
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
    """Measure a model's perplexity on the same tokens at several sequence lengths.

    Each document of the sample is cut into consecutive sequences of the given length, which the model reads
    independently. Every length therefore scores the same targets, and only the amount of context differs. If a length
    does not divide the number of targets, each document's last sequence is shorter.

    Args:
        model: Any causal language model.
        sample: The result of `leading_tokens`.
        lengths: The sequence lengths, in tokens. None may exceed the sample's number of targets.
        progress: Whether to show progress bars.

    Returns:
        A dictionary from each length to a `Perplexity`, which has the `loss` in nats per token, the `perplexity`, the
        `bits_per_byte`, their standard errors over documents (`loss_error` and so on), and the `loss_by_position`.

    Example:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.data import load_documents
        >>> from xpos_hf.evaluation import leading_tokens, perplexity_by_length
        >>> model = AutoModelForCausalLM.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> sample = leading_tokens(load_documents("my-texts"), tokenizer, 256)
        >>> results = perplexity_by_length(model, sample, [64, 256])
        >>> list(results), len(results[64].loss_by_position)
        ([64, 256], 64)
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
    """Measure a model's perplexity on whole documents, however long they are.

    An xPos model reads each document in chunks through its cache, which gives the same result as one forward pass. Any
    other model reads it in one forward pass.

    Args:
        model: Any causal language model.
        tokenizer: The model's tokenizer.
        documents: The documents, such as a list of strings or the result of `load_documents`.
        max_documents: The maximum number of documents to read. By default all.
        progress: Whether to show a progress bar.

    Returns:
        A `Perplexity`, which has the `loss` in nats per token, the `perplexity`, the `bits_per_byte`, their standard
        errors over documents (`loss_error` and so on), and the `loss_by_document`.

    Example:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.evaluation import document_perplexity
        >>> model = AutoModelForCausalLM.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> result = document_perplexity(model, tokenizer, ["It was late in the evening.", "Nobody came to the house."])
        >>> len(result.loss_by_document)
        2
    """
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
        raise InputError("No document is long enough to score: a document needs at least two tokens.")
    return summarize(totals, counts, size, [])


def cut_pieces(sample: Sample, length: int) -> Tensor:
    """Cut the sample into sequences, `[sequences, length + 1]`. Each one's last token is the next one's first."""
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
