"""A mark and a fuser, against their formulas written out for one token."""

import pytest
import tiny
import torch
from oracle import close, differ

import bridgelens as bl

NAMES = ["Sam", "Kim", "Lee"]
INPUTS = {"A": [[11, 12, 13, 14], [11, 22]], "B": [[31, 32, 33], [31, 42, 43, 44, 45]]}


def stirred(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return module


def blank(model):
    return bl.Mark.blank(model, ["apple river tower", "Your code word is lemon."], NAMES)


def scores(models, edge, rows=slice(None)):
    ctx = bl.Context(models)
    ctx.feed({agent: given[rows] for agent, given in INPUTS.items()})
    return ctx.fork(bl.Graph(edge)).score("A", [5, 6], [[7], [8, 9]])


def marked(model, mark, names, **more):
    return scores(model, bl.Splice("B", "A", weight=2, transform=mark.of(model, names)), **more)


def test_a_blank_mark_is_the_plain_link_and_a_trained_one_tells_each_rows_owner(llama):
    model, plain = llama[1], scores(llama[1], bl.Splice("B", "A", weight=2))
    close(marked(model, blank(model), NAMES[:2]), plain)
    mark = stirred(blank(model))
    both = marked(model, mark, NAMES[:2])
    differ(both, plain)
    close(both[1:], marked(model, mark, "Kim", rows=slice(1, 2)))
    close(both[:1], marked(model, mark, "Sam")[:1])
    differ(both[1:], marked(model, mark, "Sam")[1:])


def test_a_marked_token_follows_the_formula(llama):
    mark = stirred(blank(llama[1])).of(llama[1], NAMES)
    x = torch.randn(2, *mark.entries.shape[1:])
    found = torch.stack(mark(*x.unbind(2), torch.tensor([0, 3]), torch.tensor([0, 2])), dim=2)
    mean, scale = mark.entries[:, 1, :, 0]
    close(found[0, 1, :, 0], x[0, 1, :, 0] + 3 * scale * mark.shift[0, 1, :, 0])
    z = (x[1, 1, :, 0] - mean) / scale / 24
    for kind in (0, 1):
        gates = torch.cat([*z, torch.tensor([5.0])]) @ mark.gate[1, 0, :, kind]
        change = 3 * mark.shift[1, 1, kind, 0] + z[kind] @ mark.weight[1, kind, 0]
        named = gates @ mark.tags[2, :, 1, kind, 0]
        close(found[1, 1, kind, 0], x[1, 1, kind, 0] + scale[kind] * change + named)


def test_a_mark_without_its_names_or_its_model_is_refused(llama):
    model, mark = llama[1], blank(llama[1])
    with pytest.raises(bl.BridgelensError, match=r"mark\.of"):
        scores(model, bl.Splice("B", "A", transform=mark))
    with pytest.raises(bl.BridgelensError, match="takes names"):
        mark.of(model, [""])
    with pytest.raises(bl.BridgelensError, match="fitted to the weights"):
        mark.of(tiny.chat_model(), NAMES)
    with pytest.raises(bl.BridgelensError, match="3 names"):
        marked(model, mark, NAMES)


def test_a_mark_reads_a_source_that_is_built_like_its_model_and_no_other(llama, gpt2):
    link = bl.Splice("B", "A", transform=blank(llama[1]).of(llama[1], "Sam"))
    models = {"A": llama[1], "B": bl.load(tiny.hf("llama", seed=1))}
    close(scores(models, link), scores(models, bl.Splice("B", "A")))
    with pytest.raises(bl.BridgelensError, match="fitted to the weights"):
        scores(models | {"B": gpt2[1]}, link)


def test_a_fuser_changes_nothing_while_it_is_blank_or_its_gates_are_shut(llama, gpt2):
    models = {"A": llama[1], "B": gpt2[1]}
    fuser, alone = (
        bl.Fuser.blank(gpt2[1], llama[1], 8),
        scores(models, bl.Record("A", "hook_embed")),
    )
    link = bl.Rewrite("B", "A", fuser)
    close(scores(models, link), alone)
    stirred(fuser)
    differ(scores(models, link), alone)
    close(scores(models, link)[1:], scores(models, link, slice(1, 2)))
    fuser.gates.data.fill_(-0.1)
    close(scores(models, link), alone)
    with pytest.raises(bl.BridgelensError, match="fitted to the weights"):
        scores(llama[1], link)


def test_both_are_saved_with_a_graph(llama, tmp_path):
    model = llama[1]
    mark, fuser = stirred(blank(model)), stirred(bl.Fuser.blank(model, model, 8))
    edges = bl.Splice("B", "A", transform=mark.of(model, NAMES[:2])), bl.Rewrite("B", "A", fuser)
    bl.Graph(*edges).save(tmp_path / "link")
    for edge, loaded in zip(edges, bl.Graph.load(tmp_path / "link"), strict=True):
        assert torch.equal(scores(model, loaded), scores(model, edge))
