"""Saving the model's code beside its weights, without replacing a file that someone else wrote or edited."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from .migration import FORMAT_1_CODE

OUR_MODULE = Path(__file__).with_name("modeling_xpos.py")

# The config is named through the model's file too, so that loading a config alone brings all the code along.
_HEADS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
AUTO_MAP = {"AutoConfig": "modeling_xpos.XPosConfig", "AutoModel": "modeling_xpos.XPosModel"}
AUTO_MAP |= {f"AutoModel{head}": f"modeling_xpos.XPos{head}" for head in _HEADS}

_HEADER = "# Saved by xpos-hf with the checksum {}. Saving again replaces this file, unless you have edited it.\n"
_ANY_HEADER = re.compile(r"\A# Saved by xpos-hf .*\n")
_RELATIVE_IMPORT = re.compile(r"(?<=from \.)\w+(?= import )")


class PushesCode:
    """A mixin that makes `save_pretrained(push_to_hub=True)` upload the model's code.

    Transformers uploads only the files that `_get_files_timestamps` does not list, or that change after it is called.
    So the code files are left out of that list.
    """

    def _get_files_timestamps(self, working_dir: str | os.PathLike[str]) -> dict[str, float]:
        code = read_code(Path(working_dir), modules_in(vars(getattr(self, "config", self))["auto_map"]))
        files = (file for file in Path(working_dir).iterdir() if file.name.removesuffix(".py") not in code)
        return {file.name: os.lstat(file).st_mtime for file in files}


def is_ours(definition: Callable[..., object]) -> bool:
    """Whether this is one of the model's own classes, from the package or from any checkpoint's copy of its code."""
    name = f"{definition.__module__}.{definition.__name__}"
    return bool(re.fullmatch(r"xpos_hf\..*|(.*\.)?(modeling|configuration)(_xpos)+\.XPos\w+", name))


def users_code(definitions: Mapping[str, Callable[..., object]]) -> tuple[dict[str, str], list[Path]]:
    """Return the `auto_map` entries and the source files of the `definitions` that a user wrote in a module.

    Definitions in a script or a notebook are not saved.
    """
    references = {}
    files = []
    for key, definition in definitions.items():
        module = sys.modules.get(getattr(definition, "__module__", ""))
        if module is None or getattr(module, getattr(definition, "__name__", ""), None) is not definition:
            continue
        if not is_ours(definition) and module.__name__.partition(".")[0] not in ("__main__", "torch", "transformers"):
            files.append(Path(module.__file__ or ""))
            references[key] = f"{files[-1].stem}.{definition.__name__}"
    return references, files


def save_code(folder: Path, entry_points: Sequence[Path]) -> None:
    """Copy these files and all that they import. An imported one whose name is taken is saved under a longer name."""
    groups = {file.stem: read_code(file.parent, [file.stem]) for file in entry_points}
    stored = read_code(folder, groups)
    if {checksum(x) for sources in groups.values() for x in sources.values()} <= set(map(checksum, stored.values())):
        return
    planned: dict[str, str] = {}
    for entry_point, sources in groups.items():
        names = {module: module for module in sources}
        for module, source in sources.items():
            while not _may_write(source, planned.get(names[module]), _read(folder, names[module])):
                if module == entry_point or (names[module] in stored and names[module] not in planned):
                    file = folder / f"{names[module]}.py"
                    raise ValueError(
                        f"Saving would replace {file}, which xpos-hf did not write or which has been edited. Choose "
                        "another folder."
                    )
                names[module] += "_xpos"
        # A checkpoint's files keep their headers, so that an edited one is still known as edited.
        is_saved = any(map(_ANY_HEADER.match, sources.values()))
        for module, source in sources.items():
            source = _RELATIVE_IMPORT.sub(lambda match, names=names: names.get(match[0], match[0]), source)  # type: ignore[misc]
            planned[names[module]] = source if is_saved else _HEADER.format(checksum(source)) + source
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in planned.items():
        if _read(folder, name) != _ANY_HEADER.sub("", source):  # Do not add a header to the user's original.
            (folder / f"{name}.py").write_text(source, encoding="utf-8")
    for name in stored.keys() - planned.keys():  # Remove saved files that are unused, as they would mislead a reader.
        if not is_edited(stored[name]):
            (folder / f"{name}.py").unlink()


def _may_write(source: str, planned: str | None, stored: str | None) -> bool:
    if planned is not None:
        return checksum(planned) == checksum(source)
    return stored is None or not is_edited(stored) or checksum(stored) == checksum(source)


def checksum(source: str) -> str:
    """The checksum of a source file. It ignores the header, and the `_xpos` suffixes that `save_code` adds to names."""
    code = re.sub(r"(_xpos)+ import ", " import ", _ANY_HEADER.sub("", source))
    return hashlib.sha256(code.encode()).hexdigest()[:8]


def is_edited(source: str) -> bool:
    """Whether a file is anything other than what we saved."""
    own = checksum(source)
    return not source.startswith(_HEADER.format(own)) and own not in FORMAT_1_CODE


def was_edited_since_saving(module: str) -> bool:
    """Whether this code runs from a checkpoint in which that module was edited."""
    source = _read(OUR_MODULE.parent, module) or ""
    return bool(_ANY_HEADER.match(source)) and is_edited(source)


def modules_in(auto_map: Mapping[str, object]) -> list[str]:
    """The modules that an `auto_map` names. A tokenizer's entry is a list, and `repo--module` is another model's."""
    return re.findall(r"'(\w+)\.\w+'", repr(list(auto_map.values())))


def read_code(folder: Path, modules: Iterable[str] = (OUR_MODULE.stem,)) -> dict[str, str]:
    """The source of these modules in `folder`, and of all that they import from there, by module name."""
    sources = {}
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) not in sources and (source := _read(folder, module)) is not None:
            sources[module] = source
            waiting += _RELATIVE_IMPORT.findall(source)
    return sources


def _read(folder: Path, module: str) -> str | None:
    file = folder / f"{module}.py"
    return file.read_text(encoding="utf-8", errors="replace") if file.exists() else None
