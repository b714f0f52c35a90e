"""What look-back recalls and costs on a converted model, beside blocks alone and the original with YaRN.

    python -m scripts.experiments.lookback --data SOURCE --output DIR [--block-size B] [--lookback K] [PART ...]

`tune` compares block sizes and k on the training split. All other parts use the validation split. Each result is kept
in DIR as it is measured, so the same command goes on where it was stopped. Run it on an idle machine.
"""

import copy
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from xpos_hf.convert import convert
from xpos_hf.data import Corpus
from xpos_hf.evaluation import leading_tokens, retrieval_by_length
from xpos_hf.evaluation.perplexity import Sample
from xpos_hf.evaluation.report import plot_retrieval
from xpos_hf.evaluation.retrieval import SHORTEST, Retrieval
from xpos_hf.hub.cards import markdown_table
from xpos_hf.support.loading import load_config, load_for_inference, load_tokenizer

from ..measuring import measured_once, seconds, take_turns
from .study import Study, parser_for, run_parts


class LookbackStudy(Study):
    @cached_property
    def context(self) -> int:
        return load_config(self.args.model).max_position_embeddings

    def sample(self, length: int, split: str = "validation", documents: int = 8) -> Sample:
        return leading_tokens(Corpus.open(self.args.data, split=split), self.tokenizer, length, max_documents=documents)

    def converted(self, block_size: int, lookback: int, source: str | None = None) -> Any:
        source = source or self.args.model
        folder = self.args.output / f"{Path(source).name}-{block_size}"
        if not folder.exists():
            convert(source, folder, block_size=block_size, decay=False, reread_tokens=0)
        return load_for_inference(folder, lookback_keys=lookback)

    def stretched(self, length: int = 0) -> Any:
        """The original, with YaRN if `length` is past its context."""
        if length <= self.context:
            return load_for_inference(self.args.model)
        yarn = {"rope_type": "yarn", "factor": length / self.context, "original_max_position_embeddings": self.context}
        rope = load_config(self.args.model).rope_parameters | yarn
        return load_for_inference(self.args.model, rope_parameters=rope, max_position_embeddings=length)

    def retrieve(self, name: str, load: Any, sample: Sample, length: int, texts: int) -> Retrieval:
        def measure(text: int) -> dict[str, Any]:
            result = retrieval_by_length(load(), self.tokenizer, sample, [length], texts=[text])[length]
            return asdict(result)

        files = [self.args.output / f"{name}-{length}-text{text}.json" for text in range(texts)]
        results = [measured_once(file, partial(measure, text)) for text, file in enumerate(files)]
        return Retrieval(**{field: [result[field][0] for result in results] for field in Retrieval.__annotations__})


def table(results: dict[str, Retrieval]) -> str:
    rows = []
    for name, result in results.items():
        right = [key for text in result.pass_key_right for key in text]
        figures = result.summary()
        passages = f"{figures['passages']:.2f} ± {figures['passages_error']:.2f}"
        rows.append([name, f"{sum(right)} of {len(right)}", passages, f"{figures['text']:.3f}"])
    return markdown_table(["", "Pass keys right", "Loss on repeated passages", "Loss on the text"], rows)


