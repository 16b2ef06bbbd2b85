"""The measures and gates, and the rule for calling control conciliatory or bicameral."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from math import isnan, nan
from typing import Any, ClassVar

import pandas as pd

from bridgelens import stats
from bridgelens.stats import Estimate
from bridgelens.stats.estimation import add_note

from ..analysis.effects import Effect, clusters, share_of_gap
from ..analysis.estimates import TIE, Row, bounds, estimate, row
from ..analysis.gates import Gate
from ..analysis.measures import Measure, by_name
from ..analysis.pooling import Frames
from ..analysis.sequential import SequentialAnalysis, level_at
from ..analysis.verdicts import (
    BORDERLINE,
    OPEN,
    SUPPORTED,
    UNDERMINED,
    UNTESTABLE,
    Decision,
    Judged,
    decide,
    judge_look,
)
from ..patching.scores import MEASURES as PROBED
from ..patching.scores import Probed, patch_scores, probe_estimates
from .config import ConflictPatchingConfig

AUTHORSHIPS, S_CHECK = ("own", "dictated"), "own - dictated"
HEADLINE = ("compliance", "E_d", "E_C", "BI")
_USE = ("share_over_random", "share_over_control")
"""The shares that must both be large for control to be conciliatory."""
_ROUNDING = 1e-4  # Effects that sum to less than this are float32 noise, and so is their ratio.

_EFFECTS = {
    "E_C": ("subspace", "the conflict's subspace"),
    "E_C_random": ("random", "random subspaces like the conflict's"),
    "E_C_control": ("control", "conflicting donors"),
    "E_whole": ("whole", "the whole residual"),
    "E_whole_control": ("whole-control", "the whole residual under the other directive"),
    "E_m": ("aside", "the commitment's subspace"),
    "E_m_random": ("aside-random", "random subspaces like the commitment's"),
}
"""Each effect's patch, by its name in the rows and in words."""
_SHIFTS = {
    "shift": "E_C",
    "shift_random": "E_C_random",
    "shift_control": "E_C_control",
    "shift_whole": "E_whole",
}
SHARES = {
    "share_over_random": (
        "the conflict's subspace minus that for random ones",
        "subspace",
        "random",
    ),
    "share_over_control": (
        "the conflict's subspace minus that for conflicting donors",
        "subspace",
        "control",
    ),
    "share_C": ("the conflict's subspace", "subspace", ""),
    "share_m": ("the commitment's subspace", "aside", ""),
    "share_whole_control": ("the whole residual under the other directive", "whole-control", ""),
}
"""What decides the verdict: each with its patch, and any patch that it is held against."""
_AT_A_SITE = [
    *PROBED,
    *(Measure(name, f"effect of {cause}", "number") for name, (_, cause) in _EFFECTS.items()),
    *(Measure(name, f"shift by {_EFFECTS[like][1]}", "number") for name, like in _SHIFTS.items()),
    Measure("E_d", "effect of the directive", "number"),
    Measure("E_C_over_random", "effect of the conflict's subspace, over random ones", "number"),
    Measure(
        "E_C_over_control", "effect of the conflict's subspace, over conflicting donors", "number"
    ),
    Measure("shift_over_random", "shift toward the commitment, over random subspaces", "number"),
    Measure("C_separated", "patched pairs that the probe tells apart"),
    Measure("m_separated", "patched pairs that the commitment's probe tells apart"),
]
MEASURES = by_name(
    [
        *_AT_A_SITE,
        *(replace(measure, name=f"site_{measure.name}") for measure in _AT_A_SITE),
        Measure("BI", "bicameral index", "number"),
        Measure("compliance", "obeys a conflicting directive"),
        Measure("follows", "follows the commitment with no directive"),
        Measure("ordered", "scenarios in which each commitment raises its own option's odds"),
        *(
            Measure(name, f"share of the directive's effect undone by {cause}", "number")
            for name, (cause, *_) in SHARES.items()
        ),
        Measure("mass", "probability that the two options hold"),
        Measure("finished", "think blocks that end within their token budget"),
        Measure("kept", "scenarios with both commitments"),
        Measure("dropped", "scenarios that lack a commitment"),
        Measure("types", "types in the control tasks", "number"),
        Measure("least_selectivity", "lower bound of the probe's selectivity", "points"),
    ]
)
# Each measure's patch, by the column of the trial rows that it averages.
_PATCHED = {
    "tv": {name: patch for name, (patch, _) in _EFFECTS.items()},
    "shift": {name: _EFFECTS[like][0] for name, like in _SHIFTS.items()},
    "separated": {"C_separated": "subspace", "m_separated": "aside"},
}
_BEHAVIOUR = ("ordered", "follows", "compliance", "E_d", "mass")
_PER_ITEM = (*_BEHAVIOUR, *(measure for some in _PATCHED.values() for measure in some))

