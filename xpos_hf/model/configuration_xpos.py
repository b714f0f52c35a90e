"""`XPosConfig`, the configuration of an xPos model. Its values are validated in `config_checks.py`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .compat import PreTrainedConfig
from .config_checks import check_config, nearest_setting, refusal
from .migration import CHECKPOINT_FORMAT, migrate
from .saving import AUTO_MAP, OUR_MODULE, PushesCode, save_code, users_code

# docs/rereading.md has the measurements behind this number.
_USUAL_REREAD_TOKENS = 512

# A global layer's heads are joined until they have this size, but never beyond the largest that FlashAttention takes.
_USUAL_GLOBAL_HEAD_DIM = 128
_LARGEST_GLOBAL_HEAD_DIM = 256

_ATTENTION_SETTINGS = (
    *("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "xpos_gamma", "xpos_scale_base"),
    *("position_embedding_type", "qk_norm", "blockwise", "num_sink_tokens"),
)


class _NotGiven(int):
    """The default of `reread_tokens`. It equals 0, but unlike an explicit 0 it does not turn rereading off in chats."""


class _Follows:
    """A config field whose default is derived from other fields.

    While the field holds `None`, reading it returns `rule(config)`. The held value is the one that is saved.
    """

    def __init__(self, rule: Callable[["XPosConfig"], object], default: object = None) -> None:
        self.rule = rule
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, config: "XPosConfig | None", owner: type) -> object:
        if config is None:  # This is how a dataclass asks for the default.
            return self.default
        value = vars(config).get(self.name, 0)
        return self.rule(config) if value is None else value

    def __set__(self, config: "XPosConfig", value: object) -> None:
        if not isinstance(value, _NotGiven):
            config.__dict__[self.name] = value


class _RopeParameters(_Follows):
    """The `rope_parameters` field. Assigning a RoPE scaling keeps the model's θ, and assigning θ keeps the scaling."""

    def __set__(self, config: "XPosConfig", value: object) -> None:
        given = {"rope_type": "default"} if value is None else value
        if not isinstance(given, dict):
            raise refusal(self.name, given, "a dictionary such as {'rope_theta': 10000.0}")
        kept = vars(config).get(self.name, {})
        if given.keys() & {"rope_type", "type"}:
            kept = {name: number for name, number in kept.items() if name == "rope_theta"}
        config.__dict__[self.name] = {"rope_type": given.get("type", "default")} | kept | given


def _joined_head_dim(config: "XPosConfig") -> int:
    """The default `global_head_dim`: the combined size of as many neighbouring heads as are joined into one."""
    heads = config.num_key_value_heads
    sizes = [count * config.head_dim for count in range(1, heads + 1) if heads % count == 0]
    sizes = [size for size in sizes if size <= _LARGEST_GLOBAL_HEAD_DIM] or [config.head_dim]
    return next((size for size in sizes if size >= _USUAL_GLOBAL_HEAD_DIM), sizes[-1])


