"""The benchmark's models and inputs, and its ways of racing them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig

from xpos_hf import XPosConfig

from ..measuring import each_in_turn, peak_mib, seconds
from .flash import flash_attention_for
from .limits import Limits, training_flops

# A title, our figure, the peer's, and their ratio.
Rows = Iterator[tuple[str, str, str, str]]

_NEEDS_NO_WARM_UP = 10  # Seconds.


class Step(NamedTuple):
    """A contender in decoding: what times one step, and how much that step has to read."""

    seconds: Callable[[], float]
    bytes: float


@dataclass
class Bench:
    """A shape and a device."""

    shape: dict[str, Any]
    length: int
    device: torch.device
    plot: Path | None
    shrink: int = 1  # Divides the lengths that do not follow from the training length.
    llama_bench: Path | None = None
    attention: str | None = None
    data: str | None = None
    checkpoint: str = "demo"  # For the sections that need real weights.

    @property
    def limits(self) -> Limits:
        return Limits(self.device, self.shrink)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def reach(self) -> int:
        return (self.shape["num_hidden_layers"] + 1) * self.length // 2

    def model(self, name: str, attn_implementation: str | None = None, **fields: Any) -> Any:
        shape = self.shape | {"bos_token_id": None, "eos_token_id": None} | fields
        stock = shape | {"max_position_embeddings": 2**22}
        layers = list(range(self.shape["num_hidden_layers"]))
        converted = {"position_embedding_type": "rope", "num_sink_tokens": min(4, self.length // 4)}
        attention = attn_implementation or (self.attention if name in ("xpos", "converted") else None)
        config = {
            "xpos": lambda: XPosConfig(**shape, training_length=self.length),
            "converted": lambda: XPosConfig(**shape, training_length=self.length, **converted),
            "retention": lambda: XPosConfig(**shape, training_length=self.length, retention_layers=layers),
            "llama": lambda: LlamaConfig(**stock),
            "mistral": lambda: MistralConfig(**stock, sliding_window=self.length),
        }[name]()
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(self.device)

    def for_inference(self, name: str, **options: Any) -> Any:
        return self.model(name, **options).to(torch.bfloat16 if self.on_gpu else torch.float32).eval()

    def ids(self, rows: int, length: int) -> Tensor:
        return torch.randint(1, self.shape["vocab_size"], (rows, length), device=self.device)

    def long_ids(self, rows: int, length: int) -> Tensor:
        return self.ids(rows, length // self.shrink)

    def training_step(
        self, name: str, rows: int, length: int, packed: bool = False, compiled: bool = True, **options: Any
    ) -> Callable[[], None]:
        """Forward, with `options`, backward and AdamW. On a GPU it is in bf16, and may be `compiled`."""
        ids = self.ids(rows, length)
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False, **options}
        if packed:  # Documents of about a third of the training length.
            opens = torch.rand(rows, length, generator=torch.Generator().manual_seed(0)) < 3 / self.length
            positions = torch.arange(length) - (torch.arange(length) * opens).cummax(1)[0]
            inputs["position_ids"] = positions.to(self.device)
        attention = flash_attention_for(inputs.get("position_ids")) if self.on_gpu and name == "llama" else None
        model = self.model(name, attention).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        forward = torch.compile(model, dynamic=False) if self.on_gpu and compiled else model

        def step() -> None:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_gpu):
                loss = forward(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    def training_flops(self, name: str, rows: int, length: int) -> float:
        return training_flops(self.model(name).config, rows, length)

    def race(
        self,
        title: str,
        ours: Callable[[], Any],
        theirs: Callable[[], Any],
        rounds: int,
        flops: Sequence[float] = (),
        variants: Mapping[str, Callable[[], Any]] | None = None,
    ) -> Rows:
        """Memory is measured in a first round, whose time counts only if it is too long to need warming up.

        `flops` are those of the contenders in order: ours, theirs, and as many of the `variants` as have a count.
        """
        if self.on_gpu:
            ours(), theirs()
        contenders = {"ours": ours, "theirs": theirs, **(variants or {})}
        needed = dict(zip(contenders, flops, strict=False))
        times: dict[str, list[float]] = {name: [] for name in contenders}
        memory = {
            name: peak_mib(partial(_note_time, work, times[name]), self.device) for name, work in contenders.items()
        }
        if times["ours"][0] < _NEEDS_NO_WARM_UP:
            times = {name: [] for name in contenders}
        limits = [self.limits.flops()]
        while len(times["ours"]) < rounds:
            for name, work in contenders.items():
                _note_time(work, times[name])
            limits.append(self.limits.flops())

        def cell(name: str) -> str:
            time = median(times[name])
            limit = median(limits)
            if name not in needed:
                return f"{time * 1000:,.0f} ms"
            return f"{time * 1000:,.0f} ms ({needed[name] / time / limit:.0%} of {limit / 1e9:,.0f} GFLOP/s)"

        for name in [name for name in contenders if name != "theirs"]:
            own = title if name == "ours" else f"{title}, {name}"
            peaks = (memory[name], memory["theirs"])
            yield f"{own}: time", cell(name), cell("theirs"), speed(times[name], times["theirs"])
            yield f"{own}: peak", f"{peaks[0]:,.0f} MiB", f"{peaks[1]:,.0f} MiB", f"{peaks[0] / peaks[1]:.2f}× memory"

    def decoding_race(
        self, ours: Mapping[str, Step], rivals: Sequence[Mapping[str, Step]], rows: int, rounds: int
    ) -> Rows:
        """Against the best setting of each rival, which a trial of two rounds picks."""
        best = {}
        for settings in rivals:
            trial = each_in_turn({name: step.seconds for name, step in settings.items()}, 2, warm_up=False)
            name = min(trial, key=lambda name: min(trial[name]))
            best[name] = settings[name]
        steps = {**ours, **best}
        times = each_in_turn({"limit": self.limits.bytes} | {name: x.seconds for name, x in steps.items()}, rounds)
        limit = median(times["limit"])

        def cell(name: str) -> str:
            rate = 1 / median(times[name])
            return f"{rows * rate:,.1f} tokens/s ({steps[name].bytes * rate / limit:.0%} of {limit / 1e9:,.0f} GB/s)"

        for name in ours:
            for rival in best:
                yield f"{name} ({rival})", cell(name), cell(rival), speed(times[name], times[rival])


def _note_time(work: Callable[[], Any], times: list[float]) -> None:
    times.append(seconds(work))


def speed(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}× speed" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
