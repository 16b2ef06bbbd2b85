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


def literal(cell: str, *, strip: bool = True) -> Any:
    """What a cell spells, with its numbers as text, or None if it spells nothing."""
    try:
        try:
            return _texts(json.loads(cell, parse_int=str, parse_float=str), strip)
        except ValueError:
            # NumPy prints ['a' 'b'], which Python would join, and array([...], dtype=object).
            python = _NUMPY.sub(lambda m: (m["value"] or "") + (", " if m["gap"] else ""), cell)
            with warnings.catch_warnings(action="ignore"):
                return _texts(ast.literal_eval(python), strip)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _texts(value: Any, strip: bool) -> Any:
    if isinstance(value, dict):
        return {str(key).strip(): _texts(part, strip) for key, part in value.items()}
    if isinstance(value, list):
        return [_texts(part, strip) for part in value]
    if isinstance(value, str | int | float):
        text = str(value).encode().decode()  # which finds half of a character
        return text.strip() if strip else text
    return value
