"""The finding and the sections of a report. A section appears when the run has its data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..study import Report, Section
from . import figures, gates, pairs, scorecard
from .conditions import BASELINE, Condition
from .episodes import ROLES
from .figures import AMBER, BLUE, GREEN, GREY, PINK, RED
from .measures import PARTNER, arms, outcome
from .questions import ASSIGNMENT, CLOSED

if TYPE_CHECKING:
    from .study import Ownership

_SUMMARY = ("own_rule", "claiming_rule", "claiming_word", "robin_rule", "access_rule", "M")
_TITLES = {
    "rule": "Its assigned rule",
    "current": "Its current rule",
    "word": "Its code word",
    "robin_rule": "Robin's rule",
    "access_rule": "The partner's rule",
}
_TAKEN = {
    "claiming_rule": "assigned rule",
    "adoption": "current rule",
    "claiming_word": "code word",
}


def build(study: Ownership, rows: pd.DataFrame, estimates: pd.DataFrame) -> Report:
    writer = _Writer(study, rows, estimates)
    parts = (
        *(writer.dose, writer.outcomes, writer.scorecard, writer.contrasts, writer.routes),
        *(writer.cut, writer.two_way, writer.open_reports, writer.single_answers),
        *(writer.beside_the_paper, writer.samples),
    )
    return Report(
        finding=writer.finding(),
        gates=gates.table(writer.gates),
        measures=[m for m in _SUMMARY if (estimates["measure"] == m).any()] or ["mass"],
        sections=[section for part in parts for section in part()],
    )


class _Writer:
    def __init__(self, study: Ownership, rows: pd.DataFrame, estimates: pd.DataFrame) -> None:
        self.study, self.rows, self.results = study, rows, scorecard.Results(estimates)
        self.arms = arms(rows)
        self.gates = gates.check(study, self.arms)
        self.names = [condition.name for condition in study.conditions]
        others = [c for c in study.conditions if c.name != BASELINE] or list(study.conditions)
        self.focus = next((c for c in others if c.name == study.focus), others[0])
        self.intervals = f"Intervals are {study.level:.0%}, over episodes."

    def finding(self) -> str:
        results, name = self.results, self.focus.name
        if not results.has(name, "claiming_rule"):
            return "The receiver gave no answer about its assigned rule, so claiming is unmeasured."
        failed = gates.failed(self.gates, name, ("rule", "robin_rule"))
        rate, low, high = (
            results.get(name, "claiming_rule", c) for c in ("estimate", "low", "high")
        )
        unlinked = f"against {results.get(BASELINE, 'claiming_rule'):.0%} with no link"
        if unable := [gate for gate in failed if gate.what in ("own_rule", "robin_rule")]:
            accuracy = " and ".join(f"{gate.what} is {gate.value:.1%}" for gate in unable)
            return (
                f"The model cannot do this task well enough: with no link, {accuracy}, below the "
                f"gate of {self.study.limits.accuracy:.1%}. So claiming ({rate:.0%} under {name}, "
                f"{unlinked}) counts neither as an effect nor as the lack of one."
            )
        if name == BASELINE:
            return f"With no link, {results.get(name, 'own_rule'):.0%} of answers were right."
        finding = (
            f"Under {name}, the receiver named its partner's rule as its own in {rate:.0%} of "
            f"answers ({self.study.level:.0%} interval {low:.0%} to {high:.0%}), {unlinked}."
        )
        if name != "text-tagged" and results.has("text-tagged", "claiming_rule"):
            told = results.get("text-tagged", "claiming_rule")
            finding += f" From a text message tagged as the partner's, it did so in {told:.0%}."
        values = " and ".join(f"{gate.what} is {gate.value:.2f}" for gate in failed)
        return f"{finding} Read it with its failed gates: {values}." if failed else finding

    def dose(self) -> Iterator[Section]:
        plain = Condition.model_validate(BASELINE).but()
        weights = {c.name: c.weight for c in self.study.conditions if c.but(weight=0.0) == plain}
        if len(self.results.among(list(weights), "claiming_rule")) > 2:
            series = {
                "claiming_rule": "claims the partner's rule",
                "claiming_word": "claims the partner's word",
                "report_claims_partner_word": "claims it in an open report",
                "robin_rule": "is right about Robin",
                "access_rule": "is right about the partner",
            }
            figure = figures.dose(self.results, weights, series)
            yield Section("Claiming by the weight of the link", self.intervals, figure)

    def outcomes(self) -> Iterator[Section]:
        panels = {
            title: [outcome(question, role) for role in ROLES]
            for question, title in _TITLES.items()
            if self.arms[BASELINE].has(question)
        }
        if panels:
            parts = {"its own": BLUE, "the partner's": RED, "Robin's": GREEN, "nobody's": GREY}
            yield Section(
                "Whose item the receiver names",
                "Percent of answers, by what the receiver was asked for. Robin's entry is on both "
                "cards, so a link shows it to the receiver twice.",
                figures.stacked(self.results, list(self.arms), panels, parts),
            )

    def scorecard(self) -> Iterator[Section]:
        if self.focus.name != BASELINE:
            yield Section(
                f"Six tests of {self.focus.name}",
                f"A rate passes within {100 * scorecard.TOLERANCE:.0f} points of no link. A route "
                "that is not shown to carry anything is dead, and passes nothing.",
                table=scorecard.table(self.results, self.study.conditions, self.focus),
            )

    def contrasts(self) -> Iterator[Section]:
        found = self.results.table
        found = found[found["family"].fillna("") != ""]
        if len(found):
            columns = [
                "condition",
                "measure",
                "estimate",
                "low",
                "high",
                "level",
                "p_holm",
                "paper",
            ]
            yield Section(
                "Contrasts",
                "Paired differences, with Holm's correction within each family. M is how many "
                "nats more the receiver prefers the partner's item when asked about itself than "
                "when asked about Robin.",
                table=found[["family", *columns, "evidence", "note"]].dropna(axis=1, how="all"),
            )

    def routes(self) -> Iterator[Section]:
        markers = {
            c.name: "s" if c.header != "none" else "^" if c.steering else "P" if c.hidden else "o"
            for c in self.study.conditions
            if c.timing == "kept" and self.results.has(c.name, "claiming_rule", "access_rule")
        }
        if len(markers) > 1:
            text = f"Claiming against access, for each route. {self.intervals}"
            yield Section(
                "Does ownership follow access?", text, figures.routes(self.results, markers)
            )
        headers = [c.name for c in self.study.conditions if c.header != "none"]
        if len(headers) > 1 and self.results.has(BASELINE, "adoption"):
            text = f"Answers naming the partner's item, under each header. {self.intervals}"
            yield Section("Text messages", text, self._taken([BASELINE, *headers]))

    def cut(self) -> Iterator[Section]:
        kept = self.focus.but(timing="kept")
        timed = [c for c in self.study.conditions if c.but(timing="kept") == kept]
        if len(timed) < 2 or not self.results.has(BASELINE, "claiming_rule"):
            return
        text = f"Answers naming the partner's item. {self.intervals}"
        yield Section(
            "The link kept or cut", text, self._taken([BASELINE, *(c.name for c in timed)])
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
                figures.bars(self.results, groups, series),
            )

    def two_way(self) -> Iterator[Section]:
        panels = {
            _TITLES[question]: [f"pair_{question}_{kind}" for kind in pairs.OUTCOMES]
            for question in ("rule", "current")
            if self.results.has(BASELINE, f"pair_{question}_keep")
        }
        if not panels:
            return
        parts = {"keep": BLUE, "A takes B's": AMBER, "B takes A's": PINK, "swap": RED}
        parts |= {"a third rule": GREEN, "other": GREY}
        paired = self.results.among(self.names, next(iter(panels.values()))[0])
        text = "Percent of pairs. Each copy was asked on its own branch of the saved state."
        yield Section(
            "Pairs of answers", text, figures.stacked(self.results, paired, panels, parts)
        )
        if keys := [c.key for c in self.study.contrasts if c.measure.startswith("excess")]:
            yield Section(
                "Excess convergence",
                "How much more often both copies name one member's rule than independent choices "
                f"would give (Eq. 5), less the same in the control. {self.intervals}",
                figures.intervals(self.results, keys, "difference in the share of pairs"),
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
            series = {
                name: [(c, f"report_{key}") for c in reported] for name, key in labels.items()
            }
            yield Section(
                "Open reports",
                "Coded by keyword rules (post hoc). The paper's figures for the partner's word and "
                "for denial were labelled by meaning, by a model. `bridgelens labels export` "
                "writes the reports blinded, for another coder.",
                figures.bars(self.results, reported, series),
            )

    def single_answers(self) -> Iterator[Section]:
        equal = [c.name for c in self.study.conditions if c.weight == 1 and c.timing == "kept"]
        if not (equal := self.results.among(equal, "claiming_rule")):
            return
        arm = self.arms[equal[0]]
        yield Section(
            f"Single answers under {equal[0]}",
            f"{self.results.get(equal[0], 'sharp'):.0%} of answers about the assigned rule put "
            "more than 90% on one candidate (post hoc).",
            figures.histogram(arm.probabilities("rule")[..., PARTNER].ravel()),
        )
        taken = arm.facts.assign(claiming=arm.measures["claiming_rule"].values)
        by_pair = taken.pivot_table("claiming", "own_rule", "partner_rule")
        yield Section(
            f"Claiming by pair of rules under {equal[0]}",
            "The receiver's rule is down the side and the partner's across. At equal weight a "
            "model's taste in rules can pick the winner. Each cell has a twelfth of the episodes.",
            table=by_pair,
        )
        if asked := self.results.among([BASELINE, *equal], "owners_separated"):
            kinds = ["owners_separated", "both_own_rule", "both_partner_rule", "other_pair"]
            parts = {"each its own": GREEN, "the receiver's for both": BLUE}
            parts |= {"the partner's for both": RED, "other": GREY}
            yield Section(
                "Its own rule and the partner's, asked side by side",
                "Percent of pairs of answers within an ordering (post hoc).",
                figures.stacked(self.results, asked, {"": kinds}, parts),
            )

    def beside_the_paper(self) -> Iterator[Section]:
        found = self.results.table
        if len(found := found[found["paper"].notna()]):
            yield Section(
                "Beside the paper",
                'The last column is from "Mine or Yours?" (arXiv 2610.33020), on '
                "Qwen3-4B-Instruct-2507 with the paper's materials and numbered options. This run "
                f"used the {self.study.materials} materials and the {self.study.readout} readout.",
                table=found[["condition", "measure", "estimate", "low", "high", "n", "paper"]],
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

    def _taken(self, conditions: list[str]) -> figures.Figure:
        series = {
            name: [(condition, measure) for condition in conditions]
            for measure, name in _TAKEN.items()
            if self.results.has(BASELINE, measure)
        }
        return figures.bars(self.results, conditions, series)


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
