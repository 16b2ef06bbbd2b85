"""Every shipped protocol gives its pinned rows and report on a tiny model."""

import numpy as np
import pandas as pd
import pinned
import pytest

from bridgelens import designs, experiments
from bridgelens.experiments.config import protocol


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.draws] if name in designs.STUDIES else [])
        for name in protocol.list_shipped()
        if not name.endswith("-quick")
    ],
)
def test_a_protocol_gives_its_pinned_rows_and_tables_and_stores_them(name, tmp_path):
    run = pinned.small_run(name, tmp_path)
    assert list(pinned.differences(pinned.computed_by(run), pinned.read(name)))[:10] == [], (
        "If this change is meant, raise the study's study_version and pin the protocol again."
    )
    assert {*run.estimates["measure"], *run.report.gates["gate"]} <= run.report.labels.keys()
    if name in designs.STUDIES:  # A random model fails its gates, and the finding must say so.
        assert not run.report.gates["passed"].all() and "gate" in run.report.finding

    stored = experiments.Run(tmp_path)
    for found, expected in zip(tables(stored), tables(run), strict=True):
        pd.testing.assert_frame_equal(
            found.fillna(np.nan), expected.fillna(np.nan), check_exact=True
        )
    assert (stored.report.finding, stored.cautions) == (run.report.finding, run.cautions)


def tables(run):
    report = run.report
    matrix = [] if report.matrix is None else [report.matrix]
    return [run.estimates, run.verdicts.to_frame(), report.gates, *matrix, *report.tables.values()]


@pytest.mark.parametrize("name", [f"plan/{name}" for name in protocol.list_shipped()])
def test_a_protocol_keeps_the_settings_and_items_by_which_runs_resume(name):
    assert list(pinned.differences(pinned.pin(name, None), pinned.read(name)))[:10] == []


def test_a_moved_number_a_changed_word_and_a_lost_row_are_noticed():
    pin = {"data": [[0.5, "own"], [None, "partner"]]}
    assert not list(pinned.differences({"data": [[0.50001, "own"], [None, "partner"]]}, pin))
    for data in (
        [[0.51, "own"], [None, "partner"]],
        [[0.5, "Own"], [None, "partner"]],
        [[0.5]],
        [[0.5, 0.1], [None, "partner"]],
    ):
        assert list(pinned.differences({"data": data}, pin))


@pytest.mark.parametrize(
    ("column", "value", "noticed"),
    [("aside_coef", 0.504, False), ("aside_coef", 0.52, True), ("shift", 0.504, True)],
)
def test_only_a_probes_weights_may_move_by_its_solvers_last_step(column, value, noticed):
    found, pin = ({"columns": [column], "data": [[[x]]]} for x in (value, 0.5))
    assert bool(list(pinned.differences(found, pin))) == noticed
