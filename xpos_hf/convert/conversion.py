"""Giving a pretrained Llama, Mistral or Qwen2 model xPos and blockwise attention."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers import GenerationConfig

from ..configuration_xpos import XPosConfig
from ..errors import InputError, first_line
from ..hub import cards
from ..modeling_xpos import XPosForCausalLM
from ..saving import save_code
from ..support.folders import LEGAL_FILES, all_or_nothing, copy_legal_files, require_unused
from ..support.loading import StrPath, load_config, load_tokenizer

logger = logging.getLogger(__name__)

_FAMILIES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM", "qwen2": "Qwen2ForCausalLM"}
_SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "initializer_range", "rms_norm_eps", "attention_bias"),
    *("attention_dropout", "mlp_bias", "tie_word_embeddings", "dtype"),
)
_TOKEN_FIELDS = ("pad_token_id", "bos_token_id", "eos_token_id")
_INDEX = "model.safetensors.index.json"


def convert(
    source: StrPath,
    output: StrPath,
    *,
    block_size: int | None = None,
    num_sink_tokens: int | None = None,
    scale_base: float | None = None,
    decay: bool = True,
) -> XPosConfig:
    """Write a checkpoint with the source's weights, tokenizer and generation settings to `output`.

    Args:
        source: A folder or a Hub name.
        block_size: By default 1024, or half the source's context or window if that is less.
        num_sink_tokens: By default 4. Pretrained models park attention on their first tokens, and fail without them.
        scale_base: By default the block size.
        decay: `False` keeps pure RoPE.
    """
    source, output = str(source), Path(output)
    require_unused(output)
    original = load_config(source)
    config = _converted_config(source, original, block_size, num_sink_tokens, scale_base, decay)
    files = _fetch(source)

    with torch.device("meta"):
        model = XPosForCausalLM(config)
    with all_or_nothing(output) as folder:
        try:
            _copy_weights(files, folder, model, zero_biases=original.model_type == "qwen2")
            _copy_settings(source, files, folder, config)
        except (SafetensorError, FileNotFoundError, json.JSONDecodeError, UnicodeError) as error:
            raise InputError(f"The files in {source} are damaged or incomplete: {first_line(error)}") from error
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
        save_code(folder)
        cards.write_conversion_card(folder, output.resolve().name, config, source, model.num_parameters())
    return config


def _converted_config(
    source: str, original: Any, block_size: int | None, sinks: int | None, scale_base: float | None, decay: bool
) -> XPosConfig:
    architecture = (original.architectures or [_FAMILIES.get(original.model_type)])[0]
    if original.model_type not in _FAMILIES or architecture != _FAMILIES[original.model_type]:
        found = f"{original.model_type} model ({architecture})" if architecture else f"{original.model_type} model"
        raise InputError(f"{source} is a {found}. Only {', '.join(_FAMILIES.values())} can be converted.")
    if getattr(original, "quantization_config", None):
        raise InputError(f"{source} is quantized. Convert the model that it was made from.")

    span = min(original.max_position_embeddings, getattr(original, "sliding_window", None) or 2**31)
    block_size = min(1024, span // 2) if block_size is None else block_size
    if 2 * block_size > span:
        logger.warning("Blocks of %d reach past the %d tokens that %s was trained to see.", block_size, span, source)
    rope = dict(original.rope_parameters)
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:  # It would follow from our unlimited length.
        rope["factor"] = original.max_position_embeddings / rope["original_max_position_embeddings"]

    fields = {name: getattr(original, name) for name in _SHARED_FIELDS if getattr(original, name, None) is not None}
    fields |= {name: getattr(original, name, None) for name in _TOKEN_FIELDS}
    fields["attention_bias"] = original.model_type == "qwen2" or fields.get("attention_bias", False)
    try:
        if block_size < 1:
            raise ValueError(f"The block size must be at least 1; got {block_size}.")
        config = XPosConfig(
            **fields,
            rope_parameters=rope,
            training_length=2 * block_size,
            position_embedding_type="xpos" if decay else "rope",
            xpos_scale_base=block_size if scale_base is None else scale_base,
            num_sink_tokens=min(4, block_size) if sinks is None else sinks,
        )
        config.check_decay_fits(config.dtype or torch.float32)
    except ValueError as error:
        raise InputError(f"Cannot convert {source}: {error}") from None
    return config


def _fetch(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    try:
        return Path(snapshot_download(source, allow_patterns=["model*.safetensors", "*.json", *LEGAL_FILES]))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot download {source}: {first_line(error)}") from error


def _copy_weights(source: Path, folder: Path, model: XPosForCausalLM, zero_biases: bool) -> None:
    """A file at a time, from a memory map, so that at most one copy of the weights is ever in memory."""
    if (source / "model.safetensors").is_file():
        names = ["model.safetensors"]
    elif (source / _INDEX).is_file():
        names = sorted(set(json.loads((source / _INDEX).read_text(encoding="utf-8-sig"))["weight_map"].values()))
    else:
        raise InputError("The model has no safetensors weights. Load it and save_pretrained it first.")
    shapes = {name: tuple(weight.shape) for name, weight in model.state_dict().items()}
    tied = {"lm_head.weight", "model.embed_tokens.weight"} if model.config.tie_word_embeddings else set()

    placed: dict[str, str] = {}
    size = 0
    for number, name in enumerate(names, start=1):
        with safe_open(source / name, framework="pt") as file:
            # Old checkpoints hold RoPE's frequencies, which are no weights.
            weights = {key: file.get_tensor(key) for key in file.keys() if not key.endswith(".inv_freq")}  # noqa: SIM118
            for key, weight in list(weights.items()):
                if shapes.get(key) != tuple(weight.shape):
                    raise InputError(f"The weight {key}, of shape {tuple(weight.shape)}, has no place in the model.")
                if zero_biases and key.endswith("o_proj.weight"):  # Qwen2 has biases on all projections but this.
                    weights[re.sub("weight$", "bias", key)] = weight.new_zeros(len(weight))
            target = name if len(names) == 1 else f"model-{number:05}-of-{len(names):05}.safetensors"
            save_file(weights, folder / target, metadata={"format": "pt"})
            placed |= dict.fromkeys(weights, target)
            size += sum(weight.nbytes for weight in weights.values())
            del weights

    if missing := sorted(shapes.keys() - placed.keys() - (tied if tied & placed.keys() else set())):
        raise InputError(f"The checkpoint lacks {len(missing)} weight(s), such as {missing[0]}.")
    if names != ["model.safetensors"]:
        index = {"metadata": {"total_size": size}, "weight_map": placed}
        (folder / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _copy_settings(source: str, files: Path, folder: Path, config: XPosConfig) -> None:
    copy_legal_files(files, folder)

    if (files / "generation_config.json").is_file():
        generation = json.loads((files / "generation_config.json").read_text(encoding="utf-8-sig"))
        # These belong to the old attention: one would refuse long prompts, the other ask for a stock cache.
        for name in generation.keys() & {"max_length", "cache_implementation"}:
            logger.warning("Left out the generation setting %s=%s.", name, generation.pop(name))
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2), encoding="utf-8")
    else:
        GenerationConfig.from_model_config(config).save_pretrained(folder)

    if not any(files.glob("tokenizer*")):
        logger.warning("%s has no tokenizer, so the converted model has none.", source)
        return
    tokenizer = load_tokenizer(source)
    tokenizer.model_max_length = config.max_position_embeddings  # Or it would warn about long prompts, or cut them.
    tokenizer.save_pretrained(folder)
