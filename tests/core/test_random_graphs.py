"""Seeded random graphs: the ways of packing work must not show in the numbers."""

from contextlib import nullcontext

import pytest
import torch
from oracle import close
from random_graphs import AGENTS, ROWS, Case

import bridgelens as bl
from bridgelens.engine.calls import packing, scoring
from bridgelens.engine.passes import buckets, interleaving
from bridgelens.models.sites import on_demand


@pytest.fixture(params=range(22))
def case(request):
    return Case(request.param)


def test_a_batch_equals_its_rows_alone_and_packing_equals_plain_passes(case, monkeypatch):
    together = case.results([0, 1, 2])
    close(together, torch.cat([case.results([row]) for row in range(ROWS)]))
    close(together, case.results([0, 1, 2], bl.Hook("A", "hook_embed", lambda x, hook: x)))
    monkeypatch.setattr(buckets, "_GAP", 1)
    monkeypatch.setattr(buckets, "_MANY", 1)
    close(together, case.results([0, 1, 2]))


def test_questions_in_several_passes_after_a_stored_opening_equal_each_alone(case, monkeypatch):
    openings = case.rows(0, 4)
    questions = [
        ([[*a, *b] for a, b in zip(openings, prompts, strict=True)], choices)
        for prompts, choices in case.questions
    ]
    recorded = bl.Record("A", "blocks.2.hook_resid_post", "blocks.1.attn.hook_pattern")
    ctx = case.start([0, 1, 2], recorded)
    alone = [ctx.score("A", *question, alongside=["B"], cache=True) for question in questions]
    monkeypatch.setattr(packing, "_COLUMNS", 4)
    monkeypatch.setattr(scoring, "_REPEATED", 1)
    found = ctx.score_many("A", questions, alongside=["B"], cache=True)
    close(*([[scores, *cache.values()] for scores, cache in each] for each in (found, alone)))


def test_cached_decoding_equals_reading_the_same_tokens_in_one_feed(case):
    decoded = case.start([0, 1, 2])
    fed = decoded.fork()
    generations = decoded.generate(*AGENTS, max_tokens=5, stop=False, temperature=1.0)
    fed.feed({agent: generation.tokens for agent, generation in generations.items()})
    for agent in AGENTS:
        close(decoded.logits(agent), fed.logits(agent))


def outcomes(case, forks):
    """For each fork, all that its calls give and leave behind."""
    group = bl.together(*forks)
    group.feed(case.second)
    lasts = (fork._state.agents["A"].last for fork in forks)
    found = [[x for site, x in last.items() if not on_demand(site)] for last in lasts]
    group.generate("A", max_tokens=2, stop=False)
    answers = group.score_many("A", case.questions)
    return [
        [*last, *scores, fork.logits("A"), *fork.cache("A").values()]
        for last, scores, fork in zip(found, answers, forks, strict=True)
    ]


def test_forks_that_share_their_lower_layers_equal_each_alone(case, monkeypatch):
    # A shared pass that fails would otherwise be run again fork by fork, unnoticed.
    monkeypatch.setattr(interleaving, "suppress", nullcontext)
    graphs = case.graphs()
    own = [graph for graph in graphs if not any(isinstance(e, bl.Patch) for e in graph.edges)]
    questions = [(case.second["A"], [[3], [3, 4]]), (case.second["B"], [[4, 3, 5]])]

    def read(fork):
        return fork.logits("A", case.second["A"])[..., 3].sum(dim=1)

    def start():
        ctx = bl.Context(case.model)
        ctx.feed(case.first)
        return ctx

    def results(ctx, groups, own_groups):
        found = [each for group in groups for each in outcomes(case, [*map(ctx.fork, group)])]
        for group in own_groups:
            asked = bl.together(*map(ctx.fork, group)).score_many("A", questions, cache=True)
            found += [[[scores, *cache.values()] for scores, cache in each] for each in asked]
        return found

    with monkeypatch.context() as patch:
        patch.setattr(case.model, "_joins_late", False)
        ctx = start()
        alone = results(ctx, [[graph] for graph in graphs], [[graph] for graph in own])
        read_alone = torch.cat([read(ctx.fork(graph)) for graph in own])
    for in_buckets in (False, True):
        if in_buckets:
            monkeypatch.setattr(buckets, "_GAP", 1)
            monkeypatch.setattr(buckets, "_MANY", 1)
        ctx = start()
        close(results(ctx, [graphs], [own]), alone)
        table = bl.grid(ctx, lambda n: own[n], read, n=range(len(own)))
        close(torch.tensor(table["value"]).float(), read_alone)
