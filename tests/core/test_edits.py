"""Steer, Patch, Mask, Rewrite, Hook and Record against stock models and TransformerLens."""

import pytest
import torch
from oracle import Copy, Hide, close, differ

import bridgelens as bl

OWN = [[11, 12, 13, 14, 15, 16, 17], [21, 22, 23, 24]]
OTHER = [[31, 32, 33, 34, 35], [41, 42, 43, 44, 45, 46]]
MORE = [71, 72, 73]
CHOICES = [[5], [6, 7, 8]]
SITE = "blocks.1.hook_resid_pre"
VECTORS = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


def run(model, *edges, inputs=None):
    ctx = bl.Context(model, bl.Graph(*edges))
    ctx.feed(inputs or {"A": OWN, "B": OTHER})
    return ctx


def expect(ctx, stock, options):
    """`options(row)` tells the oracle what the edges do."""
    logits = ctx.logits("A")
    tokens = ctx.generate("A", max_tokens=3, stop=False)["A"].tokens
    scores = ctx.score("A", MORE, CHOICES)
    for row, ids in enumerate(OWN):
        copy = Copy(stock).read(ids, **options(row))
        close(logits[row], copy.logits)
        assert tokens[row] == copy.generate(3, **options(row))
        close(scores[row], copy.score(MORE, CHOICES, **options(row)))
    differ(scores, run(ctx.model, inputs={"A": ctx.tokens("A")}).score("A", MORE, CHOICES))


def steering(chosen, row):
    def edit(layer, x, indices):
        hit = torch.tensor([layer == 1 and chosen(int(i)) for i in indices])
        return x + 2 * VECTORS[row] * hit[:, None]

    return {"edit": edit}


def generated(row, index):
    """The three generated tokens, and the choices that follow the question."""
    return 0 <= index - len(OWN[row]) < 3 or index - len(OWN[row]) >= 3 + len(MORE)


@pytest.mark.parametrize(
    ("positions", "chosen"),
    [
        (None, lambda row, i: True),
        (2, lambda row, i: i == 2),
        ([-1, 8], lambda row, i: i in (len(OWN[row]) - 1, 8)),
        ([[0], [1, 3]], lambda row, i: i in [[0], [1, 3]][row]),
        ("generated", generated),
        ("fed", lambda row, i: not generated(row, i)),
    ],
)
def test_steering_adds_each_rows_vector_at_its_positions(family, positions, chosen):
    stock, model = family
    ctx = run(model, bl.Steer("A", SITE, VECTORS, gain=2, positions=positions))
    expect(ctx, stock, lambda row: steering(lambda index: chosen(row, index), row))


def test_a_hook_edge_sees_plain_rows_and_their_positions(family):
    def hook(x, hook):
        assert x.shape == (*hook.ctx["positions"].shape, 32) and hook.layer() == 1
        x += 2 * VECTORS[:, None] * (hook.ctx["positions"] % 2 == 0)[..., None]

    stock, model = family
    ctx = run(model, bl.Hook("A", SITE, hook))
    expect(ctx, stock, lambda row: steering(lambda index: index % 2 == 0, row))


@pytest.mark.parametrize("from_cache", [False, True])
def test_patching_takes_the_sources_state_within_a_subspace(family, from_cache):
    stock, model = family
    source = run(model, bl.Record("B", SITE)).cache("B") if from_cache else "B"
    patch = bl.Patch(
        source, "A", SITE, positions=[-1, 1], source_positions=[0, -1], subspace=VECTORS
    )
    basis = torch.linalg.qr(VECTORS.T).Q

    def options(row):
        donor = Copy(stock, OTHER[row]).inputs[1][0]

        def edit(layer, x, indices):
            for at, state in ((len(OWN[row]) - 1, donor[0]), (1, donor[-1])):
                here = (indices == at) & (layer == 1)
                x[0, here] += (state - x[0, here]) @ basis @ basis.T
            return x

        return {"edit": edit}

    expect(run(model, patch), stock, options)


def test_a_mask_hides_a_span_from_the_tokens_after_it(family):
    stock, model = family
    ctx = run(model, bl.Mask("A", [[2, 3, 4], [1, 2]]), bl.Mask("A", 3, layers=1, heads=[0, 3]))
    spans = [[2, 3, 4], [1, 2]]
    expect(ctx, stock, lambda row: {"hides": [Hide(spans[row]), Hide([3], [1], [0, 3])]})


