"""Recall by distance: how much a passage's loss falls because the model has seen the passage before."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..support.loading import inference
from .perplexity import Sample
from .scoring import batches, token_losses

PASSAGE_TOKENS = 32
TRIALS = 16

# Text before the first copy, which keeps it out of the sinks.
_LEAD_TOKENS = 16


@dataclass
class Recall:
    """A model's recall at one distance.

    Attributes:
        gain: How much the earlier copy lowers the passage's loss, in nats per token. 0 means no recall.
        standard_error: The standard error of `gain` over the trials.
    """

    gain: float
    standard_error: float


def tokens_needed(config: Any, distance: int, passage_tokens: int = PASSAGE_TOKENS) -> int:
    return _lead(config) + distance + 2 * passage_tokens


def recall_by_distance(
    model: Any,
    sample: Sample,
    distances: Sequence[int],
    *,
    passage_tokens: int = PASSAGE_TOKENS,
    trials: int = TRIALS,
    progress: bool = False,
) -> dict[int, Recall]:
    """Measure how well a model recalls a passage that it saw a given number of tokens earlier.

    Each trial scores a passage of a document twice: once with a copy of it planted earlier in the document, and once
    with a different passage planted there. Recall is the difference between the two losses. The surrounding text is the
    document's own, and every distance scores the same passages.

    Args:
        model: Any causal language model.
        sample: The result of `leading_tokens`. Each document needs room for the longest distance, two passages, and 16
            tokens before them (or the model's attention sinks, if it has more).
        distances: The numbers of tokens between the end of the copy and the start of the passage.
        passage_tokens: The length of a passage, in tokens.
        trials: The number of passages to score at each distance; at least 2.
        progress: Whether to show progress bars.

    Returns:
        A dictionary from each distance to a `Recall`. Its `gain` is how much the copy lowers the passage's loss, in
        nats per token, and its `standard_error` is over the trials.

    Example:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.data import load_documents
        >>> from xpos_hf.evaluation import leading_tokens, recall_by_distance
        >>> model = AutoModelForCausalLM.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> sample = leading_tokens(load_documents("my-texts"), tokenizer, 512)
        >>> recall_by_distance(model, sample, [64, 256], trials=4)[256].gain > 0
        True
    """
    documents, seq_len = sample.tokens.shape
    window = tokens_needed(model.config, max(distances), passage_tokens)
    if window > seq_len or min(distances) < 0:
        raise InputError(
            f"Distances in this sample must be from 0 to {seq_len - tokens_needed(model.config, 0, passage_tokens)}."
        )
    if trials < 2:
        raise InputError(f"Recall needs at least 2 trials; got {trials}.")
    ends = torch.linspace(window, seq_len, trials).round().long().tolist()
    texts = torch.stack([sample.tokens[trial % documents, end - window : end] for trial, end in enumerate(ends)])
    passages = texts[:, -passage_tokens:]
    others = texts.roll(1, dims=0)[:, :passage_tokens]

    def losses(planted: Tensor, distance: int) -> Tensor:
        rows = texts[:, -tokens_needed(model.config, distance, passage_tokens) :].clone()
        rows[:, _lead(model.config) : _lead(model.config) + passage_tokens] = planted
        parts = batches(rows, f"Recall at {distance}", progress)
        return torch.cat([token_losses(model, part, last=passage_tokens).mean(1) for part in parts])

    results = {}
    with inference(model):
        for distance in distances:
            gains = losses(others, distance) - losses(passages, distance)
            results[distance] = Recall(float(gains.mean()), float(gains.std() / trials**0.5))
    return results


def _lead(config: Any) -> int:
    return max(_LEAD_TOKENS, getattr(config, "num_sink_tokens", 0))
