"""Each fault gets an error that names it, and leaves the context as it was."""

import math

import pytest
import tiny
import torch

import bridgelens as bl

SITE = "blocks.1.hook_resid_pre"
ONES = torch.ones(32)
CHAT = [{"role": "user", "content": "Hi"}]


def under(ctx, *edges):
    fork = ctx.fork(bl.Graph(*edges))
    fork.feed({"A": " is the"})
    return fork.logits("A")


def steered(ctx, positions):
    return ctx.fork(bl.Graph(bl.Steer("A", SITE, ONES, positions=positions)))


def misnamed_hook(ctx):
    fork = ctx.fork()
    fork.hooks("a").add_hook(SITE, lambda x, hook: x)
    fork.generate("A", max_tokens=1)


FAULTS = [
    ("no agent 'C'", lambda c: c.logits("C")),
    ("no agent 'C'", lambda c: c.generate("C", max_tokens=1)),
    ("no agent 'C'", lambda c: c.score("C", "is", ["a"])),
    ("no agent 'C'", lambda c: c.feed({"A": "is"}, alongside=["C"])),
    ("no agent 'C'", lambda c: under(c, bl.Splice("C", "A"))),
    ("no agent 'C'", lambda c: under(c, bl.Splice("B", "C"), bl.Steer("A", SITE, ONES))),
    ("no agent 'a'", lambda c: under(c, bl.Steer("a", SITE, ONES))),
    ("no agent 'a'", misnamed_hook),
    ("named twice", lambda c: c.feed({"A": "is"}, alongside=["A"])),
    ("weight must be", lambda c: bl.Splice("B", "A", weight=-1)),
    ("weight must be", lambda c: bl.Splice("B", "A", weight=math.nan)),
    ("gain must be", lambda c: bl.Steer("A", SITE, ONES, gain=math.inf)),
    ("NaN", lambda c: bl.Steer("A", SITE, ONES * math.nan)),
    ("place='overlay'", lambda c: bl.Splice("B", "A", live_weight=1, place="after")),
    ("place must be", lambda c: bl.Splice("B", "A", place="front")),
    ("selects nothing", lambda c: bl.Splice("B", "A", layers=[])),
    ("made of edges", lambda c: bl.Graph([bl.Splice("B", "A")])),
    ("Expected a graph", lambda c: c.fork(bl.Splice("B", "A"))),
    ("empty", lambda c: c.feed({"A": ""})),
    ("empty", lambda c: c.feed({"A": []})),
    ("empty", lambda c: c.feed({"C": ["is", ""]})),
    ("empty", lambda c: c.score("A", "is", ["a", ""])),
    ("by agent name", lambda c: c.feed("is")),
    ("Cannot read", lambda c: c.feed({"A": None})),
    ("valid Unicode", lambda c: c.feed({"A": "\ud800"})),
    ("vocabulary", lambda c: c.feed({"A": [900]})),
    ("vocabulary", lambda c: c.score("A", "is", [[-1]])),
    ("embeddings must be", lambda c: c.feed({"A": torch.ones(2, 31)})),
    ("role and content", lambda c: c.feed({"A": [{"role": "user"}]})),
    ("past the model's context", lambda c: c.feed({"B": "is", "A": [5] * 4096})),
    ("context of 4096", lambda c: under(c, bl.Splice("B", "A", place="before", offset=4090))),
    ("context of 4096", lambda c: under(c, bl.Splice("B", "A", offset=4096))),
    ("3 rows", lambda c: c.feed({"A": ["a", "b", "c"]})),
    ("3 rows", lambda c: c.score("A", "is", [["a"], ["b"], ["c"]])),
    ("3 rows", lambda c: under(c, bl.Steer("A", SITE, torch.ones(3, 32)))),
    ("same number of choices", lambda c: c.score("A", "is", [["a"], ["b", "c"]])),
    ("choices must be", lambda c: c.score("A", "is", "abc")),
    ("temperature", lambda c: c.generate("A", max_tokens=1, temperature=-1)),
    ("max_tokens", lambda c: c.generate("A", max_tokens=1.5)),
    ("label", lambda c: c.feed({"A": "is"}, label="fed")),
    (
        "Did you mean 'blocks.1.hook_resid_pre'",
        lambda c: under(c, bl.Record("A", "blocks.1.resid_pre")),
    ),
    ("layers are 0 to 2", lambda c: under(c, bl.Record("A", "blocks.3.hook_resid_pre"))),
    ("no layer 3", lambda c: under(c, bl.Splice("B", "A", layers=[3]))),
    ("no head 4", lambda c: under(c, bl.Mask("A", 0, heads=4))),
    ("from 0 to 1", lambda c: under(c, bl.Patch("B", "A", "blocks.0.attn.hook_k", heads=2))),
    ("has no heads", lambda c: under(c, bl.Patch("B", "A", SITE, heads=0))),
    (r"must be \[32\]", lambda c: under(c, bl.Steer("A", SITE, torch.ones(31)))),
    ("source has no", lambda c: under(c, bl.Patch("B", "A", SITE))),
    ("must be a tensor of shape", lambda c: under(c, bl.Hook("A", SITE, lambda x, hook: x[0]))),
    ("keys and values", lambda c: under(c, bl.Rewrite("B", "A", lambda own, other, layer: other))),
    ("Nothing was recorded", lambda c: c.cache("A")),
    ("selects no token in row 0", lambda c: steered(c, bl.Span("absent")).feed({"A": "is"})),
    ("selects no token in row 1", lambda c: under(c, bl.Mask("A", bl.Span("tower")))),
    ("selects no token", lambda c: under(c, bl.Splice("B", "A", span=[50]))),
    ("selects no token", lambda c: under(c, bl.Splice("B", "A", span="generated"))),
    ("selects no token", lambda c: steered(c, 99).generate("A", max_tokens=2)),
    ("selects no token", lambda c: steered(c, "fed").generate("A", max_tokens=2)),
    ("selects no token", lambda c: steered(c, "nte").generate("A", max_tokens=2, label="note")),
    ("selects no token", lambda c: steered(c, "note").score("A", "is", ["a"])),
    ("nothing was generated", lambda c: steered(c, "generated").score("A", "is", [[5], [6]])),
    ("no position 99", lambda c: under(c, bl.Splice("B", "A", span=[1, 99]))),
    ("same context", lambda c: c.trace(c.fork().feed, {"A": "is"})),
    ("selects no tokens", lambda c: steered(c, [])),
    ("before the edge was added", lambda c: steered(c, 0).feed({"A": "is"})),
    ("Feed the last prompt token", lambda c: steered(c, -1).generate("A", max_tokens=2)),
    ("equally long", lambda c: bl.sweep(c.model, [5, 6], [5], "z", answers=(3, 4))),
    ("no difference", lambda c: bl.sweep(c.model, [5, 6], [5, 6], "z", answers=(3, 4))),
    ("single tokens", lambda c: bl.sweep(c.model, [5], [6], "z", answers=(" New York", " is"))),
    ("either answers", lambda c: bl.sweep(c.model, [5], [6], "z")),
    ("keeps its dtype", lambda c: bl.load(tiny.hf(), dtype="float16")),
    ("Cannot load a Linear", lambda c: bl.load(torch.nn.Linear(1, 1))),
    ("Cannot load", lambda c: bl.load("not a model/at/all")),
    ("no revisions", lambda c: bl.load(".", revision="main")),
    ("device", lambda c: bl.load("any", device="abacus")),
    ("dtype must be", lambda c: bl.load("any", dtype="int3")),
    ("without a tokenizer", lambda c: bl.Context(bl.load(tiny.hf())).feed({"A": "is"})),
    (
        "no chat template",
        lambda c: bl.Context(bl.load(tiny.hf(), tokenizer=tiny.tokenizer(None))).feed({"A": CHAT}),
    ),
]


@pytest.mark.parametrize(("message", "fault"), FAULTS)
def test_a_fault_is_named_and_changes_nothing(llama, message, fault):
    ctx = bl.Context(llama[1])
    ctx.feed({"A": ["My word is tower", "Your queen"], "B": "Which is"})
    before = repr(ctx), ctx.tokens("A"), ctx.tokens("B"), ctx.logits("A").tolist()
    with pytest.raises(bl.BridgelensError, match=message):
        fault(ctx)
    assert before == (repr(ctx), ctx.tokens("A"), ctx.tokens("B"), ctx.logits("A").tolist())


def test_a_checkpoint_with_missing_or_pickled_weights_is_refused(tmp_path):
    stock = tiny.hf()
    stock.model.save_pretrained(tmp_path / "headless")
    with pytest.raises(bl.BridgelensError, match=r"lm_head\.weight"):
        bl.load(tmp_path / "headless")
    stock.config.save_pretrained(tmp_path / "pickled")
    torch.save(stock.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    with pytest.raises(bl.BridgelensError, match="safetensors"):
        bl.load(tmp_path / "pickled")
