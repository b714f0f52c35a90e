"""The decoder, from vLLM's parallel layers. Hidden states are `[tokens, hidden]`, with all requests end to end."""

from collections.abc import Iterable
from typing import Any

from . import TESTED_VERSION, is_tested_version

if not is_tested_version():
    raise ImportError(f'xPos models need vLLM {TESTED_VERSION}: pip install "vllm=={TESTED_VERSION}.*".')

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.activation import get_act_and_mul_fn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.interfaces import SupportsPP, SupportsQuant
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    WeightsMapper,
    extract_layer_index,
    make_empty_intermediate_tensors_factory,
    make_layers,
    maybe_prefix,
)
from vllm.sequence import IntermediateTensors

from ..model.global_attention import sharpening
from ..model.xpos import KEY, QUERY, XPosEmbedding, apply_factors
from .attention import BlockAttention

# vLLM multiplies by these at once.
_FUSED: dict[str, dict[str, Any]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}


class SelfAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, xpos: XPosEmbedding, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        width = config.hidden_size
        size = config.head_dim
        heads = config.num_attention_heads
        options = {"bias": config.attention_bias, "quant_config": vllm_config.quant_config, "return_bias": False}
        self.qkv_proj = QKVParallelLinear(
            width, size, heads, config.num_key_value_heads, prefix=f"{prefix}.qkv_proj", **options
        )
        self.o_proj = RowParallelLinear(heads * size, width, prefix=f"{prefix}.o_proj", **options)
        self.q_norm, self.k_norm = (
            RMSNorm(size, config.rms_norm_eps) if config.qk_norm else nn.Identity() for _ in "qk"
        )
        own = self.qkv_proj.num_heads
        own_kv = self.qkv_proj.num_kv_heads  # Those of this process.
        self.heads = (own, own_kv, own_kv)
        self.head_dim = size
        self.is_global = config.layer_kinds[extract_layer_index(prefix)] == "global"
        if self.is_global:
            stock = {"cache_config": vllm_config.cache_config, "quant_config": vllm_config.quant_config}
            self.attn = Attention(own, size, size**-0.5, own_kv, prefix=f"{prefix}.attn", **stock)
        else:
            self.attn = BlockAttention(own, own_kv, xpos, vllm_config, f"{prefix}.attn")

    def forward(self, hidden_states: Tensor, positions: Tensor, rotations: Tensor) -> Tensor:
        query, key, value = self.qkv_proj(hidden_states).unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        query = self.q_norm(query)
        key = self.k_norm(key)
        if self.is_global:
            query = (query * sharpening(positions, torch.float32)[:, None, None]).to(query.dtype)
        else:
            query = apply_factors(query, rotations[0].unbind())
            key = apply_factors(key, rotations[1].unbind())
        return self.o_proj(self.attn(query, key, value))


class MLP(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        width = config.hidden_size
        inner = config.intermediate_size
        options = {"bias": config.mlp_bias, "quant_config": vllm_config.quant_config, "return_bias": False}
        self.gate_up_proj = MergedColumnParallelLinear(width, [inner] * 2, prefix=f"{prefix}.gate_up_proj", **options)
        self.down_proj = RowParallelLinear(inner, width, prefix=f"{prefix}.down_proj", **options)
        self.act_fn = get_act_and_mul_fn(config.hidden_act)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(hidden_states)))


class DecoderLayer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, xpos: XPosEmbedding, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.self_attn = SelfAttention(vllm_config, xpos, f"{prefix}.self_attn")
        self.mlp = MLP(vllm_config, f"{prefix}.mlp")
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, hidden_states: Tensor, residual: Tensor, positions: Tensor, rotations: Tensor
    ) -> tuple[Tensor, Tensor]:
        """vLLM's norm first adds its input to the residual stream."""
        hidden_states, residual = self.input_layernorm(hidden_states, residual)
        attended = self.self_attn(hidden_states, positions, rotations)
        hidden_states, residual = self.post_attention_layernorm(attended, residual)
        return self.mlp(hidden_states), residual


@support_torch_compile
class Decoder(nn.Module):
    rotations: Tensor

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        stage = get_pp_group()
        device = torch.get_default_device()
        size = config.attention_block_size
        xpos = XPosEmbedding(config, size, device, vllm_config.model_config.dtype)
        # [query and key, cosine and sine, offset in the block, 1 for all heads, head_dim], in fp32.
        tables = [xpos.compute(torch.arange(size), role).transpose(0, 1) for role in (QUERY, KEY)]
        self.register_buffer("rotations", torch.stack(tables)[:, :, :, None], persistent=False)
        self.embed_tokens = PPMissingLayer()
        self.norm = PPMissingLayer()
        if stage.is_first_rank or (stage.is_last_rank and config.tie_word_embeddings):
            options = {"quant_config": vllm_config.quant_config, "prefix": f"{prefix}.embed_tokens"}
            self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size, **options)
        self.start_layer, self.end_layer, self.layers = make_layers(
            config.num_hidden_layers, lambda prefix: DecoderLayer(vllm_config, xpos, prefix), f"{prefix}.layers"
        )
        if stage.is_last_rank:
            self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: Tensor | None,
    ) -> Tensor | IntermediateTensors:
        if get_pp_group().is_first_rank:
            hidden_states = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
            residual = torch.zeros_like(hidden_states)
        else:
            assert intermediate_tensors is not None
            hidden_states = intermediate_tensors["hidden_states"]
            residual = intermediate_tensors["residual"]
        rotations = self.rotations[:, :, positions % self.rotations.shape[2]]
        for index in range(self.start_layer, self.end_layer):
            hidden_states, residual = self.layers[index](hidden_states, residual, positions, rotations)
        if not get_pp_group().is_last_rank:
            return IntermediateTensors({"hidden_states": hidden_states, "residual": residual})
        return self.norm(hidden_states, residual)[0]


class XPosForVllm(nn.Module, SupportsPP, SupportsQuant):
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_stacked={
            f".{name}": (f".{fused}", shard) for fused, parts in _FUSED.items() for name, shard in parts.items()
        }
    )
    packed_modules_mapping = {fused: list(parts) for fused, parts in _FUSED.items()}

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.model = Decoder(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        self.lm_head = PPMissingLayer()
        self.logits_processor = LogitsProcessor(config.vocab_size)
        if get_pp_group().is_last_rank:
            options = {"quant_config": vllm_config.quant_config, "prefix": maybe_prefix(prefix, "lm_head")}
            head = ParallelLMHead(config.vocab_size, config.hidden_size, **options)
            self.lm_head = head.tie_weights(self.model.embed_tokens) if config.tie_word_embeddings else head
        passed_on = ["hidden_states", "residual"]
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(passed_on, config.hidden_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        # The config has a copy of the trained length.
        weights = (item for item in weights if item[0] not in ("model.trained_length.tokens", "trained_span"))
        return AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)
