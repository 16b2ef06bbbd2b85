"""The user's own items: from a file, through the study's `items_from`, to a setting."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bridgelens import BridgelensError
from bridgelens.designs import Study

from .tables import line_error, read_table

MAX_ITEMS = 100_000


def takes_items(kind: type[Study]) -> bool:
    return any("items_from" in vars(parent) for parent in kind.__mro__ if parent is not Study)


def read_items(kind: type[Study], path: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """A file's items as plain data. What the study finds wrong in one is told with its line."""
    table = read_table(path)
    if len(table) > MAX_ITEMS:
        raise BridgelensError(f"{path} is over the limit of {MAX_ITEMS:,} items. Use a sample.")
    if table.index.has_duplicates:  # JSON on one line
        table.index = [f"{line} (item {i})" for i, line in enumerate(table.index, 1)]
    try:
        items = kind.items_from(table)
    except BridgelensError as error:
        joint = ", " if str(error).startswith("line ") else ": "
        raise BridgelensError(f"{path}{joint}{error}") from None
    try:
        kind.model_validate(settings | {"items": items})
    except ValidationError as error:
        for found in error.errors():
            match found["loc"]:
                case ("items", int(place), *keys) if len(items) == len(table):
                    where = "".join(f"{key}: " for key in keys if isinstance(key, str))
                    problem = found["msg"].removeprefix("Value error, ").rstrip(".")
                    raise line_error(path, table.index[place], f"{where}{problem}.") from None
    return items
