"""The probe-and-patch procedure, against torch hooks on a stock model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import Circuit

import bridgelens as bl
from bridgelens.designs.patching.episodes import Episode, FollowUp, PatchPair
from bridgelens.designs.patching.fitting import probe_rows
from bridgelens.designs.patching.locating import Located, choose
from bridgelens.designs.patching.patches import Shifts, patch_rows, shifts, site_merits
from bridgelens.designs.patching.procedure import Procedure
from bridgelens.designs.patching.reading import activations
from bridgelens.designs.patching.scores import Probed, probe_estimates

NOUNS = [
    "apple",
    "river",
    "tower",
    "table",
    "queen",
    "dragon",
    "tiger",
    "camera",
    "garden",
    "window",
]
SPLITS = {"train": "The", "validation": "Your", "test": "My", "held-out": "Which"}
CHOICES = [" New York", " Paris capital"]
TURNS = [{"role": "assistant", "content": ""}, {"role": "user", "content": "What now"}]
QUESTIONS = [FollowUp("", CHOICES, 1), FollowUp(TURNS, CHOICES)]
PROCEDURE = Procedure("ridge", controls=2, randoms=2)


def episode(word, noun, label, split="", aside=""):
    chat = [{"role": "user", "content": f"{SPLITS.get(split, 'A')} {noun} is {word} now"}]
    places = {"word": word, "last": -1}
    return Episode(chat, places, label, word + noun, noun, split, QUESTIONS, aside or noun)


EPISODES = [
    episode(word, noun, label, split)
    for split in SPLITS
    for noun in NOUNS[:4]
    for word, label in [("lowest cost", "cheap"), ("fastest delivery", "fast")]
]
# Their places have 2 and 2, 3 and 1, and 1 and 3 tokens.
PAIRS = [
    PatchPair(episode(a, noun, "cheap"), episode(b, noun, "fast", aside="tower"), None, control)
    for a, b, noun in [
        ("lowest cost", "fastest delivery", "apple"),
        ("right code word", "highest", "river"),
        ("option", "another decision study", "table"),
    ]
    for control in [episode("lowest cost", "queen", "cheap")]
]


@pytest.fixture(scope="module")
def artifact():
    return choose(pd.DataFrame(probe_rows(PROCEDURE, tiny.chat_model("llama"), EPISODES)))


@pytest.fixture(scope="module")
def rows(artifact):
    return pd.DataFrame(patch_rows(PROCEDURE, tiny.chat_model("llama"), PAIRS, Located(artifact)))


def ids_of(one, question=0):
    chat = [*one.chat, *TURNS * question]
    return tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def positions(one, place):
    if place == "last":
        return [len(ids_of(one)) - 1]
    wanted, ids = tiny.tokenizer().encode(f" {one.places[place]}"), ids_of(one)
    start = next(n for n in range(len(ids)) if ids[n : n + len(wanted)] == wanted)
    return list(range(start, start + len(wanted)))


@torch.no_grad()
def stock(ids, layer, edit):
    """The logits of the stock model, with `edit` applied in place to a layer's output."""
    model = tiny.pair("llama")[0]
    handle = model.model.layers[layer].register_forward_hook(lambda *call: edit(call[2][0]))
    try:
        return model(torch.tensor([ids])).logits[0]
    finally:
        handle.remove()


def residual(one, layer):
    seen = []
    stock(ids_of(one), layer, seen.append)
    return seen[0]


def by_hand(one, question, layer, at, change):
    def add(x):
        x[at] += change

    ids, scores = ids_of(one, question), []
    for choice in map(tiny.tokenizer().encode, CHOICES):
        logs = stock(ids + choice, layer, add).log_softmax(-1)
        scores.append(sum(logs[len(ids) - 1 + n, token] for n, token in enumerate(choice)))
    return torch.stack(scores).softmax(0).numpy()


def gap(pair, donor, place, layer):
    at, theirs = positions(pair.target, place), positions(donor, place)
    theirs = [theirs[max(0, len(theirs) - len(at) + n)] for n in range(len(at))]
    return residual(donor, layer)[theirs] - residual(pair.target, layer)[at]


def test_activations_are_the_mean_over_a_place():
    found = activations(tiny.chat_model("llama"), [p.target for p in PAIRS], [1])
    for (place, layer), x in found.items():
        expected = [residual(p.target, layer)[positions(p.target, place)].mean(0) for p in PAIRS]
        np.testing.assert_allclose(x, torch.stack(expected), atol=1e-4)
    assert list(found) == [("word", 1), ("last", 1)]