class PrefillsOnce(torch.nn.Module):
    """The part of a text that does not look back gives the same cache for every k, and is prefilled only once."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.device = model.device
        self.caches: dict[tuple[int, ...], Any] = {}

    def with_lookback(self, count: int) -> "PrefillsOnce":
        self.model.config.lookback_keys = count
        return self

    def forward(self, ids: Tensor, logits_to_keep: int, use_cache: bool) -> Any:
        size = self.model.config.attention_block_size
        start = max((ids.shape[1] - logits_to_keep) // size - 1, 1) * size
        if (key := tuple(ids[0, :start].tolist())) not in self.caches:
            self.caches[key] = self.model(ids[:, :start], logits_to_keep=ids.new_zeros(0)).cache
        return self.model(ids[:, start:], cache=copy.deepcopy(self.caches[key]), logits_to_keep=logits_to_keep)


def tune(study: LookbackStudy) -> str:
    length = 2 * study.context
    results = {}
    sample = study.sample(length, "train")
    for size in (study.context // 16, study.context // 8):
        model = PrefillsOnce(study.converted(size, 1))
        for count in (4, 8):
            load = partial(model.with_lookback, count)
            results[f"B = {size}, k = {count}"] = study.retrieve(f"tune-{size}-{count}", load, sample, length, 2)
    return table(results)


def retrieval(study: LookbackStudy) -> str:
    """At a quarter of the original's context, and at 2 and 4 times it."""
    size = study.args.block_size
    count = study.args.lookback
    context = study.context
    sample = study.sample(4 * context)
    short = max(context // 4, SHORTEST)
    found: dict[str, dict[int, Retrieval]] = {"Blocks alone": {}, "Look-back": {}, "Original, with YaRN if needed": {}}
    for length, texts in ((short, 3), (2 * context, 3), (4 * context, 2)):
        loaders = {
            f"blocks-{size}": partial(study.converted, size, 0),
            f"lookback-{size}-{count}": partial(study.converted, size, count),
            "original": partial(study.stretched, length),
        }
        for by_length, (name, load) in zip(found.values(), loaders.items(), strict=True):
            by_length[length] = study.retrieve(name, load, sample, length, texts)
    as_dicts = {name: {n: asdict(result) for n, result in by_length.items()} for name, by_length in found.items()}
    plot_retrieval(study.args.output / "retrieval.png", as_dicts)
    return table({f"{n:,}: {name}": found[name][n] for n in found["Look-back"] for name in found})


def far(study: LookbackStudy) -> str:
    """One text of 16 times the original's context. Only the start of another is needed, for the passages."""
    size = study.args.block_size
    count = study.args.lookback
    length = 16 * study.context
    text = study.sample(length, documents=1).tokens[0]
    other = next(row for row in study.sample(SHORTEST).tokens if not torch.equal(row, text[: len(row)]))
    sample = Sample(torch.stack([text, torch.nn.functional.pad(other, (0, len(text) - len(other)))]), 0, 2)
    result = study.retrieve(f"lookback-{size}-{count}", partial(study.converted, size, count), sample, length, 1)
    return table({f"{length:,}: Look-back": result})


def chat(study: LookbackStudy) -> str:
    """A question about a note on the first page of a text that is longer than the original's context."""
    tokenizer = load_tokenizer(study.args.chat_model)
    text = study.sample(5 * study.context // 4).tokens[0]
    note = "This copy of the book belongs to Margaret Ashworth, who lives in Whitby."
    question = "Who does this copy of the book belong to, and where does she live?"
    messages = [{"role": "user", "content": f"{note}\n\n{study.tokenizer.decode(text)}\n\n{question}"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def answer(count: int) -> str:
        model = study.converted(study.args.block_size, count, study.args.chat_model)
        reply = model.generate(**inputs.to(model.device), max_new_tokens=30, do_sample=False)
        return tokenizer.decode(reply[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    files = {k: study.args.output / f"chat-{study.args.block_size}-{k}.json" for k in (0, study.args.lookback)}
    rows = [[f"k = {count}", measured_once(file, partial(answer, count))] for count, file in files.items()]
    return markdown_table([f"After {inputs.input_ids.shape[1]:,} tokens", "Answer"], rows)


def speed(study: LookbackStudy) -> str:
    """Decoding at 4 times the original's context, where that decodes from caches of random keys, one of each kind."""
    size = study.args.block_size
    count = study.args.lookback
    length = 4 * study.context
    ours = study.converted(size, count)
    original = study.stretched()
    ids = study.sample(length).tokens[:1, :-1].to(ours.device)
    config = original.config
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "return_dict_in_generate": True}

    def filled(cache: Any) -> Any:
        shape = 1, config.num_key_value_heads, length, config.head_dim
        for layer in range(config.num_hidden_layers):
            cache.update(*torch.randn(2, *shape, device=ids.device, dtype=original.dtype), layer)
        return cache

    def measure() -> dict[str, float]:
        steps = {"ours": partial(ours, ids[:, :1], cache=ours.generate(ids, **options).cache)}
        for kernel in ("sdpa", "eager"):
            peer = study.stretched()
            peer.set_attn_implementation(kernel)
            for cache in (DynamicCache(config=config), StaticCache(config=config, max_cache_len=length + 16)):
                steps[f"{kernel}, {type(cache).__name__}"] = partial(peer, ids[:, :1], cache=filled(cache))
        return take_turns({name: partial(seconds, step) for name, step in steps.items()}, 7)

    steps = measured_once(study.args.output / f"decoding-{size}-{count}.json", measure)
    our_step = steps.pop("ours")
    their_step, best = min((time, name) for name, time in steps.items())
    row = [f"Decoding step ({best})", f"{our_step:.3g} s", f"{their_step:.3g} s", f"{their_step / our_step:.2f}×"]
    return markdown_table([f"{length:,} tokens", "Look-back", "Original", "Speed"], [row])


if __name__ == "__main__":
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", required=True, help="long texts, with train and validation splits")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lookback", type=int, default=4)
    run_parts(parser, {part.__name__: part for part in (tune, retrieval, far, chat, speed)}, LookbackStudy)
