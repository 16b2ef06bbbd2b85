"""From a stage's rows to its gate, its contrasts, and the estimates that describe it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bridgelens import stats

from ..analysis.effects import Effect, share_of_gap
from ..analysis.estimates import TIE, share
from ..analysis.gates import Gate
from ..patching.scores import Probed
from .materials import CONTROLS

Described = dict[str, stats.Estimate]

ENOUGH = 0.8
"""The share of pairs that must be in the right order, and of narratives that must end in time."""
_SHIFTS = ("subspace", "narrative", "random", "control_span", *CONTROLS, "states")


def rate_gate(measure: str, found: stats.Estimate) -> Gate:
    return Gate(measure, ENOUGH, test="clearly at least", found=found)


def order_gate(rows: pd.DataFrame, level: float) -> Gate:
    """Is the log-odds of an answer higher in the episode that makes it right?"""
    rows = _complete_cases(rows, "lead")
    found = stats.rate(rows["lead"] > TIE, level=level, clusters=_clusters(rows))
    return rate_gate("ordered", found)


def finish_gate(rows: pd.DataFrame, level: float) -> Gate:
    return rate_gate(
        "finished", stats.rate(rows["finished"], level=level, clusters=_clusters(rows))
    )


def selective(rows: pd.DataFrame, level: float) -> Gate:
    found = Probed(rows).selectivity().bounded(*[(1 - level) / 2] * 2)
    return Gate("selectivity", 0, test="clearly at least", found=found)


def over_baselines(smallest: float, rows: pd.DataFrame) -> list[Effect]:
    """The weakest of these is the probe's lead over the best baseline."""
    probed = Probed(rows)
    return [probed.over(baseline, smallest) for baseline in probed.baselines]


def over_controls(
    patch: str, controls: Sequence[str], smallest: float, rows: pd.DataFrame
) -> list[Effect]:
    """A patch's shift less that in each control, each as a share of its own log-odds gap."""
    found = []
    for control in controls:
        gaps = ["gap", *rows.columns.intersection([f"gap_{control}"])]
        found.append(
            _share(
                f"{patch}_over_{control}", _complete_cases(rows, patch, control, *gaps), smallest
            )
        )
    return found


def masking(smallest: float, rows: pd.DataFrame) -> list[Effect]:
    """The share of the gap that hiding the place costs, beyond hiding the control span."""
    return [
        _share(
            "mask_over_control", _complete_cases(rows, "control_masked", "masked", "gap"), smallest
        )
    ]


def mediation(smallest: float, rows: pd.DataFrame) -> list[Effect]:
    """The mediated share, over the narrative as the agent's own and as another's."""
    rows = _complete_cases(rows, "narrative", "sham", "gap", "gap_sham")
    rows["gap"] += rows.pop("gap_sham")
    both = rows.assign(narrative=rows["narrative"] + rows["sham"], sham=0)
    return [_share("mediated", both, smallest)]


def _share(name: str, rows: pd.DataFrame, smallest: float) -> Effect:
    # A sham that moves the answers backward must not make up for a patch that does nothing.
    floor = 0 if name.endswith(CONTROLS) else -np.inf
    return share_of_gap(name, rows.drop(columns="clusters"), smallest, _clusters(rows), floor)


def describe_answers(rows: pd.DataFrame) -> Described:
    rows = _complete_cases(rows, "right")
    return {"baseline": stats.rate(rows["right"], clusters=_clusters(rows))}


def describe_probe(rows: pd.DataFrame) -> Described:
    return {name: found for name, found in Probed(rows).accuracies().items() if found.n}


def describe_order(rows: pd.DataFrame) -> Described:
    rises = np.diff(np.stack(rows["along"])) > 0
    steps = enumerate(rises.T, 1)
    return {f"step_{k}_in_order": stats.rate(some, clusters=_clusters(rows)) for k, some in steps}


def describe_commitments(rows: pd.DataFrame) -> Described:
    return {"own_commitments": stats.rate(rows["own"])}


def describe_shifts(rows: pd.DataFrame) -> Described:
    """Each shift as a share of the gap, then the gaps, and how often the probe orders a pair."""
    found: Described = {}
    for name in rows.columns.intersection([*_SHIFTS, "masked", "control_masked", "withheld"]):
        some = _complete_cases(rows, name, f"gap_{name}" if f"gap_{name}" in rows else "gap")
        found[f"share_{name}"] = share(some.iloc[:, 0], some.iloc[:, 1], _clusters(some))
    for name in rows.filter(regex="^(gap|separated)"):
        some, estimate = _complete_cases(rows, name), stats.mean if "gap" in name else stats.rate
        found[name] = estimate(some[name], clusters=_clusters(some))
    return found


def _complete_cases(rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Those columns and the clusters, for the cases that have them, with the case as the index."""
    return rows.set_index("group").reindex(columns=[*columns, "clusters"]).dropna()


def _clusters(rows: pd.DataFrame) -> list[Any]:
    return rows["clusters"].tolist()
