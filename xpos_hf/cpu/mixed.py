"""Matrices in 16 bits, and all else in fp32. A token then reads half the bytes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import linear
from .linear import fp32_linear, is_plain_inference
from .processor import has_fp16_kernel

# Torch's fp16 kernel takes one token at a time, so for more tokens than this it is faster to upcast the weights.
FEW_TOKENS = 3

# From this number of tokens on, a product in bf16 is faster than one in fp32, on a processor with instructions for it.
BF16_TOKENS = 64

# Number of weights upcast to fp32 at a time, which bounds memory. For a long prompt, larger products save more time.
WIDENED_AT_ONCE = 2**20
_LONG_PROMPT = 128
_MORE_FOR_A_LONG_PROMPT = 4

# Below this root mean square, fp16 would keep too few digits of a product.
_SMALLEST_OUTPUT = 2**-11


class MixedLinear(nn.Linear):
    """From fp32 to fp32."""

    takes_bf16_prompts = False

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype is input.dtype:  # As after `.to(dtype)`.
            return super().forward(input)
        output = None
        is_step = input.numel() <= FEW_TOKENS * self.in_features
        if is_step and weight.dtype is torch.float16 and is_plain_inference(input):
            output = _in_fp16(input, weight)
        elif self.takes_bf16_prompts and input.numel() >= BF16_TOKENS * self.in_features and is_plain_inference(input):
            output = nn.functional.linear(input.bfloat16(), weight.bfloat16()).float()
        if output is None:
            output = _widened(input, weight)
        return output if (bias := self.bias) is None else output + bias


def _in_fp16(states: Tensor, weight: Tensor) -> Tensor | None:
    """`None` out of fp16's range. An input that overflows makes every output infinite or NaN, so one check will do."""
    output = nn.functional.linear(states.half(), weight).float()
    length = torch.linalg.vector_norm(output).item()
    return output if _SMALLEST_OUTPUT * output.numel() ** 0.5 < length < math.inf else None


def _widened(states: Tensor, weight: Tensor) -> Tensor:
    is_long = states.numel() >= _LONG_PROMPT * weight.shape[1]
    at_once = WIDENED_AT_ONCE * (_MORE_FOR_A_LONG_PROMPT if is_long else 1)
    parts = weight.split(max(at_once // weight.shape[1], 1))
    if len(parts) == 1:
        return fp32_linear(states, weight.to(states.dtype))
    output = None
    start = 0
    for part in parts:  # Joining them at the end would hold all logits twice.
        product = fp32_linear(states, part.to(states.dtype))
        output = product.new_empty(*states.shape[:-1], len(weight)) if output is None else output
        output[..., start : start + len(part)] = product
        start += len(part)
    assert output is not None
    return output


class MixedEmbedding(nn.Embedding):
    widened_from: Tensor  # Empty, but it follows `.to(dtype)` as the other layers do.

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(self.widened_from.dtype)


class _Rounded(NamedTuple):
    """The few weights of a bf16 matrix that are too small for fp16 to hold: where they are, and what they were."""

    places: Tensor
    weights: Tensor


class _OwnBits:
    """A hook that gives a state dict the checkpoint's own weights. A class, so that the model can be copied."""

    def __init__(self, rounded: dict[str, _Rounded]) -> None:
        self._rounded = rounded

    def __call__(self, model: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
        dtype = state.pop(prefix + "checkpoint_dtype").dtype
        restored: dict[int, Tensor] = {}  # Tied weights stay one tensor.
        for name, weight in model.named_parameters(remove_duplicate=False):
            if prefix + name in state:
                if id(weight) not in restored:
                    restored[id(weight)] = _restored(weight.detach(), dtype, self._rounded.get(name))
                state[prefix + name] = restored[id(weight)]


def _restored(weight: Tensor, dtype: torch.dtype, rounded: _Rounded | None) -> Tensor:
    restored = weight.to(dtype, copy=rounded is not None)
    if rounded is not None:
        index, own = (part.to(weight.device) for part in rounded)
        is_unchanged = weight.flatten()[index] == own.half()
        restored.view(-1)[index[is_unchanged]] = own[is_unchanged].to(dtype)
    return restored


def mix_precision(model: Any) -> list[nn.Module]:
    """Change the weights' dtypes, one weight at a time. Returns the layers whose own stay in 16 bits."""
    dtype = model.dtype
    layers = [x for x in model.modules() if _may_stay_narrow(x)] if has_fp16_kernel() else []
    others = {id(weight) for x in model.modules() if x not in layers for weight in x.parameters(recurse=False)}
    layers = [layer for layer in layers if id(layer.weight) not in others]
    matrices = {id(layer.weight) for layer in layers}
    rounded = {}
    for name, weight in model.named_parameters():
        if id(weight) not in matrices:
            weight.data = weight.data.float()
        elif weight.dtype is torch.bfloat16 and max(map(abs, weight.data.aminmax())) <= torch.finfo(torch.float16).max:
            narrow = weight.data.half()
            rounded[name] = _lost_in(narrow, weight.data)
            weight.data = narrow
    for layer in layers:
        if isinstance(layer, nn.Embedding):
            layer.register_buffer("widened_from", torch.empty(0, dtype=torch.float32), persistent=False)
    # Transformers takes a model's dtype, and that of its saved config, from its first parameter.
    model.checkpoint_dtype = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    model.register_state_dict_post_hook(_OwnBits(rounded))
    model.register_load_state_dict_pre_hook(_add_checkpoint_dtype)
    return layers


def is_mixed(model: nn.Module) -> bool:
    return hasattr(model, "checkpoint_dtype")


def arithmetic_dtype(model: Any) -> torch.dtype:
    return model.base_model.norm.weight.dtype if is_mixed(model) else model.dtype


def _add_checkpoint_dtype(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state[prefix + "checkpoint_dtype"] = model.checkpoint_dtype


def _may_stay_narrow(module: Any) -> bool:
    """A small matrix is faster in fp32."""
    is_stock = type(module) in (nn.Linear, linear.CpuLinear, nn.Embedding) and "forward" not in vars(module)
    return is_stock and module.weight.numel() >= linear.MIN_WEIGHTS


def _lost_in(narrow: Tensor, weight: Tensor) -> _Rounded:
    pairs = zip(narrow.flatten().split(WIDENED_AT_ONCE), weight.flatten().split(WIDENED_AT_ONCE), strict=True)
    found = [(ours.bfloat16() != own).nonzero()[:, 0] + at * WIDENED_AT_ONCE for at, (ours, own) in enumerate(pairs)]
    index = torch.cat(found)
    return _Rounded(index, weight.flatten()[index])
