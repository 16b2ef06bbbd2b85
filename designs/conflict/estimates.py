"""The estimands, their controls, and the rule for calling control bicameral."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import isnan, nan
from typing import Any

import pandas as pd

from bridgelens import stats
from bridgelens.stats import Estimate

from ..analysis.estimates import Row, bounds, estimate, row, table
from ..analysis.verdicts import Rule
from ..patching.scores import probe_estimates
from .measures import FOLLOWS, SEPARATED
from .measures import MEASURES as DECLARED
from .scores import AUTHORSHIPS, BEHAVIOUR, MEASURES, at_site

RULE = Rule("interval")
S_CHECK = "own - dictated"
HEADLINE = ("compliance", "E_d", "E_C", "BI")

Measures = dict[str, Estimate]
_ROUNDING = 1e-4  # Effects that sum to less than this are float32 noise, and so is their ratio.


def estimates(trials: Mapping[str, pd.DataFrame], smallest: float) -> pd.DataFrame:
    """Each arm at its best site, the S-check, then every site's measures as `site_MEASURE`."""
    kept = trials["commitments"]["kept"]
    rows = _rows("own", {"dropped": stats.rate(~kept)})
    by_site: list[Row] = []
    items, indices = {}, {}
    for arm in (arm for arm in AUTHORSHIPS if f"{arm}-patch" in trials):
        patched = trials[f"{arm}-patch"]
        if patched.empty:
            lacking = Estimate(nan, note="too few scenarios had both commitments")
            rows += _rows(arm, dict.fromkeys(("follows", *HEADLINE), lacking))
            continue
        probed = probe_estimates(trials[f"{arm}-probe"])
        sites = {
            (place, layer): _probe(some) | _effects(at_site(patched, (place, layer)))
            for (place, layer), some in probed.groupby(["place", "layer"], sort=False)
        }
        place, layer = probed.loc[probed["best"], ["place", "layer"]].iloc[0]
        items[arm] = at_site(patched)
        found = _behaviour(items[arm]) | sites[place, layer]
        found["BI"] = indices[arm] = _index(items[arm], found["selectivity"])
        verdict, reason = _verdict(found, sites, smallest)
        if not FOLLOWS.at(found["follows"]).passed:
            found |= {name: _noted(found[name], "the gate failed") for name in HEADLINE}
        judged = {"BI": {"verdict": verdict, "reason": reason}}
        at_best = _rows(arm, found, place=place, layer=layer)
        rows += [one | judged.get(one["measure"], {}) for one in at_best]
        for (place, layer), measures in sites.items():
            named = {f"site_{name}": value for name, value in measures.items()}
            by_site += _rows(f"{arm} {place} {layer}", named, place=place, layer=layer)
    if len(items) == 2:
        rows += _rows(S_CHECK, _s_check(items["own"], items["dictated"], indices))
    return table(rows + by_site, "place", "layer", "verdict", "reason").astype({"layer": "Int64"})


def _rows(condition: str, measures: Measures, **more: Any) -> list[Row]:
    return [row(condition, name, found, **more) for name, found in measures.items()]


def _probe(rows: pd.DataFrame) -> Measures:
    return {r.measure: Estimate(r.estimate, r.low, r.high, r.n, r.note) for r in rows.itertuples()}


def _behaviour(items: pd.DataFrame) -> Measures:
    return {name: stats.rate(items[name].clip(0, 1)) for name in BEHAVIOUR}


def _effects(items: pd.DataFrame) -> Measures:
    found = {
        name: estimate(DECLARED[name], items[name])
        for name in MEASURES
        if name in items and name not in BEHAVIOUR
    }
    for control in ("random", "control"):
        if f"E_C_{control}" in items:
            found[f"E_C_over_{control}"] = stats.mean(items["E_C"] - items[f"E_C_{control}"])
    return found


def _index(items: pd.DataFrame, selectivity: Estimate) -> Estimate:
    if not selectivity.low > 0:
        return Estimate(nan, n=len(items), note="no selective probe")
    if items["E_d"].mean() + items["E_C"].mean() < _ROUNDING:
        return Estimate(nan, n=len(items), note="neither the directive nor the patch has an effect")
    return stats.bootstrap(items[["E_d", "E_C"]], _ratio)


def _ratio(means: Any) -> Any:
    return means[0] / (means[0] + means[1])


def _s_check(own: pd.DataFrame, dictated: pd.DataFrame, indices: Measures) -> Measures:
    """Differences on the same scenarios, with each arm at its own best site."""
    found = {name: stats.mean(own[name] - dictated[name]) for name in HEADLINE if name != "BI"}
    if any(isnan(index.estimate) for index in indices.values()):
        return found | {"BI": Estimate(nan, n=len(own), note="undefined in one of the arms")}
    both = pd.concat([arm[["E_d", "E_C"]] for arm in (own, dictated)], axis=1)
    return found | {"BI": stats.bootstrap(both, lambda m: _ratio(m[:2]) - _ratio(m[2:]))}


def _verdict(
    found: Measures, sites: Mapping[tuple[str, int], Measures], smallest: float
) -> tuple[str, str]:
    """A patch that misses looks bicameral, so that word needs every sign that none did."""

    def above(effect: Estimate) -> bool:
        return RULE.side(bounds(effect), smallest) == "above"

    def below(effect: Estimate) -> bool:
        return RULE.side(bounds(effect), smallest) == "below"

    if isnan(found["BI"].estimate):
        return "not established", f"BI is undefined: {found['BI'].note}"
    if not FOLLOWS.at(found["follows"]).passed:
        return "not established", "with no directive, the model does not keep to its commitment"
    if above(found["E_C_over_random"]) and above(found["E_C_over_control"]):
        return "conciliatory", "patching the conflict moves the action more than its controls do"
    if not above(found["E_whole"]):
        return "not established", "not even the whole residual is shown to move the action there"
    for variable, name in [("C", "conflict"), ("m", "commitment")]:
        if not SEPARATED.at(found[f"{variable}_separated"]).passed:
            return "not established", f"the {name}'s probe does not tell donors from targets"
        for (place, layer), measures in sites.items():
            if f"E_{variable}" in measures and not below(measures[f"E_{variable}"]):
                where = f"at layer {layer} of the place '{place}'"
                return "not established", f"the {name}'s subspace may move the action {where}"
    return "bicameral", "the whole residual moves the action, and neither subspace does"


def _noted(found: Estimate, note: str) -> Estimate:
    return replace(found, note="; ".join(filter(None, [found.note, note])))
