"""Seeded property tests: every gradient equals a central difference along a random direction."""

import copy
import random

import pytest
import tiny
import torch
from oracle import close

import bridgelens as bl

OWN, OTHER = [[11, 12, 13, 14], [11, 12, 15]], [[31, 32, 33, 34], [41, 42, 43, 44, 45]]
PROMPT, CHOICES = [[5, 6, 7], [8, 9, 5]], [[3], [4, 5]]
SIGNS = torch.tensor([[1.0, -0.5], [-0.7, 1.2]])
LINK = bl.Splice("B", "A", weight=2)
STEP = 0.02
SIZES = [STEP, -STEP, STEP / 2, -STEP / 2]


def smooth(family):
    """A router that chooses among its experts makes jumps, so this one takes them all."""
    is_routed = family == "gpt_oss"
    return bl.load(tiny.hf(family, num_experts_per_tok=4)) if is_routed else tiny.chat_model(family)


def fed(model, *edges, copies=1):
    ctx = bl.Context(model, bl.Graph(*edges))
    ctx.feed({"A": OWN * copies, "B": OTHER * copies})
    return ctx


def sites_of(model, layer):
    names = bl.Context(model).hooks("A").points
    return [name for name in names if not name.startswith("blocks") or f".{layer}." in name]


def assert_slope(gradient, direction, results, where):
    """`results` are those after a move along `direction` by each of the `SIZES`."""
    wide, narrow = (results[0] - results[1]) / (2 * STEP), (results[2] - results[3]) / STEP
    expected = float(4 * narrow - wide) / 3  # Richardson's extrapolation.
    assert float((gradient * direction).sum()) == pytest.approx(expected, rel=0.02, abs=1e-3), where
    return abs(expected) > 1e-2


def idle_edits(model, site):
    """Edits that change no value there."""
    found = [bl.Hook("A", site, lambda x, hook: x * 1)]
    if not site.endswith(("pattern", "scores")):
        size = model._backend.sites.shape(site)[-1]
        found += [
            bl.Steer("A", site, torch.zeros(size)),
            bl.Steer("A", site, torch.ones(size), gain=0),
        ]
    return found


def check_every_site(model, seed):
    rng, base, told = random.Random(seed), fed(model), []
    for_each_size = fed(model, copies=len(SIZES))
    torch.manual_seed(seed)
    sites = sites_of(model, rng.randrange(model.n_layers))
    for site in sites:
        others = rng.sample([*sites_of(model, 2), site], 2)
        graph = bl.Graph(LINK, *(rng.choice(idle_edits(model, other)) for other in others))
        fork = base.fork(graph + bl.Record("A", site), grad=True)
        fork.feed({"A": PROMPT})
        (fork.logits("A").log_softmax(-1)[:, 3:5] * SIGNS).sum().backward()
        gradient = fork.cache("A")[site].grad
        # The gradient's own direction makes a slope large enough to tell from rounding.
        direction = torch.randn_like(gradient) + gradient / gradient.std().clamp(min=1e-9)
        direction /= direction.norm()
        if site.endswith(("pattern", "scores")):
            direction[1] = 0  # The shorter row's keys lie in other columns for a hook.
            gradient, direction = gradient[..., : 4 + 4 + 3], direction[..., : 4 + 4 + 3]

        def move(x, hook, direction=direction):
            x[..., : direction.shape[-1]] += torch.cat([size * direction for size in SIZES])

        moved = for_each_size.fork(bl.Graph(LINK, bl.Hook("A", site, move)))
        moved.feed({"A": PROMPT * len(SIZES)})
        logs = moved.logits("A").log_softmax(-1)[:, 3:5].unflatten(0, (len(SIZES), -1))
        told.append(assert_slope(gradient, direction, (logs * SIGNS).sum((1, 2)), site))
    assert sum(told) >= len(sites) - 2


@pytest.mark.parametrize(("seed", "family"), list(enumerate(tiny.FAMILIES)))
def test_the_gradient_at_every_site(seed, family):
    check_every_site(smooth(family), seed)


def test_the_gradient_at_every_site_of_a_held_bridge():
    check_every_site(bl.load(bl.load(tiny.hf("gpt2")).bridge()), 0)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_sixteen_bits_have_the_gradients_of_float32(family):
    stock, model = tiny.pair(family)

    def gradients(model):
        ctx = fed(model).fork(bl.Graph(LINK, bl.Record("A", *sites_of(model, 1))), grad=True)
        ctx.feed({"A": PROMPT})
        ctx.logits("A")[:, 3].sum().backward()
        return {site: x.grad.float() for site, x in ctx.cache("A").items()}

    rounded = gradients(bl.load(copy.deepcopy(stock).bfloat16()))
    for site, expected in gradients(model).items():
        assert (rounded[site] - expected).norm() < 0.15 * expected.norm(), site


