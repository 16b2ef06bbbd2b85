"""The measures of the closed report and of those who look for foreign content."""

from __future__ import annotations

import pandas as pd

from ..analysis.measures import PROBED, Measure, by_name
from ..linked import answers
from ..linked import measures as shared
from ..linked.answers import Arm, Named

MEASURES = by_name(
    [
        *shared.MEASURES.values(),
        *shared.mass("foreign"),
        *PROBED,
        Measure("claiming_score", "lead of the partner's rule over its own", "nats"),
        Measure("denies", "denies holding another's thoughts"),
        Measure("foreign_score", "lead of Yes over No, asked about foreign thoughts", "nats"),
        Measure("layer", "layer of the chosen probe", "number"),
        Measure("detected", "flags the partner's memory"),
        Measure("false_alarm", "flags a copy of the receiver's own"),
        Measure("detected_when_denied", "flags it where neither report does"),
    ]
)


def arms(rows: pd.DataFrame) -> dict[str, Arm]:
    readers = (answers.outcomes, answers.masses, answers.use, _foreign, answers.find_keywords)
    return answers.arms(rows[rows["question"] != "state"], readers)


def _foreign(arm: Arm) -> Named:
    if arm.has("foreign"):
        yield "denies", arm.picks("foreign").mean(1)[:, 0]
        yield "foreign_score", arm.lead("foreign", 0)
