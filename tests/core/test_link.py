"""`Splice` against a stock model under a 4D mask."""

import pytest
import tiny
import torch
from oracle import Copy, Link, close, differ
from transformers import AutoModelForCausalLM, DynamicCache

import bridgelens as bl

OWN = [[11, 12, 13, 14, 15, 16, 17], [21, 22]]
OTHER = [[31, 32, 33], [41, 42, 43, 44, 45, 46, 47, 48, 49]]
THIRD = [[51, 52, 53, 54], [61]]
MORE = [[71, 72, 73], [81, 82, 83, 84, 85, 86, 87, 88, 89, 90]]
CHOICES = [[5], [6, 7, 8], [6, 9]]


def fed(model, *edges):
    ctx = bl.Context(model)
    ctx.feed({"A": OWN, "B": OTHER, "C": THIRD})
    return ctx.fork(bl.Graph(*edges))


def expect(ctx, copies_and_links, agent="A"):
    """Feeding, generating and scoring all agree with the oracle, in every row."""
    ctx.feed({agent: MORE})
    logits = ctx.logits(agent)
    tokens = ctx.generate(agent, max_tokens=3, stop=False)[agent].tokens
    scores = ctx.score(agent, MORE[::-1], CHOICES)
    for row, (copy, links) in enumerate(copies_and_links):
        close(logits[row], copy.read(MORE[row], links).logits)
        assert tokens[row] == copy.generate(3, links=links)
        close(scores[row], copy.score(MORE[::-1][row], CHOICES, links=links))


def link_agrees(stock, model):
    for weight in (0.0, 2.0):
        pairs = zip(OWN, OTHER, strict=True)
        cases = [(Copy(stock, a), [Link(Copy(stock, b), weight)] * (weight > 0)) for a, b in pairs]
        expect(fed(model, bl.Splice("B", "A", weight=weight)), cases)


def no_link_agrees(stock, model):
    ctx = fed(model)
    generated = ctx.generate("A", max_tokens=4, stop=False)["A"].tokens
    scores = ctx.score("A", MORE, [[6, 7]])
    for row, ids in enumerate(OWN):
        expected = stock.generate(
            torch.tensor([ids]), min_new_tokens=4, max_new_tokens=4, do_sample=False
        )
        assert expected[0].tolist() == ids + generated[row] == ctx.tokens("A")[row]
        logits = stock(torch.tensor([ctx.tokens("A")[row] + MORE[row] + [6]])).logits[0].detach()
        close(ctx.logits("A")[row], logits[len(ids) + 3])
        close(scores[row, 0], logits[-2:].log_softmax(-1)[[0, 1], [6, 7]].sum())


def equation_1_holds(model):
    """In layer 0 the queries do not depend on the link, so its three outputs can be compared."""
    z, beta = "blocks.0.attn.hook_z", "blocks.0.attn.hook_beta"

    def read(weight):
        ctx = fed(model, bl.Splice("B", "A", weight=weight), bl.Record("A", z, beta))
        ctx.feed({"A": [9]})
        return ctx.cache("A")[z], ctx.cache("A")[beta][..., None]

    (own, none), (_, even), (mixed, share), (other, _) = map(read, (0, 1, 2, 1e15))
    assert not none.any()
    close(share, 2 * even / (1 - even + 2 * even))
    close(mixed, own + share * (other - own))
    differ(mixed, own)


def test_without_a_link_it_is_the_stock_model(family):
    no_link_agrees(*family)


def test_a_link_is_the_stock_model_under_a_4d_mask(family):
    link_agrees(*family)


def test_each_head_mixes_the_two_memories_by_equation_1(family):
    equation_1_holds(family[1])


@pytest.mark.real
def test_all_three_hold_on_a_pretrained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    model = bl.load(name, dtype="float32", device="cpu")
    assert len(model.revision) == 40
    no_link_agrees(stock, model)
    link_agrees(stock, model)
    equation_1_holds(model)


def test_the_oracle_is_a_real_cache_with_a_4d_mask_and_a_link_matters(llama):
    stock, _ = llama
    own, other = Copy(stock, OWN[0]), Copy(stock, OTHER[0])
    layers = zip(other.memory.values(), own.memory.values(), strict=True)
    cache = DynamicCache(
        [[torch.cat(x, dim=2) for x in zip(*pair, strict=True)] for pair in layers]
    )
    mask = torch.tensor([2.0] * 3 + [1.0] * 8).log()[None, None, None]
    options = {"past_key_values": cache, "attention_mask": mask}
    logits = stock(torch.tensor([[9]]), position_ids=torch.tensor([[7]]), **options).logits[0, -1]
    close(own.fork().read([9], [Link(other, 2.0)]).logits, logits.detach())
    differ(own.read([9]).logits, logits)


def test_layers_heads_spans_and_several_sources_compose(family):
    stock, model = family
    ctx = fed(
        model,
        bl.Splice("B", "A", weight=3, layers=[0, 2], span=[[0, -1], [2, 3, 4]]),
        bl.Splice("C", "A", weight=0.5, heads=[1, 2]),
    )
    weights = [[3, 0, 3], [0, 0, 3, 3, 3, 0, 0, 0, 0]]
    links = [
        [Link(Copy(stock, b), w, layers=[0, 2]), Link(Copy(stock, c), 0.5, heads=[1, 2])]
        for b, c, w in zip(OTHER, THIRD, weights, strict=True)
    ]
    expect(ctx, zip([Copy(stock, ids) for ids in OWN], links, strict=True))


