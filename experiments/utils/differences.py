"""Saying how two things differ."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_UNSET = object()


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One line for each value that differs, such as `seed: 0 -> 1`."""
    return [f"{key}: {_show(a)} -> {_show(b)}" for key, a, b in _differing("", old, new)]


def bullets(lines: Sequence[str], most: int = 12) -> str:
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *more])


def with_commas(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _differing(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            inner = f"{path}.{key}" if path else key
            yield from _differing(inner, old.get(key, _UNSET), new.get(key, _UNSET))
    elif old != new and (old == old or new == new):  # NaN stands for NaN
        yield path, old, new


def _show(value: Any) -> str:
    text = "not set" if value is _UNSET or value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."
