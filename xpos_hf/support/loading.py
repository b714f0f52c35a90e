"""Opening the model and tokenizer that a user names, with errors in the user's terms."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError, first_line

# The number of look-back keys that messages and cards suggest. docs/lookback.md has the measurements.
RECOMMENDED_LOOKBACK = 4

StrPath = str | os.PathLike[str]


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_config(name: StrPath) -> Any:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise InputError(f"{name} holds no model: it has no config.json.")
    return _load(AutoConfig, "model", name)


def load_tokenizer(name: StrPath) -> PreTrainedTokenizerBase:
    if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")) and not any(Path(name).glob("vocab*")):
        raise InputError(f"{name} holds no tokenizer.")
    return _load(AutoTokenizer, "tokenizer", name)


def load_model(name: StrPath, *, dtype: Any = "auto", **overrides: Any) -> PreTrainedModel:
    """Any causal language model, on the CPU, with `overrides` set on its config and no weight left random."""
    config = copy.deepcopy(load_config(name))
    if overrides.get("lookback_keys") is not None and config.model_type != "xpos":
        raise InputError(f"{name} is a {config.model_type} model, and has no look-back. `xpos-hf convert` it first.")
    config.update(overrides)
    model, report = _load(AutoModelForCausalLM, "model", name, config=config, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the weights that this model needs, such as {missing[0]}.")
    return model


def load_for_inference(name: StrPath, **overrides: Any) -> PreTrainedModel:
    """On the best device. Most CPUs only emulate 16-bit arithmetic, so there the model runs in fp32."""
    device = best_device()
    return load_model(name, dtype=torch.float32 if device.type == "cpu" else "auto", **overrides).to(device)


def reach(config: Any) -> int | None:
    """The most tokens that can bear on a prediction, sinks aside; `None` if the architecture sets no limit."""
    if config.model_type != "xpos" or not config.blockwise or config.retention_layers or config.lookback_keys:
        return None
    return (config.num_hidden_layers + 1) * config.attention_block_size


def longest_input(model: Any) -> float:
    """Models with a learned table of positions, such as GPT-2, cannot read past its end."""
    config = model.config.get_text_config()
    if getattr(config, "rope_parameters", None):
        return torch.inf
    return getattr(config, "max_position_embeddings", None) or torch.inf


def _load(auto_class: Any, kind: str, name: StrPath, **kwargs: Any) -> Any:
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file. Give the {kind}'s folder, or its name on the Hub.")
    if not path.exists() and (path.is_absolute() or str(name).startswith((".", "~")) or len(path.parts) > 2):
        raise InputError(f"There is no folder {name}.")
    try:
        return auto_class.from_pretrained(str(name), trust_remote_code=False, **kwargs)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load a {kind} from {name}: {first_line(error)}") from error
