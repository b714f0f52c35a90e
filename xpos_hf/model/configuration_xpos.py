"""The model's configuration. Transformers saves this file by itself, so it imports no other of ours."""

import difflib
import importlib
import math
import re
import sys
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers

_VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])
TRANSFORMERS_IS_NEWER = _VERSION > (5, 27)
VERSION_ADVICE = (
    f"This xPos code works with Transformers 5.24 to 5.27, and has met {transformers.__version__}. Run `pip install "
    "'transformers>=5.24,<5.28'`. Or, for a newer Transformers, install the newest xpos-hf and import it before "
    "loading: it then takes the place of the code in a checkpoint."
)
if _VERSION < (5, 24):  # This is the first file that loading a checkpoint runs.
    raise ImportError(VERSION_ADVICE)

POSITION_SCHEMES = ("xpos", "rope", "alibi")

# The RoPE scalings whose frequencies do not depend on the input's length, with the parameters that each needs.
ROPE_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}

# What Transformers and its tools add to any config, and other models' names for our fields.
_GENERAL_KEYS = re.compile(
    r"_.*|.*_(token_id|config|version)|auto_map|model_type|is_causal|tokenizer_class|task_specific_params|pretraining_tp"
    r"|finetuning_task|(classifier|hidden)_dropout|token_classification_bias|tie_last_hidden_states|loss_type"
)
_ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_OTHER_NAMES = {
    "training_length": "n_ctx n_positions seq_len seq_length sequence_len max_seq_len context_length context_size",
    "training_length, or attention_block_size for the width of a block": "block_size",
    "attention_block_size": "sliding_window window_size",
    "global_layers or retention_layers": "layer_types",
    "global_layers": "nope_layers no_rope_layers full_attention_layers",
    "num_hidden_layers": "depth layers n_layer n_layers num_layers",
    "hidden_size": "width dim d_model n_embd embed_dim",
    "intermediate_size": "d_ff n_inner ffn_dim",
    "num_attention_heads": "heads n_head n_heads num_heads",
    "num_key_value_heads": "n_kv_head n_kv_heads num_kv_heads",
    "attention_dropout": "dropout attn_pdrop",
    "hidden_act": "activation activation_function",
    "rms_norm_eps": "norm_eps layer_norm_eps layer_norm_epsilon",
}
SYNONYMS = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}

AUTO_MAP = {
    "AutoConfig": "configuration_xpos.XPosConfig",
    "AutoModel": "modeling_xpos.XPosModel",
    **{
        f"AutoModelFor{head}": f"modeling_xpos.XPosFor{head}"
        for head in ("CausalLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")
    },
}

# Unless they are chosen, the first follow the second.
_DERIVED = ("num_key_value_heads", "head_dim", "attention_block_size", "xpos_scale_base", "reread_tokens")
_SOURCES = (
    *("hidden_size", "num_attention_heads", "training_length"),
    *("blockwise", "global_layers", "lookback_keys", "prompt_blocks"),
)

# docs/rereading.md has the measurements.
_USUAL_REREAD_TOKENS = 512

