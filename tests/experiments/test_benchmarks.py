"""The benchmarks' peers give our numbers. No time is asserted."""

import sys

import pytest
import tiny
import torch

import bridgelens as bl
from bridgelens.experiments.benchmarks import (
    addressed,
    batch,
    circuit,
    commands,
    decoding,
    everyday,
    forks,
    growth,
    memory,
    probing,
    questions,
    race,
    ring,
    sample,
    standin,
    steering,
    sweep,
    tools,
)
from bridgelens.experiments.benchmarks.__main__ import main
from bridgelens.experiments.benchmarks.setup import RANDOM, Setup


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    return Setup(str(tiny.save(tmp_path_factory.mktemp("model"))), "float32", "cpu", 2, 1)


def test_a_batch_of_the_main_sample_equals_both_stock_loops(setup):
    short = {"note_tokens": 3, "reflection_tokens": 3, "questions": ["rule", "current"]}
    table = batch.benchmark(setup, **short)
    assert (table.loc[["stock, well batched", "the paper's method"], "difference"] < 1e-4).all()


@pytest.mark.parametrize(("module", "peers"), [(questions, 6), (decoding, 3)])
def test_questions_and_decoding_equal_their_peers(setup, module, peers):
    assert (module.benchmark(setup)["difference"] < 1e-4).sum() == peers


def test_steering_equals_a_stock_hook_and_nnsight(setup, monkeypatch):
    for name, size in {"TOKENS": 2, "ROWS": (2,), "FEEDS": 2, "COMPILED": ()}.items():
        monkeypatch.setattr(steering, name, size)
    monkeypatch.setitem(steering.HYBRID, "num_hidden_layers", 4)
    assert (steering.benchmark(setup)["difference"] < 1e-4).sum() == 6


def test_everyday_jobs_equal_those_of_three_libraries(setup, monkeypatch):
    monkeypatch.setattr(everyday, "SHAPES", [(2, 6)])
    assert (everyday.benchmark(setup)["difference"] < 1e-4).sum() == 13 * 3 + 4


@pytest.fixture
def offline(monkeypatch):
    """The benchmarks that use GPT-2, on a narrow random one."""
    monkeypatch.setitem(standin._GPT2, "n_embd", 24)
    monkeypatch.setitem(standin._GPT2, "vocab_size", 20_000)
    return Setup(RANDOM, "float32", "cpu", 2, 1)


def test_sweeps_and_circuits_equal_their_peers(offline, monkeypatch):
    monkeypatch.setitem(standin._GPT2, "n_layer", 2)
    monkeypatch.setattr(sweep, "PAIRS", {"one": sweep.PAIRS["no shared prefix"]})
    monkeypatch.setattr(circuit, "MOVERS", {1: [6, 9]})
    monkeypatch.setattr(circuit, "SENDERS", {"layer": [0], "head": [0, 5]})
    assert (sweep.benchmark(offline)["difference"] < 2e-3).sum() == 2
    assert (circuit.benchmark(offline)["difference"] < 1e-4).sum() == 3


def test_collecting_and_probing_equal_their_peers(offline, monkeypatch):
    monkeypatch.setitem(standin._GPT2, "n_layer", 4)
    monkeypatch.setattr(probing, "TEXTS", 16)
    assert (probing.benchmark(offline)["difference"] < 2e-3).sum() == 4


def test_each_kind_of_probe_scores_as_its_peer_does(offline, monkeypatch):
    monkeypatch.setitem(standin._GPT2, "n_layer", 2)
    monkeypatch.setattr(tools, "EXAMPLES", [100])
    differences = tools.benchmark(offline)["difference"].dropna().droplevel([1, 2])
    exact = [f"{kind} probe" for kind in ("logistic", "ridge", "regression", "mean difference")]
    assert len(differences) == 6 and (differences[exact] < 1e-4).all()


