"""The model that is checked: a user's kind of attention, in a size that float64 on a CPU can follow."""

import copy
from typing import Any

import torch

from ..model.configuration_xpos import XPosConfig
from ..model.modeling_xpos import XPosForCausalLM

VOCABULARY = 512

# Two such blocks make a mask whose width some kernels get wrong.
_DEFAULT = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "training_length": 192}
_WIDTH = 128
_LARGEST_BLOCK = 160


def probe_config(given: Any = None) -> XPosConfig:
    """Fewer heads and layers, and smaller blocks with the same decay over each."""
    config = XPosConfig(**_DEFAULT, num_sink_tokens=4, qk_norm=True) if given is None else copy.deepcopy(given)
    config.update({"head_dim": config.head_dim, "num_key_value_heads": config.num_key_value_heads})  # They stay.
    size = min(config.attention_block_size, _LARGEST_BLOCK)
    config.xpos_scale_base *= size / config.attention_block_size
    config.num_sink_tokens = min(config.num_sink_tokens, size)
    config.attention_block_size = size

    groups = min(config.num_attention_heads // config.num_key_value_heads, 4)
    config.num_key_value_heads = min(config.num_key_value_heads, 2)
    config.num_attention_heads = config.num_key_value_heads * groups
    present = config.layer_kinds
    kinds = [kind for kind in ("retention", "global", "attention") if kind in present]
    kinds *= 2 if len(kinds) == 1 else 1
    config.global_layers = [index for index, kind in enumerate(kinds) if kind == "global"] or None
    config.retention_layers = [index for index, kind in enumerate(kinds) if kind == "retention"] or None
    if config.retention_layers:
        config.rms_norm_eps = 0.25  # A head's norm would blow up the rounding of an output that is nearly 0.
    if config.lookback_keys:
        config.lookback_keys = 4 * size  # All of them, since rounding could change which few are the best.

    config.update({"num_hidden_layers": len(kinds), "hidden_size": _WIDTH, "intermediate_size": 2 * _WIDTH})
    config.update({"vocab_size": VOCABULARY, "pad_token_id": None, "tie_word_embeddings": False})
    config.update({"reread_tokens": 0, "prompt_blocks": None, "attention_dropout": 0.0})
    return config


def probe_model(config: XPosConfig, implementation: str) -> Any:
    """In fp32, with weights that 16 bits hold exactly. They make attention sharp, so that a wrong key shows."""
    model = XPosForCausalLM(copy.deepcopy(config)).eval()
    generator = torch.Generator().manual_seed(0)
    model.set_attn_implementation(implementation)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            scale = 1 if "embed_tokens" in name else weight.shape[-1] ** -0.5
            weight.copy_(((noise * scale + ("norm" in name)) * 128).round() / 128)
    return model
