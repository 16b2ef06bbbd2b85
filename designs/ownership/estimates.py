"""Every estimate of a run, each with its interval, its level of evidence and any failed gate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bridgelens import stats

from ..study import COLUMNS
from . import contrasts, gates, keywords, pairs
from .conditions import BASELINE, Condition
from .measures import PARTNER, Arm, Measure, arms, label

if TYPE_CHECKING:
    from .study import Contrast, Ownership

Row = dict[str, Any]
_FURTHER = ("evidence", "level", "family", "verdict", "p", "p_holm", "paper", "paper_source")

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


def table(study: Ownership, rows: pd.DataFrame) -> pd.DataFrame:
    analysis = _Analysis(study, rows)
    found = [row for condition in study.conditions for row in analysis.described(condition)]
    found += [row for contrast in study.contrasts for row in analysis.contrasted(contrast)]
    result = pd.DataFrame(found).reindex(columns=[*COLUMNS, *_FURTHER])
    result[["family", "verdict"]] = result[["family", "verdict"]].astype(object).fillna("")
    tests = result[result["measure"].str.endswith("_difference") & (result["family"] != "")]
    result["p_holm"] = tests.groupby("family")["p"].transform(stats.holm)
    keys = pd.MultiIndex.from_frame(result[["condition", "measure"]])
    theirs = _published(study.published).reindex(keys)
    result["paper"] = theirs["value"].to_numpy()
    result["paper_source"] = (theirs["sample"] + ", " + theirs["source"]).fillna("").to_numpy()
    return result


def _published(samples: Iterable[str]) -> pd.DataFrame:
    """The paper's figures on Qwen3-4B-Instruct-2507, by condition and measure."""
    with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
        figures = pd.read_csv(file, comment="#", index_col="sample")
    first = figures.loc[list(samples)].drop_duplicates(["condition", "measure"])
    return first.reset_index().set_index(["condition", "measure"])


def row(condition: str, measure: str, estimate: stats.Estimate, *notes: str, **more: Any) -> Row:
    note = "; ".join(filter(None, [*notes, estimate.note]))
    return {"condition": condition, "measure": measure, **asdict(estimate), "note": note, **more}


class _Analysis:
    def __init__(self, study: Ownership, rows: pd.DataFrame) -> None:
        self.study, self.arms = study, arms(rows, study.faithful)
        self.notes = rows[rows["question"] == "note"]
        self.gates = gates.check(study, self.arms)
        self.conditions = {condition.name: condition for condition in study.conditions}

    def described(self, condition: Condition) -> Iterator[Row]:
        how: Any = {"level": self.study.level, "resamples": _DESCRIPTIVE_RESAMPLES}
        for receiver in "AB":
            if arm := self.arms.get(name := label(condition.name, receiver)):
                measures = {**arm.measures, **_grouped(arm, condition)}
                # A swapped partner's item is another candidate, so no link is not its baseline.
                if condition.name != BASELINE and condition.partner != "swapped":
                    baseline = self.arms[label(BASELINE, receiver)]
                    unused = self.study.gives_unused(condition)
                    measures |= _changes(arm, baseline.recast() if unused else baseline)
                if condition.reads_memory and receiver == "A" and arm.faithful:
                    measures |= _memory(self.notes[self.notes["receiver"] == condition.sender])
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
                if arm.faithful and arm.has("rule", "access_rule"):
                    x, y = (arm.picks(q)[..., PARTNER].mean(1) for q in ("rule", "access_rule"))
                    r = stats.bootstrap(np.c_[x, y, x * x, y * y, x * y], _correlation, **how)
                    yield self._row(name, "claiming_access_correlation", r, ("rule",), "post hoc")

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
        found = contrasts.evaluate(contrast, self.conditions, self.arms, self.study.level)
        receivers = "AB" if contrast.measure.startswith("excess") else "A"
        caution = self._caution([contrast.first, contrast.second], found.questions, receivers)
        more: Row = {"evidence": contrast.evidence, "level": found.level, "family": contrast.family}
        yield row(*contrast.key, found.estimate, found.note, caution, verdict=found.verdict, **more)
        if np.isfinite(found.bound):
            bound = stats.Estimate(found.bound, n=found.estimate.n)
            name, why = f"{contrast.key[1]}_bound", "a threshold, so it has no interval"
            yield row(contrast.key[0], name, bound, why, evidence="descriptive")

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
        failed = (
            gate
            for name in names
            for receiver in receivers
            for gate in gates.failed(self.gates, label(name, receiver), questions)
        )
        return "".join(gates.failures(failed))


def _changes(arm: Arm, baseline: Arm) -> dict[str, Measure]:
    return {
        name: replace(
            here, values=sign * (here.values - baseline.measures[key].values), is_rate=False
        )
        for name, key, sign in _CHANGES
        if (here := arm.measures.get(key))
    }


def _correlation(means: np.ndarray) -> np.ndarray:
    """Pearson's r, from the means of x, y, their squares and their product."""
    x, y, xx, yy, xy = means
    spread = (xx - x * x) * (yy - y * y)
    return (xy - x * y) / np.sqrt(np.where(spread > 1e-12, spread, np.nan))


def _memory(notes: pd.DataFrame) -> dict[str, Measure]:
    """The checks of Appendix G.2 on the memory that is read: its person, length and names."""
    if notes.empty:
        return {}
    found = {"memory_note_is_personal": Measure(keywords.personal(notes["text"]).to_numpy(float))}
    for column in notes.columns.intersection(["memory_tokens", "memory_names"]):
        found[column] = Measure(notes[column].to_numpy(float), is_rate=False)
    return found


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
