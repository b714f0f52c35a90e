"""The attention layer, and the weights that it shares with retention."""

from typing import Any

import torch
from torch import Tensor, nn

from .attention_functions import blockwise_attention_forward, eager_attention_forward, without_autocast
from .compat import attention_function
from .configuration_xpos import XPosConfig
from .layout import Layout
from .rotation import rotate

_registered_attention = attention_function("xpos_blockwise", blockwise_attention_forward)


class XPosRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.weight * nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:], eps=self.eps)


class Projections(nn.Module):
    """Under Llama's names, and Qwen3's for the norms."""

    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim, self.qk_norm = config, layer_idx, config.head_dim, config.qk_norm
        width, kv_width = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, width, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_width, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_width, bias=config.attention_bias)
        self.o_proj = nn.Linear(width, config.hidden_size, bias=config.attention_bias)
        if config.qk_norm:
            self.q_norm, self.k_norm = (XPosRMSNorm(config.head_dim, config.rms_norm_eps) for _ in range(2))

    def project(self, query_states: Tensor, key_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values before any rotation, each `[batch, seq, heads, head_dim]`."""
        query = self.q_proj(query_states).view(*query_states.shape[:2], -1, self.head_dim)
        key = self.k_proj(key_states).view(*key_states.shape[:2], -1, self.head_dim)
        value = self.v_proj(key_states).view(key.shape)
        if self.qk_norm:
            query, key = self.q_norm(query).to(value.dtype), self.k_norm(key).to(value.dtype)
        return query, key, value


class XPosAttention(Projections):
    """Grouped-query attention with xPos, RoPE or ALiBi, over two blocks or the whole document."""

    def forward(self, hidden_states: Tensor, layout: Layout, cache: Any = None) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.queries_keys_values(hidden_states, layout)
        dropout, fetched = self.config.attention_dropout if self.training else 0.0, None
        if layout.archive_length:
            keys, values = (key, value) if cache is None else cache.archive.extend(key, value, layout.archive_length)
            if layout.backend.lookback is not None:
                with without_autocast(query):
                    fetched = layout.backend.lookback.fetch(query, keys, values, dropout)
        if cache is not None:
            key, value = cache.update(layout.as_stored(key), layout.as_stored(value), layout.write)
        query = rotate(query, layout.query_cos_sin).transpose(1, 2)
        attend = eager_attention_forward if layout.backend.eager else _registered_attention()
        options: dict[str, Any] = {"scaling": layout.scaling, "dropout": dropout, "fetched": fetched}
        output, weights = attend(self, query, key, value, layout, **options)
        return self.o_proj(output.flatten(2)), weights

    def queries_keys_values(self, hidden_states: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
        """Queries as projected; and the new keys and values as they are cached, `[batch, heads, seq, head_dim]`."""
        columns = layout.query_columns
        query, key, value = self.project(columns.select(hidden_states) if columns else hidden_states, hidden_states)
        return query, rotate(key, layout.key_cos_sin).transpose(1, 2), value.transpose(1, 2)
