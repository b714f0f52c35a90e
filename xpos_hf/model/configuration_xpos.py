"""The model's settings. `config_checks.py` refuses those that cannot work."""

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
    """The default of `reread_tokens`. It reads as 0, but unlike a stated 0 it leaves a chat free to reread."""


class _Follows:
    """A field that follows others: while it holds `None`, it reads as `rule(config)`. It is saved as it is held."""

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
    """A new RoPE scaling keeps the model's θ, and a new θ keeps its scaling."""

    def __set__(self, config: "XPosConfig", value: object) -> None:
        given = {"rope_type": "default"} if value is None else value
        if not isinstance(given, dict):
            raise refusal(self.name, given, "a dictionary such as {'rope_theta': 10000.0}")
        kept = vars(config).get(self.name, {})
        if given.keys() & {"rope_type", "type"}:
            kept = {name: number for name, number in kept.items() if name == "rope_theta"}
        config.__dict__[self.name] = {"rope_type": given.get("type", "default")} | kept | given


def _joined_head_dim(config: "XPosConfig") -> int:
    heads = config.num_key_value_heads
    sizes = [count * config.head_dim for count in range(1, heads + 1) if heads % count == 0]
    sizes = [size for size in sizes if size <= _LARGEST_GLOBAL_HEAD_DIM] or [config.head_dim]
    return next((size for size in sizes if size >= _USUAL_GLOBAL_HEAD_DIM), sizes[-1])


