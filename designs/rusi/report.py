"""The table of estimates, the matrix, and the evidence behind each of its cells."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..analysis import gates as gating
from ..analysis.estimates import share
from ..analysis.figures import curves
from ..analysis.pooling import by_seed
from ..analysis.verdicts import BORDERLINE, OPEN, SUPPORTED, UNDERMINED, UNTESTABLE
from ..patching.figures import probe_figure
from ..patching.scores import probe_estimates
from ..study import Cell, Report, Section
from . import injection
from .analysis import RusiAnalysis
from .measures import TEXTS, measure, threshold, unit_of, with_interval
from .trials import patch_site
from .verdicts import DEFINED, CellResult, Key

_COLUMNS = {"R": "R: represented", "U": "U: used", "S": "S: self-applied", "I": "I: integrated"}
_TONES: dict[str, Any] = {SUPPORTED: "good", UNDERMINED: "bad", BORDERLINE: "open", OPEN: "open"}
_TYPESET = str.maketrans(" -", "\N{NO-BREAK SPACE}\N{MINUS SIGN}")


def build(analysis: RusiAnalysis, estimates: pd.DataFrame) -> Report:
    study, trials, gates = analysis.study, analysis.trials, analysis.gates
    results, tests = analysis.cells, analysis.injected
    sections = [_section(key, found, estimates) for key, found in results.items()]
    tables = {"verdicts": _tabulate(results, ["feature", "condition"])}
    if tests:
        shown = injection.section(trials[injection.STAGE], study.injection_gain)
        rows = _table(estimates, injection.STAGE)
        sections.append(replace(shown, text=f"{TEXTS['injection']}\n\n{shown.text}", table=rows))
        tables["injection"] = _tabulate({(name,): one for name, one in tests.items()}, ["test"])
    named = [measure(name) for name in estimates["measure"].unique()]
    named += [replace(measure(one.measure), name=one.name, label=one.name) for one in gates]
    return Report(
        _finding(results, sum(not gate.passed for gate in gates)),
        gating.table(gates),
        ("ordered", "baseline", "effect"),
        [*sections, Section("What these criteria cannot show", TEXTS["limits"])],
        TEXTS["legend"].format(features=len(study.chosen)),
        _matrix(results),
        tables,
        labels={one.name: one.label for one in named},
        units={one.name: one.unit for one in named},
    )


def _finding(results: Mapping[Key, CellResult], missed_gates: int) -> str:
    counts = Counter(found.verdict for found in results.values())
    kinds = (SUPPORTED, BORDERLINE, UNDERMINED, OPEN, UNTESTABLE, DEFINED)
    told = ", ".join(f"{counts[one]} {one}" for one in kinds if counts[one] or one == SUPPORTED)
    finding = f"Of {len(results)} conditions, for this model on these materials: {told}."
    missed = "One gate was" if missed_gates == 1 else f"{missed_gates} gates were"
    return f"{finding} {missed} not passed." if missed_gates else finding


def _tabulate(results: Mapping[Any, CellResult], keys: list[str]) -> pd.DataFrame:
    rows = []
    for key, found in results.items():
        one = dict(zip(keys, key, strict=True)) | {"verdict": found.verdict, "reason": found.reason}
        if found.deciding:
            name, smallest = found.deciding.effect.name, found.deciding.effect.smallest
            one |= vars(found.deciding.found) | {"contrast": name, "smallest": smallest}
            one["unit"] = unit_of(name).removeprefix("points of ")
        rows.append(one)
    columns = ["verdict", "estimate", "low", "high", "reason", "contrast", "smallest", "unit", "n"]
    return pd.DataFrame(rows, columns=[*keys, *columns]).astype({"n": "Int64"})


def _matrix(results: Mapping[Key, CellResult]) -> pd.DataFrame:
    rows: dict[str, dict[str, Cell]] = {}
    for key, found in results.items():
        detail = found.reason
        if contrast := found.deciding:
            value = with_interval(contrast).translate(_TYPESET)
            detail = f"{measure(contrast.effect.name).label}: {value}\n"
            detail += f"threshold {threshold(contrast)}; {contrast.found.n} cases"
            detail += "\ntested without gates" if "without gates" in found.reason else ""
        cell = Cell(found.verdict, detail, " ".join(key), _TONES.get(found.verdict, "none"))
        rows.setdefault(key[0], dict.fromkeys(_COLUMNS.values(), Cell("")))[_COLUMNS[key[1]]] = cell
    return pd.DataFrame.from_dict(rows, orient="index")


def _section(key: Key, found: CellResult, estimates: pd.DataFrame) -> Section:
    name, methods = " ".join(key), TEXTS["methods"]
    text = [f"{found.verdict.capitalize()}: {found.reason}.", methods.get(name, methods[key[1]])]
    figure, sample = None, list[tuple[str, str]]()
    for step, rows in {step.name: (step, rows) for step, rows in found.read}.values():
        kind = step.name.rpartition("-")[2]
        if kind == "probe" and key[1] == "R":
            figure = probe_figure(probe_estimates(rows))
            text.append(f"Validation chose to read at {_sites(rows[rows['best']])}.")
        elif kind == "layers" and "subspace" in rows:
            figure = _layer_figure(by_seed(rows)[0])
        elif kind in ("patch", "controls") and "layer" in rows:
            why = "it did most" if kind == "patch" else "it did best against the sham"
            text.append(f"The direction is that of {_sites(rows)}, where on validation {why}.")
        elif kind == "gate" and not sample:
            shown = next(filter(None, rows["episodes"]), ())
            sample += zip(("an episode", "its pair"), shown, strict=False)
        elif kind == "mediation":
            written = rows[["narrative_0", "narrative_1"]].iloc[0]
            sample += zip(("reasons without the cue", "reasons with it"), written, strict=True)
    title, rows = f"{key[0]}, {_COLUMNS[key[1]]}", _table(estimates, name)
    return Section(title, "\n\n".join(dict.fromkeys(text)), figure, rows, sample, name)


def _table(estimates: pd.DataFrame, condition: str) -> pd.DataFrame | None:
    rows = estimates[(estimates["condition"] == condition) & (estimates["measure"] != "effect")]
    rows = rows.drop(columns=["condition", "p_above", "p_below"]).replace("", None)
    return rows.dropna(axis=1, how="all") if len(rows) else None


def _sites(rows: pd.DataFrame) -> str:
    """Pooled seeds may have chosen several."""
    sites = sorted(set(zip(rows["layer"], rows["place"], strict=True)))
    told = (f"layer {n}" + ("" if at == "place" else f" (place: {at})") for n, at in sites)
    return " or ".join(told)


def _layer_figure(rows: pd.DataFrame) -> Figure:
    first, chosen, points = rows.iloc[0], patch_site(rows), []
    for patch, series in {"subspace": "probed direction", "whole": "whole residual"}.items():
        some = rows.dropna(subset=patch) if patch in rows else rows[:0]
        for at, site in enumerate(
            zip(first["places"], first["layers"], strict=True) if len(some) else ()
        ):
            found = vars(share(np.stack(some[patch])[:, at], some["gap"]))
            where = {
                "panel": site[0].removeprefix("place"),
                "layer": site[1],
                "chosen": site == chosen,
            }
            points.append(found | where | {"series": f"{series} ({len(some)} validation cases)"})
    return curves(points, "share of the log-odds gap", chance=0)
