"""Saving the model's code beside its weights, without replacing a file that is someone else's."""

import re
from contextlib import suppress
from pathlib import Path

_HEADER = "# Saved by xpos-hf with a model. Saving again replaces this file.\n"
_RELATIVE_IMPORT = re.compile(r"(?<=from \.)\w+(?= import )")

# `config.json` names these two, so they cannot be renamed.
_ENTRY_POINTS = {"modeling_xpos": "class XPosModel(", "configuration_xpos": "class XPosConfig("}


def save_code(folder: Path) -> None:
    """A module whose name is taken by a user's file is saved under a longer one."""
    sources = read_code(Path(__file__).parent)
    existing = read_code(folder)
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
        source = _RELATIVE_IMPORT.sub(lambda match: names[match[0]], source.removeprefix(_HEADER))
        (folder / f"{names[module]}.py").write_text(_HEADER + source, encoding="utf-8")
    for module, source in existing.items():  # An earlier release's would leave a reader wondering which code runs.
        if module not in names.values() and source.startswith(_HEADER):
            (folder / f"{module}.py").unlink()


def save_code_beside(checkpoint: Path) -> None:
    """During training, Trainer pushes the folder around its checkpoints, and copies no code there."""
    entry_points = [_read(checkpoint.parent, module) or _HEADER for module in _ENTRY_POINTS]
    if is_trainer_checkpoint(checkpoint) and all(text.startswith(_HEADER) for text in entry_points):
        with suppress(OSError, ValueError):  # The checkpoint itself is whole.
            save_code(checkpoint.parent)


def is_trainer_checkpoint(folder: Path) -> bool:
    return bool(re.fullmatch(r"checkpoint-\d+", folder.name))


def read_code(folder: Path) -> dict[str, str]:
    """The source of the model in `folder`, and of all that it imports, by module name."""
    sources = {}
    waiting = ["modeling_xpos"]
    while waiting:
        if (module := waiting.pop()) not in sources and (source := _read(folder, module)) is not None:
            sources[module] = source
            waiting += _RELATIVE_IMPORT.findall(source)
    return sources


def without_code(timestamps: dict[str, float], folder: Path) -> dict[str, float]:
    """Transformers pushes the files that are missing from these, and so the code that we saved before it looked."""
    code = {f"{module}.py" for module in read_code(folder)}
    return {name: time for name, time in timestamps.items() if name not in code}


def _read(folder: Path, module: str) -> str | None:
    file = folder / f"{module}.py"
    return file.read_text(encoding="utf-8", errors="replace") if file.exists() else None
