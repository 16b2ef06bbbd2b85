import random

import numpy as np
import pytest
import tiny
import torch
from tokenizers import processors

import bridgelens as bl
from bridgelens import probes

SITE = "blocks.1.hook_resid_post"
WORDS = tiny.WORDS.lower().split()[-60:]


def test_a_group_ignores_case_spacing_and_punctuation_and_nothing_else():
    same = ["Don't stop, café!", "dont  stop CAFE\u0301", "“Don’t” stop-café…"]
    others = ["Don't stop, cafe!", "2 < 3", "2 > 3", "की", "का"]
    assert probes.text_groups(same + others).tolist() == [0, 0, 0, 1, 2, 3, 4, 5]


def test_texts_of_nothing_but_punctuation_are_told_apart_by_it():
    assert probes.text_groups(["(())", "( ( ) )", "())("]).tolist() == [0, 0, 1]
    assert probes.near_copies(["(())", "()()"], ["))((", "(())"]).tolist() == [1, -1]
    with pytest.raises(ValueError, match="--groups"):
        probes.grouped_split(["a", "b"] * 5, [0] * 10)


@pytest.mark.parametrize(
    "texts",
    [
        ["(5*(3-5))", "(3-(3*5))", "(5-(3*5))", "((5*3)-5)"],
        ["What is 3 - 5?", "What is 3 * 5?", "What is 3/5?", "What is 5 - 3?", "What is 35?"],
        ["It is 3.5", "It is -3.5", "It is 3 5", "It is 35", "It is -35", "It is .35"],
        ["x*y", "x/y", "x - y", "x != y", "x = y", "2x-1", "2x*1"],
        ["price * count", "price / count", "price % count", "price count"],
    ],
)
def test_texts_that_differ_in_their_mathematics_are_different_texts(texts):
    assert probes.text_groups(texts).tolist() == list(range(len(texts)))
    for place, text in enumerate(texts):
        assert probes.near_copies([text], texts[:place] + texts[place + 1 :]).tolist() == [-1]


def test_the_spacing_of_a_formula_and_the_marks_of_prose_still_do_not_count():
    formulas = ["What is (3-5)*2?", "what is ( 3 \u2212 5 ) * 2"]
    prose = ["It's a **well-known** fact - I think", "Its a well known fact, I think."]
    assert probes.text_groups(formulas + prose).tolist() == [0, 0, 1, 1]


def test_near_copies_among_thousands_of_texts_from_one_template_are_all_found():
    slots = np.random.default_rng(0).integers([8, 8, 8, 8, 200], size=(3300, 5))
    texts = ["so it went and then a{} b{} c{} d{} e{}".format(*row) for row in slots]
    shared = 5 + (slots[3000:, None] == slots[:3000]).sum(axis=2)
    found = probes.near_copies(texts[3000:], texts[:3000])
    assert (shared[range(300), found] == shared.max(axis=1)).all() and (found >= 0).all()


@pytest.mark.parametrize("leaf", [2, 32])
def test_near_copies_are_those_that_comparing_every_pair_finds(leaf, monkeypatch):
    monkeypatch.setattr("bridgelens.probes.overlap._LEAF", leaf)
    rng = random.Random(0)
    words = sorted(set(WORDS))[:14]
    texts = [" ".join(rng.sample(words, rng.randint(2, 10))) for _ in range(400)]
    others, texts = texts[:200], texts[200:]

    def share(a, b):
        a, b = set(a.split()), set(b.split())
        return len(a & b) / max(len(a), len(b))

    found = probes.near_copies(texts, others)
    best = [max(share(text, other) for other in others) for text in texts]
    assert [
        share(t, others[at]) if at >= 0 else None for t, at in zip(texts, found, strict=True)
    ] == [value if value >= 0.8 else None for value in best]
    assert 20 < (found >= 0).sum() < 180
    assert probes.near_copies(
        ["Ice-cream", "我们今天去学校"], ["x", "icecream", "我们明天去学校"]
    ).tolist() == [1, 2]


def test_random_labels_on_copies_are_at_chance_by_default_and_learnt_if_copies_are_parted():
    rng = random.Random(0)
    bases = [" ".join(rng.sample(WORDS, 4)) for _ in range(60)]
    texts = [f"{mark}{base}" for base in bases for mark in ("", ".", ",", "-", "'")]
    y = np.repeat(np.arange(60) % 2, 5)
    found = probes.collect(
        tiny.chat_model(), texts, "hook_embed", at=[(0, len(t)) for t in texts], pool="mean"
    )
    options = {"probes": "mlp", "controls": 1}
    _, kept = probes.sweep(found, y, **options).best()
    _, parted = probes.sweep(found, y, groups=range(300), **options).best()
    assert kept.accuracy < 0.7 and parted.accuracy > 0.85
    assert "near-copy" in " ".join(parted.notes) and "near-copy" not in " ".join(kept.notes)
    assert probes.text_baseline(texts, y, controls=1).accuracy < 0.7
    assert probes.text_baseline(texts, y, controls=1, split=parted.split).accuracy > 0.9


