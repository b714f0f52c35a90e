"""Writing model cards, all from the template `model_card.md`."""

import ast
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import ModelCard, ModelCardData

from ..errors import InputError
from ..support.folders import write_atomically
from ..support.loading import load_config, reach
from ..support.terminal import printable
from .model_index import TRAINING_TASK, Scores, renamed, with_scores
from .privacy import LOCAL_MODEL, is_on_hub, public_recipe, public_sources

_SCHEMES = {"xpos": "xPos", "rope": "RoPE", "alibi": "ALiBi"}
_INHERITED = ("license", "license_name", "license_link", "language")


class Outcome(NamedTuple):
    """The results of a finished run. `tables` is Markdown. There is a `sample` only if the recipe gives a prompt."""

    tables: str
    scores: Sequence[Scores]
    sample: str


def as_text(text: object) -> str:
    """One line of Markdown that shows `text` as it is."""
    escaped = re.sub(r"[\\`*_\[\]<>|#&~$!]", r"\\\g<0>", _one_line(text))
    return re.sub(r"^(\d*)([-+.)])(?!\d)", r"\1\\\2", escaped)  # These would open a list.


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(as_text, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def write_training_card(
    folder: Path,
    name: str,
    config: Any,
    parameters: int,
    recipe: dict[str, Any],
    sources: Sequence[str],
    outcome: Outcome | None,
    changes: Sequence[Sequence[str]] = (),
    exercises: str | None = None,
) -> None:
    given = recipe["card"]
    base = recipe["start_from"]
    metadata = inherited_metadata(base) if base else {}
    if base and not Path(base).exists():
        metadata |= {"base_model": base, "base_model_relation": "finetune"}
    if given["license"]:
        metadata = {key: value for key, value in metadata.items() if not key.startswith("license")}
    metadata |= {key: _one_line(given[key]) for key in ("license", "language") if given[key]}

    shown = public_recipe({key: recipe[key] for key in ("model", "training", "data", "lora")})
    shown["data"] = {key: value for key, value in shown["data"].items() if value not in (None, [])}
    shown = {key: value for key, value in shown.items() if value and (key != "lora" or value["rank"])}
    text = _render(
        name,
        config,
        metadata,
        parameters=parameters,
        tuned_from=base and _model_name(base),
        data=as_text(given["data_name"] or ", ".join(public_sources(sources))),
        exercises=exercises,
        notes=given["notes"] and as_text(given["notes"]),
        recipe=fenced("yaml", yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)),
        changes=changes and markdown_table(("After step", "Date", "Change"), changes),
        results=outcome and outcome.tables,
        sample=outcome and outcome.sample and fenced("text", f"{printable(outcome.sample).strip()}\n"),
    )
    scores = outcome.scores if outcome else []
    if given["data_name"] and len(scores) == 1:
        scores = [scores[0]._replace(data=_one_line(given["data_name"]))]
    text = with_scores(text, name, TRAINING_TASK, scores)
    write_atomically(folder / "README.md", text)


def write_conversion_card(folder: Path, name: str, config: Any, source: str, parameters: int) -> None:
    metadata = inherited_metadata(source) | ({} if Path(source).exists() else {"base_model": source})
    text = _render(name, config, metadata, parameters=parameters, converted_from=_model_name(source))
    write_atomically(folder / "README.md", text)


def is_conversion_card(card: Path) -> bool:
    return card.is_file() and b"with other attention, and no further training" in card.read_bytes()


def card_for_repo(folder: Path, repo_id: str) -> str:
    """The folder's card, with the repository's name wherever we wrote the folder's."""
    card = card_text(folder, repo_id)
    if line := re.search(r"(?m)^model_name = (.*)$", card):
        card = card.replace(line[0], f"model_name = {repo_id!r}", 1)
        with suppress(ValueError, SyntaxError):  # The user has written something else there.
            name = str(ast.literal_eval(line[1]))
            card = renamed(card.replace(f"\n# {as_text(name)}\n", f"\n# {as_text(repo_id)}\n", 1), {}, {name: repo_id})
    return card


def inherited_metadata(source: str) -> dict[str, Any]:
    """The licence and language in another model's card."""
    card = Path(source, "README.md")
    if Path(source).is_dir() and not card.is_file():
        return {}
    try:
        loaded = ModelCard(card.read_text("utf-8-sig")) if card.is_file() else ModelCard.load(source)
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    kept = (*_INHERITED, "base_model") if card.is_file() and "xpos" in (loaded.data.get("tags") or ()) else _INHERITED
    return {key: loaded.data.get(key) for key in kept if loaded.data.get(key)}


def card_text(folder: Path, name: str) -> str:
    if not (folder / "README.md").is_file():
        return _render(name, load_config(folder), {})
    try:
        return (folder / "README.md").read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{folder / 'README.md'} is not UTF-8. Save it in that encoding.") from None


def _render(name: str, config: Any, metadata: dict[str, Any], **facts: Any) -> str:
    if config.model_type != "xpos":
        raise InputError(f"{name} has no model card, and one can only be written for an xPos model.")
    retention = len(set(config.retention_layers or ()))
    tags = ["xpos", "custom_code", *["retention"] * bool(retention)]
    global_layers = len(set(config.global_layers or ()))
    data = ModelCardData(library_name="transformers", pipeline_tag="text-generation", tags=tags, **metadata)
    # Backticks are spelled as escapes, so that no name can close the code block.
    card = ModelCard.from_template(
        data,
        template_str=resources.files(__package__).joinpath("model_card.md").read_text(encoding="utf-8"),
        title=as_text(name),
        name_literal=repr(name).replace("`", r"\x60"),
        config=config,
        scheme=_SCHEMES[config.position_embedding_type],
        retention=retention,
        global_layers=global_layers,
        reach=reach(config),
        **facts,
    )
    return re.sub(r"\n{3,}", "\n\n", str(card)).rstrip() + "\n"


def _model_name(name: str) -> str:
    return as_text(name) if is_on_hub(name) else LOCAL_MODEL


def _one_line(text: object) -> str:
    return printable(" ".join(str(text).split()))


def fenced(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}{fence}"
