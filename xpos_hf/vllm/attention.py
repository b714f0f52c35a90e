"""Blockwise attention over vLLM's pages, as two calls of an ordinary kernel.

Keys are cached rotated at their offset in their block. A request's new tokens are cut at block borders into pieces. The
first call is causal within each piece's own block. The second sees all of the block before and then the sinks, with the
query rotated one block further. The two results are weighted by their softmax denominators.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d, canonicalize_singleton_dim_strides
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

from ..model.xpos import QUERY, XPosEmbedding, apply_factors
from .kernels import choose_kernel
from .model_config import check_page
from .pages import PageManager


@dataclass
class Calls:
    """The kernel's arguments for one step of all layers."""

    num_actual_tokens: int
    own: dict[str, Any]
    earlier: dict[str, Any]
    in_first_block: Tensor  # For each token.


class CallBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        config = vllm_config.model_config.hf_config
        self._page = kv_cache_spec.block_size
        self._size = config.attention_block_size
        self._sinks = config.num_sink_tokens
        check_page(config, self._page)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Calls:
        """Build the kernel's arguments on the host, so that this never waits for the device.

        The host's sequence lengths are exact, since speculative decoding is not allowed.
        """
        batch = common_attn_metadata
        size = self._size
        page = self._page
        table = common_attn_metadata.block_table_tensor
        counts = np.diff(batch.query_start_loc_cpu.numpy())
        stops = batch.seq_lens_cpu_upper_bound.numpy()[: len(counts)]
        request = np.arange(len(counts)).repeat(counts)
        position = np.arange(len(request)) + (stops - counts.cumsum())[request]
        is_last = (position % size == size - 1) | (position == stops[request] - 1)
        bounds = np.append(0, np.flatnonzero(is_last) + 1)
        block = position[is_last] // size

        def on_device(values: np.ndarray, dtype: torch.dtype = torch.int32) -> Tensor:
            return async_tensor_h2d(np.ascontiguousarray(values), self.device, dtype)

        shared = {"cu_seqlens_q": on_device(bounds), "max_seqlen_q": int(np.diff(bounds).max())}
        rows = on_device(request[is_last, None], torch.long)

        def call(pages: np.ndarray, keys: np.ndarray, causal: bool) -> dict[str, Any]:
            pages_of_pieces = table[rows, on_device(pages.clip(0, table.shape[1] - 1), torch.long)]
            lengths = {"seqused_k": on_device(keys), "max_seqlen_k": int(keys.max())}
            return shared | lengths | {"block_table": pages_of_pieces, "causal": causal}

        own = block[:, None] * (size // page) + np.arange(size // page)
        sinks = np.tile(np.arange(cdiv(self._sinks, page)), (len(block), 1))
        # Kernels differ in what they return for no keys, so the first block is given one, which `in_first_block` hides.
        earlier_keys = np.where(block == 0, 1, size + (block > 1) * self._sinks)
        earlier = call(np.hstack([own - size // page, sinks]), earlier_keys, causal=False)
        own_call = call(own, position[is_last] % size + 1, causal=True)
        return Calls(len(request), own_call, earlier, on_device(position < size, torch.bool))


class _TwoCalls(TritonAttentionImpl):
    """Reuses how vLLM's Triton back end writes keys and lays out pages, which is FlashAttention's layout too."""

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if (calls := attn_metadata) is None:  # vLLM measures the memory with a pass that has no cache.
            return output.zero_()
        keys, values = map(canonicalize_singleton_dim_strides, kv_cache.transpose(1, 2).split(self.head_size, dim=-1))
        query = query[: calls.num_actual_tokens]
        shared = {"k": keys, "v": values, "softmax_scale": self.scale}
        own = layer.kernel(q=query, **shared, **calls.own)
        earlier, denominators = layer.kernel(
            q=apply_factors(query, layer.one_block.unbind()), **shared, **calls.earlier
        )
        merge_attn_states(
            output[: len(query)], earlier, denominators.masked_fill(calls.in_first_block, -torch.inf), *own
        )
        return output


class _Backend(TritonAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[CallBuilder]:
        return CallBuilder

    @staticmethod
    def get_impl_cls() -> type[_TwoCalls]:
        return _TwoCalls


class BlockAttention(Attention):
    """Blockwise attention for vLLM. Its queries and keys must be rotated by their offset within their block."""

    def __init__(self, heads: int, kv_heads: int, xpos: XPosEmbedding, vllm_config: Any, prefix: str) -> None:
        options = {"cache_config": vllm_config.cache_config, "quant_config": vllm_config.quant_config, "prefix": prefix}
        config = vllm_config.model_config.hf_config
        super().__init__(heads, config.head_dim, xpos.scaling, kv_heads, attn_backend=_Backend, **options)
        if self.kv_cache_dtype != "auto":  # A quantized checkpoint may ask for one.
            raise ValueError("vLLM cannot run an xPos model with a quantized KV cache.")
        self.kernel = choose_kernel(xpos.states_dtype, config.head_dim)
        offset = torch.tensor(config.attention_block_size, device=xpos.log_decay.device)
        self.register_buffer("one_block", xpos.compute(offset, QUERY), persistent=False)

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        config = vllm_config.model_config.hf_config
        spec = super().get_kv_cache_config(vllm_config).spec
        return PageManager.layer_config(spec, size=config.attention_block_size, sinks=config.num_sink_tokens)
