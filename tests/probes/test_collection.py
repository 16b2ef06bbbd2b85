import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from tokenizers.processors import TemplateProcessing

import bridgelens as bl
from bridgelens import probes
from bridgelens.engine.passes.forward_pass import ForwardPass

SITE = "blocks.2.hook_resid_pre"
TEXTS = ["apple", "The zebra, naïvely, crossed 船 twice", "queen of the river tower", "a b"]


@pytest.fixture(scope="module")
def model():
    return tiny.chat_model("gpt2")  # its learned positions would show any shift from padding


@pytest.fixture(scope="module")
def stock():
    """The stock model's states at SITE for one input alone."""
    hf, tokenizer = tiny.hf("gpt2"), tiny.tokenizer()

    @torch.no_grad()
    def states(given):
        ids = tokenizer.encode(given) if isinstance(given, str) else given
        return hf(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0].numpy()

    return states


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("batch_tokens", [1, 2048])
@pytest.mark.parametrize("at", [-1, 0])
def test_a_position_equals_the_stock_model_on_each_text_alone(model, stock, at, batch_tokens):
    found = probes.collect(model, TEXTS, SITE, at=at, batch_tokens=batch_tokens)
    close(found[SITE], [stock(text)[at] for text in TEXTS])


def test_tokens_come_in_the_order_of_the_inputs(model, stock):
    found = probes.collect(model, TEXTS, SITE, at="tokens", batch_tokens=30)
    close(found[SITE], np.concatenate([stock(text) for text in TEXTS]))
    third = found.examples.query("input == 2")
    assert "".join(third["text"]) == TEXTS[2]
    assert list(third["position"]) == list(range(len(third)))


@pytest.mark.parametrize("pool", ["first", "last", "mean"])
def test_a_word_pools_its_own_tokens(model, stock, pool):
    words = ["queen", "zebra", "naïvely", "New York", "船"]
    sizes = [len(model.encode(word if word == "queen" else f" {word}")) for word in words]
    parts = np.split(stock(" ".join(words)), np.cumsum(sizes)[:-1])
    # A space that is a token by itself belongs to no word.
    parts = [
        part[1:] if model.encode(f" {word}")[:1] == model.encode(" ") else part
        for word, part in zip(words, parts, strict=True)
    ]
    expected = [{"first": p[0], "last": p[-1], "mean": p.mean(axis=0)}[pool] for p in parts]
    found = probes.collect(model, [["a"], words], SITE, at="words", pool=pool)
    close(found[SITE][1:], expected)
    assert list(found.examples["text"]) == ["a", *words]
    assert max(map(len, parts)) > 1


def test_plain_text_is_split_into_words_and_punctuation(model):
    found = probes.collect(model, TEXTS[1:2], SITE, at="words").examples["text"]
    assert list(found) == ["The", "zebra", ",", "naïvely", ",", "crossed", "船", "twice"]


def test_ranges_and_spans_read_the_same_place_as_the_text_cut_there(model, stock):
    texts = ["a zebra ran", "the old river tower fell"]
    expected = [stock("a zebra")[-1], stock("the old river")[-1]]
    close(probes.collect(model, texts, SITE, at=bl.Span(["zebra", "river"]))[SITE], expected)
    found = probes.collect(model, texts, SITE, at=[(2, 7), [(8, 13), (0, 3)]])
    close(found[SITE], [*expected, stock("the")[-1]])


def test_chats_go_through_the_template(model, stock):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    ids = model.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    close(probes.collect(model, chats, SITE)[SITE], [stock(row)[-1] for row in ids])


