"""Turning a pass's `Plan` into the tensors that the compiled layers take. They are made once for all layers."""

import torch
from torch import Tensor

from ...model.configuration_xpos import XPosConfig
from ...model.global_attention import WHOLE_DOCUMENT, Shift, archived_keys, sharpening
from ...model.planning import Plan
from ...model.xpos import KEY, QUERY, XPosEmbedding
from .graphs import StepInputs, cached_columns


def blockwise_inputs(plan: Plan, xpos: XPosEmbedding, size: int) -> StepInputs:
    """For a graph of `size` tokens. As in `SingleQuery`, a query has a second version for the keys before its block."""
    rule = plan.before.rule
    tokens = plan.chunk.tokens
    keys = plan.before.slots.concat(tokens)
    position = tokens.position % rule.size
    is_earlier = keys.position[:, None] < (tokens.position - position)[..., None]
    position = _filled_up(position.flatten(), size)[None]
    query_factors = torch.stack(xpos.factors(torch.cat([position, position + rule.size]), QUERY) or ()) * xpos.scaling
    key_factors = torch.stack(xpos.factors(position, KEY) or ())
    return _laid_out(query_factors, key_factors, rule.visible(tokens, keys), is_earlier)


def global_inputs(plan: Plan, config: XPosConfig, size: int) -> StepInputs:
    """Nothing is rotated, so the factors are real."""
    tokens = plan.chunk.tokens
    visible = WHOLE_DOCUMENT.visible(tokens, archived_keys(plan))
    key_factors = torch.zeros(2, 1, 1, size, config.global_head_dim, dtype=torch.float32)
    key_factors[0] = 1
    factor = sharpening(_filled_up(tokens.position.flatten(), size), torch.float32) * config.global_head_dim**-0.5
    slots = visible.shape[2] - tokens.seq_len
    source = torch.arange(visible.shape[2])[None]
    if config.global_key_shift:
        shift = Shift(plan)
        source = shift.previous.masked_fill(shift.is_first, -1)
    source = source.where(source < slots, source + (cached_columns(slots) - slots))
    return _laid_out(key_factors * factor[:, None], key_factors, visible, source[:, None].expand_as(visible))


def _laid_out(query_factors: Tensor, key_factors: Tensor, visible: Tensor, choice: Tensor) -> StepInputs:
    """`visible` and `choice` are `[batch, seq, cached and new keys]`."""
    batch_size, seq_len, keys = visible.shape
    size = key_factors.shape[3]
    slots = keys - seq_len
    cached = cached_columns(slots)

    def in_columns(values: Tensor, dtype: torch.dtype) -> Tensor:
        columns = torch.zeros(size, cached + size, dtype=dtype)
        real = columns[: batch_size * seq_len].view(batch_size, seq_len, -1)
        real[..., :slots] = values[..., :slots]
        real[..., cached : cached + seq_len] = values[..., slots:]
        return columns

    row = [min(token // seq_len, batch_size - 1) for token in range(size)]
    indices = torch.tensor(row), torch.tensor([x * seq_len for x in row]), torch.tensor([slots])
    factors = query_factors.contiguous(), key_factors.contiguous()
    return StepInputs(*factors, *indices, in_columns(visible, torch.bool), in_columns(choice, torch.long))


def _filled_up(values: Tensor, size: int) -> Tensor:
    return values if len(values) == size else torch.nn.functional.pad(values, (0, size - len(values)))
