from math import log2

import numpy as np
import pytest
import scipy.stats
from sklearn.neighbors import KNeighborsClassifier

from bridgelens import BridgelensError, probes


@pytest.mark.parametrize(("classes", "wrong"), [(2, 0.1), (4, 0.3), (4, 0.75)])
def test_a_planted_code_length_is_recovered(classes, wrong):
    """The activations name a class, which is wrong so often. Its entropy is the cost of a label."""
    rng, n = np.random.default_rng(0), 20_000
    named = rng.integers(classes, size=n)
    slips = rng.permutation(n) < wrong * n
    y = (named + slips * rng.integers(1, classes, size=n)) % classes
    entropy = scipy.stats.entropy([1 - wrong, *[wrong / (classes - 1)] * (classes - 1)], base=2)
    code = probes.description_length(np.eye(classes)[named], y)
    assert code.bits / n == pytest.approx(entropy, abs=0.015)
    assert code.compression == pytest.approx(log2(classes) / entropy, rel=0.03)
    stops = [20, 40, 80, 160, 320, 640, 1250, 2500, 5000, 10_000, 20_000]
    assert list(code.blocks["stop"]) == stops
    assert code.blocks["bits"][0] == pytest.approx(20 * log2(classes))


def test_labels_that_must_be_learnt_one_type_at_a_time_cost_more_at_the_same_accuracy():
    rng = np.random.default_rng(0)
    types = rng.integers(100, size=1500)
    x, y = rng.normal(size=(100, 128))[types], rng.integers(2, size=100)[types]
    memorised, shown = (probes.description_length(one, y) for one in (x, x[:, :2] + 9 * y[:, None]))
    assert probes.train(x, y, controls=1).accuracy > 0.95
    assert memorised.bits > 2 * shown.bits


def test_copies_in_one_group_cannot_tell_on_each_other():
    rng = np.random.default_rng(0)
    groups = np.arange(1000) % 100
    x, y = rng.normal(size=(100, 8))[groups], rng.integers(2, size=100)[groups]
    nearest = KNeighborsClassifier(1)
    assert probes.description_length(x, y, probe=nearest).compression > 1.5
    assert probes.description_length(x, y, probe=nearest, groups=groups).compression < 1


def test_a_class_that_comes_late_costs_a_finite_amount_and_a_probe_must_give_probabilities():
    y = ["rare"] + ["usual"] * 499
    x = np.random.default_rng(0).normal(size=(500, 3))
    assert 5 < probes.description_length(x, y).bits < 40
    with pytest.raises(BridgelensError, match="no probabilities"):
        probes.description_length(x, y, probe=probes.RidgeProbe())
