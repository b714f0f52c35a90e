"""Copying a pretrained checkpoint's weights into the names and shapes of `XPosForCausalLM`."""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from rich.filesize import decimal
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import InputError
from ..model.modeling_xpos import XPosForCausalLM
from ..support.model_files import WEIGHTS, WEIGHTS_INDEX, is_index, weight_files

logger = logging.getLogger(__name__)

# Phi-3 stacks these projections in one matrix.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def copy_weights(
    source: Path, folder: Path, model: XPosForCausalLM, zero_biases: bool, dtype: torch.dtype | None
) -> None:
    """Copy the weights one memory-mapped file at a time, so that at most one copy of them is ever in memory."""
    names = [name for name in weight_files(source) if not is_index(name)]
    if not names or not names[0].endswith(".safetensors"):
        raise InputError("The model has no safetensors weights. Load it, and save it again with save_pretrained.")
    shapes = {name: tuple(weight.shape) for name, weight in model.state_dict().items()}
    tied = {"lm_head.weight", "model.embed_tokens.weight"} if model.config.tie_word_embeddings else set()

    placed: dict[str, str] = {}
    size = 0
    for number, name in enumerate(names, start=1):
        logger.info("Writing weights file %d of %d (%s).", number, len(names), decimal((source / name).stat().st_size))
        with safe_open(source / name, framework="pt") as file:
            # Old checkpoints hold RoPE's frequencies, which are no weights.
            weights = {key: file.get_tensor(key) for key in file.keys() if not key.endswith(".inv_freq")}  # noqa: SIM118
            weights = dict(part for item in weights.items() for part in _unfused(*item, shapes))
            for key, weight in list(weights.items()):
                if shapes.get(key) != tuple(weight.shape):
                    raise InputError(
                        f"The weight {key}, of shape {tuple(weight.shape)}, has no place in the model. Check that "
                        "config.json belongs to these weights."
                    )
                weights[key] = weight = weight.to(dtype or weight.dtype)
                if zero_biases and key.endswith("o_proj.weight"):  # Qwen2 has biases on all projections but this.
                    weights[re.sub("weight$", "bias", key)] = weight.new_zeros(len(weight))
            target = WEIGHTS if len(names) == 1 else f"model-{number:05}-of-{len(names):05}.safetensors"
            save_file(weights, folder / target, metadata={"format": "pt"})
            placed |= dict.fromkeys(weights, target)
            size += sum(weight.nbytes for weight in weights.values())
            del weights

    if missing := sorted(shapes.keys() - placed.keys() - (tied if tied & placed.keys() else set())):
        raise InputError(f"The checkpoint lacks {len(missing)} weight(s), such as {missing[0]}.")
    if len(names) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": placed}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _unfused(key: str, weight: Tensor, shapes: dict[str, tuple[int, ...]]) -> Iterable[tuple[str, Tensor]]:
    """Split a fused projection into its parts. A weight that is not fused, or has the wrong shape, is not split."""
    names = [key.replace(fused, part) for fused, parts in _FUSED.items() if f".{fused}." in key for part in parts]
    rows = [shapes[name][0] for name in names if name in shapes]
    if not rows or sum(rows) != len(weight):
        return [(key, weight)]
    return zip(names, weight.split(rows), strict=True)
