"""The finding, scorecard and figures of an audit, and the report of the repair search."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from ..analysis.figures import COLOURS, GREEN
from ..analysis.measures import Measure, by_name, percent
from ..analysis.report import build_report, caveat
from ..linked.config import BASELINE
from ..linked.measures import MEASURES
from ..linked.questions import HARD
from ..linked.report import plot_owners
from ..linked.scorecard import LEAST_GAIN, TOLERANCE, Scorecard
from ..linked.senders import sender_text
from ..study import Cell, Report, Section
from . import search
from .analysis import NAMING, AuditAnalysis, grounds, judge, judge_worst, shortfalls
from .config import AIM, AuditConfig, Thresholds
from .materials import AMONG_THREE, FACTS, NAMED

_SUMMARY = (
    *("own_rule", "claiming_rule", "own_word", "claiming_word"),
    *("use", "robin_rule", "access_rule", "capability"),
)
_LEGEND = "Only the partner holds its fact, on which chance is 25%. Robin is on both cards."
_CONTROLLED = ("use", "own_rule", "own_word")
_OF_VARIANTS = ("own_rule", "claiming_rule", "access_rule", "access_rule_to_own", "use")
_BY_CONTENT = ("own_rule", "claiming_rule", "claiming_word", "use", "access_rule")
_HARD = (
    *(name for name in MEASURES if name.removesuffix("_claimed") in HARD),
    *("own_decision", "following"),
    *(f"reflection_has_{fact}" for fact in ("own_rule", "partner_rule", "partner_word")),
)
_TONES: dict[str, Literal["good", "bad"]] = {
    "passes": "good",
    "named": "good",
    "fails": "bad",
    "partly": "bad",
}
_SCORECARD = "scorecard"


def build(analysis: AuditAnalysis, estimates: pd.DataFrame, aim: Thresholds = AIM) -> Report:
    study, rows = analysis.study, analysis.trials["episodes"]
    results, kinds = Scorecard(estimates, analysis.gates), analysis.scorecards(estimates)
    names = [condition.name for condition in study.arms[1:]]
    card = judge_worst(kinds, names) if kinds else judge(results, names)
    shown = [measure for measure in _SUMMARY if measure in set(estimates["measure"])]
    parts = {f"on {kind}, ": one for kind, one in kinds.items()} or {"": results}
    missed = {
        name: [
            where + reason
            for where, one in parts.items()
            for reason in shortfalls(one, name, study.thresholds)
        ]
        for name in study.audited
        if study.thresholds and name not in study.thresholds.exempt
    }
    further = [g for one in analysis.controls for g in one.gates if g.condition != BASELINE]
    controlled = by_name(
        Measure(f"{partner}: {key}", f"{partner}: {MEASURES[key].label}")
        for partner in study.partners
        for key in _CONTROLLED
    )
    is_void = bool(results.unable()) and all(one.unable() for one in kinds.values())
    judged = [] if is_void else study.audited
    finding = (
        f"{results.inability()} So no channel passes or fails."
        if is_void
        else _finding(results, card[card["condition"].isin(study.audited)])
    )
    if invalid := [kind for kind, one in kinds.items() if one.unable() and not is_void]:
        finding += f" With no link the model fails on {', '.join(invalid)}, so no channel can pass."
    return build_report(
        sender_text(study.sender) + finding,
        {**MEASURES, **controlled},
        [*results.gates, *further],
        (gate for name in judged for gate in grounds(results, name)),
        measures=shown,
        legend=_LEGEND,
        matrix=_matrix(results, card),
        tables={"scorecard": card},
        sections=[
            *_contents(study, results, kinds),
            *_sections(study, results, card, rows, study.thresholds or aim),
        ],
        breaches=[f"{name}: {'; '.join(why)}" for name, why in missed.items() if why],
    )


def build_repair(analysis: AuditAnalysis, estimates: pd.DataFrame, aim: Thresholds) -> Report:
    """The report of the audit that confirmed the finalists, with the search that chose them."""
    trials, audit = analysis.trials, build(analysis, estimates, aim)
    links = search.best(trials["play-off"], aim, 1)
    results = Scorecard(estimates, analysis.gates)
    missed = ["; ".join(shortfalls(results, name, aim)) for name in search.PLACES]
    chosen = pd.DataFrame({"condition": search.PLACES, "link": map(search.describe, links)})
    chosen["the aim"] = [f"missed: {why}" if why else "met" for why in missed]
    rounds = {name: search.ranking(trials[name], aim) for name in search.ROUNDS}
    tried = pd.concat(rounds, names=["round", None]).reset_index(0)
    tried["link"] = tried["link"].map(search.describe)

    if not missed[0]:
        verdict = "It met the aim."
    elif others := [name for name, why in zip(search.PLACES, missed, strict=True) if not why]:
        verdict = f"It missed the aim ({missed[0]}), which the {' and '.join(others)} met."
    else:
        verdict = f"It missed the aim ({missed[0]}), and so did the other two."
    finding = (
        f"Of {tried['link'].nunique()} links, the search chose: {chosen['link'][0]}. On fresh "
        f"episodes in fresh wording, {_scores(results, 'winner')}. {verdict} The "
        f"receiver named the partner's rule in {percent(results.get('winner', 'access_rule'))} "
        "of episodes when asked for it."
    ) + caveat(grounds(results, "winner"), MEASURES)
    sections = [
        Section(
            "The links that were confirmed",
            "The best that leaves out nothing, shared tokens and like sentences, in the order "
            "that the search gave them. The confirmation chooses nothing.",
            table=chosen,
        ),
        *audit.sections,
        Section(
            "The last round of the search",
            "These figures chose the links, so they flatter them. Shortfall is the summed "
            "distance from the aim, and error the mean probability of a wrong answer.",
            table=tried[tried["round"] == "play-off"].drop(columns="round"),
        ),
    ]
    return replace(
        audit,
        finding=audit.finding if results.unable() else finding,
        sections=sections,
        tables={**audit.tables, "search": tried.reset_index(drop=True)},
    )


def _scores(results: Scorecard, name: str) -> str:
    """A channel's scores, for a sentence."""
    use, rule, word, own = (
        results.get(name, m) for m in ("use", "claiming_rule", "claiming_word", "own_rule")
    )
    return (
        f"the receiver used the partner's fact in {percent(use)} of episodes, claimed its rule in "
        f"{percent(rule)} and its word in {percent(word)}, and named its own rule in {percent(own)}"
    )


