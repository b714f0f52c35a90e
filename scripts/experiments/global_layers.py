"""`mini-long` against the same run with blocks alone, on held-out books; and, on half the steps, its variants.

python -m scripts.experiments.global_layers --data BOOKS --output runs/global --jobs 2
"""

import math
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from xpos_hf.data import load_documents
from xpos_hf.evaluation.perplexity import Sample, perplexity_by_length
from xpos_hf.evaluation.recall import recall_by_distance, tokens_needed
from xpos_hf.evaluation.retrieval import mean_and_error, retrieval_by_length
from xpos_hf.evaluation.scoring import token_losses
from xpos_hf.support.loading import load_for_inference, load_tokenizer
from xpos_hf.support.terminal import print_table
from xpos_hf.text.tokenizing import encode
from xpos_hf.training import Recipe, load_recipe
from xpos_hf.training.recipe.schema import parse_settings

from ..measuring import measured_once, workers
from .far_recall import foreign_recall, rare_words
from .runs import parser_for_runs, train_once

VARIANTS: dict[str, dict[str, Any]] = {
    "third": {},
    "rope": {"model.position_embedding_type": "rope"},
    "second": {"model.global_layers": [1]},
    "fourth": {"model.global_layers": [3]},
    "second-and-fourth": {"model.global_layers": [1, 3]},
}
_LOOKBACK_KEYS = 8
_TEXTS = 8


class Study:
    """The measures of one model. `lengths` are three, of which the second must fit in some books twice."""

    def __init__(self, folder: Path, data: str, lengths: list[int], **overrides: Any) -> None:
        self.model = load_for_inference(folder, **overrides)
        self.tokenizer = load_tokenizer(folder)
        texts = [document["text"] for document in load_documents(data, split="validation")]
        self.books = [torch.tensor(ids) for ids in encode(self.tokenizer, texts)]
        self.lengths = lengths

    def sample(self, length: int, pieces: int = 1) -> Sample:
        """The first pieces of each book that has them."""
        books = [book for book in self.books if len(book) >= pieces * length]
        rows = torch.stack([book[piece * length :][:length] for piece in range(pieces) for book in books])
        return Sample(rows, target_bytes=1, documents_read=len(self.books))  # No figure here is by the byte.

    def perplexity(self, lengths: list[int]) -> dict[str, float]:
        results = perplexity_by_length(self.model, self.sample(max(lengths) + 1), lengths)
        return {f"Perplexity, {length:,}": result.perplexity for length, result in results.items()}

    @torch.inference_mode()
    def last_perplexity(self) -> dict[str, float]:
        """At the longest length, of its last 64th alone, since scoring all takes quadratic time."""
        length = self.lengths[-1]
        losses = [token_losses(self.model, row[None], last=length // 64) for row in self.sample(length + 1).tokens]
        return {f"Perplexity, the end of {length:,}": math.exp(torch.cat(losses).mean())}

    def recall(self, lengths: list[int]) -> dict[str, float]:
        gains = {length: foreign_recall(self.model, self.books, length, _TEXTS) for length in lengths}
        return _with_errors({f"Recall, {length:,}": values for length, values in gains.items()})

    def own_recall(self) -> dict[str, float]:
        """As `eval` has it: of the book's own passages, which are easier to foresee and so gain less."""
        sample = self.sample(tokens_needed(self.model.config, self.lengths[-1]))
        results = recall_by_distance(self.model, sample, self.lengths, trials=_TEXTS)
        return {f"Recall as in eval, {length:,}": result.gain for length, result in results.items()}

    def pass_keys(self) -> dict[str, float]:
        length = self.lengths[1]
        found = retrieval_by_length(self.model, self.tokenizer, self.sample(length + 1, 2), [length])[length]
        right = [is_right for text in found.pass_key_right for is_right in text]
        return {f"Pass keys right, of {len(right)} in {length:,}": sum(right)}

    @torch.inference_mode()
    def rare_word_losses(self) -> dict[str, float]:
        """In nats a word, in untouched text. New words show what is gained without recall."""
        losses: dict[str, list[float]] = {}
        for row in self.sample(self.lengths[0]).tokens:
            own: Tensor = token_losses(self.model, row[None])[0]
            for kind, words in rare_words(self.tokenizer, row, 2 * self.model.config.attention_block_size).items():
                losses.setdefault(kind, []).extend(float(own[word.start - 1 : word.stop - 1].sum()) for word in words)
        return {
            f"Loss on {len(values):,} {kind} rare words": fmean(values) for kind, values in losses.items() if values
        }


def _with_errors(values: dict[str, list[float]]) -> dict[str, float]:
    figures = {}
    for name, own in values.items():
        figures[name], figures[f"{name}: its error"] = mean_and_error(own)
    return figures


def measure(kind: str, folder: Path, data: str, lengths: list[int]) -> dict[str, float]:
    study = Study(folder, data, lengths, **{"lookback_keys": _LOOKBACK_KEYS} if kind == "look-back" else {})
    short, middle, _ = lengths
    if kind == "look-back":
        return study.recall(lengths[:2]) | study.pass_keys() | study.rare_word_losses()
    if kind in VARIANTS:
        return study.perplexity([short]) | study.recall(lengths[:2]) | study.pass_keys()
    figures = study.perplexity([short // 64, short // 16, short, middle]) | study.last_perplexity()
    figures |= study.recall(lengths) | study.pass_keys() | study.rare_word_losses()
    return figures | (study.own_recall() if kind == "global" else {})


def run(kind: str, recipe: Recipe, folder: Path, data: str, lengths: list[int]) -> dict[str, dict[str, float]]:
    train_once(recipe, data, folder)
    kinds = {folder.name: kind} | ({"look-back": "look-back"} if folder.name == "blocks-1" else {})
    return {
        name: measured_once(folder.with_name(f"{name}.json"), lambda x=x: measure(x, folder, data, lengths))  # type: ignore[misc]
        for name, x in kinds.items()
    }


def main() -> None:
    parser = parser_for_runs(__doc__)
    parser.add_argument("--data", required=True, help="books, with a validation split")
    parser.add_argument("--lengths", type=int, nargs=3, default=[8192, 32_768, 131_072])
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    given = parse_settings(args.set)
    half = {"training.max_steps": load_recipe("mini-long", given).training["max_steps"] // 2}
    runs = {
        f"{kind}-{seed}": (kind, settings | {"training.seed": seed})
        for kind, settings in (("global", {}), ("blocks", {"model.global_layers": None}))
        for seed in (1, 2)
    }
    runs |= {name: (name, VARIANTS[name] | half | {"training.seed": 1}) for name in args.variants}
    with workers(args.jobs) as pool:
        jobs = [
            pool.submit(run, kind, load_recipe("mini-long", given | own), args.output / name, args.data, args.lengths)
            for name, (kind, own) in runs.items()
        ]
        results = {name: figures for job in jobs for name, figures in job.result().items()}
    for title, is_variant in (("mini-long", False), ("On half the steps", True)):
        shown = {name: figures for name, figures in results.items() if (name in VARIANTS) == is_variant}
        names = dict.fromkeys(name for figures in shown.values() for name in figures)
        rows = [[name, *(f"{x[name]:.4g}" if name in x else "" for x in shown.values())] for name in names]
        print_table(title, ["", *shown], rows)


if __name__ == "__main__":
    main()
