"""What converting a pretrained model costs and buys.

    python -m scripts.experiments.conversion --data SOURCE --output DIR [--model NAME] [PART ...]

Each result is kept in DIR as it is measured, so the same command goes on where it was stopped.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from xpos_hf.convert import convert
from xpos_hf.convert.conversion import span_of
from xpos_hf.data import Corpus
from xpos_hf.evaluation import leading_tokens, recall_by_distance
from xpos_hf.evaluation.perplexity import Sample
from xpos_hf.evaluation.scoring import cross_entropy, token_losses
from xpos_hf.support.loading import best_device, load_config, load_for_inference, load_tokenizer

from ..measuring import describe_machine, measured_once


class Texts(NamedTuple):
    """Lengths are counted in `unit`s of 1,024 tokens, or fewer for a trial of the script."""

    corpus: Corpus
    tokenizer: Any
    unit: int

    def sample(self, targets: int, documents: int | None = None) -> Sample:
        return leading_tokens(self.corpus, self.tokenizer, targets, max_documents=documents)


def near(model: Any, texts: Texts) -> dict[str, Any]:
    """The perplexity of tokens 2,048 to 4,095 of every document."""
    rows = texts.sample(4 * texts.unit - 1).tokens
    losses = [float(token_losses(model, row[None], last=2 * texts.unit).mean()) for row in rows]
    return {"perplexity": math.exp(sum(losses) / len(losses)), "by document": [math.exp(loss) for loss in losses]}


def far(model: Any, texts: Texts) -> dict[str, Any]:
    """The loss of each 4,096 tokens of one document."""
    ids = texts.sample(32 * texts.unit, 1).tokens.to(model.device)
    if model.config.model_type == "xpos":
        losses = token_losses(model, ids)[0]
    else:  # All of the original's logits would not fit in memory.
        states = model.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state[0]
        parts = zip(states.split(512), ids[0, 1:].split(512), strict=True)
        losses = torch.cat([cross_entropy(model.lm_head(state)[None], targets[None])[0] for state, targets in parts])
    return {"loss": losses.view(8, -1).mean(1).tolist()}


def recall(model: Any, texts: Texts) -> dict[str, Any]:
    sample = texts.sample(max(4 * texts.unit, 256))
    results = recall_by_distance(model, sample, [quarters * texts.unit // 4 for quarters in (1, 4, 9)], trials=3)
    return {str(distance): vars(result) for distance, result in results.items()}


def skipping(model: Any, texts: Texts) -> dict[str, Any]:
    """How far the logits of 64 greedy tokens move when only the last blocks of 32,768 tokens are read.

    Every other prompt ends one token into a block, which leaves the fewest tokens in those blocks.
    """
    results: dict[str, Any] = {}
    for index, ids in enumerate(texts.sample(33 * texts.unit, 4).tokens.to(model.device)):
        prompt = ids[None, : 32 * texts.unit + 1 + index % 2 * texts.unit // 2]
        model.config.prompt_blocks = None
        options = {"max_new_tokens": 64, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        exact = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **options)
        expected = torch.cat(exact.logits)
        for blocks in (2, 3, 4, 8):
            model.config.prompt_blocks = blocks
            logits = model(exact.sequences[:, :-1], logits_to_keep=64, use_cache=False).logits[0]
            divergence = (expected.softmax(1) * (expected.log_softmax(1) - logits.log_softmax(1))).sum(1)
            figures = {"largest change": (logits - expected).abs().max(), "mean KL": divergence.mean()}
            figures["same tokens"] = (logits.argmax(1) == expected.argmax(1)).sum()
            for name, value in figures.items():
                results.setdefault(f"{blocks} blocks", {}).setdefault(name, []).append(float(value))
    return results


PARTS: dict[str, tuple[Callable[..., dict[str, Any]], tuple[str, ...]]] = {
    "near": (near, ("original", "no-decay")),
    "far": (far, ("original", "xpos", "no-decay")),
    "skipping": (skipping, ("no-decay",)),
    "recall": (recall, ("original", "no-decay")),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", default="validation")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--unit", type=int, default=1024, help="a smaller one shrinks all lengths, for a trial")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")

    def locate(variant: str) -> str | Path:
        if variant == "original":
            return args.model
        folder = args.output / f"{Path(args.model).name}-{variant}"
        if not folder.exists():
            size = min(1024, span_of(load_config(args.model)) // 2)
            convert(args.model, folder, block_size=size, decay=variant == "xpos", reread_tokens=0)
        return folder

    def run(measure: Callable[..., dict[str, Any]], variant: str) -> dict[str, Any]:
        name = locate(variant)
        texts = Texts(Corpus.open(args.data, split=args.split), load_tokenizer(name), args.unit)
        return measure(load_for_inference(name), texts)

    print(describe_machine(best_device()))
    for part in args.parts or PARTS:
        measure, variants = PARTS[part]
        for variant in variants:
            measured_once(args.output / f"{part}-{variant}.json", partial(run, measure, variant))


if __name__ == "__main__":
    main()
