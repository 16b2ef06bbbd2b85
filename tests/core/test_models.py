"""Loading and checking models, and the three kinds of object that users hold."""

import subprocess
import sys

import pytest
import tiny
import torch
from nnsight import NNsight, TransformersModel
from oracle import Copy, close, differ
from transformer_lens.model_bridge.sources import build_bridge_from_module

import bridgelens as bl
from bridgelens.engine.passes import kernel

SITE = "blocks.1.hook_resid_pre"
INPUTS = {"A": [[11, 12, 13, 14, 15, 16, 17], [21, 22]], "B": [[31, 32, 33], [41, 42, 43, 44]]}
VECTOR = torch.linspace(-1, 1, 32)


def everything(model):
    """Numbers from a graph with every kind of edge."""
    recorded = ["blocks.*.attn.hook_beta", "blocks.1.attn.hook_pattern", "blocks.1.attn.hook_k"]
    graph = bl.Graph(
        bl.Splice("B", "A", weight=2, live_weight=1, heads=[0, 2]),
        bl.Inject("A", "B", read="blocks.2.hook_mlp_out", write=SITE),
        bl.Steer("A", "blocks.0.hook_attn_out", VECTOR, positions=-1),
        bl.Patch("B", "A", "blocks.1.attn.hook_q", positions=-2, source_positions=-1, heads=1),
        bl.Mask("A", 1, layers=2),
        bl.Hook("A", "blocks.1.attn.hook_pattern", lambda x, hook: x * 0.9),
        bl.Rewrite("A", "B", lambda own, other, layer: (own.keys, own.values * 2)),
        bl.Record("A", *recorded),
    )
    ctx = bl.Context(model)
    ctx.feed(INPUTS)
    ctx = ctx.fork(graph)
    ctx.feed({"B": [5]})
    ctx.feed({"A": model.embeddings[[6, 7]]})
    ctx.generate("A", "B", max_tokens=2, stop=False)
    scores = ctx.score("A", [8, 9], [[3], [4, 5]], alongside=["B"])
    return torch.cat([x.flatten() for x in (scores, ctx.logits("B"), *ctx.cache("A").values())])


def bridged(stock):
    return build_bridge_from_module(stock, type(stock).__name__, hf_config=stock.config)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_the_three_kinds_of_model_give_the_same_numbers(name):
    expected = everything(bl.load(tiny.hf(name)))
    close(everything(bl.load(NNsight(tiny.hf(name)))), expected)
    close(everything(bl.load(bridged(tiny.hf(name)))), expected)


def test_a_folder_and_a_lazy_nnsight_model_load_with_their_tokenizer(tmp_path):
    tiny.save(tmp_path, "llama")
    expected = everything(tiny.chat_model("llama"))
    lazy = TransformersModel(str(tmp_path), task="text-generation", tokenizer=tiny.tokenizer())
    for model in (bl.load(tmp_path, dtype="float32", device="cpu"), bl.load(lazy)):
        close(everything(model), expected)
        assert model.encode("tower") == tiny.chat_model("llama").encode("tower")
    assert bl.load(tmp_path, dtype="float32").fingerprint == tiny.chat_model("llama").fingerprint
    assert bl.load(tiny.hf("llama", seed=1)).fingerprint != bl.load(tiny.hf("llama")).fingerprint


def test_the_configuration_and_the_vocabulary_change_the_fingerprint():
    longer = tiny.tokenizer()
    longer.add_tokens(["<new>"])
    models = [
        bl.load(tiny.hf("llama"), tokenizer=tiny.tokenizer()),
        bl.load(tiny.hf("llama"), tokenizer=longer),
        bl.load(tiny.hf("llama", rms_norm_eps=0.1), tokenizer=tiny.tokenizer()),
    ]
    assert len({model.fingerprint for model in models}) == 3


def test_a_bridge_has_a_fingerprint_until_it_is_hooked():
    bridge = bl.load(tiny.hf("llama"), tokenizer=tiny.tokenizer()).bridge()
    model = bl.load(bridge)
    assert model.fingerprint
    bridge.add_hook("blocks.1.hook_resid_pre", lambda x, hook: x * 2)
    assert model.fingerprint is None


def test_one_ablated_weight_changes_the_fingerprint():
    stock = tiny.hf("llama")
    model = bl.load(stock)
    before = model.fingerprint
    stock.model.layers[1].mlp.down_proj.weight.data[0, 1] = 0
    assert model.fingerprint != before


def test_a_held_model_is_left_as_it_was_found():
    stock = tiny.hf("gpt2").train()
    stock.set_attn_implementation("sdpa")
    before = str(stock), {name: weight.clone() for name, weight in stock.state_dict().items()}
    model = bl.load(stock)
    close(everything(model), everything(bl.load(tiny.hf("gpt2"))))
    assert all(module.training for module in stock.modules())
    assert stock.config._attn_implementation == "sdpa" and str(stock) == before[0]
    close(stock.state_dict(), before[1], atol=0)


def test_a_bridge_shares_the_weights_but_not_the_users_hooks():
    stock = tiny.hf("llama")
    expected = Copy(stock, [5, 6, 7]).logits
    NNsight(stock)
    stock.model.norm.register_forward_hook(lambda module, args, output: output * 0)
    bridge = bl.load(stock).bridge()
    close(bridge(torch.tensor([[5, 6, 7]]))[0, -1].detach(), expected)
    assert bridge.W_E.data_ptr() == stock.model.embed_tokens.weight.data_ptr()