class XPosConfig(PushesCode, PreTrainedConfig):
    """Configuration of a Llama-shaped decoder with xPos and blockwise causal attention.

    Fields that are not listed mean what they mean in `LlamaConfig`. A value that you state is never changed. A field
    left at `None` follows the others, and reads as a number.

    Args:
        training_length: The longest span of tokens that attention is meant to be trained on.
        attention_block_size: The number of tokens in a block; a token sees its own block and the one before. By
            default it is half of `training_length` or of `trained_length`, whichever is less, so that the model
            never meets a distance that it was not trained on.
        blockwise: `False` gives full causal attention, for comparisons.
        position_embedding_type: `"xpos"`, or the baselines `"rope"` and `"alibi"`.
        xpos_gamma: Sets the decay of the fastest-rotating pair of dimensions.
        xpos_scale_base: Tokens over which each pair decays by its factor. By default half of `training_length`.
        num_sink_tokens: Leading tokens of a document that stay visible to all of it; at most one block.
        global_layers: Indices of the layers that see their whole document, without positions. They learn to recall
            only if the model is trained with them. `xpos_hf.data.RecallCollator` makes that recall much stronger.
        global_head_dim: The size of a global layer's heads. By default, neighbouring heads are joined until it reaches
            128, as far as `num_key_value_heads` allows. The projections keep their shapes.
        global_key_shift: Whether a global layer finds each value by the key of the token before it. Such a layer
            always normalises its queries and keys, as with `qk_norm`.
        retention_layers: Indices of the layers that use retention instead of attention.
        qk_norm: Apply an RMSNorm to each head's query and key before the rotation, as Qwen3 does.
        lookback_keys: How many keys from before its two blocks a query may fetch, per head. The cache then grows.
        reread_tokens: How many tokens of passages `generate()` may retrieve from far back in a long prompt; at most
            one block. 0 is off, and `None` is the usual number for these blocks. If it is left out, only chats do so.
        prompt_format: Which tokens end lines, and which the chat template adds, so that retrieval finds the question.
        prompt_blocks: Prefill only this many of a prompt's last blocks, and the sinks. It is faster and not exact.
        chunked_loss: In training mode, compute the loss of `labels` without holding all logits, and return none.
        max_position_embeddings: Only a hint for outside tools. The model has no maximum length.
        trained_length: A copy of the model's buffer of that name: the longest sequence that it was trained on.
        attention_function: Written by `save_pretrained`: the name of a registered attention function that was in use.
        custom_classes: Written by `save_pretrained`: the subclasses that the model was built from.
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
        """The value that was given for a field that follows others; `None` if none was."""
        return vars(self).get(name)

    @property
    def attention_span(self) -> int:
        """`training_length`, or less if the model was only trained on shorter sequences."""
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
        """How many of a long prompt's last blocks go through the model."""
        return min(self.prompt_blocks or self.num_hidden_layers + 1, self.num_hidden_layers + 1)

    @property
    def keeps_every_key(self) -> bool:
        """Whether the cache grows with the text."""
        kinds = self.layer_kinds
        return bool(self.lookback_keys) or "global" in kinds or ("attention" in kinds and not self.blockwise)

    @property
    def usual_reread_tokens(self) -> int:
        """Half a block, up to 512 tokens; or 0 for a model that keeps every key, and so forgets nothing."""
        return 0 if self.keeps_every_key else min(_USUAL_REREAD_TOKENS, -(-self.attention_block_size // 2))

    @property
    def base_model_tp_plan(self) -> dict[str, str]:
        """How tensor parallelism splits the layers: as Qwen3's, and retention's gate too."""
        split = [f"self_attn.{name}_proj" for name in ("qkvg" if self.retention_layers else "qkv")]
        plan = dict.fromkeys([*split, "mlp.gate_proj", "mlp.up_proj"], "colwise")
        plan |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], "rowwise")
        if self.qk_norm or self.shifted_layers:
            plan |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], "replicated_with_grad_allreduce")
        return {f"layers.*.{name}": style for name, style in plan.items()}

    def attention_settings(self, block_size: int) -> dict[str, object]:
        """All that a layer's cached keys and the xPos factors depend on."""
        fields = vars(self)  # This runs at every decoding step, and reading a config's attributes is slow.
        settings = {name: getattr(self, name) if fields[name] is None else fields[name] for name in _ATTENTION_SETTINGS}
        settings["attention_block_size"] = block_size
        settings["rope_parameters"] = dict(fields["rope_parameters"])
        settings["retention_layers"] = set(fields["retention_layers"] or ())
        settings["lookback_keys"] = bool(fields["lookback_keys"])  # A cache serves any number above 0.
        if fields["global_layers"]:  # A saved cache names them only if it has some.
            settings["global_layers"] = set(fields["global_layers"])
            if self.global_key_shift or self.global_head_dim != self.head_dim:  # And these only if they matter.
                settings |= {"global_key_shift": self.global_key_shift, "global_head_dim": self.global_head_dim}
        return settings

    def reread_budget(self, asked: int | None = None) -> int:
        """`reread_tokens`, or the number that a call has `asked` for in its place, checked."""
        count = self.reread_tokens if asked is None else asked
        if type(count) is not int or not 0 <= count <= self.attention_block_size:
            raise refusal("reread_tokens", count, f"from 0 to attention_block_size ({self.attention_block_size})")
        if count and self.lookback_keys:
            raise refusal("reread_tokens", count, "0 with look-back, which needs the text that rereading leaves out")
        return count

    def check_values(self) -> None:
        """Refuse values that cannot work. The model calls this again, since overrides arrive after `__post_init__`."""
        check_config(self)

    def update_from_string(self, update_str: str) -> None:
        for name, _, _ in (pair.partition("=") for pair in update_str.split(",")):
            if not hasattr(self, name):
                raise ValueError(f"XPosConfig has no setting {name}.{nearest_setting(name, self.__dataclass_fields__)}")
        super().update_from_string(update_str)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Also saves the model's code, so that a new model can be built from the folder."""
        references, files = users_code({"AutoConfig": type(self)})
        self.auto_map = AUTO_MAP | getattr(self, "auto_map", {}) | {"AutoConfig": AUTO_MAP["AutoConfig"]} | references
        if not Path(save_directory).is_file():
            save_code(Path(save_directory), [*files, OUR_MODULE])
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoConfig") -> None:
        """Does nothing. Transformers would then copy the code itself, over any of the user's files."""

    def _validate_yarn_rope_parameters(self, *args: Any, **kwargs: Any) -> None:
        """The stock check warns unless `factor` follows from `max_position_embeddings`, which is only a hint here."""
