"""Loading the model and tokenizer that a user names, with errors that say what to do."""

import copy
import difflib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from ..cpu.optimizing import compile_steps, optimize
from ..cpu.processor import has_fp16_kernel
from ..errors import InputError, first_line
from ..model.attention_kernels import HALF_DTYPES

_OWN_SETTINGS = {"lookback_keys": "look-back", "reread_tokens": "rereading"}
_OWN_SETTINGS |= dict.fromkeys(("prompt_blocks", "attention_block_size"), "blocks")

# A tokenizer's own way of saying that it has no limit. It would cut or pad to any smaller number.
UNLIMITED_LENGTH = int(1e30)

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

StrPath = str | os.PathLike[str]


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def parse_device(name: str | torch.device | None) -> torch.device:
    """Parse a device's name. `None` or "auto" gives the accelerator if there is one, and otherwise the CPU."""
    best = best_device()
    if name is None or str(name).lower() == "auto":
        return best
    numbered = [f"{best.type}:{index}" for index in range(torch.accelerator.device_count() * (best.type != "cpu"))]
    offered = list(dict.fromkeys(["cpu", best.type, *numbered]))
    if str(name).lower() not in offered:
        raise InputError(f"There is no device {name}. This machine has: {', '.join(offered)}.")
    return torch.device(str(name).lower())


def parse_dtype(name: str | torch.dtype | None) -> torch.dtype | None:
    """Parse a dtype's name. `None` or "auto" gives `None`, which leaves the choice to the caller."""
    if name is None or (word := str(name).lower().removeprefix("torch.")) == "auto":
        return None
    if _DTYPES.get(word, word) not in _DTYPES.values():
        raise InputError(f"The dtype must be one of {', '.join(_DTYPES.values())}; got {name}.")
    return getattr(torch, _DTYPES.get(word, word))


def load_config(name: StrPath) -> Any:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise InputError(f"{name} holds no model: it has no config.json.")
    return _load(AutoConfig, "model", name)


def load_tokenizer(name: StrPath) -> PreTrainedTokenizerBase:
    if Path(name).is_dir() and not has_tokenizer(Path(name)):
        raise InputError(f"{name} holds no tokenizer.")
    # Where mistral_common is installed, a Mistral would get one that has no template and saves nothing that loads.
    return _load(AutoTokenizer, "tokenizer", name, mistral_format=False)


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*", "tekken.json"))


def load_model(name: StrPath, *, config: Any = None, dtype: Any = "auto", **overrides: Any) -> PreTrainedModel:
    """Load any causal language model on the CPU, with `overrides` set on its config. Missing weights are an error."""
    config = copy.deepcopy(config or load_config(name))
    for field, feature in _OWN_SETTINGS.items():
        if overrides.get(field) is not None and config.model_type != "xpos":
            raise InputError(
                f"{name} is a {config.model_type} model, and has no {feature}. Convert it first with `xpos-hf convert`."
            )
    override(config, overrides)
    model, report = _load(AutoModelForCausalLM, "model", name, config=config, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the weights that this model needs, such as {missing[0]}.")
    return model


def override(config: Any, overrides: dict[str, Any]) -> None:
    """Apply `overrides` to a config, and adjust the settings that conflict with them.

    Turning on look-back or rereading turns off the other. Smaller blocks reduce `reread_tokens` if it no longer fits.
    """
    if overrides.get("lookback_keys") or overrides.get("reread_tokens"):
        overrides = {"lookback_keys": 0, "reread_tokens": 0} | overrides
    config.update(overrides)
    has_new_blocks = overrides.keys() & {"attention_block_size", "training_length"} and "reread_tokens" not in overrides
    if has_new_blocks and config.reread_tokens > config.attention_block_size:
        config.reread_tokens = config.usual_reread_tokens


def load_for_inference(
    name: StrPath, *, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None, **overrides: Any
) -> PreTrainedModel:
    """Load a model onto a device for inference.

    Most CPUs only emulate 16-bit arithmetic, so a CPU computes in fp32 by default. xPos models still keep 16-bit
    weights.
    """
    device = parse_device(device)
    dtype = parse_dtype(dtype)
    if device.type != "cpu":
        return load_model(name, dtype=dtype or "auto", **overrides).to(device)
    config = load_config(name)
    is_plain = config.model_type == "xpos" and not hasattr(config, "quantization_config") and not _has_adapter(name)
    if dtype is None and is_plain and has_fp16_kernel():
        model = load_model(name, config=config, **overrides)
        return optimize(model if model.dtype in HALF_DTYPES else model.float(), mixed_precision=True)
    return optimize(load_model(name, config=config, dtype=dtype or torch.float32, **overrides))


def load_for_generation(name: StrPath, **loading: Any) -> PreTrainedModel:
    """Like `load_for_inference`, but on a CPU also prefill in bf16 where possible, and compile the decoding step.

    `XPOS_COMPILE=0` turns the compiling off.
    """
    model = load_for_inference(name, **loading)
    if model.device.type == "cpu" and model.config.model_type == "xpos":
        optimize(model, bf16_prompts=True)
        if os.environ.get("XPOS_COMPILE") != "0":
            compile_steps(model, in_a_command=True)
    return model


def _has_adapter(name: StrPath) -> bool:
    return find_adapter_config_file(str(name)) is not None


def reach(config: Any) -> int | None:
    """Return how many tokens can affect a prediction, besides the sinks; `None` if the architecture has no limit."""
    if config.model_type != "xpos" or config.retention_layers or config.keeps_every_key:
        return None
    return config.prefill_blocks * config.attention_block_size


def longest_input(model: Any) -> float:
    """Return the most tokens that a model can read. Only learned positions, such as GPT-2's, set a limit."""
    config = model.config.get_text_config()
    if getattr(config, "rope_parameters", None):
        return torch.inf
    return getattr(config, "max_position_embeddings", None) or torch.inf


def nearest_path(path: Path) -> str:
    """Return " Did you mean ...?" with the name nearest to a mistyped path, or "" if none is near."""
    names = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    return "".join(
        f" Did you mean {path.parent / name}?" for name in difflib.get_close_matches(path.name, names, 1, 0.75)
    )


def access_problem(name: StrPath, error: BaseException | None, kind: str = "") -> str | None:
    """The remedy, if a gated repository is behind the error. `kind` is "datasets/" for a dataset."""
    if error is None:
        return None
    if not isinstance(error, GatedRepoError) and "gated" not in first_line(error).replace(str(name), "").split():
        return access_problem(name, error.__cause__, kind)
    return f"{name} is gated. Ask for access at {constants.ENDPOINT}/{kind}{name}, and then run `hf auth login`."


def _load(auto_class: Any, kind: str, name: StrPath, **kwargs: Any) -> Any:
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file. Give the {kind}'s folder, or its name on the Hub.")
    if not path.exists() and (path.is_absolute() or str(name).startswith((".", "~")) or len(path.parts) > 2):
        raise InputError(f"There is no folder {name}.{nearest_path(path)}")
    try:
        return auto_class.from_pretrained(str(name), trust_remote_code=False, **kwargs)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        if problem := access_problem(name, error):
            raise InputError(problem) from error
        if isinstance(error, OSError) and not path.exists():
            problem = f"There is no folder {name}, and no {kind} of that name could be fetched from the Hub."
            hint = f" If it is private, run `hf auth login`. The Hub's client says: {first_line(error)}"
            raise InputError(problem + (nearest_path(path) or hint)) from error
        raise InputError(f"Cannot load a {kind} from {name}: {first_line(error)}") from error


@contextmanager
def inference(model: Any) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