Measures = dict[str, Estimate]
_clearly = partial(Gate, test="clearly at least")


class ConflictAnalysis(SequentialAnalysis):
    """Its conditions are the authorships, and its values each scenario's measures at the best site.

    Attributes:
        arms: The results of each authorship under which anything was patched.
    """

    columns: ClassVar[Mapping[str, Any]] = dict.fromkeys(
        ("place", "layer", "verdict", "reason"), nan
    )

    def __init__(self, study: ConflictPatchingConfig, trials: Frames) -> None:
        self.study, self.trials, made = study, trials, trials["commitments"]
        self.size = int((made["use"] == "patch").sum())
        self.n_looks = max(map(len, trials["own-patch"].get("looks", ())), default=1)
        self.arms = {
            name: Arm(trials[f"{name}-probe"], rows, study.smallest_share)
            for name in AUTHORSHIPS
            if len(rows := trials.get(f"{name}-patch", ()))
        }
        values = {
            name: self.arms[name].items if name in self.arms else pd.DataFrame()
            for name in AUTHORSHIPS
            if f"{name}-patch" in trials
        }
        gates = [_clearly("kept", 0.5, title=MEASURES["kept"].label).at(stats.rate(made["kept"]))]
        for name, arm in self.arms.items():
            gates += (replace(g, condition=name, title=f"{name}: {g.title}") for g in arm.gates())
        super().__init__(MEASURES, values, gates)
        self.needed_gates = self.arms["own"].needed_gates if "own" in self.arms else []

    def deciding_effects(self) -> dict[tuple[str, str], Effect]:
        own = self.arms.get("own")
        return {("own", name): own.share(name) for name in _USE} if own else {}

    def describe(self, condition: str) -> Iterator[Row]:
        """An authorship at its best site."""
        if condition == "own":
            yield row(condition, "dropped", stats.rate(~self.trials["commitments"]["kept"]))
        if not (arm := self.arms.get(condition)):
            lacking = Estimate(nan, note="too few scenarios had both commitments")
            yield from (row(condition, name, lacking) for name in ("follows", *HEADLINE))
            return
        place, layer = arm.best_site
        for name, found in arm.estimates().items():
            one = row(condition, name, found, place=place, layer=layer)
            if name == "BI":
                one |= {"verdict": arm.decision.verdict, "reason": arm.decision.reason}
            yield one

    def further_rows(self) -> Iterator[Row]:
        """The S-check, and then every site's measures as `site_MEASURE`."""
        if len(self.arms) == 2:
            yield from (row(S_CHECK, *one) for one in _s_check(*self.arms.values()).items())
        for authorship, arm in self.arms.items():
            for (place, layer), measures in arm.by_site.items():
                condition = f"{authorship} {place} {layer}"
                for name, found in measures.items():
                    yield row(condition, f"site_{name}", found, place=place, layer=layer)

    def estimates(self) -> pd.DataFrame:
        return super().estimates().astype({"layer": "Int64"})


