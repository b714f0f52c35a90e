"""A card's `model-index`: the results in its metadata, which the Hub shows and searches."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import yaml

_METADATA = re.compile(r"\s*---\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_INDEX = re.compile(r"^model-index:.*\n(?:(?:[ \t-].*)?\r?\n)*", re.MULTILINE)


class Metric(NamedTuple):
    type: str
    name: str
    value: float


class Scores(NamedTuple):
    data: str
    split: str | None
    metrics: Sequence[Metric]


def with_scores(card: str, model: str, task: str, scores: Iterable[Scores]) -> str:
    """In the place of any earlier results of that `task`. All else stays as written, and so does broken metadata."""
    if (found := _METADATA.match(card)) is None:
        return card
    try:
        index = (yaml.safe_load(found[1]) or {}).get("model-index") or [{"name": model}]
        kept = [result for result in index[0].get("results") or () if result["task"].get("name") != task]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        return card
    index[0]["results"] = kept + [_result(task, each) for each in scores if each.metrics]
    block = yaml.safe_dump({"model-index": index}, sort_keys=False, allow_unicode=True)
    metadata = _INDEX.sub("", found[1]) + block * bool(index[0]["results"] or index[1:])
    return card[: found.start(1)] + metadata + card[found.end(1) :]


def _result(task: str, scores: Scores) -> dict[str, Any]:
    dataset = {"type": _dataset_id(scores.data), "name": scores.data}
    return {
        "task": {"type": "text-generation", "name": task},
        "dataset": dataset | ({"split": scores.split} if scores.split else {}),
        "metrics": [metric._replace(value=round(metric.value, 4))._asdict() for metric in scores.metrics],
    }


def _dataset_id(name: str) -> str:
    """The Hub refuses a card with an ID of any other form, so other names are cut down to their first words."""
    if re.fullmatch(r"([\w-]+/)?[\w.-]+", name, re.ASCII):
        return name
    return "-".join(re.findall(r"\w+", name, re.ASCII)[:8]) or "custom"