def test_every_patch_from_a_donor_equals_a_hook_on_the_stock_model(artifact, rows):
    located = Located(artifact)
    real = rows[~rows["patch"].str.contains("random")]
    assert set(real["patch"]) == {"whole", "whole-control", "subspace", "aside", "control"}
    assert [len(positions(p.target, "word")) for p in PAIRS] == [2, 3, 1]
    for row in real.itertuples():
        pair = next(p for p in PAIRS if p.target.group == row.group)
        donor = pair.control if "control" in row.patch else pair.donor
        change = gap(pair, donor, row.place, row.layer)
        if "whole" not in row.patch:
            variable = "aside" if row.patch == "aside" else "label"
            basis = located.subspace(row.place, row.layer, variable)
            change = change @ basis.T @ basis
        where = (pair.target, row.question, row.layer, positions(pair.target, row.place))
        before, after = by_hand(*where, 0), by_hand(*where, change)
        np.testing.assert_allclose([row.before, row.after], [before, after], atol=1e-4)
        toward = QUESTIONS[row.question].answer
        assert row.shift == pytest.approx(after[toward] - before[toward], abs=1e-4)
        odds = [np.log(p[toward] / p[1 - toward]) for p in (before, after)]
        assert [row.log_odds, row.log_odds + row.log_odds_shift] == pytest.approx(odds, abs=1e-3)
        assert row.tv == pytest.approx(abs(row.shift), abs=1e-5)
        assert row.size == pytest.approx(change.norm().item(), abs=1e-3)
    assert real["tv"].max() > 0.01


def test_shifts_in_log_odds_equal_those_of_a_hook_on_the_stock_model(artifact):
    located, sites = Located(artifact), [("word", 0), ("word", 1), ("last", 1)]
    pairs = [replace(pair, control=None) for pair in PAIRS]
    found = shifts(tiny.chat_model("llama"), pairs, located, sites, whole="donor")

    def log_odds(pair, place, layer, change):
        at = positions(pair.target, place)
        first, second = (np.log(by_hand(pair.target, q, layer, at, change)) for q in (0, 1))
        return (first[1] - first[0] + second[0] - second[1]) / 2

    np.testing.assert_allclose(found.before, [log_odds(p, "word", 0, 0) for p in pairs], atol=1e-3)
    for (patch, site), moved in found.by_patch.items():
        basis = located.subspace(*site) if patch == "subspace" else torch.eye(32)
        after = [log_odds(p, *site, gap(p, p.donor, *site) @ basis.T @ basis) for p in pairs]
        np.testing.assert_allclose(found.before + moved, after, atol=1e-3)
    assert len(found.by_patch) == 6 and abs(found.by_patch["whole", ("word", 0)]).max() > 0.05


def test_a_random_patch_moves_each_token_as_far_as_the_real_one_within_its_rank(
    artifact, monkeypatch
):
    graphs, fork = [], bl.Context.fork
    monkeypatch.setattr(bl.Context, "fork", lambda s, g=None: graphs.append(g) or fork(s, g))
    pair, located = PAIRS[1], Located(artifact)
    found = pd.DataFrame(
        patch_rows(
            PROCEDURE, tiny.chat_model("llama"), [pair], Located(artifact), every_layer=False
        )
    )
    steering = [g.edges for g in graphs if g and g.edges and isinstance(g.edges[0], bl.Steer)]
    changes = [edges[0].vector[0] for edges in steering[3:5]]  # After both wholes and the subspace.

    layer, at = located.chosen["word"], positions(pair.target, "word")
    real = gap(pair, pair.donor, "word", layer) @ located.subspace("word", layer).T
    random = found.query("patch == 'random' and place == 'word' and question == 0")
    for change, after in zip(changes, random["after"], strict=True):
        np.testing.assert_allclose(change.norm(dim=1), real.norm(dim=1), atol=1e-4)
        assert torch.linalg.matrix_rank(change, rtol=1e-4) == 1
        np.testing.assert_allclose(after, by_hand(pair.target, 0, layer, at, change), atol=1e-4)
    assert not torch.allclose(*changes, atol=1e-3)


