"""The rule for calling control conciliatory or bicameral."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from bridgelens import stats

from ..analysis.effects import Effect, clusters, share_of_gap
from ..analysis.gates import Gate
from ..analysis.sequential import (
    BORDERLINE,
    OPEN,
    SUPPORTED,
    UNDERMINED,
    Judged,
    gate_verdict,
    judge_look,
    level_at,
    weakest,
)
from ..analysis.verdicts import UNTESTABLE
from ..patching.scores import Probed
from .measures import FINISHED, MEASURES, ORDERED, SEPARATED, SHARES
from .scores import at_site

USE = ("share_over_random", "share_over_control")
"""The shares that must both be large for control to be conciliatory."""


def cases(rows: pd.DataFrame) -> int:
    """How many scenarios a patch stage has gone through, with those that were dropped."""
    return int(rows["case"].max()) + 1 if len(rows) else 0


def share(name: str, rows: pd.DataFrame, smallest: float, place: str = "") -> Effect:
    """One of `SHARES`, at the best site or at a place's chosen layer."""
    here = rows[rows["chosen"] & (rows["place"] == place) if place else rows["best"]]
    found = here.pivot_table("log_odds_shift", "item", "patch")
    gap = (here["undirected_log_odds"] - here["log_odds"]).groupby(here["item"]).mean()
    _, patch, control = SHARES[name]
    values = found.reindex(columns=[patch]).assign(control=found.get(control, 0.0), gap=gap)
    return share_of_gap(name, values, smallest, clusters(rows, values.index, "item"))


def needed_gates(probes: pd.DataFrame, rows: pd.DataFrame) -> list[Gate]:
    """The gates that any verdict rests on."""
    selective = Gate("selectivity", 0, test="with an interval above", title="a selective probe")
    rates = _gates(rows, ORDERED, *([FINISHED] if "finished" in rows else []))
    return [*rates, selective.at(Probed(probes).selectivity().estimate)]


def decide(probes: pd.DataFrame, rows: pd.DataFrame, smallest: float) -> tuple[str, str]:
    """The verdict of one arm on the scenarios so far, and its reason."""
    if stopped := gate_verdict(needed_gates(probes, rows)):
        return stopped
    level = level_at(rows, cases)
    use = weakest([judge_look(share(name, rows, smallest), level, len(USE)) for name in USE])
    if use.verdict == SUPPORTED:
        return "conciliatory", f"the patch beats both of its controls. At the least, {_text(use)}"
    if use.verdict != UNDERMINED:
        return use.verdict, _text(use)

    # A patch that misses also does nothing, so "bicameral" needs every sign that none did.
    reach = judge_look(share("share_whole_control", rows, smallest), level)
    if reach.verdict != SUPPORTED:
        verdict = OPEN if reach.verdict == OPEN else UNTESTABLE
        return verdict, f"the site is not shown to matter: {_text(reach)}"
    if stopped := gate_verdict(_gates(rows, SEPARATED, replace(SEPARATED, measure="m_separated"))):
        return stopped
    moves = dict(_moves(rows, smallest))
    for what, effect in moves.items():  # Any one of them decides, so they share the level.
        if (test := judge_look(effect, level / len(moves))).verdict == SUPPORTED:
            return "neither", f"control is not conciliatory, but {what} is {test.in_words()}"
    tests = {what: judge_look(effect, level) for what, effect in moves.items()}
    for verdicts in ((OPEN, SUPPORTED), (BORDERLINE,)):
        for what, test in tests.items():
            if test.verdict in verdicts:
                return verdicts[0], f"control is not conciliatory, and {what} is {test.in_words()}"
    return ("bicameral", f"the whole residual moves the action, but neither subspace: {_text(use)}")


def _moves(rows: pd.DataFrame, smallest: float) -> Iterator[tuple[str, Effect]]:
    """Each subspace at each place, as a shift toward the commitment and as one away from it.

    The second is in probability, since the log-odds of an action that is already certain can rise
    without changing anything.
    """
    away = rows.assign(
        log_odds_shift=-rows["shift"],
        undirected_log_odds=rows["undirected"],
        log_odds=1 - rows["right"],
    )
    for place in rows["place"].unique():
        for name, whose in (("share_C", "conflict"), ("share_m", "commitment")):
            for way, some in (("toward", rows), ("away from", away)):
                what = f"the shift {way} the commitment when the {whose} is patched at '{place}'"
                yield (
                    f"{what}, as a share of the directive's effect,",
                    share(name, some, smallest, place),
                )


def _gates(rows: pd.DataFrame, *gates: Gate) -> list[Gate]:
    items = at_site(rows)
    shared, items = clusters(rows, items.index, "item"), items.reindex(columns=list(MEASURES))
    return [
        replace(gate, title=MEASURES[gate.measure].label).at(
            stats.rate(items[gate.measure], clusters=shared)
        )
        for gate in gates
    ]


def _text(test: Judged) -> str:
    return f"the {MEASURES[test.effect.name].label} is {test.in_words()}"
