"""Any module's input or output as a site, TransformerLens's further names, and `ctx.read`."""

import every_model
import pytest
import tiny
import torch
from oracle import close, differ

import bridgelens as bl

ROWS = [[5, 6, 7, 8], [5, 9]]


def stock_run(stock, ids, path, side, change=0):
    """The logits, and the module's tensor after a change, by plain torch hooks."""
    module, seen = stock.get_submodule(path), []

    def changed(x):
        seen.append(x + change)
        return seen[0]

    def before(_, args, kwargs):
        if args:
            return (changed(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": changed(kwargs["hidden_states"])}

    def after(_, args, out):
        return (changed(out[0]), *out[1:]) if isinstance(out, tuple) else changed(out)

    is_input = side == "input"
    add = module.register_forward_pre_hook if is_input else module.register_forward_hook
    with add(before if is_input else after, with_kwargs=is_input), torch.no_grad():
        return stock(torch.tensor([ids])).logits[0, -1], seen[0]


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "gpt_neox"])
def test_every_module_site_equals_a_torch_hook(family):
    stock, model = tiny.pair(family)
    sites = [
        site for site in model._backend.sites.modules if ".0." not in site and ".1." not in site
    ]
    assert len(sites) > 20
    for site in sites:
        vector = torch.linspace(-1, 1, model._backend.sites.shape(site)[-1])
        ctx = bl.Context(model, bl.Graph(bl.Steer("A", site, vector), bl.Record("A", site)))
        ctx.feed({"A": ROWS})
        for row, ids in enumerate(ROWS):
            logits, seen = stock_run(stock, ids, *site.rsplit(".", 1), vector)
            seen = seen.transpose(1, 2) if seen.ndim == 4 else seen
            close(ctx.logits("A")[row], logits)
            close(ctx.cache("A")[site][row, : len(ids)], seen[0])


def test_two_names_for_one_tensor_see_each_others_edits(llama):
    names = ["model.layers.1.output", "blocks.1.hook_out", "blocks.1.hook_resid_post"]
    for edited in names:
        ctx = bl.Context(llama[1], bl.Graph(bl.Ablate("A", edited, to=2.0)))
        assert all((x == 2).all() for x in ctx.read("A", [5, 6], *names).values())


def test_hooks_and_stars_reach_module_sites(llama):
    site, ctx = "model.layers.*.post_attention_layernorm.output", bl.Context(llama[1])
    kept = ctx.hooks("A").add_caching_hooks(site)
    ctx.fork().feed({"A": [5, 6]})
    close(list(kept.values()), list(ctx.read("A", [5, 6], "blocks.*.ln2.hook_out").values()))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_an_edit_of_a_routers_logits_changes_which_experts_run(family):
    stock = every_model.build(family)
    path = next(
        name for name, _ in stock.named_modules() if name.endswith(("1.mlp.gate", "1.mlp.router"))
    )
    model, weights = bl.load(stock), "blocks.1.mlp.hook_expert_weights"
    favoured = bl.Steer("A", f"{path}.output", torch.tensor([0.0, 30, 0, 20]))
    ctx, plain = bl.Context(model, bl.Graph(favoured)), bl.Context(model)
    assert ((ctx.read("A", ROWS[0], weights)[weights] > 0) == torch.tensor([0, 1, 0, 1])).all()
    differ(ctx.logits("A", ROWS), plain.logits("A", ROWS))
    # The router's result, patched in as weights, gives the same logits.
    patch = bl.Patch(ctx.read("A", ROWS, weights), "A", weights)
    close(plain.fork(bl.Graph(patch)).logits("A", ROWS), ctx.logits("A", ROWS))
    with pytest.raises(bl.BridgelensError, match="more than the 2 experts"):
        plain.fork(bl.Graph(bl.Ablate("A", weights, to=1.0))).feed({"A": ROWS})


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize(
    "site", ["blocks.1.ln1.hook_scale", "blocks.1.ln2.hook_normalized", "blocks.1.hook_mlp_in"]
)
def test_an_edit_at_a_norm_equals_transformerlens(family, site):
    model = bl.load(tiny.hf(family))
    (bridge := model.bridge()).set_use_hook_mlp_in(True)

    def hook(x, hook):
        return x * 0.5 + 1

    expected = bridge.run_with_hooks(torch.tensor(ROWS[:1]), fwd_hooks=[(site, hook)])
    close(
        bl.Context(model, bl.Graph(bl.Hook("A", site, hook))).logits("A", ROWS[0]),
        expected.detach(),
    )


