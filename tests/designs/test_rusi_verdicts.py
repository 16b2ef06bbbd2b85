"""The R/U/S/I evaluation's verdict rule."""

import numpy as np
import pytest
import scipy.stats
from features import extended
from statsmodels.stats.multitest import multipletests

from bridgelens import stats
from bridgelens.designs.analysis.effects import Effect, Fit
from bridgelens.designs.rusi import integration
from bridgelens.designs.rusi.cells import judged
from bridgelens.designs.rusi.paired import Paired
from bridgelens.designs.rusi.verdicts import Evidence, judge


def contrast(mean, n=40, **options):
    """Values with exactly this mean, and a standard error of 0.1 / sqrt(n)."""
    values = scipy.stats.zscore(scipy.stats.norm.ppf((np.arange(n) + 0.5) / n))
    return Effect(f"c{mean}", mean + 0.1 * values, 0.1, **options)


def verdict(*contrasts, gates=True, **options):
    return judge({("f", "U"): Evidence("", contrasts, **options)}, 0.05, gates)["f", "U"]


@pytest.mark.parametrize("z", [-2, -0.5, 1, 2])
def test_p_values_are_one_sided_against_the_smallest_effect(z):
    expected = scipy.stats.norm.sf(z), scipy.stats.norm.cdf(z)
    assert contrast(0.1 + z * 0.1 / 4000**0.5, 4000).p == pytest.approx(expected, abs=0.003)


def test_verdicts_follow_holm_across_all_cells_but_those_by_definition():
    means = [0.2, 0.152, 0.149, 0.136, 0.1, 0.064, 0.049, 0.0]
    cells = {(f"f{mean}", "R"): Evidence("", [contrast(mean)]) for mean in means}
    raw = np.array([*(cell.contrasts[0].p for cell in cells.values()), (1, 1)])
    cells["lacking", "U"] = Evidence("", settled=("not testable", ""))
    cells["self", "S"] = Evidence("", settled=("by definition", ""))
    found = list(judge(cells, 0.05, True).values())[: len(means)]

    (above, p_above), (below, p_below) = (multipletests(p, 0.05, "holm")[:2] for p in raw.T)
    assert [v.p for v in found] == pytest.approx(np.column_stack([p_above, p_below])[:-1])
    expected = np.select([above, below], ["supported", "undermined"], "not established")[:-1]
    assert [v.verdict for v in found] == expected.tolist()
    assert len(set(expected)) == 3 and ((raw[:-1].min(axis=1) < 0.05) > (above | below)[:-1]).any()


@pytest.mark.parametrize(
    ("effects", "premise", "expected"),
    [
        ([0.3, 0.2], None, "supported"),
        ([0.3, 0.11], None, "not established"),
        ([0.3, 0.05], None, "undermined"),
        ([0.068], None, "undermined"),
        ([0.3, 0.3, 0.068], None, "not established"),
        ([0.3], 0.2, "supported"),
        ([0.0], 0.2, "undermined"),
        ([0.3], 0.0, "not established"),
        ([0.0], 0.0, "not established"),
    ],
)
def test_support_takes_every_contrast_and_any_verdict_takes_the_premise(effects, premise, expected):
    premises = [] if premise is None else [contrast(premise, premise=True)]
    found = verdict(*premises, *map(contrast, effects))
    assert found.verdict == expected
    assert found.effect.estimate == pytest.approx(min(effects))
    assert ("premise" in found.reason) == (premise == 0)


def test_a_cell_that_may_be_due_more_contrasts_can_be_undermined_but_not_supported():
    found = [verdict(contrast(mean), pending="a gate is open").verdict for mean in (0.3, 0)]
    assert found == ["not established", "undermined"]


@pytest.mark.parametrize(("n", "expected"), [(8, "not established"), (9, "supported")])
def test_fewer_than_nine_cases_cannot_decide_a_cell_among_seventeen(n, expected):
    cells = {(str(k), "R"): Evidence("", [Effect("c", np.ones(n), 0.1)]) for k in range(17)}
    assert {found.verdict for found in judge(cells, 0.05, True).values()} == {expected}


@pytest.mark.parametrize(
    ("right", "expected"),
    [(44, "supported"), (43, "not established"), (33, "not established"), (32, "not testable")],
)
def test_a_baseline_bars_a_cell_if_clearly_under_eighty_percent_and_leaves_it_open_if_close(
    right, expected
):
    interval = scipy.stats.binomtest(right, 48).proportion_ci()
    assert (interval.low > 0.8, interval.high < 0.8) == (right == 44, right == 32)
    baseline = stats.rate(np.arange(48) < right)
    gated, ungated = (verdict(contrast(0.3), baseline=baseline, gates=on) for on in (True, False))
    assert gated.verdict == expected
    assert ("too close" in gated.reason) == (expected == "not established")
    assert ungated.verdict == "supported" and ("without gates" in ungated.reason) == (right < 44)


def test_shared_templates_and_a_probes_fit_each_widen_a_test():
    values = 0.14 + np.repeat(np.linspace(-0.1, 0.1, 8), 12) + np.tile([-0.01, 0.01], 48)
    options = [{}, {"clusters": np.arange(96) // 12}, {"fit": Fit(0.04**2, 8)}]
    found = [verdict(Effect("c", values, 0.1, **more)).verdict for more in options]
    assert found == ["supported", "not established", "not established"]


@pytest.mark.parametrize(
    ("read", "expected"), [(0.3, "supported"), (0.1, "not established"), (0.0, "not testable")]
)
def test_a_cell_is_barred_by_the_one_that_it_needs(read, expected):
    cells = {
        ("f", "R"): Evidence("", [contrast(read)]),
        ("f", "U"): Evidence("", [contrast(0.3)], needs=("f", "R")),
    }
    assert judge(cells, 0.05, True)["f", "U"].verdict == expected
    assert judge(cells, 0.05, False)["f", "U"].verdict == "supported"


def test_integration_is_told_of_a_feature_that_passes_only_once_its_own_p_counts(monkeypatch):
    told = []

    def cell(study, trials, verdicts):
        told.append(verdicts["sameness", "R"].verdict)
        return Evidence("", [contrast(0.3)])

    marginal = contrast(0.132)
    assert 0.025 < marginal.p[0] < 0.05
    monkeypatch.setattr(Paired, "cells", lambda *_: {"R": Evidence("", [marginal])})
    monkeypatch.setattr(integration, "cell", cell)
    assert judged(extended(), {})["sameness", "R"][1].verdict == told[-1] == "supported"
