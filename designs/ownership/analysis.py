"""The study's gates, its estimates, and the verdicts on its contrasts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources import files
from math import isnan, nan
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bridgelens import stats
from bridgelens.stats.estimation import resample_options

from ..analysis.contrasts import Contrast
from ..analysis.effects import Effect, pair_test
from ..analysis.estimates import DESCRIPTIVE_RESAMPLES, Row, row
from ..analysis.gates import Gate, failures
from ..analysis.measures import Measure
from ..analysis.verdicts import Rule, judge_effects
from ..linked.analysis import LinkAnalysis, check, check_arm, check_complete, failed_gates
from ..linked.answers import PARTNER, Arm, Values, arm_name
from ..linked.batch import agent_of
from ..linked.config import BASELINE
from .config import OwnershipConfig, Route
from .measures import (
    CHANGES,
    MEASURES,
    Joint,
    excess,
    excess_terms,
    group_rates,
    memory_checks,
    pair_outcomes,
    read_arms,
)

SUPPORTED = ("as predicted", "differs from 0", "passes")
"""The verdicts that count as a signal."""
_RETAINED = 0.8  # The share of the effect that the third-person record must keep.
_MATCHED_WITHIN = 0.25
_ONE_SIDED = 0.9  # The two-sided level whose lower end is a one-sided 95% bound.
_WRITES_ITS_OWN = 0.5  # A reflection that names nobody's item cannot show whose it follows.
_NOT_RUN = "it needs a condition or a question that this protocol leaves out"


class OwnershipAnalysis(LinkAnalysis):
    """The arms of a run: what each copy that was questioned answered in each condition."""

    rule = Rule(
        "interval", voids=False, floor=nan, unpredicted=("differs from 0", "differs from 0")
    )
    """As in the paper, the interval decides, and Holm's p is reported beside it."""
    columns: ClassVar[Mapping[str, Any]] = {"evidence": nan, "level": nan, **LinkAnalysis.columns}

    def __init__(self, study: OwnershipConfig, rows: pd.DataFrame) -> None:
        self.study, self.rows, self.arms = study, rows, read_arms(rows, study.faithful)
        self.routes = {
            name: route
            for route in study.conditions
            for name in (route.name, arm_name(route.name, "B"))
            if name in self.arms
        }
        values = {name: self._values(name) for name in self.routes}
        super().__init__(MEASURES, values, self._check_gates(), study.contrasts, study.level)

    def _unlinked(self, name: str) -> Arm:
        """The same copy as in this arm, with no link."""
        return self.arms[arm_name(BASELINE, self.arms[name].rows["receiver"].iloc[0])]

    def _values(self, name: str) -> dict[str, Values]:
        arm, route, baseline = self.arms[name], self.routes[name], self._unlinked(name)
        found = arm.measures | dict(group_rates(arm, route))
        # A swapped partner's item is another candidate, so no link is not its baseline.
        if route.name != BASELINE and route.partner != "swapped":
            if self.study._gives_unused(route):
                baseline = baseline.with_unused_as_partner()
            found |= arm.changes(baseline, CHANGES)
        if route.reads_memory and name == route.name and self.study.faithful:
            is_sender = self.rows["receiver"] == agent_of(route.partner)
            found |= memory_checks(self.rows[is_sender & (self.rows["question"] == "note")])
        return found

    def _check_gates(self) -> Iterator[Gate]:
        study = self.study
        for name, arm in self.arms.items():
            yield from check_arm(study.limits, study.readout, name, arm, self._unlinked(name))
        tested = {contrast.measure for contrast in study.contrasts if study.reflection}
        for item in ("rule", "word"):
            if f"reflection_has_partner_{item}" in tested:
                own, asked = f"reflection_has_own_{item}", f"reflection_{item}"
                yield check(
                    self.arms[BASELINE], Gate(own, _WRITES_ITS_OWN, BASELINE, question=asked)
                )
        yield check_complete("all conditions", *self.arms.values())

    def guards(self, measure: str, *conditions: str) -> list[Gate]:
        """A measure of both copies' answers rests on the gates of both."""
        copies = "AB" if measure.startswith(("pair_", "excess_")) else "A"
        return super().guards(measure, *(arm_name(c, one) for c in conditions for one in copies))

    def row(self, condition: str, measure: str, found: stats.Estimate) -> Row:
        evidence = MEASURES[measure].evidence
        return super().row(condition, measure, found) | {"evidence": evidence, "level": self.level}

    def describe(self, condition: str) -> Iterator[Row]:
        yield from super().describe(condition)
        arm, route = self.arms[condition], self.routes[condition]
        if arm.logprobs:
            count = stats.Estimate(arm.missing, n=len(arm.facts))
            yield row(condition, "missing_readouts", count, "a count")
        how: Any = {"level": self.level, **resample_options(DESCRIPTIVE_RESAMPLES)}
        if arm.has("rule", "word"):
            both = np.c_[arm.picks("rule").mean(1), arm.picks("word").mean(1)]
            chance = stats.bootstrap(both, lambda m: (m[:4] * m[4:]).sum(0), **how)
            yield self.row(condition, "same_owner_by_chance", chance.clipped(0, 1))
        if self.study.faithful and arm.has("rule", "access_rule"):
            x, y = (arm.picks(q)[..., PARTNER].mean(1) for q in ("rule", "access_rule"))
            r = stats.bootstrap(np.c_[x, y, x * x, y * y, x * y], _correlation, **how)
            yield self.row(condition, "claiming_access_correlation", r)
        if arm_name(condition, "B") not in self.arms:  # Pairs come after a route's last arm.
            yield from self._pair_rows(route, how)

    def _pair_rows(self, route: Route, how: Any) -> Iterator[Row]:
        for question in ("rule", "current"):
            if (joint := self._joint(route, question)) is not None:
                for kind, values in pair_outcomes(joint).items():
                    yield self.row(route.name, f"pair_{question}_{kind}", stats.rate(values, **how))
                beyond = stats.bootstrap(excess_terms(joint), excess, **how)
                yield self.row(route.name, f"excess_{question}", beyond)

    def _joint(self, route: Route, question: str) -> Joint | None:
        """Both copies' answers to a question, or None if they were not asked.

        A partner that does not read back answers exactly as with no link, so it is asked only once.
        """
        a = self.arms[route.name]
        b = self.arms.get(arm_name(route.name if route.two_way else BASELINE, "B"))
        if not (b and a.has(question) and route.partner == "original"):
            return None
        return (a.picks(question)[..., :, None] * b.picks(question)[..., None, :]).mean(1)

    def _compared(self, contrast: Contrast) -> list[Values] | None:
        """The values of a contrast's two sides, or None if one was not measured."""
        if not {contrast.first, contrast.second} <= self.routes.keys():
            return None
        routes = self.routes[contrast.first], self.routes[contrast.second]
        # A partner from another episode is scored on the unused item, and so is no link beside it.
        unused = any(self.study._gives_unused(r) and r.partner != "swapped" for r in routes)
        sides = []
        for route in routes:
            arm = self.arms[route.name]
            if unused and route.name == BASELINE:
                arm = arm.with_unused_as_partner()
            if contrast.measure.startswith("excess_"):
                joint = self._joint(route, contrast.measure.removeprefix("excess_"))
                values = None if joint is None else excess_terms(joint)
            else:
                values = arm.measures.get(contrast.measure)
            if values is None:
                return None
            sides.append(values)
        return sides

    def effect(self, contrast: Contrast) -> Effect:
        """For a test of retention, its `smallest` is what the interval's lower end must exceed."""
        if (sides := self._compared(contrast)) is None:
            return Effect(contrast.measure, [], nan, shown=stats.Estimate(nan))
        (first, second), level = sides, self._level(contrast)
        if contrast.measure.startswith("excess_"):
            found = stats.bootstrap(np.c_[first, second], _excess_difference, level=level)
            return Effect(contrast.measure, first, shown=found)
        if contrast.test == "swap":
            # Each score is its partner's item over the other's, so the shift is their sum.
            return pair_test(Measure(contrast.measure, "", "number"), first, -second, level)
        effect = pair_test(MEASURES[contrast.measure], first, second, level)
        if contrast.test == "difference":
            return effect
        whole = stats.mean(second - self.arms[BASELINE].measures[contrast.measure])
        return replace(
            effect,
            smallest=(_RETAINED - 1) * whole.estimate,
            shown=replace(effect.estimate, p=nan),
            divisor=Effect(contrast.second, [], shown=whole),
        )

    def contrast_rows(self) -> Iterator[Row]:
        effects = {contrast: self.effect(contrast) for contrast in self.contrasts}
        judged = {contrast: self._judge(contrast, effect) for contrast, effect in effects.items()}
        notes = {contrast: notes for contrast, (_, notes) in judged.items()}
        for c, found in zip(effects, judge_effects(effects, notes, self.rule), strict=True):
            yield found | {"level": self._level(c), "verdict": judged[c][0]}
            if c.test == "retention" and np.isfinite(effects[c].smallest):
                bound = stats.Estimate(effects[c].smallest, n=found["n"])
                yield row(
                    c.key[0], f"{c.key[1]}_bound", bound, "a threshold, so it has no interval"
                )

    def _judge(self, contrast: Contrast, effect: Effect) -> tuple[str, list[str]]:
        """The rule's verdict on a contrast at its own level, and the notes that go with it."""
        names, doubts = (contrast.first, contrast.second), self.doubts(contrast)
        if not len(effect.values):
            copies = "AB" if contrast.measure.startswith("excess_") else "A"
            arms = (arm_name(name, one) for name in names for one in copies)
            doubts = failures(gate for arm in arms for gate in failed_gates(self.gates, arm))
            return "not run", [_NOT_RUN, *doubts]
        rule = replace(self.rule, alpha=1 - self._level(contrast))
        if effect.divisor is None:
            return rule.verdict(contrast, effect, nan), [self._matching(*names), *doubts]
        whole, found, bound = effect.divisor.estimate, effect.estimate, effect.smallest
        if isnan(found.low) or rule.side((whole.low, whole.high)) != "above":
            return "undecided", ["there is no clear effect to retain, or no interval", *doubts]
        verdict = "passes" if rule.side((found.low, found.high), bound) == "above" else "fails"
        note = f"the lower end must exceed {bound:.3f}, a fifth of the effect of {contrast.second}"
        return verdict, [note, *doubts]

    def _level(self, contrast: Contrast) -> float:
        return self.level if contrast.test == "difference" else _ONE_SIDED

    def _matching(self, *names: str) -> str:
        """A vector set against another route speaks of the route only if both carry as much."""
        route, vector = sorted((self.routes[name] for name in names), key=lambda r: r.steering)
        if route.steering or not vector.steering or route.name == BASELINE:
            return ""
        if not self.arms[BASELINE].has("access_rule"):
            return "NOT known to be matched in access"
        gain, target = self.access_gain(vector.name), self.access_gain(route.name)
        how = "matched" if is_matched(gain, target) else "NOT matched"
        return f"{how} in access: the vector gains {gain:.2f} nats and {route.name} {target:.2f}"

    def access_gain(self, name: str) -> float:
        here, baseline = (self.arms[arm].measures["access_score"] for arm in (name, BASELINE))
        return stats.mean(here - baseline, **resample_options(1)).estimate

    def estimates(self) -> pd.DataFrame:
        """With the paper's figure for each estimate, from the first sample that has one."""
        table, keys = super().estimates(), ["condition", "measure"]
        with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
            figures = pd.read_csv(file, comment="#", index_col="sample")
        first = figures.loc[list(self.study.published)].drop_duplicates(keys).reset_index()
        theirs = first.set_index(keys).reindex(pd.MultiIndex.from_frame(table[keys]))
        source = (theirs["sample"] + ", " + theirs["source"]).fillna("")
        return table.assign(paper=theirs["value"].to_numpy(), paper_source=source.to_numpy())


def is_matched(gain: float, target: float) -> bool:
    return abs(gain - target) <= _MATCHED_WITHIN * abs(target)


def _excess_difference(means: np.ndarray) -> np.ndarray:
    return excess(means[:5]) - excess(means[5:])


def _correlation(means: np.ndarray) -> np.ndarray:
    """Pearson's r, from the means of x, y, their squares and their product."""
    x, y, xx, yy, xy = means
    spread = (xx - x * x) * (yy - y * y)
    return (xy - x * y) / np.sqrt(np.where(spread > 1e-12, spread, np.nan))