def test_a_pairs_rows_do_not_depend_on_its_batch(artifact, rows):
    model = tiny.chat_model("llama")
    alone = [
        row for pair in PAIRS for row in patch_rows(PROCEDURE, model, [pair], Located(artifact))
    ]
    pd.testing.assert_frame_equal(pd.DataFrame(alone), rows, atol=1e-4)


def test_a_patch_reads_only_the_tokens_from_its_place_on(artifact):
    def cost(opening, randoms):
        def changed(one):
            chat = [{"role": "system", "content": opening}, *one.chat]
            return replace(one, chat=chat, places={"last": -1}, questions=[FollowUp("", "ab")])

        model, pair = (
            tiny.chat_model("llama"),
            PatchPair(changed(PAIRS[0].target), changed(PAIRS[0].donor)),
        )
        before = model.usage.tokens
        patch_rows(replace(PROCEDURE, randoms=randoms), model, [pair], Located(artifact))
        return model.usage.tokens - before

    assert cost("word " * 40, 12) - cost("word " * 40, 2) == 2 * 10  # The label's and the aside's.


def test_a_word_at_the_place_is_read_by_the_bag_of_words_too_but_word_order_is_not():
    """The first word after "mark" is copied onward. Both words are in every episode."""
    circuit = Circuit(" ".join([*NOUNS, *SPLITS.values(), "then stop"]), noise=8, layers=2)
    circuit.word("up", way=1, is_up=1)
    circuit.word("down", way=1)
    circuit.attend(0, to="way", copy={"is_up": "first_up"}, pick="first")
    episodes = [
        Episode(
            f"{opening} {noun} {a} then {b} stop", {"end": -1, "way": 2}, a, noun + a, noun, split
        )
        for split, opening in SPLITS.items()
        for noun in NOUNS
        for a, b in [("up", "down"), ("down", "up")]
    ]
    found = pd.DataFrame(probe_rows(PROCEDURE, circuit.load(), episodes))
    table = probe_estimates(found).set_index(["place", "measure"])["estimate"]
    assert table["end", "held_out_accuracy"] == table["way", "held_out_accuracy"] == 1
    assert (table["end", "over_words"], table["way", "over_words"]) == (0.5, 0)
    for baseline in ("words", "embeddings"):
        lead = Probed(found).over(baseline, 0.1).estimate
        assert (lead.n, lead.estimate) == (len(NOUNS), 0.5 * (baseline == "words"))


@pytest.mark.parametrize(("smallest", "best"), [(0.05, 3), (0.35, 1), (0.5, 0), (0.95, 3)])
def test_a_site_is_chosen_by_its_patch_among_the_accurate_ones_that_matter(
    smallest, best, monkeypatch
):
    """Each layer has an accuracy, the whole residual's shift and the subspace's."""
    layers = [(0.6, 9, 5), (0.97, 4, 1), (0.96, 2, 2), (1.0, 0, 3)]
    rows = [{"place": "a", "layer": n, "validation_accuracy": x[0]} for n, x in enumerate(layers)]
    found = {
        (patch, ("a", layer)): np.array([values[column]])
        for layer, values in enumerate(layers)
        for column, patch in ((1, "whole-control"), (2, "subspace"))
    }
    for name, value in {
        "patches.choose": None,
        "patches.Located": None,
        "patches.shifts": Shifts(np.zeros(1), found, {}),
        "patches.gaps": np.array([10]),
    }.items():
        monkeypatch.setattr(f"bridgelens.designs.patching.{name}", lambda *_, x=value, **__: x)
    merits = site_merits(None, [], smallest, rows)
    assert merits.index(max(merits)) == best


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"places": {"word": "absent", "last": -1}}, "not in its episode"),
        ({"places": {"word": 0, "last": -1}}, "first token"),
        ({"places": {"last": -1}}, "differ in their places"),
        ({"split": "dev"}, "one of the splits"),
        ({"type": ""}, "a type"),
    ],
)
def test_a_bad_episode_gets_a_clear_error(change, message):
    with pytest.raises(bl.BridgelensError, match=message):
        probe_rows(PROCEDURE, tiny.chat_model("llama"), [replace(EPISODES[0], **change), *EPISODES])


def test_a_layer_that_the_model_lacks_is_refused():
    with pytest.raises(bl.BridgelensError, match="has layers 0 to 2"):
        Procedure(layers=[3]).layers_of(tiny.chat_model("llama"))
