"""The random models that `xpos-hf check` tests, and what is measured on them. They are small enough for a CPU."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from ..model.attention_kernels import without_autocast
from ..model.configuration_xpos import XPosConfig
from ..model.modeling_xpos import XPosForCausalLM

VOCABULARY = 512

# Two such blocks make a mask whose width some kernels get wrong.
_DEFAULT = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "training_length": 192}
_WIDTH = 128
_LARGEST_BLOCK = 160


def probe_config(given: Any = None) -> XPosConfig:
    """Return a config with the `given` one's kind of attention, but fewer heads and layers, and smaller blocks."""
    if given is None:
        given = XPosConfig(**_DEFAULT, num_hidden_layers=2, global_layers=[0], num_sink_tokens=4, qk_norm=True)
    kinds = [kind for kind in ("retention", "global", "attention") if kind in given.layer_kinds]
    config = with_layers(given, kinds * 2 if len(kinds) == 1 else kinds, VOCABULARY)
    config.update({"head_dim": config.head_dim, "num_key_value_heads": config.num_key_value_heads})  # They stay.
    resize_blocks(config, min(config.attention_block_size, _LARGEST_BLOCK))

    groups = min(config.num_attention_heads // config.num_key_value_heads, 4)
    config.global_head_dim = config.global_head_dim if config.global_layers else config.head_dim  # It stays too.
    fewest = math.lcm(config.global_head_dim, config.head_dim) // config.head_dim
    config.num_key_value_heads = min(config.num_key_value_heads, max(fewest, 2))
    config.num_attention_heads = config.num_key_value_heads * groups
    if config.retention_layers:
        config.rms_norm_eps = 0.25  # A head's norm would blow up the rounding of an output that is nearly 0.
    if config.lookback_keys:
        config.lookback_keys = 4 * config.attention_block_size  # All, since rounding could change which are the best.

    config.update({"hidden_size": _WIDTH, "intermediate_size": 2 * _WIDTH})
    config.update({"reread_tokens": 0, "prompt_blocks": None, "attention_dropout": 0.0})
    return config


def with_layers(given: Any, kinds: list[str], vocab_size: int) -> XPosConfig:
    """A copy of the config, with layers of these kinds and a small vocabulary."""
    config: XPosConfig = copy.deepcopy(given)
    config.attention_block_size = given.attention_block_size  # A new model has no trained length for it to follow.
    config.global_layers = [index for index, kind in enumerate(kinds) if kind == "global"] or None
    config.retention_layers = [index for index, kind in enumerate(kinds) if kind == "retention"] or None
    config.update({"num_hidden_layers": len(kinds), "vocab_size": vocab_size, "tie_word_embeddings": False})
    config.update(dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]))
    return config


def resize_blocks(config: XPosConfig, size: int) -> None:
    """Change the block size, and the scale base with it, so that the decay over one block stays the same."""
    config.xpos_scale_base *= size / config.attention_block_size
    config.num_sink_tokens = min(config.num_sink_tokens, size)
    config.attention_block_size = size


def probe_model(config: XPosConfig, implementation: str) -> Any:
    """Build a random fp32 model whose weights are exact in 16 bits, and sharp enough to expose a wrong key."""
    model = XPosForCausalLM(copy.deepcopy(config)).eval()
    generator = torch.Generator().manual_seed(0)
    model.set_attn_implementation(implementation)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            scale = 1 if "embed_tokens" in name else weight.shape[-1] ** -0.5
            gain = 2 if "q_norm" in name else 1  # Normalised queries would attend too evenly.
            weight.copy_(((noise * scale + ("norm" in name)) * 128).round() / 128 * gain)
    return model


@torch.enable_grad()
def loss_and_gradients(model: Any, ids: Tensor, positions: Tensor | None) -> dict[str, Tensor]:
    """Return one training step's loss and gradients, moved to the CPU, under the names that messages use."""
    loss = model(ids, position_ids=positions, labels=ids, use_cache=False, chunked_loss=True).loss
    return {"the loss": loss.detach().cpu()} | gradients_of(model, loss)


def gradients_of(model: Any, loss: Tensor) -> dict[str, Tensor]:
    """Return each weight matrix's gradient. As in Trainer, this runs outside autocast, on a loss scaled up for fp16."""
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    with without_autocast(loss):
        gradients = torch.autograd.grad(loss * 256, list(matrices.values()))
    return {f"the gradient of {name}": gradient.cpu() for name, gradient in zip(matrices, gradients, strict=True)}


def relative_error(actual: Tensor, exact: Tensor) -> Tensor:
    """Return the norm of the difference over the norm of `exact`. The result is NaN if any element is."""
    return (actual.double() - exact).norm() / exact.double().norm()
