"""A global layer under a stock Trainer with AdamW: with RecallCollator, without it, and without each of its parts.

python -m scripts.experiments.plain_trainer --data BOOKS --output runs/plain-trainer --jobs 2
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer, TrainingArguments, set_seed

from xpos_hf import XPosConfig, XPosForCausalLM
from xpos_hf.data import RecallCollator, collate_rows, load_documents, pack_documents, train_tokenizer
from xpos_hf.support.loading import load_tokenizer

from ..measuring import measured_once, workers
from .recall_study import Figures, RecallStudy, print_figures

# The example in docs/data.md.
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
SHAPE |= {"global_layers": [2], "training_length": 64, "tie_word_embeddings": True}  # type: ignore[dict-item]
_VOCABULARY = 2048
ROW_LENGTH = 512

# Each run's own settings. `new_model` makes the changes that have none.
KINDS: dict[str, dict[str, Any]] = {
    "collator": {},
    "plain": {},
    "unshifted": {"global_key_shift": False},
    "narrow-heads": {"global_head_dim": 32},
    "own-queries": {},
    "no-norms": {},
}


def new_model(kind: str, tokenizer: Any) -> Any:
    config = XPosConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **SHAPE | KINDS[kind])
    model = XPosForCausalLM(config)
    attention: Any = model.model.layers[2].self_attn
    if kind == "own-queries":
        nn.init.normal_(attention.q_proj.weight, std=config.initializer_range)
    attention.qk_norm &= kind != "no-norms"
    return model


def train(build: Callable[[Any], Any], has_exercises: bool, seed: int, folder: Path, args: argparse.Namespace) -> None:
    """`build` makes the model, given the tokenizer."""
    tokenizer = load_tokenizer(args.output / "tokenizer")
    set_seed(seed)
    settings = {"max_steps": args.steps, "learning_rate": 3e-3, "per_device_train_batch_size": 4}
    trainer = Trainer(
        build(tokenizer),
        TrainingArguments(folder, **settings, warmup_steps=60, seed=seed, save_strategy="no", use_cache=True),
        train_dataset=_rows(args.data, tokenizer),
        data_collator=RecallCollator(tokenizer) if has_exercises else collate_rows,
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()


def run(kind: str, seed: int, args: argparse.Namespace) -> Figures:
    folder = args.output / f"{kind}-{seed}"

    def train_and_measure() -> Figures:
        train(partial(new_model, kind), kind == "collator", seed, folder, args)
        study = RecallStudy(folder, args.data)
        study.model.model.layers[2].self_attn.qk_norm &= kind != "no-norms"  # A checkpoint does not hold that.
        figures = study.perplexity(args.lengths[:2]) | study.recall(args.lengths[1:2])
        if kind not in ("collator", "plain"):
            return figures
        return figures | study.recall(args.lengths[2:]) | study.numbers(args.lengths[1]) | study.repetition()

    return measured_once(folder.with_suffix(".json"), train_and_measure)


def _rows(data: str, tokenizer: Any) -> Any:
    return pack_documents(load_documents(data, split="train"), tokenizer, ROW_LENGTH)


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="books, with a validation split")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    return parser


def prepare(args: argparse.Namespace) -> None:
    """Train the tokenizer, and pack the rows, which the runs then find in the cache."""
    if not (args.output / "tokenizer").exists():
        tokenizer = train_tokenizer(load_documents(args.data, split="train"), _VOCABULARY, max_characters=10_000_000)
        tokenizer.save_pretrained(args.output / "tokenizer")
    _rows(args.data, load_tokenizer(args.output / "tokenizer"))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--lengths", type=int, nargs=3, default=[512, 8192, 131_072])
    args = parser.parse_args()
    prepare(args)
    with workers(args.jobs) as pool:
        jobs = {f"{kind}-{seed}": pool.submit(run, kind, seed, args) for kind in args.kinds for seed in (1, 2)}
        print_figures("A stock Trainer", {name: job.result() for name, job in jobs.items()})


if __name__ == "__main__":
    main()
