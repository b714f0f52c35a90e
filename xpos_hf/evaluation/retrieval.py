"""Retrieval: pass keys and foreign passages are planted at several depths of a text, and asked for at its end."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..support.loading import inference
from ..support.terminal import progress_bar
from ..text.tokenizing import encode
from .perplexity import Sample
from .scoring import answer_logits, cross_entropy, last_logits, rereads

# How far through the text each pass key and each passage stands, and the doors that the keys are for.
DEPTHS = (0.125, 0.375, 0.625, 0.875)
_DOORS = ("red", "green", "blue", "yellow")

# A passage that is asked for on its own is given its first few tokens.
PASSAGE_TOKENS = 64
_GIVEN_TOKENS = 8
_TEXT_TOKENS = 256

# Room for what is planted and asked for, even at a token for each byte, and for some text between.
SHORTEST = 1536


@dataclass
class Retrieval:
    """The results at one length. The first two are `[texts][depths]`, and losses are in nats per token.

    Attributes:
        pass_key_right: Whether greedy decoding gives all five digits.
        passage_loss: The loss on a whole passage when it comes again, with its unforeseeable start. If it is asked for
            on its own, its first 8 tokens are given.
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


class _Item(NamedTuple):
    """What is planted and asked for. `answer` is where that stands among its tokens."""

    tokens: list[int]
    answer: slice


# The logits that were to predict some tokens, and those tokens.
_Scored = tuple[Tensor, Tensor]


def retrieval_by_length(
    model: Any,
    tokenizer: Any,
    sample: Sample,
    lengths: Sequence[int],
    *,
    texts: Sequence[int] | None = None,
    separately: bool = False,
    progress: bool = False,
) -> dict[int, Retrieval]:
    """Each text is cut to each length. Its passages come from the sample's next document.

    Args:
        texts: The indices of the documents to use as texts. By default all.
        separately: Ask each question on its own, and not all in one pass. A model that rereads is always asked so.
    """
    check_sample(sample, lengths)
    results = {length: Retrieval([], [], []) for length in lengths}
    trials = [(length, index) for length in results for index in texts or range(len(sample.tokens))]
    ask = _ask_separately if separately or rereads(model) else _ask_together
    with inference(model), progress_bar(progress, transient=True) as bar:
        for length, index in bar.track(trials, description="Retrieval"):
            text, *answers = ask(model, _Trial(tokenizer, sample.tokens, index), length)
            result = results[length]
            keys = answers[: len(DEPTHS)]
            passages = answers[len(DEPTHS) :]
            result.pass_key_right.append([logits[0].argmax(dim=-1).cpu().equal(key) for logits, key in keys])
            result.passage_loss.append([_loss(*passage) for passage in passages])
            result.text_loss.append(_loss(*text))
    return results


def check_sample(sample: Sample, lengths: Sequence[int]) -> None:
    if wrong := [length for length in lengths if not SHORTEST <= length < sample.tokens.shape[1]]:
        raise InputError(f"Retrieval needs a length of at least {SHORTEST}, that the sample holds; got {wrong[0]}.")
    if len(sample.tokens) < 2:
        raise InputError("Retrieval needs two documents that are long enough: a text, and a source of passages.")


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error, which is NaN for one value."""
    return fmean(values), stdev(map(float, values)) / len(values) ** 0.5 if len(values) > 1 else float("nan")


class _Trial:
    """A document with its pass keys and passages, which are the same at every length."""

    def __init__(self, tokenizer: Any, documents: Tensor, index: int) -> None:
        rng = random.Random(index)
        source = documents[(index + 1) % len(documents)]
        gap, full_stop = encode(tokenizer, ["\n\n", "."])
        questions = encode(tokenizer, [f"The pass key to the {door} door is" for door in _DOORS])
        keys = encode(tokenizer, [f" {rng.randrange(10_000, 100_000)}" for _ in _DOORS])
        passages = [source[int(SHORTEST * depth) :][:PASSAGE_TOKENS].tolist() for depth in DEPTHS]
        self.items = [
            _Item(gap + question + key + full_stop, slice(len(gap + question), len(gap + question + key)))
            for question, key in zip(questions, keys, strict=True)
        ]
        self.items += [_Item(gap + passage, slice(len(gap), len(gap + passage))) for passage in passages]
        count = len(DEPTHS)
        self.order = [*rng.sample(range(count), count), *rng.sample(range(count, 2 * count), count)]
        self._document = documents[index]
        self._planted = [self.items[at].tokens + self.items[at + count].tokens + gap for at in range(count)]

    def text(self, length: int) -> Tensor:
        text = self._document[: length - sum(map(len, self._planted))].tolist()
        room = len(text) - _TEXT_TOKENS
        for depth, tokens in reversed(list(zip(DEPTHS, self._planted, strict=True))):
            text[int(room * depth) : int(room * depth)] = tokens
        return torch.tensor(text)


def _ask_together(model: Any, trial: _Trial, length: int) -> list[_Scored]:
    """The end of the text, and then each item's answer. The model reads `length` tokens."""
    ending: list[int] = []
    parts = [slice(0, _TEXT_TOKENS)] * (1 + len(trial.items))
    for index in trial.order:
        tokens, answer = trial.items[index]
        start = _TEXT_TOKENS + len(ending)
        parts[1 + index] = slice(start + answer.start, start + answer.stop)
        ending += tokens
    ids = torch.cat([trial.text(length + 1 - len(ending)), torch.tensor(ending)])
    targets = ids[-_TEXT_TOKENS - len(ending) :]
    logits = last_logits(model, ids[None, :-1].to(model.device), len(targets))
    return [(logits[:, part], targets[part]) for part in parts]


def _ask_separately(model: Any, trial: _Trial, length: int) -> list[_Scored]:
    """The same. With the longest answer, the model reads `length` tokens."""
    text = trial.text(length + 1 - max(item.answer.stop for item in trial.items))
    questions = []
    for index, (tokens, answer) in enumerate(trial.items):
        start = answer.start + (_GIVEN_TOKENS if index >= len(DEPTHS) else 0)
        questions.append((torch.tensor(tokens[:start]), torch.tensor(tokens[start : answer.stop])))
    targets = [text[-_TEXT_TOKENS:], *(answer for _, answer in questions)]
    return list(zip(answer_logits(model, text, _TEXT_TOKENS, questions), targets, strict=True))


def _loss(logits: Tensor, targets: Tensor) -> float:
    return float(cross_entropy(logits, targets[None].to(logits.device)).mean())
