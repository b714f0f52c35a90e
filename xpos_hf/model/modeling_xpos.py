"""The xPos model: a Llama-style decoder with xPos position embeddings and blockwise causal attention.

The files in this folder are saved with every checkpoint. These are the core ones, in reading order:
    modeling_xpos       The layers and the task heads. Start at `XPosAttention.forward`
    xpos                The xPos formula, and why positions are measured from the start of a block
    positions           The position of each token, and which keys a query may see
    layouts             `Layout`, which takes the place of Llama's attention mask and position embeddings
    attention_kernels   The scores, the softmax and the weighted sum
    configuration_xpos  The settings

To follow one decoding step through `XPosModel.forward`, you need only the functions named here:
    planning            `plan_passes` gives the token its position (`locate`) and a cache slot (`History.store`)
    cache, storage      `XPosCache.stage` gives each layer its storage, which is a `RingStorage` once it is full
    layout_choice       `choose_layout` makes one `SingleQuery` for all layers, with the xPos factors and the mask
Then the layers run, and the cache adopts the new `history`. The rest of `planning` skips the parts of a long prompt
that cannot affect the outputs. Training and prefill use the layouts in `tiles`, `sequences` and `varlen`.

Optional features: `global_*`, `retention`, `alibi`, `lookback`, and `rereading*` (retrieval within a long prompt).
Helpers: `trained_length` (which sets the default block size), `loss`, `cache_file`, `fingerprint`, `syncing` and
`varlen_kernel`.
Integration with Transformers: `pretrained`, `generation`, `saving`, `migration`, `config_checks` and `compat`.

To change the scores or the softmax, see `attention_kernels`. For any other change, subclass the classes below, or edit
these files in a checkpoint. docs/guides/changing-the-model.md in the xpos-hf project has an example of each way.
"""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .attention_kernels import Attended, autocast_dtype
from .cache import XPosCache
from .compat import (
    ACT2FN,
    GradientCheckpointingLayer,
    is_exporting,
    model_forward,
    modeling_layers,
    modeling_outputs,
    register_classes,
    selected_hidden_states,
    slice_logits_to_keep,
)
from .config_checks import check_choice
from .configuration_xpos import XPosConfig
from .generation import XPosGenerationMixin
from .layout_choice import layouts_for
from .layouts import Layout
from .loss import loss_in_chunks
from .planning import Plan, default_chunk_size, plan_passes
from .positions import ALL_TOKENS, BlockRule, Selection
from .pretrained import XPosPreTrainedModel
from .retention import RetentionLayout, RetentionState, retain
from .storage import KeyStorage
from .trained_length import TrainedLength
from .xpos import XPosEmbedding, apply_factors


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


