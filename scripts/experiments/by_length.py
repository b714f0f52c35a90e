"""The README's picture: perplexity and recall by length, beside a model with RoPE and full attention.

python -m scripts.experiments.by_length --data BOOKS --output runs/by-length --jobs 2
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from xpos_hf import XPosConfig, XPosForCausalLM

from ..measuring import measured_once, workers
from . import plain_trainer
from .recall_study import Figures, RecallStudy, print_figures

# With these settings, the second model is a Llama.
_LLAMA = {"position_embedding_type": "rope", "blockwise": False, "global_layers": None}
KINDS: dict[str, dict[str, Any]] = {"xpos": {}, "rope": _LLAMA | {"training_length": plain_trainer.ROW_LENGTH}}
_LABELS = {"xpos": "xPos with blockwise attention, and one global layer", "rope": "RoPE with full attention"}
_COLOURS = {"xpos": "#0072B2", "rope": "#D55E00"}
_SEEDS = 1, 2


def run(kind: str, seed: int, args: argparse.Namespace) -> Figures:
    folder = args.output / f"{kind}-{seed}"

    def new_model(tokenizer: Any) -> Any:
        fields = plain_trainer.SHAPE | KINDS[kind]
        return XPosForCausalLM(XPosConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **fields))

    def train_and_measure() -> Figures:
        if not (folder / "model.safetensors").exists():
            plain_trainer.train(new_model, True, seed, folder, args)
        study = RecallStudy(folder, args.data)
        return study.perplexity(args.lengths) | study.recall(args.lengths)

    return measured_once(folder.with_suffix(".json"), train_and_measure)


def plot(results: dict[str, Figures], lengths: list[int], path: Path) -> None:
    """A line is the mean of the seeds, and its band spans them."""
    figure = Figure(figsize=(9, 3.8), dpi=110, layout="constrained")
    titles = {"Perplexity": "Perplexity (lower is better)", "Recall": "Recall, in nats per token (higher is better)"}
    for axes, (measure, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for kind, colour in _COLOURS.items():
            values = [[results[f"{kind}-{seed}"][f"{measure}, {length:,}"] for seed in _SEEDS] for length in lengths]
            axes.plot(lengths, list(map(fmean, values)), "o-", color=colour, label=_LABELS[kind])
            axes.fill_between(lengths, list(map(min, values)), list(map(max, values)), color=colour, alpha=0.2, lw=0)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        axes.set_xlabel(f"Length of the text, in tokens (trained on {plain_trainer.ROW_LENGTH})")
        axes.set_ylim(bottom=min(axes.get_ylim()[0], 0))
        axes.set_title(title, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = plain_trainer.parser_for(__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512 * 2**doublings for doublings in range(6)])
    args = parser.parse_args()
    plain_trainer.prepare(args)
    with workers(args.jobs) as pool:
        jobs = {f"{kind}-{seed}": pool.submit(run, kind, seed, args) for kind in KINDS for seed in _SEEDS}
        results = {name: job.result() for name, job in jobs.items()}
    print_figures("By length", results)
    plot(results, args.lengths, args.output / "by_length.png")


if __name__ == "__main__":
    main()
