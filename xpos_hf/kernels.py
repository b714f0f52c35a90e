"""The attention functions. They take `[batch, heads, seq, head_dim]`, and a layout in the place of a mask."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .layout import Layout, SingleQuery, Tiles


def blockwise_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, dropout: float = 0.0, **_: Any
) -> tuple[Tensor, None]:
    layout = attention_mask
    if isinstance(layout, SingleQuery):
        return _attend_single_query(query, key, value, layout, dropout), None
    if not isinstance(layout, Layout):
        raise ValueError(
            f"attn_implementation='xpos_blockwise' works only in xPos models, not in {type(module).__name__}. "
            "Use 'sdpa', or convert the model with `xpos-hf convert`."
        )
    results = [_sdpa(*tiles.gather(query, key, value), tiles.bias, layout.scaling, dropout) for tiles in layout.tiles()]
    return layout.merge(results), None


def eager_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scaling: float, dropout: float
) -> tuple[Tensor, Tensor | None]:
    """Its weights, if wanted, are `[batch, heads, seq, columns]`, with a column for every token so far."""
    results, weight_columns = [], layout.backend.weight_columns
    for tiles in layout.tiles():
        tile_query, tile_key, tile_value = tiles.gather(query, key, value)
        scores = tile_scores(tile_query, tile_key, tiles, scaling)
        weights = nn.functional.dropout(scores.softmax(dim=-1), dropout).to(value.dtype)
        if weight_columns:
            results.append(_by_column(weights, tiles.keys.column, weight_columns))
        else:
            results.append(weights @ per_query_head(tile_value, query))
    if not weight_columns:
        return layout.merge(results), None
    # The output is computed from the very weights that are returned, so that it has gradients with respect to them.
    weights, values = layout.merge(results).transpose(1, 2), _by_column(value.mT, layout.keys.column, weight_columns).mT
    return (weights @ per_query_head(values, query)).transpose(1, 2), weights


def tile_scores(query: Tensor, key: Tensor, tiles: Tiles, scaling: float) -> Tensor:
    """Scores before the softmax, in at least fp32 and -inf where hidden: `[tiles, heads, queries, keys]`."""
    precise = torch.promote_types(query.dtype, torch.float32)
    with without_autocast(query):
        scores = query.to(precise) @ per_query_head(key, query).to(precise).mT * scaling
    if tiles.bias is None:
        return scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return scores + tiles.bias.to(scores.device)


def per_query_head(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def without_autocast(states: Tensor) -> AbstractContextManager[Any]:
    device = states.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def _sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scaling: float, dropout: float) -> Tensor:
    bias = None if bias is None else bias.to(query)  # cuDNN misreads boolean masks, and masks of another dtype.
    if query.device.type != "cpu" and (bias is not None or query.dtype == torch.float32):
        # Only the flash kernel takes grouped keys, and it takes neither masks nor fp32.
        key, value = per_query_head(key, query), per_query_head(value, query)
    grouped = bool(key.shape[1] != query.shape[1])
    return nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=bias, dropout_p=dropout, is_causal=bias is None, scale=scaling, enable_gqa=grouped
    )


def _attend_single_query(query: Tensor, key: Tensor, value: Tensor, layout: SingleQuery, dropout: float) -> Tensor:
    """A fused kernel cannot share one softmax between the query's two rotations, and gains little on one token."""
    batch, heads, rotations, slots = layout.bias.shape
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    groups, _, head_dim = key.shape  # Query heads that share keys become rows of one product.
    bias, query = layout.bias.to(query.device).view(groups, -1, slots), query.reshape(groups, -1, head_dim)
    with without_autocast(query):  # Scores of 200, as Qwen2 has, are a whole unit apart in bf16.
        scores = torch.baddbmm(bias, query.to(bias.dtype), key.to(bias.dtype).mT, alpha=layout.scaling)
        weights = scores.view(-1, rotations * slots).softmax(dim=-1).to(value.dtype)
    if dropout:
        weights = nn.functional.dropout(weights, dropout)
    return torch.bmm(weights.view(groups, -1, slots), value).view(batch, 1, heads, rotations, head_dim).sum(dim=3)


def _by_column(states: Tensor, column: Tensor, width: int) -> Tensor:
    """Move each entry of the last dimension to its token's column. Those of padding are left out."""
    index = (column + 1).to(states.device)[:, None, None, :].expand_as(states)
    return states.new_zeros(*states.shape[:-1], width + 1).scatter_add(-1, index, states)[..., 1:]
