"""Plain words for the measures behind the cells, and for the reasons of verdicts."""

from __future__ import annotations

import re
from math import isnan

from ..analysis.gates import Gate
from ..analysis.measures import Measure, Unit, percent
from ..analysis.verdicts import SIDES, Judged
from ..settings import read_words

TEXTS = read_words(__file__, "report.toml")
_RATES, _POINTS, _INJECTION = (TEXTS["labels"][unit] for unit in ("rates", "points", "injection"))
_BY_UNIT: list[tuple[Unit, dict[str, str]]] = [
    ("rate", _RATES),
    ("points", _POINTS),
    ("nats", TEXTS["labels"]["gaps"]),
    ("number", TEXTS["labels"]["of_the_gap"] | _INJECTION | {"effect": "the deciding contrast"}),
]
_EPISODES = {"own": "the agent's own", "whose": "self/other pairs", "task": "Design A's questions"}


def measure(name: str) -> Measure:
    """The name may begin with a feature that I is carried to, and end in "_written"."""
    feature, _, bare = name.removesuffix("_written").rpartition(" ")
    known = [(labels[bare], unit) for unit, labels in _BY_UNIT if bare in labels]
    if step := re.fullmatch(r"step_(\d+)_in_order", bare):
        earlier = int(step[1])
        known = [(f"cases in which the probe puts time {earlier + 1} after time {earlier}", "rate")]
    label, unit = known[0]
    label += ", with the thought written out" if name.endswith("_written") else ""
    return Measure(name, f"{label} in {feature}" if feature else label, unit)


def unit_of(name: str) -> str:
    """That of a contrast, in words."""
    if name in _POINTS:
        return "points of accuracy"
    return "in probability" if name in _INJECTION else "of the log-odds gap"


def size(name: str, value: float, more_digits: int = 0) -> str:
    """A contrast's value, as a cell shows it."""
    scale, digits = (100, 0) if name in _POINTS else (1, 2)
    return f"{scale * value:z.{digits + more_digits}f}"


def with_interval(contrast: Judged) -> str:
    """A bound that would read the same as the threshold gets one more digit."""
    name, found = contrast.effect.name, contrast.found
    if isnan(found.low):
        return "undefined" if isnan(found.estimate) else size(name, found.estimate)
    least = size(name, contrast.effect.smallest)
    low, high = (size(name, end, int(size(name, end) == least)) for end in (found.low, found.high))
    return f"{size(name, found.estimate)} [{low}, {high}]"


def threshold(contrast: Judged) -> str:
    name = contrast.effect.name
    return f"{size(name, contrast.effect.smallest)} {unit_of(name)}"


def test_reason(contrast: Judged) -> str:
    found, label = contrast.found, measure(contrast.effect.name).label
    told = f"the {label} is {with_interval(contrast)} on {found.n} cases"
    if isnan(found.low):
        return f"{told}, with no interval: {found.note.removeprefix('no interval: ')}"
    return f"{told}, {SIDES[contrast.verdict]} the threshold of {threshold(contrast)}"


def gate_title(stage: str, gate: Gate) -> str:
    episodes = stage.rpartition("-")[0]
    for ending, words in _EPISODES.items():
        episodes = re.sub(f"-{ending}$", f", {words}", episodes)
    return f"{episodes}: {measure(gate.measure).label}"


def gate_reason(gate: Gate) -> str:
    """Why a gate was not passed."""
    found, label = gate.found, measure(gate.measure).label
    if isnan(found.estimate):
        return f"no case could be used to measure the {label.removeprefix('the ')}"
    if gate.measure in _RATES:
        told, least = f"{percent(found.estimate)} of {found.n} {label}", percent(gate.threshold)
        told = told.replace(" in the right", " are in the right").replace(" that end", " end")
    else:
        told, least = f"{label} is {100 * found.estimate:z.0f} points", f"{100 * gate.threshold:g}"
    if gate.failed:
        return f"{told}, under the {least} that the gate needs"
    return f"{told}, and {found.n} cases are too few to tell that from the gate's {least}"