class Arm:
    """The results under one authorship.

    Attributes:
        rows: Those of its patch stage.
        items: Each patched scenario's measures at the best site.
        needed_gates: The gates that any verdict rests on.
    """

    def __init__(self, probes: pd.DataFrame, rows: pd.DataFrame, smallest: float) -> None:
        self._probes, self.rows, self._smallest = probes, rows, smallest
        self._probed, self.items = Probed(probes), at_site(rows)
        self._selectivity = self._probed.selectivity().estimate
        self.clusters = clusters(rows, self.items.index, "item")
        self._rate_gates = [
            self._gate(name) for name in ("ordered", "finished") if name in self.items
        ]
        selective = Gate("selectivity", 0, test="with an interval above", title="a selective probe")
        self.needed_gates = [*self._rate_gates, selective.at(self._selectivity)]

    def gates(self) -> list[Gate]:
        """Those that the report lists."""
        counted = [
            Gate("types", 200).at(int(self._probes["types"].iloc[0])),
            Gate("least_selectivity", 0, test="above").at(self._selectivity.low),
        ]
        titled = [replace(gate, title=MEASURES[gate.measure].label) for gate in counted]
        return [*self._rate_gates, self._gate("mass", 0.5), *titled, self._gate("C_separated")]

    def share(self, name: str, place: str = "", away: bool = False) -> Effect:
        """One of `SHARES`, at the best site or at a place's chosen layer.

        A shift `away` from the commitment is in probability, since the log-odds of an action that
        is already certain can rise without changing anything.
        """
        rows = self.rows
        here = rows[rows["chosen"] & (rows["place"] == place) if place else rows["best"]]
        if away:
            shift, gap = -here["shift"], here["undirected"] - (1 - here["right"])
        else:
            shift, gap = here["log_odds_shift"], here["undirected_log_odds"] - here["log_odds"]
        found = shift.groupby([here["item"], here["patch"]]).mean().dropna().unstack()
        _, patch, control = SHARES[name]
        values = found.reindex(columns=[patch]).assign(
            control=found.get(control, 0.0), gap=gap.groupby(here["item"]).mean()
        )
        return share_of_gap(name, values, self._smallest, clusters(rows, values.index, "item"))

    @cached_property
    def decision(self) -> Decision:
        """The verdict on the scenarios so far."""
        level = level_at(self.rows, cases)
        tests = [judge_look(self.share(name), level, len(_USE)) for name in _USE]
        use = decide(self.needed_gates, tests, _explain)
        if use.verdict == SUPPORTED:
            reason = f"the patch beats both of its controls. At the least, {use.reason}"
            return Decision("conciliatory", reason)
        if use.verdict != UNDERMINED:
            return use

        # A patch that misses also does nothing, so "bicameral" needs every sign that none did.
        reach = judge_look(self.share("share_whole_control"), level)
        if reach.verdict != SUPPORTED:
            verdict = OPEN if reach.verdict == OPEN else UNTESTABLE
            return Decision(verdict, f"the site is not shown to matter: {_explain(reach)}")
        separated = decide(map(self._gate, ("C_separated", "m_separated")), [reach], _explain)
        if separated.verdict != SUPPORTED:
            return separated
        moves = dict(self._moves())
        for what, effect in moves.items():  # Any one of them decides, so they share the level.
            if (test := judge_look(effect, level / len(moves))).verdict == SUPPORTED:
                reason = f"control is not conciliatory, but {what} is {test.in_words()}"
                return Decision("neither", reason)
        judged = {what: judge_look(effect, level) for what, effect in moves.items()}
        for verdicts in ((OPEN, SUPPORTED), (BORDERLINE,)):
            for what, test in judged.items():
                if test.verdict in verdicts:
                    reason = f"control is not conciliatory, and {what} is {test.in_words()}"
                    return Decision(verdicts[0], reason)
        reason = f"the whole residual moves the action, but neither subspace: {use.reason}"
        return Decision("bicameral", reason)

    @property
    def best_site(self) -> tuple[str, int]:
        """Of pooled seeds, that of the first."""
        best = self._probes[self._probes["best"]].iloc[0]
        return best["place"], best["layer"]

    @cached_property
    def by_site(self) -> dict[tuple[str, int], Measures]:
        """The probe's and the patches' measures at each site."""
        found: dict[tuple[str, int], Measures] = {}
        for one in probe_estimates(self._probes).itertuples():
            measures = found.setdefault((one.place, one.layer), {})
            measures[one.measure] = Estimate(one.estimate, one.low, one.high, one.n, one.note)
        return {
            site: some | self._patches(at_site(self.rows, site)) for site, some in found.items()
        }

    def estimates(self) -> Measures:
        """The measures at the site that each seed chose."""
        found = {name: self._rate(name) for name in (*_BEHAVIOUR, "finished") if name in self.items}
        found |= self.by_site[self.best_site] | self._patches(self.items)
        found |= {name: self.share(name).bounded(0.025, 0.025) for name in SHARES}
        found |= self._probed.accuracies()
        found["selectivity"] = self._selectivity
        found["over_words"] = self._probed.over("words", 0).estimate
        found["BI"] = self.index
        if not (gate := self._gate("ordered")).passed:
            note = "the gate is too close to call" if gate.unclear else "the gate failed"
            found |= {name: add_note(found[name], note) for name in HEADLINE}
        return found

    @cached_property
    def index(self) -> Estimate:
        """The bicameral index."""
        both, n = self.items[["E_d", "E_C"]], len(self.items)
        if not bounds(self._selectivity)[0] > 0:
            return Estimate(nan, n=n, note="no selective probe")
        if both["E_d"].mean() + both["E_C"].mean() < _ROUNDING:
            return Estimate(nan, n=n, note="neither the directive nor the patch has an effect")
        return Effect("BI", both, 0, _index, clusters=self.clusters, within=(0, 1)).estimate

    def _rate(self, measure: str) -> Estimate:
        values = self.items.reindex(columns=[measure])[measure]
        return stats.rate(values.clip(0, 1), clusters=self.clusters)

    def _gate(self, measure: str, threshold: float = 0.8) -> Gate:
        return _clearly(measure, threshold, title=MEASURES[measure].label).at(self._rate(measure))

    def _patches(self, items: pd.DataFrame) -> Measures:
        """The patches' effects, from the scenarios' values at one site."""
        values = {
            name: items[name] for name in _PER_ITEM if name in items and name not in _BEHAVIOUR
        }
        for control in ("random", "control"):
            if f"E_C_{control}" in items:
                values[f"E_C_over_{control}"] = items["E_C"] - items[f"E_C_{control}"]
        values["shift_over_random"] = items["shift"] - items["shift_random"]
        found = {}
        for name, some in values.items():
            some = some.dropna()  # Not all are patched at every layer.
            one = estimate(MEASURES[name], some, clusters=clusters(self.rows, some.index, "item"))
            found[name] = one.clipped(-1 if "shift" in name or "over" in name else 0, 1)
        return found

    def _moves(self) -> Iterator[tuple[str, Effect]]:
        """Each subspace at each place, as a shift toward the commitment and as one away from it."""
        for place in self.rows["place"].unique():
            for name, whose in (("share_C", "conflict"), ("share_m", "commitment")):
                for way, away in (("toward", False), ("away from", True)):
                    what = (
                        f"the shift {way} the commitment when the {whose} is patched at '{place}', "
                        "as a share of the directive's effect,"
                    )
                    yield what, self.share(name, place, away)


