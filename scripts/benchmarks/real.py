"""The benchmark's sections on prompts in the shape of SmolLM2-135M."""

import copy
from dataclasses import replace
from functools import lru_cache, partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from xpos_hf.cpu import optimize

from ..measuring import each_in_turn, first_token, peak_mib, seconds, take_turns
from .racing import Bench, Rows, speed

SHAPE = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49_152}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
_CONTEXT = 8192

# Longer prompts take Llama minutes, so they keep the setting that is best here.
LONGEST_TRIAL = 4096
_TOKENS_TO_TRY_A_DTYPE = 256


def real_sized(bench: Bench, shape: dict[str, Any] = SHAPE) -> Bench:
    return bench if bench.shrink > 1 else replace(bench, shape=shape, length=_CONTEXT)


def conversion(bench: Bench, **fields: Any) -> Any:
    """As `convert` saves it, and `from_pretrained` loads it."""
    model = bench.for_inference("converted", **fields).bfloat16()
    if "reread_tokens" not in fields:
        model.config.reread_tokens = model.config.usual_reread_tokens
        model.config.prompt_format = {"line_ends": "1", "gap": "1 1"}  # Without one, a whole block is read.
    return model


def as_the_commands_run(model: Any) -> Any:
    """Without compiled steps, whose drafts would gain too much from the loops that random weights write."""
    return optimize(model, mixed_precision=True, bf16_prompts=True) if model.device.type == "cpu" else model


def llama_in_each_dtype(bench: Bench) -> dict[str, Any]:
    llama = bench.for_inference("llama")
    dtypes = {"bf16": torch.bfloat16} | ({} if bench.on_gpu else {"fp32": torch.float32, "fp16": torch.float16})
    return {name: copy.deepcopy(llama).to(dtype) for name, dtype in dtypes.items()}


def fastest_on_prompts(models: dict[str, Any], ids: Tensor) -> str:
    trials = {name: partial(seconds, first_token(x, ids[:, :_TOKENS_TO_TRY_A_DTYPE])) for name, x in models.items()}
    times = take_turns(trials, 1)
    return min(times, key=times.__getitem__)


def real_prompts(bench: Bench) -> Rows:
    """The first token as the commands run SmolLM2-135M, against Llama's best dtype, kernel and prefill_chunk_size"""
    yield from _first_tokens(bench, {512: 7, 8192: 2}, {})


def real_long_prompt(bench: Bench) -> Rows:
    """The same after 32,768 tokens, also with look-back, and with only the last 8 blocks"""
    yield from _first_tokens(bench, {32_768: 1}, {"look-back": {"lookback_keys": 4}, "8 blocks": {"prompt_blocks": 8}})


def wide_blocks(bench: Bench) -> Rows:
    """Wide blocks without rereading, against Llama's fastest prefill_chunk_size and its leanest"""
    narrow = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    narrow |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    shapes = {"SmolLM2-135M": (SHAPE, 4096, (2048, 8192)), "Width 64": (narrow, 16_384, (3000, 20_000, 40_000))}
    for title, (shape, block_size, lengths) in shapes.items():
        sized = replace(bench, shape=shape if bench.shrink == 1 else bench.shape, length=2 * block_size // bench.shrink)
        ours = sized.for_inference("converted")
        llama = sized.for_inference("llama")
        for length in lengths:
            ids = sized.long_ids(1, length)
            works = {chunk: first_token(llama, ids, prefill_chunk_size=chunk) for chunk in (256, 1024, None)}
            works[0] = first_token(ours, ids)
            peaks = {name: peak_mib(work, bench.device) for name, work in works.items()}
            rounds = 1 if shape is SHAPE and length > LONGEST_TRIAL else 3
            times = each_in_turn({name: partial(seconds, work) for name, work in works.items()}, rounds, False)
            own_time = times.pop(0)
            own_peak = peaks.pop(0)
            fastest = min(times, key=lambda x: median(times[x]))
            leanest = min(peaks, key=peaks.__getitem__)
            cells = (f"{median(x) * 1000:,.0f} ms" for x in (own_time, times[fastest]))
            name = f"{title}, {length:,} tokens"
            yield f"{name}: time (chunks of {fastest})", next(cells), next(cells), speed(own_time, times[fastest])
            ratio = f"{own_peak / peaks[leanest]:.2f}× memory"
            yield f"{name}: peak (chunks of {leanest})", f"{own_peak:,.1f} MiB", f"{peaks[leanest]:,.1f} MiB", ratio


def _first_tokens(bench: Bench, rounds: dict[int, int], variants: dict[str, dict[str, Any]]) -> Rows:
    """The `variants` are of a conversion with `--block-size 1024 --reread 0`."""
    bench = real_sized(bench)
    small_blocks = partial(conversion, bench if bench.shrink > 1 else replace(bench, length=2048), reread_tokens=0)
    ours = as_the_commands_run(conversion(bench))
    others = {"small blocks": as_the_commands_run(small_blocks())}
    others |= {name: as_the_commands_run(small_blocks(**fields)) for name, fields in variants.items()}
    llamas = llama_in_each_dtype(bench)
    dtype = fastest_on_prompts(llamas, bench.long_ids(1, LONGEST_TRIAL))
    llama = llamas[dtype]
    if dtype == "bf16" and not bench.on_gpu:  # A processor without kernels for it would take many minutes.
        others |= {"bf16": conversion(bench), "small blocks in bf16": small_blocks()}

    def peer(ids: Tensor, kernel: str, chunk: int | None) -> None:
        llama.set_attn_implementation(kernel)
        first_token(llama, ids, prefill_chunk_size=chunk)()

    @lru_cache
    def best_at(length: int) -> tuple[str, int | None]:
        trial = bench.long_ids(1, length)
        settings = [("sdpa", None), ("sdpa", trial.shape[1] // 2), ("eager", None)]
        trials = {setting: partial(seconds, partial(peer, trial, *setting)) for setting in settings}
        times = take_turns(trials, 3 if length <= 512 else 1, warm_up=False)
        return min(times, key=times.__getitem__)

    for length, count in rounds.items():
        ids = bench.long_ids(1, length)
        kernel, chunk = best_at(min(length, LONGEST_TRIAL))
        yield f"{length:,} tokens: Llama's best", "", f"{dtype}, {kernel}" + f", chunks of {chunk}" * bool(chunk), ""
        works = {name: first_token(model, ids) for name, model in others.items()}
        theirs = partial(peer, ids, kernel, chunk)
        with torch.inference_mode():
            rows = list(bench.race(f"{length:,} tokens", first_token(ours, ids), theirs, count, variants=works))
        yield from rows
