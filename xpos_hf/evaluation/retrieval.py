"""Retrieval: pass keys and foreign passages are planted at several depths of a text, and asked for at its end."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.tokenizing import encode
from ..errors import InputError
from ..support.terminal import progress_bar
from .perplexity import Sample
from .scoring import cross_entropy, inference, last_logits

# How far through the text each pass key and each passage stands, and the doors that the keys are for.
DEPTHS = (0.125, 0.375, 0.625, 0.875)
_DOORS = ("red", "green", "blue", "yellow")

PASSAGE_TOKENS = 64
_TEXT_TOKENS = 256

# Room for what is planted and asked for, even at a token for each byte, and for some text between.
SHORTEST = 1536


@dataclass
class Retrieval:
    """The results at one length. The first two are `[texts][depths]`, and losses are in nats per token.

    Attributes:
        pass_key_right: Whether greedy decoding gives all five digits.
        passage_loss: The loss on a whole passage when it comes again, with its unforeseeable start.
        text_loss: For each text, the loss on its own last 256 tokens, before the questions.
    """

    pass_key_right: list[list[bool]]
    passage_loss: list[list[float]]
    text_loss: list[float]

    def summary(self) -> dict[str, float]:
        """Means and standard errors: over all planted items, or over the texts."""
        figures: dict[str, float] = {}
        for name, rows in (("pass_keys", self.pass_key_right), ("passages", self.passage_loss)):
            figures[name], figures[f"{name}_error"] = mean_and_error([value for row in rows for value in row])
        figures["text"], figures["text_error"] = mean_and_error(self.text_loss)
        return figures


class _Prompt(NamedTuple):
    """The slices count from the end of `ids`."""

    ids: Tensor
    text: slice
    pass_keys: list[slice]
    passages: list[slice]


def retrieval_by_length(
    model: Any,
    tokenizer: Any,
    sample: Sample,
    lengths: Sequence[int],
    *,
    texts: Sequence[int] | None = None,
    progress: bool = False,
) -> dict[int, Retrieval]:
    """One pass over each text, cut to each length. Its passages come from the sample's next document.

    Args:
        texts: The indices of the documents to use as texts. By default all.
    """
    check_sample(sample, lengths)
    results = {length: Retrieval([], [], []) for length in lengths}
    trials = [(length, index) for length in results for index in texts or range(len(sample.tokens))]
    with inference(model), progress_bar(progress, transient=True) as bar:
        for length, index in bar.track(trials, description="Retrieval"):
            prompt, result = _prompt(tokenizer, sample.tokens, index, length), results[length]
            targets = prompt.ids[prompt.text.start :].to(model.device)
            logits = last_logits(model, prompt.ids[None, :-1].to(model.device), len(targets))
            losses, right = cross_entropy(logits, targets[None])[0], logits[0].argmax(dim=-1) == targets
            result.pass_key_right.append([bool(right[answer].all()) for answer in prompt.pass_keys])
            result.passage_loss.append([float(losses[answer].mean()) for answer in prompt.passages])
            result.text_loss.append(float(losses[prompt.text].mean()))
    return results


def check_sample(sample: Sample, lengths: Sequence[int]) -> None:
    if len(sample.tokens) < 2:
        raise InputError("Retrieval needs two documents that are long enough: a text, and a source of passages.")
    if wrong := [length for length in lengths if not SHORTEST <= length < sample.tokens.shape[1]]:
        raise InputError(f"Retrieval needs a length of at least {SHORTEST}, that the sample holds; got {wrong[0]}.")


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error, which is NaN for one value."""
    return fmean(values), stdev(map(float, values)) / len(values) ** 0.5 if len(values) > 1 else float("nan")


def _prompt(tokenizer: Any, documents: Tensor, index: int, length: int) -> _Prompt:
    """`length + 1` tokens. The same text gets the same keys and passages at every length."""
    rng, source = random.Random(index), documents[(index + 1) % len(documents)].tolist()
    gap, full_stop = encode(tokenizer, ["\n\n", "."])
    questions = encode(tokenizer, [f"The pass key to the {door} door is" for door in _DOORS])
    keys = encode(tokenizer, [f" {rng.randrange(10_000, 100_000)}" for _ in _DOORS])
    starts = [int(SHORTEST * depth) for depth in DEPTHS]
    passages = [source[start : start + PASSAGE_TOKENS] for start in starts]

    # Each item is its tokens, and where among them the answer starts and stops.
    items = [
        (gap + q + key + full_stop, len(gap + q), len(gap + q + key)) for q, key in zip(questions, keys, strict=True)
    ]
    items += [(gap + passage, len(gap), len(gap + passage)) for passage in passages]
    order = [*rng.sample(range(len(DEPTHS)), len(DEPTHS)), *rng.sample(range(len(DEPTHS), len(items)), len(DEPTHS))]
    ending: list[int] = []
    answers = {}
    for item in order:
        tokens, start, stop = items[item]
        answers[item] = len(ending) + start, len(ending) + stop
        ending += tokens

    planted = [items[at][0] + items[at + len(DEPTHS)][0] + gap for at in range(len(DEPTHS))]
    text = documents[index, : length + 1 - len(ending) - sum(map(len, planted))].tolist()
    room = len(text) - _TEXT_TOKENS
    for depth, tokens in reversed(list(zip(DEPTHS, planted, strict=True))):
        text[int(room * depth) : int(room * depth)] = tokens
    slices = [slice(start - len(ending), stop - len(ending) or None) for _, (start, stop) in sorted(answers.items())]
    own_text = slice(-len(ending) - _TEXT_TOKENS, -len(ending))
    return _Prompt(torch.tensor(text + ending), own_text, slices[: len(DEPTHS)], slices[len(DEPTHS) :])
