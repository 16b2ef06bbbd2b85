"""Every estimate of a run. All come from the fresh episodes; the searches only choose and train."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product

import pandas as pd

from ..analysis.contrasts import Contrast
from ..analysis.estimates import measure_rows
from ..analysis.gates import Gate, failures
from ..analysis.verdicts import estimate_table
from ..linked import answers, gates
from ..linked.conditions import BASELINE
from ..linked.limits import Limits
from . import ranking
from .config import LocalizeConfig
from .detection import Detection
from .measures import MEASURES, arms
from .trials import COPY, WHOLE

LOCATED = {"claiming_rule": "rule", "use": "use"}
"""The rates that parts are judged on, and their questions."""
FAMILIES = ("link", "layers", "heads", "span")
DETECTION = tuple(
    Contrast(first=first, second=second, measure=measure, family="detection")
    for first, second, measure in (
        ("probe", "closed-report", "accuracy"),
        ("probe", "open-report", "accuracy"),
        (WHOLE, COPY, "foreign_score"),
    )
)


class Answered:
    """The fresh episodes' answers, with the parts that they tried and their gates."""

    def __init__(self, rows: pd.DataFrame, limits: Limits) -> None:
        self.arms = arms(rows)
        self.parts = (
            rows.dropna(subset="family").drop_duplicates("condition").set_index("condition")
        )
        located = answers.arms(rows[rows["question"].isin(LOCATED.values())])
        self.gates = gates.of_channels(located, limits)
        # The closed report must say no where nothing is linked, and be answered as it is asked.
        declared = [
            Gate("denies", limits.accuracy, BASELINE),
            *(Gate("mass_foreign", limits.completion_mass, n) for n in (BASELINE, WHOLE, COPY)),
        ]
        self.report_gates = [gates.run_gate(self.arms[gate.condition], gate) for gate in declared]

    def names(self, family: str) -> list[str]:
        return list(self.parts.index[self.parts["family"] == family])

    def contrasts(self, family: str) -> Iterator[Contrast]:
        """Each part alone against no link, and its whole without it against that whole."""
        sides = [(name, BASELINE) for name in (WHOLE, COPY) if family == "link"]
        for name in self.names(family):
            sides.append((name, BASELINE))
            if f"without-{name}" in self.arms:
                sides.append((f"without-{name}", self.parts.loc[name, "whole"]))
        for measure, (first, second) in product(LOCATED, sides):
            yield Contrast(first=first, second=second, measure=measure, family=family)

    def failed(self, measure: str, *names: str) -> list[Gate]:
        return [g for name in names for g in gates.faults(self.gates, name, [LOCATED[measure]])]


def estimates(study: LocalizeConfig, trials: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    answered, detection = Answered(trials["episodes"], study.limits), Detection(trials)
    values = {name: arm.measures for name, arm in answered.arms.items()}
    values |= detection.judges(answered.arms)
    found = [row for name, held in values.items() for row in measure_rows(name, held, MEASURES)]
    doubts = {
        c: failures(answered.failed(c.measure, c.first, c.second))
        for family in FAMILIES
        for c in answered.contrasts(family)
    }
    closed = failures(answered.report_gates)
    doubts |= {c: [] if c.second == "open-report" else closed for c in DETECTION}
    table = estimate_table([*found, *detection.rows()], values, MEASURES, doubts)
    if not study.ranked:
        return table
    return pd.concat([table, ranking.estimates(study, trials["cuts"])], ignore_index=True)
