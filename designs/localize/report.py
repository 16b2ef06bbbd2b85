"""The finding, then layers, heads, spans and the probe, each with a figure and its contrasts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product

import pandas as pd
from matplotlib.figure import Figure

import bridgelens as bl
from bridgelens import probes, stats
from bridgelens.stats.estimation import resample_options

from ..analysis.estimates import Estimates
from ..analysis.figures import intervals, rates
from ..analysis.gates import Gate
from ..analysis.measures import percent
from ..analysis.report import build_report
from ..analysis.verdicts import tabulate
from ..linked.config import BASELINE
from ..linked.report import sample_texts
from ..study import Report, Section
from .analysis import CUTS, DETECTION, LOCATED, MEASURES, LocalizeAnalysis, search_scores
from .materials import COPY, DRAWS, FOREIGN, SPANS, TARGETS, WHOLE

_READING = (
    "A part that raises a rate alone is enough for some of it. One whose removal lowers the rate "
    "is needed for some of it. Intervals are 95%, and Holm's correction runs over the table."
)
_JUDGES = ("probe", "closed-report", "open-report")


def build(analysis: LocalizeAnalysis, estimates: pd.DataFrame) -> Report:
    results, trials = Estimates(estimates), analysis.trials

    def section(family: str, title: str, text: str) -> Section:
        table = tabulate(estimates, list(analysis.contrasts_of(family))).drop(columns="predicted")
        return Section(title, f"{text}\n\n{_READING}", _parts(results, analysis, family), table)

    chosen = " ".join(
        f"{name} are {', '.join(str(int(head)) for head in part['heads'])} in {part['whole']}."
        for name, part in analysis.parts.loc[analysis.names("heads")].iterrows()
    )
    spans = " ".join(f"{name} is {meaning}." for name, meaning in SPANS.items())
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
        *_detection(analysis, results),
    ]
    if analysis.cuts:
        text = (
            "The slope of claiming, in nats, in the weight of each head of the link, on episodes "
            f"of its own. On the fresh ones, the link loses its top {analysis.study.ranked} heads, "
            f"or as many random ones ({DRAWS} draws, averaged)."
        )
        slopes = bl.heat_map(trials["gradients"].pivot_table("slope", "layer", "head"))
        sections.insert(
            3, Section("Heads by their gradient", text, slopes, tabulate(estimates, CUTS))
        )
    return build_report(
        " ".join(_finding(analysis, results)),
        MEASURES,
        analysis.gates,
        _grounds(analysis),
        [*analysis.contrasts, *(CUTS if analysis.cuts else ())],
        measures=["own_rule", *LOCATED],
        legend="Only the partner's card holds its fact.",
        sections=sections,
    )


def _grounds(analysis: LocalizeAnalysis) -> Iterator[Gate]:
    """The gates that the finding rests on."""
    for target, measure in zip(TARGETS, LOCATED, strict=True):
        yield from analysis.failed_gates(
            measure, WHOLE, analysis.parts.loc[f"{target}-heads", "whole"]
        )
    yield from analysis.report_gates


def _finding(analysis: LocalizeAnalysis, results: Estimates) -> Iterator[str]:
    for target, measure in zip(TARGETS, LOCATED, strict=True):
        band = analysis.parts.loc[f"{target}-heads", "whole"]
        whole, alone = (
            results[f"{n} - {BASELINE}", f"{measure}_difference"].verdict for n in (WHOLE, band)
        )
        said = {name: percent(results.get(name, measure)) for name in (BASELINE, WHOLE, band)}
        if whole != "higher":
            yield f"The link is not shown to raise {target} ({whole}), so it cannot be located."
        else:
            caution = "" if alone == "higher" else f" ({alone})"
            yield (
                f"The link takes {target} from {said[BASELINE]} to {said[WHOLE]}, and its best "
                f"band, {band}, alone to {said[band]}{caution}."
            )
    probe, closed = (results.get(judge, "accuracy") for judge in _JUDGES[:2])
    void = "" if all(gate.passed for gate in analysis.report_gates) else ", which failed a gate,"
    yield (
        f"A probe tells a partner's memory from a copy of the receiver's in {percent(probe)} of "
        f"cases, and the model's own answer{void} in {percent(closed)}."
    )


def _detection(analysis: LocalizeAnalysis, results: Estimates) -> Iterator[Section]:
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
        + (f" The probe flagged {percent(caught)} of them." if denied else ""),
        rates(results, _JUDGES, series),
        tabulate(table, DETECTION).drop(columns="predicted"),
        list(sample_texts(analysis.arms, (WHOLE, COPY), "open_report")),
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


def _parts(results: Estimates, analysis: LocalizeAnalysis, family: str) -> Figure:
    """Each part alone and left out, beside no link and the whole that it belongs to."""
    points = (
        results.point(
            condition, key, line=name, series=kind, panel=MEASURES[key].label, unit="rate"
        )
        for key in LOCATED
        for name in analysis.names(family)
        for kind, condition in {
            "alone": name,
            "left out": f"without-{name}",
            f"the whole {'band' if family == 'heads' else 'link'}": analysis.parts.loc[
                name, "whole"
            ],
            "no link": BASELINE,
        }.items()
        if condition in analysis.arms
    )
    return intervals(points, marks=(0, 1))


def _search(trials: Mapping[str, pd.DataFrame]) -> Figure:
    points = []
    for target, stage in product(TARGETS, ("layers", "heads")):
        scores = search_scores(trials[stage], target)
        for name in scores.columns.drop(BASELINE):
            gain = stats.paired(scores[name], scores[BASELINE], **resample_options(2_000))
            points.append(vars(gain) | {"line": name, "panel": target})
    return intervals(points, marks=[0], axis="gain over no link, in nats")