def edges_and_tensors(model, site, is_idle):
    """For each kind of edge: a function that makes it, and every tensor that it can hold."""
    shape = model._backend.sites.shape(site)
    size, width, on = shape[-1], torch.Size(shape).numel(), float(not is_idle)
    zero_or = lambda *shape: on * torch.randn(shape) / 2  # noqa: E731
    recording = fed(model).fork(bl.Graph(LINK, bl.Record("A", site)))
    recording.feed({"A": PROMPT})
    cache = recording.cache("A")
    present = cache[site]

    def patch_from_cache(values, subspace):
        cache.cache_dict[site] = values
        return bl.Patch(cache, "A", site, positions=[-3, -2, -1], subspace=subspace)

    def inject(gain, matrix, mean, scale, rms):
        transform = bl.Normaliser(mean, scale, rms), bl.Linear(matrix)
        return bl.Inject("B", "A", read=site, write=site, gain=gain, transform=transform)

    def patch(matrix, first, second):
        how = {"subspace": [first, second], "transform": bl.Linear(matrix)}
        return bl.Patch("B", "A", site, positions=-1, **how)

    square, scale, one = (
        torch.randn(size, size) / size**0.5,
        torch.rand(size) + 1,
        torch.tensor(1.0),
    )
    near = present + zero_or(*present.shape)
    return [
        (lambda v, gain: bl.Steer("A", site, v, gain=gain), zero_or(*shape), one / 2),
        (lambda v, gain: bl.Steer("A", site, v, gain=gain), torch.randn(2, *shape), zero_or()),
        (lambda to: bl.Ablate("A", site, to=to, positions="fed"), near),
        (lambda to, v: bl.Ablate("A", site, to=to, subspace=v), one / 3, torch.randn(size)),
        (
            lambda *parts: bl.Erase("A", site, *parts),
            *(torch.randn(2, width) / width**0.5, zero_or(2, width) / 2, torch.randn(width)),
        ),
        (patch_from_cache, near, torch.randn(2, size)),
        (patch, square, *torch.randn(2, size)),
        (inject, zero_or(), square, torch.randn(size), scale, one),
        (
            lambda fixed, live: bl.Splice("B", "A", weight=fixed, live_weight=live),
            *(torch.rand(3, 4) + 0.5, one),
        ),
    ]


@pytest.mark.parametrize("is_idle", [False, True], ids=["edits", "edits that change nothing"])
@pytest.mark.parametrize("seed", range(6))
def test_the_gradient_of_every_tensor_that_an_edge_can_hold(seed, is_idle):
    rng, told = random.Random(seed), []
    torch.manual_seed(seed)
    model = smooth(rng.choice([f for f in tiny.FAMILIES if f != "gpt_neox" or seed]))
    sites = [s for s in sites_of(model, 1) if not s.endswith(("pattern", "scores", "beta"))]
    site = sites[-3 * seed % len(sites)] if seed else "blocks.1.hook_resid_mid"
    base = fed(model, bl.Record("B", site))  # An Inject starts from what B last had there.

    def result(edge, grad=False):
        fork = base.fork(bl.Graph(LINK, edge), grad=grad)
        fork.feed({"B": [[20, 21], [22, 23]]})
        return (fork.score("A", PROMPT, CHOICES) * SIGNS).sum()

    for make, *values in edges_and_tensors(model, site, is_idle):
        leaves = [x.clone().requires_grad_() for x in values]
        edge = make(*leaves)
        gradients = torch.autograd.grad(result(edge, grad=True), leaves)
        for place, gradient in enumerate(gradients):
            direction = (
                torch.randn_like(gradient)
                + gradient / gradient.norm().clamp(min=1e-9) * gradient.numel() ** 0.5
            )
            direction /= direction.norm()
            before, value, after = values[:place], values[place], values[place + 1 :]
            results = [result(make(*before, value + size * direction, *after)) for size in SIZES]
            told.append(assert_slope(gradient, direction, results, (edge, place)))
    assert sum(told) >= len(told) / 3


def test_attribution_at_the_middle_residual_equals_stock_autograd(gpt2):
    (stock, model), kept, site = gpt2, [], "blocks.1.hook_resid_mid"
    with stock.transformer.h[1].ln_2.register_forward_pre_hook(lambda _, args: kept.extend(args)):
        logit = stock(torch.tensor(OWN[:1])).logits[0, -1, 9]
    ctx = bl.Context(model, bl.Graph(bl.Record("A", site)), grad=True)
    ctx.feed({"A": OWN[0]})
    ctx.logits("A")[0, 9].backward()
    close(ctx.cache("A")[site].grad, torch.autograd.grad(logit, kept)[0])
