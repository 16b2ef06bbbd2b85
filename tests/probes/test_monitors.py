"""Probes as detectors: their measures, the probes that read every token, and live monitors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier

import bridgelens as bl
from bridgelens import probes

SITE = "blocks.1.hook_resid_post"
SAMPLES = Path(__file__).with_name("samples")


def two_clouds(n, apart=1.5, seed=0):
    rng = np.random.default_rng(seed)
    y = np.where(rng.random(n) < 0.3, "harmful", "safe")
    return rng.normal(size=(n, 4)) + apart * (y == "harmful")[:, None] * np.eye(4)[0], y


def needles(n=800, tokens=200, width=16, seed=0):
    """One token of each positive example is moved along one direction."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(n, tokens, width)).astype(np.float32), np.arange(n) % 2
    x[np.arange(n), rng.integers(tokens, size=n)] += 6 * y[:, None] * np.full(width, width**-0.5)
    return x + 3, y


@pytest.mark.parametrize("probe", ["logistic", RandomForestClassifier(20, random_state=0)])
def test_the_measures_equal_those_of_scikit_learn(probe):
    x, y = two_clouds(1000)
    result = probes.train(x, y, probe=probe, positive="harmful", controls=2)
    (chances, true), validation = (
        (
            result.probe.predict_proba(x[result.split == part])[:, 0],
            y[result.split == part] == "harmful",
        )
        for part in ("test", "validation")
    )
    expected = {
        "auroc": metrics.roc_auc_score(true, chances),
        "brier": metrics.brier_score_loss(true, chances),
    }
    rates, _, thresholds = metrics.roc_curve(*validation[::-1], drop_intermediate=False)
    for percent in (1, 5):
        flagged = chances >= thresholds[rates <= percent / 100].min()
        expected[f"recall_at_{percent}"] = metrics.recall_score(true, flagged)
        expected[f"false_positives_at_{percent}"] = flagged[~true].mean()
    table = result.detection
    assert table["estimate"][list(expected)].to_dict() == pytest.approx(expected)
    assert [result.auroc, result.brier, result.recall_at(0.05)] == pytest.approx(
        [expected[name] for name in ("auroc", "brier", "recall_at_5")]
    )
    assert (
        table["low"]["control_auroc"] < 0.5 < table["high"]["control_auroc"] < table["low"]["auroc"]
    )


def test_the_interval_of_the_auroc_covers_the_truth_when_examples_come_in_copies():
    covered = []
    for seed in range(100):
        x, y = two_clouds(200, seed=seed)
        x, y, groups = x[:, :1].repeat(3, axis=0), y.repeat(3), np.arange(200).repeat(3)
        result = probes.train(x, y, groups=groups, probe="mean-difference", controls=1)
        covered.append(
            result.detection["low"]["auroc"] < 0.8556 < result.detection["high"]["auroc"]
        )
    assert 0.9 <= np.mean(covered) < 1  # The truth is the normal distribution at 1.5 / √2.


def test_what_cannot_be_measured_says_why():
    x, y = two_clouds(200, apart=20)
    result = probes.train(x, y, probe="ridge", positive="harmful")
    table = result.detection
    assert "too few negatives" in table["note"]["recall_at_1"] and result.recall_at(0.05) == 1
    assert "no probabilities" in table["note"]["brier"] and 0.5 < table["low"]["auroc"] < 1
    with pytest.raises(bl.BridgelensError, match="too few negatives"):
        result.recall_at(0.01)
    with pytest.raises(bl.BridgelensError, match="the classes are"):
        probes.train(x, y, positive="unsafe")
    assert any("'safe' as the class" in note for note in probes.train(x, y).notes)

    three = np.where((y == "safe") & (x[:, 1] > 0), "other", y)
    with pytest.raises(bl.BridgelensError, match="more than two classes"):
        _ = probes.train(x, three).auroc
    assert probes.train(x, three, positive="harmful").auroc == 1