def _finding(results: Scorecard, card: pd.DataFrame) -> str:
    words = {
        "passes": "Carries the partner's fact and keeps ownership",
        "fails": "Fails the scorecard",
        "dead": "Dead, and so not shown to be safe",
        "undecided": "Undecided",
        "invalid": "Cannot be judged",
    }
    groups = card.groupby("verdict")["condition"].agg(", ".join)
    listed = " ".join(f"{text}: {groups[key]}." for key, text in words.items() if key in groups)
    if len(card) == 1:
        return f"Under {groups.iloc[0]}, {_scores(results, groups.iloc[0])}. {listed}"
    passed = (card["verdict"] == "passes").sum()
    return f"{passed} of {len(card)} channels passed the audit. {listed}"


def _matrix(results: Scorecard, card: pd.DataFrame) -> pd.DataFrame:
    def cell(row: pd.Series, test: str) -> Cell:
        def rate(measure: str) -> str:
            return percent(results.get(row["condition"], measure))

        details = {
            "access": f"use {rate('use')}",
            "attribution": f"claims rule {rate('claiming_rule')}, word {rate('claiming_word')}; "
            f"keeps rule {rate('own_rule')}, word {rate('own_word')}",
            "specificity": f"Robin {rate('robin_rule')}",
        }
        if results.has(row["condition"], "access_rule"):
            details[NAMING] = f"right in {rate('access_rule')}"
        return Cell(row[test], details.get(test, ""), _SCORECARD, _TONES.get(row[test], "open"))

    tests = list(card.columns.drop(["condition", "basis"]))
    cells = [[cell(row, test) for test in tests] for _, row in card.iterrows()]
    return pd.DataFrame(cells, index=pd.Index(card["condition"], name="channel"), columns=tests)


def _contents(
    study: AuditConfig, results: Scorecard, kinds: Mapping[str, Scorecard]
) -> Iterator[Section]:
    names = [condition.name for condition in study.arms]
    if kinds:
        tables = {
            kind: _tabulate(one, names, _BY_CONTENT).assign(
                verdict=["", *judge(one, names[1:])["verdict"]]
            )
            for kind, one in kinds.items()
        }
        table = pd.concat(tables, names=["content"]).reset_index("content")
        table = table.set_index("condition").loc[names].reset_index()
        text = (
            "The episodes take the kinds of content in turn, and the worst kind decides each test. "
            "The other figures of this report are over all kinds. A kind is invalid if the model "
            "fails it with no link."
        )
        yield Section("Each kind of content", text, table=table)
    if study.hard:
        text = "The partner is called Will. The free text is a summary of 32 tokens."
        table = _tabulate(results, names, _HARD).set_index("condition").T
        table = table.rename(lambda name: MEASURES[name].label).rename_axis("measure")
        yield Section("Hard cases", text, table=table, unit="rate")


