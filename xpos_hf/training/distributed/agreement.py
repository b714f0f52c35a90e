"""Checking that all processes have the same recipe and files, since each node has its own command and disk."""

import os
from pathlib import Path
from typing import Any

from ...data.caching import checksum_of, digest
from ...data.mixture.opening import OpenSource, checksum_of_sources
from ...errors import InputError
from ...support.model_files import TOKENIZER_FILES, weight_files
from ...support.processes import gather, on_each
from ..recipe.schema import Recipe, settings_of

_MAY_DIFFER = ("card.", "training.run_name", "training.dataloader_num_workers", "training.dataloader_pre")


def require_same_recipe(recipe: Recipe, sources: list[dict[str, Any]]) -> None:
    settings = {key: value for key, value in settings_of(recipe).items() if not key.startswith(_MAY_DIFFER)}
    _require_same(settings | {"data.sources": sources})


def require_same_files(recipe: Recipe, sources: list[OpenSource], is_first_on_node: bool) -> None:
    """Raise if the nodes' files differ. One process per node reads the `sources` that the first process found."""

    def checksums() -> dict[str, str]:
        tokenizer = recipe.data.tokenizer or recipe.start_from or ""
        base = recipe.start_from
        weights = [os.path.join(base, name) for name in ("config.json", *weight_files(Path(base)))] if base else []
        return {
            "the data": checksum_of_sources(sources),
            "the validation data": digest([source.validation and source.validation.identity for source in sources]),
            "the tokenizer": checksum_of(os.path.join(tokenizer, name) for name in TOKENIZER_FILES if tokenizer),
            "the weights to start from": checksum_of(weights),
        }

    if sum(gather(is_first_on_node)) > 1:
        _require_same(on_each(lambda: checksums() if is_first_on_node else None))


def _require_same(facts: dict[str, Any] | None) -> None:
    first: Any
    first, *others = gather(facts)
    for index, theirs in enumerate(others, 1):
        if theirs is not None and theirs != first:
            names = [name for name in first | theirs if theirs.get(name, ...) != first.get(name, ...)]
            remedy = "Every node needs the same command, and the same files under the same paths."
            raise InputError(f"Rank {index} differs from rank 0 in {', '.join(names)}. {remedy}")
