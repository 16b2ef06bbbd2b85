import json
from pathlib import Path

import numpy as np
import pytest
import torch

import bridgelens as bl
from bridgelens.engine.passes import interleaving
from bridgelens.tools import sweeps

CLEAN = [[5, 6, 7, 8, 9, 10, 11, 12], [5, 7, 7], [5, 6, 7, 8, 9, 10, 11, 13]]
CORRUPTED = [[5, 6, 7, 8, 9, 20, 11, 12], [6, 7, 7], [5, 6, 7, 8, 9, 21, 11, 13]]
ANSWERS = [(3, 4), (30, 40), (4, 50)]
CASES = [
    *((site, "position") for site in ("resid_pre", "resid_post", "attn_out", "mlp_out", "k")),
    *((site, "head") for site in "zqkv"),
]


def unpatched_runs(bridge):
    """Each row's clean cache, and the summed metric of the clean and of the corrupted prompts."""
    caches, high, low = [], 0, 0
    for clean, corrupted, (right, wrong) in zip(CLEAN, CORRUPTED, ANSWERS, strict=True):
        logits, cache = bridge.run_with_cache(torch.tensor([clean]))
        caches.append(cache)
        high += logits[0, -1, right] - logits[0, -1, wrong]
        logits = bridge(torch.tensor([corrupted]))
        low += logits[0, -1, right] - logits[0, -1, wrong]
    return caches, high, low


def by_hooks(bridge, site, by, shape, caches, high, low):
    """Each cell and row as its own TransformerLens run."""
    total = torch.zeros(shape)
    for cache, corrupted, (right, wrong) in zip(caches, CORRUPTED, ANSWERS, strict=True):
        for layer in range(shape[0]):
            name = f"blocks.{layer}.{'attn.' * (len(site) == 1)}hook_{site}"

            def hook(x, hook, name=name, cache=cache):
                for n in range(shape[1]):
                    at = (slice(None), n) if by == "head" else (slice(n, n + 1),)
                    x[n, *at] = cache[name][0, *at]
                return x

            copies = torch.tensor([corrupted] * shape[1])
            logits = bridge.run_with_hooks(copies, fwd_hooks=[(name, hook)])
            total[layer] += logits[:, -1, right] - logits[:, -1, wrong]
    return (total - low) / (high - low)


@torch.no_grad()
def test_every_sweep_equals_transformerlens_hooks(family):
    _, model = family
    unpatched = unpatched_runs(model.bridge())
    for site, by in CASES:
        grid = bl.sweep(model, CLEAN, CORRUPTED, site, answers=ANSWERS, by=by)
        expected = by_hooks(model.bridge(), site, by, grid.shape, *unpatched)
        np.testing.assert_allclose(grid, expected, atol=2e-4, rtol=1e-4)
        assert expected.abs().max() > 0.01


def test_a_metric_small_passes_and_a_held_bridge_give_the_same_grid(llama, monkeypatch):
    _, model = llama
    right, wrong = zip(*ANSWERS, strict=True)
    expected = bl.sweep(model, CLEAN, CORRUPTED, "resid_pre", answers=ANSWERS)
    monkeypatch.setattr(sweeps, "_TOKENS", 1)
    monkeypatch.setattr(interleaving, "_WORKERS", 2)
    for other in (model, bl.load(model.bridge())):
        grid = bl.sweep(
            other,
            CLEAN,
            CORRUPTED,
            "resid_pre",
            metric=lambda x: x[range(3), right] - x[range(3), wrong],
        )
        np.testing.assert_allclose(grid, expected, atol=1e-4)


@pytest.mark.parametrize(("site", "by"), [("resid_post", "position"), ("z", "head")])
def test_a_long_common_beginning_is_read_once_and_gives_the_same_grid(gpt2, site, by):
    _, model = gpt2
    prompts = [[[*range(50, 90), *row] for row in side] for side in (CLEAN, CORRUPTED)]
    grids = [
        bl.sweep(each, *prompts, site, answers=ANSWERS, by=by)
        for each in (model, bl.load(model.bridge()))
    ]
    np.testing.assert_allclose(*grids, atol=1e-3)


def test_the_heat_map_draws_the_grid_with_labels_as_text(llama, tmp_path):
    grid = bl.sweep(llama[1], CLEAN, CORRUPTED, "z", answers=ANSWERS, by="head")
    figure = bl.heat_map(grid, labels=["$\\bad$", "b", "c", "d"])
    figure.savefig(tmp_path / "map.png")
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), grid)


@pytest.mark.real
def test_gpt2_matches_the_published_grids():
    known = json.loads(Path(__file__).with_name("gpt2_ioi.json").read_text())
    model = bl.load("openai-community/gpt2", dtype="float32")
    clean = ["<|endoftext|>" + prompt for prompt in known["prompts"]]
    corrupted = [clean[row ^ 1] for row in range(len(clean))]
    for site, by in (("resid_pre", "position"), ("z", "head")):
        grid = bl.sweep(model, clean, corrupted, site, answers=known["answers"], by=by)
        np.testing.assert_allclose(grid, known[site], atol=1e-3)
        assert grid.attrs["clean"] == pytest.approx(known["clean_logit_difference"], abs=1e-3)
