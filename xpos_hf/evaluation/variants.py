"""The variants in which one model is evaluated: under each attention mask, and with look-back or rereading."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import InputError

logger = logging.getLogger(__name__)

Counts = int | Sequence[int] | None

# A suffix for the model's label, and overrides for its config.
Variant = tuple[str, dict[str, Any]]


def variants_of(
    name: str, config: Any, masks: Sequence[str | int] | None, lookback: Counts, reread: Counts
) -> list[Variant]:
    """List a model's variants. Look-back and rereading exclude each other, so each value gives one for each mask."""
    keys, tokens = ([counts] if isinstance(counts, int) else list(counts or ()) for counts in (lookback, reread))
    if any(count < 0 for count in keys):
        raise InputError("The number of look-back keys must be at least 0.")
    if config.model_type != "xpos":
        for counts, feature in ((keys, "look-back"), (tokens, "rereading")):
            if counts:
                logger.warning("%s is not an xPos model, so it is measured without %s.", name, feature)
        return list(_masks(name, config, masks))

    variants = []
    for suffix, mask in _masks(name, config, masks):
        is_blockwise = mask.get("blockwise", config.blockwise)
        if any(keys) and not is_blockwise and not masks:
            logger.warning("%s has full attention, which needs no look-back.", name)
        ways = [(f", look-back {count}", count, 0) for count in keys if is_blockwise]
        ways += [(f", rereading {count}", 0, count) for count in tokens]
        size = mask.get("attention_block_size", config.attention_block_size)
        own = min(config.reread_tokens, size)
        if own and config.stated("reread_tokens") is None:  # It follows the mask, and is off under full attention.
            own = _changed(config, mask).reread_tokens
        for way, *counts in ways or [("", config.lookback_keys * is_blockwise, own)]:
            overrides = mask | dict(zip(("lookback_keys", "reread_tokens"), counts, strict=True))
            try:
                _changed(config, overrides).check_values()
            except ValueError as error:
                raise InputError(f"{name}: {error}") from None
            variants.append((suffix + way, overrides))
    return variants


def _changed(config: Any, overrides: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    config.update(overrides)
    return config


def _masks(name: str, config: Any, masks: Sequence[str | int] | None) -> Iterator[Variant]:
    if masks and config.model_type != "xpos":
        logger.warning("%s is not an xPos model, so it keeps its own mask.", name)
    if not masks or config.model_type != "xpos":
        yield "", {}
        return
    for mask in (str(mask).lower() for mask in masks):
        if mask in ("blockwise", "full"):
            yield f", {mask}", {"blockwise": mask == "blockwise"}
            continue
        if not mask.isdecimal():
            raise InputError(f"A mask is 'blockwise', 'full' or a block size; got {mask!r}.")
        yield f", blocks of {mask}", {"blockwise": True, "attention_block_size": int(mask)}
