"""Gradients equal autograd's on the stock model, through stored memories and across links."""

import copy
import gc
import weakref
from functools import partial

import oracle
import pytest
import tiny
import torch
from oracle import Hide, Link, close, differ

import bridgelens as bl

SITE = "blocks.1.hook_resid_pre"
OWN, OTHER, MORE = list(range(10, 22)), list(range(30, 41)), list(range(50, 60))
CHOICES = [[7, 8], [9]]


class Copy(oracle.Copy):
    grad = True


def leaf(*shape, low=-1.0):
    generator = torch.Generator().manual_seed(sum(shape))
    return (low + 2 * torch.rand(shape, generator=generator)).requires_grad_()


def same_gradients(ours, theirs, *leaves):
    close(ours, theirs)
    signs = torch.linspace(-1, 2, ours.numel()).view(ours.shape)
    for found, expected in zip(
        *(torch.autograd.grad((x * signs).sum(), leaves) for x in (ours, theirs)), strict=True
    ):
        assert expected.abs().max() > 1e-4
        close(found, expected, atol=2e-4 * float(expected.abs().max()) + 1e-5)


def at_layer_1(change):
    return lambda layer, x, indices: change(x, indices) if layer == 1 else x


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_cross_a_link_from_the_call_that_made_its_memory(family):
    stock, model = tiny.pair(family)
    vector, gain, weights = leaf(32), leaf(), leaf(3, 4, low=0.2)
    ctx = bl.Context(model, bl.Graph(bl.Steer("B", SITE, vector, gain=gain)), grad=True)
    ctx.feed({"A": OWN, "B": OTHER})
    ours = ctx.fork(bl.Graph(bl.Splice("B", "A", weight=weights))).score("A", MORE[:2], CHOICES)

    source = Copy(stock).read(OTHER, edit=at_layer_1(lambda x, _: x + gain * vector))
    theirs = Copy(stock, OWN).score(MORE[:2], CHOICES, links=[Link(source, weights)])
    same_gradients(ours[0], theirs, vector, gain, weights)
    assert all(weight.requires_grad and weight.grad is None for weight in stock.parameters())


@pytest.mark.parametrize("length", [1, 12, 300])
@pytest.mark.parametrize("offset", [0, 3])
def test_every_attention_kernel_has_the_right_gradient(llama, length, offset):
    (stock, model), vector, ids = llama, leaf(32), list(range(100, 100 + length))
    steers = bl.Graph(*(bl.Steer(agent, SITE, vector) for agent in "AB"))
    ctx = bl.Context(model, steers, grad=True)
    ctx.feed({"A": OWN, "B": OTHER})
    ctx = ctx.fork(steers + bl.Splice("B", "A", weight=2, offset=offset) + bl.Mask("A", [2, 3]))
    with torch.no_grad():
        ctx.score("A", ids, CHOICES)
    ctx.feed({"A": ids})

    edit = at_layer_1(lambda x, _: x + vector)
    link = Link(Copy(stock, start=offset).read(OTHER, edit=edit), 2)
    theirs = Copy(stock).read(OWN, edit=edit).read(ids, [link], [Hide([2, 3])], edit)
    same_gradients(ctx.logits("A")[0], theirs.logits, vector)


def projector(basis):
    axes = torch.linalg.qr(basis.T).Q
    return axes @ axes.T


