"""Speed and memory beside stock Transformers models of the same shape, all taking turns in one run.

    python scripts/benchmark.py [SECTION ...] [--gpu | --tiny] [--plot FILE]

Weights are random, as speed does not depend on them. Run it on an idle machine.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from benchmark_chat import Rows, conversation, users
from benchmark_training import head, optimizers
from measuring import describe_machine, now, peak_mib, seconds, take_turns
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig

from xpos_hf import XPosConfig
from xpos_hf.support.plots import Line, plot_lines
from xpos_hf.support.terminal import print_table


@dataclass
class Bench:
    """A shape and a device."""

    shape: dict[str, Any]
    length: int
    device: torch.device
    plot: Path | None
    shrink: int = 1  # Divides the lengths that do not follow from the training length.

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def reach(self) -> int:
        return (self.shape["num_hidden_layers"] + 1) * self.length // 2

    def model(self, name: str, **options: Any) -> Any:
        shape = self.shape | {"bos_token_id": None, "eos_token_id": None} | options
        stock = shape | {"max_position_embeddings": 2**22}
        layers = list(range(self.shape["num_hidden_layers"]))
        config = {
            "xpos": lambda: XPosConfig(**shape, training_length=self.length),
            "retention": lambda: XPosConfig(**shape, training_length=self.length, retention_layers=layers),
            "llama": lambda: LlamaConfig(**stock),
            "mistral": lambda: MistralConfig(**stock, sliding_window=self.length),
        }[name]()
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, **options).to(self.device)

    def for_inference(self, name: str, **options: Any) -> Any:
        return self.model(name, **options).to(torch.bfloat16 if self.on_gpu else torch.float32).eval()

    def ids(self, rows: int, length: int) -> Tensor:
        return torch.randint(1, self.shape["vocab_size"], (rows, length), device=self.device)

    def long_ids(self, rows: int, length: int) -> Tensor:
        return self.ids(rows, length // self.shrink)

    def training_step(
        self, name: str, rows: int, length: int, packed: bool = False, **options: Any
    ) -> Callable[[], None]:
        """Forward, with `options`, backward and AdamW. On a GPU, compiled and in bf16."""
        model = self.model(name).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        forward = torch.compile(model) if self.on_gpu else model
        ids = self.ids(rows, length)
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False, **options}
        if packed:  # Documents of about a third of the training length.
            opens = torch.rand(rows, length, generator=torch.Generator().manual_seed(0)) < 3 / self.length
            inputs["position_ids"] = (torch.arange(length) - (torch.arange(length) * opens).cummax(1)[0]).to(
                self.device
            )

        def step() -> None:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_gpu):
                loss = forward(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    def race(self, title: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> Rows:
        """The warm-up is the run in which memory is measured."""
        if self.on_gpu:
            ours(), theirs()
        memory = [peak_mib(work, self.device) for work in (ours, theirs)]
        times = take_turns({0: partial(seconds, ours), 1: partial(seconds, theirs)}, rounds, warm_up=False)
        yield f"{title}: time", f"{times[0] * 1000:,.0f} ms", f"{times[1] * 1000:,.0f} ms", speed(times[1] / times[0])
        yield f"{title}: peak", f"{memory[0]:,.0f} MiB", f"{memory[1]:,.0f} MiB", f"{memory[0] / memory[1]:.2f}× memory"


def speed(ratio: float) -> str:
    return f"{ratio:.2f}× speed"


def length(bench: Bench) -> Rows:
    """One row of 40,960 tokens, against ten rows of 4,096"""
    model = bench.for_inference("xpos")
    forward = torch.no_grad()(partial(model, use_cache=False))
    one, ten = (partial(forward, bench.long_ids(rows, 40_960 // rows)) for rows in (1, 10))
    yield from bench.race("Forward", one, ten, 2)
    long, short = (bench.training_step("xpos", rows, 40_960 // rows // bench.shrink) for rows in (1, 10))
    yield from bench.race("Training", long, short, 1)


def training(bench: Bench) -> Rows:
    """A training step, against Llama"""
    rows = 16 if bench.on_gpu else 4
    cases = [(rows, bench.length, False, 9), (rows, bench.length, True, 9), (1, 16 * bench.length, False, 2)]
    for rows, width, packed, rounds in cases:
        ours, theirs = (bench.training_step(name, rows, width, packed) for name in ("xpos", "llama"))
        yield from bench.race(f"{rows} × {width:,} tokens{', packed' * packed}", ours, theirs, rounds)
        if bench.on_gpu and width == bench.length and not packed:
            attention = 6 * bench.shape["num_hidden_layers"] * bench.shape["hidden_size"] * width
            flops = rows * width * (6 * bench.model("xpos").num_parameters() + attention)
            rates = (f"{flops / seconds(step) / 1e12:.0f} TFLOP/s" for step in (ours, theirs))
            yield "Useful arithmetic; compare with the card's peak", next(rates), next(rates), ""


def first_token(model: Any, ids: Tensor, **options: Any) -> Callable[[], Any]:
    return partial(model.generate, ids, max_new_tokens=1, pad_token_id=0, **options)


def million(bench: Bench) -> Rows:
    """Our first token after 1,048,576 tokens, against ours after (L+1)·B"""
    model = bench.for_inference("xpos")
    huge, short = first_token(model, bench.long_ids(1, 2**20)), first_token(model, bench.ids(1, bench.reach))
    yield from bench.race("First token", huge, short, 31)


def prompts(bench: Bench) -> Rows:
    """The first token, against Mistral with its best prefill_chunk_size"""
    ours, mistral = bench.for_inference("xpos"), bench.for_inference("mistral")
    trial = bench.ids(1, 8 * bench.length)
    sizes = [bench.length * halves // 2 for halves in (1, 2, 4)]
    times = take_turns({n: partial(seconds, first_token(mistral, trial, prefill_chunk_size=n)) for n in sizes}, 1)
    chunk = min(times, key=times.__getitem__)

    widths = [2**power for power in range(9, 18)] if bench.plot else [32_768]
    curves: dict[str, dict[int, float]] = {"xPos": {}, f"Mistral, window {bench.length}": {}}
    for width in [*widths, *([2**18, 2**19, 2**20] if bench.plot else [])]:
        ids = bench.long_ids(1, width)
        ours_curve, peer_curve = curves.values()
        ours_curve[width] = take_turns({0: partial(seconds, first_token(ours, ids))}, 5)[0]
        peer = first_token(mistral, ids, prefill_chunk_size=chunk)
        if width == 32_768:
            yield from bench.race(f"32,768 tokens (chunks of {chunk})", first_token(ours, ids), peer, 3)
        if bench.plot and width in widths:
            peer_curve[width] = seconds(peer)
    if bench.plot:
        plot_lines(
            bench.plot,
            [Line(name, list(curve), list(curve.values())) for name, curve in curves.items()],
            title="Time to the first token",
            x_label="Prompt length (tokens)",
            y_label="Seconds",
            log_x=True,
            log_y=True,
            marks={bench.reach: "xPos's reach"},
        )

    rows = [bench.long_ids(1, 32_768 - 4001 * row)[0] for row in range(8)]
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    mask = (batch != 0).long()
    ours_time = take_turns({0: partial(seconds, first_token(ours, batch, attention_mask=mask))}, 3)[0]
    batched = seconds(first_token(mistral, batch, attention_mask=mask, prefill_chunk_size=chunk))
    one_by_one = sum(seconds(first_token(mistral, row[None], prefill_chunk_size=chunk)) for row in rows)
    for title, peer_time in (("Mistral batched", batched), ("Mistral one by one", one_by_one)):
        times_in_ms = f"{ours_time * 1000:,.0f} ms", f"{peer_time * 1000:,.0f} ms"
        yield f"8 prompts of 4,761 to 32,768, {title}", *times_in_ms, speed(peer_time / ours_time)


def step_seconds(model: Any, ids: Tensor, steps: int = 48, **options: Any) -> float:
    """The mean time from one token to the next, in the stock loop."""
    ticks: list[float] = []

    def tick(ids: Tensor, scores: Tensor) -> Tensor:
        ticks.append(now())
        return scores

    model.generate(ids, max_new_tokens=steps + 2, pad_token_id=0, logits_processor=[tick], **options)
    return (ticks[-1] - ticks[1]) / steps


def decoding(bench: Bench) -> Rows:
    """Decoding with a full cache, against the best of Mistral's attention kernels and caches"""
    caches = (None, "static")  # On a GPU, Transformers compiles a static cache unasked.
    ours = bench.for_inference("xpos")
    peers = {kernel: bench.for_inference("mistral", attn_implementation=kernel) for kernel in ("sdpa", "eager")}
    for rows in (1, 8):
        ids = bench.ids(rows, bench.length + 8)
        contenders = {
            (name, cache): partial(step_seconds, model, ids, cache_implementation=cache)
            for name, model in {"ours": ours, **peers}.items()
            for cache in (caches if bench.on_gpu or name != "ours" else caches[:1])
        }
        times = take_turns(contenders, 11 if rows == 1 else 3)
        our_time = min(time for (name, _), time in times.items() if name == "ours")
        peer_time, (kernel, cache) = min((time, key) for key, time in times.items() if key[0] != "ours")
        rates = f"{rows / our_time:,.0f} tokens/s", f"{rows / peer_time:,.0f} tokens/s"
        yield f"Batch {rows} ({kernel}, {cache or 'dynamic'} cache)", *rates, speed(peer_time / our_time)