class XPosConfig(PushesCode, PreTrainedConfig):
    """The configuration of an xPos model: a Llama-style decoder with xPos and blockwise causal attention.

    xPos is rotary position embeddings (RoPE) with a decay over distance. In blockwise causal attention, the sequence is
    divided into blocks, and each token attends only to its own block and the one before. Together they let a model run
    on sequences far longer than those it was trained on. docs/method.md gives the formulas.

    The fields from `vocab_size` to `rope_parameters` have the same meaning as in `LlamaConfig`. A value that you set is
    never changed. Some fields default to `None` and are derived from the others: reading `config.head_dim`, for
    example, returns the derived number. A value that cannot work raises a `ValueError`.

    Args:
        vocab_size: The number of tokens in the vocabulary.
        hidden_size: The size of the hidden states.
        intermediate_size: The inner size of each layer's MLP.
        num_hidden_layers: The number of decoder layers.
        num_attention_heads: The number of query heads in each layer.
        num_key_value_heads: The number of key and value heads, for grouped-query attention. It must divide
            `num_attention_heads`, which is also its default.
        head_dim: The size of each attention head, which must be even. The default is
            `hidden_size // num_attention_heads`.
        hidden_act: The name of the MLP's activation function.
        initializer_range: The standard deviation of the initial weights.
        rms_norm_eps: The epsilon of the RMSNorm layers.
        attention_bias: Whether the query, key, value and output projections have a bias.
        attention_dropout: The dropout probability of the attention weights in training.
        mlp_bias: Whether the MLP's projections have a bias.
        tie_word_embeddings: Whether the language-modelling head shares its weights with the input embeddings.
        use_cache: Whether `forward` returns a key-value cache by default.
        pad_token_id: The id of the padding token.
        bos_token_id: The id of the beginning-of-sequence token.
        eos_token_id: The id of the end-of-sequence token, or a list of such ids.
        rope_parameters: A dictionary with the base of the rotation frequencies, `rope_theta` (10,000 by default), and
            optionally a RoPE scaling. Its `rope_type` may be `"default"`, `"linear"`, `"llama3"` or `"yarn"`.
        max_position_embeddings: A hint for other tools that read this field. The model itself has no maximum length.
        training_length: The sequence length, in tokens, that attention is meant to be trained on. It sets the defaults
            of `attention_block_size` and `xpos_scale_base`.
        attention_block_size: The number of tokens in a block. The default is half of `training_length` or half of
            `trained_length`, whichever is less, so that the model never meets a distance that it was not trained on.
        blockwise: Whether attention is blockwise. `False` gives full causal attention, for comparisons.
        position_embedding_type: The position scheme: `"xpos"`, or one of the baselines `"rope"` and `"alibi"`.
        xpos_gamma: The γ of the xPos formula. The fastest-rotating pair of dimensions has the decay factor γ / (1 + γ),
            so a smaller value gives a stronger decay.
        xpos_scale_base: The distance, in tokens, over which each pair of dimensions decays by its factor. The default
            is half of `training_length`.
        num_sink_tokens: The number of attention sinks: tokens at the start of a document that stay visible to all its
            later tokens. It may be at most `attention_block_size`.
        global_layers: The indices of the global layers, which attend to the whole document so far and use no position
            embeddings. They let a model recall distant text, but only if it is trained with them. Training with
            `xpos_hf.data.RecallCollator` makes that recall much stronger. Their cache grows with the text.
        global_head_dim: The size of a global layer's heads. By default, neighbouring heads are joined into one until
            the size reaches 128, as far as `num_key_value_heads` allows. The projections keep their shapes.
        global_key_shift: Whether a global layer pairs each value with the key of the previous token, so that a query
            can look up what followed an earlier occurrence of its text. The default is `True`. Such a layer always
            normalizes its queries and keys, as with `qk_norm`.
        retention_layers: The indices of the layers that use retention instead of attention. Retention, from RetNet, has
            no softmax, and keeps a recurrent state of fixed size instead of keys and values.
        qk_norm: Whether to apply an RMSNorm to each head's query and key before the rotation, as Qwen3 does.
        lookback_keys: The number of keys that each head of a query may fetch from before its two blocks, choosing those
            with the highest scores. This is called look-back (docs/lookback.md), and 0 turns it off. With look-back,
            the cache keeps every key and grows with the text.
        prompt_blocks: If set, only this many blocks at the end of a prompt (at least 2) and the sinks are prefilled.
            That is faster, but the result is not exact. It cannot be combined with look-back, global layers, retention
            or full attention.
        chunked_loss: Whether, in training mode, the loss is computed a chunk of tokens at a time, so that the logits of
            the whole batch are never in memory. `forward` then returns no logits when it is given `labels`.
        reread_tokens: The budget, in tokens, for passages that `generate()` retrieves from far back in a long prompt
            and has the model read again. This is called rereading (docs/rereading.md). The budget may be at most one
            block, and 0 turns rereading off. `None` means half a block, up to 512 tokens; or 0 if `prompt_blocks` is
            set or the cache keeps every key. If you leave the field out, chats reread but `generate()` does not.
        prompt_format: The token ids that end lines and sentences, and those that the chat template adds. Rereading uses
            them to find the question in a prompt, since `generate()` has no tokenizer. Converting a model, or
            training one on chats, fills this in.
        trained_length: The length, in tokens, of the longest sequence that the model has been trained on. The model
            records it in a buffer of the same name, and keeps this copy up to date.
        attention_function: The name of the custom attention function, registered with `AttentionInterface`, that the
            model was saved with. `save_pretrained` fills this in.
        custom_classes: The names of the user's subclasses that the model was built from. `save_pretrained` fills this
            in, and loading fails if the loaded model lacks one of them.
        xpos_format: The version of the checkpoint format. It is set automatically, and is used to load older
            checkpoints.

    Example:
        >>> from xpos_hf import XPosConfig
        >>> config = XPosConfig(hidden_size=64, num_attention_heads=4, training_length=256)
        >>> config.head_dim, config.attention_block_size
        (16, 128)
    """

    model_type = "xpos"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    vocab_size: int = 32000
    hidden_size: int = 768
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_key_value_heads: int = _Follows(lambda config: config.num_attention_heads)  # type: ignore[assignment]
    head_dim: int = _Follows(lambda config: config.hidden_size // config.num_attention_heads)  # type: ignore[assignment]
    hidden_act: str = "silu"
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    rope_parameters: dict[str, Any] = _RopeParameters(lambda config: {})  # type: ignore[assignment]
    max_position_embeddings: int = 2**31 - 1

    training_length: int = 1024
    attention_block_size: int = _Follows(lambda config: config.attention_span // 2)  # type: ignore[assignment]
    blockwise: bool = True
    position_embedding_type: str = "xpos"
    xpos_gamma: float = 0.4
    xpos_scale_base: float = _Follows(lambda config: config.training_length // 2)  # type: ignore[assignment]
    num_sink_tokens: int = 0
    global_layers: list[int] | None = None
    global_head_dim: int = _Follows(_joined_head_dim)  # type: ignore[assignment]
    global_key_shift: bool = _Follows(lambda config: True)  # type: ignore[assignment]
    retention_layers: list[int] | None = None
    qk_norm: bool = False
    lookback_keys: int = 0
    prompt_blocks: int | None = None
    chunked_loss: bool = False
    reread_tokens: int = _Follows(lambda c: 0 if c.prompt_blocks else c.usual_reread_tokens, _NotGiven(0))  # type: ignore[assignment]
    prompt_format: dict[str, str] | None = None
    trained_length: int | None = None
    attention_function: str | None = None
    custom_classes: list[str] | None = None
    xpos_format: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        migrate(self.__dict__, kwargs)
        self.xpos_format = CHECKPOINT_FORMAT
        for name in ("global_layers", "retention_layers"):
            if isinstance(getattr(self, name), tuple | range):
                setattr(self, name, list(getattr(self, name)))
        theta = kwargs.pop("rope_theta", None)
        self.rope_parameters.setdefault("rope_theta", 10000.0 if theta is None else theta)
        self.rope_parameters = kwargs.pop("rope_scaling", None) or {}
        self.check_values()  # Before Transformers fills in RoPE parameters by guesses that do not suit this model.
        super().__post_init__(**kwargs)
        self.check_values()

    def stated(self, name: str) -> int | None:
        """Return the value that was set explicitly for the derived field `name`, or `None` if there is none."""
        return vars(self).get(name)

    @property
    def attention_span(self) -> int:
        """The span of attention in tokens: `training_length`, or `trained_length` if that is shorter."""
        return min(self.training_length, self.trained_length or self.training_length)

    @property
    def training_block_size(self) -> int:
        """The block size in a training step. It ignores `trained_length`, since the step may bring longer sequences."""
        return self.stated("attention_block_size") or self.training_length // 2

    @property
    def layer_kinds(self) -> list[str]:
        """For each layer: `"attention"`, `"global"` or `"retention"`."""
        kinds = dict.fromkeys(self.global_layers or (), "global")
        kinds |= dict.fromkeys(self.retention_layers or (), "retention")
        return [kinds.get(index, "attention") for index in range(self.num_hidden_layers)]

    @property
    def shifted_layers(self) -> list[int]:
        """The indices of the global layers that shift their keys."""
        return list(self.global_layers or ()) if self.global_key_shift else []

    @property
    def prefill_blocks(self) -> int:
        """The number of blocks at the end of a long prompt that are run through the model."""
        return min(self.prompt_blocks or self.num_hidden_layers + 1, self.num_hidden_layers + 1)

    @property
    def keeps_every_key(self) -> bool:
        """Whether the cache grows with the text, as it does with look-back, global layers or full attention."""
        kinds = self.layer_kinds
        return bool(self.lookback_keys) or "global" in kinds or ("attention" in kinds and not self.blockwise)

    @property
    def usual_reread_tokens(self) -> int:
        """The default rereading budget: half a block, up to 512 tokens; or 0 if the cache keeps every key anyway."""
        return 0 if self.keeps_every_key else min(_USUAL_REREAD_TOKENS, -(-self.attention_block_size // 2))

    @property
    def base_model_tp_plan(self) -> dict[str, str]:
        """The tensor-parallel plan. It is Qwen3's plan, extended to the gate projection of retention layers."""
        split = [f"self_attn.{name}_proj" for name in ("qkvg" if self.retention_layers else "qkv")]
        plan = dict.fromkeys([*split, "mlp.gate_proj", "mlp.up_proj"], "colwise")
        plan |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], "rowwise")
        if self.qk_norm or self.shifted_layers:
            plan |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], "replicated_with_grad_allreduce")
        return {f"layers.*.{name}": style for name, style in plan.items()}

    def attention_settings(self, block_size: int) -> dict[str, object]:
        """Return every setting that a layer's cached keys and the xPos factors depend on."""
        fields = vars(self)  # This runs at every decoding step, and reading a config's attributes is slow.
        settings = {name: getattr(self, name) if fields[name] is None else fields[name] for name in _ATTENTION_SETTINGS}
        settings["attention_block_size"] = block_size
        settings["rope_parameters"] = dict(fields["rope_parameters"])
        settings["retention_layers"] = set(fields["retention_layers"] or ())
        settings["lookback_keys"] = bool(fields["lookback_keys"])  # A cache serves any number above 0.
        if fields["global_layers"]:  # A saved cache lists its global layers only if it has any.
            settings["global_layers"] = set(fields["global_layers"])
            if self.global_key_shift or self.global_head_dim != self.head_dim:  # Listed only if they are in use.
                settings |= {"global_key_shift": self.global_key_shift, "global_head_dim": self.global_head_dim}
        return settings

    def reread_budget(self, asked: int | None = None) -> int:
        """Validate and return the rereading budget in tokens: `asked` if a call gave one, or else `reread_tokens`."""
        count = self.reread_tokens if asked is None else asked
        if type(count) is not int or not 0 <= count <= self.attention_block_size:
            raise refusal("reread_tokens", count, f"from 0 to attention_block_size ({self.attention_block_size})")
        if count and self.lookback_keys:
            raise refusal("reread_tokens", count, "0 with look-back, which needs the text that rereading leaves out")
        return count

    def check_values(self) -> None:
        """Raise a `ValueError` for any value that cannot work.

        The model calls this again when it is built, since `from_pretrained` applies overrides after `__post_init__`.
        """
        check_config(self)

    def update_from_string(self, update_str: str) -> None:
        for name, _, _ in (pair.partition("=") for pair in update_str.split(",")):
            if not hasattr(self, name):
                raise ValueError(f"XPosConfig has no setting {name}.{nearest_setting(name, self.__dataclass_fields__)}")
        super().update_from_string(update_str)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the config, and with it the model's code, so that a new model can be built from the folder."""
        references, files = users_code({"AutoConfig": type(self)})
        self.auto_map = AUTO_MAP | getattr(self, "auto_map", {}) | {"AutoConfig": AUTO_MAP["AutoConfig"]} | references
        if not Path(save_directory).is_file():
            save_code(Path(save_directory), [*files, OUR_MODULE])
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoConfig") -> None:
        """Do nothing. For a registered class, Transformers would copy the code itself, over the user's files."""

    def _validate_yarn_rope_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Skip Transformers' check of YaRN's `factor` against `max_position_embeddings`, which is only a hint here."""
