"""What the tests in `devices/` share. They run on real GPUs, or with `-p stand_in` on a CPU."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import bridgelens as bl

KIND = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
COUNT = torch.get_device_module(KIND).device_count() if KIND else 0
FIRST, SECOND = f"{KIND}:0", f"{KIND}:{min(COUNT - 1, 1)}"

needs_a_device = pytest.mark.skipif(not KIND, reason="needs a GPU, or -p stand_in")
needs_two_devices = pytest.mark.skipif(COUNT < 2, reason="needs two GPUs, or -p stand_in")
needs_the_stand_in = pytest.mark.skipif(KIND != "standin", reason="needs -p stand_in")

EVERY = "blocks.*.hook_resid_pre"
INPUTS = {"A": [list(range(11, 27)), [21, 22]], "B": [[31, 32, 33], [41, 42, 43, 44]]}
RAMP = torch.linspace(-1, 1, 32)


def every_edge(place=lambda x: x, offset=2):
    """A graph that acts in every layer. `place` is applied to each of its tensors."""
    ramp, matrix = place(RAMP.clone()), place(torch.eye(32).roll(1, 0))
    transform = bl.Normaliser(ramp, place(RAMP + 2), 1.0), bl.Linear(matrix)
    return bl.Graph(
        bl.Splice("B", "A", weight=2, offset=offset),
        bl.Splice("B", "A", weight=place(torch.linspace(0.5, 2, 12).view(3, 4))),
        bl.Steer("A", EVERY, ramp, gain=place(torch.tensor(0.2))),
        bl.Inject("B", "A", read=EVERY, write=EVERY, gain=0.1, transform=transform),
        bl.Patch("B", "A", EVERY, positions=1, subspace=ramp),
        bl.Patch("B", "A", "blocks.*.attn.hook_z", positions=0, heads=1),
        bl.Ablate("A", "blocks.*.hook_mlp_out", to=0.5, subspace=ramp),
        bl.Erase("A", "blocks.*.hook_attn_out", place(RAMP[None] / 8), place(RAMP[None] / 4), ramp),
        bl.Mask("A", 1),
        bl.Record("A", EVERY, "blocks.*.attn.hook_beta", "blocks.*.attn.hook_pattern"),
    )


def whole_run(model, graph, grad=False):
    """Every kind of result, from feeding, scoring and generating under a graph."""
    ctx = bl.Context(model, graph, grad=grad)
    ctx.feed(INPUTS)
    ctx.feed({"A": [5], "B": [6]})
    found = [ctx.score("A", list(range(5, 20)), [[3], [4, 5]]), ctx.logprobs("A", [7, 8])]
    ctx.generate("A", "B", max_tokens=2, stop=False, repetition_penalty=1.2)
    ctx.generate("A", max_tokens=2, stop=False, temperature=1.0, top_p=0.9)
    return torch.cat([x.flatten().cpu() for x in (*found, ctx.logits("A"))])


def on(device, family="llama"):
    return bl.load(tiny.hf(family).to(device), tokenizer=tiny.tokenizer())


def split(folder):
    """The tiny Llama, with its first layer on one device and the rest on another."""
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], FIRST)
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], SECOND)
    stock = AutoModelForCausalLM.from_pretrained(tiny.save(folder, "llama"), device_map=places)
    assert len({weight.device for weight in stock.parameters()}) == 2
    return bl.load(stock, tokenizer=tiny.tokenizer())
