"""A Llama-shaped decoder with xPos and blockwise causal attention.

This file, and those that it imports, are saved with every checkpoint. They import only torch, Transformers and each
other, and subclass none of Llama's layers, so that a checkpoint outlives changes to Llama's internals.
"""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .attention import FUSED_ATTENTION, XPosAttention
from .cache import XPosCache
from .configuration_xpos import XPosConfig
from .feed import Feed
from .generation import XPosGenerationMixin, check_cache_type
from .layout import Frame, Layout
from .planning import plan
from .positions import Blocks
from .retention import Decay, XPosRetention
from .rotation import PositionEncoding

_accept_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


class XPosRMSNorm(nn.Module):
    def __init__(self, config: XPosConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.rms_norm_eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.weight * nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:], eps=self.eps)


class XPosMLP(nn.Module):
    def __init__(self, config: XPosConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)
        self.act_fn = ACT2FN[config.hidden_act]

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(hidden_states)) * self.up_proj(hidden_states))


class XPosDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__()
        kind = XPosRetention if layer_idx in (config.retention_layers or ()) else XPosAttention
        self.self_attn = kind(config, layer_idx)
        self.mlp = XPosMLP(config)
        self.input_layernorm = XPosRMSNorm(config)
        self.post_attention_layernorm = XPosRMSNorm(config)

    def forward(self, hidden_states: Tensor, layout: Layout | Decay, cache: XPosCache | None = None) -> Tensor:
        attended, _ = self.self_attn(self.input_layernorm(hidden_states), layout=layout, cache=cache)
        if layout.outputs is not None:
            hidden_states = layout.outputs.of(hidden_states)
        hidden_states = hidden_states + attended
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class XPosPreTrainedModel(PreTrainedModel):
    config: XPosConfig
    config_class = XPosConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["XPosDecoderLayer"]
    _skip_keys_device_placement = ["cache", "past_key_values", "layout"]
    _supports_sdpa = True
    _can_compile_fullgraph = True
    _can_record_outputs = {"hidden_states": XPosDecoderLayer, "attentions": XPosAttention}

    def __init__(self, config: XPosConfig) -> None:
        config._check()
        # Saving names only the saved class, and the other auto class would then need the package.
        config.auto_map = {
            "AutoConfig": "configuration_xpos.XPosConfig",
            "AutoModel": "modeling_xpos.XPosModel",
            "AutoModelForCausalLM": "modeling_xpos.XPosForCausalLM",
        }
        super().__init__(config)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the weights and the code. A folder named like `checkpoint-500` also gets the code put beside it.

        In the middle of training, Trainer pushes the folder around its checkpoints, and copies no code there.
        """
        super().save_pretrained(save_directory, *args, **kwargs)
        folder = Path(save_directory)
        if re.fullmatch(r"checkpoint-\d+", folder.name) and kwargs.get("is_main_process", True):
            custom_object_save(self, folder.parent)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation not in (None, FUSED_ATTENTION, "sdpa", "eager"):
            raise ValueError(
                f"attn_implementation must be {FUSED_ATTENTION!r} (or 'sdpa', which is the same) or 'eager'; got "
                f"{attn_implementation!r}, which cannot apply xPos's blocks."
            )
        return "eager" if attn_implementation == "eager" or self.config.output_attentions else FUSED_ATTENTION


class XPosModel(XPosPreTrainedModel):
    """The decoder without a head."""

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(XPosDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = XPosRMSNorm(config)
        self.gradient_checkpointing = False
        self._encoding = PositionEncoding(config)
        self.post_init()

    @_accept_past_key_values
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: XPosCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Arguments are those of `LlamaModel`, with these differences.

        Args:
            attention_mask: `[batch, seq]`, with 0 on padding, wherever it stands.
            position_ids: `[batch, seq]`. A position that does not increase starts a new document. By default they
                count each row's real tokens, going on from the cache.
            cache: An `XPosCache`.
        """
        inputs = _checked_inputs(input_ids, inputs_embeds, position_ids, kwargs)
        cache = self._checked_cache(cache, use_cache, len(inputs))
        feed = Feed.of(inputs, attention_mask, position_ids, cache, self.config)

        attentions = kwargs.get("output_attentions", self.config.output_attentions)
        weight_columns = (feed.width if cache is None else cache.get_seq_length()) if attentions else None
        if attentions or kwargs.get("output_hidden_states", self.config.output_hidden_states):
            pieces = [feed]
        else:
            wanted = min(kwargs.get("_last_columns") or feed.width, feed.width)
            # Checkpointed layers get no cache, which is what would link the pieces.
            size = feed.width if self._checkpoints_layers() else kwargs.get("prefill_chunk_size")
            pieces = feed.for_last(wanted, size, cache, self.config)

        memory = XPosCache(self.config) if cache is None and len(pieces) > 1 else cache
        for piece in pieces:
            hidden_states = piece.inputs if input_ids is None else self.embed_tokens(piece.inputs)
            layouts = plan(piece, memory, self._frame(hidden_states, weight_columns), self.config)
            for layer, layout in zip(self.layers, layouts, strict=False):  # An early exit plans fewer layers.
                hidden_states = layer(hidden_states, layout=layout, cache=memory)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden_states), cache=cache)

    def _checked_cache(self, cache: XPosCache | None, use_cache: bool | None, batch_size: int) -> XPosCache | None:
        if cache is None:
            return XPosCache(self.config) if use_cache else None
        check_cache_type(cache)
        cache._check_fits(self.config, batch_size)
        if self._checkpoints_layers():
            raise ValueError("A cache cannot be used while training with activation checkpointing.")
        cache._leave_inference_mode()
        return cache

    def _checkpoints_layers(self) -> bool:
        return self.gradient_checkpointing and self.training and torch.is_grad_enabled()

    def _frame(self, hidden_states: Tensor, weight_columns: int | None) -> Frame:
        config, dtype, device_type = self.config, hidden_states.dtype, hidden_states.device.type
        if self._encoding.settings != PositionEncoding.settings_of(config):
            config._check()
            self._encoding = PositionEncoding(config)
        if torch.is_autocast_enabled(device_type) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device_type)
        if dtype == torch.float16:
            config._check_decay_fits(dtype)
        eager = self._check_and_adjust_attn_implementation(config._attn_implementation) == "eager"
        return Frame(Blocks.of(config), self._encoding, dtype, eager or weight_columns is not None, weight_columns)


