"""The test cases of `xpos-hf check`. Each returns a list of tensors, and is judged by the one with the worst error."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .probe import VOCABULARY, gradients_of, loss_and_gradients, probe_model, relative_error, resize_blocks, with_layers

_STEPS = 6

# Two such blocks hold more keys than any device takes under one mask.
_WIDE_BLOCK = 2100
_WIDE_QUERIES = 200


def prefill(model: Any) -> list[Tensor]:
    """Return the logits of short sequences that need no mask, of a long one, and of a prompt's last tokens only."""
    size = model.config.attention_block_size
    calls = ((2, 2 * size, 0), (1, 3 * size + 5, 0), (1, 4 * size + 3, 2))
    return [x for rows, length, kept in calls for x in _logits(model, _ids(model, rows, length), logits_to_keep=kept)]


def decoding(model: Any) -> list[Tensor]:
    """Return the logits of decoding steps that cross a block boundary, in a batch with one padded sequence."""
    length = 3 * model.config.attention_block_size - _STEPS // 2
    ids = _ids(model, 2, length + _STEPS)
    vectors = []
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [length - 2]])).to(ids.device)
    cache = model(ids[:, :length], mask[:, :length], use_cache=True, logits_to_keep=1).cache
    for at in range(length, length + _STEPS):
        vectors += _logits(model, ids[:, at, None], mask[:, : at + 1], cache=cache)
    return vectors


def padded(model: Any) -> list[Tensor]:
    size = model.config.attention_block_size
    vectors = []
    for length in (2 * size, 3 * size):
        ids = _ids(model, 2, length)
        column = torch.arange(length, device=model.device)
        mask = torch.stack([column >= length // 3, column < length - length // 4])
        vectors += model(ids, mask, use_cache=False).logits.cpu()[mask.cpu()]
    return vectors


def packed(model: Any) -> list[Tensor]:
    return [x for ids, positions in _packed_rows(model) for x in _logits(model, ids, position_ids=positions)]


def gradients(model: Any) -> list[Tensor]:
    """Return the loss and each weight matrix's gradient, for plain and for packed sequences."""
    rows = [(_ids(model, 2, 2 * model.config.attention_block_size), None), *_packed_rows(model)]
    return [x for ids, positions in rows for x in loss_and_gradients(model, ids, positions).values()]


def wide(model: Any) -> list[Tensor]:
    """Blocks of thousands of tokens, as converted models have, in prefill and with gradients.

    To stay quick, it takes one layer at a time, and only the last queries. Those lie on both sides of a border.
    """
    vectors = []
    for kind in dict.fromkeys(model.config.layer_kinds):
        config = with_layers(model.config, [kind], VOCABULARY)
        config.update({"blockwise": True, "lookback_keys": 0})
        resize_blocks(config, _WIDE_BLOCK)
        layer = probe_model(config, model.attention_implementation()).to(model.device, model.dtype)
        ids = _ids(layer, 1, 3 * _WIDE_BLOCK + _WIDE_QUERIES // 2)
        vectors += _logits(layer, ids, logits_to_keep=_WIDE_QUERIES)
        with torch.enable_grad():
            logits = layer(ids, logits_to_keep=_WIDE_QUERIES, use_cache=False).logits[0]
            vectors += gradients_of(layer, nn.functional.cross_entropy(logits.float(), ids[0, :_WIDE_QUERIES])).values()
    return vectors


CASES: dict[str, Callable[[Any], list[Tensor]]] = {
    case.__name__.capitalize(): case for case in (prefill, decoding, padded, packed, gradients, wide)
}


def worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    return float(torch.stack([relative_error(*pair) for pair in zip(actual, expected, strict=True)]).max())


def _packed_rows(model: Any) -> list[tuple[Tensor, Tensor]]:
    size = model.config.attention_block_size
    rows = []
    for length in (2 * size, 3 * size):
        periods = torch.tensor([[max(2, length // 5)], [length - length // 6]])
        rows.append((_ids(model, 2, length), (torch.arange(length) % periods).to(model.device)))
    return rows


def _ids(model: Any, rows: int, length: int) -> Tensor:
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length)).to(model.device)


def _logits(model: Any, *inputs: Tensor, **options: Any) -> list[Tensor]:
    return list(model(*inputs, **options).logits.flatten(0, 1).cpu())
