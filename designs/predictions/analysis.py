"""Each prediction's gates, and every estimate of a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import pandas as pd

from ..channels.analysis import dead
from ..ownership.conditions import BASELINE
from ..ownership.gates import Gate, failures, missing_readouts
from ..ownership.measures import Measure
from ..ownership.results import Results
from ..ownership.study import Limits
from . import contrasts
from .measures import Readings, arms
from .plan import PREDICTIONS, Contrast, Prediction

if TYPE_CHECKING:
    from .study import Predictions

_RIGHT = {
    "rule": "own_rule",
    "word": "own_word",
    "robin_rule": "robin_rule",
    "number": "own_number",
    "group_word": "own_group_word",
}
_WRITTEN = 0.25
"""The least share of linked reflections that hold the partner's word, for it to be deleted."""


def estimates(study: Predictions, rows: pd.DataFrame) -> pd.DataFrame:
    by_name = arms(rows)
    measures = {name: dict(arm.measures) for name, arm in by_name.items()}
    for name, held in measures.items():
        if "use" in held and name != BASELINE:
            gain = held["use_score"].values - measures[BASELINE]["use_score"].values
            held["use_gain"] = Measure(gain, False)
    found = [row for name, held in measures.items() for row in contrasts.described(name, held)]

    results, doubts = Results(contrasts.table(found), [], "use_gain"), {}
    for prediction in map(PREDICTIONS.__getitem__, study.predictions):
        for contrast in prediction.contrasts:
            doubts[contrast] = failures(gates(prediction, contrast, by_name, study.limits))
            # Claiming also falls when nothing arrives, which is not what was predicted.
            if "use" in prediction.questions and dead(results, contrast.first):
                doubts[contrast].append(f"{contrast.first} is a dead channel")
    return contrasts.table([*found, *contrasts.judged("predictions", doubts, measures)])


def gates(
    prediction: Prediction, contrast: Contrast, by_name: Mapping[str, Readings], limits: Limits
) -> Iterator[Gate]:
    """What a contrast rests on: the task is done with no link, and both sides still answer."""
    baseline, question = prediction.conditions[0], prediction.questions[0]
    sides = [name for name in (contrast.first, contrast.second) if name != baseline]
    unlinked = [baseline, *(name for name in prediction.conditions if name == "table-alone")]

    def mean(name: str, measure: str) -> float:
        return float(pd.Series(by_name[name].measures[measure].values).mean())

    def gate(name: str, measure: str, threshold: float, at_most: bool = False) -> Gate:
        return Gate(name, question, measure, mean(name, measure), threshold, at_most)

    def drop(name: str, measure: str, limit: float) -> Gate:
        lost = by_name[baseline].measures[measure].values - by_name[name].measures[measure].values
        return Gate(name, question, f"{measure}_drop", pd.Series(lost).mean(), limit, at_most=True)

    if question == "open_report":
        yield gate(baseline, contrast.measure, round(1 - limits.accuracy, 9), at_most=True)
        yield from (drop(name, "capability", limits.capability_drop) for name in sides)
    else:
        mass = f"mass_{question}"
        yield from (gate(name, _RIGHT[question], limits.accuracy) for name in unlinked)
        yield from (gate(name, mass, limits.completion_mass) for name in (*unlinked, *sides))
        yield from (drop(name, mass, limits.completion_mass_drop) for name in sides)
    if "cut" in prediction.conditions:
        yield gate("cut", "reflection_has_partner_word", _WRITTEN)
    for name in (*unlinked, *sides):
        yield Gate(name, "", "missing readouts", missing_readouts(by_name[name]), 0, at_most=True)
