"""A quick benchmark of an xPos model against a stock Llama of the same shape."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from ..model.attention_kernels import nvidia_generation
from ..model.configuration_xpos import XPosConfig

_SHAPE = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_STEPS = 16


def timed_config(given: Any, device: torch.device) -> XPosConfig:
    """Return the config to time, by default the recipe `small`'s, reduced so that timing takes only seconds."""
    config = copy.deepcopy(given or XPosConfig())
    is_cpu = device.type == "cpu"
    config.update({"head_dim": config.head_dim, "num_key_value_heads": config.num_key_value_heads})  # They stay.
    limits = {"num_hidden_layers": 2 if is_cpu else 12, "hidden_size": 576 if is_cpu else 1024}
    limits |= {"intermediate_size": 1536 if is_cpu else 2816, "vocab_size": 2048, "attention_block_size": 512}
    config.update({name: min(getattr(config, name), limit) for name, limit in limits.items()})
    config.hidden_size -= config.hidden_size % config.num_attention_heads  # As Llama demands.
    for name in ("global_layers", "retention_layers"):
        setattr(config, name, [x for x in getattr(config, name) or () if x < config.num_hidden_layers] or None)
    config.num_sink_tokens = min(config.num_sink_tokens, 4)
    config.update(
        dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "prompt_blocks")) | {"reread_tokens": 0}
    )
    return config


def usual_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if nvidia_generation(device) >= 8 else torch.float16


def race(config: XPosConfig, device: torch.device) -> Iterator[tuple[str, float, float]]:
    """Yield each task's name, with the xPos model's speed and Llama's, in tokens per second."""
    llama = LlamaConfig(**{name: getattr(config, name) for name in (*_SHAPE, "vocab_size")}, eos_token_id=None)
    models = [AutoModelForCausalLM.from_config(x, dtype=usual_dtype(device)).to(device) for x in (config, llama)]
    rows = 1 if device.type == "cpu" else 8
    length = 2 * config.attention_block_size
    batch, prompt = (
        torch.randint(2, config.vocab_size, shape).to(device) for shape in ((rows, length), (1, 3 * length))
    )

    def train(model: Any) -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        model.zero_grad()

    def generate(ids: torch.Tensor, count: int, model: Any) -> None:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, pad_token_id=0)

    tasks: dict[str, tuple[Callable[[Any], None], int]] = {
        f"Training on {rows} × {length:,} tokens": (train, batch.numel()),
        f"A prompt of {prompt.numel():,} tokens": (partial(generate, prompt, 1), prompt.numel()),
        "Decoding": (partial(generate, prompt[:, :2], _STEPS), _STEPS),
    }
    for name, (task, tokens) in tasks.items():
        rounds = [[_seconds(partial(task, model), device) for model in models] for _ in range(3)]
        ours, theirs = (tokens / min(times) for times in zip(*rounds, strict=True))
        yield name, ours, theirs


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    torch.zeros((), device=device).item()  # Waits for the device.
    return time.perf_counter() - start
