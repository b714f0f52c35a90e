"""What the experiments on global layers measure of a model, on the held-out books."""

import math
from functools import cached_property
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from xpos_hf.data import load_documents
from xpos_hf.evaluation.perplexity import Sample, perplexity_by_length
from xpos_hf.evaluation.retrieval import mean_and_error, retrieval_by_length
from xpos_hf.evaluation.scoring import token_losses
from xpos_hf.support.loading import load_for_inference, load_tokenizer
from xpos_hf.support.terminal import print_table
from xpos_hf.text.tokenizing import encode

from . import far_recall

Figures = dict[str, float]

_TEXTS = 8
_SAMPLES_A_BOOK = 16


class RecallStudy:
    """Each measure returns its figures by name. A length is a number of tokens."""

    def __init__(self, folder: Path, data: str, **overrides: Any) -> None:
        self.model = load_for_inference(folder, **overrides)
        self.tokenizer = load_tokenizer(folder)
        self._data = data
        self.books = [self._tokens(document) for document in load_documents(data, split="validation")]
        self._filler = self.books[0][:0]

    def _tokens(self, document: dict[str, Any]) -> Tensor:
        return torch.tensor(encode(self.tokenizer, [document["text"]])[0])

    @cached_property
    def _training_books(self) -> Any:
        return cycle(load_documents(self._data, split="train"))

    def filler(self, length: int) -> Tensor:
        """Training books, as many as the held-out ones need in front of them to make a text of this length."""
        sizes = sorted(map(len, self.books))
        while len(self._filler) + sum(sizes[:-2]) < length:
            self._filler = torch.cat([self._tokens(next(self._training_books)), self._filler])
        return self._filler

    def sample(self, length: int, pieces: int = 1) -> Sample:
        """The first pieces of each book that has them."""
        books = [book for book in self.books if len(book) >= pieces * length]
        rows = torch.stack([book[piece * length :][:length] for piece in range(pieces) for book in books])
        return Sample(rows, target_bytes=1, documents_read=len(self.books))  # No figure here is by the byte.

    def perplexity(self, lengths: list[int]) -> Figures:
        results = perplexity_by_length(self.model, self.sample(max(lengths) + 1), lengths)
        return {f"Perplexity, {length:,}": result.perplexity for length, result in results.items()}

    @torch.inference_mode()
    def last_perplexity(self, length: int) -> Figures:
        """Of the last 64th alone, since scoring all takes quadratic time."""
        losses = [token_losses(self.model, row[None], last=length // 64) for row in self.sample(length + 1).tokens]
        return {f"Perplexity, the end of {length:,}": math.exp(torch.cat(losses).mean())}

    def recall(self, lengths: list[int]) -> Figures:
        figures: Figures = {}
        for length in lengths:
            gains = far_recall.foreign_recall(self.model, self.books, length, _TEXTS, self.filler(length))
            figures |= _with_error(f"Recall, {length:,}", gains)
        return figures

    def pass_keys(self, length: int) -> Figures:
        found = retrieval_by_length(self.model, self.tokenizer, self.sample(length + 1, 2), [length])[length]
        right = [is_right for text in found.pass_key_right for is_right in text]
        return {f"Pass keys right, of {len(right)} in {length:,}": sum(right)}

    def numbers(self, length: int) -> Figures:
        texts = (far_recall.text_of(self.books, index, length, self.filler(length)) for index in range(_TEXTS))
        results = [far_recall.numbers_recalled(self.model, self.tokenizer, x, seed) for seed, x in enumerate(texts)]
        right, right_once_begun = torch.tensor(results).unbind(dim=2)
        title = f"Numbers right, of {right.numel()} in {length:,}"
        return {title: int(right.sum()), f"{title}, given their first token": int(right_once_begun.sum())}

    def cost_of_other_books(self, length: int) -> Figures:
        costs = far_recall.cost_of_other_books(self.model, self.books, length, _TEXTS, self.filler(length))
        figures: Figures = {}
        for tokens, values in costs.items():
            figures |= _with_error(f"Rise in the loss of {tokens:,} tokens after {length:,} of other books", values)
        return figures

    def repetition(self) -> Figures:
        sampled, written = far_recall.repetition(self.model, self.books, _SAMPLES_A_BOOK * len(self.books))
        return _with_error("Repeated 4-grams in samples", sampled) | {"Repeated 4-grams in the books": fmean(written)}

    @torch.inference_mode()
    def rare_word_losses(self, length: int) -> Figures:
        """In nats a word, in untouched text. New words show what is gained without recall."""
        losses: dict[str, list[float]] = {}
        far = 2 * self.model.config.attention_block_size
        for row in self.sample(length).tokens:
            own = token_losses(self.model, row[None])[0]
            for kind, words in far_recall.rare_words(self.tokenizer, row, far).items():
                losses.setdefault(kind, []).extend(float(own[word.start - 1 : word.stop - 1].sum()) for word in words)
        return {
            f"Loss on {len(values):,} {kind} rare words": fmean(values) for kind, values in losses.items() if values
        }


def _with_error(name: str, values: list[float]) -> Figures:
    return dict(zip((name, f"{name}: its error"), mean_and_error(values), strict=True))


def print_figures(title: str, results: dict[str, Figures]) -> None:
    """With a column for each model."""
    names = dict.fromkeys(name for figures in results.values() for name in figures)
    rows = [[name, *(f"{x[name]:.4g}" if name in x else "" for x in results.values())] for name in names]
    print_table(title, ["", *results], rows)