def test_a_collection_is_weighed_with_what_it_stores(offline, monkeypatch):
    monkeypatch.setitem(standin._GPT2, "n_layer", 2)
    found = memory.collected(offline.on_gpt2(), 10, -1)
    assert found["activations"] == 10 * 2 * 24 * 4 / 1e6 and found["peak"] > 100


def test_each_timed_command_succeeds(offline, monkeypatch):
    def in_this_process(code, *arguments):
        monkeypatch.setattr(sys, "argv", ["-c", *map(str, arguments)])
        try:
            exec(code, {})
        except SystemExit as stop:
            assert stop.code in (0, None, commands.BREACHED)

    monkeypatch.setitem(standin._GPT2, "n_layer", 2)
    monkeypatch.setattr(standin, "_SMOLLM2", {**tiny.GROUPED, "vocab_size": 2000})
    small = {"TEXTS": [60], "EPISODES": [2], "STEPS": [1], "TRAINED": ["fuser --no-audit"]}
    skipped = dict.fromkeys(["STUDIES", "SAMPLES", "PASSAGE_WORDS"], ())
    for name, value in {"_python": in_this_process, **small, **skipped}.items():
        monkeypatch.setattr(commands, name, value)
    assert commands.benchmark(offline).count().tolist() == [14, 7, 1]


def test_three_ways_to_reach_partners_are_timed(setup):
    assert list(addressed.benchmark(setup).index) == ["addressed", "text-tagged", "plain"]


def test_forks_are_timed_at_each_length(setup, monkeypatch):
    monkeypatch.setattr(forks, "FORKS", 2)
    assert tuple(forks.benchmark(setup).index) == forks.LENGTHS


def test_rings_are_timed_at_each_size(setup, monkeypatch):
    monkeypatch.setattr(ring, "SIZES", (2, 3))
    assert tuple(ring.benchmark(setup).index) == ring.SIZES


def test_awkward_shapes_equal_the_same_work_cut_up(setup, monkeypatch):
    for name, size in {"CHOICES": 300, "FEEDS": 20, "TOKENS": 3}.items():
        monkeypatch.setattr(growth, name, size)
    assert (growth.benchmark(setup)["difference"] < 1e-4).sum() == 4


def test_the_random_model_runs_the_papers_sample_with_no_download(monkeypatch):
    monkeypatch.setattr(standin, "_QWEN3_4B", {**tiny.GROUPED, "head_dim": 8, "vocab_size": 20_000})
    setup = Setup(RANDOM, "bfloat16", "cpu", 4, 1)
    short = {"note_tokens": 3, "reflection_tokens": 3, "questions": ["rule", "current"]}
    table = sample.benchmark(setup, **short)
    minutes, main = table["forecast minutes"], table.loc["episodes"]
    assert minutes["episodes"] == pytest.approx(main["seconds"] * 150 / 60)
    assert minutes["whole sample"] > minutes["episodes"]
    words = "Which priority was Robin assigned?"
    assert len(setup.model.encode(words)) == 6


def test_the_command_prints_its_table_and_refuses_bad_input(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(standin, "_QWEN3_4B", {**tiny.GROUPED, "head_dim": 8, "vocab_size": 2000})
    main(["questions"], RANDOM, rows=1, repeats=1)
    assert "the paper's method" in capsys.readouterr().out
    for arguments, message in [
        ((["forks"], RANDOM, "float32", "nowhere"), "not available"),
        ((["questions"], str(tiny.save(tmp_path, "mistral"))), "sliding windows"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(*arguments)


def test_a_peer_with_other_numbers_is_refused(setup):
    def ours():
        ctx = bl.Context(setup.model)
        ctx.feed({"A": [5, 6]})
        return ctx.logits("A")

    with pytest.raises(bl.BridgelensError, match="wrong differs"):
        race.race(setup.model, ours, {"wrong": lambda: ours() + 0.01}, {}, 1)
    with pytest.raises(bl.BridgelensError, match="broken differs"):
        race.race(setup.model, ours, {"broken": lambda: ours() * torch.nan}, {}, 1)
