import dataclasses

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from sklearn.neighbors import KNeighborsClassifier

from bridgelens import BridgelensError, probes
from bridgelens.stats.estimation import percentile_intervals

NAMES = ["logistic", "ridge", "mean-difference"]


def corpus(encoded, types=200, width=24, n=2000, seed=0):
    """Each type has a label and a random vector. If `encoded`, the label has a direction too."""
    rng = np.random.default_rng(seed)
    words = rng.integers(types, size=n)
    y = rng.integers(2, size=types)[words]
    x = rng.normal(size=(types, width))[words] + 0.1 * rng.normal(size=(n, width))
    x[:, 0] += 8 * y * encoded
    return {"x": x, "y": y, "types": words, "groups": np.arange(n) // 10}


@pytest.mark.parametrize("probe", NAMES)
def test_a_feature_that_is_encoded_is_selective(probe):
    result = probes.train(**corpus(encoded=True), probe=probe)
    assert result.accuracy > 0.97
    assert result.estimates.loc["selectivity", "low"] > 0.25
    assert result.subspace[0, 0] > 0.8
    assert result.notes == ()


@pytest.mark.parametrize(("probe", "width"), [("logistic", 256), ("ridge", 256), ("mlp", 24)])
def test_a_feature_that_can_only_be_memorised_is_accurate_but_not_selective(probe, width):
    result = probes.train(**corpus(encoded=False, width=width), probe=probe, controls=2)
    assert result.accuracy > 0.95
    assert abs(result.selectivity) < 0.03


def test_shuffled_labels_miss_memorising_and_the_result_says_so():
    result = probes.train(**corpus(encoded=False, width=256) | {"types": None}, controls=2)
    assert result.selectivity > 0.4
    assert np.isnan(result.recurrence)
    assert "weaker control" in result.notes[0]


def test_groups_keep_near_copies_out_of_the_test_split():
    data = corpus(encoded=False, width=256)
    apart = probes.train(**data | {"groups": data["types"]}, probe="ridge", controls=1)
    assert apart.accuracy < 0.7
    assert apart.recurrence == 0
    assert "Only 0% of test examples" in apart.notes[0]


def test_nothing_is_fitted_or_chosen_on_the_test_split():
    data = corpus(encoded=True, n=500)
    first = probes.train(**data, controls=1)
    test = first.split == "test"
    data["x"][test] = 100 * data["x"][test] + 7
    data["y"][test] = 1 - data["y"][test]
    second = probes.train(**data, controls=1, split=first.split)
    np.testing.assert_array_equal(first.probe.coef_, second.probe.coef_)
    assert first.validation_accuracy == second.validation_accuracy
    assert second.accuracy < 0.7 < first.accuracy


def test_settings_are_chosen_on_validation_and_serve_the_controls_too():
    data = corpus(encoded=False)
    choices = [KNeighborsClassifier(400), KNeighborsClassifier(1)]
    result = probes.train(**data, probe=choices, controls=2)
    assert result.probe.n_neighbors == 1
    assert result.control_accuracy >= result.recurrence > 0.95
    assert not hasattr(choices[1], "classes_")
    with pytest.raises(BridgelensError, match="no subspace"):
        _ = result.subspace


def test_the_results_numbers_follow_from_its_probe_and_split():
    data = corpus(encoded=False, types=600)
    result = probes.train(**data, probe="ridge")
    x, y, types = data["x"], data["y"], data["types"]
    train, test = result.split == "train", result.split == "test"
    assert result.accuracy == result.probe.score(x[test], y[test])
    assert result.majority == np.mean(y[test] == np.bincount(y[train]).argmax())
    assert result.recurrence == np.mean([word in set(types[train]) for word in types[test]]) < 1
    assert len({tuple(row) for row in result.control_correct}) == 5
    assert list(result.estimates["estimate"]) == pytest.approx(
        [result.accuracy, result.control_accuracy, result.accuracy - result.control_accuracy]
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.accuracy = 1


def test_a_seed_repeats_whatever_form_the_data_takes():
    data = corpus(encoded=False, n=400)
    other = {
        "x": torch.tensor(data["x"])[:, None],
        "y": pd.Series(data["y"], index=range(400, 0, -1)).map({0: "NA", 1: "yes"}),
        "types": [("word", int(word)) for word in data["types"]],
        "groups": torch.tensor(data["groups"]),
    }
    first, same = probes.train(**data, probe="ridge"), probes.train(**other, probe="ridge")
    np.testing.assert_array_equal(first.control_correct, same.control_correct)
    assert (first.split != probes.train(**data, probe="ridge", seed=1).split).any()


def test_a_control_task_that_draws_one_label_counts_as_learned():
    y = np.arange(100) % 2
    assert probes.train(y[:, None], y, types=["same"] * 100).control_accuracy == 1


def test_a_control_task_gives_each_type_one_label_in_the_real_proportions():
    rng = np.random.default_rng(0)
    types, y = rng.integers(3000, size=9000), rng.choice(list("abc"), 9000, p=[0.7, 0.2, 0.1])
    control = pd.Series(probes.control_task(y, types))
    assert (control.groupby(types).nunique() == 1).all()
    assert list(control.value_counts(normalize=True)) == pytest.approx([0.7, 0.2, 0.1], abs=0.03)
    assert sorted(probes.control_task(y)) == sorted(y)


def test_a_split_keeps_groups_whole_and_shares_out_a_rare_class():
    groups = np.repeat(np.arange(100), 3)
    y = (groups < 5) & (np.arange(300) % 3 == 0)
    for seed in range(5):
        split = probes.grouped_split(y, groups, seed=seed)
        assert (pd.Series(split).groupby(groups).nunique() == 1).all()
        counts = pd.crosstab(split, y).loc[["train", "validation", "test"]]
        assert counts.to_numpy().tolist() == [[177, 3], [59, 1], [59, 1]]


def test_intervals_resample_groups_as_scipy_does():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), rng.integers(1, 30, size=80))
    correct, control = rng.random((2, len(groups))) < rng.random((2, 80))[:, groups]
    sums = np.bincount(groups, correct.astype(int) - control), np.bincount(groups)
    expected = scipy.stats.bootstrap(
        sums, lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, method="percentile", rng=0
    )
    with percentile_intervals():
        found = probes.estimates(correct, control, groups).loc["selectivity"]
    assert [found.low, found.high] == pytest.approx(expected.confidence_interval, abs=0.01)
    nearly = probes.estimates(groups > 0, control, groups).loc["accuracy"]
    assert nearly.low < nearly.estimate < nearly.high < 1
    assert found.n == 80


