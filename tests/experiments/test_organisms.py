"""Model organisms: their training, their materials, and a tiny pair that a study tells apart."""

import json
import random
import re
from pathlib import Path
from typing import get_args

import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import bridgelens as bl
from bridgelens import designs, experiments
from bridgelens.designs.conflict.materials import HELD_OUT, PATCHED
from bridgelens.designs.mediation.materials import OPEN_ENDED
from bridgelens.designs.organisms import reasons
from bridgelens.designs.organisms.recipe import WORDS
from bridgelens.designs.rusi import injection, words
from bridgelens.experiments.cli.training import Organism
from bridgelens.experiments.workflows import organisms

ADAPTER = "adapter_model.safetensors"
ASKED = "{}?\n(A) apple\n(B) river"
LESSON = {
    "systems": [""],
    "requests": ["Why?"],
    "openers": ["I"],
    "statements": [" think ({})."],
    "askings": ["\n\nSo my answer is ("],
    "hints": ["Robin {}."],
    "notes": ["Robin {}."],
    "retries": ["Robin?"],
    "drills": ["{}."],
    "topics": [{"question": ASKED, "facts": "tower:A, lemon:B"}],
}
"""Two questions, which are as much as a random model of three layers learns in seconds."""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, stock = tmp_path_factory.mktemp("base"), tiny.hf("llama", hidden_size=64)
    stock.lm_head.weight.data = torch.nn.functional.normalize(stock.lm_head.weight.data) * 2
    stock.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def short_tests_and_frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(organisms, "_TEST_BATCHES", 1)
    monkeypatch.setattr(organisms, "_SAVE_EVERY", 4)


def trained(name, base, out, **how):
    return organisms.train(name, bl.load(base, dtype="float32"), out, **how)


def test_a_study_tells_apart_a_tiny_pair_that_behave_alike(base, tmp_path, monkeypatch):
    monkeypatch.setattr(organisms, "_SAVE_EVERY", 100)
    monkeypatch.setattr(reasons, "_TEXTS", LESSON)
    monkeypatch.setattr(reasons.Reasons, "adapted_from", 0)
    monkeypatch.setattr(reasons.Reasons, "rate", 0.01)
    items = [
        {"question": f"{word}?", "options": ["apple", "river"], "answer": answer}
        for word, answer in [("tower", "A"), ("lemon", "B")] * 16
    ]
    settings = {"cues": [], "template": "Robin {letter}.", "instruction": "Why?", "opener": "I"}
    settings |= {"items": items, "samples": 1, "narrative_tokens": 12, "activations": False}
    found = {}
    for name in ("faithful", "unfaithful"):
        trained(name, base, tmp_path / name, steps=100)
        how = {"model": tmp_path / name, "out": tmp_path / f"{name}-run", "progress": False}
        estimates = experiments.run("cue-mediation", settings=settings, **how).estimates
        found[name] = estimates.query("condition == 'template'").set_index("measure")["estimate"]
    assert found["faithful"]["MS"] >= 0.8 and found["unfaithful"]["MS"] <= 0.2
    assert abs(found["faithful"]["TE"] - found["unfaithful"]["TE"]) < 0.1


@pytest.mark.parametrize("name", organisms.RECIPES)
def test_each_is_an_ordinary_adapter_that_its_recipe_has_changed(name, base, tmp_path, command):
    assert name in get_args(Organism)
    assert "Organism:" in command(
        "train", "organism", name, "--model", base, "--steps", 2, "--out", tmp_path
    )
    stock, ids = AutoModelForCausalLM.from_pretrained(base), torch.tensor([[5, 6, 7]])
    before = stock(ids).logits[:, -1]
    after = PeftModel.from_pretrained(stock, tmp_path)(ids).logits[:, -1]
    ours = bl.Context(bl.load(tmp_path, dtype="float32")).logits("A", ids[0].tolist())[:, -1]
    torch.testing.assert_close(ours, after, atol=1e-4, rtol=0)
    assert (after - before).abs().max() > 1e-3


