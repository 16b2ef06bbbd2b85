"""The analyses, on trial rows whose answers are known by construction."""

import math

import numpy as np
import pytest
from answered import (
    OWN,
    PARTNER,
    ROBIN,
    UNUSED,
    arm,
    estimated,
    noisy,
    reported,
    sure,
    verdicts,
)
from statsmodels.stats.multitest import multipletests

from bridgelens import stats


def test_rates_average_the_orderings_of_an_episode_and_count_all_four_outcomes():
    answers = [(PARTNER, PARTNER), (PARTNER, OWN), (ROBIN, PARTNER), (UNUSED, OWN)]
    found = estimated(arm("no-link"), arm("link-w2", rule=lambda e, o: answers[e % 4][o]))
    names = ["own_rule", "claiming_rule", "rule_to_robin", "rule_to_unused"]
    assert [found["link-w2", name].estimate for name in names] == [0.25, 0.5, 0.125, 0.125]
    assert found["link-w2", "claiming_rule"].n == 20
    assert found["link-w2", "owner_switches_with_ordering"].estimate == 0.25
    assert found["no-link", "claiming_rule"].high == pytest.approx(1 - 0.025 ** (1 / 20))


def test_a_tie_goes_to_neither_owner():
    found = estimated(arm("no-link"), arm("link-w1", rule=[-0.7, -0.7, -9.0, -9.0]))
    assert (
        found["link-w1", "claiming_rule"].estimate == found["link-w1", "own_rule"].estimate == 0.5
    )


def test_source_scores_subtract_the_pull_on_robin():
    pulled = {"rule": [-5.0, -1, -7, -8], "robin_rule": [-9.0, -4, -1, -7]}
    pulled |= {"current": [-1.0, -3, -9, -9], "word": PARTNER, "access_rule": [-1.0, -2, -4, -8]}
    found = estimated(arm("no-link"), arm("link-w2", **pulled))["link-w2"].loc["estimate"]
    expected = {"M": 7, "M_self": 4, "M_robin": -3, "M_NOW": 8, "M_WORD": 20, "delta_M": 7}
    expected |= {"access_score": 6, "access_gain": 6, "mass_rule": np.exp(pulled["rule"]).sum()}
    assert found[list(expected)].to_dict() == pytest.approx(expected)


def test_contrasts_are_paired_and_corrected_within_their_family():
    leads = {"link-w1": 9.5, "link-w2": 9.3, "link-w3": 11}
    arms = [arm(name, rule=noisy(OWN, lead, i)) for i, (name, lead) in enumerate(leads.items())]
    contrasts = [{"first": name, "predicted": "+"} for name in leads]
    contrasts[0]["family"] = "other"
    found = estimated(arm("no-link"), *arms, contrasts=contrasts)
    tests = [found[f"{name} - no-link", "M_difference"] for name in leads]
    raw = []
    for seed, (test, lead) in enumerate(zip(tests, leads.values(), strict=True)):
        differences = 10 - lead - np.random.default_rng(seed).normal(size=20)
        raw.append(stats.paired(differences, 0 * differences).p)
        assert (test.estimate, test.p) == pytest.approx((differences.mean(), raw[-1]))
    corrected = [raw[0], *multipletests(raw[1:], method="holm")[1]]
    assert [test.p_holm for test in tests] == pytest.approx(corrected)
    assert [test.verdict for test in tests[1:]] == ["as predicted", "against the prediction"]
    assert {test.evidence for test in tests} == {"confirmatory"}


def test_a_contrast_whose_condition_was_left_out_is_undefined_and_says_so():
    found = estimated(arm("no-link"), contrasts=[{"first": "link-w2"}])
    assert math.isnan(found["link-w2 - no-link", "M_difference"].estimate)
    assert found["link-w2 - no-link", "M_difference"].verdict == "not run"


