"""A report from a study's declarations, whose finding names the gates that failed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isnan
from typing import Any

from ..study import Report
from . import gates as gating
from .contrasts import Contrast
from .gates import Gate
from .measures import Measure, format_as, in_words, of_difference

_MOST_NAMED = 3


def build_report(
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
    named = [*declared.values(), *(contrast_measure(one, declared) for one in contrasts)]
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


def contrast_measure(contrast: Contrast, declared: Mapping[str, Measure]) -> Measure:
    """The measure of a contrast's own row among the estimates."""
    measure = declared[contrast.measure]
    label = f"{measure.label}: {contrast.test}"
    return Measure(contrast.key[1], label, of_difference(measure.unit))


def caveat(gates: Iterable[Gate], declared: Mapping[str, Measure]) -> str:
    """Sentences that name the gates that did not pass, each after a space. There may be none."""

    def named(some: Iterable[Gate]) -> tuple[str, str]:
        told = list(dict.fromkeys(_gate_text(gate, declared[gate.measure]) for gate in some))
        rest = len(told) - _MOST_NAMED
        listed = "; ".join([*told[:_MOST_NAMED], *[f"and {rest} more"] * (rest > 0)])
        return f"gate{'s' * (len(told) > 1)}", listed

    gates = list(gates)
    failed, unclear = named(g for g in gates if g.failed), named(g for g in gates if g.unclear)
    return (f" Read this with its failed {failed[0]}: {failed[1]}." if failed[1] else "") + (
        f" More cases may settle the {unclear[0]} too close to call: {unclear[1]}."
        if unclear[1]
        else ""
    )


def _gate_text(gate: Gate, measure: Measure) -> str:
    where = f" in {gate.condition}" * bool(gate.condition)
    if isnan(gate.value):
        return f'"{measure.label}"{where} was not measured'
    value, threshold = (format_as(x, measure.unit) for x in (gate.value, gate.threshold))
    if gate.test.startswith(("with an interval", "clearly")):
        value = in_words(gate.found, measure.unit)
    return f'"{measure.label}"{where} is {value} (wanted: {gate.test} {threshold})'
