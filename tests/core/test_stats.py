import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import cohen_kappa_score
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.multitest import multipletests

from bridgelens import BridgelensError, stats
from bridgelens.stats.estimation import percentile_intervals


def test_on_many_episodes_the_interval_of_a_mean_is_students():
    values = np.random.default_rng(0).normal(size=20_000)
    theirs, ours = scipy.stats.ttest_1samp(values, 0).confidence_interval(), stats.mean(values)
    assert (ours.estimate, ours.n) == (pytest.approx(values.mean()), 20_000)
    assert (ours.low, ours.high) == pytest.approx(theirs, abs=1e-4)


def test_an_interval_reaches_further_on_the_side_of_the_long_tail():
    values = np.random.default_rng(0).exponential(size=48)
    theirs, ours = scipy.stats.ttest_1samp(values, 0).confidence_interval(), stats.mean(values)
    assert ours.high - theirs.high > 5 * (theirs.low - ours.low) >= 0


def test_the_percentile_bootstrap_and_the_t_test_agree_with_scipy():
    first, second = np.random.default_rng(0).exponential(size=(2, 200))
    theirs = scipy.stats.bootstrap([first], np.mean, method="percentile", rng=1)
    with percentile_intervals():
        ours, test, exact = stats.mean(first), stats.paired(first, second), stats.rate([1] * 9)
    assert (ours.low, ours.high) == pytest.approx(theirs.confidence_interval, abs=0.01)
    assert test.p == pytest.approx(scipy.stats.ttest_rel(first, second)[1])
    assert exact.note == "exact interval" and stats.mean(first).high > ours.high + 0.01


def test_students_method_is_scipys_t_test():
    first, second = np.random.default_rng(0).exponential([[3], [1]], size=(2, 6))
    theirs = scipy.stats.ttest_rel(first, second)
    ours = stats.paired(first, second, level=0.9, method="student")
    assert (ours.low, ours.high, ours.p) == pytest.approx(
        (*theirs.confidence_interval(0.9), theirs.pvalue)
    )
    shares = first / first.max()
    for estimator in (stats.mean, stats.rate):
        ours = estimator(shares, method="student")
        theirs = scipy.stats.ttest_1samp(shares, 0).confidence_interval()
        assert (ours.low, ours.high) == pytest.approx(theirs)


SKEWED = np.random.default_rng(1).beta([[1], [2]], 4, size=(2, 40))


@pytest.mark.parametrize(
    ("estimator", "arguments", "statistic"),
    [
        (stats.mean, SKEWED[:1], lambda x: x.mean(-1)),
        (stats.rate, SKEWED[:1], lambda x: x.mean(-1)),
        (stats.paired, SKEWED, lambda x, y: (x - y).mean(-1)),
        (
            lambda *columns, **how: stats.bootstrap(np.c_[columns], lambda m: m[0] / m[1], **how),
            SKEWED,
            lambda x, y: x.mean(-1) / y.mean(-1),
        ),
        (stats.kappa, SKEWED > 0.25, np.vectorize(cohen_kappa_score, signature="(n),(n)->()")),
    ],
)
def test_the_percentile_method_is_scipys_bootstrap(estimator, arguments, statistic):
    """Both draw the same indices from a seed, so each argument shows in the bounds."""
    theirs = scipy.stats.bootstrap(
        arguments,
        lambda *samples, axis: statistic(*samples),
        paired=True,
        n_resamples=60,
        confidence_level=0.8,
        method="percentile",
        rng=7,
    )
    ours = estimator(*arguments, method="percentile", resamples=60, seed=7, level=0.8)
    assert (ours.low, ours.high) == pytest.approx(theirs.confidence_interval)


def test_the_percentile_methods_p_is_the_level_at_which_its_interval_ends_at_zero():
    p = stats.paired(SKEWED[0] + 0.07, SKEWED[1], method="percentile").p
    found = stats.paired(SKEWED[0] + 0.07, SKEWED[1], method="percentile", level=1 - p)
    assert 0.01 < p < 0.9 and min(abs(found.low), abs(found.high)) < 1e-3


def test_every_method_treats_copies_within_a_cluster_as_one_episode():
    values, labels = SKEWED[0].repeat(5), np.arange(40).repeat(5)
    for method in ("student", "percentile"):
        ours, once = (
            stats.mean(values, method=method, clusters=labels),
            stats.mean(SKEWED[0], method=method),
        )
        assert (ours.low, ours.high) == pytest.approx((once.low, once.high))


@pytest.mark.parametrize("method", ["student", "percentile"])
def test_a_rate_that_never_varies_gets_the_exact_interval_by_any_method(method):
    found = stats.rate([1] * 9, method=method)
    assert (found.low, found.high) == pytest.approx(scipy.stats.binomtest(9, 9).proportion_ci())
    assert found.note == "exact interval"


@pytest.mark.parametrize("option", ["resamples", "seed"])
def test_an_option_of_the_bootstrap_is_refused_by_a_method_that_draws_nothing(option):
    with pytest.raises(BridgelensError, match=f'`{option}` would have no effect.*"percentile"'):
        stats.mean(SKEWED[0], **{option: 5})


