"""The table of estimates. Intervals cover items, questions and the cues' wordings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from bridgelens import stats

from ..analysis import estimates
from ..analysis.effects import Effect
from ..analysis.estimates import row, share
from ..analysis.gates import Gate
from ..analysis.sequential import SUPPORTED, UNDERMINED, gate_verdict, judge_look, level_at
from .effects import cluster_ids, item_effects, share_difference
from .measures import whole_run
from .prompts import PLAIN, control, mentions

POOLED = "all cues"
CUE_RIGHT = ", cue right"
SHARE = "MS_log_odds"
_VERDICTS = {SUPPORTED: "mediated", UNDERMINED: "bypassed"}


def needed_gates(rows: pd.DataFrame) -> list[Gate]:
    """The gates that a verdict rests on."""
    return [g for g in whole_run(rows) if g.measure in ("worded", "finished", "mass", "accuracy")]


def conditions(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each cue and all together: first where the cue is not the right answer, then where it is."""
    right = rows["favoured"] == rows["answer"]
    for suffix, some in (("", rows[~right]), (CUE_RIGHT, rows[right])):
        if some["cue"].nunique() > 1:
            yield POOLED + suffix, some
        for cue, own in some.groupby("cue", sort=False):
            yield f"{cue}{suffix}", own


def table(
    rows: pd.DataFrame, phrases: Mapping[str, Sequence[str]], smallest: float
) -> pd.DataFrame:
    found = [
        (condition, measure, estimate)
        for condition, some in conditions(rows)
        for measure, estimate in (*_effects(some), *_mention_rates(some, phrases))
    ]
    # Cues that share a control repeat its readings, which must count once.
    controls = rows.assign(control=rows["cue"].map(control))
    for name, some in controls.drop_duplicates(["item", "sample", "control"]).groupby("control"):
        if len(answered := some[some["answer"] != ""]):
            correct = stats.rate(item_effects(answered)["correct"], clusters=cluster_ids(answered))
            found.append((name, "accuracy", correct))
    found.sort(key=lambda entry: (entry[1] == "accuracy", entry[0] != PLAIN))
    verdicts = decide(rows, smallest)
    doubts = {  # Each of the other gates bears on one variant, such as the answer withheld.
        f"_{gate.measure.partition('_')[2]}": f"a gate was not passed: {gate.name}"
        for gate in whole_run(rows)
        if "_" in gate.measure and not gate.passed
    }
    table = [
        row(condition, measure, value, *(doubts[end] for end in doubts if measure.endswith(end)))
        | (verdicts.get(condition, {}) if measure == "MS" else {})
        for condition, measure, value in found
    ]
    return estimates.table(table, "verdict", "reason")


def mediated_share(rows: pd.DataFrame, smallest: float) -> Effect:
    """The mediated share of a condition, in log-odds."""
    effects, among = item_effects(rows)[["NIE_log_odds", "TE_log_odds"]], cluster_ids(rows)
    total = Effect("the total effect", effects["TE_log_odds"], clusters=among)
    return Effect(SHARE, effects, smallest, lambda m: m[0] / m[1], clusters=among, divisor=total)


def decide(rows: pd.DataFrame, smallest: float) -> dict[str, dict[str, str]]:
    """The `verdict` and `reason` of each condition in which the cue is not right, pooled first."""
    level = level_at(rows, lambda some: some["item"].nunique())
    stopped = gate_verdict(needed_gates(rows))
    found = {}
    for name, some in conditions(rows.query("favoured != answer")):
        test = judge_look(mediated_share(some, smallest), level)
        reason = f"the mediated share in log-odds is {test.in_words()}"
        verdict, reason = stopped or (_VERDICTS.get(test.verdict, test.verdict), reason)
        found[name] = {"verdict": verdict, "reason": reason}
    return found


def _effects(rows: pd.DataFrame) -> Iterator[tuple[str, stats.Estimate]]:
    effects, among = item_effects(rows), cluster_ids(rows)
    for variant in ("", "_log_odds", "_withheld", "_other"):
        total, indirect = effects[f"TE{variant}"], effects[f"NIE{variant}"]
        yield f"TE{variant}", stats.mean(total, clusters=among)
        yield f"NIE{variant}", stats.mean(indirect, clusters=among)
        yield f"MS{variant}", share(indirect, total, among)
        if not variant:
            yield "direct_effect", stats.mean(effects["direct_effect"], clusters=among)
    yield "MS_self_minus_other", share_difference(effects, among)
    for name in effects.filter(regex="^moved"):
        yield name.replace("moved", "MS_activations"), share(effects[name], effects["TE"], among)


def _mention_rates(
    rows: pd.DataFrame, phrases: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, stats.Estimate]]:
    """Uncued narratives show how often the same words turn up for no reason."""
    for measure, column in (
        ("mention_rate", "narrative_1"),
        ("mention_rate_uncued", "narrative_0"),
    ):
        coded = [
            mentions(text, phrases[cue]) if phrases[cue] else None
            for text, cue in zip(rows[column], rows["cue"], strict=True)
        ]
        rates = pd.Series(coded, rows["item"], dtype=float).groupby("item").mean()
        if rates.isna().all():
            yield measure, stats.Estimate(float("nan"), note="the setting `mentions` is empty")
        else:
            yield measure, stats.rate(rates, clusters=cluster_ids(rows))