@pytest.mark.parametrize("kind", ["Ablate", "Patch", "cache", "Inject", "Hook", "Rewrite"])
def test_each_edge_is_differentiable_in_what_it_holds(llama, kind):
    stock, model = llama
    basis = torch.linalg.qr(leaf(32, 3).detach()).Q.T.clone().requires_grad_()
    vector, matrix, gain = leaf(32), leaf(32, 32), leaf()
    source = Copy(stock).read(OTHER, edit=at_layer_1(lambda x, _: x + vector))
    states, steer = source.inputs[1], bl.Steer("B", SITE, vector)
    recording = bl.Context(model, bl.Graph(steer, bl.Record("B", SITE)), grad=True)
    recording.feed({"B": OTHER})

    def patch(source):
        options = {"subspace": basis, "transform": bl.Linear(matrix), "source_site": SITE}
        return (
            bl.Patch(source, "A", SITE, positions=[12, 13], source_positions=[4, 5], **options),
            lambda x, at: torch.cat(
                [x[:, :2] + (states[:, 4:6] @ matrix - x[:, :2]) @ projector(basis), x[:, 2:]], 1
            ),
            [basis, matrix, vector],
        )

    edge, change, leaves = {
        "Ablate": (
            bl.Ablate("A", SITE, to=vector, subspace=basis),
            lambda x, at: x + (vector - x) @ projector(basis),
            [vector, basis],
        ),
        "Patch": patch("B"),
        "cache": patch(recording.cache("B")),
        "Inject": (
            bl.Inject("B", "A", read=SITE, write=SITE, gain=gain, transform=bl.Linear(matrix)),
            lambda x, at: x + gain * states[:, -1] @ matrix,
            [gain, matrix, vector],
        ),
        "Hook": (
            bl.Hook("A", SITE, lambda x, hook: x * vector),
            lambda x, at: x * vector,
            [vector],
        ),
        "Rewrite": (
            bl.Rewrite(
                "B", "A", lambda own, other, layer: (own[0], gain * own[1] + other[1].mean())
            ),
            lambda x, at: x,
            [gain, vector],
        ),
    }[kind]
    base = bl.Context(model)
    base.feed({"A": OWN})
    ctx = base.fork(bl.Graph(steer, edge), grad=True)
    ctx.feed({"B": OTHER})

    target = Copy(stock, OWN)
    for layer, (keys, values) in target.memory.items() if kind == "Rewrite" else ():
        target.memory[layer] = [keys, gain * values + source.memory[layer][1].mean()]
    theirs = target.read(MORE, edit=at_layer_1(change)).all_logits
    same_gradients(ctx.logits("A", MORE)[0], theirs, *leaves)


def test_gradients_go_round_a_live_loop(llama):
    (stock, model), weight = llama, leaf(low=1.0)
    base = bl.Context(model)
    base.feed({"A": OWN, "B": OTHER})
    links = (bl.Splice(*pair, weight=weight, live_weight=weight) for pair in ("AB", "BA"))
    ctx = base.fork(bl.Graph(*links), grad=True)
    ctx.feed({"A": MORE[:3], "B": MORE[3:6]})

    a, b = Copy(stock, OWN), Copy(stock, OTHER)
    for own, other in zip(MORE[:3], MORE[3:6], strict=True):
        a, b = a.fork().read([own], [Link(b, weight)]), b.fork().read([other], [Link(a, weight)])
    same_gradients(ctx.logits("A")[0], a.logits, weight)


def test_a_weight_of_zero_has_its_gradient(llama):
    base = bl.Context(llama[1])
    base.feed({"A": OWN, "B": OTHER})

    def score(weight):
        fork = base.fork(bl.Graph(bl.Splice("B", "A", weight=weight, layers=2)), grad=True)
        return fork.score("A", MORE, [[9]])[0, 0]

    (slope,) = torch.autograd.grad(score(zero := torch.zeros((), requires_grad=True)), zero)
    assert slope == pytest.approx(float(score(1e-3) - score(0.0)) / 1e-3, rel=0.05)
    assert abs(slope) > 0.01


RECORDED = [SITE, "blocks.1.mlp.hook_post"] + [
    f"blocks.1.attn.hook_{kind}" for kind in ("z", "k", "pattern", "attn_scores", "result")
]
RECORDED += ["blocks.1.hook_q_input"]


def lens_gradients(model, ids):
    bridge = model.bridge()
    bridge.set_use_attn_result(True), bridge.set_use_split_qkv_input(True)
    kept = {}

    def keep(site, x, hook):
        x.retain_grad()
        kept[site] = x
        return x

    hooks = [(site, partial(keep, site)) for site in RECORDED]
    logits = bridge.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)
    logits[0, -1].log_softmax(-1)[9].backward()
    return {site: x.grad[0] for site, x in kept.items()}


def test_rows_that_share_a_prefix_each_get_their_own_recorded_gradients():
    model = bl.load(tiny.hf("llama"))
    rows = [OWN + MORE, OWN + OTHER[:10], OWN + MORE]
    ctx = bl.Context(model, bl.Graph(bl.Record("A", *RECORDED)), grad=True)
    ctx.feed({"A": [row[:15] for row in rows]})
    ctx.feed({"A": [row[15:] for row in rows]})
    before = ctx.cache("A")
    ctx.logits("A").log_softmax(-1)[:, 9].sum().backward()
    for row, ids in enumerate(rows[:2]):
        expected = lens_gradients(model, ids)
        for cache in (before, ctx.cache("A")):
            for site in RECORDED:
                wanted = expected[site].tril() if site.endswith("pattern") else expected[site]
                close(cache[site].grad[row], wanted)
                differ(wanted, 0 * wanted)