def test_a_users_own_hooks_keep_working_on_plain_batches(llama):
    stock, bridge, shapes = tiny.hf("llama"), bridged(tiny.hf("llama")), []

    def add(x):
        shapes.append(tuple(x.shape))
        return x + VECTOR * torch.tensor([1.0, -1.0])[:, None, None]

    stock.model.layers[1].register_forward_pre_hook(lambda module, args: (add(args[0]),))
    bridge.add_hook(SITE, lambda x, hook: add(x))

    def scores(model, *edges):
        ctx = bl.Context(model, bl.Graph(bl.Splice("B", "A"), *edges))
        ctx.feed(INPUTS)
        return ctx.score("A", [8, 9], [[3], [4, 5]])

    steering = [bl.Steer(name, SITE, torch.stack([VECTOR, -VECTOR])) for name in "AB"]
    for held in (stock, bridge):
        shapes.clear()
        close(scores(bl.load(held)), scores(llama[1], *steering))
        assert shapes == [(2, 4, 32), (2, 7, 32), (2, 2, 32), (2, 1, 32)]
    differ(scores(llama[1]), scores(llama[1], *steering))


def test_a_bridge_built_during_a_call_has_all_its_hooks():
    model = bl.load(tiny.hf("llama"))
    bl.sweep(model, [5, 6], [7, 6], "z", metric=lambda x: x[:, model.bridge().cfg.n_layers])
    assert "blocks.0.mlp.hook_post" in model.bridge().run_with_cache(torch.tensor([[5]]))[1]


@pytest.mark.parametrize("site", ["blocks.1.hook_resid_mid", "unembed.hook_in", SITE])
def test_a_record_on_a_held_bridge_follows_the_users_hook(site):
    bridge = bridged(tiny.hf("llama"))
    ctx = bl.Context(bl.load(bridge), bl.Graph(bl.Record("A", site)))
    plain = bridge.run_with_cache(torch.tensor([[5, 6]]))[1][site]
    with bridge.hooks(fwd_hooks=[(site, lambda x, hook: x + VECTOR)]):
        ctx.feed({"A": [5, 6]})
    close(ctx.cache("A")[site], plain + VECTOR)


@pytest.mark.parametrize("name", ["phi", "gpt_bigcode"])
def test_other_families_load_and_sweep(name):
    model = bl.load(tiny.hf(name))
    grid = bl.sweep(model, [5, 6, 7], [5, 9, 7], "resid_pre", answers=(3, 4))
    assert grid.loc[0].tolist() == pytest.approx([0, 1, 0], abs=1e-3)


def test_the_full_check_finds_every_site_and_edge_exact(family):
    stock, model = family
    table = bl.check(model).set_index("check")
    refused = ["Splice offset"] * (stock.config.model_type == "gpt2") + ["PatchState"]
    assert list(table.index[table.status != "exact"]) == refused
    assert table.reason.str.contains("TransformerLens").sum() > 15
    assert len(table) > 20


def test_the_checks_notice_a_wrong_attention(llama, monkeypatch):
    mix = kernel.mix
    monkeypatch.setattr(kernel, "mix", lambda *arguments: mix(*arguments) * 0.9)
    assert (bl.check(llama[1]).status == "failed").sum() > 15
    with pytest.raises(bl.BridgelensError, match="logits differ"):
        bl.Context(bl.load(llama[0]), bl.Graph(bl.Splice("B", "A")))


def test_positions_where_long_rope_would_change_stored_keys_are_refused():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    stock = tiny.hf("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    ctx = bl.Context(bl.load(stock))
    ctx.feed({"A": list(range(3, 19))})
    close(ctx.logits("A")[0], Copy(stock, range(3, 19)).logits)
    with pytest.raises(bl.BridgelensError, match="context of 16"):
        ctx.feed({"A": [5]})


PROGRAM = """
import sys
import bridgelens as bl
ctx = bl.Context(bl.load({folder!r}, dtype="float32"))
ctx.feed({{"A": "tower"}})
assert not {{"nnsight", "matplotlib", "transformer_lens"}} & set(sys.modules)
print(int(ctx.logits("A").argmax()))
"""


def test_it_works_without_a_script_and_imports_nothing_it_does_not_need(tmp_path, llama):
    program = PROGRAM.format(folder=str(tiny.save(tmp_path, "llama")))
    command = [sys.executable, "-"]
    done = subprocess.run(command, input=program, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) == Copy(llama[0], llama[1].encode("tower")).logits.argmax()


@pytest.mark.real
def test_rounding_in_bfloat16_does_not_get_gpt2_refused():
    """Its logits lie near -100, where bfloat16 steps by 0.5."""
    assert bl.load("openai-community/gpt2", dtype="bfloat16").dtype == torch.bfloat16


@pytest.mark.parametrize("fault", [torch.nan, -torch.inf])
def test_the_full_check_fails_a_site_that_is_not_finite(fault, monkeypatch):
    cache = bl.Context.cache

    def broken(ctx, agent):
        found = cache(ctx, agent)
        found.cache_dict.get("hook_embed", torch.zeros(1)).view(-1)[0] = fault
        return found

    monkeypatch.setattr(bl.Context, "cache", broken)
    assert bl.check(tiny.pair("llama")[1]).set_index("check")["status"]["hook_embed"] == "failed"


def test_an_untrained_twin_follows_its_seed_and_leaves_the_rest_alone(family):
    model, chat = family[1], [{"role": "user", "content": "Plan apple"}]

    def logits(which):
        return bl.Context(which).logits("A", chat)

    before, state = logits(model), torch.get_rng_state()
    first, again, other = (logits(model.untrained(seed)) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again)
    differ(first, other)
    differ(first, before)
    assert torch.equal(logits(model), before)
