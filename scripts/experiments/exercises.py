"""What a recipe's copying exercises buy in recall, and what they cost in perplexity.

    python -m scripts.experiments.exercises --data SOURCE --output DIR [--jobs 2] [--set KEY=VALUE ...]

Beside the measure that `xpos-hf eval` has, the script takes one that no exercise resembles: the loss of untouched text
where it repeats a pair of tokens. The same command goes on where it was stopped.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from xpos_hf.data import Corpus
from xpos_hf.evaluation import leading_tokens, recall_by_distance
from xpos_hf.evaluation.perplexity import cut_pieces
from xpos_hf.evaluation.scoring import token_losses
from xpos_hf.hub.cards import markdown_table
from xpos_hf.support.loading import load_for_inference, load_tokenizer
from xpos_hf.training import load_recipe
from xpos_hf.training.recipe.schema import parse_settings

from ..measuring import measured_once, workers
from .kinds import PAPERS_BASE
from .runs import parser_for_runs, train_once


def repeats_a_pair(rows: Tensor) -> Tensor:
    """For each target, whether it and the token before it stood together earlier in the row."""
    pairs = rows[:, :-1] * (rows.max() + 1) + rows[:, 1:]
    return (pairs[:, :, None] == pairs[:, None]).tril(-1).any(-1)


@torch.no_grad()
def measure(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    model = load_for_inference(folder)
    length = model.config.training_length
    sample = leading_tokens(Corpus.open(args.data, split="validation"), load_tokenizer(folder), args.rows * length)
    batches = cut_pieces(sample, length).split(16)
    losses = torch.cat([token_losses(model, rows).cpu() for rows in batches])
    repeats = torch.cat([repeats_a_pair(rows) for rows in batches])
    parts = {"All text": losses, "Repeated pairs": losses[repeats], "The rest": losses[~repeats]}
    recall = recall_by_distance(model, sample, [length // 16, length // 4, length // 2], trials=args.trials)
    return {
        "perplexity": {name: math.exp(part.mean()) for name, part in parts.items()},
        "recall": {distance: vars(result) for distance, result in recall.items()},
    }


def run_one(args: argparse.Namespace, job: tuple[str, int]) -> Any:
    kind, seed = job
    settings = (
        PAPERS_BASE
        | parse_settings(args.set)
        | {"training.seed": seed}
        | ({"data.copying": 0} if kind == "without" else {})
    )
    recipe = load_recipe(args.recipe, settings)
    folder = args.output / f"{kind}-seed{seed}"
    train_once(recipe, args.data, folder)
    return measured_once(folder.with_suffix(".json"), partial(measure, args, folder))


def main() -> None:
    parser = parser_for_runs(__doc__)
    parser.add_argument("--data", required=True, help="it needs a validation split of long documents")
    parser.add_argument("--recipe", default="mini")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rows", type=int, default=64, help="scored in each document")
    parser.add_argument("--trials", type=int, default=256, help="of recall")
    args = parser.parse_args()

    jobs = [(kind, seed) for seed in range(args.seeds) for kind in ("without", "with")]
    with workers(args.jobs) as pool:
        results = list(pool.map(partial(run_one, args), jobs))
    rows = [
        [f"{kind.title()}, seed {seed}", *(f"{value:.2f}" for value in result["perplexity"].values())]
        + ["{gain:z.2f} ± {standard_error:.2f}".format(**recall) for recall in result["recall"].values()]
        for (kind, seed), result in zip(jobs, results, strict=True)
    ]
    print(markdown_table(["Run", *results[0]["perplexity"], *(f"Recall at {x}" for x in results[0]["recall"])], rows))
    without, exercised = (fmean(result["perplexity"]["All text"] for result in results[at::2]) for at in (0, 1))
    print(f"\nThe ratio of the perplexities: {exercised / without:.3f}")


if __name__ == "__main__":
    main()
