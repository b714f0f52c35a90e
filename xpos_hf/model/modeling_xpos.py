"""A Llama-shaped decoder with xPos and blockwise causal attention.

This file, and those that it imports, are saved with every checkpoint. They import nothing that Transformers
does not need, and subclass none of Llama's layers, so that a checkpoint outlives changes to Llama's internals.
"""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .attention_kernels import Attended, autocast_dtype
from .cache import CacheLike, XPosCache
from .compat import (
    ACT2FN,
    GradientCheckpointingLayer,
    ModelWithCode,
    attention_function,
    is_exporting,
    model_forward,
    modeling_outputs,
    register_classes,
    selected_hidden_states,
    slice_logits_to_keep,
    version_advice,
)
from .configuration_xpos import AUTO_MAP, XPosConfig, check_choice
from .generation import XPosGenerationMixin
from .global_attention import GlobalLayout
from .layouts import choose_layout
from .lookback import LookBack, look_back
from .loss import chunked_loss
from .planning import Plan, default_chunk_size, plan_passes
from .positions import BlockRule, KeptColumns
from .retention import Decay, retain
from .rotation import PositionEncoding, rotate
from .saving import is_trainer_checkpoint
from .trained_span import STATE_KEY, TrainedSpan
from .varlen import check_varlen


class XPosRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.weight * nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:], eps=self.eps)


class XPosMLP(nn.Module):
    def __init__(self, config: XPosConfig) -> None:
        super().__init__()
        check_choice("hidden_act", config.hidden_act, ACT2FN)
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)
        self.act_fn = ACT2FN[config.hidden_act]

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(hidden_states)) * self.up_proj(hidden_states))


def blockwise_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **kwargs: Any
) -> Attended:
    """The registered attention function, of unrotated `[batch, heads, seq, head_dim]`. A layout replaces the mask."""
    if "layout" not in kwargs:
        raise ValueError(
            f"attn_implementation='xpos_blockwise' works only in xPos models, not in {type(module).__name__}. "
            "Use 'sdpa', or convert the model with `xpos-hf convert`."
        )
    layout = kwargs["layout"]
    cache = kwargs["cache"]
    dropout = kwargs["dropout"]
    key = rotate(key, layout.key_cos_sin)
    fetched = look_back(kwargs["lookback"], cache, query, key, value, dropout)
    if cache is not None:
        key, value = cache.update(key, value)
    return layout.attend(rotate(query, layout.query_cos_sin), key, value, dropout, fetched)


_registered_attention = attention_function("xpos_blockwise", blockwise_attention_forward)


