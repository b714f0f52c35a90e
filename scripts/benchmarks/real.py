"""The benchmark's sections on the shape of SmolLM2-135M, as `xpos-hf convert` leaves it."""

import copy
import json
import subprocess
import tempfile
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import DynamicCache, StaticCache

from xpos_hf.cpu import optimize

from ..measuring import each_in_turn, first_token, peak_mib, seconds, step_seconds, take_turns
from .limits import prompt_flops, step_bytes
from .racing import Bench, Rows, speed

SHAPE = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49_152}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
STEPS = 16

# Longer prompts take Llama minutes, so they keep the setting that is best here.
LONGEST_TRIAL = 4096


def real_pair(bench: Bench) -> tuple[Bench, Any, Any]:
    bench = bench if bench.shrink > 1 else replace(bench, shape=SHAPE, length=2048)
    return bench, bench.for_inference("converted"), bench.for_inference("llama")


def optimized(model: Any) -> Any:
    return optimize(copy.deepcopy(model))


def real_prompts(bench: Bench) -> Rows:
    """The first token at the shape of SmolLM2-135M, against Llama with its best kernel and prefill_chunk_size"""
    yield from first_tokens(bench, {512: 7, 2048: 7, 8192: 2}, {})


def real_long_prompt(bench: Bench) -> Rows:
    """The same after 32,768 tokens, also with look-back, and with only the last 8 blocks"""
    yield from first_tokens(bench, {32_768: 1}, {"look-back": {"lookback_keys": 4}, "8 blocks": {"prompt_blocks": 8}})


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


def first_tokens(bench: Bench, rounds: dict[int, int], variants: dict[str, dict[str, Any]]) -> Rows:
    bench, ours, llama = real_pair(bench)

    def peer(ids: torch.Tensor, kernel: str, chunk: int | None) -> None:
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
        best = best_at(min(length, LONGEST_TRIAL))
        yield f"{length:,} tokens: Llama's best", "", f"{best[0]}, chunks of {best[1]}" if best[1] else best[0], ""
        others: dict[str, Any] = {"optimized": first_token(optimized(ours), ids)} if ids.is_cpu else {}
        flops = [prompt_flops(model.config, ids.shape[1]) for model in (ours, llama, *[ours] * len(others))]
        for name, fields in variants.items():
            others[name] = first_token(bench.for_inference("converted", **fields), ids)
        yield from bench.race(
            f"{length:,} tokens", first_token(ours, ids), partial(peer, ids, *best), count, flops, others
        )


@torch.no_grad()
def real_decoding(bench: Bench) -> Rows:
    """Decoding at the shape of SmolLM2-135M, against the best of Llama's kernels and caches"""
    bench, ours, llama = real_pair(bench)

    models = {"plain": ours} | ({} if bench.on_gpu else {"optimized": optimized(ours)})

    def our_step(model: Any, ids: torch.Tensor, cache: Any) -> float:
        return step_seconds(model, ids, STEPS, cache=copy.deepcopy(cache))

    def their_step(ids: torch.Tensor, kernel: str, static: bool) -> float:
        """Random keys take as long to read as real ones, and spare the prompt."""
        config = llama.config
        length = ids.shape[1]
        cache = StaticCache(config, max_cache_len=length + STEPS + 2) if static else DynamicCache(config=config)
        keys = torch.randn(1, config.num_key_value_heads, length - 1, config.head_dim).to(llama.device, llama.dtype)
        for layer in range(config.num_hidden_layers):
            cache.update(keys, keys, layer)
        llama.set_attn_implementation(kernel)
        return step_seconds(llama, ids, STEPS, cache=cache)

    for length in (256, 8192):
        ids = bench.ids(1, max(length // bench.shrink, 2))
        peers = {
            f"{kernel}, {'static' if static else 'dynamic'} cache": partial(their_step, ids, kernel, static)
            for kernel in ("sdpa", "eager")
            for static in (False, True)
        }
        cache = ours(ids[:, :-1], logits_to_keep=1).cache
        steps = {f"After {length:,} tokens, {name}": partial(our_step, x, ids, cache) for name, x in models.items()}
        sizes = [step_bytes(model, 1, ids.shape[1]) for model in (ours, llama)]
        yield from bench.decoding_race(steps, peers, 1, sizes, rounds=9 if length == 256 else 3)
        if length == 256 and bench.llama_bench:
            with tempfile.TemporaryDirectory() as folder:
                write_gguf(llama, file := Path(folder, "llama.gguf"))
                peers = {
                    f"llama.cpp in fp32, flash attention {flash}": partial(
                        llama_cpp_step, bench.llama_bench, file, flash
                    )
                    for flash in ("off", "on")
                }
                yield from bench.decoding_race(steps, peers, 1, sizes, rounds=5)


def llama_cpp_step(program: Path, file: Path, flash: str) -> float:
    options = {"--model": file, "--n-prompt": 0, "--n-gen": STEPS, "--n-depth": 256, "--repetitions": 1}
    options |= {"--threads": torch.get_num_threads(), "--flash-attn": int(flash == "on"), "--output": "json"}
    command = [str(word) for pair in options.items() for word in pair]
    [result] = json.loads(subprocess.run([program, *command], capture_output=True, check=True).stdout)
    return 1 / result["avg_ts"]


def write_gguf(llama: Any, file: Path) -> None:
    """Enough for llama-bench, which needs no tokenizer."""
    import gguf

    config = llama.config
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(8192)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in llama.named_parameters():
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), weight.detach().float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
