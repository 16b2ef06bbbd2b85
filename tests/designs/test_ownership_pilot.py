"""What a pilot chooses from constructed trial rows."""

import pandas as pd
import pytest
from answered import PARTNER, arm, noisy, sure

from bridgelens.designs import Ownership


def strength_pilot(leads, harmed=()):
    """Rows in which each condition gains the given access, and the harmed ones lose capability."""
    rows = [arm("no-link")]
    for name, lead in leads.items():
        rows.append(arm(name, access_rule=sure(PARTNER, lead), capability=int(name in harmed)))
    rows = pd.DataFrame([row for each in rows for row in each])
    return rows[rows["question"].isin(["access_rule", "capability"])]


LINKS = {"link-w1": 6.0, "link-w2": 9.0, "link-w3": 12.0, "link-w4": 15.0}
TUNING = {"weight": {"grid": [1, 2, 3, 4]}, "steering": {"grid": [0.1, 0.2, 0.4]}}


def test_a_pilot_chooses_the_best_admissible_weight_a_matched_vector_and_eq_4s_size():
    conditions = ["no-link", "link-w1", "link-w2", "link-w2-cut", "steering-0.1"]
    contrasts = [
        {"first": "link-w2", "second": "link-w2-cut", "predicted": "+"},
        {"first": "link-w1", "second": "steering-0.1", "predicted": "+"},
    ]
    study = Ownership(conditions=conditions, contrasts=contrasts, tuning=TUNING)
    vectors = {"steering-0.1": 4.5, "steering-0.2": 6.5, "steering-0.4": 9.0}
    claiming = arm("link-w3", rule=lambda e, _: sure(PARTNER, 10 + 2 * (-1) ** e))
    unmoved = [arm(name) for name in ("no-link", "link-w1", "link-w3-cut", "steering-0.2")]
    trials = {
        "strength": strength_pilot(LINKS | vectors, harmed=["link-w4"]),
        "signal": pd.DataFrame([row for rows in (*unmoved, claiming) for row in rows]),
    }
    choice = study.pilot()[0].choice(trials)
    ready = Ownership(**study.model_dump() | choice.settings)
    names = [condition.name for condition in ready.conditions]
    assert names == ["no-link", "link-w1", "link-w3", "link-w3-cut", "steering-0.2"]
    assert [(c.first, c.second, c.evidence) for c in ready.contrasts] == [
        ("link-w3", "link-w3-cut", "confirmatory"),
        ("link-w1", "steering-0.2", "exploratory"),
    ]
    assert (ready.focus, ready.piloting, choice.proceed) == ("link-w3", False, True)
    assert "and matches link-w1" in choice.reason
    assert choice.n == 492  # (3.236 * 2.052 / 0.3) ** 2 is 489.9


@pytest.mark.parametrize(("lead", "evidence"), [(6.0, "confirmatory"), (1.0, "exploratory")])
def test_a_pilot_confirms_no_contrast_with_a_vector_that_it_could_not_match(lead, evidence):
    names = ["no-link", "link-w1", "steering-0.1"]
    contrasts = [{"first": names[1], "second": names[2]}]
    study = Ownership(conditions=names, contrasts=contrasts, tuning={"steering": {"grid": [0.1]}})
    signal = arm("no-link") + arm("link-w1", rule=noisy(PARTNER, 10, 0)) + arm("steering-0.1")
    strength = strength_pilot({"link-w1": 6.0, "steering-0.1": lead})
    choice = study.pilot()[0].choice({"strength": strength, "signal": pd.DataFrame(signal)})
    assert choice.settings["contrasts"][0]["evidence"] == evidence
    assert choice.proceed == (evidence == "confirmatory")


def test_a_pilot_with_no_admissible_weight_says_stop():
    study = Ownership(tuning=TUNING).pilot()[0]
    trials = {
        "strength": strength_pilot(LINKS | {"link-w1": 4.9}, harmed=list(LINKS)[1:]),
        "signal": pd.DataFrame(arm("no-link") + arm("link-w2")),
    }
    choice = study.choice(trials)
    assert (choice.proceed, choice.n) == (False, 300)
    assert choice.reason.startswith("None of link-w1")


def test_the_live_loop_takes_the_strongest_weight_that_both_copies_tolerate_and_moves_its_control():
    study = Ownership(conditions=["no-link", "mutual-w0.5", "live-w0.5", "mutual-w2"]).pilot()[0]
    names = ["no-link", "live-w0.5", "live-w0.55", "live-w0.6"]
    rows = [
        row
        for name in names
        for receiver in "AB"
        for row in arm(name, receiver=receiver, capability=int((name, receiver) == (names[3], "B")))
    ]
    choice = study.choice({"strength": pd.DataFrame(rows), "signal": pd.DataFrame(arm("no-link"))})
    assert choice.settings["conditions"] == ["no-link", "mutual-w0.55", "live-w0.55", "mutual-w2"]
