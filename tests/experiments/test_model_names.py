"""A folder of weights is one model, however it is spelled."""

from pathlib import Path

from bridgelens import experiments
from bridgelens.experiments.config import protocol
from bridgelens.experiments.store import freezing


def hashed(model):
    return protocol.plan("toy.toml", model=model).protocol.hash()


def test_spellings_of_a_folder_have_one_hash_and_a_missing_one_is_no_hub_name(toy):
    assert hashed("./tiny-model") == hashed("tiny-model/.") == hashed("tiny-model")
    assert hashed("./gpt2") != hashed("gpt2")


def test_a_run_and_a_freeze_under_an_older_spelling_go_on(toy, here, monkeypatch, batches):
    with monkeypatch.context() as before:
        before.setattr(protocol, "normalise", str)
        freezing.freeze(protocol.plan("toy.toml", model="./tiny-model"))
        first = experiments.run("toy.toml", model="./tiny-model")
    assert first.manifest.model == "./tiny-model"
    batches.items.clear()
    for model in ("./tiny-model", "tiny-model", here / "tiny-model"):
        assert experiments.run("toy.toml", model=model).folder == first.folder
    assert batches.items == [] and len(list(Path("runs").iterdir())) == 1
    assert experiments.run("toy.toml", model="tiny-model", out="new").departures == []
