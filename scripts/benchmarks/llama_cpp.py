"""llama.cpp as a contender, through its own program `llama-bench`."""

import json
import subprocess
from pathlib import Path
from typing import Any

import torch


def step_seconds(program: Path, file: Path, flash: bool, depth: int, steps: int) -> float:
    options = {"--model": file, "--n-prompt": 0, "--n-gen": steps, "--n-depth": depth, "--repetitions": 1}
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
