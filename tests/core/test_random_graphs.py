"""Seeded random graphs: the ways of packing work must not show in the numbers."""

import pytest
import torch
from oracle import close
from random_graphs import AGENTS, ROWS, Case

import bridgelens as bl
from bridgelens.engine.passes import bands


@pytest.fixture(params=range(22))
def case(request):
    return Case(request.param)


def test_a_batch_equals_its_rows_alone_and_packing_equals_plain_passes(case, monkeypatch):
    together = case.results([0, 1, 2])
    close(together, torch.cat([case.results([row]) for row in range(ROWS)]))
    close(together, case.results([0, 1, 2], bl.Hook("A", "hook_embed", lambda x, hook: x)))
    monkeypatch.setattr(bands, "_GAP", 1)
    monkeypatch.setattr(bands, "_MANY", 1)
    close(together, case.results([0, 1, 2]))


def test_cached_decoding_equals_reading_the_same_tokens_in_one_feed(case):
    decoded = case.start([0, 1, 2])
    fed = decoded.fork()
    generations = decoded.generate(*AGENTS, max_tokens=5, stop=False, temperature=1.0)
    fed.feed({agent: generation.tokens for agent, generation in generations.items()})
    for agent in AGENTS:
        close(decoded.logits(agent), fed.logits(agent))