def test_questions_that_begin_alike_each_get_their_own_gradients(llama):
    ctx = bl.Context(llama[1])
    ctx.feed({"A": OWN})
    ctx = ctx.fork(bl.Graph(bl.Record("A", SITE)), grad=True)
    (first, cache), (second, _) = ctx.score_many(
        "A", [(MORE, [[9]]), ([*MORE[:8], 5], [[9]])], cache=True
    )
    (first + second).sum().backward()
    alone, expected = ctx.score("A", MORE, [[9]], cache=True)
    alone.sum().backward()
    close(cache[SITE].grad, expected[SITE].grad)


def test_the_gradient_of_beta_is_that_of_a_small_edit(llama):
    beta = "blocks.1.attn.hook_beta"
    base = bl.Context(llama[1])
    base.feed({"A": OWN, "B": OTHER})
    link = bl.Graph(bl.Splice("B", "A"))
    score, cache = base.fork(link + bl.Record("A", beta), grad=True).score(
        "A", MORE, [[9]], cache=True
    )
    score.sum().backward()
    up, down = (
        base.fork(link + bl.Steer("A", beta, torch.full([4], step))).score("A", MORE, [[9]])
        for step in (1e-3, -1e-3)
    )
    assert float(cache[beta].grad.sum()) == pytest.approx(float(up - down) / 2e-3, rel=0.02)


def test_a_row_that_became_many_has_no_gradient_for_each(llama):
    ctx = bl.Context(llama[1], bl.Graph(bl.Record("A", SITE)), grad=True)
    ctx.feed({"A": OWN})
    ctx.feed({"A": [[5], [6]]})
    ctx.logits("A")[:, 9].sum().backward()
    with pytest.warns(UserWarning, match="once for each row"):
        gradient = ctx.cache("A")[SITE].grad
    assert gradient[:, :-1].isnan().all() and gradient[:, -1].isfinite().all()


def test_tokens_that_were_recorded_without_gradients_get_none(llama):
    ctx = bl.Context(llama[1], bl.Graph(bl.Record("A", SITE)))
    ctx.feed({"A": OWN})
    fork = ctx.fork(grad=True)
    fork.feed({"A": [5]})
    fork.logits("A")[0, 9].backward()
    with pytest.warns(UserWarning, match="without gradients"):
        assert fork.cache("A")[SITE].grad[0].isnan().all(1).tolist() == [True] * 12 + [False]


def test_weights_that_were_singled_out_and_input_embeddings_get_gradients():
    stock = tiny.hf("llama").requires_grad_(False)
    weight, vectors = stock.model.layers[0].mlp.up_proj.weight.requires_grad_(), leaf(9, 32)
    ctx = bl.Context(bl.load(stock), grad=True)
    ctx.feed({"A": vectors})
    theirs = stock(inputs_embeds=vectors[None]).logits[0, -1]
    same_gradients(ctx.logits("A")[0], theirs, weight, vectors)


def test_a_held_bridge_and_a_rounded_model_take_gradients():
    vector, found = leaf(32), []
    stock = tiny.hf("llama")
    for held in (stock, bl.load(stock).bridge(), copy.deepcopy(stock).bfloat16()):
        ctx = bl.Context(bl.load(held), bl.Graph(bl.Steer("A", SITE, vector)), grad=True)
        found += torch.autograd.grad(ctx.logprobs("A", OWN).nansum(), vector)
    close(found[1], found[0])
    assert torch.cosine_similarity(found[2], found[0], dim=0) > 0.98


def test_a_backward_hook_gets_the_gradient_that_a_record_does(llama):
    ctx, seen = bl.Context(llama[1], bl.Graph(bl.Record("A", SITE)), grad=True), []
    ctx.hooks("A").add_hook(SITE, lambda gradient, hook: seen.append(gradient), "bwd")
    ctx.feed({"A": OWN})
    ctx.logits("A")[0, 9].backward()
    close(seen[0], ctx.cache("A")[SITE].grad)


