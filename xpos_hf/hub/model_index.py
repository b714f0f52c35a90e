"""A card's `model-index`: the results in its metadata, which the Hub shows and searches."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from .privacy import USUAL_SPLITS

TRAINING_TASK = "Validation during training"
EVALUATION_TASK = "Evaluation by xpos-hf"

# What an evaluation adds to a model's label.
VARIANT = r"(?:, (?:blockwise|full|(?:blocks of|look-back|rereading) \d+))*"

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
    """Return the card with these scores in its metadata, replacing any earlier results of that `task`."""

    def edit(index: list[Any]) -> None:
        index[:] = index or [{"name": model}]
        kept = [result for result in index[0].get("results") or () if result["task"].get("name") != task]
        index[0]["results"] = kept + [_result(task, each) for each in scores if each.metrics]

    return _edited(card, edit)


def data_names(card: str) -> list[str]:
    """Return the dataset names in the results that xpos-hf wrote to a card."""
    names: list[str] = []
    _edited(card, lambda index: names.extend(str(result["dataset"]["name"]) for result in _our_results(index)))
    return names


def renamed(card: str, data: Mapping[str, str], model: Mapping[str, str] | None = None) -> str:
    """Return the card with datasets or the model renamed in its metadata. Metric names then say only "model"."""

    def edit(index: list[Any]) -> None:
        index[0]["name"] = (model or {}).get(index[0]["name"], index[0]["name"])
        for metric in (metric for result in _our_results(index) for metric in result["metrics"]):
            metric["name"] = re.sub(rf" \(.+?(?={VARIANT}\)$)", " (model", metric["name"])
        for dataset in (result["dataset"] for result in _our_results(index)):
            if name := data.get(dataset["name"]):
                dataset.update(type=_dataset_id(name), name=name)
                if dataset.get("split") not in (None, *USUAL_SPLITS):
                    del dataset["split"]

    return _edited(card, edit) if data or model else card


def _our_results(index: list[Any]) -> list[Any]:
    return [result for result in index[0]["results"] if result["task"].get("name") in (TRAINING_TASK, EVALUATION_TASK)]


def _edited(card: str, edit: Callable[[list[Any]], None]) -> str:
    """Apply `edit` to the card's `model-index`. The rest of the card, and invalid metadata, stay as written."""
    if (found := _METADATA.match(card)) is None:
        return card
    try:
        edit(index := (yaml.safe_load(found[1]) or {}).get("model-index") or [])
    except (yaml.YAMLError, AttributeError, LookupError, TypeError):
        return card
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