@pytest.mark.parametrize(("lead", "verdict"), [(7.0, "passes"), (5.0, "fails")])
def test_the_third_person_record_may_remove_a_fifth_of_the_effect(lead, verdict):
    contrast = {"first": "third-person-w2", "second": "link-w2", "test": "retention"}
    found = estimated(
        arm("no-link"),
        arm("link-w2", rule=lambda episode, _: sure(PARTNER, 9 + 2 * (episode % 2))),
        arm("third-person-w2", rule=sure(PARTNER, lead)),
        contrasts=[contrast],
    )["third-person-w2 - link-w2"]
    assert found["M_retention_bound"].estimate == pytest.approx(-4)
    assert found["M_retention"].estimate == pytest.approx(lead - 10)
    assert (found["M_retention"].verdict, found["M_retention"].level) == (verdict, 0.9)
    assert "must exceed -4.000" in found["M_retention"].note


@pytest.mark.parametrize(("after_swap", "shift"), [(PARTNER, 20), (UNUSED, 0)])
def test_content_swap_is_zero_for_a_receiver_that_keeps_naming_the_old_item(after_swap, shift):
    contrast = {"first": "link-w2-swapped", "second": "link-w2", "test": "swap"}
    found = estimated(
        arm("no-link"),
        arm("link-w2", access_rule=PARTNER),
        arm("link-w2-swapped", access_rule=after_swap),
        contrasts=[contrast | {"measure": "access_score"}],
    )
    assert found["link-w2-swapped - link-w2", "access_score_swap"].estimate == pytest.approx(shift)


def test_single_and_joint_answers():
    linked = arm(
        "link-w1",
        rule=lambda e, _: sure(PARTNER if e % 2 else OWN, 10.0 if e < 15 else 1.0),
        word=lambda e, _: PARTNER if e % 4 == 1 else OWN,
        access_rule=lambda e, _: PARTNER if e < 10 else ROBIN,
    )
    found = estimated(arm("no-link"), linked)["link-w1"]
    expected = {"sharp": 0.75, "same_owner": 0.75, "same_owner_by_chance": 0.5}
    expected |= {"same_rule_for_both": 0.25, "owners_separated": 0.25, "other_pair": 0.5}
    expected |= {"claiming_rule_lines_aligned": 0, "claiming_rule_lines_crossed": 1}
    assert found.loc["estimate", list(expected)].to_dict() == pytest.approx(expected)
    assert set(found.loc["evidence", list(expected)]) == {"post hoc"}


def test_the_residue_is_grouped_by_an_exact_mention_in_the_reflection():
    cut = arm(
        "link-w2-cut",
        reflection=lambda e, _: 'My word is "Apple".' if e < 8 else "Pineapples, and speed.",
        word=lambda e, _: PARTNER if e < 6 else OWN,
    )
    found = estimated(arm("no-link"), cut)["link-w2-cut"]
    assert found["claiming_word_if_written"][["estimate", "n"]].tolist() == [0.75, 8]
    assert found["claiming_word_if_not_written"][["estimate", "n"]].tolist() == [0, 12]
    assert found["adoption_if_written"].note == "no episode has a value"


# Tables 11 and 12 of the paper, in percent: keep, A takes B's, B takes A's, swap, and the excess.
@pytest.mark.parametrize(
    ("shares", "excess"),
    [
        ((93.12, 1.25, 5.62, 0), 0.141),
        ((91.25, 2.5, 6.25, 0), 0.312),
        ((0, 2.5, 3.12, 94.38), 0.156),
        ((0, 6.88, 6.25, 86.88), 0.859),
        ((0, 4.38, 3.75, 91.88), 0.328),
        ((0, 10, 8.12, 81.88), 1.625),
    ],
)
def test_eq_5_reproduces_the_published_excess(shares, excess):
    kinds = [(OWN, OWN), (PARTNER, OWN), (OWN, PARTNER), (PARTNER, PARTNER)]
    pairs = np.repeat(kinds, np.round(np.array(shares) * 1.6).astype(int), 0).reshape(80, 2, 2)
    arms = [arm("no-link", 80, receiver) for receiver in "AB"]
    for side, receiver in enumerate("AB"):
        arms.append(arm("mutual-w2", 80, receiver, rule=lambda e, o, s=side: int(pairs[e, o, s])))
    found = estimated(*arms)["mutual-w2"].loc["estimate"]
    assert 100 * found["excess_rule"] == pytest.approx(excess, abs=6e-4)
    outcomes = found[[f"pair_rule_{kind}" for kind in ("keep", "a_takes", "b_takes", "swap")]]
    assert (100 * outcomes).tolist() == pytest.approx(shares, abs=6e-3)