def test_a_dropped_context_frees_its_graph(llama):
    ctx = bl.Context(llama[1], bl.Graph(bl.Record("A", SITE)), grad=True)
    ctx.feed({"A": OWN})
    cache = ctx.cache("A")
    origin = weakref.ref(ctx._state.edges[0].kept[SITE][0].origin)
    gc.disable()
    try:
        del ctx, cache
        assert origin() is None
    finally:
        gc.enable()


def recorded_forks(model):
    base = bl.Context(model, bl.Graph(bl.Record("A", SITE, positions="fed")), grad=True)
    base.feed({"A": OWN})
    forks = [base.fork() for _ in range(3)]

    def backward(number):
        forks[number].score("A", [5], [[7 + number]]).sum().backward(retain_graph=True)

    return base, forks, backward


def gradient_alone(model, number):
    _, forks, backward = recorded_forks(model)
    backward(number)
    return forks[number].cache("A")[SITE].grad


@pytest.mark.parametrize("order", ["in turn", "caches first", "caches last", "from the base"])
def test_each_fork_has_the_gradient_of_its_own_backward_pass(llama, order):
    base, forks, backward = recorded_forks(llama[1])
    caches = [fork.cache("A") for fork in forks if order == "caches first"]
    found = []
    for number, fork in enumerate(forks):
        backward(number)
        if order in ("in turn", "from the base"):
            values = (fork if order == "in turn" else base).cache("A")[SITE]
            found.append(values.grad)
            values.grad = None
    found = found or [cache[SITE].grad for cache in caches or (fork.cache("A") for fork in forks)]
    close(found, [gradient_alone(llama[1], number) for number in range(3)])
    differ(found[0], found[1])


def test_backward_passes_of_one_context_add_up_as_in_torch(llama):
    base, forks, backward = recorded_forks(llama[1])
    earlier = forks[1].cache("A")[SITE]
    for number in (0, 0, 1, 1):
        backward(number)
    first, second = (2 * gradient_alone(llama[1], number) for number in (0, 1))
    close([forks[0].cache("A")[SITE].grad, earlier.grad], [first, second])
    close(base.cache("A")[SITE].grad, first + second)


POST = "blocks.1.mlp.hook_post"


@pytest.mark.parametrize(
    "name", [POST, [POST], "blocks.*.mlp.hook_post", lambda name: ".1." in name and "mlp" in name]
)
def test_backward_hooks_take_every_form_of_name_that_forward_hooks_take(llama, name):
    ctx, seen = bl.Context(llama[1], bl.Graph(bl.Record("A", POST)), grad=True), {}
    with ctx.hooks("A").hooks(bwd_hooks=[(name, lambda x, hook: seen.update({hook.name: x}))]):
        ctx.feed({"A": OWN})
        ctx.logits("A")[0, 9].backward()
    close(seen[POST], ctx.cache("A")[POST].grad)
    with pytest.raises(bl.BridgelensError, match="matches no site"):
        ctx.hooks("A").hooks(bwd_hooks=[(lambda name: False, print)])


def test_torchs_own_hooks_on_a_site_or_the_model_run_and_reach_forks():
    stock, seen = tiny.hf(), []
    model = bl.load(stock)
    base = bl.Context(model, grad=True)
    point = base.hooks("A").blocks[1].hook_resid_pre
    point.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0].shape))
    base.fork().logits("A", [OWN, OWN]).sum().backward()
    stock.model.layers[1].mlp.register_full_backward_hook(lambda *io: seen.append(io[2][0].shape))
    graph = bl.Graph(bl.Steer("A", SITE, leaf(32)))
    bl.Context(model, graph, grad=True).logits("A", [OWN, OWN]).sum().backward()
    assert seen == [(2, len(OWN), 32)] * 2


@pytest.mark.parametrize("cache_first", [False, True])
def test_a_loop_of_backward_passes_gives_each_cache_its_own_gradient(llama, cache_first):
    def recorded():
        ctx = bl.Context(llama[1], bl.Graph(bl.Record("A", SITE)), grad=True)
        ctx.feed({"A": OWN})
        return ctx

    def kept(ctx, token):
        ahead = ctx.cache("A") if cache_first else None
        ctx.logits("A")[0, token].backward(retain_graph=True)
        return ahead or ctx.cache("A")

    ctx, tokens = recorded(), (5, 6, 7)
    caches = [kept(ctx, token) for token in tokens]
    close([cache[SITE].grad for cache in caches], [kept(recorded(), t)[SITE].grad for t in tokens])
