"""The verdicts in a sentence and a table, then a section for each prediction."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from ..analysis.estimates import Estimates
from ..analysis.figures import AMBER, GREY, PINK, plot_shares, rates
from ..analysis.report import build_report
from ..analysis.verdicts import UNTESTABLE, tabulate
from ..linked.answers import texts
from ..linked.episodes import ROLES
from ..linked.figures import OWNERS
from ..linked.measures import outcome
from ..study import Report, Section
from . import analysis
from .config import PredictionsConfig
from .measures import MEASURES, OUTCOMES, arms
from .plan import PREDICTIONS, Name, Prediction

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


def build(study: PredictionsConfig, rows: pd.DataFrame, estimates: pd.DataFrame) -> Report:
    by_name = arms(rows)
    chosen = {name: PREDICTIONS[name] for name in study.predictions}
    checked = {
        gate.name: gate
        for prediction in chosen.values()
        for contrast in prediction.contrasts
        for gate in analysis.gates(prediction, contrast, by_name, study.limits)
    }
    results = Estimates(estimates)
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
        samples = list(
            texts(by_name, one.conditions, "open_report" if name == "reports" else "reflection")
        )
        sections.append(Section(one.title, text, _figure(results, one), tested[name], samples))
    measured = list(estimates["measure"].unique())
    shown = [measure for measure in _SUMMARY if measure in measured]
    contrasts = [contrast for one in chosen.values() for contrast in one.contrasts]
    return build_report(
        _finding(tested),
        MEASURES,
        list(checked.values()),
        checked.values(),
        contrasts,
        measures=shown or [contrast.measure for contrast in contrasts],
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
    return f"The outcome of {total} contrast{'s' * (total > 1)}: {'; '.join(parts)}."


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
