"""Whether labels are classes or amounts, and whether they are spelled alike."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from bridgelens import BridgelensError
from bridgelens.designs.probing import Example

from ..utils.differences import with_commas
from .amounts import Amounts
from .sources import DataSource

MOST_CLASSES = 20
"""Dates or whole numbers of more values are amounts, unless they count up without a gap."""
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum):?")


def inferred_task(source: DataSource, examples: Sequence[Example]) -> str:
    """Classification, unless most labels are numbers or dates that do not look like names."""
    amounts = Amounts((example.label for example in examples), source.decimal)
    if 2 * sum(example.label in amounts.values for example in examples) <= len(examples):
        return "classification"
    values = set(amounts.values.values())
    is_numbering = min(values) in (0, 1) and max(values) - min(values) == len(values) - 1
    are_names = (amounts.are_dates or all(map(float.is_integer, values))) and (
        len(values) <= MOST_CLASSES or (is_numbering and len(values) <= len(examples) / 2)
    )
    task, other = ("classification", "regression")[:: 1 if are_names or len(values) < 3 else -1]
    source.notes.append(
        f"The labels look like {'dates' if amounts.are_dates else 'numbers'}, with {len(values)} "
        f"values from {min(values):g} to {max(values):g}, and {task} was chosen. For the other, "
        f"give --task {other}."
    )
    return task


def as_amounts(
    source: DataSource, examples: Sequence[Example], needed: bool = True
) -> list[Example]:
    """The examples whose label is a number or a date, which is then spelled as a Python float.

    If labels are not `needed`, the other examples stay, with none.
    """
    amounts = Amounts((example.label for example in examples), source.decimal)
    amounts.require_one_reading(source)
    numbers, kind = amounts.values, "date" if amounts.are_dates else "number"
    if amounts.are_dates:
        source.notes.append(f"The dates of {source.name} were read as years with a fraction.")
    if _TOTAL.fullmatch(examples[-1].text):
        source.leave_out(examples[-1].line, "it is a row of totals.")
    others = [example for example in examples if example.label not in numbers]
    if needed:
        for example in others:
            source.leave_out(
                example.line,
                f"the label {example.label!r:.40} is not a {kind}. Correct it and remove any unit, "
                "such as $ or %, or give --task classification if the labels are classes.",
            )
    elif words := [example.label for example in others if example.label]:
        source.notes.append(
            f"In {source.name}, {len(words)} labels are not {kind}s, and are not scored: "
            f"{_list_labels(words)}."
        )
    kept = (example for example in examples if example.line not in source.faults)
    return [e._replace(label=str(numbers.get(e.label, ""))) for e in kept]


def as_classes(
    source: DataSource, examples: Sequence[Example], classes: Collection[str]
) -> list[Example]:
    """The examples with each label spelled as its class is: true as True, and 1.0 as 1."""
    keyed = {_label_key(name): name for name in classes}
    labels = [example.label for example in examples if example.label]
    spelled = {x: x if x in classes else keyed.get(_label_key(x), x) for x in set(labels)}
    if unknown := [label for label in labels if spelled[label] not in classes]:
        told = (
            f"In {source.name}, {len(unknown)} of the {len(labels)} labels are none of the probe's "
            f"classes: {_list_labels(unknown)}. Those are {_list_labels(classes)}."
        )
        # Two schemes may share a name or two, as parts of speech and relations do "det".
        if 2 * len(unknown) > len(labels):
            raise BridgelensError(f"{told} Spell them alike, or name another column with --label.")
        source.notes.append(f"{told} Such examples count as errors.")
    return [e._replace(label=spelled.get(e.label, "")) for e in examples]


def is_heading(labels: Sequence[Any], classes: Collection[str]) -> bool:
    """Whether the first label is the column's name: a word that no other row has."""
    first = labels[0]
    if not isinstance(first, str) or not first or Amounts([first]).values or not labels[2:]:
        return False
    others = {label for label in (*labels[1:], *classes) if isinstance(label, str)}
    return _label_key(first) not in map(_label_key, others)


def _list_labels(labels: Iterable[str]) -> str:
    return with_commas([f"{name!r:.40}" for name, _ in Counter(labels).most_common()], most=10)


def require_one_spelling(files: Iterable[tuple[DataSource, Sequence[Example]]], field: str) -> None:
    """Labels such as "Yes" and "yes." would pass for two classes, and 4 and 4.0 for two groups."""
    key: Callable[[str], Hashable] = _label_key if field == "label" else _group_key
    first: dict[Hashable, tuple[str, DataSource, int]] = {}
    for source, examples in files:
        lines: dict[str, int] = {}
        for example in examples:
            lines.setdefault(getattr(example, field) or "", example.line)
        for name, line in lines.items():
            other, where, at = first.setdefault(key(name), (name, source, line))
            if other != name:
                place = f"{where.unit} {at}" + ("" if where is source else f" of {where.name}")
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
