import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats.multitest import multipletests

from bridgelens import BridgelensError, stats


def test_the_interval_of_a_mean_agrees_with_scipy():
    values = np.random.default_rng(0).exponential(size=200)
    theirs = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=1)
    ours = stats.mean(values)
    assert (ours.estimate, ours.n) == (pytest.approx(values.mean()), 200)
    assert (ours.low, ours.high) == pytest.approx(theirs.confidence_interval, abs=0.01)


def test_intervals_of_a_contrast_on_300_episodes_cover_the_truth_95_percent_of_the_time():
    rng = np.random.default_rng(0)
    covered = 0
    for seed in range(2000):
        shared = rng.normal(0, 5, 300)
        first, second = shared + rng.gamma(4, 0.5, 300), shared + rng.normal(size=300)
        result = stats.paired(first, second, resamples=1000, seed=seed)
        covered += result.low <= 2 <= result.high
    assert 0.93 <= covered / 2000 <= 0.97


@pytest.mark.parametrize(("hits", "n"), [(0, 48), (48, 48), (0, 1), (1, 3)])
def test_a_rate_that_cannot_be_bootstrapped_gets_the_exact_interval(hits, n):
    result = stats.rate([1] * hits + [0] * (n - hits), level=0.9)
    exact = scipy.stats.binomtest(hits, n).proportion_ci(0.9)
    assert (result.low, result.high) == pytest.approx(exact)
    assert result.note == "exact interval"


@pytest.mark.parametrize("values", [[1.0], [1.0, 2.0, 4.0], [0.1] * 50])
def test_too_little_data_gives_no_interval_and_says_why(values):
    result = stats.mean(values)
    assert result.estimate == pytest.approx(np.mean(values))
    assert np.isnan([result.low, result.high]).all()
    assert "no interval" in result.note


def test_missing_episodes_are_left_out_and_counted():
    result = stats.rate([0, 0, np.nan, 0, 0, np.inf])
    assert (result.estimate, result.n) == (0, 4)
    assert result.note == "2 of 6 episodes missing; exact interval"
    assert np.isnan(stats.mean([np.nan]).estimate)
    assert stats.rate([]).n == 0


def test_a_paired_test_agrees_with_scipy():
    first, second = np.random.default_rng(0).normal([[0.4], [0]], size=(2, 30))
    assert stats.paired(first, second).p == pytest.approx(scipy.stats.ttest_rel(first, second)[1])


def test_a_constant_difference_gets_the_sign_test():
    assert stats.paired([1] * 6, [0] * 6).p == pytest.approx(scipy.stats.binomtest(6, 6).pvalue)
    assert stats.paired([1] * 6, [1] * 6).p == 1


def test_a_ratio_resamples_both_of_its_means_together():
    below = np.random.default_rng(0).uniform(1, 9, 100)
    above = below / 2 + np.random.default_rng(1).normal(0, 0.01, 100)
    result = stats.bootstrap(np.c_[above, below], lambda means: means[0] / means[1])
    assert 0.499 < result.low < result.high < 0.501
    assert "undefined" in stats.bootstrap(np.c_[above, 0 * below], lambda m: m[0] / m[1]).note


def test_holm_agrees_with_statsmodels():
    rng = np.random.default_rng(0)
    for size in range(1, 12):
        p = (rng.uniform(size=size) ** 3).round(2)
        assert stats.holm(p) == pytest.approx(multipletests(p, method="holm")[1])


def test_a_test_without_a_p_still_counts_in_its_family():
    assert stats.holm([np.nan, 0.01]) == pytest.approx([np.nan, 0.02], nan_ok=True)


def test_kappa_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    first = rng.uniform(size=(60, 3)) < 0.3
    second = (first ^ (rng.uniform(size=(60, 3)) < 0.1)).astype(float)
    second[:5, 0] = np.nan
    coded = ~np.isnan(second)
    result = stats.kappa(first, second)
    assert result.estimate == pytest.approx(cohen_kappa_score(first[coded], second[coded] == 1))
    assert result.low < result.estimate < result.high
    assert np.isnan(stats.kappa([1] * 9, [1] * 9).estimate)


@pytest.mark.parametrize(
    "call",
    [
        lambda: stats.rate([0.5, 2]),
        lambda: stats.mean([[1, 2]]),
        lambda: stats.mean([1, 2], level=95),
        lambda: stats.paired([1, 2], [1]),
        lambda: stats.holm([1.5]),
        lambda: stats.kappa([2], [1]),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(BridgelensError):
        call()