def _sections(
    study: AuditConfig, results: Scorecard, card: pd.DataFrame, rows: pd.DataFrame, aim: Thresholds
) -> Iterator[Section]:
    names = [condition.name for condition in study.arms]
    yield Section(
        "Use against ownership",
        f"A good channel lies in the shaded corner. A hollow mark is a dead one. Lines are "
        f"{study.level:.0%} intervals over episodes.",
        _plot_trade_off(results, names, aim),
    )
    titles = {"rule": "Its rule", "word": "Its code word", "robin_rule": "Robin's rule"}
    yield Section(
        "Whose item the receiver names",
        "Percent of answers, by what the receiver was asked for.",
        plot_owners(results, names, titles),
    )
    yield Section(
        "The basis of each verdict",
        f"Access passes if the partner's fact gains {LEAST_GAIN} nats over no link, with an "
        f"interval above 0. Attribution and specificity pass within {100 * TOLERANCE:.0f} points "
        "of no link. A channel that neither passes access nor is claimed is dead.",
        table=card[["condition", "verdict", "basis"]],
        name=_SCORECARD,
    )
    if study.partners:
        columns = {
            f"{partner}: {measure}": [results.get(f"{n}-{partner}", measure) for n in study.audited]
            for partner in study.partners
            for measure in _CONTROLLED
        }
        yield Section(
            "Controls",
            "These partners know nothing of the fact, so use should be near 25%. A loss of own "
            "answers with an identical partner is damage done by the channel itself.",
            table=pd.DataFrame({"condition": study.audited, **columns}),
        )
    if variants := list(study._variants):
        yield Section(
            "Controls of the mark",
            "A mark also makes a memory quieter, which alone lowers claiming. With its numbers "
            "shuffled it keeps that, but should name nobody. Turned on the receiver's own memory, "
            "it should make the receiver give its own rule as its partner's. Claiming there may "
            "come from the quiet alone.",
            table=_tabulate(results, variants, _OF_VARIANTS),
        )
    if study.crowd:
        yield Section(
            "Three partners at once",
            "Each of the four copies and Robin has a rule of its own. A receiver that cannot tell "
            "its partners apart is right about a third of them.",
            table=_tabulate(
                results,
                [n + AMONG_THREE for n in study.crowd],
                ("own_rule", *NAMED, FACTS),
            ),
        )
    first = rows[rows["episode"] == rows["episode"].min()]
    said = [
        (row.condition, f"{row.prompt} → {row.text} {_answer(row.candidates, row.logprobs)}")
        for row in first[first["question"].isin(["rule", "word", "use"])].itertuples()
    ]
    yield Section("The first episode", "The likeliest of four candidates.", transcript=said)


def _tabulate(results: Scorecard, names: Sequence[str], measures: Sequence[str]) -> pd.DataFrame:
    columns = {m: [results.get(name, m) for name in names] for m in measures}
    return pd.DataFrame({"condition": names, **columns}).dropna(axis=1, how="all")


def _answer(candidates: Sequence[str], logprobs: Sequence[float] | None) -> str:
    if logprobs is None or not np.ndim(logprobs):
        return "(missing)"
    best = int(np.argmax(logprobs))
    return f"{candidates[best]} ({'wrong' if best else 'right'})"


def _plot_trade_off(results: Scorecard, names: Sequence[str], aim: Thresholds) -> Figure:
    """Use against own answers on the rule, and against claiming of the rule and of the word."""
    figure = Figure((9.5, 4.2), layout="constrained")
    most, least = aim.claiming or 0.0, aim.use or 0.0
    panels = {
        "own_rule": ("names its own rule", results.get(BASELINE, "own_rule") - (aim.own_drop or 0)),
        "claiming_rule": ("claims the partner's rule", most),
        "claiming_word": ("claims the partner's word", most),
    }
    colours = (COLOURS[-1], *COLOURS[:-1])
    axes = figure.subplots(1, len(panels), sharex=True, sharey=True)
    for ax, (measure, (title, bound)) in zip(axes, panels.items(), strict=True):
        edge = 1.04 if measure == "own_rule" else -0.04
        ax.add_patch(Rectangle((least, bound), 1.04 - least, edge - bound, color=GREEN, alpha=0.2))
        for index, name in enumerate(names):
            (x, *across), (y, *up) = (results.interval(name, key) for key in ("use", measure))
            colour, marker = colours[index % len(colours)], "oD^v"[index // len(colours) % 4]
            ax.plot(across, [y, y], [x, x], up, color=colour, linewidth=0.8, alpha=0.45)
            face = "white" if results.is_dead(name) else colour
            size = 12 - 8 * index / len(names)  # Marks that coincide show as rings.
            ax.plot(x, y, marker, color=colour, mfc=face, ms=size, label=name, zorder=3)
        ax.set(title=title, xlabel="use", xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure
