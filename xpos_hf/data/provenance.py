"""Recording which files a model was trained on, so that evaluation does not score it on them."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..support.folders import RUN_RECORD
from .caching import checksum_of
from .holdout import hold_out
from .parts import Documents
from .readers.corpus import Corpus, Splits
from .readers.splits import ALL

# One source of a run: its `files` as checksums, how they were read, and the `fraction` that was held out, if any.
Trained = dict[str, Any]

_READING = {"text_column": None, "separator": None, "encoding": "utf-8"}


def describe_training(corpus: Corpus, fraction: float | None) -> Trained:
    return {"files": _checksums(corpus), "fraction": fraction} | {name: getattr(corpus, name) for name in _READING}


def trained_on(model: str | Path, splits: Splits | None = None) -> list[Trained] | None:
    """Return the sources that a model was trained on, or `None` if it is not a run's folder or checkpoint.

    Records of early releases may show only whether the model was trained on `splits`.
    """
    folder = Path(model)
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        folder = folder.parent
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        record = json.loads((folder / RUN_RECORD).read_bytes())
        if "trained_on" in record:
            return record["trained_on"]
        return _from_recipe(yaml.safe_load((folder / "recipe.yaml").read_bytes())["data"], record["identity"], splits)
    return None


def unseen_part(corpus: Corpus, splits: Splits, runs: list[Trained]) -> Documents:
    """Return the corpus if none of the runs trained on it, and otherwise the part that they held out."""
    files = set(_checksums(corpus))
    runs = [run for run in runs if files & set(run["files"]) and corpus.text_column in (None, run["text_column"])]
    if not runs:
        return corpus
    run = runs[0]
    whole = next((x for x in (corpus, splits.open(ALL)) if _checksums(x) == run["files"]), None)
    if whole is None or run["fraction"] is None or any(other != run for other in runs):
        raise InputError(
            f"A model was trained on {corpus.name}. Give other text, or give the run's whole source to score the "
            "part that it held out. To score the training text anyway, choose it with --split."
        )
    whole = replace(whole, max_left_out=1, **{name: run[name] for name in _READING})
    return hold_out(whole, run["fraction"])[1]


def _checksums(corpus: Corpus) -> list[str]:
    """Return each file's checksum. A Hub file is identified by its name, whatever its revision."""
    return [checksum_of([re.sub(r"@\w+/", "/", file, count=1) if "://" in file else file]) for file in corpus.files]


def _from_recipe(data: dict[str, Any], identity: dict[str, Any], given: Splits | None) -> list[Trained]:
    found = []
    for source in data.get("sources") or [{}]:
        own = data | source
        with suppress(InputError):
            splits = Splits(source["path"], config=own["config"], max_left_out=1) if source else given
            for corpus in _candidates(splits, own["split"]) if splits else ():
                if source or corpus.identity == identity["the data"]:
                    fraction = None if own["validation_split"] else own["validation_fraction"]
                    found.append(describe_training(replace(corpus, **{name: own[name] for name in _READING}), fraction))
                    break
    return found


def _candidates(splits: Splits, split: str | None) -> list[Corpus]:
    """Return the corpora that an early run may have read.

    Early releases read all files as one corpus, unless every file was named as a split.
    """
    with suppress(InputError):
        return [splits.open(split or "train"), splits.open(ALL)]
    return [splits.open(ALL)]
