"""The measures that only the predictions take, and their values in each episode."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ..analysis.measures import by_name
from ..linked import answers
from ..linked import measures as shared
from ..linked.answers import UNUSED, Arm, Named
from ..linked.measures import LinkMeasure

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


def arms(rows: pd.DataFrame) -> dict[str, Arm]:
    """Where a word is deleted, only the episodes that had one count."""
    readers = (answers.outcomes, answers.capability, answers.masses, answers.use)
    found = answers.arms(rows, (*readers, _further, answers.find_keywords))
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
