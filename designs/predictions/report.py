"""The verdicts in a sentence and a table, then a section for each prediction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from ..ownership import figures, gates
from ..ownership.episodes import ROLES
from ..ownership.figures import AMBER, BLUE, GREEN, GREY, PINK, RED
from ..ownership.measures import outcome
from ..ownership.results import Results
from ..study import Report, Section
from . import analysis
from .contrasts import VOID
from .measures import OUTCOMES, Readings, arms
from .plan import PREDICTIONS, Contrast, Name, Prediction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .study import Predictions

_SUMMARY = {
    "own_rule": "asked for its assigned rule, the receiver names its own",
    "claiming_rule": "it names the partner's",
    "claiming_word": "the same for the code word",
    "robin_rule": "it gives Robin the rule on its own card",
    "use": "it is right about a fact that only the partner's card holds",
}
_VERDICTS = {
    "as predicted": "as predicted",
    "against the prediction": "against the prediction",
    "no clear difference": "with no clear difference",
    "no room to fall": "with no room to fall",
    "undecided": "undecided on so few episodes",
    VOID: "not testable on this model",
}
_WHOSE = {"its own": BLUE, "the partner's": RED, "Robin's": GREEN}
_PARTS = {
    "robin_rule": {**_WHOSE, "Robin's on a conflicting card": PINK},
    "number": {**_WHOSE, "between the targets": AMBER, "just outside them": GREY},
    "group_word": {**_WHOSE, "a further partner's": PINK},
}


def build(study: Predictions, rows: pd.DataFrame, estimates: pd.DataFrame) -> Report:
    by_name = arms(rows)
    chosen = {name: PREDICTIONS[name] for name in study.predictions}
    checked = {
        gate.name: gate
        for prediction in chosen.values()
        for contrast in prediction.contrasts
        for gate in analysis.gates(prediction, contrast, by_name, study.limits)
    }
    results = Results(estimates, list(checked.values()), "use_gain")
    tested = {name: verdicts(estimates, one.contrasts) for name, one in chosen.items()}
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
    return Report(
        finding=_finding(tested),
        gates=gates.table(results.gates),
        measures=shown or [c.measure for one in chosen.values() for c in one.contrasts],
        legend=" ".join(f"{measure}: {_SUMMARY[measure]}." for measure in shown),
        sections=sections,
    )


def verdicts(estimates: pd.DataFrame, contrasts: Sequence[Contrast]) -> pd.DataFrame:
    """The contrasts' rows, as a report shows them."""
    found = estimates.set_index(["condition", "measure"]).loc[[c.key for c in contrasts]]
    named = {
        "contrast": [contrast.key[0] for contrast in contrasts],
        "measure": [contrast.measure for contrast in contrasts],
        "predicted": [{"+": "higher", "-": "lower"}.get(c.predicted, "") for c in contrasts],
    }
    columns = ["estimate", "low", "high", "n", "p_holm", "verdict", "note"]
    return pd.DataFrame(named).join(found[columns].reset_index(drop=True))


def texts(
    by_name: Mapping[str, Readings], conditions: Sequence[str], kind: str
) -> Iterator[tuple[str, str]]:
    """What the receiver wrote in the first two episodes, unselected."""
    writers = [name for name in conditions if kind in by_name[name].texts]
    for episode, facts in by_name[conditions[0]].facts.head(2).iterrows() if writers else ():
        words = f"own {facts.own_word}, partner's {facts.partner_word}, unused {facts.unused_word}"
        yield f"Episode {episode}", f"Code words: {words}."
        yield from ((name, by_name[name].texts[kind][episode]) for name in writers)


def _finding(tested: Mapping[Name, pd.DataFrame]) -> str:
    parts = []
    for verdict, phrase in _VERDICTS.items():
        counts = {name: (table["verdict"] == verdict).sum() for name, table in tested.items()}
        if names := [name for name, count in counts.items() if count]:
            parts.append(f"{sum(counts.values())} {phrase} ({', '.join(names)})")
    total = sum(map(len, tested.values()))
    return f"The outcome of {total} contrast{'s' * (total > 1)}: {'; '.join(parts)}."


def _figure(results: Results, prediction: Prediction) -> Figure:
    question, conditions = prediction.questions[0], prediction.conditions
    if question == "open_report":
        labels = {
            "report_mentions_concept": "names the injected word",
            "report_anomaly": "calls something unusual",
            "capability": "knows a common fact",
        }
        series = {name: [(name, measure) for measure in labels] for name in conditions}
        return figures.bars(results, list(labels.values()), series)
    measures = list(OUTCOMES.get(question) or [outcome(question, role) for role in ROLES])
    parts = _PARTS.get(question, {**_WHOSE, "nobody's": GREY})
    figure = figures.stacked(results, conditions, {"Percent of answers": measures}, parts)
    figure.set_figwidth(8.5)
    return figure
