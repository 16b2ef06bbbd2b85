"""Freezing, pilots and outside labels."""

import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny

from bridgelens import designs
from bridgelens.experiments import Run
from bridgelens.experiments.config import protocol, study_code

OWN = ("--study", "toy_study:Toy")


def evidence(folder):
    """The level that estimates.csv gives, which must be the one that the finding gives."""
    (level,) = set(pd.read_csv(f"{folder}/estimates.csv")["evidence"])
    assert f"scores best ({level})" in Path(folder, "report.html").read_text("utf-8")
    return level


def test_only_a_run_that_matches_what_was_frozen_before_it_is_confirmatory(toy, here, command):
    assert "Not frozen" in command("run", "toy.toml", "--out", "early")
    assert protocol.plan("toy.toml").protocol.hash() in command("freeze", "toy.toml")
    assert "Not frozen" in command("run", "toy.toml", "--out", "early")
    assert "Matched its frozen" in command("run", "toy.toml", "--out", "same", "--batch-size", 5)
    refusal = command("run", "toy.toml", "--out", "less", "--n", 4, status=1)
    assert "n: 6 -> 4" in refusal and not (here / "less").exists()
    (here / "variant.toml").write_text(re.search(r'extends = ".*?"', refusal)[0])
    assert "Not frozen" in command("run", "variant.toml", "--out", "less", "--n", 4)
    (here / "toy.frozen.json").unlink()  # the run keeps its own copy
    assert "Matched its frozen" in command("report", "same", *OWN)
    levels = [evidence(folder) for folder in ("early", "same", "less")]
    assert levels == ["exploratory", "confirmatory", "exploratory"]


def test_editing_the_analysis_after_a_frozen_run_ends_its_match(toy, here, command):
    source = here / "edited_study.py"
    shutil.copy(sys.modules["toy_study"].__file__, source)
    (here / "p.toml").write_text('extends = "toy.toml"\nstudy = "edited_study:Toy"')
    command("freeze", "p.toml")
    command("run", "p.toml", "--out", "out")
    assert evidence("out") == "confirmatory"
    source.write_text(source.read_text().replace('estimate="mean"', 'estimate="max"'))
    assert "the study's code" in command("report", "out", "--study", "edited_study:Toy")
    assert evidence("out") == "exploratory"


def test_a_freeze_covers_the_weights_in_a_models_folder(toy, here, command):
    command("freeze", "toy.toml")
    (here / "tiny-model/README.md").write_text("Notes are not part of a model.")
    command("freeze", "toy.toml")
    tiny.hf("qwen3", seed=1).save_pretrained("tiny-model")
    assert "the files in the model's folder" in command("run", "toy.toml", status=1)


def test_a_freeze_is_never_replaced(here, command, snapshot):
    command("freeze", "toy.toml")
    before = snapshot()
    command("freeze", "toy.toml")
    assert "seed: 3 -> 4" in command("freeze", "toy.toml", "--seed", 4, status=1)
    assert snapshot() == before


def test_the_sample_frozen_file_of_format_1_still_matches(toy, here, command, monkeypatch):
    shutil.copy(Path(__file__).with_name("samples") / "toy.frozen.json", here)
    monkeypatch.setattr(study_code, "code_digest", lambda kind: "sample")
    assert "Matched its frozen" in command("run", "toy.toml")


def test_a_shipped_protocol_is_frozen_in_the_current_folder(here, command):
    command("freeze", "ownership", "--n", 4)
    assert (here / "ownership.frozen.json").exists()


def test_a_pilot_writes_a_protocol_that_runs(toy, here, command):
    assert "It saw 3 episodes." in command("pilot", "toy.toml", "--set", "gates.spread=0.001")
    ready = protocol.plan("toy-tiny-model.toml")
    assert (ready.protocol.n, ready.protocol.seed) == (6, 3)
    assert ready.study == toy(gain=0.5, gates={"spread": 0.001})
    assert Run(*here.glob("runs/toy-pilot-*"), toy).study.piloting
    command("run", "toy-tiny-model.toml")


def test_a_pilot_that_falls_short_says_so_and_replaces_no_protocol(toy, here, command):
    before = (here / "toy.toml").read_text()
    assert "--write" in command("pilot", "toy.toml", "--n", 2, "--write", "toy.toml", status=1)
    assert (here / "toy.toml").read_text() == before
    assert "did not meet" in command("pilot", "toy.toml", "--n", 2, "--write", "ready.toml")
    assert "did NOT meet" in (here / "ready.toml").read_text()


@pytest.fixture
def sheet(here, command):
    command("labels", "export", "run-v2", *OWN)
    return pd.read_csv("blinded.csv").assign(is_long=["1"] * 3 + ["0"] * 9)


def test_labels_go_out_blind_and_come_back_as_a_spreadsheet_saves_them(sheet, here, command):
    assert list(sheet) == ["id", "text", "is_long"]
    assert "It is long." in (here / "blinded.codebook.txt").read_text()
    sheet.columns = ["ID", "Text", "Is long"]
    sheet[::-1].to_csv("blinded.csv", sep=";", encoding="utf-16", index=False)
    assert "0.250" in command("labels", "import", "run-v2", "blinded.csv", "--name", "ada", *OWN)
    assert "someone's labels" in command("labels", "export", "run-v2", *OWN, status=1)

    (here / "blinded.csv").unlink()
    command("report", "run-v2", *OWN)
    assert "Outside labels: ada" in (here / "run-v2/report.html").read_text("utf-8")
    stored = pd.read_csv("run-v2/label-estimates.csv")
    assert stored[["labels", "estimate", "n"]].to_numpy().tolist() == [["ada", 0.25, 12]]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("id", "R0", "line 3: the id 'R0' is also on line 2"),
        ("id", "R99", "line 3: the run in run-v2 has no such text"),
        ("text", "From another run", "line 3: the run in run-v2 has no such text"),
        ("is_long", "maybe", "0 or 1"),
    ],
)
def test_a_faulty_sheet_is_refused_whole(column, value, message, sheet, command, snapshot):
    sheet.loc[1, column] = value
    sheet.to_csv("blinded.csv", index=False)
    before = snapshot()
    assert message in command("labels", "import", "run-v2", "blinded.csv", *OWN, status=1)
    assert snapshot() == before


def test_a_sheet_cannot_be_exported_over_a_folder(sheet, command):
    assert "is a folder" in command("labels", "export", "run-v2", *OWN, "--out", ".", status=1)


def test_labels_are_locked_once_they_are_unblinded(sheet, command):
    importing = ("labels", "import", "run-v2", "blinded.csv", *OWN)
    assert "holds no labels" in command(*importing, status=1)
    sheet.to_csv("blinded.csv", index=False)
    command(*importing)
    command(*importing)
    sheet.assign(is_long="1").to_csv("blinded.csv", index=False)
    assert "locked" in command(*importing, status=1)
    command(*importing, "--name", "second")
    assert pd.read_csv("run-v2/label-estimates.csv")["estimate"].tolist() == [0.25, 1.0]


def test_an_edit_to_a_study_in_a_notebook_changes_its_hash():
    def typed(value):
        names = {"__name__": "a notebook", "Study": designs.Study}
        exec(f"class Mine(Study):\n def rows(self): return [{value} for _ in 'ab']", names)
        return study_code.code_digest(names["Mine"])

    assert typed(1.0) == typed(1.0) != typed(2.0)
