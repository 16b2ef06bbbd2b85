"""Recurrent layers, shared keys, latent attention, and models that keep their own attention."""

import functools
import random

import every_model
import pytest
import tiny
import torch
from mixed_oracle import Reader
from oracle import Hide, Link, close, differ
from templates import ALWAYS_THINKS, MAY_THINK
from transformers import DynamicCache

import bridgelens as bl

HYBRIDS = ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "lfm2", "granitemoehybrid"]
NINE = [*HYBRIDS, "gemma3n_text", "gemma4_text", "llama4_text", "deepseek_v3"]
OWN_ATTENTION = ["gptj", "bloom", "falcon"]
SITE, ROWS = "blocks.1.hook_resid_pre", 3
INPUTS = {
    "A": [[11, 12, 13, 14, 15], [11, 12], [21, 22, 23]],
    "B": [[31, 32], [41] * 6, [11, 12, 7]],
}


@functools.cache
def pair(family):
    stock = every_model.build(family, vocab_size=tiny.VOCAB, vocab_size_per_layer_input=tiny.VOCAB)
    return stock, bl.load(stock, tokenizer=tiny.tokenizer())


def fed(model, **options):
    ctx = bl.Context(model, **options)
    ctx.feed(INPUTS)
    return ctx


@pytest.mark.parametrize("family", [*NINE, *OWN_ATTENTION, "mamba", "jamba", "gpt_bigcode"])
def test_feeding_in_parts_equals_one_stock_pass(family):
    assert every_model.error(*pair(family)) < 1e-4


@pytest.mark.parametrize("family", [*NINE, *OWN_ATTENTION, "mamba", "jamba"])
def test_reading_lengths_that_get_padded_equals_the_stock_model(family):
    stock, model = pair(family)
    ids = torch.randint(3, tiny.VOCAB, (3, 19), generator=torch.manual_seed(0))
    with torch.no_grad():
        expected = stock(ids, use_cache=False).logits
    found = bl.Context(model).read("A", ids, "unembed.hook_in")["unembed.hook_in"]
    recording = bl.Context(model, bl.Graph(bl.Record("A", "unembed.hook_in")))
    recording.feed({"A": ids})
    close(recording.logits("A"), expected[:, -1])
    close(found, recording.cache("A")["unembed.hook_in"])


@pytest.mark.parametrize("family", [*NINE, "jamba"])
@pytest.mark.parametrize("seed", range(2))
def test_a_random_graph_equals_the_oracle_in_values_and_gradients(family, seed):
    (stock, model), rng = pair(family), random.Random(f"{family} {seed}")
    torch.manual_seed(seed)
    sites = model._backend.sites
    steered, patched, injected = (rng.randrange(4) for _ in range(3))
    linked, hidden = (rng.sample(sites.attending, min(2, len(sites.attending))) for _ in range(2))
    heads, swapped = rng.choice([None, [0, 3]]), sites.recurrent[seed::2]
    prompts = [rng.choices([3, 4], k=rng.randint(2, 5)) for _ in range(ROWS)]
    choices, offset = [[3], [3, 4], [4, 3, 5]], 3 * seed
    vector, weight, gain = (
        x.requires_grad_()
        for x in (torch.randn(ROWS, 32), torch.rand(4, 4) + 0.5, torch.tensor(0.3))
    )

    def at(layer):
        return f"blocks.{layer}.hook_resid_pre"

    ctx = bl.Context(model, bl.Graph(bl.Record("B", at(patched))), grad=True)
    ctx.feed(INPUTS)
    graph = bl.Graph(
        bl.Steer("A", at(steered), vector),
        bl.Patch(ctx.cache("B"), "A", at(patched), positions=-1, source_positions=0),
        bl.Inject("B", "A", read=at(3), write=at(injected), gain=gain),
        bl.Splice("B", "A", weight=weight, layers=linked, heads=heads, offset=offset),
        bl.Mask("A", [0], layers=hidden),
        *([bl.PatchState("B", "A", layers=swapped)] if swapped else []),
    )
    ours = ctx.fork(graph).score("A", prompts, choices)

    def row_scores(row):
        own, other = (Reader(stock, start=start) for start in (0, offset))
        own.grad = other.grad = True
        own.read(INPUTS["A"][row]), other.read(INPUTS["B"][row])
        own.take_states(other, swapped)
        last = len(own.ids) + len(prompts[row]) - 1

        def edit(layer, x, indices):
            x = x + vector[row] * (layer == steered)
            if layer == patched:
                x = other.inputs[layer][:, :1].where((indices == last)[:, None], x)
            return x + gain * other.inputs[3][:, -1] * (layer == injected)

        links, hides = [Link(other, weight, linked, heads)], [Hide([0], hidden)]
        return own.score(prompts[row], choices, links=links, hides=hides, edit=edit)

    theirs = torch.stack([row_scores(row) for row in range(ROWS)])
    close(ours, theirs)
    found, expected = (torch.autograd.grad(x.sum(), [vector, weight, gain]) for x in (ours, theirs))
    close(found, expected, atol=1e-4 * max(1, *(float(x.abs().max()) for x in expected)))
    assert all(x.abs().max() > 1e-4 for x in expected)


