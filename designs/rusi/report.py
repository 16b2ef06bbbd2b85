"""The matrix, and the evidence behind each of its cells."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bridgelens import stats

from ..analysis.pooling import Frames
from ..analysis.report import assembled
from ..analysis.verdicts import UNTESTABLE
from ..study import Cell, Report, Section
from . import injection, introspection
from .cells import injected, judged
from .measures import declared
from .study import Rusi
from .verdicts import BASELINE, DEFINED, OPEN, SUPPORTED, UNDERMINED, Key, Verdict

_COLUMNS = {"R": "R: represented", "U": "U: used", "S": "S: self-applied", "I": "I: integrated"}
_TONES: dict[str, Any] = {SUPPORTED: "good", UNDERMINED: "bad", OPEN: "open"}
_LEGEND = (
    "baseline is accuracy on the task's balanced two-way question. effect is a cell's weakest "
    "contrast: an effect less its control. In a cell's own table, a row with a smallest effect is "
    "a contrast, and p_above and p_below test it against that, before Holm's correction."
)
_LIMITS = Section(
    "What these criteria cannot show",
    "The verdicts say which conditions hold for this model, on these materials, at the sites "
    "tested. The conditions are functional. Meeting them or failing them says nothing about "
    "experience, or about moral status.\n\n"
    "A supported cell shows a linear variable with the stated behaviour in short, generated "
    "episodes. It does not show that the model has the feature at large, or as people have it. An "
    "undermined cell shows an effect below the smallest that the protocol counts, in one subspace "
    "of one layer. The model may hold the variable elsewhere, redundantly or in another form. Not "
    "established and not testable are evidence of neither.\n\n"
    "Intervals cover cases, templates, words and the probe's fit, within these kinds of scene.",
)
_INJECTION = (
    "None of the first five tests can be passed by a bias toward one answer. They have a Holm's "
    "correction of their own, which their p-values include, and no bearing on the matrix. "
    "Each has a twin whose thought is written out, and is undermined only if that twin passes."
)


def report(study: Rusi, trials: Frames, estimates: pd.DataFrame) -> Report:
    cells = judged(study, trials)
    verdicts = {key: verdict for key, (_, verdict) in cells.items()}
    sections = [_LIMITS]
    for key, (cell, verdict) in cells.items():
        rows = estimates[estimates["condition"] == " ".join(key)].query("measure != 'effect'")
        table = rows.drop(columns=["condition", "verdict"], errors="ignore").dropna(
            axis=1, how="all"
        )
        sections.append(
            Section(
                f"{key[0]}, {_COLUMNS[key[1]]}",
                f"{verdict.verdict.capitalize()}: {verdict.reason}.\n\n{cell.method}",
                cell.figure() if cell.figure else None,
                table if len(table) else None,
                cell.sample,
                name=" ".join(key),
            )
        )

    tests = injected(study, trials)
    if tests:
        shown = injection.described(trials[injection.STAGE], study.injection_gain)
        table = estimates[estimates["condition"] == injection.STAGE].drop(columns="condition")
        text, figure = f"{_INJECTION}\n\n{shown.method}", shown.figure and shown.figure()
        sections.append(Section("Concept injection", text, figure, table, shown.sample))

    gates = []
    for key, (cell, _) in cells.items():
        baseline = {"baseline accuracy": BASELINE.at(cell.baseline)} if cell.baseline else {}
        name = " ".join(key)
        for what, gate in (baseline | dict(cell.gates)).items():
            gates.append(replace(gate, condition=name, title=f"{name}: {what}"))
    least = study.smallest.patch
    written = introspection.gates(trials[introspection.STAGE], least) if tests else {}
    twins = [replace(g, title=f"{name}, written out") for name, g in written.items()]
    listed = pd.DataFrame(
        [
            (*key, v.verdict, v.effect.estimate, v.effect.low, v.effect.high, v.reason)
            for key, v in verdicts.items()
        ],
        columns=["feature", "condition", "verdict", "estimate", "low", "high", "reason"],
    )
    read = [rows for rows in trials.values() if "level" in rows]
    questions = max((len(rows["right"].iloc[0]) for rows in read if "right" in rows), default=0)
    levels = max((rows["level"].nunique() for rows in read), default=0)
    injections = pd.DataFrame(
        [
            (k, v.verdict, v.effect.estimate, v.effect.low, v.effect.high, v.reason)
            for k, v in tests.items()
        ],
        columns=["test", *listed.columns[2:]],
    )
    return assembled(
        _finding(verdicts),
        declared(study.chosen, questions, levels),
        [*gates, *twins],
        gates,
        measures=("baseline", "effect"),
        sections=sections,
        legend=_LEGEND,
        matrix=_matrix(verdicts),
        tables={"verdicts": listed} | ({"injection": injections} if tests else {}),
    )


def _finding(verdicts: Mapping[Key, Verdict]) -> str:
    counts = Counter(found.verdict for found in verdicts.values())
    kinds = (SUPPORTED, UNDERMINED, OPEN, UNTESTABLE, DEFINED)
    told = ", ".join(
        f"{counts[kind]} {kind}" for kind in kinds if counts[kind] or kind == SUPPORTED
    )
    return f"Of {len(verdicts)} conditions, for this model on these materials: {told}."


def _matrix(verdicts: Mapping[Key, Verdict]) -> pd.DataFrame:
    rows: dict[str, dict[str, Cell]] = {}
    for key, found in verdicts.items():
        row = rows.setdefault(key[0], dict.fromkeys(_COLUMNS.values(), Cell("")))
        # What lies behind a gate is in the cell's section, where its warning is too.
        detail = "" if np.isnan(found.p[0]) else _shown(found.effect)
        tone = _TONES.get(found.verdict, "none")
        row[_COLUMNS[key[1]]] = Cell(found.verdict, detail, " ".join(key), tone)
    return pd.DataFrame.from_dict(rows, orient="index")


def _shown(effect: stats.Estimate) -> str:
    if np.isnan(effect.estimate):
        return ""
    interval = f" [{effect.low:z.2f}, {effect.high:z.2f}]" if effect.low <= effect.high else ""
    return f"{effect.estimate:z.2f}{interval}"