def test_a_rewrite_changes_one_forks_memory_once(family):
    def blend(own, other, layer):
        return own[0] * 0.5, own.values + other.values.mean(dim=2, keepdim=True) * layer

    stock, model = family
    base = run(model)
    before = base.score("A", MORE, CHOICES)
    ctx = base.fork(bl.Graph(bl.Rewrite("B", "A", blend, layers=[1, 2]))).fork()
    ctx.feed({"A": [9]})
    for row, scores in enumerate(ctx.score("A", MORE, CHOICES)):
        own, other = Copy(stock, OWN[row]), Copy(stock, OTHER[row])
        for layer in (1, 2):
            keys, values = own.memory[layer]
            own.memory[layer] = keys * 0.5, values + other.memory[layer][1].mean(2, True) * layer
        close(scores, own.read([9]).score(MORE, CHOICES))
    assert torch.equal(base.score("A", MORE, CHOICES), before)


def sites(model, *leave_out):
    names = bl.Context(model).hooks("A").hook_dict
    return [name for name in names if not name.endswith(("beta", *leave_out))]


def test_every_site_recorded_while_generating_equals_transformerlens(family):
    _, model = family
    ctx = run(model, bl.Record("A", *sites(model)))
    ctx.generate("A", max_tokens=3, stop=False)
    cache = ctx.cache("A")
    assert len(cache) >= 29
    for row, ids in enumerate(ctx.tokens("A")):
        _, expected = model.bridge().run_with_cache(torch.tensor([ids]))
        for site, found in cache.items():
            n = len(ids)
            found = found[row, :, :n, :n] if site.endswith("pattern") else found[row, :n]
            close(found, expected[site][0])
    assert cache.positions[SITE][1].tolist() == [*range(7), -1, -1, -1]
    assert not cache[SITE][1, 7:].any()


def test_patching_any_site_equals_the_same_hook_in_transformerlens(family):
    """TransformerLens's hook_resid_mid edits the MLP's input alone, so it has its own test."""
    _, model = family
    bridge, own, other = model.bridge(), OWN[0][:5], OTHER[0]
    _, donor = bridge.run_with_cache(torch.tensor([other]))
    for site in sites(model, "resid_mid"):
        if site.startswith("blocks") and not site.startswith("blocks.1"):
            continue
        head = 1 if ".attn." in site else slice(None)
        at = (0, head, slice(2, 5)) if site.endswith("pattern") else (0, slice(2, 5), head)

        def hook(x, hook, at=at, site=site):
            x = x.clone()
            x[at] = donor[site][at]
            return x

        expected = bridge.run_with_hooks(torch.tensor([own]), fwd_hooks=[(site, hook)])[0, -1]
        for source in ("B", donor):
            heads = 1 if ".attn." in site else None
            patch = bl.Patch(source, "A", site, positions=[2, 3, 4], heads=heads)
            close(
                run(model, patch, inputs={"A": own, "B": other}).logits("A")[0], expected.detach()
            )


def test_noise_at_any_site_moves_the_logits_and_identity_does_not(family):
    _, model = family
    link = bl.Splice("B", "A")
    plain = run(model, link).logits("A")
    for site in bl.Context(model).hooks("A").hook_dict:
        if not site.startswith(("blocks.0", "blocks.2")):
            noise = bl.Hook("A", site, lambda x, hook: x * torch.rand_like(x))
            differ(run(model, link, noise).logits("A"), plain)
            close(run(model, link, bl.Hook("A", site, lambda x, hook: x)).logits("A"), plain, 1e-5)


def test_the_residual_is_the_sum_of_its_parts_even_when_edited(family):
    stock, model = family
    mid = "blocks.1.hook_resid_mid"
    if stock.config.model_type == "gpt_neox":
        with pytest.raises(bl.BridgelensError, match="side by side"):
            run(model, bl.Record("A", mid))
        mid = "blocks.1.hook_attn_out"
    cache = run(model, bl.Steer("A", mid, VECTORS[0]), bl.Record("A", *sites(model))).cache("A")
    for layer in range(3):
        added = VECTORS[0] * (layer == 1 and mid.endswith("mid"))
        total = sum(cache[kind, layer][0] for kind in ("resid_pre", "attn_out", "mlp_out")) + added
        close(cache["resid_post", layer][0], total)


