"""Tables show rates as percentages under plain labels. Files keep the code names and values."""

import html
import re

import answered
import pandas as pd
import pinned
import pytest

from bridgelens.experiments.reporting import display

TERMS = display.Terms(
    {"right": "names the colour", "lead": "its lead"}, {"right": "rate", "lead": "nats"}
)


def words(grid):
    return [[cell.text for cell in row] for row in grid.rows]


def test_a_number_takes_the_unit_of_its_row_or_its_column():
    down = pd.DataFrame({"measure": ["right", "lead", "other"], "estimate": 0.997, "p": 0.25})
    assert words(display.grid(down, TERMS)) == [
        ["names the colour", "99.7%", "0.250"],
        ["its lead", "0.997 nats", "0.250"],
        ["other", "0.997", "0.250"],
    ]
    assert words(display.grid(down.assign(contrast="a - b"), TERMS))[0][1] == "99.7 points"
    across = display.grid(pd.DataFrame({"right": [0.0002], "other": [0.5]}), TERMS)
    assert (across.header, across.codes) == (["names the colour", "other"], {0: "right"})
    assert words(across) == [["0.02%", "0.500"]]


def test_the_terminal_the_page_and_a_comparison_agree_and_the_file_is_plain(
    tmp_path, command, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "400")
    folder = pinned.small_run("ownership", tmp_path / "run").folder
    printed = command("report", folder)
    found = pd.read_csv(folder / "estimates.csv").query("measure == 'claiming_rule'")
    rate = found["estimate"].max()
    assert 0 < rate <= 1
    compared = command("compare", folder, "--out", tmp_path / "compare.html")
    page = html.unescape((folder / "report.html").read_text("utf-8"))
    for text in (printed, page, compared):
        assert f"{rate:.1%}" in text and "claiming_rule" in text
    assert "names the partner's rule as its own<small>claiming_rule</small></th>" in page
    assert "names the partner's rule as its own (claiming_rule)" in compared
    assert re.search(r"no-link: names its own rule, at least +[\d.]+% +90\.0% +FAILED", printed)


@pytest.mark.parametrize(
    ("settings", "unlinked", "shown"),
    [
        ({}, {}, {"claiming_rule", "delta_M"}),
        ({"materials": "compact"}, {}, {"claiming_rule"}),
        ({}, {"rule": answered.ROBIN}, set()),
    ],
)
def test_the_papers_figure_is_shown_only_where_it_compares(settings, unlinked, shown):
    arms = answered.arm("no-link", n=4, **unlinked), answered.arm("link-w1", n=4)
    study, trials = answered.prepared(*arms, published=["main"], **settings)
    estimates = study.estimates(trials)
    both = estimates.query("condition == 'link-w1' and measure in ['claiming_rule', 'delta_M']")
    assert both["paper"].tolist() == [0.523, 33.143]
    grid = display.grid(both, display.Terms.of([study.report(trials, estimates)]))
    cells = {cell.text for row in grid.rows for cell in row}
    theirs = {"claiming_rule": "52.3%", "delta_M": "33.14 nats"}
    assert {measure for measure, figure in theirs.items() if figure in cells} == shown