@pytest.mark.parametrize("family", [*NINE, "mamba", "bloom", "opt"])
def test_the_full_check_fails_nothing_and_lists_what_is_refused(family):
    model = pair(family)[1]
    table = bl.check(model).set_index("check")["status"]
    refused = {name.split()[0] for name in table.index[table != "exact"]}
    expected = {"mamba": {"Splice", "Mask", "Rewrite"}, "opt": {"Splice", "PatchState"}}
    expected["bloom"] = expected["mamba"] | {"PatchState"}
    assert refused == expected.get(family, set() if family in HYBRIDS else {"PatchState"})
    assert "failed" not in set(table)


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "mamba", "gptj"])
def test_forks_grids_and_sweeps_leave_each_other_alone(family):
    model = pair(family)[1]
    ctx, vector = fed(model), torch.linspace(-1, 1, 32)
    before = ctx.score("A", [7], [[8], [9, 10]])

    def graph(layer):
        return bl.Graph(bl.Steer("A", f"blocks.{layer}.hook_resid_post", vector))

    def measure(fork):
        fork.feed({"A": [[5, 6], [5], [5, 6, 7]]})
        fork.generate("A", max_tokens=2, stop=False)
        return fork.logits("A")[:, 3]

    table = bl.grid(ctx, graph, measure, layer=range(4))
    alone = torch.cat([measure(ctx.fork(graph(layer))) for layer in range(4)])
    close(torch.tensor(table["value"]).float(), alone)
    close(ctx.score("A", [7], [[8], [9, 10]]), before, atol=0)
    sweep = bl.sweep(model, [5, 6, 7], [5, 9, 7], "resid_pre", answers=(3, 4))
    assert sweep.loc[0].tolist() == pytest.approx([0, 1, 0], abs=1e-3)


