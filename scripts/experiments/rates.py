"""The search for each position scheme's learning rate, in short runs."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from xpos_hf.hub.cards import markdown_table
from xpos_hf.training import train

from ..measuring import measured_once
from .kinds import NAMES, recipe_of

RATES = [0.0025, 0.005, 0.01, 0.02, 0.04]
SEED = 100  # Not one of the comparison's own.


def scheme_of(kind: str) -> str:
    return kind.partition("-")[0]


def try_rate(args: argparse.Namespace, job: tuple[str, float]) -> float:
    """The validation perplexity after a short run."""
    scheme, rate = job
    settings = {"training.learning_rate": rate, "training.max_steps": args.trial_steps, "training.seed": SEED}
    recipe = recipe_of(args, scheme, settings)
    folder = args.output / "rates" / f"{scheme}-{rate:g}"
    return measured_once(
        folder.with_name(f"{folder.name}.json"), lambda: train(recipe, args.data, folder)["eval_perplexity"]
    )


def tune(args: argparse.Namespace, pool: ProcessPoolExecutor) -> tuple[dict[str, float], str]:
    """Each kind's rate, and a table of the trials. Other scale bases take xPos's rate."""
    if len(args.rates) == 1:
        return dict.fromkeys(args.kinds, args.rates[0]), ""
    schemes = list(dict.fromkeys(map(scheme_of, args.kinds)))
    jobs = [(scheme, rate) for scheme in schemes for rate in args.rates]
    trials = dict(zip(jobs, pool.map(partial(try_rate, args), jobs), strict=True))
    best = {scheme: min((trials[scheme, rate], rate) for rate in args.rates)[1] for scheme in schemes}
    rows = [[NAMES[x], *(f"{trials[x, rate]:.2f}" for rate in args.rates), f"{best[x]:g}"] for x in schemes]
    table = markdown_table(["Model", *(f"{rate:g}" for rate in args.rates), "Chosen"], rows)
    return {kind: best[scheme_of(kind)] for kind in args.kinds}, f"## Perplexity by learning rate\n\n{table}\n\n"