def test_a_text_gets_one_opening_token_as_it_does_when_fed(stock):
    tokenizer = tiny.tokenizer(bos_token="<|endoftext|>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    model = bl.load(tiny.hf("gpt2"), tokenizer=tokenizer)
    found = probes.collect(model, ["apple", "<|endoftext|>apple"], SITE, at=[(0, 5), (13, 18)])
    close(found[SITE], [stock([0, *model.encode("apple")])[-1]] * 2)


def test_a_special_tokens_spelling_can_stay_text(model):
    for literal in (False, True):
        found = probes.collect(model, ["<|im_end|>"], SITE, at="tokens", literal=literal)
        assert (len(found.examples) > 1) == literal


def test_ids_need_no_tokenizer(stock):
    model = bl.load(tiny.hf("gpt2"))
    close(probes.collect(model, torch.tensor([[5, 6, 7]]), SITE)[SITE], stock([5, 6, 7])[-1:])
    with pytest.raises(bl.BridgelensError, match="needs a fast tokenizer"):
        probes.collect(model, ["text"])


def test_every_layer_is_recorded_in_one_pass():
    hf, passes = tiny.hf("gpt2"), []
    model = bl.load(hf, tokenizer=tiny.tokenizer())
    probes.collect(model, ["apple"])  # the model checks itself on first use
    hf.transformer.h[0].mlp.register_forward_hook(lambda *_: passes.append(1))
    found = probes.collect(model, TEXTS, ["hook_embed", "blocks.*.attn.hook_z"])
    assert len(passes) == 1
    assert [values.shape for values in found.values()] == [(4, 32)] * 4
    with pytest.raises(bl.BridgelensError, match="'hook_pos_embed' was not collected"):
        found["hook_pos_embed"]


def test_what_is_past_the_budget_goes_to_disk_and_reads_back_the_same(model, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = {"at": "tokens", "batch_tokens": 100}
    held = probes.collect(model, TEXTS * 10, **options)
    size = sum(values.nbytes for values in held.values())
    spilled = probes.collect(model, TEXTS * 10, **options, max_bytes=size / 4)
    for site in held:
        np.testing.assert_array_equal(spilled[site], held[site])
    assert spilled._store._file.fileno()
    assert not any(tmp_path.iterdir())

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(bl.BridgelensError, match="Set TMPDIR"):
        probes.collect(model, TEXTS, max_bytes=0)


def test_a_fitted_subspace_goes_straight_into_patch_and_steer(model):
    others = tiny.WORDS.split()[:60]
    texts = [f"{word} {other} is" for other in others for word in ("apple", "river")]
    x = probes.collect(model, texts, SITE)[SITE]
    result = probes.train(x, [text.split()[0] for text in texts], controls=1)

    def read(*edges):
        ctx = bl.Context(model, bl.Graph(*edges, bl.Record("A", SITE, positions=-1)))
        ctx.feed({"B": "river user is", "A": "apple user is"})
        return result.probe.decision_function(ctx.cache("A")[SITE][:, 0])[0]

    own, donor = result.probe.decision_function(probes.collect(model, texts[2:4], SITE)[SITE])
    assert read() == pytest.approx(own, abs=1e-3) and own < donor - 0.5
    patch = bl.Patch("B", "A", SITE, positions=-1, subspace=result.subspace)
    assert read(patch) == pytest.approx(donor, abs=1e-3)
    for vector in (result.subspace, result.probe.direction("river")):
        moved = read(bl.Steer("A", SITE, vector, gain=2, positions=-1)) - own
        assert moved == pytest.approx(2 * np.linalg.norm(result.probe.coef_), rel=1e-3)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("one text", {}, "Put a single one in a list"),
        (["a", ""], {}, "In input 1: '' is not an input"),
        (["a", "a b c d"], {"at": 2}, "In input 0: "),
        (["a b", "a c"], {"at": bl.Span("b")}, "In input 1: "),
        (pd.Series(["a", "é" * 3000], pd.Index([2, 7], name="line")), {}, "In line 7: "),
        (["a", "b"], {"at": [(0, 1)]}, "2 inputs, but `at` has 1"),
        (["a", "b"], {"at": [(0, 1), (0, 9)]}, "In input 1: characters 0 to 9"),
        (["a"], {"at": [[]]}, "no word or"),
        ([[1, 2]], {"at": "words"}, "need text"),
        (["a"], {"at": "sentences"}, "at is 'sentences'"),
        (["a"], {"pool": "min"}, "pool is 'min'"),
        (["a"], {"sites": "blocks.9.hook_resid_pre"}, "^(?!In input).*This model has no site"),
        (["a"], {"sites": "blocks.0.attn.hook_pattern"}, "no fixed width"),
    ],
)
def test_bad_input_is_named(model, inputs, options, message):
    with pytest.raises(bl.BridgelensError, match=message):
        probes.collect(model, inputs, **options)


