"""The verdicts in a sentence and a table, then a section for each prediction."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from ..analysis.estimates import Estimates
from ..analysis.figures import AMBER, GREY, PINK, plot_shares, rates
from ..analysis.verdicts import UNTESTABLE, tabulate
from ..linked.episodes import ROLES
from ..linked.measures import outcome
from ..linked.report import OWNERS, sample_texts
from ..study import Report, Section
from .analysis import OUTCOMES, PredictionsAnalysis
from .config import Name, Prediction

_SUMMARY = ("own_rule", "claiming_rule", "claiming_word", "robin_rule", "use")
_VERDICTS = {
    "as predicted": "as predicted",
    "against the prediction": "against the prediction",
    "no clear difference": "with no clear difference",
    "no room to fall": "with no room to fall",
    "undecided": "undecided on so few episodes",
    UNTESTABLE: "not testable on this model",
}
_PARTS = {
    "robin_rule": {**OWNERS, "Robin's on a conflicting card": PINK},
    "number": {**OWNERS, "between the targets": AMBER, "just outside them": GREY},
    "group_word": {**OWNERS, "a further partner's": PINK},
}


def build(analysis: PredictionsAnalysis, estimates: pd.DataFrame) -> Report:
    results, chosen = Estimates(estimates), analysis.predictions
    tested = {name: tabulate(estimates, one.contrasts) for name, one in chosen.items()}
    overview = pd.concat(tested, names=["prediction"]).reset_index("prediction")
    sections = [
        Section(
            "Verdicts",
            "Paired differences with 95% intervals over episodes. A verdict follows the p of a "
            f"paired t-test, after Holm's correction over all {len(overview)} contrasts. One that "
            "rests on a failed gate or a dead channel is not testable.",
            table=overview.drop(columns="note").reset_index(drop=True),
        )
    ]
    for name, one in chosen.items():
        text = f"Prediction. {one.statement}\n\n{one.method}"
        kind = "open_report" if name == "reports" else "reflection"
        samples = list(sample_texts(analysis.arms, one.conditions, kind))
        sections.append(Section(one.title, text, _figure(results, one), tested[name], samples))
    shown = [measure for measure in _SUMMARY if measure in set(estimates["measure"])]
    return analysis.build_report(
        _finding(tested),
        analysis.gates,
        measures=shown or [contrast.measure for contrast in analysis.contrasts],
        legend="Robin is on both cards. Only the partner's card holds its fact.",
        sections=sections,
    )


def _finding(tested: Mapping[Name, pd.DataFrame]) -> str:
    parts = []
    for verdict, phrase in _VERDICTS.items():
        counts = {name: (table["verdict"] == verdict).sum() for name, table in tested.items()}
        if names := [name for name, count in counts.items() if count]:
            parts.append(f"{sum(counts.values())} {phrase} ({', '.join(names)})")
    total = sum(map(len, tested.values()))
    contrasts = "1 contrast" if total == 1 else f"{total} contrasts"
    return f"The outcome of {contrasts}: {'; '.join(parts)}."


def _figure(results: Estimates, prediction: Prediction) -> Figure:
    question, conditions = prediction.questions[0], prediction.conditions
    if question == "open_report":
        labels = {
            "report_mentions_concept": "names the injected word",
            "report_anomaly": "calls something unusual",
            "capability": "knows a common fact",
        }
        series = {name: [(name, measure) for measure in labels] for name in conditions}
        return rates(results, list(labels.values()), series)
    measures = [m.name for m in OUTCOMES.get(question, ())] or [outcome(question, r) for r in ROLES]
    parts = _PARTS.get(question, {**OWNERS, "nobody's": GREY})
    figure = plot_shares(results, conditions, {"Percent of answers": measures}, parts)
    figure.set_figwidth(8.5)
    return figure
