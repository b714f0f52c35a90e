"""Helpers for column names and cell values that all table readers share."""

from typing import Any


def same_name(column: str, name: str) -> bool:
    return column.strip().casefold() == name.strip().casefold()


def without_nulls(value: Any) -> Any:
    """Remove null fields, which Arrow adds to each object for the fields that only others in its column have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
