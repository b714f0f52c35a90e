"""The benchmark's sections on a small model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

import torch
from torch import Tensor

from xpos_hf.support.plots import Curve, plot_lines
from xpos_hf.training import load_recipe

from ..measuring import each_in_turn, first_token, now, seconds, step_seconds, take_turns
from .chat import held_mib
from .limits import prompt_flops, step_bytes
from .racing import Bench, Rows, Step, speed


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
    cases = [(rows, bench.length, False, 9), (rows, bench.length, True, 9), (1, 16 * bench.length, False, 7)]
    for compiled, (rows, width, packed, rounds) in product((True, False) if bench.on_gpu else (False,), cases):
        torch.compiler.reset()  # The compiler keeps only a few graphs of one function.
        step = partial(bench.training_step, rows=rows, length=width, packed=packed, compiled=compiled)
        flops = [] if packed else [bench.training_flops(name, rows, width) for name in ("xpos", "llama", "xpos")]
        chunked = {"loss in chunks": step("xpos", chunked_loss=True)}
        title = f"{rows} × {width:,} tokens{', packed' * packed}{', compiled' * compiled}"
        yield from bench.race(title, step("xpos"), step("llama"), rounds, flops, chunked)


def first_tokens(bench: Bench) -> Rows:
    """The first token, against Llama with full attention"""
    ours, llama = (bench.for_inference(name) for name in ("xpos", "llama"))
    for lengths in (1, 4, 32, 128) if bench.on_gpu else (1, 4, 32):
        ids = bench.ids(1, lengths * bench.length)
        yield from bench.race(f"{ids.shape[1]:,} tokens", first_token(ours, ids), first_token(llama, ids), 5)


def million(bench: Bench) -> Rows:
    """Our first token after 1,048,576 tokens, against ours after (L+1)·B"""
    model = bench.for_inference("xpos")
    huge = first_token(model, bench.long_ids(1, 2**20))
    short = first_token(model, bench.ids(1, bench.reach))
    yield from bench.race("First token", huge, short, 31)


def prompts(bench: Bench) -> Rows:
    """The first token, against Mistral with its best prefill_chunk_size"""
    ours = bench.for_inference("xpos")
    mistral = bench.for_inference("mistral")
    trial = bench.ids(1, 8 * bench.length)
    sizes = [bench.length * halves // 2 for halves in (1, 2, 4)]
    times = take_turns({n: partial(seconds, first_token(mistral, trial, prefill_chunk_size=n)) for n in sizes}, 1)
    chunk = min(times, key=times.__getitem__)

    ids = bench.long_ids(1, 32_768)
    flops = [prompt_flops(model.config, ids.shape[1]) for model in (ours, mistral)]
    peer = partial(first_token, mistral, prefill_chunk_size=chunk)
    yield from bench.race(f"32,768 tokens (chunks of {chunk})", first_token(ours, ids), peer(ids), 3, flops)
    if bench.plot:
        plot_first_token(bench, bench.plot, partial(first_token, ours), peer)

    rows = [bench.long_ids(1, 32_768 - 4001 * row)[0] for row in range(8)]
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    mask = (batch != 0).long()
    ours_time = take_turns({0: partial(seconds, first_token(ours, batch, attention_mask=mask))}, 3)[0]
    batched = seconds(first_token(mistral, batch, attention_mask=mask, prefill_chunk_size=chunk))
    one_by_one = sum(seconds(first_token(mistral, row[None], prefill_chunk_size=chunk)) for row in rows)
    for title, peer_time in (("Mistral batched", batched), ("Mistral one by one", one_by_one)):
        times_in_ms = f"{ours_time * 1000:,.0f} ms", f"{peer_time * 1000:,.0f} ms"
        yield f"8 prompts of 4,761 to 32,768, {title}", *times_in_ms, speed([ours_time], [peer_time])


def plot_first_token(bench: Bench, file: Path, ours: Callable[..., Any], peer: Callable[..., Any]) -> None:
    """The peer stops at 65,536 tokens, since its time goes on growing."""
    curves: dict[str, dict[int, tuple[float, ...]]] = {"xPos": {}, f"Mistral, window {bench.length}": {}}
    for width in (2**power for power in range(9, 21)):
        ids = bench.long_ids(1, width)
        readers = (ours, peer) if width <= 2**16 else (ours,)
        contenders = {name: partial(seconds, read(ids)) for name, read in zip(curves, readers, strict=False)}
        for name, times in each_in_turn(contenders, 3, warm_up=width < 2**13).items():
            curves[name][width] = times
    lines = [Curve(name, list(c), [*map(mean, c.values())], [*map(stdev, c.values())]) for name, c in curves.items()]
    plot_lines(
        file,
        lines,
        title=f"Time to the first token, with {bench.shape['num_hidden_layers']} layers",
        x_label="Prompt length (tokens)",
        y_label="Seconds",
        log_x=True,
        log_y=True,
        marks={bench.reach: "xPos's reach"},
        note="Mean of 3 runs ± one standard deviation",
    )


def decoding(bench: Bench) -> Rows:
    """Decoding with a full cache, against the best of Mistral's attention kernels and caches"""
    caches = (None, "static")  # On a GPU, Transformers compiles a static cache unasked.
    ours = bench.for_inference("xpos")
    peers = {kernel: bench.for_inference("mistral", attn_implementation=kernel) for kernel in ("sdpa", "eager")}
    for rows in (1, 8):
        ids = bench.ids(rows, bench.length + 8)
        size = step_bytes(peers["sdpa"], rows, ids.shape[1])
        steps = {
            f"{kernel}, {x or 'dynamic'} cache": Step(partial(step_seconds, model, ids, cache_implementation=x), size)
            for kernel, model in peers.items()
            for x in caches
        }
        timer = partial(step_seconds, ours, ids, cache_implementation="static" if bench.on_gpu else None)
        step = Step(timer, step_bytes(ours, rows, ids.shape[1]))
        yield from bench.decoding_race({f"Batch {rows}": step}, [steps], rows, 61 if rows == 1 else 11)


