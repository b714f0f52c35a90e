"""What all readers of rows agree on."""

from typing import Any


def same_name(column: str, name: str) -> bool:
    return column.strip().casefold() == name.strip().casefold()


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
