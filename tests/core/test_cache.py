"""The cache's TransformerLens analyses are right, or refuse."""

import peft
import pytest
import tiny
import torch
from oracle import close

import bridgelens as bl

ROWS = [list(range(10, 20)), list(range(30, 37))]
PARTS = ["hook_embed", "blocks.*.hook_attn_out", "blocks.*.hook_mlp_out", "blocks.*.attn.hook_z"]
PARTS += ["blocks.*.mlp.hook_post", "blocks.*.hook_resid_pre", "blocks.*.hook_resid_post"]


def recorded(model, *edges, sites=PARTS, positions=-1):
    ctx = bl.Context(model, bl.Graph(*edges, bl.Record("A", *sites, positions=positions)))
    ctx.feed({"A": ROWS})
    return ctx


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "gemma3_text", "olmo2"])
def test_attributions_sum_to_the_logit_difference(family):
    ctx = recorded(tiny.pair(family)[1], bl.Ablate("A", "blocks.1.attn.hook_z", heads=1))
    cache, right, wrong = ctx.cache("A"), torch.tensor([5, 6]), torch.tensor([7, 8])
    expected = ctx.logits("A")[[0, 1], right] - ctx.logits("A")[[0, 1], wrong]
    stacks = [cache.decompose_resid(pos_slice=-1)]
    if family in ("gemma3_text", "olmo2"):
        with pytest.raises(bl.BridgelensError, match="norm inside a block"):
            cache.stack_head_results()
    else:
        stacks.append(cache.get_full_resid_decomposition(pos_slice=-1))
    for stack in stacks:
        close(cache.logit_attrs(stack, right, wrong, pos_slice=-1, incl_bias=True).sum(0), expected)
    one = cache.apply_slice_to_batch_dim(1)
    found = one.logit_attrs(one.decompose_resid(), 6, 8, has_batch_dim=False, incl_bias=True)
    close(found.sum(), expected[1])


def test_attributions_are_those_of_transformer_lens_with_folded_weights():
    folded = bl.load(tiny.hf("gpt2"), tokenizer=tiny.tokenizer()).bridge()
    folded.enable_compatibility_mode()
    caches = recorded(tiny.pair("gpt2")[1], positions=None).cache("A")
    caches = caches.apply_slice_to_batch_dim([0]), folded.run_with_cache(torch.tensor(ROWS[:1]))[1]
    close(*(cache.logit_attrs(cache.decompose_resid(), 5, 7) for cache in caches))


def test_the_logit_lens_ends_in_the_logits(llama):
    ctx = recorded(llama[1])
    stack = ctx.cache("A").accumulated_resid(apply_ln=True, pos_slice=-1)
    close(stack[-1] @ llama[1].bridge().W_U, ctx.logits("A"))


def test_analyses_that_would_be_wrong_are_refused(llama):
    model = llama[1]
    ragged = recorded(model, positions=None).cache("A")
    for analyse in (ragged.decompose_resid, ragged.accumulated_resid, ragged.stack_head_results):
        analyse(pos_slice=6)
        with pytest.raises(bl.BridgelensError, match="padding in some"):
            analyse(pos_slice=-1)
    with pytest.raises(bl.BridgelensError, match="padding in some"):
        ragged.logit_lens()

    steered = recorded(model, bl.Steer("A", "blocks.1.hook_resid_pre", torch.ones(32))).cache("A")
    ablated = recorded(model, bl.Ablate("A", "blocks.1.hook_attn_out")).cache("A")
    headless = recorded(model, sites=PARTS[1:]).cache("A")
    for analyse in (
        steered.decompose_resid,
        ablated.get_full_resid_decomposition,
        headless.decompose_resid,
    ):
        with pytest.raises(bl.BridgelensError, match="do not add up"):
            analyse()

    mixed = recorded(model, bl.Record("A", "hook_embed", positions=0), sites=PARTS[1:]).cache("A")
    with pytest.raises(bl.BridgelensError, match="different positions"):
        mixed.decompose_resid()
    capped = recorded(tiny.pair("gemma2")[1]).cache("A")
    with pytest.raises(bl.BridgelensError, match="caps its logits"):
        capped.logit_attrs(capped.decompose_resid(), 5)


def test_heads_and_neurons_are_not_worked_out_from_weights_that_do_not_tell(llama):
    config = peft.LoraConfig(target_modules=["o_proj", "down_proj"], init_lora_weights=False)
    adapted, result = (
        bl.load(peft.get_peft_model(tiny.hf("llama"), config)),
        "blocks.*.attn.hook_result",
    )
    cache = recorded(adapted).cache("A")
    close(cache.stack_head_results().sum(0), cache.stack_activation("attn_out").sum(0))
    held = recorded(bl.load(adapted.bridge())).cache("A")
    with pytest.raises(bl.BridgelensError, match="miss its adapter"):
        held.stack_head_results(3)
    cache = recorded(adapted, sites=[*PARTS, result]).cache("A")
    close(cache.stack_head_results().sum(0), cache.stack_activation("attn_out").sum(0))
    with pytest.raises(bl.BridgelensError, match="An edge wrote"):
        recorded(llama[1], bl.Ablate("A", result, heads=2)).cache("A").stack_head_results()

    first = bl.Record("A", "blocks.*.attn.hook_z", positions=0)
    mixed = recorded(llama[1], first, sites=["blocks.2.hook_resid_post"]).cache("A")
    with pytest.raises(bl.BridgelensError, match="different positions"):
        mixed.stack_head_results(apply_ln=True)
    with pytest.raises(bl.BridgelensError, match="different positions"):
        mixed.logit_attrs(mixed.stack_head_results(), 5)
