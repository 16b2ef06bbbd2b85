"""A folder of weights is one model, however it is spelled."""

from bridgelens import experiments
from bridgelens.experiments.config import protocol
from bridgelens.experiments.store import freezing


def hashed(model):
    return protocol.plan("toy.toml", model=model).protocol.hash()


def test_spellings_of_a_folder_have_one_hash_and_a_missing_one_is_no_hub_name(toy):
    assert hashed("./tiny-model") == hashed("tiny-model/.") == hashed("tiny-model")
    assert hashed("./gpt2") != hashed("gpt2")


def test_a_run_and_a_freeze_go_on_under_another_spelling(toy, here, batches):
    freezing.freeze(protocol.plan("toy.toml", model=str(here / "tiny-model")))
    assert experiments.run("toy.toml", model="./tiny-model", out="out").departures == []
    batches.items.clear()
    experiments.run("toy.toml", model=here / "tiny-model", out="out")
    assert batches.items == []
