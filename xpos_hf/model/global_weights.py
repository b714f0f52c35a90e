"""Initializing the weights of a global layer with shifted keys, and detecting weights trained with another setting.

Their names and shapes can be the same as in a layer that does not shift its keys, so the wrong ones would load without
a complaint. That is why such a layer saves a marker with its weights: the buffer `key_shift`, which is never read.
"""

from collections.abc import Collection

import torch
from torch import nn

from .configuration_xpos import XPosConfig

MARKER = "self_attn.key_shift"


@torch.no_grad()
def start_queries_as_keys(query: nn.Linear, key: nn.Linear, head_dim: int) -> None:
    """Copy each key head's projection to its query heads. From the first step, a query then finds tokens like its own.

    Weights that were loaded, or that are sharded, stay as they are.
    """
    weight = query.weight
    if type(weight) is nn.Parameter and weight.ndim == 2 and not getattr(weight, "_is_hf_initialized", False):
        key_heads = key.weight.unflatten(0, (-1, head_dim))
        weight.copy_(key_heads.repeat_interleave(len(weight) // len(key.weight), dim=0).flatten(0, 1))


def refuse_other_weights(config: XPosConfig, missing: Collection[str], unexpected: Collection[str]) -> None:
    """Raise a `ValueError` if the weights and the model disagree on which layers shift their keys.

    `missing` names the tensors that the model has and the weights lack, and `unexpected` those that only the weights
    have.
    """
    if any(name.endswith(MARKER) for name in missing):
        raise ValueError(
            "These weights were not trained with shifted keys in their global layers, which is the default for a new "
            f"model. To load them, set global_key_shift=False and global_head_dim={config.head_dim} in the config."
        )
    if any(name.endswith(MARKER) for name in unexpected):
        raise ValueError(
            "These weights were trained with shifted keys in a global layer, which this model does not have there. Use "
            "the global_layers and global_head_dim that they were trained with, and global_key_shift=True."
        )


def check_state_dict(config: XPosConfig, names: Collection[str], prefix: str) -> None:
    """Check the markers before any `load_state_dict`. Partial weights, such as a shard or an adapter, pass."""
    landmarks = "embed_tokens.weight", "layers.0.input_layernorm.weight", "norm.weight"
    if not all(prefix + name in names for name in landmarks):
        return
    given = {name for name in names if name.endswith(MARKER) and name.startswith(f"{prefix}layers.")}
    needed = {f"{prefix}layers.{index}.{MARKER}" for index in config.shifted_layers}
    refuse_other_weights(config, needed - given, given - needed)
