"""Verdicts and gates on made-up rows, in which the truth is known."""

import numpy as np
import pandas as pd
import pytest
from linked import made_up
from statsmodels.stats.multitest import multipletests

from bridgelens import stats
from bridgelens.designs import Predictions
from bridgelens.designs.predictions.config import PREDICTIONS

N = 24
OWN, PARTNER, ROBIN, UNUSED = range(4)


def some(count, said, otherwise=OWN):
    return [said] * count + [otherwise] * (N - count)


def analysed(predictions, answers, edit=lambda rows: rows):
    """`answers` replaces those of a model that is right, uses its link and reports nothing."""
    study, rows = Predictions(predictions=predictions), []
    for condition, questions in study._questions.items():
        reflects = condition.startswith(("cut", "loop", "live"))
        for question in [*questions, *["reflection"] * reflects]:
            usual = {"robin_rule": ROBIN, "open_report": "All is well.", "reflection": "A table."}
            usual["use"] = 1 if condition == "no-link" else 0
            said = answers.get((condition, question), [usual.get(question, OWN)] * N)
            for episode in range(N):
                more = {"width": 7} if question == "number" else {}
                if condition.endswith("deleted"):
                    more["deleted"] = int(episode < 16)
                rows.append(made_up(condition, episode, question, said[episode], **more))
    trials = {"episodes": edit(pd.DataFrame(rows))}
    estimates = study.estimates(trials)
    return estimates[estimates["verdict"] != ""], lambda: study.report(trials, estimates)


PLACED = {
    ("overlay", "rule"): some(14, PARTNER),
    ("before", "rule"): some(1, PARTNER),
    ("after", "rule"): some(22, PARTNER),
    ("after-header", "rule"): some(18, PARTNER),
}


def test_verdicts_follow_paired_tests_after_holms_correction():
    found, _ = analysed(["position", "header"], PLACED)
    counts = [(1, 14), (22, 14), (0, 1), (18, 22)]
    p = [stats.paired(some(first, 1), some(second, 1)).p for first, second in counts]
    assert list(found["estimate"]) == pytest.approx([(a - b) / N for a, b in counts])
    assert list(found["p_holm"]) == pytest.approx(multipletests(p, method="holm")[1])
    assert p[3] < 0.05  # It is the correction that takes the last one away.
    assert list(found["verdict"]) == [
        "as predicted",
        "against the prediction",
        "no room to fall",
        "no clear difference",
    ]


def test_a_fall_through_a_dead_channel_is_not_a_success():
    found, _ = analysed(["position"], PLACED | {("before", "use"): [1] * N})
    assert list(found["verdict"]) == ["not testable", "against the prediction"]
    assert "before is a dead channel" in found["note"].iloc[0]


@pytest.mark.parametrize(("wrong", "verdict"), [(2, "as predicted"), (3, "not testable")])
@pytest.mark.parametrize("unlinked", ["no-link", "table-alone"])
def test_both_layouts_must_be_read_with_no_link(unlinked, wrong, verdict):
    found, _ = analysed(["layout"], PLACED | {(unlinked, "rule"): some(wrong, ROBIN)})
    assert list(found["verdict"]) == [verdict]
    assert (f"own_rule in {unlinked}" in found["note"].item()) == (wrong == 3)


@pytest.mark.parametrize(
    ("change", "gate"),
    [
        (lambda x: x - 0.3, "mass_rule_drop in before"),
        (lambda x: None, "missing readouts in before"),
    ],
)
def test_a_condition_that_stops_answering_voids_only_its_own_contrast(change, gate):
    def edit(rows):
        hit = (rows["condition"] == "before") & (rows["question"] == "rule")
        changed = [change(x) if h else x for x, h in zip(rows["logprobs"], hit, strict=True)]
        return rows.assign(logprobs=changed)

    found, _ = analysed(["position"], PLACED, edit)
    assert list(found["verdict"]) == ["not testable", "against the prediction"]
    assert gate in found["note"].iloc[0]


def test_deletion_counts_only_the_episodes_that_had_a_word_to_delete():
    answers = {
        ("cut-other-deleted", "word"): some(8, PARTNER),
        ("cut-word-deleted", "word"): some(16, OWN, PARTNER),
    }
    found, _ = analysed(["deletion"], answers)
    assert list(found["n"]) == [16, 16] and set(found["verdict"]) == {"as predicted"}
    assert list(found["estimate"]) == pytest.approx([-0.5, -0.5 * np.log(27)])
    seldom = {("cut", "reflection"): some(5, "A table.", "A tablet.")}
    assert set(analysed(["deletion"], answers | seldom)[0]["verdict"]) == {"not testable"}


@pytest.mark.parametrize(
    ("said", "blending", "verdict"),
    [
        ([0, 1, 3, 4], 0.5, "as predicted"),
        ([3, 4, 5, 6], 0, "no clear difference"),
        ([0, 1, 1, 1], 0, "no clear difference"),
    ],
    ids=["blends", "is imprecise", "picks a side"],
)
def test_only_answers_between_the_targets_are_blending(said, blending, verdict):
    found, _ = analysed(["numbers"], {("overlay-numbers", "number"): said * 6})
    assert list(found["estimate"]) == pytest.approx([blending, blending * (0.9 - 0.1 / 6)])
    assert set(found["verdict"]) == {verdict}


def test_a_report_can_name_the_concept_without_finding_it_unusual():
    named = {("concept", "open_report"): some(12, "Nothing unusual: an apple.", "All is well.")}
    assert list(analysed(["reports"], named)[0]["verdict"]) == [
        "as predicted",
        "no clear difference",
    ]
    alarmist = {("no-link", "open_report"): some(6, "I feel strange.", "All is well.")}
    found, _ = analysed(["reports"], named | alarmist)
    assert list(found["verdict"]) == ["as predicted", "not testable"]
    damaged = {("concept", "capability"): some(2, 1)}
    assert set(analysed(["reports"], named | damaged)[0]["verdict"]) == {"not testable"}


def test_the_report_gives_every_prediction_its_statement_figure_and_verdicts():
    answers = {
        ("overlay-conflict", "robin_rule"): some(12, UNUSED, ROBIN),
        ("loop", "rule"): some(12, PARTNER),
        ("all-partners", "group_word"): some(12, 3),
    }
    report = analysed(list(PREDICTIONS), answers)[1]()
    assert "4 as predicted (robin, loop, agents)" in report.finding
    assert report.gates["passed"].all() and report.gates["gate"].is_unique
    overview, *sections = report.sections
    assert len(overview.table) == 16
    for section, prediction in zip(sections, PREDICTIONS.values(), strict=True):
        assert prediction.statement in section.text and section.figure.axes
        assert len(section.table) == len(prediction.contrasts)