class Projections(nn.Module):
    """The weights that attention and retention have in common, under Llama's names, and Qwen3's for the norms."""

    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.head_dim = config.head_dim
        self.qk_norm = config.qk_norm
        width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, width, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_width, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_width, bias=config.attention_bias)
        self.o_proj = nn.Linear(width, config.hidden_size, bias=config.attention_bias)
        if config.qk_norm:
            self.q_norm, self.k_norm = (XPosRMSNorm(config.head_dim, config.rms_norm_eps) for _ in range(2))

    def project(self, query_states: Tensor, key_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each `[batch, heads, seq, head_dim]`."""
        query = self.q_proj(query_states).view(*query_states.shape[:2], -1, self.head_dim)
        key = self.k_proj(key_states).view(*key_states.shape[:2], -1, self.head_dim)
        value = self.v_proj(key_states).view(key.shape)
        if self.qk_norm:
            query = self.q_norm(query).to(value.dtype)
            key = self.k_norm(key).to(value.dtype)
        return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)


class XPosAttention(Projections):
    """Grouped-query attention with xPos, RoPE or ALiBi, over two blocks or the whole document; or a global layer's."""

    def forward(self, hidden_states: Tensor, outputs: KeptColumns | None = None, **kwargs: Any) -> Attended:
        if "layout" not in kwargs:
            raise ValueError("XPosAttention runs only inside its model. For your own, use xpos_hf.blockwise_attention.")
        query, key, value = self.project(outputs.select(hidden_states) if outputs else hidden_states, hidden_states)
        dropout = self.config.attention_dropout if self.training else 0.0
        output, weights = _registered_attention()(self, query, key, value, None, dropout=dropout, **kwargs)
        return self.o_proj(output.flatten(2)), weights


class XPosRetention(Projections):
    """Gated multi-scale retention, in the place of a layer's attention."""

    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.g_proj = nn.Linear(config.hidden_size, self.q_proj.out_features, bias=config.attention_bias)
        self.eps = config.rms_norm_eps

    def forward(self, hidden_states: Tensor, layout: Decay, cache: Any = None, **kwargs: Any) -> Attended:
        gate = nn.functional.silu(self.g_proj(hidden_states))
        output, state = retain(*self.project(hidden_states, hidden_states), cache and cache.state, layout, self.eps)
        if cache is not None:
            cache.update(state)
        return self.o_proj(gate * output.transpose(1, 2).flatten(2).to(gate.dtype)), None


class XPosDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__()
        kind = XPosRetention if config.layer_kind(layer_idx) == "retention" else XPosAttention
        self.self_attn = kind(config, layer_idx)
        self.mlp = XPosMLP(config)
        self.input_layernorm = XPosRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = XPosRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, hidden_states: Tensor, outputs: KeptColumns | None = None, on_weights: Any = None, **kwargs: Any
    ) -> Tensor:
        """`outputs` are the columns that later layers need, if not all. `on_weights` collects attention weights."""
        attended, weights = self.self_attn(self.input_layernorm(hidden_states), outputs=outputs, **kwargs)
        if on_weights is not None:
            on_weights(weights)
        hidden_states = (outputs.select(hidden_states) if outputs else hidden_states) + attended
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class XPosPreTrainedModel(ModelWithCode):
    config: XPosConfig
    config_class = XPosConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["XPosDecoderLayer"]
    _skip_keys_device_placement = ["cache", "past_key_values", "layout"]
    _keys_to_ignore_on_load_unexpected = [STATE_KEY]
    _supports_sdpa = True
    _can_compile_fullgraph = True

    @version_advice()
    def __init__(self, config: XPosConfig) -> None:
        config.check_values()
        # Saving would name only the saved class, and the other auto classes would then need the package.
        config.auto_map = dict(AUTO_MAP)
        config.settle("head_dim", "num_key_value_heads")
        super().__init__(config)
        if self.attention_implementation() == "xpos_varlen":
            check_varlen(config.head_dim, torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.base_model.trained_span.close(model.config)
        return loaded

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        span = self.base_model.trained_span
        span.apply(self.config)
        self.config.settle("xpos_scale_base")
        if "state_dict" in kwargs and is_trainer_checkpoint(Path(save_directory)) and (state := span.state_dict()):
            kwargs["state_dict"] = {**(kwargs["state_dict"] or self.state_dict()), **state}
        super().save_pretrained(save_directory, *args, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if STATE_KEY in state_dict:
            state_dict = copy.copy(state_dict)
            self.base_model.trained_span.resume(self.config, state_dict.pop(STATE_KEY))
        elif self.config.architectures and not _is_distributed():
            # A checkpoint's weights, since the config names a class. But FSDP loads a new model's own in this way.
            self.base_model.trained_span.close(self.config)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _decode(self, *inputs: Any, **kwargs: Any) -> tuple[Tensor, dict[str, Any]]:
        """For a head: the last hidden states, and the other outputs. Hooks expect the inputs by name."""
        names = "input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache"
        outputs = self.model(**dict(zip(names, inputs, strict=False)), **kwargs, return_dict=True)
        return outputs[0], {name: getattr(outputs, name) for name in ("cache", "hidden_states", "attentions")}


class XPosModel(XPosPreTrainedModel):
    """The decoder without a head."""

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(XPosDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = XPosRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.trained_span = TrainedSpan()
        self._read_config()
        self.post_init()

    def train(self, mode: bool = True) -> "XPosModel":
        self.trained_span.apply(self.config, for_training=mode)
        return super().train(mode)

    @model_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: XPosCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> modeling_outputs.BaseModelOutputWithPast:
        """Arguments are those of `LlamaModel`, with these differences.

        Args:
            attention_mask: `[batch, seq]`, with 0 on padding, wherever it stands.
            position_ids: `[batch, seq]`. A position that does not increase starts a new document. By default they
                count each row's real tokens, going on from the cache.
            cache: An `XPosCache`.
            num_sink_tokens: Takes the place of the config's number, in a call without a cache.
            on_chunk: Called with the length of each chunk that has gone through the layers, to show progress.
        """
        config = self.config
        sinks = kwargs.get("num_sink_tokens")
        inputs = _checked_inputs(input_ids, inputs_embeds, position_ids, vars(config) | kwargs)
        if is_meta := inputs.is_meta:  # It has no values to plan by. A plan for plain rows has the same shapes.
            inputs = torch.zeros(inputs.shape[:2], dtype=torch.long, device="cpu")
            attention_mask = None
            position_ids = None
        is_learning = self.training and torch.is_grad_enabled()
        self._follow_config(is_learning)
        checkpointing = self.gradient_checkpointing and is_learning
        if checkpointing and cache is not None:
            raise ValueError("A cache cannot be used while training with activation checkpointing.")
        if sinks is not None and cache is not None:
            cache.check_sinks(config, sinks)
        use_cache = config.use_cache if use_cache is None else use_cache
        if cache is None and use_cache and not checkpointing and not is_exporting():
            cache = XPosCache(config, num_sink_tokens=sinks)

        attentions = kwargs.get("output_attentions", config.output_attentions)
        asked = kwargs.get("output_hidden_states", config.output_hidden_states)
        selected = selected_hidden_states(asked, config.num_hidden_layers + 1)
        outputs = kwargs.get("outputs_to_keep", 0)
        wanted = outputs if isinstance(outputs, int) and outputs > 0 and not attentions and not selected else None
        # Chunks are linked by a cache, if need be a temporary one. Checkpointed layers get none.
        chunk_size = None
        if wanted and inputs.shape[1] > 1 and not checkpointing:
            is_recording = cache is not None and cache.is_recording_past()
            chunk_size = kwargs.get("prefill_chunk_size") or default_chunk_size(config, inputs, is_recording)
        active = XPosCache(config, num_sink_tokens=sinks) if cache is None and chunk_size else cache

        with nullcontext() if active is None else active.transaction():
            history = BlockRule.from_config(config, sinks) if active is None else active.history_for(self, inputs)
            for plan in plan_passes(config, inputs, attention_mask, position_ids, history, outputs, wanted, chunk_size):
                if is_meta:
                    hidden_states = self.embed_tokens(plan.inputs.to("meta"))
                else:
                    hidden_states = plan.inputs if input_ids is None else self.embed_tokens(plan.inputs)
                states, weights = self._run_layers(hidden_states, plan, active, bool(attentions), selected)
                if on_chunk := kwargs.get("on_chunk"):
                    on_chunk(plan.tokens.seq_len)

        last = self.norm(states[-1])
        if is_learning:
            self.trained_span.note(config, plan, last)
        if kwargs.get("tie_last_hidden_states", vars(config).get("tie_last_hidden_states")) is not False:
            states[-1] = last
        kept = tuple(state if index in selected else None for index, state in enumerate(states)) if selected else None
        return modeling_outputs.BaseModelOutputWithPast(
            last_hidden_state=last, cache=cache, hidden_states=kept, attentions=tuple(weights) if attentions else None
        )

    @torch.no_grad()
    def prefill(self, input_ids: Tensor, cache: XPosCache, chunk_size: int) -> Iterator[Tensor | None]:
        """As `XPosForCausalLM.prefill`, with the last column's hidden state."""
        self._follow_config(is_learning=False)
        with cache.transaction():
            history = cache.history_for(self, input_ids)
            for index, plan in enumerate(plan_passes(self.config, input_ids, None, None, history, 1, 1, chunk_size)):
                if index:
                    yield None
                states, _ = self._run_layers(self.embed_tokens(plan.inputs), plan, cache, False, [])
        yield self.norm(states[-1][:, -1])

    def _run_layers(
        self, hidden_states: Tensor, plan: Plan, cache: CacheLike | None, attentions: bool, selected: list[int]
    ) -> tuple[list[Any], list[Tensor | None]]:
        """The `selected` hidden states and the last one, and each layer's attention weights if they are wanted."""
        config = self.config
        encoding = self._encoding_for(hidden_states)
        storages = [None] * config.num_hidden_layers if cache is None else cache.stage(plan)
        lookback = None
        if plan.looks_back is not None:
            lookback = LookBack(plan.tokens, plan.looks_back, plan.after, encoding, config.lookback_keys)
        layouts: dict[str, Any] = {}  # Layers of one kind share theirs, for as long as they have the same columns.
        states: list[Tensor | None] = []
        weights: list[Tensor | None] = []
        for index, (layer, storage) in enumerate(zip(self.layers, storages, strict=False)):  # Early exits use fewer.
            states.append(hidden_states if index in selected else None)
            layouts = {} if plan.is_new_at(index) else layouts
            if (kind := config.layer_kind(index)) not in layouts:
                layouts[kind] = self._layout(plan, index, encoding, attentions)
            hidden_states = layer(
                hidden_states,
                outputs=plan.columns[index + 1] if plan.columns else None,
                layout=layouts[kind],
                cache=storage,
                lookback=lookback,
                on_weights=weights.append if attentions else None,
            )
        return [*states, hidden_states], weights

    def _layout(self, plan: Plan, layer: int, encoding: PositionEncoding, weights: bool) -> Any:
        kind = self.config.layer_kind(layer)
        if kind == "retention":
            return Decay(plan.tokens, plan.before.last, encoding)
        if kind == "global":
            return GlobalLayout(plan, layer, encoding, self.attention_implementation(), weights)
        return choose_layout(plan, layer, encoding, self.attention_implementation(), weights)

    def _follow_config(self, is_learning: bool) -> None:
        """Users may change the config of a built model."""
        self.trained_span.apply(self.config, for_training=is_learning)
        if self._settings != self.config.attention_settings():
            self._read_config()

    def _read_config(self) -> None:
        self.config.check_values()
        self._encoding = PositionEncoding.from_config(self.config)
        self._settings = self.config.attention_settings()
        self._encodings: dict[Any, PositionEncoding] = {}

    def _encoding_for(self, hidden_states: Tensor) -> PositionEncoding:
        device = torch.device("cpu") if hidden_states.is_meta else hidden_states.device
        dtype = hidden_states.dtype
        dtype = dtype if dtype == torch.float64 else autocast_dtype(hidden_states) or dtype
        first_head = 0
        share = self.config.num_attention_heads
        mesh = getattr(next(self.layers[0].parameters(), None), "device_mesh", None) if _is_distributed() else None
        if mesh is not None and "tp" in (mesh.mesh_dim_names or ()):  # Tensor parallelism shares out the heads.
            share //= mesh["tp"].size()
            first_head = share * mesh.get_local_rank("tp")
        if is_exporting():  # Its tensors are not real, and so must not be kept.
            return self._moved_encoding(device, dtype, first_head, share)
        self._keep_encoding(device, dtype, first_head, share)
        return self._encodings[device, dtype, share]

    @torch.compiler.assume_constant_result
    def _keep_encoding(self, device: torch.device, dtype: torch.dtype, first_head: int, share: int) -> bool:
        """The compiler runs this while it traces. A graph would copy the constants from the host at every step."""
        if (device, dtype, share) not in self._encodings:
            self._encodings[device, dtype, share] = self._moved_encoding(device, dtype, first_head, share)
        return True

    def _moved_encoding(
        self, device: torch.device, dtype: torch.dtype, first_head: int, share: int
    ) -> PositionEncoding:
        self.config.check_decay_fits(dtype)
        return self._encoding.to(device, dtype, slice(first_head, first_head + share))


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _checked_inputs(
    input_ids: Tensor | None, inputs_embeds: Tensor | None, position_ids: Tensor | None, options: dict[str, Any]
) -> Tensor:
    inputs, rank = (inputs_embeds, 3) if input_ids is None else (input_ids, 2)
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    if inputs.ndim != rank or 0 in inputs.shape:
        raise ValueError(f"The input must be a batch of at least one token; got the shape {tuple(inputs.shape)}.")
    if options.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported: xPos decays only towards the past.")
    if position_ids is None and (options.get("cu_seq_lens_q") is not None or options.get("seq_idx") is not None):
        raise ValueError("Packed documents are told apart by position_ids that restart. Pass those too.")
    return inputs


class XPosForCausalLM(XPosPreTrainedModel, XPosGenerationMixin):
    """The decoder with a language-modelling head."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _tp_plan = {"lm_head": "colwise_gather_output"}

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.model = XPosModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @model_forward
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
    ) -> modeling_outputs.CausalLMOutputWithPast:
        """Arguments are those of `XPosModel.forward`, and these.

        Args:
            labels: `[batch, seq]`, shifted inside the model; -100 is ignored.
            logits_to_keep: How many of the last columns get logits, or which; 0 is all. Given a number, the model
                skips all but the part of the input that those logits depend on. With look-back, only these columns and
                the block before them look back.
            chunked_loss: Takes the place of the config's setting, in any mode.
        """
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache
        states, rest = self._decode(*inputs, **{"outputs_to_keep": logits_to_keep, **kwargs})
        states = slice_logits_to_keep(states, logits_to_keep)
        if labels is not None and kwargs.get("chunked_loss", self.config.chunked_loss and self.training):
            return modeling_outputs.CausalLMOutputWithPast(chunked_loss(self.lm_head, states, labels, kwargs), **rest)
        logits = self.lm_head(states)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return modeling_outputs.CausalLMOutputWithPast(loss=loss, logits=logits, **rest)

    @torch.no_grad()
    def prefill(self, input_ids: Tensor, cache: XPosCache, chunk_size: int) -> Iterator[Tensor | None]:
        """As `forward` with `logits_to_keep=1`, but with a pause between chunks, in which the model is free.

        It yields `None` at each pause, and at last the logits, `[batch, vocab]`. Until then the cache is as it was.
        """
        for hidden_states in self.model.prefill(input_ids, cache, chunk_size):
            yield None if hidden_states is None else self.lm_head(hidden_states)


class XPosForSequenceClassification(XPosPreTrainedModel):
    """The decoder with a classifier on each row's last token that is not `pad_token_id`, as Llama's."""

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.model = XPosModel(config)
        self.num_labels = config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @model_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: XPosCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> modeling_outputs.SequenceClassifierOutputWithPast:
        states, rest = self._decode(input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs)
        logits = self.score(states)
        pad = self.config.pad_token_id
        loss = None
        batch_size, length = logits.shape[:2]
        if pad is None and batch_size > 1:
            raise ValueError("To classify several rows at once, set pad_token_id in the model's config.")
        is_text = logits.new_ones(batch_size, length, dtype=torch.bool)
        if attention_mask is not None:  # Unlike Llama's, our outputs at padding say nothing about the text.
            is_text &= attention_mask[:, -length:].to(logits.device) != 0
        if input_ids is not None and pad is not None:
            is_text &= input_ids.to(logits.device) != pad
        last = (torch.arange(length, device=logits.device) * is_text).argmax(dim=1)
        pooled = logits[torch.arange(batch_size, device=logits.device), last]
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=pooled, config=self.config)
        return modeling_outputs.SequenceClassifierOutputWithPast(loss=loss, logits=pooled, **rest)


class XPosForTokenClassification(XPosPreTrainedModel):
    """The decoder with a classifier on every token, as Llama's."""

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.model = XPosModel(config)
        self.num_labels = config.num_labels
        rates = (getattr(config, name, None) for name in ("classifier_dropout", "hidden_dropout"))
        self.dropout = nn.Dropout(next((rate for rate in rates if rate is not None), 0.1))
        bias = getattr(config, "token_classification_bias", True)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=bias)
        self.post_init()

    @model_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: XPosCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> modeling_outputs.TokenClassifierOutput:
        states, rest = self._decode(input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs)
        logits = self.score(self.dropout(states))
        loss = None if labels is None else self.loss_function(logits, labels, self.config)
        del rest["cache"]
        return modeling_outputs.TokenClassifierOutput(loss=loss, logits=logits, **rest)


class XPosForQuestionAnswering(XPosPreTrainedModel):
    """The decoder with a head that marks where an answer starts and ends, as Llama's."""

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.model = XPosModel(config)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    @model_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: XPosCache | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        **kwargs: Any,
    ) -> modeling_outputs.QuestionAnsweringModelOutput:
        states, rest = self._decode(input_ids, attention_mask, position_ids, cache, inputs_embeds, **kwargs)
        start, end = (logits.contiguous() for logits in self.qa_outputs(states).unbind(dim=-1))
        loss = None
        if start_positions is not None and end_positions is not None:
            loss = self.loss_function(start, end, start_positions, end_positions, **kwargs)
        del rest["cache"]
        return modeling_outputs.QuestionAnsweringModelOutput(loss=loss, start_logits=start, end_logits=end, **rest)


AUTO_CLASSES: dict[str, Any] = {
    "AutoModel": XPosModel,
    "AutoModelForCausalLM": XPosForCausalLM,
    "AutoModelForSequenceClassification": XPosForSequenceClassification,
    "AutoModelForTokenClassification": XPosForTokenClassification,
    "AutoModelForQuestionAnswering": XPosForQuestionAnswering,
}
register_classes(XPosConfig.model_type, AUTO_CLASSES)
