"""Planned and compiled decoding give what a pass for each token gives."""

import copy
from functools import partial

import every_model
import pytest
import tiny
import torch
from oracle import close

import bridgelens as bl
from bridgelens.engine.passes import planned
from bridgelens.models import products

RESID, Z = "blocks.1.hook_resid_post", "blocks.0.attn.hook_z"
PROMPTS = {"A": [[5, 6, 7, 8], [9, 10], [11, 12, 13]], "B": [[20, 21, 22]]}


def graph(model, scale=1.0):
    draw = partial(torch.randn, generator=torch.manual_seed(int(10 * scale)))
    return bl.Graph(
        bl.Steer("A", RESID, draw(3, model.width), gain=scale, positions="generated"),
        bl.Steer("A", "blocks.0.hook_resid_post", draw(model.width), positions=[6, 7]),
        bl.Ablate("A", Z, heads=1, to=0.1 * scale),
        bl.Ablate("A", "blocks.2.hook_mlp_out", subspace=draw(2, model.width)),
        bl.Splice("B", "A", weight=2 * scale, layers=[0, 2]),
        bl.Mask("A", [1, 5], heads=0),
        bl.Inject("B", "A", read=RESID, write="blocks.2.hook_resid_pre", gain=0.1 * scale),
        bl.Record("A", RESID, Z),
    )


def outcome(model, edges, stop=(), **options):
    """All that a generation leaves behind, with what a later feed, link and message see of it."""
    ctx = bl.Context(model)
    ctx.feed(PROMPTS)
    ctx = ctx.fork(edges)
    written = ctx.generate("A", max_tokens=11, stop=list(stop), temperature=1.0, **options)["A"]
    read = bl.Graph(bl.Splice("A", "B"), bl.Inject("A", "B", read=RESID, write=RESID))
    cache, logs = ctx.cache("A"), [x for row in written.logprobs for x in row]
    after = ctx.fork(bl.Graph()).logits("A", [30, 31]), ctx.fork(read).logits("B", [30])
    return written.tokens, [torch.tensor(logs), *cache.values(), cache.positions[RESID], *after]


def agree(found, expected):
    assert found[0] == expected[0]
    for ours, theirs in zip(found[1], expected[1], strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("steps", [4, 64])
def test_a_plan_equals_single_passes_when_rows_end_at_different_steps(family, steps, monkeypatch):
    model, plans = family[1], []
    monkeypatch.setattr(planned, "STEPS", 0)
    free = outcome(model, graph(model))[0]
    stop = [free[0][2], free[1][7]]
    expected = outcome(model, graph(model), stop)
    monkeypatch.setattr(planned, "STEPS", steps)
    monkeypatch.setattr(planned.Plan, "store", lambda *a, f=planned.Plan.store: plans.append(f(*a)))
    agree(outcome(model, graph(model), stop), expected)
    assert plans and len({*map(len, expected[0])}) > 1


@pytest.mark.skipif(not products.wide_product(), reason="needs AVX-512")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_weights_change_no_result_and_do_not_outlast_a_call(family, dtype, monkeypatch):
    monkeypatch.setattr(products, "mkl_on_amd", lambda: True)
    monkeypatch.setattr(products, "_SMALL_WEIGHT", 0)
    model, packed = bl.load(copy.deepcopy(tiny.hf(family)).to(dtype)), []
    pack = torch.ops.mkldnn._reorder_linear_weight
    monkeypatch.setattr(torch.ops.mkldnn, pack.__name__, lambda *a: packed.append(a) or pack(*a))

    def written(after):
        monkeypatch.setattr(products, "_PACK_AFTER", after)
        ctx = bl.Context(model)
        ctx.feed(PROMPTS)
        ctx.generate("A", max_tokens=8, stop=[], temperature=1.0)
        return ctx.logits("A")

    for _ in range(2):
        found = written(after=2)
        close(found, written(after=0), atol=1e-4 if dtype == torch.float32 else 0.05)
        assert packed and not torch.equal(found, found.bfloat16().float())
        for weight in model.module.parameters():
            weight.data.neg_()  # torch does not count this edit.


@pytest.fixture
def compilations(monkeypatch):
    """Dynamo takes each graph whole, but no machine code is made of it."""
    found, real = [], torch.compile
    backend = lambda graph, _, options: found.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda *a, **k: real(*a, **k, backend=backend))
    return found


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_compiled_step_is_one_graph_for_any_vectors_gains_and_weights(family, compilations):
    stock, model = tiny.pair(family)
    fast = bl.load(stock, compile=True)
    for scale in (1.0, 0.3):
        agree(outcome(fast, graph(model, scale)), outcome(model, graph(model, scale)))
    assert len(compilations) == 1


def test_a_compiled_step_has_no_product_that_inductor_cannot_lower(compilations, monkeypatch):
    monkeypatch.setattr(products, "mkl_on_amd", lambda: True)
    monkeypatch.setattr(products, "_SMALL_WEIGHT", 0)  # As in a model of real size.
    stock, model = tiny.pair("llama")
    agree(outcome(bl.load(stock, compile=True), graph(model)), outcome(model, graph(model)))
    assert "mkldnn" not in compilations[0].code and "aten" in compilations[0].code


def test_a_compiled_step_follows_a_change_of_the_model(compilations):
    stock, edges = copy.deepcopy(tiny.hf("llama")), bl.Graph(bl.Record("A", RESID))
    fast = bl.load(stock, compile=True)
    before = outcome(fast, edges)
    stock.model.norm.weight = torch.nn.Parameter(-stock.model.norm.weight)
    agree(after := outcome(fast, edges), outcome(bl.load(stock), edges))
    assert after[0] != before[0]


def test_experts_are_compiled_exactly_or_refused(compilations):
    stock, edges = every_model.build("mixtral"), bl.Graph(bl.Record("A", RESID))
    try:
        agree(outcome(bl.load(stock, compile=True), edges), outcome(bl.load(stock), edges))
    except bl.BridgelensError as error:
        assert "without compile=True" in str(error)
