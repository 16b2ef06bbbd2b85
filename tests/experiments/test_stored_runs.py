"""A finished run keeps its results, whatever becomes of the code that computed them.

The samples are tiny runs that earlier commits wrote with their own code. Never write them again.
In releases.zip, NAME.json holds what that commit's `Run` said of the folder NAME. shipped-v1.zip
has a run of every study from 7aca75a without its report.html, and run-v2 has today's format.
"""

import json
import math
import shutil
from zipfile import ZipFile

import pandas as pd
import pinned
import pytest

import bridgelens as bl
from bridgelens import designs, experiments
from bridgelens.designs import Cell, Report
from bridgelens.experiments import Run
from bridgelens.experiments.results import pooled
from bridgelens.experiments.store.stored_results import Results, read_results, results_text

OWN = ("--study", "toy_study:Toy")
SAMPLES = [
    f"{c}/{name}" for c in ("7aca75a", "a2eb8d0") for name in ("rusi", "channels", "ownership")
]


@pytest.fixture
def releases(here):
    ZipFile(pinned.SAMPLES / "releases.zip").extractall(here)


def shipped():
    return [getattr(designs, name) for name in designs.STUDIES.values()]


def rows(table):
    columns = ["condition", "measure", "estimate", "low", "high", "n", "note"]
    return json.loads(table[columns].to_json(orient="values", double_precision=12))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("has_changed", [False, True])
@pytest.mark.parametrize("name", [*SAMPLES, "a2eb8d0/pooled"])
def test_a_folder_of_an_earlier_release_says_what_that_release_said(
    name, has_changed, releases, here, command, monkeypatch
):
    for kind in shipped():
        monkeypatch.setattr(kind, "estimates", None)
        monkeypatch.setattr(kind, "report", None)
        monkeypatch.setattr(kind, "study_version", kind.study_version + has_changed)
    said, before = json.loads((here / f"{name}.json").read_text()), contents(here / name)
    run = pooled.open_run(name)
    gates = run.report.gates[["gate", "passed"]].to_json(orient="values")
    assert said == {
        "finding": run.report.finding,
        "verdicts": run.verdicts.to_dict(),
        "breaches": run.report.breaches,
        "departures": run.departures,
        "cautions": [one for one in run.cautions if "method has changed" not in one],
        "gates": dict(json.loads(gates)),
        "estimates": rows(run.estimates),
        "labelled": {labels: rows(table) for labels, table in run.labelled.items()},
        "rows": {stage: len(table) for stage, table in run.trials.items()},
    }
    printed = command("report", name)
    assert said["finding"] in printed and "nothing was computed again" in printed
    assert "method has changed" in printed or not has_changed
    assert contents(here / name) == before