def test_copies_of_a_few_texts_are_not_split_either():
    texts = [f"{word} river" for word in sorted(set(WORDS))[:6]] * 10
    found = probes.collect(tiny.chat_model(), texts, SITE)
    with pytest.raises(bl.BridgelensError, match="too few groups"):
        probes.sweep(found, [0, 1] * 30, probes="ridge", controls=1)


def test_intervals_count_texts_and_not_their_copies_when_a_split_is_given():
    texts, y = [f"{number} river" for number in range(30)] * 4, [0, 1] * 60
    options = {"split": probes.grouped_split(y, texts), "controls": 1}
    found = probes.collect(tiny.chat_model(), texts, SITE)
    _, probed = probes.sweep(found, y, probes="ridge", **options).best()
    for result in (probed, probes.text_baseline(texts, y, **options)):
        assert list(result.estimates["n"]) == [6] * 3


def test_a_given_test_set_stands_and_the_rest_is_split_by_group():
    y, groups, given = np.arange(200) % 2, np.arange(200) // 2, np.arange(200) >= 160
    split = probes.grouped_split(y, groups, test=given)
    assert ((split == "test") == given).all() and (split[::2] == split[1::2]).all()
    assert ((split == "train").sum(), (split == "validation").sum()) == (120, 40)
    with pytest.raises(bl.BridgelensError, match="true or false"):
        probes.grouped_split(y, test=np.flatnonzero(given))


def test_the_text_alone_wins_where_words_give_the_label_away():
    rng = random.Random(0)
    cues, y = ["good", "bad"], [rng.randrange(2) for _ in range(200)]
    spans, before = rng.choices(WORDS, k=200), [f"{n} {cues[label]} " for n, label in enumerate(y)]
    assert probes.text_baseline(spans, y, before=before, controls=1).accuracy > 0.95
    distant = [text + "and then " * 20 for text in before]
    assert probes.text_baseline(spans, y, before=distant, controls=1).accuracy > 0.9
    assert probes.text_baseline(spans, y, controls=1).accuracy < 0.7
    assert probes.text_baseline(before, y, task="regression", controls=1).r2 > 0.9


def test_an_untrained_model_has_its_own_weights_for_each_seed():
    model = tiny.chat_model()
    readers = [model, *(probes.untrained(model, seed) for seed in (0, 0, 1))]
    real, first, again, other = (probes.collect(one, ["a river"], SITE)[SITE] for one in readers)
    assert (first == again).all() and (first != other).all() and (first != real).all()


@pytest.mark.parametrize("reply", ["end", "assistant river", "the <|im_end|> 🦙 tower"])
def test_a_range_in_a_chat_lies_in_its_last_message_and_not_in_the_template(reply):
    stock, model = tiny.pair("qwen3")
    chat = [{"role": "user", "content": reply}, {"role": "assistant", "content": reply}]
    own = model.tokenizer.encode(reply, split_special_tokens=True)
    header = model.tokenize(chat[:1])
    with torch.no_grad():
        states = stock(torch.tensor([header + own]), output_hidden_states=True).hidden_states[2][0]
    for pool, expected in [("last", states[-1]), ("mean", states[len(header) :].mean(0))]:
        found = probes.collect(model, [chat], SITE, at=[(0, len(reply))], pool=pool)
        np.testing.assert_allclose(found[SITE][0], expected, atol=1e-4)


def test_a_template_that_rewrites_the_reply_is_refused():
    template = tiny.TEMPLATE.replace("message.content", "message.content.split('|')[-1]")
    model = bl.load(tiny.hf(), tokenizer=tiny.tokenizer(template))
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "hm|river"}]
    with pytest.raises(bl.BridgelensError, match="rewrites the last message"):
        probes.collect(model, [chat], SITE, at="words")


def test_a_last_space_is_read_though_the_tokenizer_trims_its_range():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    model = bl.load(tiny.hf(), tokenizer=tokenizer)
    found = probes.collect(model, ["a river "], SITE, at=[[(0, 8), (2, 7)]])
    assert list(found.examples["position"]) == [2, 1]
