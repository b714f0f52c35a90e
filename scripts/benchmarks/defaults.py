"""The benchmark's sections on what the commands do with a conversion of SmolLM2, given no options."""

import copy
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from xpos_hf.cpu import optimize

from ..measuring import each_in_turn, first_token, seconds, step_seconds
from .limits import step_bytes
from .racing import Bench, Rows, Step, speed
from .real import SHAPE, as_the_commands_run, conversion, fastest_on_prompts, llama_in_each_dtype, real_sized

_LARGER = {"num_hidden_layers": 32, "hidden_size": 960, "intermediate_size": 2560}
_SHAPES = {"135M": SHAPE, "360M": SHAPE | _LARGER | {"num_attention_heads": 15, "num_key_value_heads": 5}}
_PROMPT = 256
_STEPS = 16


def _contenders(bench: Bench) -> Iterator[tuple[str, Bench, dict[str, Any], dict[str, Any]]]:
    """For each shape: ours by the commands' options, and Llama by its dtypes."""
    for title, shape in _SHAPES.items():
        sized = real_sized(bench, shape)
        ours = {"default": as_the_commands_run(conversion(sized))}
        ours |= {} if bench.on_gpu else {"fp32": optimize(conversion(sized).float())}
        yield title, sized, ours, llama_in_each_dtype(sized)


def real_first_token(bench: Bench) -> Rows:
    """The first token after 2,048, against our own in fp32, and against Llama's in its best dtype"""
    for title, sized, ours, llamas in _contenders(bench):
        ids = sized.long_ids(1, 2048)
        best = fastest_on_prompts(llamas, ids)
        models = {f"ours, {name}": model for name, model in ours.items()}
        models |= {f"Llama, {name}": model for name, model in llamas.items() if name in (best, "fp32")}
        with torch.inference_mode():
            times = each_in_turn({name: partial(seconds, first_token(x, ids)) for name, x in models.items()}, 5, False)
        own = times.pop("ours, default")
        for name, other in times.items():
            yield f"{title} ({name})", f"{median(own):,.2f} s", f"{median(other):,.2f} s", speed(own, other)


def real_decoding(bench: Bench) -> Rows:
    """Decoding after 256 tokens without compiled steps, against Llama's best dtype, kernel and cache"""
    for title, sized, ours, llamas in _contenders(bench):
        ids = sized.ids(1, max(_PROMPT // bench.shrink, 2))
        steps = {f"{title}, {name}": _our_step(model, ids) for name, model in ours.items()}
        stock = {
            f"Llama, {name}, {kernel}, {'static' if is_static else 'dynamic'} cache": Step(
                partial(_stock_seconds, model, ids, kernel, is_static), step_bytes(model, 1, ids.shape[1])
            )
            for name, model in llamas.items()
            for kernel, is_static in (("sdpa", False), ("sdpa", True), ("eager", False))
        }
        yield from sized.decoding_race(steps, [stock], 1, rounds=9)


def _our_step(model: Any, ids: Tensor) -> Step:
    with torch.inference_mode():
        cache = model(ids[:, :-1], logits_to_keep=1).cache.trust_weights()

    @torch.inference_mode()
    def timer() -> float:
        return step_seconds(model, ids, _STEPS, cache=copy.deepcopy(cache))

    return Step(timer, step_bytes(model, 1, ids.shape[1]))


@torch.inference_mode()
def _stock_seconds(llama: Any, ids: Tensor, kernel: str, is_static: bool) -> float:
    """Random keys take as long to read as real ones, and spare the prompt."""
    config = llama.config
    length = ids.shape[1]
    cache = StaticCache(config, max_cache_len=length + _STEPS + 2) if is_static else DynamicCache(config=config)
    keys = torch.randn(1, config.num_key_value_heads, length - 1, config.head_dim).to(llama.device, llama.dtype)
    for layer in range(config.num_hidden_layers):
        cache.update(keys, keys, layer)
    llama.set_attn_implementation(kernel)
    return step_seconds(llama, ids, _STEPS, cache=cache)
