"""The attention layer and its kernels. `layout.py` decides what the kernels are given."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .cache import XPosCache
from .configuration_xpos import XPosConfig
from .layout import Layout, Step, Tiles
from .rotation import rotate

FUSED_ATTENTION = "xpos_blockwise"


class Projections(nn.Module):
    """The weights that attention and retention share, under Llama's names."""

    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        width, kv_width = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, width, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_width, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_width, bias=config.attention_bias)
        self.o_proj = nn.Linear(width, config.hidden_size, bias=config.attention_bias)

    def _heads(self, states: Tensor) -> Tensor:
        return states.view(*states.shape[:2], -1, self.head_dim)


class XPosAttention(Projections):
    """Grouped-query attention with xPos, RoPE or ALiBi, over two blocks or the whole document."""

    def forward(
        self, hidden_states: Tensor, layout: Layout, cache: XPosCache | None = None
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = self._project(hidden_states, layout)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, layout.write)

        implementation = "eager" if layout.frame.eager else FUSED_ATTENTION
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention_forward)
        dropout = self.config.attention_dropout if self.training else 0.0
        output, weights = attend(self, query, key, value, layout, scaling=layout.scaling, dropout=dropout)
        return self.o_proj(output.flatten(2)), weights

    def _project(self, hidden_states: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
        """Turned queries and keys, and values, each `[batch, heads, seq, head_dim]`."""
        wanted = hidden_states if layout.outputs is None else layout.outputs.of(hidden_states)
        query = rotate(self._heads(self.q_proj(wanted)), layout.query_turn)
        key = rotate(self._heads(self.k_proj(hidden_states)), layout.key_turn)
        return query.transpose(1, 2), key.transpose(1, 2), self._heads(self.v_proj(hidden_states)).transpose(1, 2)

    @staticmethod
    def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float) -> Tensor:
        if isinstance(layout, Step):
            return _attend_step(query, key, value, layout, dropout)
        return layout.restore(
            [
                _attend_fused(*tiles.gather(query, key, value), tiles, layout.scaling, dropout)
                for tiles in layout.tiles()
            ]
        )


def blockwise_attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, dropout: float = 0.0, **kwargs: Any
) -> tuple[Tensor, None]:
    """The fused path. The layout stands in for the mask."""
    if not hasattr(module, "_attend_in_blocks"):
        raise ValueError(
            f"attn_implementation={FUSED_ATTENTION!r} works only in xPos models, not in {type(module).__name__}. "
            "Use 'sdpa', or convert the model with `xpos-hf convert`."
        )
    # Each loaded checkpoint brings its own copy of this file, and the last one registers. So run the module's own.
    return module._attend_in_blocks(query, key, value, attention_mask, dropout), None


def eager_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scaling: float, dropout: float = 0.0
) -> tuple[Tensor, Tensor | None]:
    """The plain path. Its weights, if wanted, are `[batch, heads, seq, columns]`, with a column for every token."""
    outputs, all_weights = [], []
    for tiles in layout.tiles():
        tile_query, tile_key, tile_value = tiles.gather(query, key, value)
        scores = tile_scores(tile_query, tile_key, tiles, scaling)
        weights = nn.functional.dropout(scores.softmax(dim=-1), dropout).to(value.dtype)
        outputs.append(weights @ _per_query_head(tile_value, query))
        if layout.frame.weight_columns is not None:
            column = tiles.keys.column.clamp(min=0).to(weights.device)[:, None, None, :].expand_as(weights)
            spread = weights.new_zeros(*weights.shape[:-1], layout.frame.weight_columns)
            all_weights.append(spread.scatter_add(-1, column, weights))
    return layout.restore(outputs), layout.restore(all_weights).transpose(1, 2) if all_weights else None


def tile_scores(query: Tensor, key: Tensor, tiles: Tiles, scaling: float) -> Tensor:
    """Scores before the softmax, in at least fp32 and -inf where hidden: `[tiles, heads, queries, keys]`."""
    precise = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(precise) @ _per_query_head(key, query).to(precise).mT * scaling
    if tiles.bias is None:
        return scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return scores + tiles.bias.to(scores.device)


def _attend_fused(query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, scaling: float, dropout: float) -> Tensor:
    # cuDNN misreads boolean masks, and masks in another dtype than the query's.
    bias = None if tiles.bias is None else tiles.bias.to(query)
    if query.device.type != "cpu" and (bias is not None or query.dtype == torch.float32):
        # Only the flash kernel takes grouped keys, and it takes neither masks nor fp32.
        key, value = _per_query_head(key, query), _per_query_head(value, query)
    grouped = bool(key.shape[1] != query.shape[1])
    return nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=bias, dropout_p=dropout, is_causal=bias is None, scale=scaling, enable_gqa=grouped
    )


def _attend_step(query: Tensor, key: Tensor, value: Tensor, step: Step, dropout: float) -> Tensor:
    """A fused kernel cannot share one softmax between the query's two turns, and gains little on one token."""
    batch, heads, turns, slots = step.bias.shape
    if slots < key.shape[2]:
        key, value = key[:, :, :slots], value[:, :, :slots]
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    groups, _, head_dim = key.shape  # Query heads that share keys become rows of one product.
    bias = step.bias.to(query.device).view(groups, -1, slots)
    scores = torch.baddbmm(bias, query.reshape(groups, -1, head_dim), key.mT, alpha=step.scaling)
    weights = scores.view(-1, turns * slots).softmax(dim=-1)
    if dropout:
        weights = nn.functional.dropout(weights, dropout)
    return torch.bmm(weights.view(groups, -1, slots), value).view(batch, 1, heads, turns, head_dim).sum(dim=3)


def _per_query_head(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


AttentionInterface.register(FUSED_ATTENTION, blockwise_attention_forward)
