"""Rows, forks, sampling and scoring, and the work that a context avoids."""

import gc
import weakref

import pytest
import torch
from oracle import Copy, close, differ
from torch.utils.flop_counter import FlopCounterMode

import bridgelens as bl

SITE = "blocks.1.hook_resid_pre"
LONG = list(range(100, 120))


def fed(model, inputs, *edges):
    ctx = bl.Context(model, bl.Graph(*edges))
    ctx.feed(inputs)
    return ctx


def work(call):
    """How many tokens went through the first MLP, and how many were unembedded."""
    with FlopCounterMode(display=False) as counter:
        call()
    flops = {name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}
    prefix = "LlamaForCausalLM"
    return flops[f"{prefix}.model.layers.0.mlp.up_proj"] // (2 * 32 * 48), flops[
        f"{prefix}.lm_head"
    ] // (2 * 32 * 900)


def test_a_short_row_beside_a_long_one_equals_that_row_alone(gpt2):
    stock, model = gpt2
    ctx = fed(model, {"A": [[7], LONG]}, bl.Record("A", SITE, positions=-1))
    ctx.feed({"A": [LONG, [8]]})
    for row, ids in enumerate(([7], LONG)):
        close(ctx.cache("A")[SITE][row, 0], Copy(stock, ids).inputs[1][0, -1])
        close(ctx.logits("A")[row], Copy(stock, ctx.tokens("A")[row]).logits)


def test_long_inputs_and_long_generations_cross_the_kernels_block_sizes(llama):
    stock, model = llama
    ctx = fed(model, {"A": [list(range(3, 600)) * 2, [5, 6]]})
    ctx.generate("A", max_tokens=140, stop=False, temperature=1.0)
    for row, ids in enumerate(ctx.tokens("A")):
        close(ctx.logits("A")[row], Copy(stock, ids).logits)


def test_one_row_broadcasts_against_many(gpt2):
    stock, model = gpt2
    ctx = fed(model, {"A": LONG}, bl.Record("A", SITE))
    scores = ctx.score("A", [[3], [4, 5]], [[6], [7]])
    assert ctx.tokens("A") == [LONG]
    ctx.feed({"A": [[3], [4, 5]]})
    for row, more in enumerate([[3], [4, 5]]):
        copy = Copy(stock, LONG + more)
        close(scores[row], copy.logits.log_softmax(-1)[6:8])
        close(ctx.cache("A")[SITE][row, : len(copy.ids)], copy.inputs[1][0])


def test_embeddings_read_like_their_tokens(family):
    _, model = family
    table = model.embeddings
    ids = fed(model, {"A": [LONG, [5, 6]]})
    given = fed(model, {"A": [table[LONG], table[[5, 6]]]})
    close(given.logits("A"), ids.logits("A"))
    questions = [(table[[3, 4]], [[7, 8]]), (table[[4, 4]], [[7, 8]])]
    for found, prompt in zip(given.score_many("A", questions), ([3, 4], [4, 4]), strict=True):
        close(found, ids.score("A", prompt, [[7, 8]]))


def test_choices_of_several_tokens_are_summed(llama):
    stock, model = llama
    choices = [" New York", " New Jersey"]
    scores = fed(model, {"A": LONG}).score("A", "What", [choices, choices[::-1]])
    by_hand = Copy(stock, LONG).score(model.encode("What"), list(map(model.encode, choices)))
    close(scores, torch.stack([by_hand, by_hand.flip(0)]))
    differ(scores[:, 0], scores[:, 1])


def test_many_questions_do_not_see_each_other_and_each_has_its_cache(gpt2):
    stock, model = gpt2
    pattern = "blocks.1.attn.hook_pattern"
    ctx = fed(model, {"A": LONG}).fork(bl.Graph(bl.Record("A", SITE, pattern, positions=[-2, -1])))
    prompts = [[3, 4, 5], [3, 4, 6, 7], [3, 4], list(range(300, 680)), [9, 9]]
    answers = ctx.score_many("A", [(prompt, [[8, 9], [5]]) for prompt in prompts], cache=True)
    for prompt, (scores, cache) in zip(prompts, answers, strict=True):
        close(scores[0], Copy(stock, LONG).score(prompt, [[8, 9], [5]]))
        _, expected = model.bridge().run_with_cache(torch.tensor([LONG + prompt]))
        close(cache[SITE], expected[SITE][:, -2:])
        close(cache[pattern], expected[pattern][:, :, -2:])
    assert ctx.tokens("A") == [LONG]


