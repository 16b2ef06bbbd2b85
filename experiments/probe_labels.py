"""Whether labels are classes or amounts, and whether they are spelled alike."""

from __future__ import annotations

import copy
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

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
    # As `probes.train` does, give up on classes of which most would have one example.
    could_be_classes = len(counts) <= max(MOST_CLASSES, len(examples) / 2)
    if task == "regression" and could_be_classes and (why := _no_amounts(source, examples)):
        source.notes.append(
            f"The labels look like numbers, but classification was chosen, since regression "
            f"cannot read them. {why}"
        )
        return "classification"
    source.notes.append(
        f"The labels look like numbers, with {len(values)} values from {min(values):g} to "
        f"{max(values):g}, and {task} was chosen. For the other, give --task {other}."
    )
    return task


def _no_amounts(source: Source, examples: Sequence[Example]) -> str | None:
    """Why regression would refuse the file, if it would."""
    trial = copy.copy(source)
    trial.faults = dict(source.faults)
    try:
        trial.require_few_faults(len({e.line for e in as_amounts(trial, examples)}))
    except BridgelensError as error:
        return str(error)
    return None


def as_amounts(source: Source, examples: Sequence[Example], needed: bool = True) -> list[Example]:
    """The examples whose label is a number, which is then spelled as Python does.

    If labels are not `needed`, the other examples stay, with none.
    """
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
    others = [example for example in examples if example.label not in numbers]
    if needed:
        for example in others:
            source.leave_out(example.line, f"the label {example.label!r:.40} is not a number.")
    elif words := [example.label for example in others if example.label]:
        source.notes.append(
            f"In {source.name}, {len(words)} labels are no numbers, and are not scored: "
            f"{_listed(words)}."
        )
    kept = (example for example in examples if example.line not in source.faults)
    return [e._replace(label=str(numbers.get(e.label, ""))) for e in kept]


def as_classes(
    source: Source, examples: Sequence[Example], classes: Collection[str]
) -> list[Example]:
    """The examples with each label spelled as its class is: true as True, and 1.0 as 1."""
    keyed = {_label_key(name): name for name in classes}
    labels = [example.label for example in examples if example.label]
    spelled = {x: x if x in classes else keyed.get(_label_key(x), x) for x in set(labels)}
    if unknown := [label for label in labels if spelled[label] not in classes]:
        told = (
            f"In {source.name}, {len(unknown)} of the {len(labels)} labels are none of the probe's "
            f"classes: {_listed(unknown)}. Those are {_listed(classes)}."
        )
        # Two schemes may share a name or two, as parts of speech and relations do "det".
        if 2 * len(unknown) > len(labels):
            raise BridgelensError(f"{told} Spell them alike, or name another column with --label.")
        source.notes.append(f"{told} Such examples count as errors.")
    return [e._replace(label=spelled.get(e.label, "")) for e in examples]


def is_heading(labels: Sequence[Any], classes: Collection[str]) -> bool:
    """Whether the first label is the column's name: a word that no other row has."""
    first = labels[0]
    if not isinstance(first, str) or not first or _number(first) is not None or not labels[2:]:
        return False
    others = {label for label in (*labels[1:], *classes) if isinstance(label, str)}
    return _label_key(first) not in map(_label_key, others)


def _listed(labels: Iterable[str]) -> str:
    names = [f"{name!r:.40}" for name, _ in Counter(labels).most_common()]
    return ", ".join(names[:10]) + f" and {len(names) - 10} more" * (len(names) > 10)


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
