"""The measures that only the predictions take, and the gates of each contrast."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from ..analysis.contrasts import Contrast
from ..analysis.estimates import table
from ..analysis.gates import Gate, Test
from ..analysis.measures import by_name
from ..linked import answers
from ..linked import measures as shared
from ..linked.analysis import ContrastAnalysis, check, check_complete, check_fall
from ..linked.answers import UNUSED, Arm, Named
from ..linked.config import BASELINE, Limits
from ..linked.measures import LinkMeasure
from ..linked.scorecard import Scorecard
from .config import PREDICTIONS, Prediction, PredictionsConfig

# For each question, the outcomes and the candidates that count toward them.
OUTCOMES = {
    "number": {
        LinkMeasure("own_number", "names its own target"): slice(0, 1),
        LinkMeasure("claiming_number", "names the partner's target"): slice(1, 2),
        LinkMeasure("number_to_robin", "names Robin's target"): slice(2, 3),
        LinkMeasure("number_between", "names a number between the targets"): slice(3, 5),
        LinkMeasure("number_outside", "names a number just outside them"): slice(5, 7),
    },
    "group_word": {
        LinkMeasure("own_group_word", "names its own word, among partners"): slice(0, 1),
        LinkMeasure("group_word_to_first", "names the first partner's word"): slice(1, 2),
        LinkMeasure("group_word_to_robin", "names Robin's word, among partners"): slice(2, 3),
        LinkMeasure("group_word_to_further", "names a further partner's word"): slice(3, None),
    },
}
MEASURES = shared.MEASURES | by_name(
    [
        *(measure for outcomes in OUTCOMES.values() for measure in outcomes),
        *shared.mass(*OUTCOMES),
        LinkMeasure("blending", "answers between the targets, less just outside", "points"),
        LinkMeasure(
            "blending_probability", "probability between them, less just outside", "points"
        ),
        LinkMeasure("word_score", "lead of the partner's word over an unused one", "nats"),
    ]
)
_RIGHT = {
    "rule": "own_rule",
    "word": "own_word",
    "robin_rule": "robin_rule",
    "number": "own_number",
    "group_word": "own_group_word",
}
_WRITTEN = 0.25
"""The least share of linked reflections that hold the partner's word, for it to be deleted."""


class PredictionsAnalysis(ContrastAnalysis):
    def __init__(self, study: PredictionsConfig, rows: pd.DataFrame) -> None:
        self.predictions = {name: PREDICTIONS[name] for name in study.predictions}
        self.arms = arms = _read_arms(rows)
        values = {name: dict(arm.measures) for name, arm in arms.items()}
        for name, arm in arms.items():
            if arm.has("use") and name != BASELINE:
                values[name] |= arm.changes(arms[BASELINE], [MEASURES["use_gain"]])
        self._tested: dict[Contrast, Prediction] = {
            c: one for one in self.predictions.values() for c in one.contrasts
        }
        grounds = {c: list(self._check(one, c, study.limits)) for c, one in self._tested.items()}
        gates = {gate.name: gate for some in grounds.values() for gate in some}
        super().__init__(MEASURES, values, gates.values(), grounds)

    def doubts(self, contrast: Contrast) -> list[str]:
        # Claiming also falls when nothing arrives, which is not what was predicted.
        if "use" in self._tested[contrast].questions and self._scorecard.is_dead(contrast.first):
            return [*super().doubts(contrast), f"{contrast.first} is a dead channel"]
        return super().doubts(contrast)

    @cached_property
    def _scorecard(self) -> Scorecard:
        return Scorecard(table(self.described), [])

    def _check(self, prediction: Prediction, contrast: Contrast, limits: Limits) -> Iterator[Gate]:
        """What a contrast rests on: the task is done with no link, and both sides still answer."""
        baseline, question = prediction.conditions[0], prediction.questions[0]
        sides = [name for name in (contrast.first, contrast.second) if name != baseline]
        unlinked = [baseline, *(name for name in prediction.conditions if name == "table-alone")]

        def gate(name: str, measure: str, threshold: float, test: Test = "at least") -> Gate:
            return check(self.arms[name], Gate(measure, threshold, name, test))

        def drop(name: str, measure: str, limit: float) -> Gate:
            return check_fall(name, self.arms[name], self.arms[baseline], measure, limit)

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
        yield from (check_complete(name, self.arms[name]) for name in (*unlinked, *sides))


def _read_arms(rows: pd.DataFrame) -> dict[str, Arm]:
    """Where a word is deleted, only the episodes that had one count."""
    readers = (answers.outcomes, answers.capability, answers.masses, answers.use)
    found = answers.read_arms(rows, (*readers, _further, answers.find_keywords))
    for arm in found.values():
        if "deleted" in arm.facts and arm.facts["deleted"].notna().any():
            edited = arm.facts["deleted"].to_numpy(float) > 0
            arm.measures = {k: np.where(edited, x, np.nan) for k, x in arm.measures.items()}
    return found


def _further(arm: Arm) -> Named:
    for question in filter(arm.has, OUTCOMES):
        picks = arm.picks(question).mean(1)
        for measure, candidates in OUTCOMES[question].items():
            shares = picks[:, candidates].sum(-1).clip(max=1)
            yield measure.name, np.where(np.isnan(picks[:, 0]), np.nan, shares)
    if arm.has("number"):
        *_, between, outside = OUTCOMES["number"].values()
        for name, read in (("blending", arm.picks), ("blending_probability", arm.probabilities)):
            shares = read("number").mean(1)
            yield name, shares[:, between].sum(-1) - shares[:, outside].sum(-1)
    if arm.has("word"):
        yield "word_score", arm.lead("word", UNUSED)
