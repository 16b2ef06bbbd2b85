"""The finding, gates and sections."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bridgelens import probes
from bridgelens.probes.detection import PERCENTS

from ..analysis.gates import Gate
from ..analysis.measures import PROBED, Measure, by_name, in_words
from ..analysis.report import build_report
from ..study import Report, Section
from .analysis import ERASED, FILE, LENGTH, REFITTED, TEXT, UNCOPIED, best, detections

if TYPE_CHECKING:
    from .config import ProbingConfig

_GATES = {
    Measure("recurrence", "test examples whose type occurs in training"): 0.5,
    Measure("unseen", "test examples whose text is not in training"): 1,
    Measure("groups", "test groups", "number"): 20,
    Measure("uncopied", "test examples with no near-copy in training"): 0.9,
    Measure("apart", "test examples whose group is not in training"): 1,
}
_SHARED = (
    *_GATES,
    Measure("share right", "share right"),
    Measure("kilobits", "description length in kilobits", "number"),
    Measure("compression", "compression", "number"),
    Measure("untrained_kilobits", "the same with random weights", "number"),
    Measure("untrained_compression", "compression with random weights", "number"),
    Measure("divergence", "KL divergence of the next token", "nats"),
    Measure("changed", "likeliest next token changed"),
    Measure("loss", "rise in loss on the text's next token", "nats"),
    Measure("moved", "size of the edit, as a share of the variance", "probability"),
)
_WHOSE = {"": "", "control_": " on control tasks", "untrained_": " with random weights"}
_DETECTED: list[tuple[str, str, Any]] = [
    ("auroc", "AUROC", "number"),
    *((f"recall_at_{n}", f"recall at {n}% false positives", "rate") for n in PERCENTS),
    *(
        (f"false_positives_at_{n}", f"false positives at the {n}% threshold", "rate")
        for n in PERCENTS
    ),
    ("brier", "Brier score", "number"),
]
_MEASURES = {
    "classification": (
        *PROBED,
        Measure("untrained_accuracy", "accuracy with random weights"),
        Measure("over_untrained", "accuracy over random weights", "points"),
        Measure("over_text", "accuracy over the text alone", "points"),
        *(
            Measure(prefix + name, label + whose, unit)
            for prefix, whose in _WHOSE.items()
            for name, label, unit in _DETECTED
        ),
        Measure("auroc_over_untrained", "AUROC over random weights", "number"),
        Measure("auroc_over_text", "AUROC over the text alone", "number"),
    ),
    "regression": (
        Measure("r2", "R²", "number"),
        Measure("control_r2", "R² on control tasks", "number"),
        Measure("selectivity", "R² over control tasks", "number"),
        Measure("validation_r2", "R² on validation", "number"),
        Measure("untrained_r2", "R² with random weights", "number"),
        Measure("over_untrained", "R² over random weights", "number"),
        Measure("over_text", "R² over the text alone", "number"),
    ),
}
_METHOD = (
    "Selectivity is {0} less that of the same probe on {1} control tasks, whose labels are random "
    "(Hewitt and Liang, 2019). Bands are 95% intervals. A probe shows that a label can be read "
    "from a layer, not that the model uses it."
)
_BASELINES = (
    "The text alone is a linear model of words and runs of characters. Random weights are the same "
    "model before training, with the same probe. Description length is the cost of sending the "
    "training labels by online coding (Voita and Titov, 2020), and compression is the cost of a "
    "uniform code over that. The commonest label's row has what the labels' frequencies give."
)
_ERASURE = (
    "LEACE (Belrose et al., 2023) was fitted on the training split at {0}, and has rank {1}. It "
    "acts on the probed tokens of the test texts, and the model's next token is read after each "
    "example. Each of the {2} controls makes an edit of exactly the same size at each token, in "
    "random directions along which the activations vary. The new probe is fitted on the "
    "validation split, and shows how much of the label is left."
)
_DETECTOR = (
    "This is the chosen probe as a detector of {0!r}. Each threshold is the lowest that flags no "
    "more than that share of the validation split's negatives. The false positives show what share "
    "of the test split's negatives it then flags."
)
_TRANSFER = (
    "A new probe of the chosen kind was trained on 60% of each file, at the chosen site. It was "
    "tested on 20% of that file, and on the whole of each other one. A file that is too small, or "
    "has one class only, is not trained on."
)


def build(
    study: ProbingConfig, trials: Mapping[str, pd.DataFrame], estimates: pd.DataFrame
) -> Report:
    fits, examples = trials["probes"], trials["examples"]
    train, test = (examples[examples["split"] == part] for part in ("train", "test"))
    chosen, measures = best(fits, study.probes[0]), by_name([*_MEASURES[study.task], *_SHARED])
    score = _MEASURES[study.task][0]
    test = test.assign(predicted=chosen.predicted)

    method = _METHOD.format(score.label, study.controls)
    shown = [score.name, f"control_{score.name}", "selectivity"]
    if "positive" in fits:
        shown.append("auroc")
    if "text" in trials:
        method += f"\n\n{_BASELINES}"
        shown += [f"untrained_{score.name}", "compression"]
    sections = [
        Section(
            "By layer",
            "\n\n".join([method, *chosen.notes]),
            figure=probes.plot(estimates.dropna(subset="probe")),
        ),
        *_erasure(study, trials, estimates),
        *_detector(chosen, estimates),
        *_shifts(study, trials, estimates),
        _labels(study, examples, test),
        Section(
            "Chosen on the validation split",
            table=fits[["probe", "site", "settings", f"validation_{score.name}"]],
        ),
        *_samples(study, train, test),
    ]
    gates = _gates(chosen, train, test)
    finding = _finding(chosen, test, estimates, score, measures, study.files)
    return build_report(finding, measures, gates, gates, measures=shown, sections=sections)


def _finding(
    chosen: Any,
    test: pd.DataFrame,
    estimates: pd.DataFrame,
    score: Measure,
    measures: Any,
    files: Any,
) -> str:
    rows = {(row.condition, row.measure): row for row in estimates.itertuples()}
    own = f"{chosen.probe} {chosen.site}"
    usual = "mean label" if score.name == "r2" else "commonest label"

    def told(condition: str, measure: str = score.name) -> str:
        return in_words(rows[condition, measure], measures[measure].unit)

    finding = (
        f"The {chosen.probe} probe does best on validation at {chosen.site}. There its test "
        f"{score.label} is {told(own)}, against {told(usual)} for the {usual}, and its selectivity "
        f"is {told(own, 'selectivity')}"
        f"{'' if test['type'].notna().any() else ' over shuffled labels, a weak control'}."
    )
    if (own, "auroc") in rows:
        finding += f" Its AUROC for {chosen.positive!r} is {told(own, 'auroc')}"
        recalls = (f"recall_at_{percent}" for percent in PERCENTS)
        if name := next((x for x in recalls if pd.notna(rows[own, x].estimate)), None):
            alarms = name.replace("recall", "false_positives")
            finding += f", and its {measures[name].label} is {told(own, name)}."
            where = {own: "the test split"} | {f"{FILE} {n}": x for n, x in enumerate(files)}
            flagged = [
                f"{told(key, alarms)} of the negatives of {place}"
                for key, place in where.items()
                if (key, alarms) in rows and pd.notna(rows[key, alarms].estimate)
            ]
            finding += f" That threshold flags {', and '.join(flagged)}."
        else:
            finding += ". There are too few negatives to measure recall at few false positives."
    if (TEXT, score.name) in rows:
        finding += (
            f" Its lead in {score.label} is {told(own, 'over_text')} over the text alone, and "
            f"{told(own, 'over_untrained')} over a model with random weights."
        )
    if (UNCOPIED, score.name) in rows:
        finding += f" Without near-copies of training texts its {score.label} is {told(UNCOPIED)}."
    if (ERASED["concept"], "divergence") in rows:
        finding += (
            " Erasing the label there moves the next token's distribution by "
            f"{told(ERASED['concept'], 'divergence')}, against "
            f"{told(ERASED['random'], 'divergence')} for random edits of the same size."
        )
    return finding


def _gates(chosen: Any, train: pd.DataFrame, test: pd.DataFrame) -> list[Gate]:
    def inputs(rows: pd.DataFrame) -> pd.Series:
        return rows["chat"].fillna(rows["text"])

    shared = test["group"].isin(train["group"])
    values = {
        "recurrence": chosen.recurrence,
        "unseen": 1 - inputs(test).isin(inputs(train)).mean(),
        "groups": test["group"].nunique(),
        "uncopied": test["near_copy"].isna().mean(),
        "apart": 1 - shared.mean() if shared.any() else None,  # only a test file can part a group
    }
    return [
        Gate(measure.name, least, title=measure.label).at(values[measure.name])
        for measure, least in _GATES.items()
        if pd.notna(values[measure.name])
    ]


def _in_words(found: pd.DataFrame, by: str, columns: Mapping[str, Measure]) -> pd.DataFrame:
    """A table with each estimate and its interval, or else why there is none."""
    cells: dict[str, dict[str, str]] = {}
    for row in found[found["measure"].isin(columns)].itertuples():
        measure = columns[row.measure]
        told = in_words(row, measure.unit) if pd.notna(row.estimate) else row.note.partition(":")[0]
        cells.setdefault(getattr(row, by), {})[measure.label] = told
    return pd.DataFrame.from_dict(cells, orient="index").rename_axis(" ")


def _detector(chosen: Any, estimates: pd.DataFrame) -> Iterator[Section]:
    if "positive" not in chosen:
        return
    own = estimates[estimates["condition"] == f"{chosen.probe} {chosen.site}"]
    named = {"control_": "control tasks", "untrained_": "random weights"}
    prefixes = own["measure"].str.extract(f"^({'|'.join(named)})")[0]
    own = own.assign(
        condition=prefixes.map(named).fillna("the probe"),
        measure=own["measure"].str.replace(f"^({'|'.join(named)})", "", regex=True),
    )
    found = pd.concat([own, estimates[estimates["condition"] == TEXT]])
    table = _in_words(found, "condition", by_name(Measure(*parts) for parts in _DETECTED))
    scores = [f"{x:.3g} for {rate:.0%}" for rate, x in detections(chosen)[0].thresholds.items()]
    text = _DETECTOR.format(chosen.positive)
    if scores:
        text += f" The threshold is a score of {' and '.join(scores)}."
    yield Section("As a detector", text, table=table.T.rename_axis(" "))


def _shifts(
    study: ProbingConfig, trials: Mapping[str, pd.DataFrame], estimates: pd.DataFrame
) -> Iterator[Section]:
    names, conditions = dict(enumerate(study.files)), estimates["condition"]
    measures = by_name([_MEASURES[study.task][0], *(Measure(*parts) for parts in _DETECTED)])
    for title, rows in [
        ("By length", conditions.str.endswith(f" {LENGTH}")),
        ("By test file", conditions.str.startswith(FILE)),
    ]:
        if rows.any():
            table = _in_words(estimates[rows], "condition", measures)
            table = table.rename({f"{FILE} {number}": name for number, name in names.items()})
            text = "The chosen probe on each part of the test split, with unchanged thresholds."
            yield Section(title, text, table=table.T.rename_axis(" "))
    if len(table := trials.get("transfer", pd.DataFrame())):
        table = table.assign(**{side: table[side].map(names) for side in ("train", "test")})
        yield Section("Training sets against test sets", _TRANSFER, probes.plot_transfer(table))


def _erasure(
    study: ProbingConfig, trials: Mapping[str, pd.DataFrame], estimates: pd.DataFrame
) -> Iterator[Section]:
    if "erasure" not in trials:
        return
    if trials["erasure"].empty:
        yield Section("Erasing the label", "The chosen site does not vary with the label at all.")
        return
    row = trials["erasure"].iloc[0]
    found = estimates[estimates["condition"].isin([*ERASED.values(), *REFITTED.values()])]
    found = found[(found["measure"] != "moved") | (found["condition"] == ERASED["concept"])]
    table = found[["condition", "measure", "estimate", "low", "high"]].reset_index(drop=True)
    yield Section(
        "Erasing the label", _ERASURE.format(row.site, row["rank"], study.erase), table=table
    )


def _labels(study: ProbingConfig, examples: pd.DataFrame, test: pd.DataFrame) -> Section:
    parts = ["train", "validation", "test"]
    if study.task == "regression":
        spread = examples["label"].astype(float).groupby(examples["split"])
        table = spread.agg(["count", "mean", "std", "min", "max"]).loc[parts]
        return Section("Labels", study.source, table=table)
    classes = pd.crosstab(examples["label"], examples["split"])[parts]
    classes["share right"] = (test["label"] == test["predicted"]).groupby(test["label"]).mean()
    return Section("Classes", f"{study.source} The shares are the chosen probe's.", table=classes)


def _samples(study: ProbingConfig, train: pd.DataFrame, test: pd.DataFrame) -> Iterator[Section]:
    if study.task == "regression":
        misses = (test["label"].astype(float) - test["predicted"]).abs()
        which, errors = "largest", test.iloc[np.argsort(-misses.to_numpy(), kind="stable")]
    else:
        which, errors = "first", test[test["label"] != test["predicted"]]
    if len(errors := errors.head(12)):
        errors = errors.assign(text=[_in_brackets(row) for row in errors.itertuples()])
        shown = errors[["line", "text", "label", "predicted"]]
        yield Section(f"The chosen probe's {which} errors", table=shown)

    if len(copies := test.dropna(subset="near_copy")):
        first, texts = (
            copies.drop_duplicates("text").head(12),
            train.groupby("line")["text"].first(),
        )
        lines = first["near_copy"].astype(int)
        pairs = first[["line", "text"]].assign(training_line=lines, training_text=lines.map(texts))
        yield Section(
            "Near-copies across the split",
            f"{len(copies)} of the {len(test)} test examples come from a text that shares 80% of "
            "its words with a training text, or differs only in case, spacing or punctuation. A "
            "probe may know them by heart. To keep such texts together, give them one group.",
            table=pairs.map(lambda cell: cell[:200] if isinstance(cell, str) else cell),
        )


def _in_brackets(row: Any) -> str:
    """An example in brackets, among the words around it."""
    before, inside, after = (
        row.text[: row.start],
        row.text[row.start : row.stop],
        row.text[row.stop :],
    )
    return f"{before[-60:]}[{inside[:200]}]{after[:30]}" if before or after else inside[:200]
