"""Whether labels are classes or amounts, and whether they are spelled alike."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from bridgelens import BridgelensError
from bridgelens.designs.probing import Example

from .sources import Source

MOST_CLASSES = 20
"""Whole numbers of more values than this are amounts, unless they count up without a gap."""
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum):?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def inferred_task(source: Source, examples: Sequence[Example]) -> str:
    """Classification, unless nine labels in ten are numbers that do not look like names."""
    counts = Counter(example.label for example in examples)
    numbers = {label: value for label in counts if (value := _number(label)) is not None}
    if (share := sum(map(counts.__getitem__, numbers)) / len(examples)) < 0.9:
        if share >= 0.5:
            source.notes.append(
                f"Most labels look like numbers, but {min(counts.keys() - numbers)!r:.40} does "
                "not, and classification was chosen. For the other, give --task regression."
            )
        return "classification"
    values = set(numbers.values())
    is_numbering = min(values) in (0, 1) and max(values) - min(values) == len(values) - 1
    are_names = all(map(float.is_integer, values)) and (
        len(values) <= MOST_CLASSES or (is_numbering and len(values) <= len(examples) / 2)
    )
    task, other = ("classification", "regression")[:: 1 if are_names or len(values) < 3 else -1]
    source.notes.append(
        f"The labels look like numbers, with {len(values)} values from {min(values):g} to "
        f"{max(values):g}, and {task} was chosen. For the other, give --task {other}."
    )
    return task


def as_amounts(source: Source, examples: Sequence[Example]) -> list[Example]:
    """The examples whose label is a number, which is then spelled as Python does."""
    labels = dict.fromkeys(example.label for example in examples)
    numbers = {label: value for label in labels if (value := _number(label)) is not None}
    if commas := [label for label in numbers if "," in label]:
        is_mixed = any("." in label for label in numbers)
        if is_mixed or all(map(_THOUSANDS.fullmatch, commas)):
            raise BridgelensError(
                f"In {source}, the comma in the label {commas[0]!r} could mark decimals or "
                "thousands. Write decimals with a point, and thousands with no mark."
            )
    if _TOTAL.fullmatch(examples[-1].text):
        source.leave_out(examples[-1].line, "it is a row of totals.")
    for example in examples:
        if example.label not in numbers:
            source.leave_out(example.line, f"the label {example.label!r:.40} is not a number.")
    return [
        e._replace(label=repr(numbers[e.label])) for e in examples if e.line not in source.faults
    ]


def require_one_spelling(files: Iterable[tuple[Source, Sequence[Example]]], field: str) -> None:
    """Labels such as "Yes" and "yes." would pass for two classes, and 4 and 4.0 for two groups."""
    key: Callable[[str], Hashable] = _label_key if field == "label" else _group_key
    first: dict[Hashable, tuple[str, Source, int]] = {}
    for source, examples in files:
        lines: dict[str, int] = {}
        for example in examples:
            lines.setdefault(getattr(example, field) or "", example.line)
        for name, line in lines.items():
            other, where, at = first.setdefault(key(name), (name, source, line))
            if other != name:
                place = f"{where.unit} {at}" + f" of {where.name}" * (where is not source)
                problem = f"the {field} {name!r} looks like {other!r} on {place}."
                raise source.error(line, f"{problem} Spell them alike, or less alike.")


def spelled_number(text: str) -> str | float:
    """The number that a spreadsheet wrote as 4.0, 4,0 or 4E+00. Other text stays as it is."""
    spelled = re.fullmatch(r"-?(0|[1-9]\d{0,8})([.,]\d+)?([eE][+-]\d+)?", text)
    return float(text.replace(",", ".")) if spelled else text


def _label_key(label: str) -> Hashable:
    return spelled_number(
        re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", label).casefold())
    )


def _group_key(group: str) -> Hashable:
    return re.sub(r"^(\d+)[.,]0+$", r"\1", group) if group.endswith("0") else group


def _number(label: str) -> float | None:
    text = unicodedata.normalize("NFKC", label).replace("\u2212", "-")
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None