def test_packed_questions_get_each_rows_own_patterns(gpt2):
    model, pattern = gpt2[1], "blocks.1.attn.hook_pattern"
    rows, prompts = [LONG, LONG[::-1]], [[3, 4, 5], [6, 7], [3, 8]]
    ctx = fed(model, {"A": rows}).fork(bl.Graph(bl.Record("A", pattern, positions=[-2, -1])))
    answers = ctx.score_many("A", [(prompt, [[5]]) for prompt in prompts], cache=True)
    for prompt, (_, cache) in zip(prompts, answers, strict=True):
        _, expected = model.bridge().run_with_cache(torch.tensor([row + prompt for row in rows]))
        close(cache[pattern], expected[pattern][:, :, -2:])
        differ(cache[pattern][0], cache[pattern][1])


def test_equal_prefixes_are_computed_once_and_only_read_positions_are_unembedded(llama):
    ctx = bl.Context(llama[1])
    inputs = {"A": [[*LONG, 3], [*LONG, 4, 5]], "B": [[*LONG, 4, 6], [*LONG, 3]]}
    assert work(lambda: ctx.feed(inputs)) == (24, 3)
    questions = [([7, 8, 9], [[1], [3, 4], [3, 5]]), ([7, 8, 10], [[1]])]
    assert work(lambda: ctx.score_many("A", questions)) == (2 * 5, 2 * 3)


@pytest.mark.parametrize("passages", [1, 2])
def test_long_passages_that_questions_share_are_read_once(llama, passages):
    stock, model = llama
    asked = 60 // passages
    prompts = [[5 + n % passages] * 400 + [20 + n] * 10 for n in range(60)]
    ctx = bl.Context(model)
    ctx.feed({"A": [9]})
    before = model.usage.tokens
    scores = ctx.score_many("A", [(prompt, [[7]]) for prompt in prompts])
    assert model.usage.tokens - before == passages * (400 + asked * 10)
    with torch.no_grad():
        logits = stock(torch.tensor([[9, *prompt] for prompt in prompts[::7]])).logits
    close(torch.cat(scores[::7])[:, 0], logits[:, -1].log_softmax(-1)[:, 7])


def test_a_partner_is_decoded_once_for_all_questions_and_only_if_it_is_read(llama):
    ctx = fed(llama[1], {"A": LONG, "B": [3, 4]})
    questions = [([first, 8, 9, 10], [[1]]) for first in (5, 6, 7)]

    def tokens(**link):
        linked = ctx.fork(bl.Graph(bl.Splice("B", "A", **link)))
        return work(lambda: linked.score_many("A", questions, alongside=["B"]))[0]

    assert (tokens(), tokens(live_weight=1)) == (12, 12 + 4)


def test_a_live_loop_ticks_through_a_shared_opening_once(llama):
    loop = bl.Graph(bl.Splice("B", "A", live_weight=1), bl.Splice("A", "B", live_weight=1))
    ctx = fed(llama[1], {"A": LONG, "B": [3, 4]}).fork(loop)
    questions = [([8, 9, 10, last], [[1]]) for last in (5, 6, 7)]
    assert work(lambda: ctx.score_many("A", questions, alongside=["B"]))[0] == 2 * (3 + 3)


@pytest.mark.parametrize(
    "edge",
    [
        bl.Splice("C", "A"),
        bl.Steer("A", SITE, torch.eye(32)[:2] * 5, positions=3),
        bl.Hook("A", SITE, lambda x, hook: x * 2),
        bl.Mask("A", [[1], [2]]),
    ],
    ids=repr,
)
def test_a_shared_prefix_does_not_hide_an_edit(llama, edge):
    together = fed(llama[1], {"A": [LONG, LONG], "B": LONG, "C": [5, 6]}, edge)
    alone = fed(llama[1], {"A": [LONG, LONG], "C": [5, 6]}, edge)
    for ctx, inputs in ((together, {"A": [9], "B": [9]}), (alone, {"A": [9]})):
        ctx.feed(inputs)
    close(together.logits("A"), alone.logits("A"))
    close(together.logits("B")[1], Copy(llama[0], [*LONG, 9]).logits)
    differ(together.logits("A"), together.logits("B"))
    if isinstance(edge, bl.Steer | bl.Mask):
        differ(*together.logits("A"))