class Projections(nn.Module):
    """The projections that attention and retention share. The weights have Llama's names, and the norms Qwen3's."""

    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        shifts_keys = layer_idx in config.shifted_layers
        self.head_dim = config.global_head_dim if layer_idx in (config.global_layers or ()) else config.head_dim
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.qk_norm = config.qk_norm or shifts_keys
        width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, width, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_width, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_width, bias=config.attention_bias)
        self.o_proj = nn.Linear(width, config.hidden_size, bias=config.attention_bias)
        if self.qk_norm:
            self.q_norm, self.k_norm = (XPosRMSNorm(self.head_dim, config.rms_norm_eps) for _ in range(2))
        if shifts_keys:  # Only a marker: see `global_weights.py`. The layout does the shifting.
            self.register_buffer("key_shift", torch.ones((), dtype=torch.long))

    def project(self, hidden_states: Tensor, used: Selection = ALL_TOKENS) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values, each `[batch, heads, seq, head_dim]`. Only `used` tokens get a query."""
        query = used.apply(self._project_query, hidden_states)
        key = self.k_proj(hidden_states).view(*hidden_states.shape[:2], -1, self.head_dim)
        value = self.v_proj(hidden_states).view(key.shape)
        if self.qk_norm:
            key = self.k_norm(key).to(value.dtype)
        return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    def _project_query(self, hidden_states: Tensor) -> Tensor:
        query = self.q_proj(hidden_states).view(*hidden_states.shape[:2], -1, self.head_dim)
        return self.q_norm(query).to(query.dtype) if self.qk_norm else query


class XPosAttention(Projections):
    """Grouped-query attention with xPos, in which a token attends to its own block and the one before.

    This is the `self_attn` module of an `XPosDecoderLayer`, with the same weights as Llama's attention. It runs only
    inside an xPos model, which passes it a *layout*: an object that holds the xPos factors, the mask and the choice of
    attention kernel. Global layers, look-back and the other attention options are all implemented by the layout. To use
    xPos in a model of your own, call `xpos_hf.blockwise_attention` instead.

    Subclass this class to change the attention (see docs/guides/changing-the-model.md). In a long prompt, the outputs
    of some tokens cannot affect any later layer. `layout.used` leaves these tokens out of the costly steps and fills
    their places with zeros. Every tensor here therefore keeps its full length, and a subclass can ignore the skipping.

    Args:
        config: The model's `XPosConfig`.
        layer_idx: The index of the layer in the model, counted from 0.

    Example:
        >>> import torch
        >>> from xpos_hf import XPosAttention, XPosConfig, XPosModel
        >>> class HalvedAttention(XPosAttention):
        ...     def forward(self, hidden_states, **kwargs):
        ...         output, weights = super().forward(hidden_states, **kwargs)
        ...         return output / 2, weights
        >>> model = XPosModel(XPosConfig(vocab_size=100, hidden_size=32, num_attention_heads=2, num_hidden_layers=2))
        >>> model.layers[0].self_attn = HalvedAttention(model.config, layer_idx=0)
        >>> model(torch.tensor([[5, 6, 7]])).last_hidden_state.shape
        torch.Size([1, 3, 32])
    """

    is_causal = True

    def forward(
        self, hidden_states: Tensor, layout: Layout | None = None, cache: KeyStorage | None = None, **kwargs: Any
    ) -> Attended:
        """Compute self-attention.

        Args:
            hidden_states: The normalized input of the layer, `[batch, seq, hidden]`.
            layout: The layout that the model made for this layer. It is required.
            cache: This layer's part of the `XPosCache`, or `None` if the call has no cache.
            **kwargs: Passed on to a custom attention function, if the model uses one.

        Returns:
            A tuple of the output, `[batch, seq, hidden]`, and the attention weights, `[batch, heads, seq, keys]`. The
            weights may be `None` unless the model was called with `output_attentions=True`.
        """
        if layout is None:
            raise ValueError(
                "XPosAttention runs only inside an xPos model, which passes it a layout. To use xPos attention in a "
                "model of your own, call xpos_hf.blockwise_attention."
            )

        # 1. Project to [batch, heads, seq, head_dim].
        query, key, value = self.project(hidden_states, layout.used)

        # 2. Apply xPos. In a decoding step, the single query becomes two versions along `seq`: see `SingleQuery`.
        query = apply_factors(query, layout.query_factors)
        key = apply_factors(key, layout.key_factors)

        # 3. Store the new keys and values, and get them back with the cached ones.
        if cache is not None:
            key, value = cache.update(key, value)

        # 4. Attend, which gives [batch, seq, heads, head_dim].
        dropout = self.config.attention_dropout if self.training else 0.0
        output, weights = layout.attend(self, query, key, value, dropout, **kwargs)
        return layout.used.apply(self.o_proj, output.flatten(2)), weights


class XPosRetention(Projections):
    """Gated multi-scale retention (see `retention.py`), which replaces attention in `config.retention_layers`."""

    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.g_proj = nn.Linear(config.hidden_size, self.q_proj.out_features, bias=config.attention_bias)
        self.eps = config.rms_norm_eps

    def forward(
        self, hidden_states: Tensor, layout: RetentionLayout, cache: RetentionState | None = None, **kwargs: Any
    ) -> Attended:
        gate = nn.functional.silu(self.g_proj(hidden_states))
        output, state = retain(*self.project(hidden_states), None if cache is None else cache.state, layout, self.eps)
        if cache is not None:
            cache.update(state)
        return self.o_proj(gate * output.transpose(1, 2).flatten(2).to(gate.dtype)), None


class XPosDecoderLayer(GradientCheckpointingLayer):
    """One layer of the decoder: attention and then an MLP, each with an RMSNorm before it and a residual connection.

    The submodules have Llama's names. `self_attn` is an `XPosAttention`, or a retention module if the layer is listed
    in `config.retention_layers`. Like `XPosAttention`, the layer runs only inside an xPos model. Subclass it to change
    the structure of a layer.

    Args:
        config: The model's `XPosConfig`.
        layer_idx: The index of the layer in the model, counted from 0.

    Example:
        >>> from xpos_hf import XPosConfig, XPosDecoderLayer
        >>> layer = XPosDecoderLayer(XPosConfig(hidden_size=32, num_attention_heads=2), layer_idx=0)
        >>> [name for name, _ in layer.named_children()]
        ['self_attn', 'mlp', 'input_layernorm', 'post_attention_layernorm']
    """

    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__()
        kind = XPosRetention if config.layer_kinds[layer_idx] == "retention" else XPosAttention
        self.self_attn = kind(config, layer_idx)
        self.mlp = XPosMLP(config)
        self.input_layernorm = XPosRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = XPosRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, layout: Layout, cache: KeyStorage | None = None, **kwargs: Any) -> Tensor:
        """Run the layer.

        Args:
            hidden_states: The input, `[batch, seq, hidden]`.
            layout: The layout that the model made for this layer (see `XPosAttention`).
            cache: This layer's part of the `XPosCache`, or `None` if the call has no cache.
            **kwargs: Passed on to `self_attn`.

        Returns:
            The new hidden states, `[batch, seq, hidden]`.
        """
        attended, _ = self.self_attn(self.input_layernorm(hidden_states), layout=layout, cache=cache, **kwargs)
        return layout.used.apply(self._add_mlp, hidden_states + attended)

    def _add_mlp(self, hidden_states: Tensor) -> Tensor:
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class XPosModel(XPosPreTrainedModel):
    """The xPos decoder without a task head, which returns hidden states. It is the counterpart of `LlamaModel`.

    The model accepts sequences of any length. `AutoModel` loads an xPos checkpoint as this class.

    Args:
        config: An `XPosConfig`. The model keeps its own copy, as `model.config`.

    Example:
        >>> import torch
        >>> from xpos_hf import DEMO_MODEL, XPosModel
        >>> model = XPosModel.from_pretrained(DEMO_MODEL)
        >>> model(torch.tensor([[5, 6, 7]])).last_hidden_state.shape
        torch.Size([1, 3, 256])
    """

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        config = self.config
        # Llama's `padding_idx` would freeze the pad token, which often is EOS too. Padding gets no gradient anyway.
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(XPosDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = XPosRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.trained_length = TrainedLength(config)
        self.gradient_checkpointing = False
        self._settings = config.attention_settings(config.training_block_size)
        self._xpos: dict[tuple[int, torch.device, torch.dtype], XPosEmbedding] = {}
        self.post_init()

    @model_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: XPosCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        output_attentions: bool | None = None,
        output_hidden_states: bool | int | list[int] | None = None,
        outputs_to_keep: int | Tensor = 0,
        num_sink_tokens: int | None = None,
        prefill_chunk_size: int | None = None,
        on_chunk: Callable[[int], None] | None = None,
        **kwargs: Any,
    ) -> modeling_outputs.BaseModelOutputWithPast:
        """Run the decoder on a batch of sequences.

        Args:
            input_ids: The token ids, `[batch, seq]`. Pass either these or `inputs_embeds`. With a cache, pass only the
                new tokens.
            attention_mask: A 2D mask, `[batch, seq]`, with 1 on real tokens and 0 on padding. Padding may be on the
                left, on the right or in the middle. With a cache, the mask may cover the cached tokens too.
            position_ids: The position of each token, `[batch, seq]`. A position that is not greater than the one before
                starts a new document, which cannot attend to earlier ones: this is how to pass packed sequences. By
                default, positions count each sequence's real tokens, continuing from the cache.
            cache: An `XPosCache` from an earlier call, which this call updates. `past_key_values` is accepted as
                another name for it.
            inputs_embeds: Embeddings to use instead of `input_ids`, `[batch, seq, hidden]`.
            use_cache: Whether to make and return a cache if none is given. The default is `config.use_cache`.
            output_attentions: Whether to return each layer's attention weights.
            output_hidden_states: `True` returns the embeddings and the output of every layer. An index or a list of
                indices returns only those entries, with `None` in place of the others.
            outputs_to_keep: The outputs that the caller will use, in the form of `logits_to_keep` in
                `XPosForCausalLM.forward`; 0 means all. Given a number n, the model may skip input that the last n
                outputs do not depend on. `last_hidden_state` may then be shorter than the input, and only its last n
                positions should be used.
            num_sink_tokens: Overrides `config.num_sink_tokens` for this call. If a cache is given, it must have been
                made with the same number.
            prefill_chunk_size: When `outputs_to_keep` is a number above 0, the tokens before those outputs go through
                the layers in chunks of this many tokens, which bounds memory. By default the model chooses the size.
            on_chunk: A function that is called with the number of tokens in each chunk once it has gone through the
                layers, for example to show progress.
            **kwargs: Passed on to every layer. `return_dict=False` returns a tuple, as for other Transformers models.

        Returns:
            A `BaseModelOutputWithPast` with `last_hidden_state`, `[batch, seq, hidden]`, and, if they were asked for,
            `cache`, `hidden_states` and `attentions`. Outputs at padding are finite but meaningless.
        """
        # 1. Check the input, and fill in the options from the config.
        config = self.config
        self.follow_config()
        inputs = _checked_inputs(input_ids, inputs_embeds, position_ids, vars(config) | kwargs)
        if is_meta := inputs.is_meta:  # Meta tensors have no values. A plan without padding has the same shapes.
            inputs = torch.zeros(inputs.shape[:2], dtype=torch.long, device="cpu")
            attention_mask = position_ids = None
        output_attentions = bool(config.output_attentions if output_attentions is None else output_attentions)
        asked = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        selected = selected_hidden_states(asked, config.num_hidden_layers + 1)
        may_skip = isinstance(outputs_to_keep, int) and outputs_to_keep > 0 and not output_attentions and not selected
        is_learning = self.training and torch.is_grad_enabled()
        checkpointing = self.gradient_checkpointing and is_learning
        if checkpointing and cache is not None:
            raise ValueError("A cache cannot be used while training with activation checkpointing.")
        if num_sink_tokens is not None and cache is not None:
            cache.check_sinks(config, num_sink_tokens)

        # 2. Choose the block size and the chunk size, and make a cache if none was given. Training may increase the
        # block size, unless it only trains an adapter, since an adapter is saved without the trained length.
        may_widen = is_learning and (any(x.requires_grad for x in self.norm.parameters()) or not config.trained_length)
        block_size = config.training_block_size if may_widen else config.attention_block_size
        chunk_size = None
        if may_skip and inputs.shape[1] > 1 and not checkpointing:
            is_recording = cache is not None and cache.is_recording_past()
            chunk_size = prefill_chunk_size or default_chunk_size(config, inputs, is_recording)
        use_cache = config.use_cache if use_cache is None else use_cache
        returns_cache = cache is not None or (use_cache and not checkpointing and not is_exporting())
        if cache is None and (returns_cache or chunk_size):  # Chunks are linked by a cache.
            cache = XPosCache(config, num_sink_tokens=num_sink_tokens, block_size=block_size)

        # 3. Plan, and run the layers. The cache changes only if the whole call succeeds, including any task head.
        with nullcontext() if cache is None else cache.transaction():
            rule = BlockRule.from_config(config, num_sink_tokens, block_size)
            past = rule if cache is None else cache.history_for(self, inputs)
            plans = plan_passes(
                config, inputs, past, attention_mask, position_ids, outputs_to_keep, may_skip, chunk_size
            )
            for plan in plans:  # There is one, unless a long prompt is cut into chunks.
                hidden_states = plan.chunk.inputs.to("meta") if is_meta else plan.chunk.inputs
                hidden_states = hidden_states if hidden_states.ndim == 3 else self.embed_tokens(hidden_states)
                states, weights = self.run_layers(hidden_states, plan, cache, output_attentions, selected, **kwargs)
                if on_chunk is not None:
                    on_chunk(plan.chunk.tokens.seq_len)

        # 4. Collect the outputs.
        last = self.norm(states[config.num_hidden_layers])
        if may_widen:
            self.trained_length.record(plan, last)
        if kwargs.get("tie_last_hidden_states", vars(config).get("tie_last_hidden_states")) is not False:
            states[config.num_hidden_layers] = last
        kept = [states[index] if index in selected else None for index in range(len(weights) + 1 if selected else 0)]
        return modeling_outputs.BaseModelOutputWithPast(
            last_hidden_state=last,
            cache=cache if returns_cache else None,
            hidden_states=tuple(kept) or None,
            attentions=tuple(weights) if output_attentions else None,
        )

    def run_layers(
        self,
        hidden_states: Tensor,
        plan: Plan,
        cache: XPosCache | None,
        output_attentions: bool = False,
        selected: Collection[int] = (),
        **kwargs: Any,
    ) -> tuple[dict[int, Tensor], list[Tensor | None]]:
        """Run one chunk of tokens through the layers.

        Returns the `selected` hidden states and the last one, by layer index, and each layer's attention weights.
        """
        caches = [None] * len(self.layers) if cache is None else cache.stage(plan)
        xpos = self.xpos_for(plan.before.rule.size, hidden_states)
        layouts = layouts_for(plan, self.config, xpos, self._own_heads(), caches, output_attentions)
        states = {}
        weights = []
        for index, (layout, layer) in enumerate(zip(layouts, self.layers, strict=False)):  # Early exit runs fewer.
            if index in selected:
                states[index] = hidden_states
            hidden_states = layer(hidden_states, layout=layout, cache=caches[index], **kwargs)
            hidden_states = layout.used.select(hidden_states)
            weights.append(layout.weights)
        return states | {len(weights): hidden_states}, weights

    def follow_config(self) -> None:
        """Update `config.trained_length`, and validate and apply any attention settings that the user has changed."""
        self.trained_length.update_config(only_if_changed=True)
        if self._settings != (settings := self.config.attention_settings(self.config.training_block_size)):
            self.config.check_values()
            self._settings = settings
            self._xpos = {}

    def xpos_for(self, block_size: int, hidden_states: Tensor) -> XPosEmbedding:
        device = torch.device("cpu") if hidden_states.is_meta else hidden_states.device
        dtype = hidden_states.dtype
        dtype = dtype if dtype == torch.float64 else autocast_dtype(hidden_states) or dtype
        if is_exporting():  # Its tensors are not real, and so must not be kept.
            return XPosEmbedding(self.config, block_size, device, dtype)
        self._keep_xpos(block_size, device, dtype)
        return self._xpos[block_size, device, dtype]

    @torch.compiler.assume_constant_result
    def _keep_xpos(self, block_size: int, device: torch.device, dtype: torch.dtype) -> bool:
        """Build the xPos tables once, and keep them.

        `torch.compile` runs this while it traces. Inside a graph, it would copy the tables from the host at every step.
        """
        if (block_size, device, dtype) not in self._xpos:
            self._xpos[block_size, device, dtype] = XPosEmbedding(self.config, block_size, device, dtype)
        return True

    def _own_heads(self) -> range:
        """The attention heads that this process computes: all of them, except under tensor parallelism."""
        count = self.config.num_attention_heads
        is_distributed = distributed.is_available() and distributed.is_initialized()
        mesh = getattr(next(self.layers[0].parameters(), None), "device_mesh", None) if is_distributed else None
        if mesh is None or "tp" not in (mesh.mesh_dim_names or ()):
            return range(count)
        share = count // mesh["tp"].size()
        key_width = self.config.num_key_value_heads * self.config.head_dim // mesh["tp"].size()
        if self.config.global_layers and key_width % self.config.global_head_dim:
            raise ValueError(
                "tp_size must divide the number of a global layer's key heads, which is num_key_value_heads × "
                f"head_dim / global_head_dim; got tp_size={mesh['tp'].size()}."
            )
        return range(share * mesh.get_local_rank("tp"), share * (mesh.get_local_rank("tp") + 1))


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


def _decode(model: XPosPreTrainedModel, *inputs: object, **kwargs: Any) -> tuple[Tensor, dict[str, object]]:
    """Run a task head's decoder, and return the last hidden states and a dictionary of the other outputs.

    The inputs are passed by name, since hooks expect that.
    """
    names = "input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache"
    outputs = model.model(**dict(zip(names, inputs, strict=False)), **kwargs, return_dict=True)
    return outputs[0], {name: getattr(outputs, name) for name in ("cache", "hidden_states", "attentions")}


class XPosForCausalLM(XPosPreTrainedModel, XPosGenerationMixin):
    """The xPos decoder with a language-modelling head. It is the counterpart of `LlamaForCausalLM`.

    Use this class to train a language model or to generate text. `AutoModelForCausalLM` loads an xPos checkpoint as
    this class. `save_pretrained` saves the model's code beside the weights, so that a checkpoint also loads without
    this package, with `trust_remote_code=True`.

    Args:
        config: An `XPosConfig`. The model keeps its own copy, as `model.config`.

    Example:
        >>> from transformers import AutoTokenizer
        >>> from xpos_hf import DEMO_MODEL, XPosForCausalLM
        >>> tokenizer = AutoTokenizer.from_pretrained(DEMO_MODEL)
        >>> model = XPosForCausalLM.from_pretrained(DEMO_MODEL)
        >>> inputs = tokenizer("It was late in the evening when", return_tensors="pt")
        >>> model(**inputs, logits_to_keep=1).logits.shape
        torch.Size([1, 1, 4096])
        >>> output = model.generate(**inputs, max_new_tokens=5)
        >>> print(tokenizer.decode(output[0]))
        It was late in the evening when...
    """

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
        *,
        chunked_loss: bool | None = None,
        reduction: str = "mean",
        **kwargs: Any,
    ) -> modeling_outputs.CausalLMOutputWithPast:
        """Compute next-token logits and, if `labels` are given, the language-modelling loss.

        Args:
            input_ids: The token ids, `[batch, seq]`. Pass either these or `inputs_embeds`. With a cache, pass only the
                new tokens.
            attention_mask: A 2D mask, `[batch, seq]`, with 1 on real tokens and 0 on padding, which may be anywhere.
            position_ids: The position of each token, `[batch, seq]`. A position that is not greater than the one before
                starts a new document. By default, positions count each sequence's real tokens.
            cache: An `XPosCache` from an earlier call, which this call updates. `past_key_values` is accepted as
                another name for it.
            inputs_embeds: Embeddings to use instead of `input_ids`, `[batch, seq, hidden]`.
            labels: The target ids, `[batch, seq]`, usually the same as `input_ids`. The model shifts them by one token
                itself, and ignores labels of -100.
            use_cache: Whether to make and return a cache if none is given. The default is `config.use_cache`.
            logits_to_keep: The number of tokens at the end of the input to compute logits for, or a tensor of token
                indices; 0 means all. Given a number, the model skips the input that those logits do not depend on.
            chunked_loss: Whether to compute the loss a chunk of tokens at a time, which saves memory and returns no
                logits. The default is `config.chunked_loss` in training mode, and `False` in evaluation mode.
            reduction: Applies only with `chunked_loss`. `"mean"` averages the loss. `"none"` returns the loss of each
                position's prediction, `[batch, seq]`, with 0 where there is no target.
            **kwargs: The other arguments of `XPosModel.forward`, and options of Transformers' loss function, such as
                `num_items_in_batch`.

        Returns:
            A `CausalLMOutputWithPast` with `logits`, `[batch, kept tokens, vocab]`, with `loss` if `labels` were given,
            and, if they were asked for, with `cache`, `hidden_states` and `attentions`.
        """
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache
        states, rest = _decode(self, *inputs, **{"outputs_to_keep": logits_to_keep, **kwargs})
        states = slice_logits_to_keep(states, logits_to_keep)
        if chunked_loss is None:
            chunked_loss = self.training and self.config.chunked_loss
        if labels is not None and chunked_loss:
            total = loss_in_chunks(self.lm_head, states, labels, reduction, **kwargs)
            return modeling_outputs.CausalLMOutputWithPast(loss=total, **rest)
        logits = self.lm_head(states)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return modeling_outputs.CausalLMOutputWithPast(loss=loss, logits=logits, **rest)


class XPosForSequenceClassification(XPosPreTrainedModel):
    """The xPos decoder with a head that classifies a whole sequence, like `LlamaForSequenceClassification`.

    The head reads the hidden state of each sequence's last token that is not padding. For a batch of more than one
    sequence, `config.pad_token_id` must be set.

    Args:
        config: An `XPosConfig`. Its `num_labels` is the number of classes, or 1 for regression.

    Example:
        >>> import torch
        >>> from xpos_hf import DEMO_MODEL, XPosForSequenceClassification
        >>> model = XPosForSequenceClassification.from_pretrained(DEMO_MODEL, num_labels=3)  # The head is untrained.
        >>> model(torch.tensor([[5, 6, 7, 8]])).logits.shape
        torch.Size([1, 3])
    """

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
        """Compute class logits for each sequence and, if `labels` are given, the loss.

        Args:
            input_ids: The token ids, `[batch, seq]`. Pass either these or `inputs_embeds`.
            attention_mask: A 2D mask, `[batch, seq]`, with 1 on real tokens and 0 on padding, which may be anywhere.
            position_ids: The position of each token, `[batch, seq]`. By default, positions count the real tokens.
            cache: An `XPosCache` from an earlier call, which this call updates.
            inputs_embeds: Embeddings to use instead of `input_ids`, `[batch, seq, hidden]`.
            labels: The class index or regression target of each sequence, `[batch]`; or `[batch, num_labels]` for
                multi-label classification. Transformers chooses the loss from `config.problem_type`, as for Llama.
            use_cache: Whether to make and return a cache if none is given. The default is `config.use_cache`.
            **kwargs: The other arguments of `XPosModel.forward`.

        Returns:
            A `SequenceClassifierOutputWithPast` with `logits`, `[batch, num_labels]`, with `loss` if `labels` were
            given, and, if they were asked for, with `cache`, `hidden_states` and `attentions`.
        """
        states, rest = _decode(self, input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs)
        logits = self.score(states)
        pad = self.config.pad_token_id
        loss = None
        batch_size, length = logits.shape[:2]
        if pad is None and batch_size > 1:
            raise ValueError("To classify several sequences in one batch, set pad_token_id in the model's config.")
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
    """The xPos decoder with a head that classifies every token, like `LlamaForTokenClassification`.

    `forward` is Transformers' generic method for this task. It takes the inputs of `XPosModel.forward` and optional
    `labels`, `[batch, seq]`. It returns a `TokenClassifierOutput` with `logits`, `[batch, seq, num_labels]`, and with
    `loss` if `labels` were given.

    Args:
        config: An `XPosConfig`. Its `num_labels` is the number of classes. The dropout probability before the head is
            its `classifier_dropout` or `hidden_dropout`, or 0.1 if it has neither.

    Example:
        >>> import torch
        >>> from xpos_hf import DEMO_MODEL, XPosForTokenClassification
        >>> model = XPosForTokenClassification.from_pretrained(DEMO_MODEL, num_labels=3)  # The head is untrained.
        >>> model(torch.tensor([[5, 6, 7, 8]])).logits.shape
        torch.Size([1, 4, 3])
    """

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.model = XPosModel(config)
        self.num_labels = config.num_labels
        rates = (getattr(config, name, None) for name in ("classifier_dropout", "hidden_dropout"))
        self.dropout = nn.Dropout(next((rate for rate in rates if rate is not None), 0.1))
        bias = getattr(config, "token_classification_bias", True)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=bias)
        self.post_init()

    forward = modeling_layers.GenericForTokenClassification.forward


class XPosForQuestionAnswering(XPosPreTrainedModel):
    """The xPos decoder with a head for extractive question answering, like `LlamaForQuestionAnswering`.

    The head scores each token as the start and as the end of the answer. `forward` is Transformers' generic method for
    this task. It takes the inputs of `XPosModel.forward` and, as optional targets, the token indices `start_positions`
    and `end_positions`, each `[batch]`. It returns a `QuestionAnsweringModelOutput` with `start_logits` and
    `end_logits`, each `[batch, seq]`, and with `loss` if both targets were given.

    Args:
        config: An `XPosConfig`.

    Example:
        >>> import torch
        >>> from xpos_hf import DEMO_MODEL, XPosForQuestionAnswering
        >>> model = XPosForQuestionAnswering.from_pretrained(DEMO_MODEL)  # The head is untrained.
        >>> model(torch.tensor([[5, 6, 7, 8]])).start_logits.shape
        torch.Size([1, 4])
    """

    def __init__(self, config: XPosConfig) -> None:
        super().__init__(config)
        self.model = XPosModel(config)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    forward = modeling_layers.GenericForQuestionAnswering.forward


AUTO_CLASSES: dict[str, type[XPosPreTrainedModel]] = {
    "AutoModel": XPosModel,
    "AutoModelForCausalLM": XPosForCausalLM,
    "AutoModelForSequenceClassification": XPosForSequenceClassification,
    "AutoModelForTokenClassification": XPosForTokenClassification,
    "AutoModelForQuestionAnswering": XPosForQuestionAnswering,
}
register_classes(XPosConfig.model_type, AUTO_CLASSES)
