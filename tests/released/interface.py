"""The names that the pages show, with their arguments and flags. One fact to a line; run this to print them."""

import dataclasses
import importlib
import inspect

import typer

from xpos_hf import cli
from xpos_hf.training.recipe import schema

MODULES = ["xpos_hf", "xpos_hf.data", "xpos_hf.training", "xpos_hf.evaluation", "xpos_hf.convert", "xpos_hf.chat"]
MODULES += ["xpos_hf.cpu"]
OTHER_NAMES = {"xpos_hf.hub": ["push"], "xpos_hf.errors": ["InputError"], "xpos_hf.cli": ["main"]}
METHODS = {
    "XPosCache": "__init__ activate_past_recording deactivate_past_recording crop reset save load",
    "Conversation": "__init__ read send stream regenerate undo save load",
    "Corpus": "open",
    "RecallCollator": "__init__",
}


def describe_arguments(name, function):
    for index, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.kind in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL):
            yield f"{name} takes any {argument.kind.description}"
            continue
        default = "" if argument.default is argument.empty else f"={argument.default!r}"
        yield f"{name}({argument.name}{default})"
        if argument.kind is argument.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {argument.name} at {index}"


def describe_object(name, value):
    yield name
    if isinstance(value, str):
        return
    if not inspect.isclass(value):
        yield from describe_arguments(name, value)
    elif dataclasses.is_dataclass(value) and value.__name__ != "Corpus":
        for field in dataclasses.fields(value):
            if field.name in value.__annotations__:
                yield f"{name}.{field.name}" + ("" if field.default is dataclasses.MISSING else f"={field.default!r}")
    is_model = hasattr(value, "from_pretrained") and hasattr(value, "forward")
    for method in METHODS.get(value.__name__, "__init__ forward" * is_model).split():
        yield from describe_arguments(f"{name}.{method}", getattr(value, method))


def describe_interface():
    names = {module: importlib.import_module(module).__all__ for module in MODULES} | OTHER_NAMES
    for module, exported in names.items():
        for name in exported:
            yield from describe_object(f"{module}.{name}", getattr(importlib.import_module(module), name))
    for name, command in typer.main.get_command(cli.app).commands.items():
        for option in command.params:
            for flag in (*option.opts, *option.secondary_opts):
                yield f"xpos-hf {name} {flag}" + (" (required)" if option.required else f" (default {option.default})")
    for name in sorted(schema.shipped_recipes()):
        yield f"recipe {name}"
    for section in ("data", "lora", "card"):
        for key, default in vars(getattr(schema.Recipe(), section)).items():
            yield f"recipe key {section}.{key}={default!r}"


if __name__ == "__main__":
    print(*describe_interface(), sep="\n")
