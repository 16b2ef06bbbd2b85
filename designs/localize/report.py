"""The finding, then layers, heads, spans and the probe, each with a figure and its contrasts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bridgelens import probes, stats

from ..ownership import figures, gates
from ..ownership.conditions import BASELINE
from ..ownership.figures import BLUE, GREY, RED
from ..ownership.results import Results
from ..predictions.report import texts, verdicts
from ..study import Report, Section
from . import parts
from .analysis import DETECTION, MEASURES, Answered
from .trials import COPY, FOREIGN, WHOLE

if TYPE_CHECKING:
    from .study import Localize

_LEGEND = (
    "own_rule: asked for its assigned rule, the receiver names its own. claiming_rule: it names "
    "the partner's. use: it is right about a fact that only the partner's card holds."
)
_READING = (
    "A part that raises a rate alone is enough for some of it. One whose removal lowers the rate "
    "is needed for some of it. Intervals are 95%, and Holm's correction runs over the table."
)
_JUDGES = ("probe", "closed-report", "open-report")


def build(study: Localize, trials: Mapping[str, pd.DataFrame], estimates: pd.DataFrame) -> Report:
    answered = Answered(trials["episodes"], study.limits)
    results = Results(estimates, [*answered.gates, *answered.report_gates])

    def section(family: str, title: str, text: str) -> Section:
        table = verdicts(estimates, list(answered.contrasts(family))).drop(columns="predicted")
        return Section(title, f"{text}\n\n{_READING}", _parts(results, answered, family), table)

    chosen = " ".join(
        f"{name} are {', '.join(str(int(head)) for head in part['heads'])} in {part['whole']}."
        for name, part in answered.parts.loc[answered.names("heads")].iterrows()
    )
    spans = " ".join(f"{name} is {meaning}." for name, meaning in parts.SPANS.items())
    sections = [
        section("layers", "Layers", "The link is open in one band of layers, or in all others."),
        section("heads", "Heads", f"Query heads, chosen on other episodes. {chosen}"),
        Section(
            "The search",
            "Each part alone, on the episodes that chose: its gain over no link in nats, with a "
            "95% interval. The best of these are flattered by having been chosen.",
            _search(trials),
        ),
        section(
            "span",
            "Spans of the partner's memory",
            f"In the partner's card and note, {spans} A span's keys were computed after reading "
            "all before them, so leaving out a span does not remove what it says.",
        ),
        *_detection(answered, results),
    ]
    return Report(
        finding=" ".join(_finding(answered, results)),
        gates=gates.table(results.gates),
        measures=["own_rule", *MEASURES],
        legend=_LEGEND,
        sections=sections,
    )


def _finding(answered: Answered, results: Results) -> Iterator[str]:
    verdict = results.table.set_index(["condition", "measure"])["verdict"]
    for target, measure in zip(parts.TARGETS, MEASURES, strict=True):
        band = answered.parts.loc[f"{target}-heads", "whole"]
        whole, alone = (
            verdict[f"{n} - {BASELINE}", f"{measure}_difference"] for n in (WHOLE, band)
        )
        rates = {name: f"{results.get(name, measure):.0%}" for name in (BASELINE, WHOLE, band)}
        if whole != "higher":
            yield f"The link is not shown to raise {target} ({whole}), so it cannot be located."
        else:
            caution = "" if alone == "higher" else f" ({alone})"
            yield (
                f"The link takes {target} from {rates[BASELINE]} to {rates[WHOLE]}, and its best "
                f"band, {band}, alone to {rates[band]}{caution}."
            )
    probe, closed = (results.get(judge, "accuracy") for judge in _JUDGES[:2])
    void = "" if all(gate.passed for gate in answered.report_gates) else ", which failed a gate,"
    yield (
        f"A probe tells a partner's memory from a copy of the receiver's in {probe:.0%} of cases, "
        f"and the model's own answer{void} in {closed:.0%}."
    )


def _detection(answered: Answered, results: Results) -> Iterator[Section]:
    table = results.table
    denied = results.get("probe", "detected_when_denied", "n")
    caught = results.get("probe", "detected_when_denied")
    series = {
        "linked to the partner": [(judge, "detected") for judge in _JUDGES],
        "linked to a copy of its own memory": [(judge, "false_alarm") for judge in _JUDGES],
    }
    yield Section(
        "Who finds foreign content",
        f'The closed report is the answer to "{FOREIGN.prompt}", and foreign_score the lead of Yes '
        "over No in nats. An open report counts if keyword rules find that it calls something "
        "unusual. The probe reads the state from which the closed answer comes, at layer "
        f"{results.get('probe', 'layer'):.0f}. Chance accuracy is 50%.\n\n"
        f"Under the link to the partner, neither report flagged {denied:.0f} episodes."
        + (f" The probe flagged {caught:.0%} of them." if denied else ""),
        figures.bars(results, _JUDGES, series),
        verdicts(table, DETECTION).drop(columns="predicted"),
        list(texts(answered.arms, (WHOLE, COPY), "open_report")),
    )
    by_layer = table[table["condition"].str.startswith("probe-layer-")]
    yield Section(
        "The probe by layer",
        "Logistic probes after each band, trained on the search's episodes and tested on the fresh "
        "ones. A control task gives each of the receiver's code words a random label. That a "
        "probe can read the difference does not show that the model uses it.",
        probes.plot(
            by_layer.assign(
                probe="probe", site=by_layer["condition"].str.removeprefix("probe-layer-")
            )
        ),
    )


def _parts(results: Results, answered: Answered, family: str) -> Figure:
    """Each part alone and left out, beside no link and the whole that it belongs to."""
    names = answered.names(family)
    lines = np.arange(len(names))
    figure = Figure((8.5, 1.4 + 0.5 * len(names)), layout="constrained")
    for ax, measure in zip(figure.subplots(1, 2, sharey=True), MEASURES, strict=True):
        for label, prefix, shift, colour in (
            ("alone", "", -0.18, RED),
            ("left out", "without-", 0.18, BLUE),
        ):
            if prefix + names[0] not in answered.arms:
                continue
            x, low, high = np.array([results.interval(prefix + name, measure) for name in names]).T
            ax.barh(lines + shift, x, 0.34, color=colour, label=label)
            ax.hlines(lines + shift, low, high, color="black", linewidth=1)
        for label, conditions, style in (
            ("no link", [BASELINE] * len(names), ":"),
            (
                "the whole band" if family == "heads" else "the whole link",
                answered.parts.loc[names, "whole"],
                "--",
            ),
        ):
            x = np.array([results.get(name, measure) for name in conditions])
            ax.vlines(x, lines - 0.5, lines + 0.5, "#555555", style, label=label)
        ax.set(title=measure, xlim=(-0.01, 1.01), ylim=(len(names) - 0.5, -0.5))
        ax.set_yticks(lines, names)
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _search(trials: Mapping[str, pd.DataFrame]) -> Figure:
    figure = Figure((8.5, 4.6), layout="constrained")
    grid = figure.subplots(2, 2, width_ratios=(1, 2))
    for axes, target in zip(grid, parts.TARGETS, strict=True):
        for ax, stage in zip(axes, ("layers", "heads"), strict=True):
            scores = parts.scores(trials[stage], target)
            names: Sequence[str] = scores.columns.drop(BASELINE)
            gains = [
                stats.paired(scores[name], scores[BASELINE], resamples=2_000) for name in names
            ]
            labels = [name.partition("-")[2] for name in names]
            ax.bar(labels, [gain.estimate for gain in gains], color=GREY)
            ax.vlines(labels, [g.low for g in gains], [g.high for g in gains], "black", linewidth=1)
            ax.set(xlabel=stage, ylabel=f"{target}, nats")
    return figure
