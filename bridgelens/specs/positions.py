"""How users name tokens: by number, by kind, by label, by their text or by who said them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from ..errors import BridgelensError, integer, is_integer
from .frozen import Value, as_list

KINDS = ("fed", "generated")


_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


class Selector(Value):
    """Positions that can be combined with any others, by `&` and `|`."""

    def __and__(self, other: Positions) -> Combined:
        return Combined("&", self, other)

    def __or__(self, other: Positions) -> Combined:
        return Combined("|", self, other)

    __rand__, __ror__ = __and__, __or__


@dataclass(frozen=True, eq=False, repr=False)
class Combined(Selector):
    """The tokens that both parts select, or that either does."""

    operator: Literal["&", "|"]
    first: Positions
    second: Positions

    def __post_init__(self) -> None:
        if self.first is None or self.second is None:
            raise BridgelensError(
                "None cannot be combined with a selector. For all, use slice(None)."
            )
        self._set(first=frozen_positions("A part", self.first))
        self._set(second=frozen_positions("A part", self.second))

    def __repr__(self) -> str:
        return f"({self.first!r} {self.operator} {self.second!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Selector):
    """A Python slice of an agent's tokens, as data that can be saved."""

    start: int | None
    stop: int | None
    step: int | None

    def __post_init__(self) -> None:
        for name, value in self._fields().items():
            if value is not None:
                least = 1 if name == "step" else None
                self._set(**{name: integer(f"A slice's {name}", value, least)})

    def __repr__(self) -> str:
        return repr(slice(self.start, self.stop, self.step))


@dataclass(frozen=True, eq=False, repr=False)
class Role(Selector):
    """The tokens of the content of one role's chat messages, without the template's own words.

    Whatever the agent generates counts as the assistant's, as does text that is fed after a chat.

    Args:
        role: Such as "system", "user", "assistant" or "tool".

    Example:
        >>> edge = bl.Steer("A", site, torch.ones(model.width), positions=bl.Role("user"))
    """

    role: str

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise BridgelensError(
                f"There is no role {self.role!r}. Choose from {', '.join(_ROLES)}."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Span(Selector):
    """The tokens that overlap each match of `text`.

    Args:
        text: What to look for, or a list with one text per row.
        within: Keeps the matches inside a call with that label or, if no call has it, inside that
            text.
        missing: Whether a row without a match is an "error", or one to "skip".

    Example:
        >>> found = bl.Context(model).read("A", "Monday, Tuesday,", site, positions=bl.Span(","))
        >>> found[site].shape
        torch.Size([1, 2, 768])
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


Positions: TypeAlias = int | str | slice | Selector | Sequence[Any] | None
SELECTORS = (Combined, Role, Slice, Span)


def parts_of(positions: Positions) -> list[Positions]:
    """The simple selections that some positions are made of."""
    if isinstance(positions, Combined):
        return [*parts_of(positions.first), *parts_of(positions.second)]
    return [positions]


def _texts(name: str, value: object) -> str | tuple[str, ...]:
    texts = as_list(value) if not isinstance(value, str) else [value]
    if not (isinstance(texts, list) and texts and all(isinstance(t, str) and t for t in texts)):
        raise BridgelensError(
            f"A Span's {name} must be non-empty text, or a list with one per row, not {value!r}."
        )
    return value if isinstance(value, str) else tuple(texts)


def frozen_positions(name: str, value: Any) -> Positions:
    """`value` as None, a string, a selector, a tuple of ints, or one such tuple per row."""
    if isinstance(value, slice):
        return Slice(value.start, value.stop, value.step)
    if value is None or isinstance(value, Selector) or (isinstance(value, str) and value):
        return value
    items = as_list(value)
    items = [as_list(item) for item in items] if isinstance(items, list) else [items]
    if items and all(map(is_integer, items)):
        return tuple(map(int, items))
    if all(isinstance(row, list) and all(map(is_integer, row)) for row in items) and any(items):
        return tuple(tuple(map(int, row)) for row in items)
    raise BridgelensError(
        f"{name}={value!r} selects no tokens. Give an int, a list of ints, one list of ints per "
        "row, 'fed', 'generated', the label of a call, a slice, a bl.Span or a bl.Role."
    )


def row_counts(positions: Positions) -> list[int]:
    """The number of rows of each part of `positions` that is given per row."""
    if isinstance(positions, Combined):
        return [count for part in parts_of(positions) for count in row_counts(part)]
    if isinstance(positions, Span):
        return [len(part) for part in (positions.text, positions.within) if isinstance(part, tuple)]
    if isinstance(positions, tuple) and isinstance(positions[0], tuple):
        return [len(positions)]
    return []
