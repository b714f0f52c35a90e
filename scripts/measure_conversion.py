"""What converting a pretrained model costs and buys.

    python scripts/measure_conversion.py --data SOURCE --output DIR [--model NAME] [PART ...]

Each result is kept in DIR as it is measured, so the same command goes on where it was stopped.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measuring import describe_machine, now, peak_mib, seconds
from torch import Tensor
from transformers import pipeline

from xpos_hf.convert import convert
from xpos_hf.data import Corpus
from xpos_hf.evaluation import leading_tokens, recall_by_distance
from xpos_hf.evaluation.perplexity import Sample
from xpos_hf.evaluation.scoring import token_losses
from xpos_hf.support.folders import write_atomically
from xpos_hf.support.loading import best_device, load_for_inference, load_tokenizer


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
    """The loss of each 4,096 tokens of one document, and the time and memory to the first token after them.

    The original reads the whole prompt to give that token, so its losses come from the same run.
    """
    ids = texts.sample(32 * texts.unit, 1).tokens.to(model.device)
    generate = partial(model.generate, ids[:, :-1], attention_mask=torch.ones_like(ids[:, :-1]), max_new_tokens=1)
    states: list[Tensor] = []
    times: list[float] = []
    with model.get_decoder().register_forward_hook(lambda _, args, output: states.append(output.last_hidden_state)):
        memory = peak_mib(lambda: times.append(seconds(generate)), model.device)
    if states[0].shape[1] < 32 * texts.unit:
        losses = token_losses(model, ids)[0]
    else:
        parts = zip(states[0][0].split(512), ids[0, 1:].split(512), strict=True)
        loss = partial(torch.nn.functional.cross_entropy, reduction="none")
        losses = torch.cat([loss(model.lm_head(state).float(), targets) for state, targets in parts])
    return {"loss": losses.view(8, -1).mean(1).tolist(), "first token (s)": times[0], "peak (MiB)": memory}


def recall(model: Any, texts: Texts) -> dict[str, Any]:
    sample = texts.sample(max(4 * texts.unit, 256))
    results = recall_by_distance(model, sample, [quarters * texts.unit // 4 for quarters in (1, 4, 9)], trials=3)
    return {str(distance): vars(result) for distance, result in results.items()}


def chat(model: Any, texts: Texts) -> dict[str, Any]:
    """A question after a conversation that is longer than the original's context."""
    messages, tokenizer, size = [], texts.tokenizer, 1000 * texts.unit // 1024
    for passage in texts.sample(9 * size, 1).tokens[0].split(size):
        messages.append({"role": "user", "content": f"Here is more of my book:\n{tokenizer.decode(passage)}"})
        messages.append({"role": "assistant", "content": "Thank you, I have read it."})
    messages.append({"role": "user", "content": "Now something else. What is the capital of France?"})
    length = len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer)
    [reply] = generator(messages, max_new_tokens=20, do_sample=False)
    return {"tokens": length, "answer": reply["generated_text"][-1]["content"]}


PARTS: dict[str, tuple[Callable[..., dict[str, Any]], tuple[str, ...]]] = {
    "near": (near, ("original", "xpos", "no-decay")),
    "far": (far, ("original", "xpos", "no-decay")),
    "recall": (recall, ("original", "xpos", "no-decay")),
    "chat": (chat, ("instruct",)),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", default="validation")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--unit", type=int, default=1024, help="a smaller one shrinks all lengths, for a trial")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")

    def locate(variant: str) -> str | Path:
        if variant == "original":
            return args.model
        source = args.chat_model if variant == "instruct" else args.model
        folder = args.output / f"{Path(source).name}-{'no-decay' if variant == 'no-decay' else 'xpos'}"
        if not folder.exists():
            convert(source, folder, decay=variant != "no-decay")
        return folder

    corpus = Corpus.open(args.data, split=args.split)
    args.output.mkdir(parents=True, exist_ok=True)
    print(describe_machine(best_device()))
    for part in args.parts or PARTS:
        measure, variants = PARTS[part]
        for variant in variants:
            kept, start = args.output / f"{part}-{variant}.json", now()
            if not kept.exists():
                name = locate(variant)
                texts = Texts(corpus, load_tokenizer(name), args.unit)
                write_atomically(kept, json.dumps(measure(load_for_inference(name), texts)))
            print(f"{part}, {variant} ({now() - start:.0f} s): {kept.read_text(encoding='utf-8')}", flush=True)


if __name__ == "__main__":
    main()