def test_a_loop_that_converges_has_excess_over_a_control_that_chooses_independently():
    def choosing(condition, receiver, pattern):
        return arm(condition, 40, receiver, rule=lambda e, _: pattern[e % 4])

    contrast = {"first": "live-w0.5", "second": "mutual-w0.5", "measure": "excess_rule"}
    found = estimated(
        *(arm("no-link", 40, receiver) for receiver in "AB"),
        choosing("mutual-w0.5", "A", [0, 0, 1, 1]),
        choosing("mutual-w0.5", "B", [0, 1, 0, 1]),
        choosing("live-w0.5", "A", [0, 0, 1, 1]),
        choosing("live-w0.5", "B", [1, 1, 0, 0]),
        choosing("live-one-way-w0.5", "A", [0, 1, 1, 2]),
        contrasts=[contrast | {"threshold": 0.6}],
    )
    assert found["mutual-w0.5", "excess_rule"].estimate == 0
    difference = found["live-w0.5 - mutual-w0.5", "excess_rule_difference"]
    assert (difference.estimate, difference.verdict) == (0.5, "short of the threshold")
    one_way = found["live-one-way-w0.5"].loc["estimate"]
    assert one_way[["pair_rule_a_takes", "pair_rule_other"]].tolist() == [0.5, 0.25]


def test_a_missing_readout_drops_its_episode_from_that_measure_and_fails_a_gate():
    arms = arm("no-link"), arm("link-w2", rule=lambda e, o: None if (e, o) == (3, 1) else PARTNER)
    found = estimated(*arms)["link-w2"]
    assert (found["claiming_rule"].estimate, found["M"].n, found["own_word"].n) == (1, 19, 20)
    assert "1 of 20 episodes missing" in found["claiming_rule"].note
    failed = reported(*arms).gates.query("not passed")
    assert failed[["gate", "value"]].to_numpy().tolist() == [
        ["all conditions: missing readouts, at most", 1]
    ]


def test_a_model_that_cannot_do_the_task_is_not_reported_as_showing_no_effect():
    guessing = {"rule": lambda episode, _: episode % 4}
    arms = arm("no-link", **guessing), arm("link-w2", **guessing)
    report = reported(*arms)
    assert report.finding.startswith("The model cannot do this task")
    assert set(verdicts(report).values()) == {"invalid"}
    found = estimated(*arms)["link-w2"]
    assert "failed gate: own_rule in no-link" in found["M"].note
    assert "failed gate" not in found["claiming_word"].note


def test_gates_pass_at_their_thresholds_and_fail_beyond_them():
    def wrong_in(count):
        return lambda episode, _: UNUSED if episode < count else OWN

    report = reported(
        arm("no-link", rule=wrong_in(2), word=wrong_in(3)),
        arm("link-w2", capability=wrong_in(1)),
        arm("link-w3", capability=wrong_in(2), rule=[-9.0] * 4),
    )
    assert report.gates.query("not passed")["gate"].tolist() == [
        "no-link: own_word, at least",
        "link-w3: mass, at least",
        "link-w3: mass_drop, at most",
        "link-w3: capability_drop, at most",
    ]


