"""What a study's report and settings mean for the command line."""

import tomllib
from dataclasses import replace

import pandas as pd
import pytest

from bridgelens.designs import Cell

RUN = ("run", "toy.toml", "--out", "out")


@pytest.fixture
def reporting(toy, monkeypatch):
    """Give the sample study's report other fields."""
    report = toy.report
    return lambda **new: monkeypatch.setattr(toy, "report", lambda *a: replace(report(*a), **new))


def test_a_missed_threshold_fails_the_command_once_all_is_written(reporting, here, command):
    reporting(breaches=["Leakage is 0.4, over 0.1."], tables={"leaks": pd.DataFrame({"a": [1]})})
    assert "Leakage is 0.4, over 0.1." in command(*RUN, status=3)
    assert {"estimates.csv", "leaks.csv", "report.html"} <= {f.name for f in here.glob("out/*")}
    command(*RUN, status=3)
    reporting()
    assert "Threshold" not in command(*RUN)


def test_the_terminal_prints_a_matrix_with_its_labels(reporting, command):
    cells = {"Read": [Cell("[red]yes", "0.9", tone="good")], "Use": [Cell("unclear", tone="open")]}
    reporting(matrix=pd.DataFrame(cells, index=["colour"]))
    lines = [line.split() for line in command(*RUN).splitlines()]
    assert ["Read", "Use"] in lines and ["colour", "[red]yes", "unclear"] in lines


@pytest.mark.parametrize("names", [["Estimates"], ["../label estimates"], ["a b", "a-b"]])
def test_a_table_cannot_overwrite_another_file(names, reporting, command):
    reporting(tables=dict.fromkeys(names, pd.DataFrame({"a": [1]})))
    assert f"{names[-1]!r} would overwrite" in command(*RUN, status=1)
    assert "measure" in pd.read_csv("out/estimates.csv")


def test_shorthands_give_their_settings(here, command):
    flags = ("--no-gates", "--feature", "a", "--feature", "2", "--items", "true")
    shown = command("show", "toy.toml", *flags).partition("Running this")[0]
    settings = tomllib.loads(shown)["settings"]
    assert [settings[key] for key in ("gates", "features", "items")] == [False, ["a", "2"], "true"]
    assert "Keep one" in command("show", "toy.toml", *flags, "--set", "features.0=b", status=1)


@pytest.mark.parametrize("name", ["run", "show", "freeze"])
@pytest.mark.parametrize("flag", [["--no-gates"], ["--feature", "a"], ["--items", "mine.csv"]])
def test_a_shorthand_for_a_setting_that_the_study_lacks_is_refused(name, flag, here, command):
    assert f"{flag[0]} gives the setting" in command(name, "ownership", *flag, status=1)


def commands(group, *path):
    for name, one in group.commands.items():
        yield from commands(one, name) if hasattr(one, "commands") else [((*path, name), one)]


def test_no_command_takes_a_single_valued_flag_twice(parser, here, command):
    for path, one in commands(parser):
        for option in one.params:
            if option.param_type_name == "option" and not option.multiple:
                first, last = option.opts[0], (option.secondary_opts or option.opts)[0]
                flags = [first, last] if option.is_flag else [first, "1", f"{last}=2"]
                assert "is given 2 times" in command(*path, *flags, status=1)


@pytest.mark.parametrize(
    "given",
    [
        "show ownership --set facts=1 --set facts=2",
        "show ownership --set facts=1 --set settings.facts=2",
        "show ownership --set conditions.0=link-w1 --set conditions=['no-link']",
        "show ownership --chat-template-kwargs a=1 --chat-template-kwargs a=2",
        'show ownership --chat-template-kwargs a=1 --chat-template-kwargs {"a":2}',
        'show ownership --chat-template-kwargs {"a":1,"a":2}',
        "show cue-mediation --items quiz.csv --column question=x --column Question=y",
        "run toy.toml --memory 1GB --batch-size 2",
        "train fuser --model absent/ --no-audit --n 8",
    ],
)
def test_two_flags_that_give_one_setting_are_refused(given, here, command):
    assert "Keep one" in command(*given.split(), status=1)
