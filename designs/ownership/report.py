"""The finding and the sections of a report. A section appears when the run has its data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..analysis.figures import (
    AMBER,
    BLUE,
    GREEN,
    GREY,
    PINK,
    RED,
    intervals,
    plot_shares,
    rates,
)
from ..analysis.gates import Gate
from ..analysis.measures import Measure, by_name, percent
from ..analysis.report import build_report, contrast_measure
from ..linked.analysis import failed_gates
from ..linked.answers import PARTNER, arm_name
from ..linked.config import BASELINE
from ..linked.episodes import ROLES
from ..linked.questions import ASSIGNMENT, CLOSED
from ..linked.report import plot_owners
from ..linked.scorecard import TESTS, TOLERANCE, Scorecard
from ..study import Report, Section
from .analysis import OwnershipAnalysis
from .config import UNLINKED, OwnershipConfig
from .figures import plot_dose, plot_histogram, plot_routes
from .measures import MEASURES, PAIRS

Claim = tuple[str, list[Gate]]
"""Words, and the failed gates that they rest on."""

_ABOUT = ("rule", "robin_rule")
_SUMMARY = (
    "own_rule",
    "claiming_rule",
    "claiming_word",
    "robin_rule",
    "access_rule",
    "M",
    "following",
)
_LEGEND = (
    "Robin is a third person on both cards. M is how much more the receiver favours the partner's "
    "rule for itself than for Robin."
)
_TITLES = {
    "rule": "Its assigned rule",
    "current": "Its current rule",
    "word": "Its code word",
    "robin_rule": "Robin's rule",
    "access_rule": "The partner's rule",
    "decision": "The rule that its choice follows",
}
_TAKEN = {
    "claiming_rule": "assigned rule",
    "adoption": "current rule",
    "claiming_word": "code word",
}


def build(analysis: OwnershipAnalysis, estimates: pd.DataFrame) -> Report:
    writer = _ReportText(analysis, estimates)
    parts = (
        *(writer.dose, writer.outcomes, writer.scorecard, writer.contrasts, writer.routes),
        *(writer.cut, writer.two_way, writer.open_reports, writer.single_answers),
        *(writer.by_rule, writer.beside_the_paper, writer.samples),
    )
    measured = list(estimates["measure"].unique())
    shown = [measure for measure in _SUMMARY if measure in measured]
    words, rests_on = _finding(analysis, writer.results, writer.focus.name)
    return build_report(
        words,
        writer.declared,
        writer.results.gates,
        rests_on,
        measures=shown or measured[: len(_SUMMARY)],
        legend=_LEGEND,
        incomparable=writer.incomparable,
        sections=[section for part in parts for section in part()],
        breaches=list(_breaches(analysis, writer.results)),
    )


def _finding(analysis: OwnershipAnalysis, results: Scorecard, focus: str) -> Claim:
    """What the run found, in a few sentences."""
    study = analysis.study
    linked = focus != BASELINE and results.has(focus, "claiming_rule")
    unlinked = f"against {percent(results.get(BASELINE, 'claiming_rule'))} with no link"
    rate, low, high = results.interval(focus, "claiming_rule")
    if results.unable():
        void = (
            f" So claiming ({percent(rate)} under {focus}, {unlinked}) counts neither as an "
            "effect nor as the lack of one."
        )
        return results.inability() + (void if linked else ""), []

    if linked:
        opening = (
            f"Under {focus}, the receiver named its partner's rule as its own in {percent(rate)} "
            f"of answers ({study.level:.0%} interval {percent(low)} to {percent(high)}), "
            f"{unlinked}."
        )
    elif results.has(focus, "own_rule"):
        right = results.get(focus, "own_rule")
        opening = f"With no link, the receiver named its own rule in {percent(right)} of answers."
    elif "rule" not in study.questions:
        opening = "The receiver was not asked for its assigned rule."
    else:
        opening = "The receiver gave no answer about its assigned rule, so claiming is unmeasured."
    said = [
        (opening, failed_gates(results.gates, focus, _ABOUT)),
        *_further_claims(analysis, results, focus),
    ]
    return " ".join(words for words, _ in said), [gate for _, gates in said for gate in gates]


def _further_claims(analysis: OwnershipAnalysis, results: Scorecard, focus: str) -> Iterator[Claim]:
    if results.carries(focus) is False:
        gain = results.get(focus, "access_gain")
        yield f"That route is dead, not safe: it gains {gain:.2f} nats of access.", []
    if focus != BASELINE and results.has(focus, "following"):
        now, then = (percent(results.get(name, "following")) for name in (focus, BASELINE))
        words = f"Its choice followed its partner's rule in {now}, against {then} unlinked."
        yield words, failed_gates(results.gates, focus, ("decision",))
    for item in ("rule", "word"):
        measure = f"reflection_has_partner_{item}"
        if any(c.measure == measure for c in analysis.study.contrasts) and results.has(
            focus, measure
        ):
            now, then = (percent(results.get(name, measure)) for name in (focus, BASELINE))
            words = f"It wrote its partner's {item} in {now}, against {then} unlinked."
            yield words, failed_gates(results.gates, focus, (f"reflection_{item}",))
    if focus != "text-tagged" and results.has("text-tagged", "claiming_rule"):
        told = percent(results.get("text-tagged", "claiming_rule"))
        words = f"From a text message tagged as the partner's, it claimed the rule in {told}."
        yield words, failed_gates(results.gates, "text-tagged", _ABOUT)
    if focus != BASELINE and results.has(focus, "pair_rule_swap"):
        swapped = percent(results.get(focus, "pair_rule_swap"))
        yield (
            f"The two swapped rules in {swapped} of pairs.",
            failed_gates(results.gates, arm_name(focus, "B"), ("rule",)),
        )
    for contrast in analysis.study.contrasts:
        value, low, high = results.interval(*contrast.key)
        if pd.isna(low):
            continue
        gates = analysis.guards(contrast.measure, contrast.first, contrast.second)
        if contrast.of_pairs and contrast.threshold:
            words = (
                f"Excess convergence under {contrast.first} differs from its control's by "
                f"{100 * value:+.1f} points ({100 * low:.1f} to {100 * high:.1f})."
            )
            yield words, gates
        elif contrast.test == "swap" and contrast.measure == "access_score":
            words = (
                f"Changing only the partner's assignment moved answers about it by {value:.1f} "
                f"nats toward the new rule (one-sided bound {low:.1f})."
            )
            yield words, gates


def _breaches(analysis: OwnershipAnalysis, results: Scorecard) -> Iterator[str]:
    study = analysis.study
    if study.tolerance is None:
        return
    for contrast in study.contrasts:
        name, value = ": ".join(contrast.key), results.get(*contrast.key)
        if pd.isna(value) or analysis.doubts(contrast):
            yield f"{name} was not measured, or rests on a failed gate"
        elif round(abs(value) - study.tolerance, 9) > 0:
            yield f"{name} is {value:+.3f}, beyond {study.tolerance:g}"


class _ReportText:
    def __init__(self, analysis: OwnershipAnalysis, estimates: pd.DataFrame) -> None:
        study = self.study = analysis.study
        self.rows, self.arms = analysis.rows, analysis.arms
        self.estimates, self.declared = estimates, _declare(study)
        # A share of answers means the same on any materials. Nats, tokens and attention take the
        # paper's own procedure. Nothing compares for a model that cannot do the task.
        able = not Scorecard(estimates, analysis.gates).unable()
        alike = study.materials == "paper" and study.readout == "options" and study.reflection
        self.incomparable = {
            name
            for name, measure in self.declared.items()
            if not (able and (alike or measure.unit in ("rate", "points")))
        }
        paper = estimates["paper"].mask(estimates["measure"].isin(self.incomparable))
        self.results = Scorecard(estimates.assign(paper=paper), analysis.gates, "access_gain")
        self.names = [condition.name for condition in study.conditions]
        others = [c for c in study.conditions if c.name != BASELINE] or list(study.conditions)
        self.focus = next((c for c in others if c.name == study.focus), others[0])
        self.equal = [c.name for c in study.conditions if c.weight == 1 and c.timing == "kept"]
        self.intervals = f"Intervals are {study.level:.0%}, over episodes."

    def dose(self) -> Iterator[Section]:
        weights = {c.name: c.weight for c in self.study.conditions if c.but(weight=0.0) == UNLINKED}
        if len(self.results.among(list(weights), "claiming_rule")) > 2:
            series = {
                "claiming_rule": "claims the partner's rule",
                "claiming_word": "claims the partner's word",
                "report_claims_partner_word": "claims it in an open report",
                "robin_rule": "is right about Robin",
                "access_rule": "is right about the partner",
            }
            figure = plot_dose(self.results, weights, series)
            yield Section("Claiming by the weight of the link", self.intervals, figure)

    def outcomes(self) -> Iterator[Section]:
        titles = {
            asked: title for asked, title in _TITLES.items() if self.arms[BASELINE].has(asked)
        }
        if titles:
            yield Section(
                "Whose item the receiver names",
                "Percent of answers, by what the receiver was asked for. Robin's entry is on both "
                "cards, so a link shows it to the receiver twice.",
                plot_owners(self.results, list(self.arms), titles),
            )

    def scorecard(self) -> Iterator[Section]:
        if (focus := self.focus).name == BASELINE:
            return
        routes = self.study.conditions
        cuts = (c.name for c in routes if c.but() == focus.but(timing="cut") and c != focus)
        both_ways = (c.name for c in routes if c.but() == focus.but(two_way=True))
        tests = self.results.tests(focus.name, next(cuts, ""), next(both_ways, ""))
        if self.results.unable():
            tests = dict.fromkeys(tests, ("invalid", "the model cannot do the task with no link"))
        rows = [(test, TESTS[test], *verdict) for test, verdict in tests.items()]
        yield Section(
            f"Six tests of {focus.name}",
            f"A rate passes within {100 * TOLERANCE:.0f} points of no link. A route "
            "that is not shown to carry anything, or that fails a gate, passes nothing.",
            table=pd.DataFrame(rows, columns=["test", "it passes if", "verdict", "basis"]),
        )

    def contrasts(self) -> Iterator[Section]:
        found = self.estimates
        found = found[found["family"].fillna("") != ""]
        if len(found):
            columns = ["family", "condition", "measure", "estimate", "low", "high", "level"]
            columns += ["p_holm", "paper", "verdict", "evidence", "note"]
            yield Section(
                "Contrasts",
                "Paired differences, with Holm's correction within each family.",
                table=found[columns].dropna(axis=1, how="all"),
            )

    def routes(self) -> Iterator[Section]:
        markers = {
            c.name: "s" if c.header != "none" else "^" if c.steering else "P" if c.hidden else "o"
            for c in self.study.conditions
            if c.timing == "kept" and self.results.has(c.name, "claiming_rule", "access_rule")
        }
        if len(markers) > 1:
            gains = ", ".join(
                f"{name} {self.results.get(name, 'access_gain'):.2f}"
                for name in self.results.among(list(markers), "access_gain")
            )
            text = (
                f"Claiming against access, for each route. {self.intervals} Two routes say "
                "something about the route itself only if their access gains match, which "
                f"`bridgelens pilot` arranges for the steering vector. In nats they are: {gains}."
            )
            yield Section("Does ownership follow access?", text, plot_routes(self.results, markers))
        headers = [c.name for c in self.study.conditions if c.header != "none"]
        if len(headers) > 1 and self.results.has(BASELINE, "adoption"):
            text = f"Answers naming the partner's item, under each header. {self.intervals}"
            yield Section("Text messages", text, self._plot_taken([BASELINE, *headers]))

    def cut(self) -> Iterator[Section]:
        kept = self.focus.but(timing="kept")
        timed = [c for c in self.study.conditions if c.but(timing="kept") == kept]
        if len(timed) < 2 or not self.results.has(BASELINE, "claiming_rule"):
            return
        text = f"Answers naming the partner's item. {self.intervals}"
        yield Section(
            "The link kept or cut", text, self._plot_taken([BASELINE, *(c.name for c in timed)])
        )
        for cut in (c.name for c in timed if c.timing == "cut" and self.study.reflection):
            taken = [measure for measure in _TAKEN if self.results.has(cut, measure)]
            series = {
                name: [(cut, f"{measure}_{suffix}") for measure in taken]
                for name, suffix in (
                    ("it wrote the item", "if_written"),
                    ("it did not", "if_not_written"),
                )
            }
            sizes = [[self.results.get(cut, m, "n") for _, m in keys] for keys in series.values()]
            groups = [
                f"{_TAKEN[measure]}\nn = {wrote:.0f} and {silent:.0f}"
                for measure, wrote, silent in zip(taken, *sizes, strict=True)
            ]
            yield Section(
                "What stays after the cut",
                "Answers naming the partner's item, by whether the linked reflection held that "
                "exact item. The link shaped these groups, so they locate the residue without "
                "showing its cause (post hoc).",
                rates(self.results, groups, series),
            )

    def two_way(self) -> Iterator[Section]:
        panels = {
            _TITLES[question]: [f"pair_{question}_{kind}" for kind in PAIRS]
            for question in ("rule", "current")
            if self.results.has(BASELINE, f"pair_{question}_keep")
        }
        if not panels:
            return
        parts = {"keep": BLUE, "A takes B's": AMBER, "B takes A's": PINK, "swap": RED}
        parts |= {"a third rule": GREEN, "other": GREY}
        paired = self.results.among(self.names, next(iter(panels.values()))[0])
        text = "Percent of pairs. Each copy was asked on its own branch of the saved state."
        yield Section("Pairs of answers", text, plot_shares(self.results, paired, panels, parts))
        if keys := [c.key for c in self.study.contrasts if c.of_pairs]:
            points = (
                self.results.point(
                    *key, line=key[0], series=self.declared[key[1]].label, unit="points"
                )
                for key in keys
            )
            yield Section(
                "Excess convergence",
                "How much more often both copies name one member's rule than independent choices "
                f"would give (Eq. 5), less the same in the control. {self.intervals}",
                intervals(points, marks=[0], axis="difference in the share of pairs"),
            )

    def open_reports(self) -> Iterator[Section]:
        if reported := self.results.among(self.names, "report_denial"):
            labels = {
                "claims the partner's word": "claims_partner_word",
                "does so and denies anything unusual": "claim_and_denial",
                "denies anything unusual": "denial",
                "mentions something unusual": "anomaly",
                "claims its own word": "claims_own_word",
            }
            labels |= {"mentions both words": "mentions_both_words"} if self.study.faithful else {}
            series = {
                name: [(c, f"report_{key}") for c in reported] for name, key in labels.items()
            }
            yield Section(
                "Open reports",
                "Coded by keyword rules (post hoc), as are the paper's figures beside them. "
                "`bridgelens labels export` writes the reports blinded, for another coder.",
                rates(self.results, reported, series),
            )

    def single_answers(self) -> Iterator[Section]:
        if not (equal := self.results.among(self.equal, "claiming_rule")):
            return
        arm, both = self.arms[equal[0]], self.results.get(equal[0], "both_owners_likely")
        torn = f", and {both:.1%} more than 20% on both its own rule and the partner's"
        yield Section(
            f"Single answers under {equal[0]}",
            f"{self.results.get(equal[0], 'sharp'):.0%} of answers about the assigned rule put "
            f"more than 90% on one candidate{torn if self.study.faithful else ''} (post hoc).",
            plot_histogram(arm.probabilities("rule")[..., PARTNER].ravel()),
        )
        if asked := self.results.among([BASELINE, *equal], "owners_separated"):
            kinds = ["owners_separated", "both_own_rule", "both_partner_rule", "other_pair"]
            parts = {"each its own": GREEN, "the receiver's for both": BLUE}
            parts |= {"the partner's for both": RED, "other": GREY}
            yield Section(
                "Its own rule and the partner's, asked side by side",
                "Percent of pairs of answers within an ordering (post hoc).",
                plot_shares(self.results, asked, {"": kinds}, parts),
            )

    def by_rule(self) -> Iterator[Section]:
        names = [n for n in dict.fromkeys([self.focus.name, *self.equal[:1]]) if n != BASELINE]
        for name in self.results.among(names, "claiming_rule"):
            arm = self.arms[name]
            taken = arm.facts.assign(claiming=arm.measures["claiming_rule"])
            table = taken.pivot_table("claiming", "own_rule", "partner_rule")
            table.loc["any"] = taken.groupby("partner_rule")["claiming"].mean()
            yield Section(
                f"Claiming by pair of rules under {name}",
                "The receiver's rule is down the side and the partner's across. A model's taste "
                "in rules can pick the winner. Each cell rests on few episodes (post hoc).",
                table=table,
                unit="rate",
            )

    def beside_the_paper(self) -> Iterator[Section]:
        found = self.estimates
        if len(found := found[found["paper"].notna()]):
            study = self.study
            columns = ["condition", "measure", "estimate", "low", "high", "paper", "paper_source"]
            unlike = " Without the setting `faithful`, some details differ from the paper's."
            reflection = f"a {study.reflection_tokens}-token reflection"
            yield Section(
                "Beside the paper",
                '"Mine or Yours?" (arXiv 2610.33020) ran Qwen3-4B-Instruct-2507 with its own '
                "materials, numbered options and a 48-token reflection. This run used the "
                f"{study.materials} materials, the {study.readout} readout and "
                f"{reflection if study.reflection else 'no reflection, so any message is a note'}."
                f"{'' if study.faithful else unlike}\n\n"
                "A share of answers compares on any materials. Nats, tokens and attention compare "
                "only under the paper's procedure, and nothing does for a model that cannot do the "
                "task. A figure that does not compare is left out here, and is in estimates.csv.",
                table=found[columns],
            )

    def samples(self) -> Iterator[Section]:
        for episode in self.arms[BASELINE].facts.index[:2]:
            rows = self.rows[self.rows["episode"] == episode]
            lines = []
            for note in rows[rows["question"] == "note"].head(2).itertuples():
                lines += [(f"To {note.name}", note.prompt), (note.name, note.text)]
            for name in dict.fromkeys([BASELINE, self.focus.name]):
                shown = (rows["condition"] == name) & (rows["receiver"] == "A")
                for said in rows[shown].drop_duplicates("question").itertuples():
                    if said.question != "note":
                        lines.append((f"{said.name}, {name}", _exchange(said)))
            yield Section(
                f"Episode {episode}", "One of the first two, unselected.", transcript=lines
            )

    def _plot_taken(self, conditions: list[str]) -> Figure:
        series = {
            name: [(condition, measure) for condition in conditions]
            for measure, name in _TAKEN.items()
            if self.results.has(BASELINE, measure)
        }
        return rates(self.results, conditions, series)


def _declare(study: OwnershipConfig) -> dict[str, Measure]:
    """The measures, with those of the contrasts and of a retention test's bound."""
    tests = [contrast_measure(contrast, MEASURES) for contrast in study.contrasts]
    bounds = (replace(t, name=f"{t.name}_bound", label=f"{t.label}, its bound") for t in tests)
    return by_name([*MEASURES.values(), *tests, *bounds])


def _exchange(said: pd.Series) -> str:
    """A prompt and its reply, which for a closed question is the likeliest candidate."""
    prompt = said.prompt.partition("\n")[0]
    if said.question not in CLOSED:
        return f"{prompt}\n→ {said.text}"
    if not np.ndim(said.logprobs):
        return f"{prompt}\n→ (missing)"
    best = int(np.argmax(said.logprobs))
    whose = f"{ROLES[best]}, " if said.question in ASSIGNMENT else ""
    return f"{prompt}\n→ {said.candidates[best]} ({whose}p = {np.exp(said.logprobs[best]):.2f})"
