"""The benchmark's sections on the shipped recipes' shapes."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import TrainingArguments

from xpos_hf.training import load_recipe
from xpos_hf.training.muon import MuonFactory

from ..measuring import seconds, take_turns
from .racing import Bench, Rows


def shaped_like(bench: Bench, recipe: str) -> Bench:
    if bench.shrink > 1:
        return bench
    shape = {
        name: value for name, value in load_recipe(recipe).model.items() if name not in ("qk_norm", "xpos_scale_base")
    }
    length = shape.pop("training_length")
    return replace(bench, shape=shape, length=length)


def head(bench: Bench) -> Rows:
    """A training step at the shape of `small` with the loss in chunks, against Llama"""
    bench = shaped_like(bench, "small")
    ours = bench.training_step("xpos", 4, bench.length, chunked_loss=True)
    theirs = bench.training_step("llama", 4, bench.length)
    flops = [bench.training_flops(name, 4, bench.length) for name in ("xpos", "llama")]
    yield from bench.race(f"4 × {bench.length:,} tokens", ours, theirs, 3, flops)


def optimizers(bench: Bench) -> Rows:
    """A training step at the shape of `tiny` with Muon, against AdamW"""
    bench = shaped_like(bench, "tiny")
    model = bench.model("xpos").train()
    ids = bench.ids(8, bench.length)
    matrices = [weight for name, weight in model.named_parameters() if name.endswith("proj.weight")]
    others = [weight for name, weight in model.named_parameters() if not name.endswith("proj.weight")]
    args = TrainingArguments(optim="adamw_torch_fused", use_cpu=not bench.on_gpu)
    contenders: dict[str, list[Any]] = {
        "AdamW": [torch.optim.AdamW(model.parameters(), fused=True)],
        "Our Muon": [MuonFactory()(model, args)],
        "torch.optim.Muon": [torch.optim.Muon(matrices), torch.optim.AdamW(others, fused=True)],
    }

    def step(parts: list[Any]) -> None:
        model(ids, labels=ids, use_cache=False, chunked_loss=True).loss.backward()
        for optimizer in parts:
            optimizer.step()
        model.zero_grad()

    times = take_turns({name: partial(seconds, partial(step, parts)) for name, parts in contenders.items()}, 41)
    adamw = times.pop("AdamW")
    for name, time in times.items():
        yield name, f"{time * 1000:,.0f} ms", f"{adamw * 1000:,.0f} ms", f"{adamw / time:.2f}× speed"
