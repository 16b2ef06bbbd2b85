"""Telling whether two things are the same, and saying how they differ."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_UNSET = object()


def plain(value: Any) -> Any:
    """A value as JSON data that is the same in every process: no addresses, no order of sets."""
    if isinstance(value, Enum):
        return plain(value.value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseModel):
        return plain(dict(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(plain, value), key=json.dumps)
    if isinstance(value, Sequence):
        return [plain(item) for item in value]
    return to_jsonable_python(value, fallback=lambda other: type(other).__qualname__)


def digest(value: Any, *contents: bytes) -> str:
    """The SHA-256 of a value, and of any files' contents with it."""
    hashed = hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode())
    for content in contents:
        hashed.update(content)
    return hashed.hexdigest()


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One line for each value that differs, such as `seed: 0 -> 1`."""
    return [f"{key}: {_shown(a)} -> {_shown(b)}" for key, a, b in _differing("", old, new)]


def bullets(lines: Sequence[str], most: int = 12) -> str:
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *more])


def _differing(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            inner = f"{path}.{key}" if path else key
            yield from _differing(inner, old.get(key, _UNSET), new.get(key, _UNSET))
    elif old != new and (old == old or new == new):  # NaN stands for NaN
        yield path, old, new


def _shown(value: Any) -> str:
    text = "not set" if value is _UNSET or value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."
