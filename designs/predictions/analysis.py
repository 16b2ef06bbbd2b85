"""Each prediction's gates, and every estimate of a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pandas as pd

from ..analysis.contrasts import Contrast
from ..analysis.estimates import measure_rows, table
from ..analysis.gates import Gate, Test, failures
from ..analysis.verdicts import estimate_table
from ..linked.answers import Arm
from ..linked.conditions import BASELINE
from ..linked.gates import complete, fall, run_gate
from ..linked.limits import Limits
from ..linked.results import LinkResult
from .config import PredictionsConfig
from .measures import MEASURES, arms
from .plan import PREDICTIONS, Prediction

_RIGHT = {
    "rule": "own_rule",
    "word": "own_word",
    "robin_rule": "robin_rule",
    "number": "own_number",
    "group_word": "own_group_word",
}
_WRITTEN = 0.25
"""The least share of linked reflections that hold the partner's word, for it to be deleted."""


def estimates(study: PredictionsConfig, rows: pd.DataFrame) -> pd.DataFrame:
    by_name = arms(rows)
    values = {name: dict(arm.measures) for name, arm in by_name.items()}
    for name, arm in by_name.items():
        if arm.has("use") and name != BASELINE:
            values[name] |= arm.changes(by_name[BASELINE], [MEASURES["use_gain"]])
    found = [row for name, held in values.items() for row in measure_rows(name, held, MEASURES)]

    results, doubts = LinkResult(table(found), []), {}
    for prediction in map(PREDICTIONS.__getitem__, study.predictions):
        for contrast in prediction.contrasts:
            doubts[contrast] = failures(gates(prediction, contrast, by_name, study.limits))
            # Claiming also falls when nothing arrives, which is not what was predicted.
            if "use" in prediction.questions and results.dead(contrast.first):
                doubts[contrast].append(f"{contrast.first} is a dead channel")
    return estimate_table(found, values, MEASURES, doubts)


def gates(
    prediction: Prediction, contrast: Contrast, by_name: Mapping[str, Arm], limits: Limits
) -> Iterator[Gate]:
    """What a contrast rests on: the task is done with no link, and both sides still answer."""
    baseline, question = prediction.conditions[0], prediction.questions[0]
    sides = [name for name in (contrast.first, contrast.second) if name != baseline]
    unlinked = [baseline, *(name for name in prediction.conditions if name == "table-alone")]

    def gate(name: str, measure: str, threshold: float, test: Test = "at least") -> Gate:
        return run_gate(by_name[name], Gate(measure, threshold, name, test))

    def drop(name: str, measure: str, limit: float) -> Gate:
        return fall(name, by_name[name], by_name[baseline], measure, limit)

    if question == "open_report":
        yield gate(baseline, contrast.measure, round(1 - limits.accuracy, 9), "at most")
        yield from (drop(name, "capability", limits.capability_drop) for name in sides)
    else:
        mass = f"mass_{question}"
        yield from (gate(name, _RIGHT[question], limits.accuracy) for name in unlinked)
        yield from (gate(name, mass, limits.completion_mass) for name in (*unlinked, *sides))
        yield from (drop(name, mass, limits.completion_mass_drop) for name in sides)
    if "cut" in prediction.conditions:
        yield gate("cut", "reflection_has_partner_word", _WRITTEN)
    yield from (complete(name, by_name[name]) for name in (*unlinked, *sides))