class XPosForCausalLM(XPosPreTrainedModel, XPosGenerationMixin):
    """The decoder with a language-modelling head."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.model = XPosModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @_accept_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: XPosCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Arguments are those of `XPosModel.forward`, and these.

        Args:
            labels: `[batch, seq]`, shifted inside the model; -100 is ignored.
            logits_to_keep: How many of the last columns get logits, or which; 0 is all. Given a number, the model
                reads only the part of the input that those logits depend on.
        """
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            _last_columns=max(logits_to_keep, 0) if isinstance(logits_to_keep, int) else 0,
            **kwargs,
        )
        logits = self.lm_head(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )


def _checked_inputs(
    input_ids: Tensor | None, inputs_embeds: Tensor | None, position_ids: Tensor | None, kwargs: dict[str, Any]
) -> Tensor:
    inputs, rank = (inputs_embeds, 3) if input_ids is None else (input_ids, 2)
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    if inputs.ndim != rank or 0 in inputs.shape:
        raise ValueError(f"The input must be a batch of at least one token; got the shape {tuple(inputs.shape)}.")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported: xPos decays only towards the past.")
    if position_ids is None and (kwargs.get("cu_seq_lens_q") is not None or kwargs.get("seq_idx") is not None):
        raise ValueError("Packed documents are told apart by position_ids that restart. Pass those too.")
    return inputs


XPosModel.register_for_auto_class("AutoModel")
XPosForCausalLM.register_for_auto_class("AutoModelForCausalLM")