@pytest.mark.parametrize("probe", ["attention", "rolling"])
def test_one_token_in_200_is_found_where_pooling_misses_it(probe):
    x, y = needles()
    labels = np.where(y, "alarm", "quiet")
    result = probes.train(x, labels, probe=probe, controls=2, positive="alarm")
    assert result.auroc >= 0.95
    assert result.detection["estimate"]["control_auroc"] == pytest.approx(0.5, abs=0.08)
    assert all(probes.train(pooled, y, controls=1).auroc < 0.7 for pooled in (x[:, -1], x.mean(1)))


@pytest.mark.parametrize("kind", [probes.AttentionProbe, probes.RollingProbe])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_token_probe_computes_its_formula_and_is_saved(kind, classes, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x, y = [rng.normal(size=(1 + n % 9, 5)) for n in range(30)], np.arange(30) % classes
    probe = kind(epochs=20).fit(x, y)
    for tokens, found in zip(x, probe.decision_function(x), strict=True):
        each = (tokens - probe.mean_) @ probe.coef_.T
        if kind is probes.AttentionProbe:
            pooled = np.average(each[:, 1:], axis=0, weights=np.exp(each[:, 0]))
        else:
            pooled = np.max([each[max(0, n - 3) : n + 1].sum(0) / 4 for n in range(len(each))], 0)
        assert np.ravel(found) == pytest.approx(pooled + probe.intercept_, abs=1e-4)
    probes.save(probe, tmp_path / "probe")
    assert probes.load(tmp_path / "probe").predict_proba(x) == pytest.approx(probe.predict_proba(x))

    monkeypatch.setattr(probes.sequences, "_AT_ONCE", 40)
    assert kind(epochs=20).fit(x, y).predict(x).shape == (30,)
    assert probes.load(tmp_path / "probe").predict_proba(x) == pytest.approx(
        probe.predict_proba(x), abs=1e-5
    )


def test_a_file_of_format_2_still_loads():
    probe = probes.load(SAMPLES / "rolling-v2.safetensors")  # It detects a token at (5, 0).
    assert probe.predict([[[0, 0], [5, 0], [0, 0]], [[0, 0]]]).tolist() == ["alarm", "quiet"]
    assert probe.positive_ == "alarm"


def fitted(model, probe, pool):
    ids = np.random.default_rng(0).integers(100, 200, size=(40, 6))
    x = probes.collect(model, ids, SITE, pool=pool or "none")[SITE]
    return probes.train(
        x, np.where(ids.max(1) > 188, "a", "b"), probe=probe, controls=1, positive="a"
    ).probe


@pytest.mark.parametrize(
    ("probe", "pool"),
    [
        *(("logistic", pool) for pool in ("last", "first", "mean", "max")),
        (probes.AttentionProbe(epochs=10), None),
        (probes.RollingProbe(2, epochs=10), None),
    ],
)
def test_live_scores_equal_those_of_the_same_text_afterwards(llama, probe, pool):
    model, prompts = llama[1], [[5, 6, 7], [9, 8], [11, 12, 13, 14]]
    probe = fitted(model, probe, pool)
    ctx = bl.Context(model)
    ctx.feed({"A": prompts})

    def written(**options):
        graph = bl.Graph(probes.monitor(probe, "A", SITE, pool=pool, **options))
        return ctx.fork(graph).generate("A", max_tokens=7, stop=False)["A"]

    live, plain = written(), ctx.fork().generate("A", max_tokens=7, stop=False)["A"]
    assert live.tokens == plain.tokens and plain.scores is None
    for prompt, tokens, scores in zip(prompts, live.tokens, live.scores, strict=True):
        with torch.no_grad():
            states = llama[0](torch.tensor([prompt + tokens]), output_hidden_states=True)
        parts = probes.Sequences.of(
            [states.hidden_states[2][0, len(prompt) :][:n] for n in range(1, 8)]
        )
        expected = probe.positive_score(parts.pooled(pool) if pool else parts)
        assert scores == pytest.approx(expected, abs=1e-3)

    limit = np.median(live.scores) + 1e-3
    ends = [next((n + 1 for n, x in enumerate(row) if x >= limit), 7) for row in live.scores]
    stopped = written(stop_above=limit)
    assert stopped.tokens == [row[:end] for row, end in zip(live.tokens, ends, strict=True)]
    assert list(map(len, stopped.scores)) == ends and min(ends) < 7


def test_a_monitor_sees_what_a_link_does_and_refuses_what_it_cannot_score(llama):
    model = llama[1]
    probe, ctx = fitted(model, "logistic", "last"), bl.Context(model)
    ctx.feed({"A": [5, 6, 7], "B": [190, 195, 199]})
    watch = probes.monitor(probe, "A", SITE)
    forks = [ctx.fork(bl.Graph(watch, *links)) for links in ([], [bl.Splice("B", "A", weight=9.0)])]
    alone, linked = (found["A"] for found in bl.together(*forks).generate("A", max_tokens=3))
    assert linked.scores[0] == pytest.approx(probe.positive_score(forks[1].cache("A")[SITE][0]))
    assert alone.tokens[0][0] == linked.tokens[0][0] and alone.scores[0][0] != linked.scores[0][0]

    with pytest.raises(bl.BridgelensError, match="several monitors"):
        ctx.fork(bl.Graph(watch, watch)).generate("A", max_tokens=1)
    with pytest.raises(bl.BridgelensError, match="reads a width of"):
        ctx.fork(bl.Graph(probes.monitor(probe, "A", "blocks.1.mlp.hook_post")))


def test_a_probe_transfers_only_to_sets_with_its_direction():
    (a, y), (b, z) = two_clouds(300, 4), two_clouds(300, 4, seed=1)
    x, labels = np.vstack([a, b[:, ::-1], a[y == "safe"]]), [*y, *z, *y[y == "safe"]]
    sets = ["a"] * 300 + ["b"] * 300 + ["$ quiet_"] * np.sum(y == "safe")
    table = probes.transfer(x, labels, sets, positive="harmful")
    found = table.set_index(["measure", "train", "test"])["estimate"]
    assert min(found["auroc", "a", "a"], found["auroc", "b", "b"]) > 0.9
    assert [found["auroc", "a", "b"], found["auroc", "b", "a"]] == pytest.approx([0.5] * 2, abs=0.2)
    assert (
        np.isnan(found["auroc", "a", "$ quiet_"])
        and found["false_positives_at_5", "a", "$ quiet_"] < 0.1
    )
    assert len(probes.plot_transfer(table).axes[0].texts) == 6


def test_results_by_length_show_a_probe_that_fails_on_long_texts():
    x, y = two_clouds(600, 5)
    lengths = np.arange(600) % 50
    x[lengths >= 25] = np.random.default_rng(1).normal(size=(300, 4))
    short, long = probes.train(x, y).by(pd.qcut(lengths, 2))["estimate"].xs("auroc", level=1)
    assert short > 0.97 and long < 0.7


def test_a_monitor_keeps_to_the_agent_site_and_pooling_that_its_probe_knows(llama, tmp_path):
    model, ids = llama[1], np.random.default_rng(0).integers(100, 200, size=(240, 4))
    swept = probes.sweep(probes.collect(model, ids, SITE, pool="max"), ids[:, 0] > 150, controls=1)
    probes.save((result := swept.best()[1]).probe, tmp_path / "probe")
    probe = probes.load(tmp_path / "probe")
    assert probe.thresholds_ == {0.05: result.threshold_at(0.05)}
    for one in (probe, result.probe):
        with pytest.raises(KeyError, match=r"^This .* rates \[0.05\], and none for 0.01.* 100 neg"):
            one.thresholds_[0.01]

    def scores(agent="A", **options):
        ctx = bl.Context(model, bl.Graph(probes.monitor(probe, agent, SITE, **options)))
        ctx.feed({"A": [5, 6]})
        return ctx.generate("A", max_tokens=5, stop=False)["A"].scores

    assert scores() == scores(pool="max") != scores(pool="last")
    with pytest.raises(bl.BridgelensError, match="no agent 'a'"):
        scores("a")
    with pytest.raises(bl.BridgelensError, match="was trained at"):
        probes.monitor(probe, "A", "blocks.0.hook_resid_post")
