from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from bridgelens import BridgelensError, probes


def planted(r2, n=4000, width=16):
    """A direction of the activations explains this share of the label's variance."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, width))
    y = 1990 + 7 * (r2**0.5 * x[:, 0] + (1 - r2) ** 0.5 * rng.normal(size=n))
    return x * np.logspace(-1, 1, width) + 3, y


@pytest.mark.parametrize("r2", [0.0, 0.3, 0.8])
def test_a_planted_r2_is_recovered(r2):
    x, y = planted(r2)
    result = probes.train(x, y, groups=np.arange(len(y)) // 20, task="regression", controls=2)
    assert result.r2 == pytest.approx(r2, abs=0.05)
    assert result.r2 == pytest.approx(r2_score(result.true, result.predicted))
    assert abs(result.control_r2) < 0.02
    found = result.estimates
    assert list(found["estimate"]) == pytest.approx(
        [result.r2, result.control_r2, result.selectivity]
    )
    assert found.loc["r2", "low"] - 0.005 < r2 < found.loc["r2", "high"] + 0.005
    assert not r2 or result.probe.subspace[0, 0] > 0.95


def test_numbers_that_can_only_be_memorised_are_not_selective():
    rng = np.random.default_rng(0)
    types = rng.integers(50, size=600)
    x, y = rng.normal(size=(50, 64))[types], rng.normal(size=50)[types]
    result = probes.train(x, y, types=types, task="regression")
    assert result.r2 > 0.99 and abs(result.selectivity) < 0.01
    shuffled = probes.train(x, y, task="regression")
    assert shuffled.control_r2 < -0.05 and shuffled.selectivity == shuffled.r2
    assert shuffled.estimates.loc["selectivity", "estimate"] == pytest.approx(shuffled.r2)


def test_the_interval_of_r2_is_scipys_over_groups():
    x, y = planted(0.5, n=1500)
    result = probes.train(x, y, groups=np.arange(1500) // 3, task="regression", controls=1)
    true, predicted = result.true.reshape(-1, 3), result.predicted.reshape(-1, 3)

    def statistic(at):
        return 1 - np.mean((true - predicted)[at] ** 2) / true[at].var()

    expected = scipy.stats.bootstrap([np.arange(100)], statistic, n_resamples=2000, rng=0)
    found = result.estimates.loc["r2"]
    assert [found.low, found.high] == pytest.approx(expected.confidence_interval, abs=0.02)


def test_the_probe_is_scikit_learns_ridge_and_passes_its_checks():
    x, y = planted(0.5, n=200)
    expected = make_pipeline(StandardScaler(), Ridge(7)).fit(x, y).predict(x)
    np.testing.assert_allclose(probes.RegressionProbe(7).fit(x, y).predict(x), expected, atol=1e-4)
    checks = check_estimator(probes.RegressionProbe(), on_skip=None, on_fail=None)
    assert {c["check_name"]: c["exception"] for c in checks if c["status"] == "failed"} == {}


def test_a_sweep_finds_the_site_and_its_probe_is_saved(tmp_path):
    x, y = planted(0.8, n=200)
    swept = probes.sweep({"early": x[:, 1:], "late": x}, y, task="regression", controls=1)
    site, result = swept.best()
    assert site == "late" and swept.plot().axes[0].get_title() == "Test R²"
    probes.save(result.probe, tmp_path / "probe")
    np.testing.assert_allclose(probes.load(tmp_path / "probe").predict(x), result.probe.predict(x))


def test_a_stored_regression_probe_still_loads():
    probe = probes.load(Path(__file__).with_name("samples") / "regression-v1.safetensors")
    assert probe.predict([[1, 1], [2, 0]]) == pytest.approx([6, 5], abs=1e-3)  # 2a + 3b + 1


def test_numbers_taken_as_classes_are_pointed_out_unless_that_was_asked():
    x, y = planted(0.5, n=200)[0], np.arange(200) % 5
    assert "taken as classes" in " ".join(probes.train(x, y, probe="ridge").notes)
    stated = probes.train(x, y, probe="ridge", task="classification")
    assert "taken as classes" not in " ".join(stated.notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": ["1", "two"] * 50}, "example 1 is 'two'"),
        ({"y": [3] * 100}, "numbers that vary"),
        ({"probe": "logistic"}, "a scikit-learn regressor"),
        ({"task": "ranking"}, "task is 'ranking'"),
    ],
)
def test_bad_data_gets_a_clear_error(change, message):
    x, y = planted(0.5, n=100)
    with pytest.raises(BridgelensError, match=message):
        probes.train(**{"x": x, "y": y, "task": "regression"} | change)


def test_the_interval_of_selectivity_ends_where_a_perfect_probe_would():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 2))
    found = probes.train(x, x[:, 0] + rng.normal(0, 0.3, 30), task="regression").estimates
    assert found.loc["selectivity", "estimate"] < found.loc["selectivity", "high"] == 1
