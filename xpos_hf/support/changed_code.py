"""Detecting edits to the model code in a checkpoint, so that the edited code is run or refused, and never ignored.

Transformers prefers an imported package's classes to the code in a checkpoint, even with `trust_remote_code=True`.
"""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..model.pretrained import HUB_OPTIONS
from ..model.saving import AUTO_MAP, OUR_MODULE, checksum, is_edited, is_ours, read_code


def edited_files(path: str | os.PathLike[str], subfolder: str = "", **hub: Any) -> list[str]:
    """The files of the model's code that someone has changed, in a folder or in a repository on the Hub."""
    folder = Path(path)
    if not folder.is_dir():
        try:
            with disable_progress_bars():
                folder = Path(snapshot_download(str(path), allow_patterns="*.py", **hub))
        except (OSError, ValueError):  # Loading will say what is wrong; or it works offline, from the cached weights.
            return []
    stored = read_code(folder / subfolder) or read_code(folder)
    edited = {module: checksum(source) for module, source in stored.items() if is_edited(source)}
    # The user may have made the same edit in a clone of the package.
    running = set(map(checksum, read_code(OUR_MODULE.parent).values())) if edited else set()
    return sorted(f"{module}.py" for module in edited if edited[module] not in running)


def load_with_changed_code(model_class: Any, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    """Load a model with the checkpoint's own class, or return `None` if `model_class` will do.

    The other arguments are those of `from_pretrained`.
    """
    hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
    subfolder = kwargs.get("subfolder", "")
    edited = edited_files(path, subfolder, **hub)
    if kwargs.get("trust_remote_code") and is_ours(model_class):
        stored, _ = PreTrainedConfig.get_config_dict(path, subfolder=subfolder, **hub)
        auto_class = next(key for key, name in AUTO_MAP.items() if name.endswith(f".{model_class.__name__}"))
        reference = stored.get("auto_map", {}).get(auto_class, AUTO_MAP[auto_class])
        # Transformers takes code only from the top of a repository. A local subfolder is a folder like any other.
        source = Path(path, subfolder) if Path(path, subfolder, OUR_MODULE.name).is_file() else path
        is_reachable = not edited or edited == edited_files(source, **hub)
        if (edited or reference != AUTO_MAP[auto_class]) and is_reachable and stored.get("model_type") == "xpos":
            own_class = get_class_from_dynamic_module(reference, str(source), **hub)
            if isinstance(given := kwargs.get("config"), PreTrainedConfig):
                kwargs["config"] = _as_config_of(own_class, given, path, subfolder=subfolder, **hub)
            return own_class.from_pretrained(path, *args, **kwargs)
    if edited:
        raise ValueError(
            f"{', '.join(edited)} in {path} was edited, and the xpos-hf package would run its own code instead. To "
            "run the edited code, use AutoModelForCausalLM.from_pretrained(..., trust_remote_code=True)."
        )
    return None


def _as_config_of(model_class: type[PreTrainedModel], given: Any, path: str | os.PathLike[str], **hub: Any) -> Any:
    """The config as the checkpoint's own code reads it, with the overrides that the `given` one has."""
    stored = vars(type(given).from_pretrained(path, **hub))
    config = model_class.config_class.from_pretrained(path, **hub)
    vars(config).update({name: x for name, x in vars(given).items() if name not in stored or stored[name] != x})
    return config