def test_a_whole_input_is_pooled_or_kept_token_by_token(model, stock):
    every = probes.collect(model, TEXTS, SITE, pool="none")[SITE]
    for pool, of in [("mean", np.mean), ("max", np.max), ("first", lambda x, axis: x[0])]:
        expected = [of(stock(text), axis=0) for text in TEXTS]
        for found in (probes.collect(model, TEXTS, SITE, pool=pool)[SITE], every.pooled(pool)):
            np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(every[[3, 1]][1], stock(TEXTS[1]), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_folder_resumes_after_a_crash_and_refuses_another_job(
    model, dtype, tmp_path, monkeypatch
):
    options = {"at": "words", "batch_tokens": 1, "dtype": dtype, "out": tmp_path / "kept"}
    record, calls = probes.collection._record, []

    def failing(*given):
        calls.append(given)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return record(*given)

    monkeypatch.setattr(probes.collection, "_record", failing)
    with pytest.raises(KeyboardInterrupt):
        probes.collect(model, TEXTS, **options)
    with pytest.raises(bl.BridgelensError, match="unfinished"):
        probes.Activations.load(tmp_path / "kept")
    probes.collect(model, TEXTS, **options | {"batch_tokens": 2048})
    assert [len(ids) for _, ids, *_ in calls] == [1, 1, 1, len(TEXTS) - 2]

    loaded, held = (
        probes.Activations.load(tmp_path / "kept"),
        probes.collect(model, TEXTS, at="words"),
    )
    assert list(loaded) == list(held) and loaded.examples.equals(held.examples)
    for site in held:
        np.testing.assert_allclose(
            loaded[site], held[site], atol=1e-5, rtol=0 if "32" in dtype else 1e-2
        )
    for change, cause in [
        ({"inputs": TEXTS[::-1]}, "other inputs"),
        ({"pool": "mean"}, "pool='last'"),
        ({"at": -1}, "value of `at`"),
        ({"dtype": "float32" if "16" in dtype else "float16"}, f"dtype='{dtype}'"),
        ({"sites": "hook_embed"}, "`sites`.*it has blocks.0.hook_resid_post"),
    ]:
        with pytest.raises(bl.BridgelensError, match=cause):
            probes.collect(model, **{"inputs": TEXTS, **options, **change})
    with pytest.raises(bl.BridgelensError, match="other files"):
        probes.collect(model, TEXTS, out=tmp_path)


def test_batches_repeat_their_shapes_so_that_cached_kernels_do_not_pile_up(model, monkeypatch):
    texts = [np.random.default_rng(n).integers(3, 200, 64 + n // 10).tolist() for n in range(640)]
    tokens, grids, run = [], [], ForwardPass.run

    def noted(self):
        tokens.append(self.ids.numel())
        grids.append(self.view.batch.shape)
        return run(self)

    monkeypatch.setattr(ForwardPass, "run", noted)
    probes.collect(model, texts, "hook_embed")
    assert len(tokens) > 30 and len(set(tokens)) <= 5 and len(set(grids)) <= 10


def test_a_folder_of_format_1_still_opens():
    found = probes.Activations.load(Path(__file__).with_name("samples") / "activations-v1")
    expected = tiny.hf("llama").get_input_embeddings().weight[[6, 7]].detach()
    np.testing.assert_allclose(found["hook_embed"], expected, atol=1e-6)
    assert found.examples["position"].tolist() == [1, 0]
