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
    """The results of `retrieval_by_length` at one length. Losses are in nats per token.

    Attributes:
        pass_key_right: For each text and depth, whether greedy decoding gives all five digits of the pass key.
        passage_loss: For each text and depth, the loss on the planted passage when it is repeated. This includes its
            first tokens, which nothing predicts, unless it is asked for separately: its first 8 tokens are then given.
        text_loss: For each text, the loss on its own last 256 tokens, before the questions.
    """

    pass_key_right: list[list[bool]]
    passage_loss: list[list[float]]
    text_loss: list[float]

    def summary(self) -> dict[str, float]:
        """Average the results.

        Returns:
            A dictionary of the fraction of `pass_keys` that are right, the mean loss on the `passages`, and the mean
            loss on the `text`, each with its standard error, as in `pass_keys_error`.
        """
        figures: dict[str, float] = {}
        for name, rows in (("pass_keys", self.pass_key_right), ("passages", self.passage_loss)):
            figures[name], figures[f"{name}_error"] = mean_and_error([value for row in rows for value in row])
        figures["text"], figures["text_error"] = mean_and_error(self.text_loss)
        return figures


class _Item(NamedTuple):
    """A pass key or a passage that is planted in a text. `answer` is the slice of its tokens that is scored."""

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
    """Measure whether a model can find facts that are planted in a long text (a "needle in a haystack" test).

    Each document of the sample is cut to each length. At four depths, the test plants a five-digit pass key and a
    passage of 64 tokens from the sample's next document. The end of the text then asks for each pass key, and repeats
    each passage.

    Args:
        model: Any causal language model.
        tokenizer: The model's tokenizer.
        sample: The result of `leading_tokens`, with at least two documents.
        lengths: The lengths of the texts, in tokens: at least 1,536, and at most the sample's number of targets.
        texts: The indices of the sample's documents to use as texts. By default all.
        separately: Ask each question on its own, instead of all in one forward pass. A model that rereads (retrieves
            passages from its prompt) is always asked in this way.
        progress: Whether to show a progress bar.

    Returns:
        A dictionary from each length to a `Retrieval`. Its `pass_key_right` and `passage_loss` have a value for each
        text and depth, `text_loss` is the loss on each text's own last 256 tokens, and `summary()` gives their means
        and standard errors. Losses are in nats per token.

    Example:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.data import load_documents
        >>> from xpos_hf.evaluation import leading_tokens, retrieval_by_length
        >>> model = AutoModelForCausalLM.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> sample = leading_tokens(load_documents("my-texts"), tokenizer, 2048)
        >>> result = retrieval_by_length(model, tokenizer, sample, [2048], texts=[0])[2048]
        >>> len(result.pass_key_right), len(result.pass_key_right[0])  # One text, and four depths.
        (1, 4)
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
        raise InputError(
            f"Retrieval needs a length of at least {SHORTEST} tokens, and at most the sample's "
            f"{sample.tokens.shape[1] - 1}; got {wrong[0]}."
        )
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
    """Score the end of the text and then each item's answer, in one forward pass over `length` tokens."""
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
    """Like `_ask_together`, but each question follows the text alone. The longest input has `length` tokens."""
    text = trial.text(length + 1 - max(item.answer.stop for item in trial.items))
    questions = []
    for index, (tokens, answer) in enumerate(trial.items):
        start = answer.start + (_GIVEN_TOKENS if index >= len(DEPTHS) else 0)
        questions.append((torch.tensor(tokens[:start]), torch.tensor(tokens[start : answer.stop])))
    targets = [text[-_TEXT_TOKENS:], *(answer for _, answer in questions)]
    return list(zip(answer_logits(model, text, _TEXT_TOKENS, questions), targets, strict=True))


def _loss(logits: Tensor, targets: Tensor) -> float:
    return float(cross_entropy(logits, targets[None].to(logits.device)).mean())
