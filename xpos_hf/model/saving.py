"""Copying the model's code into a checkpoint, without replacing a file that is someone else's."""

import re
import traceback
from pathlib import Path
from typing import Any

from .compat import PreTrainedModel

_HEADER = "# Saved by xpos-hf with a model. Saving again replaces this file.\n"
_RELATIVE_IMPORT = re.compile(r"(?m)^from \.(\w+) import")

# `config.json` names these two, so they cannot be renamed.
_ENTRY_POINTS = {"modeling_xpos": "class XPosModel(", "configuration_xpos": "class XPosConfig("}


class ModelWithCode(PreTrainedModel):
    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        """Save the weights, the config and the code."""
        folder = Path(save_directory)
        if self.should_save_on_this_rank(is_main_process) and not folder.is_file():
            save_code(folder)
            # In the middle of training, Trainer pushes the folder around its checkpoints, and copies no code there.
            if folder.name.startswith("checkpoint-") and _is_pushed_by_trainer(folder.parent):
                save_code(folder.parent)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    @classmethod
    def is_remote_code(cls) -> bool:
        """Transformers copies the file of such a class. That suits a user's subclass, but not ours or FSDP's."""
        return not cls.__module__.startswith((f"{__package__}.", "torch."))

    def _get_files_timestamps(self, working_dir: Any) -> dict[str, float]:
        """Files that are missing here count as new, and are pushed."""
        code = {f"{module}.py" for module in read_code(Path(working_dir))}
        return {name: time for name, time in super()._get_files_timestamps(working_dir).items() if name not in code}


def save_code(folder: Path) -> None:
    """A module whose name is taken by a user's file is saved under a longer one."""
    sources, existing = read_code(Path(__file__).parent), read_code(folder)
    # The first release wrote no header. Its files are those that its model imports.
    ours = set() if existing.get("modeling_xpos", "").startswith(_HEADER) else set(existing)
    names = {}
    for module in sources:
        names[module] = module
        while (text := _read(folder, names[module])) is not None:
            if module in _ENTRY_POINTS and _ENTRY_POINTS[module] not in text:
                raise ValueError(f"Saving the model would replace {folder / module}.py. Choose another folder.")
            if module in _ENTRY_POINTS or names[module] in ours or text.startswith(_HEADER):
                break
            names[module] += "_xpos"
    folder.mkdir(parents=True, exist_ok=True)
    for module, source in sources.items():
        source = _RELATIVE_IMPORT.sub(lambda match: f"from .{names[match[1]]} import", source.removeprefix(_HEADER))
        (folder / f"{names[module]}.py").write_text(_HEADER + source, encoding="utf-8")


def read_code(folder: Path) -> dict[str, str]:
    """The source of the model in `folder`, and of all that it imports, by module name."""
    sources, waiting = {}, ["modeling_xpos"]
    while waiting:
        if (module := waiting.pop()) not in sources and (source := _read(folder, module)) is not None:
            sources[module] = source
            waiting += _RELATIVE_IMPORT.findall(source)
    return sources


def _is_pushed_by_trainer(folder: Path) -> bool:
    """Whether a Trainer that uploads `folder` is calling. It has no other way to tell a model so."""
    for frame, _ in traceback.walk_stack(None):
        args: Any = getattr(frame.f_locals.get("self"), "args", None)
        if "TrainingArguments" in (kind.__name__ for kind in type(args).__mro__):  # Importing it would take a second.
            return bool(args.push_to_hub) and Path(args.output_dir) == folder
    return False


def _read(folder: Path, module: str) -> str | None:
    file = folder / f"{module}.py"
    return file.read_text(encoding="utf-8", errors="replace") if file.exists() else None