def test_clusters_give_the_standard_error_of_statsmodels():
    rng, labels = np.random.default_rng(0), np.arange(20_000) % 2000
    values = rng.normal(size=2000)[labels] + rng.normal(size=20_000)
    how = {"cov_type": "cluster", "cov_kwds": {"groups": labels}}
    error = OLS(values, np.ones(len(values))).fit(**how).bse[0]
    ours = stats.mean(values, clusters=labels.astype(str))
    assert ours.high - ours.low == pytest.approx(2 * 1.96 * error, rel=0.03)
    assert stats.mean(values).high - ours.estimate < error


@pytest.mark.parametrize(("hits", "n"), [(0, 48), (1, 48), (30, 48), (48, 48), (0, 1), (1, 3)])
def test_a_rate_of_single_answers_gets_the_exact_interval(hits, n):
    result = stats.rate([1] * hits + [0] * (n - hits), level=0.9)
    exact = scipy.stats.binomtest(hits, n).proportion_ci(0.9)
    assert (result.low, result.high) == pytest.approx(exact)


@pytest.mark.parametrize("n", [4, 24, 240])
@pytest.mark.parametrize("usual", [0.002, 0.05, 0.5, 0.95])
def test_a_rate_of_shares_has_gaffkes_bounds(n, usual):
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(n + 1), 20_000)
    for shares in [*rng.binomial(2, usual, (20, n)) / 2, *rng.beta(usual, 1 - usual, (20, n))]:
        ours, (low, high) = stats.rate(shares), (weights @ np.r_[shares, end] for end in (0, 1))
        theirs = np.quantile(low, 0.025), np.quantile(high, 0.975)
        assert (ours.low, ours.high) == pytest.approx(theirs, abs=0.04 * np.ptp(theirs))


@pytest.mark.parametrize("answers", [1, 2, 4])
def test_the_bounds_of_a_rate_rise_with_the_count(answers):
    counts = np.arange(24 * answers + 1)[:, None] - answers * np.arange(24)
    found = [stats.rate(row.clip(0, answers) / answers) for row in counts]
    assert (np.diff([(one.low, one.high) for one in found], axis=0) > 0).all()


@pytest.mark.parametrize("values", [[1.0], [1.0, 2.0, 4.0], [0.1] * 50])
def test_too_little_data_gives_no_interval_and_says_why(values):
    result = stats.mean(values)
    assert result.estimate == pytest.approx(np.mean(values))
    assert np.isnan([result.low, result.high]).all()
    assert "no interval" in result.note


def test_missing_episodes_are_left_out_and_counted():
    result = stats.rate([0, 0, np.nan, 0, 0, np.inf])
    assert (result.estimate, result.n) == (0, 4)
    assert result.note == "2 of 6 episodes missing"
    assert np.isnan(stats.mean([np.nan]).estimate)
    assert stats.rate([]).n == 0


def test_a_paired_test_rejects_at_just_the_level_whose_interval_ends_at_zero():
    first, second = np.random.default_rng(0).exponential([[2], [1]], size=(2, 30))
    p = stats.paired(first, second).p
    assert scipy.stats.ttest_rel(first, second)[1] - 1e-9 <= p < 0.05
    assert stats.paired(first, second, level=1 - p).low == pytest.approx(0, abs=1e-6)


def test_a_constant_difference_gets_the_sign_test():
    assert stats.paired([1] * 6, [0] * 6).p == pytest.approx(scipy.stats.binomtest(6, 6).pvalue)
    assert stats.paired([1] * 6, [1] * 6).p == 1


def test_a_ratio_resamples_both_of_its_means_together():
    below = np.random.default_rng(0).uniform(1, 9, 100)
    above = below / 2 + np.random.default_rng(1).normal(0, 0.01, 100)
    result = stats.bootstrap(np.c_[above, below], lambda means: means[0] / means[1])
    assert 0.499 < result.low < result.high < 0.501
    assert "undefined" in stats.bootstrap(np.c_[above, 0 * below], lambda m: m[0] / m[1]).note


def test_holm_agrees_with_statsmodels(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels calls it each time, which is slow.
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
    assert result.low < result.estimate < result.high <= 1
    assert np.isnan(stats.kappa([1] * 9, [1] * 9).estimate)


@pytest.mark.parametrize(
    "call",
    [
        lambda: stats.rate([0.5, 2]),
        lambda: stats.mean([[1, 2]]),
        lambda: stats.mean([1, 2], level=95),
        lambda: stats.paired([1, 2], [1]),
        lambda: stats.mean([1, 2], clusters=["a"]),
        lambda: stats.mean([1, 2], method="bca"),
        lambda: stats.mean([1, 2], method="percentile", resamples=0),
        lambda: stats.mean(SKEWED[0], method="percentile", clusters=SKEWED.T > 0.3),
        lambda: stats.holm([1.5]),
        lambda: stats.kappa([2], [1]),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(BridgelensError):
        call()
