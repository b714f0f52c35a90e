"""Validation of `XPosConfig`: errors for settings that cannot work, and warnings for those that have no effect."""

import difflib
import math
import re
import warnings
from collections.abc import Collection

import torch

from .compat import PreTrainedConfig

POSITION_SCHEMES = ("xpos", "rope", "alibi")

# The RoPE scalings whose frequencies do not depend on the input's length, with the parameters that each needs.
ROPE_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")

# Keys that Transformers and its tools may add to any config. They cause no warning.
_GENERAL_KEYS = re.compile(
    r"_.*|.*_(token_id|config|version)|auto_map|model_type|is_causal|tokenizer_class|task_specific_params|pretraining_tp"
    r"|finetuning_task|(classifier|hidden)_dropout|token_classification_bias|tie_last_hidden_states|loss_type"
)

# The names that other models use for our fields, so that a warning can suggest the right one.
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


def check_config(config: PreTrainedConfig) -> None:
    _check_sizes(config)
    _check_layers(config)
    _check_positions(config)
    config.reread_budget()
    # A subclass or an attention function may have settings of its own.
    if type(config).__name__ == "XPosConfig" and not config.custom_classes and not config.attention_function:
        _warn_of_unknown([key for key in vars(config) if not _GENERAL_KEYS.fullmatch(key)], config.__dataclass_fields__)


def _check_sizes(config: PreTrainedConfig) -> None:
    _check_integers(config, 1, "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "training_length")
    _check_integers(config, 1, "num_attention_heads", "num_key_value_heads", "head_dim", "attention_block_size")
    _check_integers(config, 0, "num_sink_tokens", "lookback_keys")
    for name in ("xpos_gamma", "xpos_scale_base", "rms_norm_eps", "initializer_range"):
        _check_positive(name, getattr(config, name))
    for name in ("blockwise", "qk_norm", "chunked_loss", "attention_bias", "mlp_bias", "tie_word_embeddings"):
        _check_boolean(name, getattr(config, name))
    heads = config.num_attention_heads
    if config.stated("head_dim") is None and config.hidden_size % heads:
        raise refusal("hidden_size", config.hidden_size, "a multiple of num_attention_heads, unless head_dim is set")
    if config.head_dim % 2:
        raise refusal("head_dim", config.head_dim, "even (by default it is hidden_size / num_attention_heads)")
    if heads % config.num_key_value_heads:
        raise refusal("num_key_value_heads", config.num_key_value_heads, f"a divisor of num_attention_heads ({heads})")
    if config.num_sink_tokens > (size := config.attention_block_size):
        raise refusal("num_sink_tokens", config.num_sink_tokens, f"from 0 to attention_block_size ({size})")
    if not (isinstance(config.attention_dropout, int | float) and 0 <= config.attention_dropout < 1):
        raise refusal("attention_dropout", config.attention_dropout, "at least 0 and below 1")


def _check_layers(config: PreTrainedConfig) -> None:
    valid = range(config.num_hidden_layers)
    for name in ("global_layers", "retention_layers"):
        layers = [] if getattr(config, name) is None else getattr(config, name)
        if not isinstance(layers, list | tuple) or not all(type(x) is int and x in valid for x in layers):
            raise refusal(name, layers, f"a list of layer indices from 0 to {valid[-1]}")
    if set(config.global_layers or ()) & set(config.retention_layers or ()):
        raise refusal("global_layers", config.global_layers, f"none of retention_layers ({config.retention_layers})")
    _check_boolean("global_key_shift", config.global_key_shift)
    _check_integers(config, 1, "global_head_dim")
    key_width = config.num_key_value_heads * config.head_dim
    if config.global_layers and key_width % config.global_head_dim:
        allowed = f"a divisor of num_key_value_heads × head_dim ({key_width})"
        raise refusal("global_head_dim", config.global_head_dim, allowed)
    if config.lookback_keys and config.global_layers:
        raise refusal("lookback_keys", config.lookback_keys, "0 with global_layers, which see all keys already")
    if config.lookback_keys and not config.blockwise:
        raise refusal("lookback_keys", config.lookback_keys, "0 with blockwise=False, which drops no keys")
    if config.prompt_blocks is not None:
        _check_integers(config, 2, "prompt_blocks")
        if config.keeps_every_key or config.retention_layers:
            allowed = "None with look-back, global layers, retention or full attention, which use the whole prompt"
            raise refusal("prompt_blocks", config.prompt_blocks, allowed)


def _check_positions(config: PreTrainedConfig) -> None:
    rope = config.rope_parameters
    check_choice("position_embedding_type", config.position_embedding_type, POSITION_SCHEMES)
    check_choice("rope_parameters['rope_type']", rope["rope_type"], ROPE_SCALINGS)
    for name in ("rope_theta", *ROPE_SCALINGS[rope["rope_type"]]):
        _check_positive(f"rope_parameters['{name}']", rope.get(name))
    if rope.get("partial_rotary_factor", 1) != 1:
        raise refusal("rope_parameters['partial_rotary_factor']", rope["partial_rotary_factor"], "1")
    if rope["rope_type"] != "yarn":  # YaRN has many optional parameters.
        _warn_of_unknown(rope, [*_ROPE_KEYS, *ROPE_SCALINGS[rope["rope_type"]]])
    check_decay_fits(config, torch.float32, config.attention_block_size)


def check_decay_fits(config: PreTrainedConfig, dtype: torch.dtype, block_size: int) -> None:
    """Raise a `ValueError` if the xPos factors could overflow `dtype`.

    Within a block of B tokens, xPos multiplies a key by up to ζ_0^(-B/s). That factor may use at most half of the
    dtype's exponent range.
    """
    if config.position_embedding_type != "xpos":
        return
    smallest = math.log1p(1 / config.xpos_gamma) * block_size / (math.log(torch.finfo(dtype).max) / 2)
    if config.xpos_scale_base < smallest:
        allowed = f"at least {smallest:.4g} for blocks of {block_size} tokens, or the keys would overflow {dtype}"
        raise refusal("xpos_scale_base", config.xpos_scale_base, allowed)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise refusal(name, value, "one of " + ", ".join(map(repr, choices)))


def _check_integers(config: PreTrainedConfig, minimum: int, *names: str) -> None:
    for name in names:
        if type(value := getattr(config, name)) is not int or value < minimum:
            raise refusal(name, value, f"an integer of at least {minimum}")


def _check_boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise refusal(name, value, "True or False")


def _check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise refusal(name, value, "a number above 0")


def refusal(name: str, value: object, allowed: str) -> ValueError:
    return ValueError(f"{name} must be {allowed}; got {value!r}.")


def _warn_of_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in (name for name in names if name not in known):
        message = f"XPosConfig keeps the setting {name}, but the built-in model does not use it."
        warnings.warn(message + nearest_setting(name, known), stacklevel=1)


def nearest_setting(name: str, known: Collection[str]) -> str:
    """Return a sentence that suggests the setting that was probably meant, or an empty string."""
    nearest = [SYNONYMS[name]] if name in SYNONYMS else difflib.get_close_matches(name, known, n=1)
    return "".join(f" The nearest known one is {field}." for field in nearest)
