"""Lists and dicts that were saved in a cell of text, as JSON, Python or NumPy writes them."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY = re.compile(
    rf"""\barray(?=\()|,\s*+dtype=(?:{_STRING}|\w+)"""
    rf"""|(?P<value>{_STRING}|[]}})]|[\w.]++)(?P<gap>\s++(?=['"{{[\w-]))?"""
)


def literal(cell: str) -> Any:
    """What a cell spells, with its numbers as text, or None if it spells nothing."""
    try:
        try:
            return _texts(json.loads(cell, parse_int=str, parse_float=str))
        except ValueError:
            # NumPy prints ['a' 'b'], which Python would join, and array([...], dtype=object).
            python = _NUMPY.sub(lambda m: (m["value"] or "") + ", " * bool(m["gap"]), cell)
            with warnings.catch_warnings(action="ignore"):
                return _texts(ast.literal_eval(python))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key).strip(): _texts(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_texts(part) for part in value]
    if isinstance(value, str | int | float):
        return str(value).encode().decode().strip()  # which finds half of a character
    return value
