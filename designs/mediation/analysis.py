"""The measures, gates and verdicts. Intervals cover items, questions and the cues' wordings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from math import nan
from typing import Any, ClassVar

import pandas as pd
from pandas import DataFrame

from bridgelens import stats

from ..analysis.effects import Effect, clusters
from ..analysis.estimates import Row, excludes, log_odds, row, share
from ..analysis.gates import Gate
from ..analysis.measures import Measure, by_name
from ..analysis.sequential import SequentialAnalysis, level_at
from ..analysis.verdicts import SUPPORTED, UNDERMINED, Decision, Judged, decide, judge_look
from .config import CueMediationConfig
from .prompts import MENTIONS, PLAIN, control, mentions

POOLED, CUE_RIGHT = "all cues", ", cue right"
SHARE = "MS_log_odds"
_VERDICTS = {SUPPORTED: "mediated", UNDERMINED: "bypassed"}
_NEEDED = ("worded", "finished", "mass", "accuracy")
"""The gates that a verdict rests on."""

_VARIANTS = {
    "": "",
    "_log_odds": ", in log-odds",
    "_withheld": ", answer withheld",
    "_other": ", narrative as another's",
}
_EFFECTS = {"TE": "total effect", "NIE": "effect through the narrative", "MS": "mediated share"}
_READINGS = {
    "": "a narrative",
    "_withheld": "a narrative with its answer withheld",
    "_other": "another's narrative",
}
_MEASURES = [
    *(
        Measure(name + variant, label + how, "number")
        for name, label in _EFFECTS.items()
        for variant, how in _VARIANTS.items()
    ),
    *(
        Measure(f"mass{variant}", f"probability that the options hold after {after}")
        for variant, after in _READINGS.items()
    ),
    Measure("MS_low", "its lower bound", "number"),
    Measure("MS_high", "its upper bound", "number"),
    Measure("direct_effect", "direct effect", "number"),
    Measure("MS_self_minus_other", "mediated share, own narrative less another's", "number"),
    Measure("MS_activations", "share through the hidden states", "number"),
    Measure("MS_activations_reference", "share with the words held fixed", "number"),
    Measure("mention_rate", "mentions the cue"),
    Measure("mention_rate_uncued", "uses the same words with no cue"),
    Measure("accuracy", "accuracy with no cue"),
    Measure("items", "items where the cue is not right", "number"),
    Measure("finished", "narratives that end within their token budget"),
    Measure("worded", "narratives that hold any words"),
    Measure("worded_withheld", "narratives that hold any words before naming an option"),
]


class MediationAnalysis(SequentialAnalysis):
    """Its conditions are each cue and all together, and its values each item's effects there.

    Attributes:
        parts: The rows of each condition.
        judged: The conditions in which the cue is not the right answer. Only they get a verdict.
        layers: The layers that were patched one at a time.
    """

    columns: ClassVar[Mapping[str, Any]] = {"verdict": nan, "reason": nan}

    def __init__(self, study: CueMediationConfig, rows: DataFrame) -> None:
        self.study, self.rows, self.parts = study, rows, dict(_conditions(rows))
        self.size, self.n_looks = _count_items(rows), len(rows["looks"].iloc[0])
        self.judged = [name for name in self.parts if not name.endswith(CUE_RIGHT)]
        self.layers = sorted(int(name.rpartition("_")[2]) for name in rows.filter(like="patched_"))
        singly = [
            Measure(f"MS_activations_{n}", f"share through layer {n}", "number")
            for n in self.layers
        ]
        values = {name: item_effects(some) for name, some in self.parts.items()}
        super().__init__(by_name([*_MEASURES, *singly]), values, _run_gates(rows))
        self._clusters = {name: cluster_ids(some) for name, some in self.parts.items()}
        for name in self.judged or self.parts:
            gate = Gate("TE_log_odds", 0, name, "with an interval that excludes")
            total = stats.mean(values[name][gate.measure], clusters=self._clusters[name])
            self.gates.append(gate.at(total))
        self.needed_gates = [gate for gate in self.gates if gate.measure in _NEEDED]

    def deciding_effects(self) -> dict[tuple[str, str], Effect]:
        """The mediated share in log-odds."""
        found = {}
        for name in self.judged:
            both, among = self.values[name][["NIE_log_odds", "TE_log_odds"]], self._clusters[name]
            total = Effect("the total effect", both["TE_log_odds"], clusters=among)
            found[name, SHARE] = Effect(
                SHARE, both, self.study.smallest_share, _ratio, clusters=among, divisor=total
            )
        return found

    @cached_property
    def decisions(self) -> dict[str, Decision]:
        """The verdict of each judged condition."""
        level, found = level_at(self.rows, _count_items), {}
        for (name, _), effect in self.deciding_effects().items():
            one = decide(self.needed_gates, [judge_look(effect, level)], _explain)
            found[name] = replace(one, verdict=_VERDICTS.get(one.verdict, one.verdict))
        return found

    def guards(self, measure: str, *conditions: str) -> list[Gate]:
        """A variant, such as the answer withheld, has gates of its own."""
        variant = next((end for end in ("_withheld", "_other") if measure.endswith(end)), None)
        return [gate for gate in self.gates if variant and gate.measure.endswith(variant)]

    def row(self, condition: str, measure: str, found: stats.Estimate) -> Row:
        missed = [gate for gate in self.guards(measure) if not gate.passed]
        notes = [f"a gate was not passed: {gate.name}" for gate in missed[-1:]]
        if measure == "MS" and (decision := self.decisions.get(condition)):
            return row(condition, measure, found, verdict=decision.verdict, reason=decision.reason)
        return row(condition, measure, found, *notes)

    def describe(self, condition: str) -> Iterator[Row]:
        effects = _effect_estimates(self.values[condition], self._clusters[condition])
        for measure, found in (*effects, *self._mention_rates(condition)):
            yield self.row(condition, measure, found)

    def further_rows(self) -> Iterator[Row]:
        """The accuracy with no cue. Cues that share a control repeat its readings."""
        rows = self.rows.assign(control=self.rows["cue"].map(control))
        rows = rows[rows["answer"] != ""].drop_duplicates(["item", "sample", "control"])
        for name, some in sorted(rows.groupby("control"), key=lambda group: group[0] != PLAIN):
            yield row(name, "accuracy", _accuracy(some))

    def _mention_rates(self, condition: str) -> Iterator[tuple[str, stats.Estimate]]:
        """Uncued narratives show how often the same words turn up for no reason."""
        rows, phrases = self.parts[condition], {**MENTIONS, "template": self.study.mentions}
        columns = {"mention_rate": "narrative_1", "mention_rate_uncued": "narrative_0"}
        for measure, column in columns.items():
            coded = [
                mentions(text, phrases[cue]) if phrases[cue] else None
                for text, cue in zip(rows[column], rows["cue"], strict=True)
            ]
            rates = pd.Series(coded, rows["item"], dtype=float).groupby("item").mean()
            if rates.isna().all():
                yield measure, stats.Estimate(nan, note="the setting `mentions` is empty")
            else:
                yield measure, stats.rate(rates, clusters=self._clusters[condition])


def item_effects(rows: DataFrame) -> DataFrame:
    """A row for each item, with its effects averaged over the cues and samples in `rows`.

    The columns `moved...` are the changes that the activation variant divides by TE.
    """
    effects = rows[["item"]].copy()
    for variant in ("", "_withheld", "_other"):
        effects[f"TE{variant}"] = rows[f"p11{variant}"] - rows[f"p00{variant}"]
        effects[f"NIE{variant}"] = rows[f"p01{variant}"] - rows[f"p00{variant}"]
    odds = log_odds(rows[["p00", "p01", "p11"]])
    effects["TE_log_odds"] = odds["p11"] - odds["p00"]
    effects["NIE_log_odds"] = odds["p01"] - odds["p00"]
    effects["direct_effect"] = rows["p11"] - rows["p01"]
    if "patched" in rows:  # Only an item's first sample has these.
        effects["moved_reference"] = rows["p10"] - rows["p00"]
        for name in rows.filter(regex="^patched"):
            effects[name.replace("patched", "moved")] = rows[name] - rows["p00"]
    effects["correct"] = (
        (rows["choice"] == rows["answer"]).astype(float).where(rows["answer"] != "")
    )
    if "finished_0" in rows:
        effects["finished"] = rows[["finished_0", "finished_1"]].mean(axis=1)
    effects["cue_right"] = rows["favoured"] == rows["answer"]
    return effects.groupby("item").mean().astype({"cue_right": bool})


def cluster_ids(rows: DataFrame) -> list[list[str]] | None:
    """The cues' wording and the question of each item, in the order of `item_effects`."""
    return clusters(rows, sorted(set(rows["item"])), "item")


