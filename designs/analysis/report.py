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
        measure, where = declared[gate.measure], f"{gate.condition}: " if gate.condition else ""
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
    gates = list(gates)
    sentences = {
        " Read this with its failed {gates}: {names}.": [g for g in gates if g.failed],
        " More cases may settle the {gates} too close to call: {names}.": [
            g for g in gates if g.unclear
        ],
    }
    text = ""
    for sentence, some in sentences.items():
        names = list(dict.fromkeys(_gate_text(gate, declared[gate.measure]) for gate in some))
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"]
        if names:
            text += sentence.format(gates="gates" if names[1:] else "gate", names="; ".join(names))
    return text


def _gate_text(gate: Gate, measure: Measure) -> str:
    where = f" in {gate.condition}" if gate.condition else ""
    if isnan(gate.value):
        return f'"{measure.label}"{where} was not measured'
    value, threshold = (format_as(x, measure.unit) for x in (gate.value, gate.threshold))
    if gate.test.startswith(("with an interval", "clearly")):
        value = in_words(gate.found, measure.unit)
    return f'"{measure.label}"{where} is {value} (wanted: {gate.test} {threshold})'