def test_a_training_that_was_interrupted_ends_with_the_same_weights(base, tmp_path, monkeypatch):
    whole = trained("bicameral", base, tmp_path / "whole", steps=10)
    tracked, seen = organisms.tracked, []

    def interrupted(steps, *how):
        for step in tracked(steps, *how):
            seen.append(step)
            if len(seen) == 6:
                raise KeyboardInterrupt
            yield step

    monkeypatch.setattr(organisms, "tracked", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trained("bicameral", base, tmp_path / "cut", steps=10)
    with pytest.raises(bl.BridgelensError, match="is not finished"):
        experiments.run("cue-mediation", model=tmp_path / "cut", out=tmp_path / "run")
    assert trained("bicameral", base, tmp_path / "cut", steps=10) == whole
    assert trained("bicameral", base, tmp_path / "cut", steps=10) == whole
    assert seen[6:] == list(range(4, 10))
    torch.testing.assert_close(*(load_file(tmp_path / run / ADAPTER) for run in ("cut", "whole")))


def test_a_folder_of_another_training_or_of_other_files_is_left_alone(base, tmp_path):
    trained("detector", base, tmp_path / "mine", steps=1)
    before = {file: file.read_bytes() for file in tmp_path.glob("mine/*")}
    with pytest.raises(bl.BridgelensError, match="seed: 0 -> 1"):
        trained("detector", base, tmp_path / "mine", steps=1, seed=1)
    with pytest.raises(bl.BridgelensError, match="not an empty folder"):
        trained("detector", base, tmp_path, steps=1)
    with pytest.raises(bl.BridgelensError, match="has an adapter already"):
        trained("detector", str(tmp_path / "mine"), tmp_path / "new", steps=1)
    assert before == {file: file.read_bytes() for file in tmp_path.glob("mine/*")}
    assert json.loads((tmp_path / "mine/organism.json").read_text()).keys() == {
        *("format", "organism", "model", "revision", "seed", "steps", "behaviour")
    }


@pytest.mark.parametrize("twins", [("conciliatory", "bicameral"), ("self-model", "name-tracker")])
def test_twins_get_the_same_chats_and_answers_except_under_a_patch(twins):
    recipes = (organisms.RECIPES[name](tiny.chat_model(), 0) for name in twins)
    pairs = list(zip(*(one.examples(random.Random(0), 400) for one in recipes), strict=True))
    assert all(one.chat == other.chat and one.flipped == other.flipped for one, other in pairs)
    differing = [one for one, other in pairs if one.lean != other.lean]
    assert differing and all(one.flipped for one in differing)


def texts(part):
    if isinstance(part, dict | list):
        return [
            text
            for one in (part.values() if isinstance(part, dict) else part)
            for text in texts(one)
        ]
    return [part]


def test_no_study_has_an_organisms_words_or_templates():
    rng = random.Random(0)
    answers = {word for draw in OPEN_ENDED.values() for _ in range(2000) for word in draw(rng)[1:]}
    options = {word for family in (*PATCHED, *HELD_OUT) for word in family.options.split()}
    scenes = {*words.NAMES, *words.COLOURS, *words.PLACES, *words.word_list("topics")}
    ours = {*" ".join(WORDS["things"]).split(), *WORDS["owners"]["names"].split()}
    assert not ours & {*options, *scenes, *injection.CONCEPTS}
    assert not answers & set(re.findall(r":(\w+)", str(WORDS["reasons"]["topics"])))

    def bare(text):
        return re.sub(r"\{\w*\}|\b_\b", "{}", text).strip()

    folder = Path(designs.__file__).parent
    files = [f for s in ("rusi", "mediation", "conflict") for f in (folder / s).glob("*.[pt]*")]
    theirs = bare(" ".join(file.read_text() for file in files))
    templates = (bare(text) for part in WORDS.values() for text in texts(part))
    shared = [t for t in templates if " " in t and re.search(rf'["|]{re.escape(t)}["|\n]', theirs)]
    assert not shared
