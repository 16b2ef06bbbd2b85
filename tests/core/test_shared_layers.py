"""Forks compute the layers below their first edit once, and get the numbers that they get alone."""

import pytest
import tiny
import torch
from oracle import Copy, Hide, Link, blocks, close

import bridgelens as bl

PAST, PROMPT, CHOICES = [[5, 6, 7], [8, 9, 10]], [20, 21, 22, 23], [[3], [4]]
VECTORS = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


def steer(layer, gain=1.0, positions=None):
    site = f"blocks.{layer}.hook_resid_post"
    return bl.Graph(bl.Steer("A", site, VECTORS, gain=gain, positions=positions))


def forks(model, graphs):
    ctx = bl.Context(model)
    ctx.feed({"A": PAST, "B": PAST[::-1]})
    return [ctx.fork(graph) for graph in graphs]


def counted(stock, monkeypatch):
    """How many tokens reach each layer. A hook would count as the user's, and stop all sharing."""
    counts = [0] * len(blocks(stock))
    for layer, block in enumerate(blocks(stock)):

        def forward(x, layer=layer, norm=block.post_attention_layernorm.forward):
            counts[layer] += x.shape[:-1].numel()
            return norm(x)

        monkeypatch.setattr(block.post_attention_layernorm, "forward", forward)
    return counts


@pytest.mark.parametrize("call", ["feed", "score"])
@pytest.mark.parametrize(
    ("graphs", "expected"),
    [
        ([bl.Graph(), steer(0), steer(1), steer(1, 2.0)], [8, 16, 32]),
        ([steer(0), steer(1), steer(1, 2.0)], [8, 16, 24]),
        ([steer(1), steer(1, 2.0)], [8, 8, 16]),
        ([steer(0, positions=[[4], [6]]), bl.Graph()], [8, 12, 12]),
        ([bl.Graph(bl.Mask("A", [0], layers=n)) for n in (1, 2)], [8, 16, 16]),
        ([bl.Graph(bl.Splice("B", "A", layers=n)) for n in (0, 2, 2)], [16, 16, 24]),
    ],
)
def test_each_fork_joins_at_its_own_first_edited_layer(graphs, expected, call, monkeypatch):
    model = bl.load(stock := tiny.hf())
    counts = counted(stock, monkeypatch)
    group = bl.together(*forks(model, graphs))
    counts[:], before = [0, 0, 0], model.usage.tokens
    if call == "feed":
        group.feed({"A": PROMPT})
    else:
        group.score("A", PROMPT, CHOICES)
    assert counts == expected and model.usage.tokens - before == expected[-1]


def test_forks_of_a_large_batch_still_share_one_pass(monkeypatch):
    model = bl.load(stock := tiny.hf())
    counts = counted(stock, monkeypatch)
    ctx = bl.Context(model)
    ctx.feed({"A": [[row] for row in range(3, 51)]})
    edges = [bl.Steer("A", "blocks.1.hook_resid_post", VECTORS[0], gain=n) for n in range(1, 11)]
    counts[:] = [0, 0, 0]
    group = bl.together(ctx.fork(), *(ctx.fork(bl.Graph(edge)) for edge in edges))
    group.score("A", list(range(60, 110)), CHOICES)
    assert counts == [48 * 50, 48 * 50, 11 * 48 * 50]


def test_forks_that_join_late_equal_the_oracle_then_and_in_later_calls(family):
    stock, model = family
    assert model._joins_late
    edges = [bl.Mask("A", [0], layers=2), bl.Splice("B", "A", weight=2, layers=[1, 2])]
    group = forks(model, [steer(0), steer(1), *map(bl.Graph, edges)])
    scores = bl.together(*group).score("A", PROMPT, CHOICES)
    bl.together(*group).feed({"A": PROMPT})
    later = [fork.score("A", [30, 31], CHOICES) for fork in group]
    for row, past in enumerate(PAST):
        options = [
            {"edit": lambda layer, x, _, row=row: x + VECTORS[row] * (layer == 1)},
            {"edit": lambda layer, x, _, row=row: x + VECTORS[row] * (layer == 2)},
            {"hides": [Hide([0], layers=[2])]},
            {"links": [Link(Copy(stock, PAST[1 - row]), 2, layers=[1, 2])]},
        ]
        for first, second, how in zip(scores, later, options, strict=True):
            copy = Copy(stock, past)
            close(first[row], copy.score(PROMPT, CHOICES, **how))
            close(second[row], copy.read(PROMPT, **how).score([30, 31], CHOICES, **how))


def test_a_model_whose_blocks_take_more_than_the_residual_runs_every_layer(monkeypatch):
    stock = tiny.hf()
    body, last = stock.model.forward, blocks(stock)[-1].forward

    def with_ids(input_ids, **options):
        return body(input_ids=input_ids, ids=input_ids, **options)

    def reading_ids(x, ids, **options):
        return last(x + 0 * ids.view(*x.shape[:2], 1), **options)

    monkeypatch.setattr(stock.model, "forward", with_ids)
    monkeypatch.setattr(blocks(stock)[-1], "forward", reading_ids)
    model, graphs = bl.load(stock), [bl.Graph(), steer(0), steer(1)]
    assert not model._joins_late
    close(
        bl.together(*forks(model, graphs)).score("A", PROMPT, CHOICES),
        [fork.score("A", PROMPT, CHOICES) for fork in forks(tiny.pair("llama")[1], graphs)],
    )