@pytest.mark.parametrize("place", ["overlay", "before", "after"])
def test_moved_keys_equal_keys_computed_in_that_place(family, place):
    stock, model = family
    ctx = fed(model, bl.Splice("B", "A", place=place, offset=7), bl.Splice("C", "A", place=place))
    if stock.config.model_type == "gpt2":
        with pytest.raises(bl.BridgelensError, match="cannot be moved"):
            ctx.feed({"A": MORE})
        return
    cases = []
    for a, b, c in zip(OWN, OTHER, THIRD, strict=True):
        own = Copy(stock, a)
        starts = {
            "overlay": (7, 0),
            "before": (-len(c) - 7 - len(b), -len(c)),
            "after": (len(a) + 7, len(a) + 7 + len(b)),
        }[place]
        own.next += (7 + len(b) + len(c)) * (place == "after")
        cases.append(
            (own, [Link(Copy(stock, s, at), 1.0) for s, at in zip((b, c), starts, strict=True)])
        )
    expect(ctx, cases)

    cut = ctx.fork(bl.Graph())
    expect(cut, [(own, []) for own, _ in cases])


def test_layers_without_rotation_are_moved_without_one():
    stock = tiny.hf("smollm3", num_key_value_heads=2, no_rope_layers=[1, 0, 1])
    ctx = fed(bl.load(stock), bl.Splice("B", "A", offset=7))
    pairs = zip(OWN, OTHER, strict=True)
    expect(ctx, [(Copy(stock, a), [Link(Copy(stock, b, 7), 1.0)]) for a, b in pairs])


def test_an_empty_target_continues_the_source_placed_before_it(family):
    stock, model = family
    ctx = bl.Context(model, bl.Graph(bl.Splice("B", "A", place="before")))
    unfed = ctx.fork()
    unfed.feed({"B": OTHER})
    close(unfed.score("A", OWN, CHOICES), unfed.score("B", OWN, CHOICES))
    ctx.feed({"A": OWN, "B": OTHER})
    expect(ctx, [(Copy(stock, b + a), []) for a, b in zip(OWN, OTHER, strict=True)])


def test_a_fixed_link_ignores_what_the_source_writes_later_even_across_forks(llama):
    stock, model = llama
    ctx = fed(model, bl.Splice("B", "A"))
    ctx.generate("B", max_tokens=3, stop=False)
    pairs = list(zip(OWN, OTHER, strict=True))
    kept = ctx.fork(bl.Graph(bl.Splice("B", "A", weight=2)))
    expect(kept, [(Copy(stock, a), [Link(Copy(stock, b), 2.0)]) for a, b in pairs])
    anew = ctx.fork(bl.Graph()).fork(ctx.graph)
    pairs = zip(OWN, ctx.tokens("B"), strict=True)
    expect(anew, [(Copy(stock, a), [Link(Copy(stock, b), 1.0)]) for a, b in pairs])


def test_in_one_feed_a_source_goes_first_and_a_cycle_reads_nothing_new(llama):
    stock, model = llama
    one_way = bl.Context(model, bl.Graph(bl.Splice("B", "A")))
    both = one_way.fork(one_way.graph + bl.Splice("A", "B"))
    for ctx in (one_way, both):
        ctx.feed({"A": OWN[0], "B": OTHER[0]})
    linked = Copy(stock).read(OWN[0], [Link(Copy(stock, OTHER[0]), 1.0)])
    close(one_way.logits("A")[0], linked.logits)
    close(both.logits("A")[0], Copy(stock, OWN[0]).logits)
    close(both.logits("B")[0], Copy(stock, OTHER[0]).logits)


def test_a_pattern_lists_spliced_keys_first_and_beta_is_their_sum(gpt2):
    pattern, beta = "blocks.1.attn.hook_pattern", "blocks.1.attn.hook_beta"
    ctx = fed(gpt2[1], bl.Splice("B", "A", weight=2), bl.Record("A", pattern, beta))
    ctx.feed({"A": MORE})
    cache = ctx.cache("A")
    for row, (a, b, more) in enumerate(zip(OWN, OTHER, MORE, strict=True)):
        weights = cache[pattern][row, :, : len(more)]
        close(weights[..., : len(b)].sum(-1).T, cache[beta][row, : len(more)])
        assert (weights[0] > 0).sum(-1).tolist() == [len(a + b) + n + 1 for n in range(len(more))]


def test_setting_beta_to_zero_cuts_the_link(llama):
    link = bl.Splice("B", "A")
    zero = bl.Hook("A", "blocks.*.attn.hook_beta", lambda x, hook: x * 0)
    cut, zeroed, linked = (
        fed(llama[1], *edges).score("A", MORE, CHOICES) for edges in ([], [link, zero], [link])
    )
    close(zeroed, cut)
    differ(linked, cut)
