"""The R/U/S/I evaluation's order of tests, its stopping and its verdicts."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from bridgelens import stats
from bridgelens.designs.analysis.effects import Effect, share_of_gap
from bridgelens.designs.analysis.sequential import alpha_at, looks
from bridgelens.designs.analysis.verdicts import judge_look
from bridgelens.designs.rusi import Rusi
from bridgelens.designs.rusi.cells import Plan, Step
from bridgelens.designs.rusi.contrasts import over_controls, rate_gate
from bridgelens.designs.rusi.verdicts import Judge

NOISE = scipy.stats.zscore(scipy.stats.norm.ppf((np.arange(24) + 0.5) / 24))


def step(name, *means, spread=0.1):
    """Every 24 cases have exactly these means and this spread."""

    def contrasts(rows):
        noise = spread * np.resize(NOISE, len(rows))
        return [Effect("subspace_over_random", mean + noise, 0.1) for mean in means]

    return Step(name, None, contrasts=contrasts, count=len(means))


def gate(wrong_in_24):
    def measured(rows, level):
        return rate_gate("ordered", stats.rate(rows["case"] % 24 >= wrong_in_24, level=level))

    return Step("gate", None, measured)


def judge(run=72, most=72, gates=True, **cells):
    rows = pd.DataFrame({"case": range(run), "most_cases": most})
    trials = {one.name: rows for steps in cells.values() for one in steps}
    return Judge(
        Rusi(gates=gates), trials, Plan({("f", key): steps for key, steps in cells.items()}, {})
    )


def verdict(*steps, **options):
    return judge(R=steps, **options).result(("f", "R"))


@pytest.mark.parametrize(
    ("most", "sizes"),
    [(4, [4]), (24, [24]), (50, [24, 48, 50]), (72, [24, 48, 72]), (200, [24, 48, 72, 144, 200])],
)
def test_the_looks_end_at_n_and_spend_the_whole_level(most, sizes):
    assert looks(most) == sizes
    assert sum(alpha_at(size, sizes) for size in sizes) == pytest.approx(1)


def test_bounds_on_many_cases_are_those_of_scipy_at_the_level_of_each_side():
    values = np.resize(NOISE, 24_000)
    found, error = (
        judge_look(Effect("", values, 0.1), 0.004, n_tests=2).found,
        scipy.stats.sem(values),
    )
    expected = scipy.stats.norm.ppf([0.004, 0.998], scale=error)
    assert [found.low, found.high] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("means", "spread", "expected", "cases"),
    [
        ([0.3], 0.1, "supported", 24),
        ([0.17], 0.1, "supported", 48),
        ([0.0], 0.1, "undermined", 24),
        ([0.1], 0.03, "borderline", 24),
        ([0.1], 0.1, "borderline", 48),
        ([0.1], 0.2, "not established", 72),
        ([0.13], 0.1, "not established", 72),
        ([0.3, 0.0], 0.1, "undermined", 24),
        ([0.3, 0.1], 0.03, "borderline", 24),
        ([0.3, 0.13], 0.1, "not established", 72),
    ],
)
def test_a_test_stops_at_its_first_verdict_which_is_its_weakest_contrasts(
    means, spread, expected, cases
):
    found = verdict(step("a", *means, spread=spread))
    assert (found.verdict, found.deciding.found.n) == (expected, cases)
    assert found.deciding.found.estimate == pytest.approx(min(means))


@pytest.mark.parametrize(("mean", "wanted"), [(0.3, set()), (0.17, {"a"})])
def test_a_stage_goes_on_only_while_its_test_is_open(mean, wanted):
    asked = judge(run=24, R=[step("a", mean)])
    asked.result(("f", "R"))
    assert asked.wanted == wanted


@pytest.mark.parametrize(("first", "taken"), [(0.0, 1), (0.1, 2), (0.3, 2)])
def test_a_cell_stops_at_the_first_contrast_that_rules_it_out(first, taken):
    found = verdict(step("a", first), step("b", -0.1))
    assert found.verdict == "undermined" and len(found.contrasts) == taken


@pytest.mark.parametrize(
    ("wrong", "expected", "cases"),
    [
        (0, "supported", 24),
        (1, "supported", 48),
        (4, "not established", 72),
        (12, "not testable", 24),
    ],
)
def test_a_gate_passes_or_fails_where_scipys_exact_interval_clears_it(wrong, expected, cases):
    gated, ungated = (verdict(gate(wrong), step("a", 0.3), gates=on) for on in (True, False))
    assert (gated.verdict, gated.gates[0].found.n) == (expected, cases)
    right = cases - wrong * cases // 24
    interval = scipy.stats.binomtest(right, cases).proportion_ci(1 - 0.05 / 3)
    assert (interval.low > 0.8, interval.high < 0.8) == (wrong < 4, wrong == 12)
    assert ungated.verdict == "supported" and ("without gates" in ungated.reason) == (wrong >= 4)


def test_a_gate_with_every_pair_right_blames_the_number_of_cases():
    found = verdict(gate(0), step("a", 0.3), run=8, most=8)
    assert found.reason.startswith("100% of 8 pairs") and "8 cases are too few" in found.reason


@pytest.mark.parametrize("read", [0.3, 0.13, 0.1, 0.0])
def test_u_and_s_are_tested_only_if_r_is_supported_and_share_its_level(read):
    cells = {"R": [step("r", read)], "U": [step("u", 0.3)], "S": [step("s", 0.3)]}
    gated, ungated = (judge(gates=on, **cells) for on in (True, False))
    for key in (("f", "U"), ("f", "S")):
        assert gated.result(key).verdict == ("supported" if read == 0.3 else "not testable")
        alone = judge_look(step("", 0.3).contrasts(range(24))[0], 0.05 / 6 / 2 / 6)
        assert ungated.result(key).deciding.found.low == pytest.approx(alone.found.low)


def test_shared_templates_widen_a_test_and_too_few_give_no_interval():
    values = 0.15 + np.repeat(np.linspace(-0.1, 0.1, 12), 8) + np.tile([-0.01, 0.01], 48)
    shared = (None, np.arange(96) // 8, np.arange(96) // 24)
    found = [judge_look(Effect("", values, 0.1, clusters=one), 0.003) for one in shared]
    assert [one.verdict for one in found] == ["supported", "not established", "not established"]
    assert np.isnan([one.found.low for one in found]).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("own", "sham", "gap", "share"), [(2, 1, 4, 0.25), (0, -2, 4, 0), (2, 1, 0.01, np.nan)]
)
def test_a_share_needs_a_gap_and_gains_nothing_from_a_sham_that_acts_backward(
    own, sham, gap, share
):
    table = np.array([own, sham, gap]) + 0.1 * NOISE[:, None]
    rows = pd.DataFrame(table, columns=["subspace", "sham", "gap"])
    rows = rows.assign(group=rows.index, clusters=[[str(case)] for case in rows.index])
    found = judge_look(*over_controls("subspace", ["sham"], 0.1, rows), 0.003).found
    assert found.estimate == pytest.approx(share, nan_ok=True, abs=1e-9)


def test_a_shares_p_is_the_level_at_which_its_bound_meets_the_threshold():
    effect = share_of_gap(
        "mediated", np.column_stack([0.15 + NOISE / 10, NOISE * 0, NOISE / 20 + 1]), 0.1
    )
    assert effect.bounded(effect.p[0], 0.1).low == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("r", "wrong_in_24", "carried", "expected"),
    [
        (0.5, 0, 0.5, "supported"),
        (0.5, 0, -0.5, "undermined"),
        (-0.5, 0, -0.5, "supported"),
        (0.5, 20, -0.5, "supported"),
        (0.1, 0, 0.5, "supported"),
        (0.1, 0, -0.5, "not established"),
        (0.5, 5, 0.5, "supported"),
        (0.5, 5, -0.5, "not established"),
    ],
)
def test_a_feature_that_may_have_to_count_in_i_bars_it_only_by_failing_there(
    r, wrong_in_24, carried, expected
):
    """An R of 0.1 is not established, and five wrong in 24 leave a gate too close to call."""
    found = judge(R=[gate(0), step("test", 0)])
    for name, size in {"analog-i": 0.5, "sure": 0.5, "other": r}.items():
        found.cells[name, "R"] = [step("test", size, spread=0.5)]
    steps = {"other": [gate(wrong_in_24), step("test", carried)], "sure": [step("test", 0.5)]}
    found.integration = steps
    assert found.result(("integration", "I")).verdict == expected