@torch.no_grad()
def steady(bench: Bench) -> Rows:
    """Our decoding late in a text, against our decoding at its start"""
    model = bench.for_inference("xpos")
    token = bench.ids(1, 1)
    start = bench.ids(1, bench.length)
    huge = bench.long_ids(1, 2**20)
    reply = model.generate(start, max_new_tokens=10_000 // bench.shrink, pad_token_id=0, return_dict_in_generate=True)
    caches = {
        "start": model(start).cache,
        "after 1,048,576 tokens": model(huge, logits_to_keep=1).cache,
        "10,000 tokens into a reply": reply.cache,
    }
    times = take_turns({name: partial(seconds, partial(model, token, cache=c)) for name, c in caches.items()}, 300)
    for name in list(caches)[1:]:
        in_ms = f"{times[name] * 1000:.2f} ms", f"{times['start'] * 1000:.2f} ms"
        yield f"Forward pass {name}", *in_ms, speed([times[name]], [times["start"]])

    def between_passes(ids: Tensor) -> float:
        ticks: list[float] = []
        with model.register_forward_pre_hook(lambda *_: ticks.append(now())):  # noqa: SIM117
            with model.register_forward_hook(lambda *_: ticks.append(now())):
                model.generate(ids, max_new_tokens=50, pad_token_id=0)
        return median(later - earlier for earlier, later in list(pairwise(ticks))[1::2])

    late = between_passes(huge)
    early = between_passes(start)
    yield "The loop's own work after 1,048,576 tokens", f"{late * 1000:.2f} ms", f"{early * 1000:.2f} ms", ""


def retention(bench: Bench) -> Rows:
    """All layers retention, against our blockwise attention"""
    for rows, width, rounds in ((4, bench.length, 7), (1, 16 * bench.length, 3)):
        ours, theirs = (bench.training_step(name, rows, width) for name in ("retention", "xpos"))
        yield from bench.race(f"Training, {rows} × {width:,} tokens", ours, theirs, rounds)
    models = [bench.for_inference(name) for name in ("retention", "xpos")]
    ids = bench.ids(8, bench.length + 8)
    times = take_turns({index: partial(step_seconds, model, ids) for index, model in enumerate(models)}, 3)
    yield (
        "Decoding, batch 8",
        f"{8 / times[0]:,.0f} tokens/s",
        f"{8 / times[1]:,.0f} tokens/s",
        speed([times[0]], [times[1]]),
    )

    with torch.no_grad():
        layers = [model(ids[:1]).cache.layers for model in models]
    sizes = [sum(t.nbytes for x in xs for t in (x.keys, x.values, x.state) if t is not None) / 1024 for xs in layers]
    yield "Cache of one row", f"{sizes[0]:,.0f} KiB", f"{sizes[1]:,.0f} KiB", f"1/{sizes[1] / sizes[0]:.0f} the size"


@torch.no_grad()
def global_layers(bench: Bench) -> Rows:
    """The shape of `mini-long` after 131,072 tokens, against Llama in that shape, in one pass"""
    fields = load_recipe("mini-long").model
    shape = {name: fields[name] for name in bench.shape.keys() & fields.keys()}
    sized = replace(bench, shape=shape, length=fields["training_length"])
    ours = sized.for_inference("xpos", global_layers=fields["global_layers"], qk_norm=True)
    ids = sized.long_ids(1, 131_072)
    times = []
    sizes = []
    for model in (ours, sized.for_inference("llama")):
        start = now()
        output = first_token(model, ids, return_dict_in_generate=True)()
        times.append(now() - start)
        sizes.append(held_mib(output.get("cache", output.get("past_key_values"))))
    yield "First token", f"{times[0]:,.1f} s", f"{times[1]:,.1f} s", speed(times[:1], times[1:])
    yield "Cache", f"{sizes[0]:,.0f} MiB", f"{sizes[1]:,.0f} MiB", f"{sizes[0] / sizes[1]:.2f}× memory"