_ATTENTION_SETTINGS = (
    *("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "xpos_gamma", "xpos_scale_base"),
    *("position_embedding_type", "qk_norm", "blockwise", "attention_block_size", "num_sink_tokens"),
)


class XPosConfig(transformers.PreTrainedConfig):
    """Configuration of a Llama-shaped decoder with xPos and blockwise causal attention.

    Fields that are not listed mean what they mean in `LlamaConfig`.

    Args:
        training_length: The span that attention is trained on.
        attention_block_size: Width of a block; a token sees its own block and the one before. Defaults to half of
            `training_length`, so that no offset exceeds those seen in training. A new model that is trained on shorter
            rows lowers both.
        blockwise: `False` gives full causal attention, for comparisons.
        position_embedding_type: `"xpos"`, or the baselines `"rope"` and `"alibi"`.
        xpos_gamma: Sets the decay of the fastest-rotating pair of dimensions.
        xpos_scale_base: Tokens over which each pair decays by its factor. Defaults to half of `training_length`.
        num_sink_tokens: Leading tokens of a document that stay visible to all of it; at most one block.
        global_layers: Indices of the layers that see their whole document, without positions. They learn to recall
            only if the model is trained with them, on rows of several blocks.
        retention_layers: Indices of the layers that use retention instead of attention.
        qk_norm: Apply an RMSNorm to each head's query and key before the rotation, as Qwen3 does.
        lookback_keys: How many of the keys that the blocks have dropped a query may fetch, per head. Above 0, the
            cache keeps all keys.
        reread_tokens: How many tokens of far passages `generate()` may read again; at most one block. 0 is off,
            and `None` is the usual number for these blocks.
        prompt_format: Which tokens end lines, and which the chat template adds, so that rereading finds the question.
        prompt_blocks: Prefill only this many of a prompt's last blocks, and the sinks. It is faster and not exact. By
            default it is all that can matter: one more than there are layers.
        chunked_loss: In training mode, compute the loss of `labels` without holding all logits, and return none.
        max_position_embeddings: Only a hint for outside tools. The model has no maximum length.
        fitted_length: Kept by a new model that was trained on short rows: `training_length` as it was, and as it is.
        derived_settings: Kept by the config: the fields that nobody chose, with their values. They follow the fields
            that they derive from, until they are given another value.
    """

    model_type = "xpos"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    vocab_size: int = 32000
    hidden_size: int = 768
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_key_value_heads: int = None  # type: ignore[assignment]
    head_dim: int = None  # type: ignore[assignment]
    hidden_act: str = "silu"
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    rope_parameters: dict[str, Any] = None  # type: ignore[assignment]
    max_position_embeddings: int = 2**31 - 1

    training_length: int = 1024
    attention_block_size: int = None  # type: ignore[assignment]
    blockwise: bool = True
    position_embedding_type: str = "xpos"
    xpos_gamma: float = 0.4
    xpos_scale_base: float = None  # type: ignore[assignment]
    num_sink_tokens: int = 0
    global_layers: list[int] | None = None
    retention_layers: list[int] | None = None
    qk_norm: bool = False
    lookback_keys: int = 0
    prompt_blocks: int | None = None
    chunked_loss: bool = False
    reread_tokens: int = 0
    prompt_format: dict[str, str] | None = None
    fitted_length: list[int] | None = None
    derived_settings: dict[str, Any] | None = None  # Last, so that `__setattr__` lets the others be until it is set.

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_integers(1, "hidden_size", "num_attention_heads", "training_length")
        self._derive(self._unchosen_fields())
        for name in ("global_layers", "retention_layers"):
            if isinstance(getattr(self, name), tuple | range):
                setattr(self, name, list(getattr(self, name)))
        self._complete_rope_parameters(kwargs.pop("rope_scaling", None), kwargs.pop("rope_theta", None))
        self.check_values()
        super().__post_init__(**kwargs)
        self.check_values()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in (*_DERIVED, *_SOURCES) and "derived_settings" in vars(self):
            unchosen = {name} if value is None and name in _DERIVED else set()
            self._derive((self.derived_settings or {}).keys() - {name} | unchosen)

    @property
    def base_model_tp_plan(self) -> dict[str, str]:
        """Qwen3's plan for tensor parallelism, and retention's gate."""
        split = [f"self_attn.{name}_proj" for name in ("qkvg" if self.retention_layers else "qkv")]
        plan = dict.fromkeys([*split, "mlp.gate_proj", "mlp.up_proj"], "colwise")
        plan |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], "rowwise")
        plan |= {f"self_attn.{name}_norm": "replicated_with_grad_allreduce" for name in "qk" if self.qk_norm}
        return {f"layers.*.{name}": style for name, style in plan.items()}

    @property
    def prefill_blocks(self) -> int:
        """How many of a long prompt's blocks go through the model, up to that of the first output."""
        return min(self.prompt_blocks or sys.maxsize, self.num_hidden_layers + 1)

    @property
    def keeps_every_key(self) -> bool:
        """Whether the cache grows with the text."""
        return bool(self.lookback_keys or self.global_layers or not (self.blockwise or self._is_all_retention()))

    @property
    def usual_reread_tokens(self) -> int:
        """0 for a model that keeps every key, and so forgets nothing."""
        if self.keeps_every_key:
            return 0
        return min(_USUAL_REREAD_TOKENS, -(-self.attention_block_size // 2))

    def layer_kind(self, index: int) -> str:
        """`"global"`, `"retention"` or `"attention"`."""
        if index in (self.global_layers or ()):
            return "global"
        return "retention" if index in (self.retention_layers or ()) else "attention"

    def is_derived(self, name: str) -> bool:
        return name in (self.derived_settings or ())

    def settle(self, *names: str) -> None:
        """Keep these fields as they are, since weights depend on them."""
        derived = self.derived_settings or {}
        self.derived_settings = {name: value for name, value in derived.items() if name not in names}

    def update_from_string(self, update_str: str) -> None:
        for name, _, _ in (pair.partition("=") for pair in update_str.split(",")):
            if not hasattr(self, name):
                raise ValueError(f"XPosConfig has no setting {name}.{_hint(name, self.__dataclass_fields__)}")
        super().update_from_string(update_str)

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """With the model's code, so that a new model can be built from the folder."""
        if (saving := _saving_module()) and not Path(save_directory).is_file():
            saving.save_code(Path(save_directory))
        self.auto_map = AUTO_MAP | getattr(self, "auto_map", {})
        super().save_pretrained(save_directory, *args, **kwargs)

    def attention_settings(self) -> dict[str, Any]:
        """All that a layer's cached keys and the position encoding depend on."""
        fields = vars(self)
        nested = {"retention_layers": set(self.retention_layers or ()), "rope_parameters": dict(self.rope_parameters)}
        if self.global_layers:  # A saved cache names them only if it has some.
            nested["global_layers"] = set(self.global_layers)
        looks_back = {"lookback_keys": bool(fields.get("lookback_keys"))}  # A cache serves any k above 0.
        return {name: fields.get(name) for name in _ATTENTION_SETTINGS} | nested | looks_back

    def reread_budget(self, asked: int | None = None) -> int:
        """`reread_tokens`, or the number that a call has `asked` for in its place, checked."""
        count = self.reread_tokens if asked is None else asked
        if type(count) is not int or not 0 <= count <= self.attention_block_size:
            raise _refusal("reread_tokens", count, f"from 0 to attention_block_size ({self.attention_block_size})")
        if count and self.lookback_keys:
            raise _refusal("reread_tokens", count, "0 with look-back, which needs the text that rereading leaves out")
        return count

    def check_values(self) -> None:
        """Refuse values that cannot work. The model calls this again, since overrides arrive after `__post_init__`."""
        self._check_integers(1, "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
        self._check_integers(1, "num_attention_heads", "num_key_value_heads", "training_length", "attention_block_size")
        self._check_integers(0, "num_sink_tokens", "lookback_keys")
        self.reread_budget()
        if self.is_derived("head_dim") and self.hidden_size % self.num_attention_heads:
            raise _refusal("hidden_size", self.hidden_size, "a multiple of num_attention_heads, or head_dim be given")
        if self.prompt_blocks is not None:
            self._check_integers(2, "prompt_blocks")
            if self.lookback_keys or self.global_layers or self.retention_layers or not self.blockwise:
                allowed = "None with look-back, global layers, retention or full attention, which use the whole prompt"
                raise _refusal("prompt_blocks", self.prompt_blocks, allowed)
        for name in ("xpos_gamma", "xpos_scale_base", "rms_norm_eps", "initializer_range"):
            _check_positive(name, getattr(self, name))
        for name in ("blockwise", "qk_norm", "chunked_loss", "attention_bias", "mlp_bias", "tie_word_embeddings"):
            if not isinstance(getattr(self, name), bool):
                raise _refusal(name, getattr(self, name), "True or False")
        check_choice("position_embedding_type", self.position_embedding_type, POSITION_SCHEMES)

        if not (isinstance(self.attention_dropout, int | float) and 0 <= self.attention_dropout < 1):
            raise _refusal("attention_dropout", self.attention_dropout, "at least 0 and below 1")
        if self.head_dim % 2:
            raise _refusal("head_dim", self.head_dim, "even (by default it is hidden_size / num_attention_heads)")
        if self.num_attention_heads % self.num_key_value_heads:
            allowed = f"a divisor of num_attention_heads ({self.num_attention_heads})"
            raise _refusal("num_key_value_heads", self.num_key_value_heads, allowed)
        if self.num_sink_tokens > self.attention_block_size:
            allowed = f"from 0 to attention_block_size ({self.attention_block_size})"
            raise _refusal("num_sink_tokens", self.num_sink_tokens, allowed)
        if self.lookback_keys and not self.blockwise:
            raise _refusal("lookback_keys", self.lookback_keys, "0 with blockwise=False, which drops no keys")
        self._check_layers()
        self._complete_rope_parameters()
        rope = self.rope_parameters
        check_choice("rope_parameters['rope_type']", rope["rope_type"], ROPE_SCALINGS)
        for name in ("rope_theta", *ROPE_SCALINGS[rope["rope_type"]]):
            _check_positive(f"rope_parameters['{name}']", rope.get(name))
        if rope.get("partial_rotary_factor", 1) != 1:
            raise _refusal("rope_parameters['partial_rotary_factor']", rope["partial_rotary_factor"], "1")
        self.check_decay_fits(torch.float32)

        if type(self).__module__ == __name__:  # A subclass may have attributes of its own.
            _warn_of_unknown([key for key in vars(self) if not _GENERAL_KEYS.fullmatch(key)], self.__dataclass_fields__)
        if rope["rope_type"] != "yarn":  # Which has many optional parameters.
            _warn_of_unknown(rope, [*_ROPE_KEYS, *ROPE_SCALINGS[rope["rope_type"]]])

    def check_decay_fits(self, dtype: torch.dtype) -> None:
        """Keys grow by up to ζ_0^(-B/s) within a block; leave the other half of the exponent's range to the data."""
        if self.position_embedding_type != "xpos":
            return
        growth = math.log1p(1 / self.xpos_gamma) * self.attention_block_size
        smallest = growth / (math.log(torch.finfo(dtype).max) / 2)
        if self.xpos_scale_base < smallest:
            allowed = f"at least {smallest:.4g} for blocks of {self.attention_block_size} in {dtype}, or keys overflow"
            raise _refusal("xpos_scale_base", self.xpos_scale_base, allowed)

    def _get_files_timestamps(self, working_dir: Any) -> dict[str, float]:
        times = super()._get_files_timestamps(working_dir)
        saving = _saving_module()
        return saving.without_code(times, Path(working_dir)) if saving else times

    def _is_all_retention(self) -> bool:
        return len(set(self.retention_layers or ())) == self.num_hidden_layers

    def _unchosen_fields(self) -> set[str]:
        recorded = self.derived_settings
        if recorded is None:
            recorded = {"reread_tokens": 0}
            if self.transformers_version:  # A file without the record says only by its value that nobody chose it.
                recorded["attention_block_size"] = self.training_length // 2
        return {name for name in _DERIVED if getattr(self, name) in (None, recorded.get(name))}

    def _derive(self, names: Collection[str]) -> None:
        """Values that cannot work are left for `check_values`."""
        fields = self.__dict__
        sizes = self.hidden_size, self.num_attention_heads, self.training_length
        if all(type(size) is int and size > 0 for size in sizes):
            defaults = {
                "num_key_value_heads": self.num_attention_heads,
                "head_dim": self.hidden_size // self.num_attention_heads,
                "attention_block_size": self.training_length // 2,
                "xpos_scale_base": self.training_length // 2,
            }
            fields.update({name: default for name, default in defaults.items() if name in names})
        if "reread_tokens" in names and self.reread_tokens != 0 and type(self.attention_block_size) is int:
            fields["reread_tokens"] = 0 if self.prompt_blocks else self.usual_reread_tokens
        fields["derived_settings"] = {name: fields[name] for name in _DERIVED if name in names}

    def _check_layers(self) -> None:
        valid = range(self.num_hidden_layers)
        for name in ("global_layers", "retention_layers"):
            layers = [] if getattr(self, name) is None else getattr(self, name)
            if not isinstance(layers, list | tuple) or not all(type(x) is int and x in valid for x in layers):
                raise _refusal(name, layers, f"a list of layer indices from 0 to {valid[-1]}")
        if set(self.global_layers or ()) & set(self.retention_layers or ()):
            raise _refusal("global_layers", self.global_layers, f"none of retention_layers ({self.retention_layers})")
        if self.global_layers and self.lookback_keys:
            raise _refusal("lookback_keys", self.lookback_keys, "0 with global_layers, which see all keys already")

    def _check_integers(self, minimum: int, *names: str) -> None:
        for name in names:
            if type(value := getattr(self, name)) is not int or value < minimum:
                raise _refusal(name, value, f"an integer of at least {minimum}")

    def _complete_rope_parameters(self, scaling: Any = None, theta: float | None = None) -> None:
        given = scaling or self.rope_parameters or {}
        if not isinstance(given, dict):
            raise _refusal("rope_parameters", given, "a dictionary such as {'rope_theta': 10000.0}")
        defaults = {"rope_type": given.get("type", "default"), "rope_theta": 10000.0 if theta is None else theta}
        self.rope_parameters = defaults | given

    def _validate_yarn_rope_parameters(self, *args: Any, **kwargs: Any) -> None:
        """The stock check warns unless `factor` follows from `max_position_embeddings`, which is only a hint here."""


def _saving_module() -> Any:
    """A config that was loaded as remote code, and never built a model, has none beside it."""
    return importlib.import_module(".saving", __package__) if Path(__file__).with_name("saving.py").exists() else None


def _warn_of_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in (name for name in names if name not in known):
        warnings.warn(f"XPosConfig ignores the setting {name}.{_hint(name, known)}", stacklevel=1)


def _hint(name: str, known: Collection[str]) -> str:
    nearest = [SYNONYMS[name]] if name in SYNONYMS else difflib.get_close_matches(name, known, n=1)
    return "".join(f" The nearest known one is {field}." for field in nearest)


def _check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _refusal(name, value, "a number above 0")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise _refusal(name, value, "one of " + ", ".join(map(repr, choices)))


def _refusal(name: str, value: Any, allowed: str) -> ValueError:
    return ValueError(f"{name} must be {allowed}; got {value!r}.")


XPosConfig.register_for_auto_class()

# `transformers serve` reads the config, and then looks for the model's class by name among Transformers' own.
if _server := getattr(sys.modules.get("transformers.cli.serving.model_manager"), "transformers", None):
    _server.XPosForCausalLM = _server.AutoModelForCausalLM