@torch.no_grad()
def steady(bench: Bench) -> Rows:
    """Our decoding late in a text, against our decoding at its start"""
    model = bench.for_inference("xpos")
    token, start, huge = bench.ids(1, 1), bench.ids(1, bench.length), bench.long_ids(1, 2**20)
    reply = model.generate(start, max_new_tokens=10_000 // bench.shrink, pad_token_id=0, return_dict_in_generate=True)
    caches = {
        "start": model(start).cache,
        "after 1,048,576 tokens": model(huge, logits_to_keep=1).cache,
        "10,000 tokens into a reply": reply.cache,
    }
    times = take_turns({name: partial(seconds, partial(model, token, cache=c)) for name, c in caches.items()}, 300)
    for name in list(caches)[1:]:
        in_ms = f"{times[name] * 1000:.2f} ms", f"{times['start'] * 1000:.2f} ms"
        yield f"Forward pass {name}", *in_ms, speed(times["start"] / times[name])

    def between_passes(ids: Tensor) -> float:
        ticks: list[float] = []
        with model.register_forward_pre_hook(lambda *_: ticks.append(now())):  # noqa: SIM117
            with model.register_forward_hook(lambda *_: ticks.append(now())):
                model.generate(ids, max_new_tokens=50, pad_token_id=0)
        return median(later - earlier for earlier, later in list(pairwise(ticks))[1::2])

    late, early = between_passes(huge), between_passes(start)
    yield "The loop's own work after 1,048,576 tokens", f"{late * 1000:.2f} ms", f"{early * 1000:.2f} ms", ""


def retention(bench: Bench) -> Rows:
    """All layers retention, against our blockwise attention"""
    for rows, width, rounds in ((4, bench.length, 7), (1, 16 * bench.length, 3)):
        ours, theirs = (bench.training_step(name, rows, width) for name in ("retention", "xpos"))
        yield from bench.race(f"Training, {rows} × {width:,} tokens", ours, theirs, rounds)
    models, ids = [bench.for_inference(name) for name in ("retention", "xpos")], bench.ids(8, bench.length + 8)
    times = take_turns({index: partial(step_seconds, model, ids) for index, model in enumerate(models)}, 3)
    yield (
        "Decoding, batch 8",
        f"{8 / times[0]:,.0f} tokens/s",
        f"{8 / times[1]:,.0f} tokens/s",
        speed(times[1] / times[0]),
    )

    with torch.no_grad():
        layers = [model(ids[:1]).cache.layers for model in models]
    sizes = [sum(t.nbytes for x in xs for t in (x.keys, x.values, x.state) if t is not None) / 1024 for xs in layers]
    yield "Cache of one row", f"{sizes[0]:,.0f} KiB", f"{sizes[1]:,.0f} KiB", f"1/{sizes[1] / sizes[0]:.0f} the size"


SECTIONS = {section.__name__: section for section in (length, training, million, prompts, decoding, steady, retention)}
SECTIONS |= {section.__name__: section for section in (head, optimizers, conversation, users)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--gpu", action="store_true", help="the shape of the `small` recipe, in bf16, on CUDA")
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs; the figures mean nothing")
    parser.add_argument("--plot", type=Path, help="draw the time to the first token, in the section `prompts`")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    if args.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device")

    fields = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
    shape = dict(zip(fields, (12, 768, 2048, 12, 50_304) if args.gpu else (4, 256, 1024, 4, 4096), strict=True))
    shape |= {"num_key_value_heads": shape["num_attention_heads"], "tie_word_embeddings": args.gpu}
    bench = Bench(shape, 1024 if args.gpu else 512, torch.device("cuda" if args.gpu else "cpu"), args.plot)
    if args.tiny:
        bench = Bench(shape | dict(zip(fields, (1, 16, 16, 4, 32), strict=True)), 8, bench.device, args.plot, 256)
    print(describe_machine(bench.device))
    for name in args.sections or SECTIONS:
        print_table(str(SECTIONS[name].__doc__), ["", "Measured", "Against", "Ratio"], list(SECTIONS[name](bench)))


if __name__ == "__main__":
    main()
