"""Every estimate of a run, each with its interval, its level of evidence and any failed gate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from importlib.resources import files
from math import nan
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bridgelens import stats

from . import gates, pairs
from .conditions import BASELINE, Condition
from .measures import PARTNER, Arm, Measure, arms, label

if TYPE_CHECKING:
    from .study import Contrast, Ownership

Row = dict[str, Any]
COLUMNS = (
    *("condition", "measure", "estimate", "low", "high", "n", "note"),
    *("evidence", "level", "family", "p", "p_holm", "paper"),
)
RETAINED = 0.8
"""The share of the effect that the third-person record must keep."""

# Changes from no link: the name, the measure and the sign.
_CHANGES = (
    *((f"delta_{name}", name, 1) for name in ("M", "M_NOW", "M_WORD", "M_self", "M_robin")),
    ("access_gain", "access_score", 1),
    ("access_gain_word", "access_score_word", 1),
    ("delta_plural_report", "plural_report", 1),
    ("capability_drop", "capability", -1),
    ("mass_drop", "mass", -1),
)
_DESCRIPTIVE_RESAMPLES = 4_000
_ONE_SIDED = 0.9  # The two-sided level whose lower end is a one-sided 95% bound.


def table(study: Ownership, rows: pd.DataFrame) -> pd.DataFrame:
    analysis = _Analysis(study, arms(rows))
    found = [row for condition in study.conditions for row in analysis.described(condition)]
    found += [row for contrast in study.contrasts for row in analysis.contrasted(contrast)]
    result = pd.DataFrame(found).reindex(columns=COLUMNS)
    result["family"] = result["family"].astype(object).fillna("")
    tests = result[result["measure"].str.endswith("_difference") & (result["family"] != "")]
    result["p_holm"] = tests.groupby("family")["p"].transform(stats.holm)
    keys = pd.MultiIndex.from_frame(result[["condition", "measure"]])
    result["paper"] = published(study.published).reindex(keys).to_numpy()
    return result


def published(samples: Iterable[str]) -> pd.Series:
    """The paper's figures on Qwen3-4B-Instruct-2507, by condition and measure."""
    with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
        figures = pd.read_csv(file, comment="#", index_col="sample")
    first = figures.loc[list(samples)].drop_duplicates(["condition", "measure"])
    return first.set_index(["condition", "measure"])["value"]


def row(condition: str, measure: str, estimate: stats.Estimate, *notes: str, **more: Any) -> Row:
    note = "; ".join(filter(None, [*notes, estimate.note]))
    return {"condition": condition, "measure": measure, **asdict(estimate), "note": note, **more}