def test_intervals_allow_for_the_luck_of_the_control_tasks():
    rng = np.random.default_rng(0)
    covered = {1: 0, 5: 0}
    for _ in range(30):
        controls = rng.random((5, 50)) < rng.uniform(0.2, 0.8, size=(5, 1))
        for tasks in covered:
            found = probes.estimates(np.ones(50), controls[:tasks]).loc["selectivity"]
            covered[tasks] += found.low <= 0.5 <= found.high
    assert covered[5] >= 27 > 20 >= covered[1]


def test_a_probe_that_is_always_right_still_has_an_interval():
    found = probes.estimates([True] * 40, [True, False] * 20, np.arange(40) // 4).loc["accuracy"]
    assert (found.low, found.high) == pytest.approx((0.025 ** (1 / 10), 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": ["a"] * 100}, "only one class, 'a'"),
        ({"y": np.linspace(0, 1, 100)}, "continuous"),
        ({"y": ["a", "b", None, "a"] * 25}, "labels have no value for example 2"),
        ({"y": np.arange(100)}, "100 classes among 100 examples"),
        ({"y": [0, 1]}, "100 examples but 2 labels"),
        ({"y": np.eye(100)}, "one string, integer or boolean"),
        ({"types": "word"}, "types must be a list"),
        ({"groups": np.arange(100) % 2}, "too few groups: with 2"),
        ({"x": np.where(np.arange(100)[:, None] == 7, np.nan, 1)}, "NaN .* example 7"),
        ({"x": np.zeros((100, 3, 4))}, r"shape is \[100, 3, 4\]"),
        ({"x": {"site": np.zeros((100, 4))}}, "use probes.sweep"),
        ({"probe": "svm"}, "'svm' is not a probe"),
        ({"controls": 0}, "one control task or more"),
        ({"seed": -1}, "seed is -1"),
        ({"split": ["train", "test"] * 50}, "use all three"),
        ({"split": ["train", "test", "validation", "train"] * 25}, "more than one part"),
    ],
)
def test_bad_data_gets_a_clear_error(change, message):
    with pytest.raises(BridgelensError, match=message):
        probes.train(**corpus(encoded=True, n=100) | change)


@pytest.fixture(scope="module")
def layers():
    data = corpus(encoded=False, n=600)
    x, signal = data.pop("x"), np.outer(data["y"], np.eye(24)[0])
    gains = {"hook_embed": 0, "blocks.0.hook_resid_post": 8, "blocks.1.hook_resid_post": 1}
    return {site: x + gain * signal for site, gain in gains.items()}, data


def test_a_sweep_equals_training_at_each_site_and_finds_the_feature(layers):
    activations, data = layers
    swept = probes.sweep(activations, **data, probes=["ridge", "logistic"], seed=3)
    assert swept.best()[0] == swept.best("logistic")[0] == "blocks.0.hook_resid_post"
    table = swept.table.set_index(["probe", "site", "measure"]).sort_index()
    for site, x in activations.items():
        alone = probes.train(x, **data, seed=3).estimates
        pd.testing.assert_frame_equal(table.loc["logistic", site], alone.sort_index())


def test_a_sweep_chooses_its_site_on_validation_and_not_on_test(layers):
    activations, data = layers
    split = probes.grouped_split(data["y"], data["groups"])
    x = activations["blocks.0.hook_resid_post"]
    spoiled = {part: np.where((split == part)[:, None], 0, x) for part in ("validation", "test")}
    assert probes.sweep(spoiled, **data, probes="ridge").best()[0] == "test"


def test_the_plot_shows_the_table_by_layer(layers):
    activations, data = layers
    swept = probes.sweep(activations, **data, probes={"mine": probes.RidgeProbe(5)})
    left, right = swept.plot().axes
    drawn = np.column_stack([line.get_ydata() for line in (*left.lines, right.lines[0])])
    np.testing.assert_array_equal(drawn.ravel(), swept.table["estimate"])
    assert [label.get_text() for label in left.get_xticklabels()] == ["emb", "0", "1"]


def test_a_sweep_names_the_site_that_is_at_fault(layers):
    activations, data = layers
    x = activations["hook_embed"]
    with pytest.raises(BridgelensError, match=r"At late: .* NaN"):
        probes.sweep({"early": x, "late": x * np.nan}, **data, probes="ridge")
    with pytest.raises(BridgelensError, match="late has 5 examples"):
        probes.sweep({"early": x, "late": x[:5]}, **data, probes="ridge")


def test_the_interval_of_an_accuracy_covers_when_whole_groups_fail_and_no_error_raises_it():
    rng, groups = np.random.default_rng(0), np.arange(8).repeat(10)

    def accuracy(correct):
        return probes.estimates(correct, [correct], groups).loc["accuracy"]

    chances = np.where(rng.random((100, 8)) < 0.12, 0.1, 0.98)
    found = [accuracy(rng.random(80) < chance[groups]) for chance in chances]
    truth = 0.12 * 0.1 + 0.88 * 0.98
    assert np.mean([one["low"] <= truth <= one["high"] for one in found]) >= 0.95
    lows = [accuracy(np.arange(80) >= errors)["low"] for errors in range(20)]
    assert max(lows) == lows[0] == pytest.approx(0.025 ** (1 / 8))