def test_runs_of_different_methods_are_compared_but_not_pooled(releases, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    printed = command("compare", "7aca75a/rusi", "a2eb8d0/rusi")
    assert "7aca75a/rusi (earlier method)" in printed
    (line,) = (
        line for line in printed.splitlines() if line.startswith("metaphor-me S") and "def" in line
    )
    assert line.split()[2:] == ["by", "definition", "not", "established"]
    monkeypatch.setattr(designs.CueMediation, "study_version", 99)
    with pytest.raises(bl.BridgelensError, match="method has changed"):
        experiments.pool("a2eb8d0/pooled/seed-0", "a2eb8d0/pooled/seed-1")


@pytest.mark.parametrize("study", designs.STUDIES)
def test_a_folder_without_its_report_opens_with_its_csv_files(study, tmp_path, command):
    folder = pinned.stored_run(study, tmp_path)
    run, stored = Run(folder), pd.read_csv(folder / "estimates.csv")
    pd.testing.assert_frame_equal(run.estimates[["estimate", "low"]], stored[["estimate", "low"]])
    assert "has no report.html" in command("report", folder)
    with pytest.raises(bl.BridgelensError, match="cannot be analysed again"):
        run.study  # noqa: B018


@pytest.mark.parametrize("name", ["7aca75a/rusi", "a2eb8d0/rusi", "a2eb8d0/channels"])
def test_verdicts_come_from_the_csv_files_if_the_report_is_gone(name, releases, here):
    (here / name / "report.html").unlink()
    said = json.loads((here / f"{name}.json").read_text())
    assert Run(name).verdicts.to_dict() == said["verdicts"]


def test_an_earlier_releases_run_of_the_same_version_can_still_be_worked_on(
    releases, here, command, monkeypatch
):
    monkeypatch.setattr(designs.Ownership, "study_version", 2)
    folder = here / "a2eb8d0/ownership"
    page, before = (folder / "report.html").read_bytes(), Run(folder)
    command("labels", "import", folder, folder / "labels/alternating.csv", "--name", "second")
    assert list(Run(folder).labelled) == ["alternating", "second"]
    assert (folder / "report.html").read_bytes() == page
    assert any(section.figure for section in before.report.sections)
    shutil.move(folder / "report.html", here)
    assert "nothing was computed" not in command("report", folder)
    assert (folder / "results.json").is_file() and rows(Run(folder).estimates) == rows(
        before.estimates
    )


def test_the_sample_of_todays_format_opens_without_its_study(here):
    run, written = Run("run-v2"), pd.read_csv("run-v2/estimates.csv")
    assert run.estimates["estimate"].tolist() == pytest.approx(written["estimate"].tolist())
    assert run.report.finding == "Goodbye scores best (exploratory)."
    assert run.report.gates["passed"].tolist() == [True, True]
    assert run.manifest.study_version == {"own": 1, "shared": 2}


def test_results_are_computed_again_only_on_request_and_under_the_same_version(
    toy, here, command, monkeypatch
):
    first = experiments.run("toy.toml", out="out").estimates["estimate"].tolist()
    estimates = toy.estimates
    monkeypatch.setattr(toy, "estimates", lambda *args: estimates(*args).assign(estimate=7.0))
    assert experiments.compare(Run("out", toy))["estimate"].tolist() == first

    before = contents(here / "out")
    with monkeypatch.context() as later:
        later.setattr(toy, "study_version", 2)
        assert "nothing was computed again" in command("report", "out", *OWN)
        assert "a finished run from version 1" in command(
            "run", "toy.toml", "--out", "out", status=1
        )
        assert "method has changed" in command("labels", "export", "out", *OWN, status=1)
        with pytest.raises(bl.BridgelensError, match="method has changed"):
            Run("out", toy).recompute()
        with pytest.raises(bl.BridgelensError, match=r"sections are in .*report\.html"):
            list(Run("out", toy).report.sections)
    assert contents(here / "out") == before

    command("report", "out", *OWN)
    assert Run("out").estimates["estimate"].tolist() == [7, 7]


@pytest.mark.parametrize("flags", [[], ["--allow-changed-code"], ["--n", 8]])
def test_an_unfinished_run_of_another_version_is_refused_and_left_alone(
    flags, toy, batches, command, snapshot, monkeypatch
):
    batches.stop_after = 1
    command("run", "toy.toml", "--out", "out", status=130)
    before = snapshot()
    monkeypatch.setattr(toy, "study_version", 2)
    refusal = command("run", "toy.toml", "--out", "out", *flags, status=1)
    assert "an unfinished run from version 1" in refusal and "method has changed" in refusal
    assert snapshot() == before


def test_an_unfinished_run_of_an_earlier_release_is_refused_and_left_alone(
    releases, here, command, snapshot
):
    max(here.glob("7aca75a/rusi/trials/*")).unlink()
    before = snapshot()
    refusal = command("run", "rusi", "--out", "7aca75a/rusi", status=1)
    assert "an unfinished run from an earlier release" in refusal and snapshot() == before


def test_results_of_other_rows_are_not_shown(toy, here):
    experiments.run("toy.toml", out="out", settings={"gain": 2})
    expected = Run("out").estimates
    shutil.copy("run-v2/results.json", "out")
    pd.testing.assert_frame_equal(Run("out", toy).estimates, expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "Upgrade"),
        ("}", "", "damaged"),
        ('"gates"', '"x"', "damaged"),
    ],
)
def test_stored_results_that_cannot_be_read_get_a_message(old, new, message, here, command):
    file = here / "run-v2/results.json"
    file.write_text(file.read_text().replace(old, new, 1))
    assert message in command("compare", "run-v2", status=1)


def test_awkward_tables_come_back_exactly_from_strict_json(tmp_path):
    table = pd.DataFrame(
        {
            "float": [0.1 + 0.2, -math.inf, math.nan],
            "count": pd.array([2**60 + 1, None, 3], "Int64"),
            "passed": pd.array([True, None, False], "boolean"),
            "text": ["NA", "=1+1", "007"],
            5: [[1, 2], "mixed", Cell("supported", tone="good")],
        },
        index=pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["x", "y"]),
    )
    text = results_text(Results(table, Report("", pd.DataFrame()), {}, [], None), "rows")
    json.loads(text, parse_constant=pytest.fail)
    (tmp_path / "results.json").write_text(text)
    found = read_results(tmp_path / "results.json", "rows").estimates
    pd.testing.assert_frame_equal(found, table, check_exact=True)
