"""From trial rows to estimates and validity gates, and which channels are dead."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from bridgelens import stats

from ..ownership import gates
from ..ownership.conditions import BASELINE
from ..ownership.estimates import row
from ..ownership.measures import Arm, Measure
from ..ownership.results import Results
from ..ownership.scorecard import TOLERANCE
from ..ownership.study import Limits
from ..study import COLUMNS

_CHANCE = 0.25
# Changes from no link: the name, the measure and the sign.
_CHANGES = (
    ("use_gain", "use_score", 1),
    ("access_gain", "access_score", 1),
    ("own_rule_drop", "own_rule", -1),
    ("own_word_drop", "own_word", -1),
    ("capability_drop", "capability", -1),
)


class Answers(Arm):
    """An arm of the ownership study, with the question about the partner's fact."""

    closed = (*Arm.closed, "use")

    @cached_property
    def measures(self) -> Mapping[str, Measure]:
        found = dict([*self._outcomes(), *self._checks()])
        if self.has("access_rule"):
            found["access_score"] = dict(self._scores())["access_score"]
        if self.has("use"):
            logprobs = self.logprobs["use"].mean(1)
            found["use"] = Measure(self.picks("use")[..., 0].mean(1))
            found["use_score"] = Measure(logprobs[:, 0] - logprobs[:, 1:].mean(1), False)
        return found


def arms(rows: pd.DataFrame) -> dict[str, Answers]:
    """Each condition's answers, on the same episodes in the same order."""
    episodes = pd.Index(sorted(rows["episode"].unique()))
    return {name: Answers(group, episodes) for name, group in rows.groupby("condition", sort=False)}


def check(by_name: Mapping[str, Answers], limits: Limits) -> list[gates.Gate]:
    """The ownership study's gates. An arm is set against no link on the questions that it got."""
    baseline = by_name[BASELINE]
    found = []
    for name, arm in by_name.items():
        asked = baseline.rows[baseline.rows["question"].isin(arm.logprobs)]
        both = {BASELINE: Answers(asked, baseline.facts.index), name: arm}
        found += [gate for gate in gates.within(limits, "completion", both) if gate.arm == name]
        if missing := gates.missing_readouts(arm):
            found.append(gates.Gate(name, "", "missing readouts", missing, 0, at_most=True))
    return found


def estimates(rows: pd.DataFrame, limits: Limits, level: float = 0.95) -> pd.DataFrame:
    """Every measure of every condition. The note names any failed gate, and a dead channel."""
    by_name = arms(rows)
    checked = check(by_name, limits)
    how: dict[str, Any] = {"level": level, "resamples": 4_000}
    found = []
    for name, arm in by_name.items():
        changes = {} if name == BASELINE else dict(_changes(arm, by_name[BASELINE]))
        for key, measure in {**arm.measures, **changes}.items():
            estimate = (stats.rate if measure.is_rate else stats.mean)(measure.values, **how)
            cautions = gates.failures(gates.failed(checked, name, measure.questions))
            found.append(row(name, key, estimate, *cautions))
    table = pd.DataFrame(found).reindex(columns=COLUMNS)
    looked_up = Results(table, checked, "use_gain")
    is_dead = table["condition"].map({name: dead(looked_up, name) for name in by_name})
    table.loc[is_dead, "note"] = ("dead channel; " + table["note"]).str.removesuffix("; ")
    return table


def with_controls(trials: Mapping[str, pd.DataFrame], limits: Limits, level: float) -> pd.DataFrame:
    """The estimates of an audit."""
    tables = [estimates(trials["episodes"], limits, level)]
    if "controls" in trials:
        found = estimates(_controls(trials), limits, level)
        tables.append(found[found["condition"] != BASELINE])
    return pd.concat(tables, ignore_index=True)


def control_gates(trials: Mapping[str, pd.DataFrame], limits: Limits) -> list[gates.Gate]:
    found = check(arms(_controls(trials)), limits) if "controls" in trials else []
    return [gate for gate in found if gate.arm != BASELINE]


def _controls(trials: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The controls' rows, with no link on their own episodes to set them against."""
    rows, controls = trials["episodes"], trials["controls"]
    unlinked = rows[(rows["condition"] == BASELINE) & rows["episode"].isin(controls["episode"])]
    return pd.concat([unlinked, controls])


def results(rows: pd.DataFrame, table: pd.DataFrame, limits: Limits) -> Results:
    """The estimates and gates, to look up."""
    return Results(table, check(arms(rows), limits), "use_gain")


def dead(found: Results, name: str) -> bool:
    """Whether a channel shows no sign of carrying anything: not the fact, nor an assignment."""
    # A receiver that no longer answers the question picks the partner's item by chance.
    guesses = any(gate.what == "mass" for gate in gates.failed(found.gates, name, ()))

    def rose(measure: str) -> bool:
        rise = found.get(name, measure) - found.get(BASELINE, measure)
        by_chance = guesses and found.get(name, measure, "low") <= _CHANCE
        return round(rise, 9) > TOLERANCE and not by_chance

    signs = ("claiming_rule", "claiming_word", "access_rule")
    return found.carries(name) is False and not any(map(rose, signs))


def _changes(arm: Answers, baseline: Answers) -> Iterator[tuple[str, Measure]]:
    for name, key, sign in _CHANGES:
        if (here := arm.measures.get(key)) and (there := baseline.measures.get(key)):
            yield name, Measure(sign * (here.values - there.values), False, here.questions)
