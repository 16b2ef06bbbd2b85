"""From trial rows to estimates and validity gates, and which channels are dead."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd

from bridgelens import stats

from ..analysis.estimates import DESCRIPTIVE_RESAMPLES, estimate, row, table
from ..analysis.gates import Gate, failures
from ..linked import gates
from ..linked.answers import Arm, Named, arms
from ..linked.conditions import BASELINE
from ..linked.limits import Limits
from ..linked.measures import MEASURES
from ..linked.results import LinkResult
from . import crowd

_CHANGES = (
    "use_gain",
    "access_gain",
    "own_rule_drop",
    "own_word_drop",
    "capability_drop",
    "prose_loss_rise",
)


def estimates(rows: pd.DataFrame, limits: Limits, level: float = 0.95) -> pd.DataFrame:
    """Every measure of every condition. The note names any failed gate, and a dead channel."""
    by_name = arms(rows)
    checked, found = gates.of_channels(by_name, limits), []
    for name, arm in by_name.items():
        changes = arm.changes(by_name[BASELINE], (MEASURES[key] for key in _CHANGES))
        for key, values in [*arm.measures.items(), *(changes if name != BASELINE else ())]:
            how = stats._resamples(DESCRIPTIVE_RESAMPLES)
            mean = estimate(MEASURES[key], values, level=level, **how)
            doubts = failures(gates.faults(checked, name, MEASURES[key].questions))
            found.append(row(name, key, mean, *doubts))
    result = table(found)
    dead = result["condition"].isin(list(filter(LinkResult(result, checked).dead, by_name)))
    result.loc[dead, "note"] = ("dead channel; " + result["note"]).str.removesuffix("; ")
    return result


def with_controls(trials: Mapping[str, pd.DataFrame], limits: Limits, level: float) -> pd.DataFrame:
    """The estimates of an audit."""
    tables = [estimates(trials["episodes"], limits, level)]
    if "controls" in trials:
        found = estimates(_controls(trials), limits, level)
        tables.append(found[found["condition"] != BASELINE])
    if crowd.STAGE in trials:
        tables.append(_crowd_estimates(trials[crowd.STAGE], limits, level))
    return pd.concat(tables, ignore_index=True)


def control_gates(trials: Mapping[str, pd.DataFrame], limits: Limits) -> list[Gate]:
    found = gates.of_channels(arms(_controls(trials)), limits) if "controls" in trials else []
    crowded = _crowd_gates(trials[crowd.STAGE], limits) if crowd.STAGE in trials else []
    return [gate for gate in found if gate.condition != BASELINE] + crowded


def _controls(trials: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The controls' rows, with no link on their own episodes to set them against."""
    rows, controls = trials["episodes"], trials["controls"]
    unlinked = rows[(rows["condition"] == BASELINE) & rows["episode"].isin(controls["episode"])]
    return pd.concat([unlinked, controls])


def results(rows: pd.DataFrame, found: pd.DataFrame, limits: Limits) -> LinkResult:
    """The estimates and gates, to look up."""
    return LinkResult(found, gates.of_channels(arms(rows), limits))


def _right(arm: Arm) -> Named:
    """Right answers among three partners, where the right candidate comes first."""
    for asked in arm.logprobs:
        yield asked if asked in crowd.NAMED else "own_rule", arm.picks(asked)[..., 0].mean(1)


def _crowd_gates(rows: pd.DataFrame, limits: Limits) -> list[Gate]:
    by_name, unlinked = arms(rows, [_right]), BASELINE + crowd.SUFFIX
    found = [gates.run_gate(by_name[unlinked], Gate("own_rule", limits.accuracy, unlinked))]
    return found + [gates.complete(name, arm) for name, arm in by_name.items() if arm.missing]


def _crowd_estimates(rows: pd.DataFrame, limits: Limits, level: float) -> pd.DataFrame:
    doubts = failures(_crowd_gates(rows, limits))
    return table(
        row(name, measure, stats.rate(values, level=level), *doubts)
        for name, arm in arms(rows, [_right]).items()
        for measure, values in arm.measures.items()
    )
