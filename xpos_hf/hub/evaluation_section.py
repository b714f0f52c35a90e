"""The evaluation section of a model card, with its plots, which `eval --update-card` writes."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..support.folders import write_atomically
from ..support.manifest import amend, own_files, read_manifest, remove_files, set_aside, sizes_of, write_manifest
from .cards import card_text
from .model_index import EVALUATION_TASK, VARIANT, Scores, with_scores

_START = "<!-- evaluation -->"
_END = "<!-- end of evaluation -->"
_SECTION = re.compile(f"{_START}.*?{_END}", re.DOTALL)


def add_results(
    folder: Path, markdown: str, plots: Mapping[str, bytes] | None = None, scores: Iterable[Scores] = ()
) -> None:
    """Put an evaluation in a card, in the place of any earlier one. The rest of the card stays as it is."""
    name = folder.resolve().name
    card = card_text(folder, name)
    files = {f"evaluation-{title}.png": title for title in plots or ()}
    recorded = read_manifest(folder)
    earlier = set(plots_in(card))
    remove_files(folder, earlier if recorded is None else (earlier | files.keys()) & own_files(folder).keys())
    for file, title in files.items():
        if (folder / file).exists():
            set_aside(folder / file)
        write_atomically(folder / file, (plots or {})[title])
    if recorded is not None:
        write_manifest(folder, recorded | sizes_of(folder, files))

    images = (f"![{title.capitalize()}]({file})" for file, title in files.items())
    section = f"{_START}\n## Evaluation\n\n" + "\n\n".join([markdown, *images]) + f"\n{_END}"
    card, found = _SECTION.subn(lambda _: section, card, count=1)
    amend(
        folder,
        "README.md",
        with_scores(card if found else f"{card.rstrip()}\n\n{section}\n", name, EVALUATION_TASK, scores),
    )


def without_labels(card: str) -> str:
    """A stored evaluation may call the model by its folder's name. Its plots then do so too, and are left out."""
    if not (found := _SECTION.search(card)):
        return card
    section = re.sub(rf"(?m)^\| (?!Model \|)[^|]+?(?={VARIANT} \|)", "| model", found[0])
    if section != found[0]:
        section = re.sub(r"(?m)^!\[\w+\]\(evaluation-\w+\.png\)\n+", "", section)
    return card.replace(found[0], section)


def plots_in(card: str) -> list[str]:
    section = _SECTION.search(card)
    return re.findall(r"(?m)^!\[\w+\]\((evaluation-\w+\.png)\)", section[0]) if section else []
