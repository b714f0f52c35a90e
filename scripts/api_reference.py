"""Write docs/api.md from the docstrings of the public classes and functions. A test fails if that page is out of date.

python -m scripts.api_reference
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/api.md"

# Each module's `__all__` is public, unless names are given here.
MODULES: dict[str, list[str] | None] = {
    **dict.fromkeys(["xpos_hf", "xpos_hf.cpu", "xpos_hf.data", "xpos_hf.training", "xpos_hf.evaluation"]),
    **dict.fromkeys(["xpos_hf.convert", "xpos_hf.chat"]),
    "xpos_hf.hub": ["push"],
    "xpos_hf.errors": ["InputError"],
}

# The public methods and properties. A class's others are for the package's own use.
MEMBERS = {
    "XPosCache": "save load crop reset get_seq_length trust_weights activate_past_recording deactivate_past_recording",
    "XPosForCausalLM": "forward generate generate_batch",
    "XPosModel": "forward",
    "XPosForSequenceClassification": "forward",
    "XPosAttention": "forward",
    "XPosDecoderLayer": "forward",
    "Conversation": "send stream read read_file regenerate undo save load messages last_message documents passages "
    "source_note reread_tokens num_sink_tokens",
    "Corpus": "open",
}

_OPENING = """# API reference

<!-- Generated from the docstrings by `python -m scripts.api_reference`. Edit those, and not this page. -->

This page describes every public class and function, with its arguments and an example. [The reference](reference.md)
says how the model differs from Llama, and each command describes its options under `--help`. Some examples read a text
file, `book.txt`, a folder of such files, `my-texts`, or a Llama checkpoint, `my-llama`.

`xpos_hf.DEMO_MODEL` is a string: the path of [a small trained model](../model_cards/demo.md) inside the package.
"""


def public_objects() -> Iterator[tuple[str, str, Any]]:
    """Each public class and function, after its module's name and its own."""
    for module_name, names in MODULES.items():
        module = importlib.import_module(module_name)
        for name in names or module.__all__:
            if callable(value := getattr(module, name)):
                yield module_name, name, value


def members_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    for member in MEMBERS.get(name, "").split():
        yield f"{name}.{member}", getattr(value, member)


def arguments_of(value: Any) -> list[inspect.Parameter]:
    """None for a property or an exception. A config has its own fields, without those that every config has."""
    if isinstance(value, property | cached_property) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    arguments = [x for x in inspect.signature(value).parameters.values() if x.name != "self"]
    if hasattr(value, "model_type"):
        return [x for x in arguments if x.name in value.__annotations__]
    return arguments


def sections_of(value: Any) -> dict[str, str]:
    """The parts of a Google-style docstring, by their titles. That of the first is empty."""
    first, *rest = re.split(r"(?m)^([A-Z][a-z]+):\n", inspect.cleandoc(value.__doc__ or ""))
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return {"": first.strip()} | dict(zip(rest[::2], bodies, strict=True))


def _signature(name: str, value: Any) -> str:
    if isinstance(value, property | cached_property):
        return "A read-only property."
    if hasattr(value, "model_type"):  # Too many fields for one line.
        return f"`{name}(**fields)`"
    plain = [x.replace(annotation=x.empty) for x in arguments_of(value)]
    return f"`{name}{inspect.Signature(plain)}`"


def _entry(level: int, name: str, value: Any) -> Iterator[str]:
    yield f"{'#' * level} {name}"
    yield _signature(name, value)
    for title, body in sections_of(value).items():
        if title:
            yield f"**{title}**"
        if title == "Example":
            yield "```pycon\n" + re.sub(r" +# doctest:.*", "", body) + "\n```"
        elif title in ("Args", "Attributes", "Raises"):
            items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
            yield "\n".join(f"- `{names}`: {text}" for names, _, text in items)
        else:
            yield body


def render() -> str:
    links: dict[str, list[str]] = {module_name: [] for module_name in MODULES}
    for module_name, name, _ in public_objects():
        links[module_name].append(f"[`{name}`](#{name.lower()})")
    contents = (f"| `{module_name}` | {', '.join(names)} |" for module_name, names in links.items())
    parts = [_OPENING.strip(), "\n".join(["| Import from | Names |", "|---|---|", *contents])]
    for module_name, name, value in public_objects():
        if (heading := f"## {module_name}") not in parts:
            parts.append(heading)
        parts += _entry(3, name, value)
        for member_name, member in members_of(name, value):
            parts += _entry(4, member_name, member)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
