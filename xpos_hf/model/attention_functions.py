"""The attention functions. They take `[batch, heads, seq, head_dim]`, and a layout in the place of a mask."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .layout import Layout, SingleQuery, Tiles
from .lookback import Fetched
from .varlen import Sequences


def blockwise_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, dropout: float = 0.0, **more: Any
) -> tuple[Tensor, Tensor | None]:
    layout, fetched = attention_mask, more.get("fetched")
    if isinstance(layout, SingleQuery):
        return _attend_single_query(query, key, value, layout, dropout, fetched), None
    if isinstance(layout, Sequences):
        return layout.attend(query, key, value), None
    if not isinstance(layout, Layout):
        raise ValueError(
            f"attn_implementation='xpos_blockwise' works only in xPos models, not in {type(module).__name__}. "
            "Use 'sdpa', or convert the model with `xpos-hf convert`."
        )
    # Look-back needs the softmax's denominator. Only the CPU's fused kernel tells it, and without gradients.
    is_cpu_inference = query.is_cpu and not torch.is_grad_enabled() and not dropout
    if fetched is not None and not is_cpu_inference:
        return eager_attention_forward(module, query, key, value, layout, dropout, fetched=fetched)
    kernel = partial(_sdpa, dropout=dropout) if fetched is None else _sdpa_and_log_sum
    results = []
    for tiles in layout.tiles():
        q, k, v = tiles.gather(query, key, value)
        if is_cpu_inference and tiles.strips and tiles.bias is not None:
            parts = [(q[:, :, i], k[:, :, j], v[:, :, j], tiles.bias[:, :, i, j]) for i, j in tiles.strips]
            results.append(
                torch.cat([kernel(*part, layout.scaling).transpose(1, 2) for part in parts], 1).transpose(1, 2)
            )
        else:
            results.append(kernel(q, k, v, tiles.bias, layout.scaling))
    merged = layout.merge(results)
    return merged if fetched is None else fetched.joined(merged[..., :-1], merged[..., -1:]).to(value.dtype), None


def eager_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float, **more: Any
) -> tuple[Tensor, Tensor | None]:
    """Its weights, if wanted, are `[batch, heads, seq, columns]`, with a column for every token so far."""
    results, log_sums, weight_columns, fetched = [], [], layout.backend.weight_columns, more["fetched"]
    for tiles in layout.tiles():
        tile_query, tile_key, tile_value = tiles.gather(query, key, value)
        scores = tile_scores(tile_query, tile_key, tiles, layout.scaling)
        weights = scores.softmax(dim=-1)
        if fetched is not None:
            log_sums.append(_log_sum(scores, weights))
        weights = nn.functional.dropout(weights, dropout).to(value.dtype)
        if weight_columns:
            results.append(_by_column(weights, tiles.keys.column, weight_columns))
        else:
            results.append(weights @ repeat_kv(tile_value, query))
    merged = layout.merge(results)
    if not weight_columns:
        return merged if fetched is None else fetched.joined(merged, layout.merge(log_sums)), None

    if fetched is None:
        values = _by_column(value.mT, layout.keys.column, weight_columns).mT
    else:
        share, values = fetched.share(layout.merge(log_sums)), fetched.values
        merged = (merged * (1 - share)).scatter_add(-1, fetched.columns, fetched.weights * share).to(value.dtype)
    # The output is computed from the very weights that are returned, so that it has gradients with respect to them.
    weights = merged.transpose(1, 2)
    return (weights @ repeat_kv(values, query)).transpose(1, 2), weights


def tile_scores(query: Tensor, key: Tensor, tiles: Tiles, scaling: float) -> Tensor:
    """Scores before the softmax, in at least fp32 and -inf where hidden: `[tiles, heads, queries, keys]`."""
    precise = torch.promote_types(query.dtype, torch.float32)
    with without_autocast(query):
        scores = (query.to(precise) * scaling) @ repeat_kv(key, query).to(precise).mT
    if tiles.bias is None:
        return scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return scores + tiles.bias.to(scores.device)


def repeat_kv(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def without_autocast(states: Tensor) -> AbstractContextManager[Any]:
    device = states.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def _sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scaling: float, dropout: float) -> Tensor:
    bias = None if bias is None else bias.to(query)  # cuDNN misreads boolean masks, and masks of another dtype.
    if query.device.type != "cpu" and (bias is not None or query.dtype == torch.float32):
        # Only the flash kernel takes grouped keys, and it takes neither masks nor fp32.
        key, value = repeat_kv(key, query), repeat_kv(value, query)
    grouped = bool(key.shape[1] != query.shape[1])
    return nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=bias, dropout_p=dropout, is_causal=bias is None, scale=scaling, enable_gqa=grouped
    )


def _sdpa_and_log_sum(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scaling: float) -> Tensor:
    """The output in at least fp32, with the log of the softmax's denominator as one more feature."""
    key, value = (repeat_kv(states, query).to(query.dtype) for states in (key, value))
    options = {"is_causal": bias is None, "attn_mask": None if bias is None else bias.to(query), "scale": scaling}
    output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)  # noqa: SLF001
    return torch.cat([output.to(log_sum.dtype), log_sum[..., None]], dim=-1)


def _attend_single_query(
    query: Tensor, key: Tensor, value: Tensor, layout: SingleQuery, dropout: float, fetched: Fetched | None
) -> Tensor:
    """A fused kernel cannot share one softmax between the query's two rotations, and gains little on one token."""
    batch, heads, rotations, slots = layout.bias.shape
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    groups, _, head_dim = key.shape  # Query heads that share keys become rows of one product.
    bias, query = layout.bias.to(query.device).view(groups, -1, slots), query.reshape(groups, -1, head_dim)
    with without_autocast(query):  # Scores of 200, as Qwen2 has, are a whole unit apart in bf16.
        scores = torch.baddbmm(bias, query.to(bias.dtype), key.to(bias.dtype).mT, alpha=layout.scaling)
        scores = scores.view(batch, 1, heads, rotations * slots)
        weights = scores.softmax(dim=-1)
    dropped = (nn.functional.dropout(weights, dropout) if dropout else weights).to(value.dtype)
    output = torch.bmm(dropped.view(groups, -1, slots), value).view(batch, 1, heads, rotations, head_dim).sum(dim=3)
    return output if fetched is None else fetched.joined(output, _log_sum(scores, weights))


def _log_sum(scores: Tensor, weights: Tensor) -> Tensor:
    """`scores.logsumexp(-1)`, read off their softmax without a second round of exponentials."""
    if scores.requires_grad:
        return scores.logsumexp(dim=-1, keepdim=True)
    return scores.amax(dim=-1, keepdim=True) - weights.amax(dim=-1, keepdim=True).log()


def _by_column(states: Tensor, column: Tensor, width: int) -> Tensor:
    """Move each entry of the last dimension to its token's column. Those of padding are left out."""
    index = (column + 1).to(states.device)[:, None, None, :].expand_as(states)
    return states.new_zeros(*states.shape[:-1], width + 1).scatter_add(-1, index, states)[..., 1:]
