"""Recall by distance: how much easier a passage is for having been seen before."""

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
    """The fall in loss, in nats per token of the passage, and its standard error over the trials."""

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
    """Score passages after a copy that ends `distance` tokens before them, and after another passage in its place.

    The text around them is the document's own, and every distance scores the same passages.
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
