"""An edge holds a tensor that requires gradients by reference, and copies any other."""

import copy
import dataclasses
import pickle

import pytest
import torch
from oracle import close, differ

import bridgelens as bl

SITE, IDS = "blocks.1.hook_resid_pre", [5, 6, 7]
EDGES = {
    "vector": ((32,), lambda x: bl.Steer("A", SITE, x)),
    "gain": ((), lambda x: bl.Steer("A", SITE, torch.linspace(-1, 1, 32), gain=x)),
    "to": ((), lambda x: bl.Ablate("A", SITE, to=x, units=[0, 1])),
    "subspace": ((32,), lambda x: bl.Ablate("A", SITE, subspace=x)),
    "subspace by rows": ((32,), lambda x: bl.Ablate("A", SITE, subspace=[x, torch.eye(32)[0]])),
    "readout": ((1, 32), lambda x: bl.Erase("A", SITE, torch.eye(32)[:1], x, torch.zeros(32))),
    "weight": ((3, 4), lambda x: bl.Splice("B", "A", weight=x)),
    "matrix": (
        (32, 32),
        lambda x: bl.Inject("B", "A", read=SITE, write=SITE, transform=bl.Linear(x)),
    ),
}


@pytest.fixture
def logits(llama):
    base = bl.Context(llama[1])
    base.feed({"A": IDS, "B": [8, 9]})
    return lambda edge: base.fork(bl.Graph(edge)).logits("A", IDS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("shape", "make"), EDGES.values(), ids=EDGES)
def test_an_edge_has_one_value_however_it_is_used(shape, make, logits, tmp_path):
    torch.manual_seed(0)
    old, new = torch.rand(2, *shape) + torch.tensor([0, 1.0]).view(2, *[1] * len(shape))
    parameter, constant = old.clone().requires_grad_(), old.clone()
    follows, keeps = make(parameter), make(constant)
    snapshot, before = copy.deepcopy(follows), logits(follows)
    parameter.data.copy_(new)  # As hand-written updates do, with no trace in torch's counters.
    constant.copy_(new)

    after = logits(make(new))
    differ(after, before)
    bl.Graph(follows).save(tmp_path / "graph")
    [loaded] = bl.Graph.load(tmp_path / "graph")
    unpickled = pickle.loads(pickle.dumps(follows))
    for edge in (follows, dataclasses.replace(follows), copy.copy(follows), loaded, unpickled):
        assert edge == make(new)
        close(logits(edge), after)
    for edge in (keeps, snapshot):
        assert edge == make(old)
        close(logits(edge), before)


def test_the_field_is_the_users_own_tensor_in_any_dtype(logits):
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        readout = torch.ones(1, 32, dtype=dtype, requires_grad=True)
        edge = EDGES["readout"][1](readout)
        assert edge.readout is readout
        close(logits(edge), logits(EDGES["readout"][1](torch.ones(1, 32))))


def test_a_tensor_that_is_frozen_later_is_still_followed(logits):
    direction = torch.eye(32)[0].clone().requires_grad_()
    edge = bl.Ablate("A", SITE, subspace=direction)
    direction.requires_grad_(False)
    logits(edge)
    direction.data.copy_(torch.eye(32)[1])
    close(logits(edge), logits(bl.Ablate("A", SITE, units=1)))


def test_a_trainable_weight_of_zero_shuts_a_link_exactly_when_no_gradient_is_taken(logits):
    louder = lambda keys, values: (keys * 1e3, values)  # noqa: E731
    shut = bl.Splice("B", "A", weight=torch.zeros((), requires_grad=True), transform=louder)
    close(logits(shut), logits(bl.Splice("B", "A", weight=0)))


def test_reordered_edges_keep_their_state_without_being_compared_in_pairs(llama, monkeypatch):
    edges = [bl.Steer("A", SITE, x, positions=-1) for x in torch.eye(32).repeat(2, 1)]
    ctx = bl.Context(llama[1], bl.Graph(*edges))
    ctx.feed({"A": IDS})
    looks, equal = [], bl.Steer.__eq__
    monkeypatch.setattr(bl.Steer, "__eq__", lambda *pair: looks.append(1) or equal(*pair))
    fork = ctx.fork(bl.Graph(*copy.deepcopy(edges)[::-1]))
    assert len(looks) <= 2 * len(edges)
    close(fork.logits("A", IDS), ctx.logits("A", IDS))
