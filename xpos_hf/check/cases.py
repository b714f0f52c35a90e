"""What is compared. Each case gives vectors, one to a row, of which the worst one counts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..model.attention_kernels import without_autocast
from .probe import VOCABULARY

_STEPS = 6


def prefill(model: Any) -> list[Tensor]:
    """Rows that need no mask, long rows, and a long prompt of which most is skipped."""
    size = model.config.attention_block_size
    calls = ((2, 2 * size, 0), (1, 3 * size + 5, 0), (1, 4 * size + 3, 2))
    return [x for rows, length, kept in calls for x in _logits(model, _ids(model, rows, length), logits_to_keep=kept)]


def decoding(model: Any) -> list[Tensor]:
    """Across a block's border, with a padded row beside it."""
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
    """Each matrix's, for plain rows and for packed ones."""
    vectors = []
    for ids, positions in [(_ids(model, 2, 2 * model.config.attention_block_size), None), *_packed_rows(model)]:
        with torch.enable_grad():
            loss = model(ids, position_ids=positions, labels=ids, use_cache=False, chunked_loss=True).loss
            scaled = loss * 256
            matrices = [weight for weight in model.parameters() if weight.ndim == 2]
        with without_autocast(loss):  # As Trainer does it, with a loss that is scaled for fp16.
            vectors += [x.flatten().cpu() for x in torch.autograd.grad(scaled, matrices)]
    return vectors


CASES: dict[str, Callable[[Any], list[Tensor]]] = {
    case.__name__.capitalize(): case for case in (prefill, decoding, padded, packed, gradients)
}


def worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Relative to each vector's length. It is NaN if any number is."""
    errors = [
        (ours.double() - exact).norm() / exact.double().norm() for ours, exact in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())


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
