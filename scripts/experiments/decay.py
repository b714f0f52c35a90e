"""What xPos's decay costs a pretrained model, by scale base, and how much of that tuning wins back.

    python -m scripts.experiments.decay --data SOURCE --output DIR [--untuned BASE ...] [--tuned BASE ...] [--jobs 2]

Each model is set against a control without the decay, which is tuned in the same way or not at all. The same command
goes on where it was stopped.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from xpos_hf.convert import convert
from xpos_hf.data import Corpus
from xpos_hf.evaluation import recall_by_distance, retrieval_by_length
from xpos_hf.evaluation.perplexity import Sample
from xpos_hf.evaluation.retrieval import SHORTEST, mean_and_error
from xpos_hf.hub.cards import markdown_table
from xpos_hf.support.loading import load_for_inference, load_tokenizer
from xpos_hf.support.statistics import mean_loss
from xpos_hf.training import load_recipe
from xpos_hf.training.recipe.schema import parse_settings

from ..measuring import measured_once, workers
from .conversion import Texts, near
from .runs import parser_for_runs, train_once

CONTROL = 0


def converted(args: argparse.Namespace, base: int) -> Path:
    folder = args.output / f"{Path(args.model).name}-{base}"
    if not folder.exists():
        convert(args.model, folder, block_size=args.block_size, scale_base=base or None, reread_tokens=0)
    return folder


def tuned(args: argparse.Namespace, base: int) -> Path:
    start = converted(args, base)
    settings = parse_settings(args.set) | {"start_from": str(start)}
    folder = start.with_name(f"{start.name}-tuned")
    train_once(load_recipe("tune-decay", settings), args.data, folder)
    return folder


@torch.no_grad()
def measure(args: argparse.Namespace, folder: Path) -> dict[str, list[float]]:
    """For each document: the loss in its third and fourth blocks, recall from a block back, and pass keys found."""
    model = load_for_inference(folder)
    block = args.block_size
    length = max(SHORTEST, 2 * args.block_size)
    texts = Texts(Corpus.open(args.data, split="validation"), load_tokenizer(folder), block)
    sample = texts.sample(8 * length)
    recalls = [recall_by_distance(model, Sample(row[None], 0, 1), [block], trials=args.trials) for row in sample.tokens]
    keys = retrieval_by_length(model, texts.tokenizer, sample, [length])[length].pass_key_right
    losses = [math.log(perplexity) for perplexity in near(model, texts)["by document"]]
    gains = [recall[block].gain for recall in recalls]
    return {"loss": losses, "recall": gains, "keys": [key for text in keys for key in text]}


def run_one(args: argparse.Namespace, job: tuple[bool, int]) -> Any:
    is_tuned, base = job
    folder = tuned(args, base) if is_tuned else converted(args, base)
    return measured_once(args.output / f"{folder.name}.json", partial(measure, args, folder))


def against(ours: dict[str, list[float]], control: dict[str, list[float]]) -> list[str]:
    """The ratios' errors are those of pairs, since documents differ far more than models do."""
    change, error = mean_and_error([a - b for a, b in zip(ours["loss"], control["loss"], strict=True)])
    ratios = [(math.exp(change), error), mean_loss(ours["recall"], control["recall"])]
    first, second = ("" if ours is control else "{:.3f} ± {:.3f}".format(*ratio) for ratio in ratios)
    perplexity = math.exp(fmean(ours["loss"]))
    recall = "{:.2f} ± {:.2f}".format(*mean_and_error(ours["recall"]))
    return [f"{perplexity:.2f}", first, recall, second, f"{sum(ours['keys'])} of {len(ours['keys'])}"]


def name_of(is_tuned: bool, base: int) -> str:
    return ("Tuned, " if is_tuned else "Untuned, ") + (f"scale base {base:,}" if base else "no decay")


def main() -> None:
    parser = parser_for_runs(__doc__)
    parser.add_argument("--data", required=True, help="it needs a validation split of two long documents or more")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--block-size", type=int, default=1024)
    parser.add_argument("--untuned", type=int, nargs="*", default=[1024, 4096, 16384], metavar="BASE")
    parser.add_argument("--tuned", type=int, nargs="*", default=[1024], metavar="BASE")
    parser.add_argument("--trials", type=int, default=4, help="of recall, in each document")
    args = parser.parse_args()

    groups = {False: args.untuned, True: args.tuned}
    jobs = [(is_tuned, base) for is_tuned, bases in groups.items() if bases for base in (CONTROL, *bases)]
    for _, base in jobs:  # Two jobs may need the same one.
        converted(args, base)
    with workers(args.jobs) as pool:
        results = dict(zip(jobs, pool.map(partial(run_one, args), jobs), strict=True))
    rows = [
        [name_of(is_tuned, base), *against(result, results[is_tuned, CONTROL])]
        for (is_tuned, base), result in results.items()
    ]
    print(markdown_table(["Model", "Perplexity", "Ratio", "Recall", "Ratio", "Pass keys"], rows))


if __name__ == "__main__":
    main()
