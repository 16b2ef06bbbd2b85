"""A cell of any type as text, or as lists and dicts of text."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from datetime import datetime
from typing import Any

MAX_DEPTH = 30
TOO_DEEP = f"this row is nested too deeply, over the limit of {MAX_DEPTH}. Flatten it."


class Pairs(list):
    """A JSON object, in which a repeated key still shows."""


class Number(str):
    """A number that the file stores as a number, and whose point therefore marks decimals."""


def clean(value: Any, *, spaces: bool = False, depth: int = 1) -> Any:
    """Text has composed accents and, unless `spaces` are kept, plain ones and none around it."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value = unicodedata.normalize("NFC", value.encode().decode())
            except UnicodeError:
                raise ValueError(
                    "a \\u escape holds half of a character. Complete or delete it."
                ) from None
        return str(value) if spaces else value.replace("\xa0", " ").strip()
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, Pairs | Mapping):
        pairs = value if isinstance(value, Pairs) else value.items()
        return {clean(as_text(k)): clean(v, spaces=spaces, depth=depth + 1) for k, v in pairs}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [clean(item, spaces=spaces, depth=depth + 1) for item in value]
    return clean(as_text(value), spaces=spaces)


def as_text(value: Any) -> str:
    """One value as CSV or JSON would hold it. A missing one is empty."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # One gap turns a column of whole numbers into floats.
        return "" if value != value else Number(str(value).removesuffix(".0"))
    if isinstance(value, datetime) and value == value:  # A spreadsheet's date is its midnight.
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode()
    return "" if type(value).__name__ in ("NoneType", "NAType", "NaTType") else str(value)
