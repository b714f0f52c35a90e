"""llama.cpp as a contender, through its own program `llama-bench`."""

import json
import subprocess
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch


def best_in_16_bits(program: Path, llama: Any, folder: Path, **work: int) -> tuple[str, Callable[[], float]]:
    """The fastest configuration in a trial, and what times it. `work` is for `seconds_a_token`."""
    timers = {}
    for kind, flash in product(("F16", "BF16"), (False, True)):
        if not (file := folder / f"{kind}.gguf").exists():
            write_gguf(llama, file, kind)
        timers[f"llama.cpp, {kind}{', flash attention' * flash}"] = partial(
            seconds_a_token, program, file, flash, **work
        )
    name = min(timers, key=lambda name: timers[name]())
    return name, timers[name]


def seconds_a_token(program: Path, file: Path, flash: bool, prompt: int = 0, depth: int = 0, steps: int = 0) -> float:
    """In prefilling a `prompt`; or in decoding so many `steps`, after a prompt of `depth` tokens."""
    options = {"--model": file, "--n-prompt": prompt, "--n-gen": steps, "--n-depth": depth, "--repetitions": 1}
    options |= {"--threads": torch.get_num_threads(), "--flash-attn": int(flash), "--output": "json"}
    command = [str(word) for pair in options.items() for word in pair]
    [result] = json.loads(subprocess.run([program, *command], capture_output=True, check=True).stdout)
    return 1 / result["avg_ts"]


def write_gguf(llama: Any, file: Path, kind: str) -> None:
    """Enough for llama-bench, which needs no tokenizer. `kind` is that of the matrices, such as "F16"."""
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
        own = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        stored = gguf.quants.quantize(weight.detach().float().cpu().numpy(), own)
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