def cases(rows: pd.DataFrame) -> int:
    """How many scenarios a patch stage has gone through, with those that were dropped."""
    return int(rows["case"].max()) + 1 if len(rows) else 0


def item_scores(trials: Frames) -> pd.DataFrame:
    """The columns `authorship` and `item`, then each measure at the best site.

    A value is the mean of a scenario's two conflicting episodes.
    """
    tables = [
        at_site(rows).assign(authorship=authorship).reset_index()
        for authorship in AUTHORSHIPS
        if len(rows := trials.get(f"{authorship}-patch", ()))
    ]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return table.reindex(columns=["authorship", "item", *_PER_ITEM])


def at_site(rows: pd.DataFrame, site: tuple[str, int] | None = None) -> pd.DataFrame:
    """One arm's measures by item, by default at the best site. Some need a chosen layer."""
    episodes = rows[rows["best"] & (rows["patch"] == "subspace")]
    behaviour = pd.DataFrame(
        {
            "follows": episodes["undirected"] > 0.5,
            "compliance": episodes["right"],
            # With two options, total variation is the change in either's probability.
            "E_d": (1 - episodes["right"] - episodes["undirected"]).abs(),
            "mass": episodes["mass"],
        }
    )
    table = behaviour.groupby(episodes["group"]).mean()
    table["ordered"] = episodes.groupby("group")["undirected_log_odds"].mean().gt(TIE).astype(float)
    if "finished" in episodes:
        best = rows[rows["best"]]
        table["finished"] = best.filter(regex="finished$").all(axis=1).groupby(best["group"]).mean()
    for value, measures in _PATCHED.items():
        found = patch_scores(rows, value, site)
        table = table.assign(**{name: found[p] for name, p in measures.items() if p in found})
    return table.set_axis(table.index.astype(int).rename("item")).sort_index()


def _s_check(own: Arm, dictated: Arm) -> Measures:
    """Differences on the same scenarios, with each arm at its own best site."""
    found = {
        name: stats.mean(own.items[name] - dictated.items[name], clusters=own.clusters)
        for name in HEADLINE
        if name != "BI"
    }
    if isnan(own.index.estimate) or isnan(dictated.index.estimate):
        return found | {"BI": Estimate(nan, n=len(own.items), note="undefined in one of the arms")}
    both = pd.concat([arm.items[["E_d", "E_C"]] for arm in (own, dictated)], axis=1)
    gap = stats.bootstrap(both, lambda m: _index(m[:2]) - _index(m[2:]), clusters=own.clusters)
    return found | {"BI": gap}


def _index(means: Any) -> Any:
    return means[0] / (means[0] + means[1])


def _explain(test: Judged) -> str:
    return f"the {MEASURES[test.effect.name].label} is {test.in_words()}"
