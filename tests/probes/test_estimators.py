import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neighbors import NearestCentroid
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from bridgelens import BridgelensError
from bridgelens.probes import LogisticProbe, MeanDifferenceProbe, MLPProbe, RidgeProbe

LINEAR = [LogisticProbe, RidgeProbe, MeanDifferenceProbe]


def blobs(classes, n=300, width=12):
    """Overlapping classes on correlated features, whose scales and means differ widely."""
    rng = np.random.default_rng(classes)
    y = rng.integers(classes, size=n)
    x = rng.normal(size=(n, width)) + 0.6 * rng.normal(size=(classes, width))[y]
    x = x @ rng.normal(size=(width, width)) * np.logspace(-1, 1, width) + 5 * rng.normal(size=width)
    return x, y


@pytest.mark.parametrize(
    "probe",
    [LogisticProbe(), RidgeProbe(), MeanDifferenceProbe(), MLPProbe(32, epochs=60)],
    ids=repr,
)
def test_a_probe_passes_scikit_learns_own_checks(probe):
    checks = check_estimator(probe, on_skip=None, on_fail=None)
    assert len(checks) > 40
    assert {c["check_name"]: c["exception"] for c in checks if c["status"] == "failed"} == {}


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("C", [0.003, 0.3])
@pytest.mark.parametrize("width", [12, 300, 500])
def test_the_logistic_probe_equals_scikit_learns(classes, C, width):
    x, y = blobs(classes, width=width)
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=C, tol=1e-9, max_iter=5000))
    ours = LogisticProbe(C).fit(x[:200], y[:200])
    expected = theirs.fit(x[:200], y[:200]).predict_proba(x)
    np.testing.assert_allclose(ours.predict_proba(x), expected, atol=0.01)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("width", [12, 500])
def test_the_ridge_probe_equals_scikit_learns(classes, width):
    x, y = blobs(classes, width=width)
    some = [*range(150), *range(20)]  # Some examples come twice.
    theirs = make_pipeline(StandardScaler(), RidgeClassifier(7)).fit(x[some], y[some])
    found = RidgeProbe(7).fit(x[some], y[some]).decision_function(x)
    np.testing.assert_allclose(found, theirs.decision_function(x), atol=1e-5)


@pytest.mark.parametrize("classes", [2, 5])
def test_the_mean_difference_probe_picks_the_nearest_centroid(classes):
    x, y = blobs(classes)
    expected = NearestCentroid().fit(x, y).predict(x)
    np.testing.assert_array_equal(MeanDifferenceProbe().fit(x, y).predict(x), expected)


def test_the_mean_difference_is_the_difference_of_the_means():
    x, y = blobs(2)
    difference = x[y == 1].mean(axis=0) - x[y == 0].mean(axis=0)
    np.testing.assert_allclose(MeanDifferenceProbe().fit(x, y).coef_, [difference])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_mlp_learns_what_no_linear_probe_can_as_well_as_scikit_learns():
    x = np.random.default_rng(0).normal(size=(1500, 4))
    y, x = x[:, 0] * x[:, 1] > 0, x * [0.01, 100, 1, 1] + 3
    theirs = make_pipeline(StandardScaler(), MLPClassifier(random_state=0, max_iter=100))
    mlp, reference, linear = (
        probe.fit(x[:1000], y[:1000]).score(x[1000:], y[1000:])
        for probe in (MLPProbe(), theirs, LogisticProbe())
    )
    assert mlp > reference - 0.02 > 0.9 > 0.6 > linear


def test_the_mlp_repeats_under_its_seed_and_leaves_torchs_own_alone():
    x, y = blobs(3)
    state = torch.get_rng_state()
    with torch.inference_mode():
        first, again, other = (MLPProbe(epochs=3, random_state=s).fit(x, y) for s in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_array_equal(first.coef_, again.coef_)
    assert not np.allclose(first.coef_, other.coef_)


@pytest.mark.parametrize("kind", LINEAR)
@pytest.mark.parametrize("classes", [2, 5])
def test_the_subspace_holds_all_that_the_probe_reads(kind, classes):
    x, y = blobs(classes)
    probe = kind().fit(x, y)
    basis = probe.subspace.double().numpy()
    np.testing.assert_allclose(basis @ basis.T, np.eye(classes - 1), atol=1e-6)
    donor = x[::-1]
    patched = x + (donor - x) @ basis.T @ basis
    np.testing.assert_array_equal(probe.predict(patched), probe.predict(donor))
    assert (probe.predict(x) != probe.predict(donor)).mean() > 0.3


@pytest.mark.parametrize("kind", LINEAR)
def test_directions_point_toward_their_class(kind):
    x, y = blobs(2)
    probe = kind().fit(x, np.array(["no", "yes"])[y])
    torch.testing.assert_close(probe.subspace[0], probe.direction("yes"))
    for label in ("no", "yes"):
        assert set(probe.predict(x + 1e3 * probe.direction(label).numpy())) == {label}
    with pytest.raises(BridgelensError, match="no class 'maybe'"):
        probe.direction("maybe")


@pytest.mark.parametrize("kind", LINEAR)
def test_rounding_error_is_not_read_as_a_feature_but_a_small_signal_is(kind):
    y = np.arange(200) % 2
    constant = np.random.default_rng(0).normal(size=8)
    rounded = kind().fit(constant * (1 + 2e-7 * y[:, None]), y)
    assert not rounded.coef_.any()
    with pytest.raises(BridgelensError, match="no direction"):
        _ = rounded.subspace
    faint = constant * (1 + 1e-3 * y[:, None])
    assert kind().fit(faint, y).score(faint, y) == 1


def test_tensors_serve_as_arrays():
    x, y = blobs(3)
    x = torch.tensor(x).bfloat16().requires_grad_()
    expected = RidgeProbe().fit(x.detach().float().numpy(), y)
    np.testing.assert_array_equal(RidgeProbe().fit(x, torch.tensor(y)).coef_, expected.coef_)


@pytest.mark.parametrize(
    "probe", [LogisticProbe(0), RidgeProbe(np.nan), MLPProbe(epochs=0), MLPProbe(weight_decay=-1)]
)
def test_a_setting_out_of_range_is_refused(probe):
    with pytest.raises(BridgelensError, match="above 0"):
        probe.fit(*blobs(2))


def test_a_weakly_penalised_logistic_probe_reaches_its_minimum():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 40)) @ (rng.normal(size=(40, 40)) * np.logspace(0, -3, 40)[:, None])
    x = StandardScaler().fit_transform(x)
    y = x @ rng.normal(size=40) > 0
    theirs = LogisticRegression(C=1e6, solver="newton-cholesky", tol=1e-12).fit(x, y).coef_
    ours = LogisticProbe(1e6).fit(x, y).coef_
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


def test_a_logistic_probe_that_did_not_converge_is_not_returned(monkeypatch):
    monkeypatch.setattr("bridgelens.probes.solvers.MAX_EVALUATIONS", 2)
    with pytest.raises(ValueError, match=r"did not converge.* lower C"):
        LogisticProbe().fit(*blobs(3))
