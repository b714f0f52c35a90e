"""What a machine can do at best, and the work that a model cannot do without."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from xpos_hf.cpu.mixed import arithmetic_dtype

from ..measuring import seconds


class Limits:
    """The best rates of plain products. They are measured between a benchmark's rounds, since the pace drifts."""

    def __init__(self, device: torch.device, shrink: int) -> None:
        self._like: dict[str, Any] = {"device": device, "dtype": torch.bfloat16 if device.type == "cuda" else None}
        self._side = (8192 if device.type == "cuda" else 1536) // shrink
        self._rows = 2**18 // shrink

    def flops(self) -> float:
        square = torch.randn(self._side, self._side, **self._like)
        products = [partial(torch.mm, square, square)]
        if square.is_cpu and torch.backends.mkldnn.is_available():
            products.append(partial(torch.ops.mkldnn._linear_pointwise, square, square, None, "none", [], ""))  # noqa: SLF001
        return 2 * self._side**3 / _best(products)

    def bytes(self) -> float:
        """In a matrix far larger than any cache."""
        matrix = torch.ones(self._rows, 512, **self._like)
        vector = torch.ones(512, **self._like)
        in_parts = partial(torch.bmm, matrix.view(64, -1, 512), vector.expand(64, 1, -1).mT)
        return matrix.nbytes / _best([matrix.sum, partial(torch.mv, matrix, vector), in_parts])


def _best(contenders: Sequence[Callable[[], Any]]) -> float:
    return min(seconds(work) for _ in range(3) for work in contenders)


def prompt_flops(config: Any, length: int) -> float:
    """For the first token. With blocks, a layer's outputs are needed only from some way before the end."""
    layers = config.num_hidden_layers
    total = 0.0
    for layer in range(layers):
        first = 0
        if size := getattr(config, "attention_block_size", 0):
            first = max((length - 1) // size - (layers - 1 - layer), 0) * size if layer < layers - 1 else length - 1
        total += _layer_flops(config, torch.arange(first, length))
    return total


def training_flops(config: Any, rows: int, length: int) -> float:
    head = 2 * config.vocab_size * config.hidden_size * length
    return 3 * rows * (config.num_hidden_layers * _layer_flops(config, torch.arange(length)) + head)


def step_bytes(model: Any, rows: int, length: int) -> float:
    """The weights, and the keys and values that a token at this position sees."""
    config = model.config
    table = model.get_input_embeddings().weight
    weights = sum(weight.nbytes for weight in model.parameters()) - table.nbytes * (not config.tie_word_embeddings)
    key = (
        2 * config.num_hidden_layers * config.num_key_value_heads * _head_dim(config) * arithmetic_dtype(model).itemsize
    )
    return weights + rows * key * int(_keys_seen(config, torch.tensor(length)))


def _layer_flops(config: Any, positions: torch.Tensor) -> float:
    queries, keys = (heads * _head_dim(config) for heads in (config.num_attention_heads, config.num_key_value_heads))
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    return 2.0 * weights * len(positions) + 4.0 * queries * int(_keys_seen(config, positions).sum())


def _keys_seen(config: Any, positions: torch.Tensor) -> torch.Tensor:
    if size := getattr(config, "attention_block_size", 0):
        return torch.minimum(positions, size + positions % size) + 1
    return (positions + 1).clamp(max=getattr(config, "sliding_window", None) or 2**62)


def _head_dim(config: Any) -> int:
    return config.hidden_size // config.num_attention_heads