@pytest.mark.parametrize(
    ("site", "reason"),
    [
        ("blocks.2.attn.hook_out", r"no site '.*'\. Its layers"),
        ("blocks.2.mlp.hook_pre_linear", r"no site '.*'\. Its layers"),
        ("model.layers.1.mlp.down.output", "Did you mean 'model.layers.1.mlp"),
        ("model.layers.1.mlp", r"Write 'model.layers.1.mlp.output' or 'model.layers.1.mlp.input'"),
        ("model.layers.*.mlp", r"Write 'model.layers.\*.mlp.output' or"),
        ("lm_head", r"Write 'lm_head.input'\.$"),
        ("model.layer.1.mlp", "Did you mean 'model.layers.1.mlp.output'"),
        ("model.embed_tokens.input", "one vector of numbers for each token"),
        ("lm_head.output", "ctx.logits"),
    ],
)
def test_what_is_no_site_is_refused_without_a_misleading_suggestion(llama, site, reason):
    with pytest.raises(bl.BridgelensError, match=reason):
        bl.Context(llama[1], bl.Graph(bl.Record("A", site)))


@pytest.mark.parametrize(
    ("site", "layers"),
    [
        ("hook_embed", 0),
        ("blocks.1.hook_resid_pre", 1),
        ("blocks.1.attn.hook_pattern", 2),
        ("unembed.hook_in", 3),
    ],
)
def test_reading_equals_recording_and_stops_at_the_site(site, layers, monkeypatch):
    stock, ran = tiny.hf("mistral"), []
    model, kind = bl.load(stock), type(stock.model.layers[0])
    ctx = bl.Context(model)
    ctx.feed({"A": ROWS, "B": [7, 8]})
    ctx = ctx.fork(bl.Graph(bl.Splice("B", "A"), bl.Steer("A", "hook_embed", torch.ones(32))))
    rows = [[3] * 1030, [4]]  # The first takes two passes.
    recording = ctx.fork(ctx.graph + bl.Record("A", site, positions=-1))
    recording.feed({"A": rows})
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda x, *a, **k: ran.append(x) or forward(x, *a, **k))
    close(ctx.read("A", rows, site, positions=-1)[site], recording.cache("A")[site])
    assert len(set(ran)) == layers and ctx.tokens("A") == ROWS


def test_after_generating_an_inject_can_read_the_residual_or_a_recorded_site(llama):
    def injected(site, *recorded, generate=True):
        ctx = bl.Context(llama[1], bl.Graph(*recorded))
        ctx.feed({"A": [5], "B": [6]})
        fork = ctx.fork()
        said = fork.generate("B", max_tokens=2, stop=False)["B"].tokens
        ctx.feed({"B": said})
        edge = bl.Inject("B", "A", read=site, write="blocks.0.hook_resid_post")
        return (fork if generate else ctx).fork(bl.Graph(edge)).logits("A", [7])

    for site in ("blocks.0.hook_resid_pre", "blocks.2.hook_resid_pre", "blocks.2.hook_resid_post"):
        close(injected(site), injected(site, generate=False))
    site = "blocks.1.hook_mlp_out"
    close(injected(site, bl.Record("B", site)), injected(site, generate=False))
    with pytest.raises(bl.BridgelensError, match="under a Record of that site"):
        injected(site)
