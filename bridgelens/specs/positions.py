"""How users name tokens: by number, by kind, by label or by their text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from ..errors import BridgelensError, is_integer
from .frozen import Value, as_list

KINDS = ("fed", "generated")


@dataclass(frozen=True, eq=False, repr=False)
class Span(Value):
    """The tokens that overlap each match of `text`.

    Args:
        text: What to look for, or a list with one text per row.
        within: Keeps the matches inside a call with that label or, if no call has it, inside that
            text.
        missing: Whether a row without a match is an "error", or one to "skip".
    """

    text: str | Sequence[str]
    _: KW_ONLY
    within: str | Sequence[str] | None = None
    missing: Literal["error", "skip"] = "error"

    def __post_init__(self) -> None:
        self._set(text=_texts("text", self.text))
        if self.within is not None:
            self._set(within=_texts("within", self.within))
        if self.missing not in ("error", "skip"):
            raise BridgelensError(f"missing must be 'error' or 'skip', not {self.missing!r}.")


Positions: TypeAlias = int | str | Span | Sequence[Any] | None


def _texts(name: str, value: object) -> str | tuple[str, ...]:
    texts = as_list(value) if not isinstance(value, str) else [value]
    if not (isinstance(texts, list) and texts and all(isinstance(t, str) and t for t in texts)):
        raise BridgelensError(
            f"A Span's {name} must be non-empty text, or a list with one per row, not {value!r}."
        )
    return value if isinstance(value, str) else tuple(texts)


def frozen_positions(name: str, value: Any) -> Positions:
    """`value` as None, a string, a Span, a tuple of ints, or one such tuple per row."""
    if value is None or isinstance(value, Span) or (isinstance(value, str) and value):
        return value
    items = as_list(value)
    items = [as_list(item) for item in items] if isinstance(items, list) else [items]
    if items and all(map(is_integer, items)):
        return tuple(map(int, items))
    if all(isinstance(row, list) and all(map(is_integer, row)) for row in items) and any(items):
        return tuple(tuple(map(int, row)) for row in items)
    raise BridgelensError(
        f"{name}={value!r} selects no tokens. Give an int, a list of ints, one list of ints per "
        "row, 'fed', 'generated', the label of a call, or a bl.Span."
    )


def row_counts(positions: Positions) -> list[int]:
    """The number of rows of each part of `positions` that is given per row."""
    if isinstance(positions, Span):
        return [len(part) for part in (positions.text, positions.within) if isinstance(part, tuple)]
    if isinstance(positions, tuple) and isinstance(positions[0], tuple):
        return [len(positions)]
    return []