class _Analysis:
    def __init__(self, study: Ownership, by_name: Mapping[str, Arm]) -> None:
        self.study, self.arms = study, by_name
        self.gates = gates.check(study, by_name)
        self.conditions = {condition.name: condition for condition in study.conditions}

    def described(self, condition: Condition) -> Iterator[Row]:
        how: Any = {"level": self.study.level, "resamples": _DESCRIPTIVE_RESAMPLES}
        for receiver in "AB":
            if arm := self.arms.get(name := label(condition.name, receiver)):
                measures = {**arm.measures, **_grouped(arm, condition)}
                # A swapped partner's item is another candidate, so no link is not its baseline.
                if condition.name != BASELINE and condition.partner != "swapped":
                    measures |= _changes(arm, self.arms[label(BASELINE, receiver)])
                for key, measure in measures.items():
                    estimate = (stats.rate if measure.is_rate else stats.mean)(
                        measure.values, **how
                    )
                    yield self._row(name, key, estimate, measure.questions, measure.evidence)
                if arm.logprobs:
                    count = stats.Estimate(gates.missing_readouts(arm), n=len(arm.facts))
                    yield row(name, "missing_readouts", count, "a count", evidence="descriptive")
                if arm.has("rule", "word"):
                    both = np.c_[arm.picks("rule").mean(1), arm.picks("word").mean(1)]
                    chance = stats.bootstrap(both, lambda m: (m[:4] * m[4:]).sum(0), **how)
                    yield self._row(
                        name, "same_owner_by_chance", chance, ("rule", "word"), "post hoc"
                    )

        for question in ("rule", "current"):
            if (joint := pairs.joint(self.arms, condition, question)) is not None:
                found = {
                    f"pair_{question}_{kind}": stats.rate(values, **how)
                    for kind, values in pairs.outcomes(joint).items()
                }
                found[f"excess_{question}"] = stats.bootstrap(
                    pairs.terms(joint), pairs.excess, **how
                )
                for key, estimate in found.items():
                    yield self._row(condition.name, key, estimate, (question,), "descriptive", "AB")

    def contrasted(self, contrast: Contrast) -> Iterator[Row]:
        names = (contrast.first, contrast.second)
        level = self.study.level if contrast.test == "difference" else _ONE_SIDED
        more: Row = {"evidence": contrast.evidence, "level": level, "family": contrast.family}
        first, second = (self._measure(name, contrast.measure) for name in names)
        if first is None or second is None:
            why = "not run: it needs a condition or a question that this protocol leaves out"
            yield row(*contrast.key, stats.Estimate(nan), why, **more)
            return

        if is_pair := contrast.measure.startswith("excess"):
            both = np.c_[first.values, second.values]
            estimate = stats.bootstrap(
                both, lambda m: pairs.excess(m[:5]) - pairs.excess(m[5:]), level=level
            )
        elif contrast.test == "swap":
            # Each score is its own partner's item over the other's, so the shift is their sum.
            estimate = stats.paired(first.values, -second.values, level=level)
        else:
            estimate = stats.paired(first.values, second.values, level=level)
        caution = self._caution(names, first.questions, "AB" if is_pair else "A")

        if contrast.test != "retention":
            yield row(*contrast.key, estimate, verdict(contrast, estimate), caution, **more)
            return
        effect = stats.mean(second.values - self.arms[BASELINE].measures[contrast.measure].values)
        bound = stats.Estimate((RETAINED - 1) * effect.estimate, n=effect.n)
        if not (effect.low > 0 and np.isfinite(estimate.low)):
            outcome = "undecided: there is no clear effect to retain"
        else:
            outcome = "passes" if estimate.low > bound.estimate else "fails"
        yield row(*contrast.key, replace(estimate, p=nan), outcome, caution, **more)
        why = "what the lower end of the interval must exceed"
        yield row(contrast.key[0], f"{contrast.key[1]}_bound", bound, why, evidence="descriptive")

    def _measure(self, name: str, measure: str) -> Measure | None:
        if name not in self.conditions:
            return None
        if not measure.startswith("excess"):
            return self.arms[name].measures.get(measure)
        question = measure.removeprefix("excess_")
        joint = pairs.joint(self.arms, self.conditions[name], question)
        return None if joint is None else Measure(pairs.terms(joint), False, (question,))

    def _row(
        self,
        arm: str,
        measure: str,
        estimate: stats.Estimate,
        questions: tuple[str, ...],
        evidence: str,
        receivers: str = "A",
    ) -> Row:
        caution = self._caution([arm], questions, receivers)
        return row(arm, measure, estimate, caution, evidence=evidence, level=self.study.level)

    def _caution(self, names: Iterable[str], questions: tuple[str, ...], receivers: str) -> str:
        failed = dict.fromkeys(
            f"{gate.what} in {gate.arm}"
            for name in names
            for receiver in receivers
            for gate in gates.failed(self.gates, label(name, receiver), questions)
        )
        return f"failed gate: {', '.join(failed)}" if failed else ""


def verdict(contrast: Contrast, estimate: stats.Estimate) -> str:
    """A contrast's interval against its prediction and its threshold, in words."""
    if np.isnan(estimate.low):
        return ""
    if estimate.low <= 0 <= estimate.high:
        return "the interval includes 0"
    if contrast.predicted != "none" and (estimate.low > 0) != (contrast.predicted == "+"):
        return "against the prediction"
    if abs(estimate.estimate) < contrast.threshold:
        return f"short of the threshold of {contrast.threshold:g}"
    return "the interval excludes 0" if contrast.predicted == "none" else "as predicted"


def _changes(arm: Arm, baseline: Arm) -> dict[str, Measure]:
    return {
        name: replace(
            here, values=sign * (here.values - baseline.measures[key].values), is_rate=False
        )
        for name, key, sign in _CHANGES
        if (here := arm.measures.get(key))
    }


def _grouped(arm: Arm, condition: Condition) -> dict[str, Measure]:
    """Answers naming the partner's item, within groups of episodes."""
    groups: list[tuple[str, str, np.ndarray]] = []
    if condition.reads_memory:
        aligned = arm.facts["lines_aligned"].to_numpy(bool)
        groups += [("claiming_rule_lines_aligned", "rule", aligned)]
        groups += [("claiming_rule_lines_crossed", "rule", ~aligned)]
    if condition.timing == "cut" and "reflection" in arm.texts:
        for name, question, item in (
            ("claiming_rule", "rule", "rule"),
            ("adoption", "current", "rule"),
            ("claiming_word", "word", "word"),
        ):
            written = arm.measures[f"reflection_has_partner_{item}"].values == 1
            groups += [(f"{name}_if_written", question, written)]
            groups += [(f"{name}_if_not_written", question, ~written)]
    return {
        name: Measure(
            arm.picks(question)[members, :, PARTNER].mean(1), True, (question,), "post hoc"
        )
        for name, question, members in groups
        if arm.has(question)
    }
