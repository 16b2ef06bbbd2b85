"""A report from a study's declarations, whose finding names the gates that failed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isnan
from typing import Any

from ..study import Report
from . import gates as gating
from .contrasts import Contrast
from .gates import Gate
from .measures import Measure, in_words, of_difference, written

_MOST_NAMED = 3


def assembled(
    finding: str,
    declared: Mapping[str, Measure],
    gates: Sequence[Gate],
    rests_on: Iterable[Gate],
    contrasts: Iterable[Contrast] = (),
    **parts: Any,
) -> Report:
    """A study's report.

    Args:
        finding: The result in a sentence or a few.
        declared: The measures by name, with all that gates and contrasts name.
        gates: Every gate that was measured.
        rests_on: Those that the finding rests on. It goes on to name any that failed.
        contrasts: The contrasts among the estimates.
        **parts: The other fields of `Report`.
    """
    named = [*declared.values(), *(contrasted(one, declared) for one in contrasts)]
    for gate in gates:
        measure, where = declared[gate.measure], f"{gate.condition}: " * bool(gate.condition)
        named.append(Measure(gate.name, f"{where}{measure.label}, {gate.test}", measure.unit))
    return Report(
        finding + caveat(rests_on, declared),
        gating.table(gates),
        labels={measure.name: measure.label for measure in named},
        units={measure.name: measure.unit for measure in named},
        **parts,
    )


def contrasted(contrast: Contrast, declared: Mapping[str, Measure]) -> Measure:
    """The measure of a contrast's own row among the estimates."""
    measure = declared[contrast.measure]
    label = f"{measure.label}: {contrast.test}"
    return Measure(contrast.key[1], label, of_difference(measure.unit))


def caveat(gates: Iterable[Gate], declared: Mapping[str, Measure]) -> str:
    """A sentence that names the gates that failed, after a space, or nothing if none did."""
    failed = list(dict.fromkeys(_told(g, declared[g.measure]) for g in gates if not g.passed))
    if not failed:
        return ""
    rest = len(failed) - _MOST_NAMED
    named = "; ".join([*failed[:_MOST_NAMED], *[f"and {rest} more"] * (rest > 0)])
    return f" Read this with its failed gate{'s' * (len(failed) > 1)}: {named}."


def _told(gate: Gate, measure: Measure) -> str:
    where = f" in {gate.condition}" * bool(gate.condition)
    if isnan(gate.value):
        return f'"{measure.label}"{where} was not measured'
    value, threshold = (written(x, measure.unit) for x in (gate.value, gate.threshold))
    value = (
        in_words(gate.found, measure.unit) if gate.test.startswith("with an interval") else value
    )
    return f'"{measure.label}"{where} is {value} (wanted: {gate.test} {threshold})'
