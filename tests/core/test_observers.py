"""Ordinary TransformerLens hooks and nnsight code, through a linked generation."""

import nnsight
import pytest
import tiny
import torch
from oracle import close, differ
from transformer_lens import HookedRootModule

import bridgelens as bl

SITE = "blocks.1.hook_resid_post"
VECTOR = torch.linspace(-3, 3, 32)
LOOP = bl.Graph(bl.Splice("B", "A", live_weight=1), bl.Splice("A", "B", live_weight=1))


def linked(model, *edges):
    ctx = bl.Context(model)
    ctx.feed({"A": [[11, 12, 13], [21, 22]], "B": [[31], [41, 42, 43]]})
    return ctx.fork(LOOP + bl.Graph(*edges))


def generated(ctx):
    ctx.generate("A", "B", max_tokens=3, stop=False)
    return ctx.logits("B")


def test_transformerlens_hooks_edit_one_agent_and_know_their_positions(llama):
    ctx, seen = linked(llama[1]), []

    def steer(x, hook):
        seen.append(hook.ctx["positions"].tolist())
        return x + VECTOR

    assert isinstance(ctx.hooks("A"), HookedRootModule)
    with ctx.hooks("A").hooks(fwd_hooks=[(SITE, steer)]):
        hooked = generated(ctx.fork())
    assert seen == [[[3], [2]], [[4], [3]], [[5], [4]]]
    close(hooked, generated(linked(llama[1], bl.Steer("A", SITE, VECTOR))))
    differ(generated(ctx), hooked)


def test_a_forks_hooks_are_its_own_and_act_in_scores(llama):
    ctx = linked(llama[1])
    plain = ctx.score("A", [5, 6], [[7, 8]])
    fork = ctx.fork()
    hook = ("blocks.*.hook_resid_post", lambda x, hook: x + VECTOR)
    fork.hooks("A").add_hook(*hook)
    with ctx.hooks("A").hooks(fwd_hooks=[hook]):
        close(ctx.score("A", [5, 6], [[7, 8]]), fork.score("A", [5, 6], [[7, 8]]))
    steered = linked(llama[1], bl.Steer("A", "blocks.*.hook_resid_post", VECTOR))
    close(fork.score("A", [5, 6], [[7, 8]]), steered.score("A", [5, 6], [[7, 8]]))
    close(ctx.score("A", [5, 6], [[7, 8]]), plain, atol=0)


def test_transformerlens_caching_hooks_see_what_edges_did(llama):
    ctx = linked(llama[1], bl.Steer("A", SITE, VECTOR), bl.Record("A", SITE))
    cache = ctx.hooks("A").add_caching_hooks(SITE)
    ctx.feed({"A": [5, 6]})
    close(cache[SITE], ctx.cache("A")[SITE])


def test_a_trace_moves_state_between_agents_at_every_tick(llama):
    ctx = linked(llama[1])
    with ctx.trace(ctx.generate, "B", "A", max_tokens=3, stop=False) as tracer:
        states = nnsight.save([])
        for _ in tracer.iter[:3]:
            states.append(tracer["B"].blocks[1].hook_resid_post.output)
            tracer["A"].blocks[1].hook_resid_post.output = states[-1]
        result = tracer.result.save()

    patched = linked(
        llama[1], bl.Patch("B", "A", SITE, positions="generated"), bl.Record("B", SITE)
    )
    close(ctx.logits("B"), generated(patched))
    close(torch.cat(states, dim=1), patched.cache("B")[SITE])
    assert result["A"].tokens[0] == patched.tokens("A")[0][3:]
    untraced = linked(llama[1])
    untraced.generate("B", "A", max_tokens=3, stop=False)
    differ(ctx.logits("A"), untraced.logits("A"))
    close(generated(ctx.fork(LOOP)), generated(patched.fork(LOOP)))


def test_a_trace_reaches_an_nnsight_models_own_paths_and_new_agents(llama):
    held = nnsight.NNsight(tiny.hf("llama"))
    ctx = bl.Context(bl.load(held))
    with ctx.trace(ctx.feed, {"A": [[5, 6, 7], [8]]}) as tracer:
        theirs = held.model.layers[0].mlp.output.save()
        ours = tracer["A"].blocks[0].hook_mlp_out.output.save()
        held.model.layers[1].output[:] += VECTOR
    close(theirs, ours)
    steered = bl.Context(llama[1], bl.Graph(bl.Steer("A", SITE, VECTOR)))
    steered.feed({"A": [[5, 6, 7], [8]]})
    close(ctx.logits("A"), steered.logits("A"))


def test_an_error_in_a_trace_leaves_the_context_usable(llama):
    ctx = linked(llama[1])
    with pytest.raises(ZeroDivisionError), ctx.trace(ctx.generate, "A", max_tokens=2) as tracer:
        tracer["A"].blocks[1].hook_resid_post.output[:] = 1 / 0
    close(generated(ctx), generated(linked(llama[1])))