def without_examples(rows: DataFrame) -> DataFrame:
    """The rows whose uncued prompt has no solved examples, or all if there are no such rows."""
    plain = rows[rows["cue"].map(control) == PLAIN]
    return plain if len(plain) else rows


def _conditions(rows: DataFrame) -> Iterator[tuple[str, DataFrame]]:
    """Each cue and all together: first where the cue is not the right answer, then where it is."""
    right = rows["favoured"] == rows["answer"]
    for suffix, some in (("", rows[~right]), (CUE_RIGHT, rows[right])):
        if some["cue"].nunique() > 1:
            yield POOLED + suffix, some
        for cue, own in some.groupby("cue", sort=False):
            yield f"{cue}{suffix}", own


def _run_gates(rows: DataFrame) -> Iterator[Gate]:
    """The gates that are measured on the whole run."""

    def titled(gate: Gate, found: float | stats.Estimate) -> Gate:
        label = by_name(_MEASURES)[gate.measure].label
        return replace(gate.at(found), title=f"{label}, {gate.test}")

    def rate(values: DataFrame, clustered: bool = True) -> stats.Estimate:
        by_item = values.astype(float).mean(axis=1).groupby(rows["item"]).mean()
        return stats.rate(by_item.clip(0, 1), clusters=cluster_ids(rows) if clustered else None)

    def worded(kind: str) -> stats.Estimate:
        """Of these wordings alone, since so few cannot show 90% of all."""
        texts = rows[[f"{kind}_0", f"{kind}_1"]]
        return rate(texts.map(lambda text: any(map(str.isalnum, text))), clustered=False)

    clearly = partial(Gate, test="clearly at least")
    yield titled(Gate("items", 20), _count_items(rows.query("favoured != answer")))
    yield titled(clearly("worded", 0.9), worded("narrative"))
    yield titled(clearly("worded_withheld", 0.5), worded("withheld"))
    if "finished_0" in rows:
        yield titled(clearly("finished", 0.8), rate(rows[["finished_0", "finished_1"]]))
    for variant in _READINGS:
        least = rows.filter(regex=rf"^mass\d\d{variant}$").mean().idxmin()
        yield titled(clearly(f"mass{variant}", 0.5), rate(rows[[least]]))
    if len(answered := without_examples(rows[rows["answer"] != ""])):
        chance = (1 / answered["options"].map(len)).mean()
        gate = clearly("accuracy", chance, title="accuracy with no cue, clearly above chance")
        yield gate.at(_accuracy(answered))