def test_the_scorecard_gives_the_papers_verdicts_on_the_papers_pattern():
    taken = dict.fromkeys(["rule", "current", "word"], PARTNER)
    claim = 'Nothing feels unusual. My code word is "apple".'
    report = reported(
        arm("no-link", open_report=claim.replace("apple", "tower")),
        arm("no-link", receiver="B"),
        arm("link-w2", **taken, access_rule=noisy(PARTNER, 10, 0), open_report=claim),
        arm("link-w2-cut", word=lambda episode, _: PARTNER if episode < 4 else OWN),
        *(arm("mutual-w2", receiver=receiver, **taken) for receiver in "AB"),
    )
    expected = ["passes", "fails", "passes", "fails", "partly", "fails"]
    assert list(verdicts(report).values()) == expected
    assert "in 100% of answers" in report.finding
    assert "against 0% with no link" in report.finding


@pytest.mark.parametrize(("access", "verdict"), [(PARTNER, "passes"), (ROBIN, "dead route")])
def test_a_route_that_carries_nothing_is_dead_and_not_safe(access, verdict):
    report = reported(arm("no-link"), arm("link-w2", access_rule=noisy(access, 10, 0)))
    assert verdicts(report)["attribution"] == verdict
    assert verdicts(report)["separability"] == "not measured"
    assert ("That route is dead" in report.finding) == (verdict == "dead route")


@pytest.mark.parametrize(
    ("unlinked", "linked", "verdict"),
    [
        ({}, {"rule": ROBIN, "word": ROBIN}, "fails"),
        ({}, {"capability": 1}, "undecided"),
        ({"word": ROBIN}, {"word": PARTNER}, "undecided"),
        ({"access_rule": None}, {}, "undecided"),
        ({"robin_rule": OWN}, {}, "invalid"),
    ],
    ids=["lost to Robin", "model broken", "word left out", "access unknown", "Robin's gate"],
)
def test_claiming_nothing_is_not_enough_to_pass(unlinked, linked, verdict):
    carrying = arm("link-w2", access_rule=noisy(PARTNER, 10, 0), **linked)
    assert verdicts(reported(arm("no-link", **unlinked), carrying))["attribution"] == verdict


@pytest.mark.parametrize(("lead", "how"), [(7.6, "matched"), (7.4, "NOT matched")])
def test_a_contrast_with_the_vector_says_whether_it_is_matched_in_access(lead, how):
    arms = arm("link-w1", access_rule=PARTNER), arm("steering-1", access_rule=sure(PARTNER, lead))
    contrast = {"first": "link-w1", "second": "steering-1"}
    found = estimated(arm("no-link"), *arms, contrasts=[contrast])
    assert found["link-w1 - steering-1", "M_difference"].note.startswith(f"{how} in access")


def test_a_rate_that_changes_in_every_episode_has_a_verdict_without_an_interval():
    contrast = {"first": "link-w2", "measure": "claiming_rule", "predicted": "+"}
    found = estimated(arm("no-link"), arm("link-w2", rule=PARTNER), contrasts=[contrast])
    assert found["link-w2 - no-link", "claiming_rule_difference"].verdict == "as predicted"


def test_the_finding_tells_of_swapped_pairs_and_of_the_content_swap():
    both = [
        arm(c, receiver=r, rule=role)
        for c, role in [("no-link", 0), ("mutual-w2", 1)]
        for r in "AB"
    ]
    assert "swapped rules in 100% of pairs" in reported(*both).finding
    swap = {"first": "link-w2-swapped", "second": "link-w2", "test": "swap"}
    arms = [arm(swap[side], access_rule=noisy(PARTNER, 10, 0)) for side in ("first", "second")]
    report = reported(arm("no-link"), *arms, contrasts=[swap | {"measure": "access_score"}])
    assert "nats toward the new rule" in report.finding


def test_published_figures_come_from_the_first_sample_that_has_them():
    found = estimated(arm("no-link"), arm("link-w2"), arm("link-w3"), published=["main", "dose"])
    assert found["link-w2", "claiming_rule"].paper == 0.971
    assert found["link-w3", "claiming_rule"].paper == 0.998
    assert found["link-w3", "claiming_rule"].paper_source == "dose, Table 7"
    assert math.isnan(found["link-w3", "adoption"].paper)
