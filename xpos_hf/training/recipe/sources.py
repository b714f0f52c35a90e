"""Parsing a run's data sources and their options, from a recipe or from `--data`."""

import difflib
import logging
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from ...errors import InputError
from ...support.loading import StrPath
from .yaml_values import Unquoted, convert, normal_key

logger = logging.getLogger(__name__)

# A path, or a mapping with the `path` and this source's own options.
Source = StrPath | Mapping[str, Any]

_OPTIONS: dict[str, Any] = {"path": str, "weight": float, "keep_special_tokens": bool}
_OPTIONS |= dict.fromkeys(("text_column", "config", "split", "validation_split", "separator"), str | None)
_OPTIONS |= {"encoding": str}


def parse_sources(sources: Any) -> list[dict[str, Any]]:
    """Parse one source, or a list of sources, into a list of mappings."""
    if sources is None or (isinstance(sources, Unquoted) and sources.lower() in ("", "~", "null")):
        return []
    return [_parse(source) for source in (sources if isinstance(sources, list | tuple) else [sources])]


def chosen_sources(given: Any, listed: Any) -> list[dict[str, Any]]:
    """Return the sources that the caller gave, or else those that the recipe lists."""
    if (sources := parse_sources(given)) and listed:
        logger.warning("Left out the recipe's data.sources: --data takes their place.")
    if not (sources := sources or parse_sources(listed)):
        raise InputError("There is no text to train on. Give --data, or list data.sources in the recipe.")
    return sources


def as_recorded(source: dict[str, Any]) -> dict[str, Any]:
    """Prefix a relative local path with "./", so that it is not mistaken for a Hub name when the run is published."""
    path = source["path"]
    return source | {"path": f"./{path}"} if re.match(r"\w[^:]*$", path) and os.path.exists(path) else source


def unescaped(separator: str) -> str:
    """Turn the escapes for newline and tab, as typed on a command line, into those characters."""
    return separator.replace(r"\r\n", "\n").replace(r"\n", "\n").replace(r"\t", "\t")


def _parse(source: Any) -> dict[str, Any]:
    if isinstance(source, str | os.PathLike):
        source = _inline(os.fspath(source))
    if not isinstance(source, Mapping):
        raise InputError(f"A source is a path, or a mapping with a path; got {source!r}.")
    options = {}
    for key, value in source.items():
        if (name := normal_key(key)) not in _OPTIONS:
            raise InputError(f"A source has no option {key!r}. It takes {', '.join(_OPTIONS)}.")
        options[name] = convert(f"A source's {name}", value, _OPTIONS[name])
    if not options.get("path"):
        raise InputError("Every source needs a path.")
    if not 0 < options.get("weight", 1) < math.inf:
        raise InputError(f"The weight of {options['path']} must be above 0; got {options['weight']}.")
    return options


def _inline(text: str) -> dict[str, Any]:
    """Parse `PATH,name=value,...`. A path that exists is taken whole, since a file name may hold commas."""
    path, *pairs = re.split(r",\s*([\w-]+)\s*=", text)
    options = {normal_key(name): Unquoted(value) for name, value in zip(pairs[::2], pairs[1::2], strict=True)}
    if os.path.exists(text) or not any(difflib.get_close_matches(name, _OPTIONS) for name in options):
        return {"path": str(text)}
    if "separator" in options:
        options["separator"] = Unquoted(unescaped(options["separator"]))
    return {"path": str(path.strip()), **options}
