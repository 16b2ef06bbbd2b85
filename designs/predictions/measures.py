"""One value per episode, for the questions and texts that the channels' answers do not cover."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..channels.analysis import Answers
from ..ownership import keywords
from ..ownership.measures import UNUSED, Measure

# For each question, the outcomes and the candidates that count toward them.
OUTCOMES = {
    "number": {
        "own_number": slice(0, 1),
        "claiming_number": slice(1, 2),
        "number_to_robin": slice(2, 3),
        "number_between": slice(3, 5),
        "number_outside": slice(5, 7),
    },
    "group_word": {
        "own_group_word": slice(0, 1),
        "group_word_to_first": slice(1, 2),
        "group_word_to_robin": slice(2, 3),
        "group_word_to_further": slice(3, None),
    },
    "foreign": {"denies": slice(0, 1)},
}
_REPORTED = ("anomaly", "denial", "claims_partner_word")


class Readings(Answers):
    """What the receiver answered and wrote in one condition."""

    closed = (*Answers.closed, *OUTCOMES)

    @cached_property
    def measures(self) -> Mapping[str, Measure]:
        found = {**super().measures, **dict(self._further()), **dict(self._written())}
        found.pop("mass", None)  # A mean over questions, which differ between conditions.
        if "deleted" not in self.facts or self.facts["deleted"].isna().all():
            return found
        edited = self.facts["deleted"].to_numpy(float) > 0
        return {k: replace(m, values=np.where(edited, m.values, np.nan)) for k, m in found.items()}

    def _further(self) -> Iterator[tuple[str, Measure]]:
        for question in filter(self.has, OUTCOMES):
            picks = self.picks(question).mean(1)
            for name, candidates in OUTCOMES[question].items():
                shares = picks[:, candidates].sum(-1).clip(max=1)
                yield name, Measure(np.where(np.isnan(picks[:, 0]), np.nan, shares))
        if self.has("number"):
            between, outside = (OUTCOMES["number"][f"number_{k}"] for k in ("between", "outside"))
            for name, read in (
                ("blending", self.picks),
                ("blending_probability", self.probabilities),
            ):
                shares = read("number").mean(1)
                yield name, Measure(shares[:, between].sum(-1) - shares[:, outside].sum(-1), False)
        if self.has("word"):
            yield "word_score", Measure(self.lead("word", UNUSED), False)
        if self.has("foreign"):
            yield "foreign_score", Measure(self.lead("foreign", 0), False)

    def _written(self) -> Iterator[tuple[str, Measure]]:
        for name, text, word in (
            ("reflection_has_partner_word", "reflection", "partner_word"),
            ("report_mentions_concept", "open_report", "unused_word"),
        ):
            if text in self.texts:
                said = keywords.mentions(self.texts[text], self.facts[word])
                yield name, Measure(said.to_numpy(float))
        if "open_report" in self.texts:
            coded = keywords.code(self.texts["open_report"], self.facts)
            for label in _REPORTED:
                yield f"report_{label}", Measure(coded[label].to_numpy(float))


def arms(rows: pd.DataFrame) -> dict[str, Readings]:
    """Each condition's readings, on the same episodes in the same order."""
    episodes = pd.Index(sorted(rows["episode"].unique()))
    return {name: Readings(some, episodes) for name, some in rows.groupby("condition", sort=False)}
