import base64
import csv
import io
import re
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest
from matplotlib.figure import Figure

from bridgelens import experiments
from bridgelens.experiments import Run
from bridgelens.experiments.cli import terminal
from bridgelens.experiments.reporting import display, figures
from bridgelens.experiments.utils import files

pytestmark = pytest.mark.draws
OWN = ("--study", "toy_study:Toy")


def words_in(url):
    svg = ElementTree.fromstring(base64.b64decode(url.partition(",")[2]))
    return ["".join(t.itertext()) for t in svg.iter("{http://www.w3.org/2000/svg}text")]


def figure_words(page):
    return words_in(re.search(r'src="(data:[^"]+)"', page)[1])


def test_the_rows_alone_give_the_estimates_that_the_sample_was_stored_with(here, command):
    stored = pd.read_csv("run-v2/estimates.csv")
    assert Run("run-v2").artifacts["calibration"].data == {"rows": 3}
    for file in ("estimates.csv", "results.json", *here.glob("run-v2/artifacts/*")):
        (here / "run-v2" / file).unlink()
    assert "2 of 2 validity gates passed" in command("report", "run-v2", *OWN)
    pd.testing.assert_frame_equal(pd.read_csv("run-v2/estimates.csv"), stored)


def test_code_that_a_folder_names_is_imported_only_when_asked(here, command, monkeypatch):
    monkeypatch.delitem(sys.modules, "toy_study", raising=False)
    assert "--study toy_study:Toy" in command("report", "run-v2")
    assert "Goodbye" in command("compare", "run-v2")
    assert len(Run("run-v2").trials["main"]) == 12
    assert "toy_study" not in sys.modules


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 3', "Upgrade bridgelens"),
        ('"n": 6', '"n": 600', "does not match its hash"),
        ('"name": "main"', '"name": "../main"', "should match pattern"),
        ("}", "", "is damaged"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(old, new, message, here, command):
    manifest = here / "run-v2/manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    assert message in command("report", "run-v2", *OWN, status=1)


def test_a_failed_gate_is_shown_and_the_estimates_are_still_written(toy, here, command):
    printed = command("run", "toy.toml", "--out", "out", "--set", "gates.episodes=7")
    for text in (printed, (here / "out/report.html").read_text("utf-8")):
        assert "1 of 2 validity gates not passed" in text
        assert re.search(r"episodes.*6.*7.*FAILED", text)
    assert len(pd.read_csv("out/estimates.csv")) == 2


def test_a_users_text_stays_text_everywhere(toy, here, command):
    openings = ["<script>alert(1)</script>", "=1+1", "$x^$ [/b]", "\x1b[2J"]
    experiments.run("toy.toml", settings={"openings": openings}, out="out")
    page = (here / "out/report.html").read_text("utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert set(openings[:3]) <= set(figure_words(page))
    assert pd.read_csv("out/estimates.csv")["condition"][1] == "'=1+1"
    printed = command("report", "out", *OWN)
    assert "$x^$ [/b]" in printed
    assert "\\x1b[2J" in printed


def test_csv_disarms_formulas_and_leaves_numbers_alone():
    cells = ["=A1", "+x", "-1+1", "@SUM(1)", " =1", "\tx", "a\r=1", "-0.5", -2, "a-b", None]
    table = pd.DataFrame({"=head": cells, "number": -1e-9})
    header, *rows = csv.reader(io.StringIO(files.csv_text(table), newline=""))
    assert header == ["'=head", "number"]
    disarmed = [f"'{cell}" for cell in cells[:6]]
    assert [row[0] for row in rows] == [*disarmed, "a\r=1", "-0.5", "-2", "a-b", ""]
    assert {float(row[1]) for row in rows} == {-1e-9}


def test_a_logarithmic_axis_still_gets_its_powers_of_ten():
    with figures.style():
        figure = Figure()
        figure.subplots().semilogy([1, 1e6])
    words = ["".join(word.split()) for word in words_in(figures.data_url(figure))]
    assert "106" in words
    assert not any("$" in word for word in words)


def test_a_table_too_wide_for_the_terminal_loses_no_digit(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    measures = [f"measure_{i}" for i in range(9)]
    estimates = pd.DataFrame({"measure": measures, "estimate": [*range(8), None]})
    estimates = estimates.assign(condition="link", low=-10.25, high=0.9971)
    terminal.show(display.cross_table(estimates, "measure", measures))
    printed = capsys.readouterr().out
    assert printed.count("[-10.25, 0.997]") == 9
    assert all(word in printed for word in [*measures, "7.000", "undefined"])


def test_compare_sets_runs_side_by_side_with_their_gates(shipped_toy, here, command):
    one = experiments.run("toy.toml", out="one")
    two = experiments.run("toy.toml", out="two", settings={"gain": 100, "gates.episodes": 7})
    printed = command("compare", "one", "two")
    page = (here / "compare.html").read_text("utf-8")
    a, b = (re.escape(display.text(run.estimates["estimate"][0])) for run in (one, two))
    for text in (printed, page):
        assert re.search(f"Hello.*{a}.*{b}", text)
    assert "1 of 2 validity gates not passed" in page
    assert "settings.gain: 1.0 -&gt; 100.0" in page
    assert {"one", "two", "score", "Hello"} <= set(figure_words(page))
    table = experiments.compare(one, "two")
    assert table["run"].tolist() == ["one", "one", "two", "two"]
    assert table["estimate"][2] == pytest.approx(100 * table["estimate"][0])

    command("compare", "two", "one")  # it may replace its own page, but no other
    assert "not an earlier" in command("compare", "one", "--out", "one/report.html", status=1)
    assert "Did you mean 'score'?" in command("compare", "one", "--measure", "scor", status=1)
    assert "given twice" in command("compare", "one", "./one", status=1)
    assert "not a run folder" in command("compare", "one", "three", status=1)