def test_a_sweep_has_no_number_for_a_layer_without_the_site():
    sweep = bl.sweep(pair("lfm2")[1], [5, 6, 7], [5, 9, 7], "z", answers=(3, 4), by="head")
    assert sweep.isna().all(axis=1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba", "gptj"])
@pytest.mark.parametrize("template", [ALWAYS_THINKS, MAY_THINK], ids=["always", "may"])
def test_a_chat_in_parts_equals_its_tokens_at_once(family, template):
    """Some of these templates take their last tokens back, which a state cannot do by cropping."""
    stock = pair(family)[0]
    model = bl.load(stock, tokenizer=tiny.tokenizer(template))
    ctx = bl.Context(model)
    for role, texts in (("user", ["tower", "a b c"]), ("assistant", ["Plan", "apple river"])):
        ctx.feed({"A": [[{"role": role, "content": text}] for text in texts]})
    for ids, found in zip(ctx.tokens("A"), ctx.logits("A"), strict=True):
        close(found, every_model.stock_logits(stock, ids))


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
@torch.no_grad()
def test_patch_state_equals_a_mix_made_by_hand_in_the_stock_cache(family, tmp_path):
    stock, model = pair(family)
    own, other = (DynamicCache(config=stock.config) for _ in range(2))
    for cache, agent in ((own, "A"), (other, "B")):
        stock(torch.tensor(INPUTS[agent][:1]), past_key_values=cache)
    bl.Graph(bl.PatchState("B", "A", weight=0.25)).save(tmp_path / "graph")
    ctx = fed(model).fork(bl.Graph.load(tmp_path / "graph"))
    for layer, states in ctx.states("A").items():
        for name, found in states.items():
            ours, theirs = (getattr(x.layers[layer], f"{name}_states")[0] for x in (own, other))
            close(found[:1], ours.lerp_(theirs, 0.25))
            found.zero_()
    ctx.feed({"A": [9]})
    close(ctx.logits("A")[0], stock(torch.tensor([[9]]), past_key_values=own).logits[0, -1])


def test_a_placed_memory_brings_the_state_of_its_fixed_part_unless_it_is_shut():
    stock, model = pair("qwen3_5_text")
    for weight, before in ((1, INPUTS["B"][0]), (0, [])):
        ctx = fed(model).fork(bl.Graph(bl.Splice("B", "C", place="before", weight=weight)))
        ctx.generate("B", max_tokens=2, stop=False)
        ctx.feed({"C": [5, 6]})
        close(ctx.logits("C")[0], every_model.stock_logits(stock, [*before, 5, 6]))


def test_an_edit_stays_in_a_model_that_reads_its_whole_text_again_and_has_a_gradient():
    stock, model = pair("gptj")
    vector = torch.zeros(32, requires_grad=True)
    ctx = bl.Context(model, bl.Graph(bl.Steer("A", SITE, vector)), grad=True)
    ctx.feed({"A": [5, 6]})
    ctx.fork(bl.Graph()).logits("A", [7])[0, 0, 3].backward()
    with torch.enable_grad():
        logit = every_model.stock_logits.__wrapped__(stock, [5, 6, 7], [0, 1], vector)[3]
    close(vector.grad, torch.autograd.grad(logit, vector)[0])


@pytest.mark.parametrize(
    ("family", "edge", "reason"),
    [
        ("lfm2", bl.Splice("B", "A", layers=[0]), r"layer 0 holds a recurrent state.*\[1, 3\]"),
        ("lfm2", bl.Mask("A", [1]), r"absorbed the span.*layers=\[1, 3\]"),
        ("lfm2", bl.PatchState("B", "A", layers=1), "layer 1 has no recurrent state"),
        ("lfm2", bl.Record("A", "blocks.0.attn.hook_z"), "Layer 0 .* recurrent layer"),
        ("lfm2", bl.Record("A", "model.layers.0.conv.in_proj.output"), "inside a recurrent mixer"),
        ("lfm2", bl.Splice("B", "A", transform=lambda k, v: (k, v)), "cannot be translated"),
        ("mamba", bl.Splice("B", "A"), "no attention.*PatchState"),
        ("gptj", bl.Splice("B", "A"), "cannot replace this model's attention"),
        ("gptj", bl.Record("A", "blocks.*.attn.hook_pattern"), "does not compute that attention"),
        ("gemma4_text", bl.Rewrite("B", "A", print, layers=3), "reads the keys of layer 1"),
        ("deepseek_v3", bl.PatchState("B", "A"), "no recurrent state"),
    ],
)
def test_an_edge_that_cannot_be_exact_is_refused_with_the_reason(family, edge, reason):
    with pytest.raises(bl.BridgelensError, match=reason):
        bl.Context(pair(family)[1], bl.Graph(edge))


def test_what_no_way_of_running_makes_exact_is_refused():
    with pytest.raises(bl.BridgelensError, match="see those that come after"):
        bl.load(every_model.build("bert", is_decoder=False))
    with pytest.raises(bl.BridgelensError, match="cannot read embeddings"):
        bl.Context(pair("gemma4_text")[1]).feed({"A": torch.zeros(2, 32)})


def test_unknown_mixing_of_tokens_is_found_even_where_rounding_would_hide_it():
    stock = tiny.hf("llama").bfloat16()

    class Leaking(type(stock.model.norm)):
        def forward(self, x):
            return super().forward(x + 1e-3 * x.cumsum(dim=1))

    stock.model.norm.__class__ = Leaking
    with pytest.raises(bl.BridgelensError, match="neither attention nor a recurrent state"):
        bl.Context(bl.load(stock), bl.Graph(bl.Mask("A", 1)))


@pytest.mark.parametrize("family", ["granitemoehybrid", "bloom"])
def test_embeddings_are_fed_where_the_first_block_gets_them(family):
    model = pair(family)[1]
    ctx = bl.Context(model)
    close(ctx.logits("A", model.embeddings[[5, 6]]), ctx.logits("A", [5, 6]))
    close(
        ctx.read("A", [5, 6], "blocks.0.hook_in")["blocks.0.hook_in"][0], model.embeddings[[5, 6]]
    )


def test_scaled_outputs_and_shared_experts_add_up_to_the_residual():
    sites = [f"blocks.*.hook_{kind}" for kind in ("resid_pre", "attn_out", "mlp_out", "resid_post")]
    edits = [bl.Steer("A", site, torch.linspace(-1, 1, 32)) for site in sites[1:3]]
    cache = bl.Context(pair("granitemoehybrid")[1], bl.Graph(*edits)).read("A", [5, 6], *sites)
    for layer in range(4):
        pre, attn, mlp, post = (cache[site.replace("*", str(layer))] for site in sites)
        close(pre + attn + mlp, post)


def test_a_fact_crosses_a_link_in_a_hybrid_that_was_trained_to_recall():
    """Each row lists three keys with their values, and then asks for one."""
    stock = every_model.build(
        "lfm2", vocab_size=24, num_hidden_layers=2, layer_types=["conv", "full_attention"]
    )
    rng = torch.Generator().manual_seed(0)

    def draw(rows):
        keys = torch.rand(rows, 8, generator=rng).argsort()[:, :3] + 4
        values = torch.randint(12, 20, (rows, 3), generator=rng)
        facts, asked = torch.stack([keys, values], dim=-1).flatten(1), torch.arange(rows) % 3
        return facts, keys[range(rows), asked, None], values[range(rows), asked]

    optimiser = torch.optim.Adam(stock.parameters(), 5e-3)
    for _ in range(400):
        facts, key, value = draw(96)
        logits = stock(torch.cat([facts, key * 0 + 3, key], dim=1), use_cache=False).logits[:, -1]
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, value).backward()
        optimiser.step()
    (facts, key, value), ctx = draw(200), bl.Context(bl.load(stock))
    ctx.feed({"B": facts, "A": [3] * 7})

    def accuracy(*edges):
        return (
            (ctx.fork(bl.Graph(*edges)).logits("A", key)[:, -1].argmax(-1) == value).float().mean()
        )

    assert accuracy(bl.Splice("B", "A", weight=10)) > 0.9
    assert accuracy() < 0.25 and accuracy(bl.PatchState("B", "A")) < 0.6
    differ(accuracy(bl.Splice("B", "A", weight=10)), accuracy(bl.Splice("B", "A", weight=0)))


def test_a_model_that_pads_long_texts_itself_is_refused():
    with pytest.raises(bl.BridgelensError, match="more tokens than"):
        bl.load(every_model.build("reformer"))