def test_repeated_rows_sample_differently_and_repeat_under_one_seed(llama):
    ctx = fed(llama[1], {"A": [LONG] * 8})
    first, again, other = (
        ctx.fork().generate("A", max_tokens=6, temperature=1.0, seed=seed)["A"].tokens
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(map(tuple, first))) == 8


def test_samples_follow_the_tempered_distribution(llama):
    ctx = fed(llama[1], {"A": [5, 6]})
    expected = (ctx.logits("A")[0] / 0.25).softmax(-1)
    drawn = ctx.generate("A", max_tokens=1, temperature=0.25, seed=range(3000), stop=[])["A"].tokens
    shares = torch.tensor(drawn).flatten().bincount(minlength=900) / 3000
    assert expected.max() > 0.05
    assert ((shares - expected).abs() < 4 * (expected / 3000).sqrt() + 1e-3).all()


def test_a_stop_token_is_neither_returned_nor_stored_and_false_masks_it(llama):
    stock, model = llama
    ctx = fed(model, {"A": [LONG, [5, 6]]})
    free = ctx.fork().generate("A", max_tokens=4, temperature=1.0, stop=[])["A"].tokens
    stopped = ctx.generate("A", max_tokens=4, temperature=1.0, stop=[free[0][2]])["A"]
    assert stopped.tokens == [free[0][:2], free[1]]
    assert stopped.text[0] == model.tokenizer.decode(free[0][:2])
    close(ctx.logits("A")[0], Copy(stock, LONG + free[0][:2]).logits)

    eager = bl.Steer("A", "unembed.hook_in", stock.lm_head.weight[2], gain=100)
    ctx = fed(model, {"A": LONG}, eager)
    assert ctx.fork().generate("A", max_tokens=2)["A"].tokens == [[]]
    assert 2 not in ctx.generate("A", max_tokens=2, stop=False)["A"].tokens[0]


def test_edges_act_only_on_tokens_processed_under_them(llama):
    ctx = fed(llama[1], {"A": LONG})
    steered = ctx.fork(bl.Graph(bl.Steer("A", SITE, torch.ones(32))))
    first = (each.fork().generate("A", max_tokens=1)["A"].logprobs for each in (steered, ctx))
    assert next(first) == next(first)
    for branch in (ctx, steered):
        branch.feed({"A": [9]})
    differ(steered.logits("A"), ctx.logits("A"))


def live_tensors():
    return [x for x in gc.get_objects() if type(x) is torch.Tensor]


def test_forks_copy_nothing_and_dropped_ones_are_freed_without_the_collector(llama):
    ctx = fed(llama[1], {"A": LONG, "B": LONG[::-1]})
    graph = bl.Graph(
        bl.Splice("B", "A", offset=3), bl.Record("A", SITE), bl.Steer("A", SITE, torch.ones(32))
    )
    gc.collect()
    gc.disable()
    try:
        before = len(live_tensors())
        forks = [ctx.fork(graph) for _ in range(200)]
        assert len(live_tensors()) == before
        for fork in forks:
            fork.feed({"A": [5]})
        fork.generate("A", max_tokens=2)
        fork.score("A", [5], [[6, 7]])
        assert len(live_tensors()) > before + 200
        last = weakref.ref(fork)
        del forks, fork
        assert last() is None and len(live_tensors()) == before
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_midway_leaves_the_model_and_the_context_as_they_were(llama, error):
    stock, model = llama
    fuse = [3]

    def hook(x, hook):
        fuse[0] -= 1
        if fuse[0] == 0:
            raise error

    ctx = fed(model, {"A": LONG}, bl.Hook("A", SITE, hook))
    with pytest.raises(error):
        ctx.generate("A", max_tokens=5, stop=False)
    assert ctx.tokens("A") == [LONG]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in stock.modules())
    assert stock.config._attn_implementation == "eager"
    assert ctx.generate("A", max_tokens=3, stop=False)["A"].tokens == [
        Copy(stock, LONG).generate(3)
    ]