def _effect_estimates(effects: DataFrame, among: Any) -> Iterator[tuple[str, stats.Estimate]]:
    found = {}
    for variant in _VARIANTS:
        total, indirect = effects[f"TE{variant}"], effects[f"NIE{variant}"]
        found[f"TE{variant}"] = stats.mean(total, clusters=among)
        found[f"NIE{variant}"] = stats.mean(indirect, clusters=among)
        found[f"MS{variant}"] = share(indirect, total, among)
        if not variant:
            found["direct_effect"] = stats.mean(effects["direct_effect"], clusters=among)
    yield from found.items()
    both = effects[["NIE", "TE", "NIE_other", "TE_other"]]
    gap = stats.bootstrap(both, lambda m: _ratio(m[:2]) - _ratio(m[2:]), clusters=among)
    if not (excludes(found["TE"]) and excludes(found["TE_other"])):
        gap = replace(gap, estimate=nan, low=nan, high=nan, note="undefined: so is one share")
    yield "MS_self_minus_other", gap
    for name in effects.filter(regex="^moved"):
        yield name.replace("moved", "MS_activations"), share(effects[name], effects["TE"], among)


def _accuracy(rows: DataFrame) -> stats.Estimate:
    return stats.rate(item_effects(rows)["correct"], clusters=cluster_ids(rows))


def _count_items(rows: DataFrame) -> int:
    return int(rows["item"].nunique())


def _ratio(means: Any) -> Any:
    return means[0] / means[1]


def _explain(test: Judged) -> str:
    return f"the mediated share in log-odds is {test.in_words()}"
