"""What a shipped recipe gains over its settings for AdamW: at equal tokens, and on half of them.

    python -m scripts.experiments.recipe --data SOURCE --output DIR [--jobs 2] [--set KEY=VALUE ...]

The kinds of run take turns, so that a slow spell of the machine hits all alike. Times include validating and saving.
The same command goes on where it was stopped.
"""

import argparse
import json
from functools import partial
from statistics import fmean, stdev
from typing import Any

from xpos_hf.support.terminal import print_table
from xpos_hf.training import load_recipe, train
from xpos_hf.training.checkpoints.keeping import checkpoints_in
from xpos_hf.training.recipe.schema import parse_settings

from ..measuring import measured_once, workers
from .kinds import PAPERS_BASE
from .runs import parser_for_runs

OPTIMIZERS = {"AdamW": "adamw_torch_fused", "Muon": "muon"}


def run_one(args: argparse.Namespace, job: tuple[str, int, int]) -> dict[str, Any]:
    name, steps, seed = job
    settings = {"training.optim": OPTIMIZERS[name], "training.max_steps": steps, "training.seed": seed}
    folder = args.output / f"{name.lower()}-{steps}-seed{seed}"

    def measure() -> dict[str, float]:
        metrics = train(load_recipe(args.recipe, PAPERS_BASE | parse_settings(args.set) | settings), args.data, folder)
        log = json.loads((checkpoints_in(folder)[-1] / "trainer_state.json").read_bytes())["log_history"]
        return {"perplexity": metrics["eval_perplexity"], "seconds": max(x.get("train_seconds", 0) for x in log)}

    return measured_once(folder.with_suffix(".json"), measure)


def main() -> None:
    parser = parser_for_runs(__doc__)
    parser.add_argument("--data", required=True, help="as for `xpos-hf train`")
    parser.add_argument("--recipe", default="tiny")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if min(args.seeds, args.steps) < 2 or args.jobs < 1:
        parser.error("it takes at least 2 seeds, 2 steps and 1 job")

    kinds = [("AdamW", args.steps), ("Muon", args.steps), ("Muon", args.steps // 2)]
    with workers(args.jobs) as pool:
        results = list(pool.map(partial(run_one, args), [(*x, seed) for seed in range(args.seeds) for x in kinds]))
    rows = []
    for index, (name, steps) in enumerate(kinds):
        rows.append([f"{name}, {steps} steps"])
        for figure in ("perplexity", "seconds"):
            own, adamw = ([result[figure] for result in results[at :: len(kinds)]] for at in (index, 0))
            rows[-1] += [f"{fmean(own):.1f} ± {stdev(own):.1f}", f"{fmean(own) / fmean(adamw):.2f}×"]
    title = f"Mean ± standard deviation of {args.seeds} seeds"
    print_table(title, ["Run", "Validation perplexity", "Ratio", "Seconds", "Ratio"], rows)


if __name__ == "__main__":
    main()