def test_transformerlens_decomposes_our_cache(family):
    _, model = family
    kinds = ("resid_pre", "resid_post", "attn_out", "mlp_out")
    record = bl.Record("A", "hook_embed", *(f"blocks.*.hook_{kind}" for kind in kinds))
    cache = run(model, record, inputs={"A": OWN[0]}).cache("A")
    _, theirs = model.bridge().run_with_cache(torch.tensor(OWN[:1]))
    assert isinstance(cache, type(theirs))
    for apply_ln in (False, True):
        close(
            cache.accumulated_resid(apply_ln=apply_ln), theirs.accumulated_resid(apply_ln=apply_ln)
        )
        close(cache.decompose_resid(apply_ln=apply_ln), theirs.decompose_resid(apply_ln=apply_ln))
    close(cache.decompose_resid().sum(0), cache["resid_post", -1])


def test_edges_at_one_site_apply_in_order_and_records_come_last(llama):
    double, add = bl.Hook("A", SITE, lambda x, hook: 2 * x), bl.Steer("A", SITE, VECTORS[0])
    plain, first, second = (
        run(llama[1], bl.Record("A", SITE), *edges).cache("A")[SITE][0]
        for edges in ([], [double, add], [add, double])
    )
    close(first, 2 * plain + VECTORS[0])
    close(second, 2 * (plain + VECTORS[0]))


def test_patching_follows_a_source_that_generates_in_lockstep(llama):
    site = "blocks.2.hook_resid_post"
    ctx = run(llama[1], bl.Patch("B", "A", site, positions="generated"))
    ctx.generate("A", "B", max_tokens=3, stop=False)
    close(ctx.logits("A"), ctx.logits("B"))


def test_a_steering_vector_is_the_difference_of_mean_last_states(gpt2):
    stock, model = gpt2
    means = [
        torch.stack([Copy(stock, ids).inputs[1][0, -1] for ids in rows]).mean(0)
        for rows in (OWN, OTHER)
    ]
    close(bl.steering_vector(model, OWN * 20, OTHER, SITE), means[0] - means[1])
    means = [
        torch.stack([Copy(stock, ids).inputs[1][0].mean(0) for ids in rows]).mean(0)
        for rows in (OWN, OTHER)
    ]
    close(bl.steering_vector(model, OWN, OTHER, SITE, positions=None), means[0] - means[1])


def test_questions_that_mask_different_held_tokens_equal_each_alone(llama):
    ctx = run(llama[1], inputs={"A": OWN[0]}).fork(bl.Graph(bl.Mask("A", -5)))
    questions = [(MORE[:2], CHOICES), (MORE, CHOICES)]
    for (prompt, _), scores in zip(questions, ctx.score_many("A", questions), strict=True):
        hides = [Hide([len(OWN[0]) + len(prompt) - 5])]
        close(scores[0], Copy(llama[0], OWN[0]).score(prompt, CHOICES, hides=hides))


def test_minus_one_in_a_cache_is_each_rows_last_fed_token(llama):
    _, model = llama
    texts = ["My code word is tower", "Your queen"]

    def patched(source):
        patch = bl.Patch(source, "A", SITE, positions=-1)
        return run(model, patch, inputs={"A": OWN, "B": texts}).logits("A")

    def lens(**options):
        ids = model.bridge().to_tokens(texts, prepend_bos=False, **options)
        return model.bridge().run_with_cache(ids)[1]

    ours = run(model, bl.Record("B", SITE), inputs={"B": texts})
    ours.generate("B", max_tokens=2, stop=False)
    close(patched(ours.cache("B")), patched("B"))
    close(patched(lens(padding_side="right")), patched("B"))
    with pytest.raises(bl.BridgelensError, match="where its rows end"):
        patched(model.bridge().run_with_cache(texts)[1])
    with pytest.raises(bl.BridgelensError, match="padded on the left"):
        patched(lens(padding_side="left"))
    with pytest.raises(bl.BridgelensError, match="source has no"):
        patched(run(model, bl.Record("B", SITE, positions=0), inputs={"B": texts}).cache("B"))
