"""Every estimate of a run. All come from the fresh episodes; the searches only choose and train."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import pandas as pd

from ..channels import analysis as audit
from ..ownership.conditions import BASELINE
from ..ownership.gates import Gate, failed, failures
from ..ownership.study import Limits
from ..predictions import contrasts
from ..predictions.measures import Readings, arms
from ..predictions.plan import Contrast
from .detection import Detection
from .trials import COPY, WHOLE

if TYPE_CHECKING:
    from .study import Localize

MEASURES = {"claiming_rule": "rule", "use": "use"}
FAMILIES = ("layers", "heads", "span")
DETECTION = (
    Contrast("probe", "closed-report", "accuracy"),
    Contrast("probe", "open-report", "accuracy"),
    Contrast(WHOLE, COPY, "foreign_score"),
)


class Answered:
    """The fresh episodes' answers, with the parts that they tried and their gates."""

    def __init__(self, rows: pd.DataFrame, limits: Limits) -> None:
        self.arms = arms(rows[rows["question"] != "state"])
        self.parts = (
            rows.dropna(subset="family").drop_duplicates("condition").set_index("condition")
        )
        self.gates = audit.check(audit.arms(rows[rows["question"].isin(MEASURES.values())]), limits)
        self.report_gates = list(_report_gates(self.arms, limits))

    def names(self, family: str) -> list[str]:
        return list(self.parts.index[self.parts["family"] == family])

    def contrasts(self, family: str) -> Iterator[Contrast]:
        """Each part alone against no link, and its whole without it against that whole."""
        for measure in MEASURES:
            if family == "link":
                yield from (Contrast(name, BASELINE, measure) for name in (WHOLE, COPY))
            for name in self.names(family):
                yield Contrast(name, BASELINE, measure)
                if f"without-{name}" in self.arms:
                    yield Contrast(f"without-{name}", self.parts.loc[name, "whole"], measure)

    def doubts(self, contrast: Contrast) -> list[str]:
        questions, sides = (MEASURES[contrast.measure],), (contrast.first, contrast.second)
        return failures(g for name in sides for g in failed(self.gates, name, questions))


def estimates(study: Localize, trials: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    answered, detection = Answered(trials["episodes"], study.limits), Detection(trials)
    measures = {name: arm.measures for name, arm in answered.arms.items()}
    measures |= detection.judges(answered.arms)
    found = [row for name, held in measures.items() for row in contrasts.described(name, held)]
    found += detection.rows()
    for family in ("link", *FAMILIES):
        doubts = {contrast: answered.doubts(contrast) for contrast in answered.contrasts(family)}
        found += contrasts.judged(family, doubts, measures)
    closed = failures(answered.report_gates)
    doubts = {c: [] if c.second == "open-report" else closed for c in DETECTION}
    return contrasts.table([*found, *contrasts.judged("detection", doubts, measures)])


def _report_gates(by_name: Mapping[str, Readings], limits: Limits) -> Iterator[Gate]:
    """The closed report must say no where nothing is linked, and be answered as it is asked."""

    def gate(name: str, measure: str, threshold: float) -> Gate:
        value = pd.Series(by_name[name].measures[measure].values).mean()
        return Gate(name, "foreign", measure, value, threshold)

    yield gate(BASELINE, "denies", limits.accuracy)
    yield from (
        gate(name, "mass_foreign", limits.completion_mass) for name in (BASELINE, WHOLE, COPY)
    )
