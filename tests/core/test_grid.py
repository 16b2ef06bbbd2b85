"""A grid gives what a loop over forks gives, for less work. Pictures show what they are given."""

import itertools

import numpy as np
import peft
import pytest
import tiny
import torch
from oracle import close

import bridgelens as bl

ROWS, QUESTION, VECTOR = [[5, 6, 7], [8, 9]], list(range(20, 40)), torch.linspace(-1, 1, 32)
AXES = {"layer": range(3), "gain": [1, 4]}


def steering(layer, gain):
    site = f"blocks.{layer}.hook_resid_pre"
    return bl.Graph(bl.Steer("A", site, VECTOR, gain=gain, positions=-1))


def asking(fork):
    return fork.score("A", QUESTION, [[3, 4], [5]]).softmax(-1)[:, 0]


def fed(model):
    ctx = bl.Context(model)
    ctx.feed({"A": ROWS, "B": ROWS[::-1]})
    return ctx


def looped(ctx, graph, measure):
    points = itertools.product(*AXES.values())
    return torch.cat([measure(ctx.fork(graph(*point))) for point in points]).double()


def test_a_grid_is_a_tidy_table_of_what_a_loop_gives_and_shares_its_work(llama):
    ctx, usage = fed(llama[1]), llama[1].usage
    start = usage.tokens
    expected = looped(ctx, steering, asking)
    middle, passes = usage.tokens, usage.passes
    table = bl.grid(ctx, steering, asking, **AXES)
    assert table[["layer", "gain", "row"]].values.tolist() == [
        list(point) for point in itertools.product(*AXES.values(), range(2))
    ]
    close(torch.tensor(table["value"]), expected)
    assert table["value"].nunique() == 12
    assert usage.passes == passes + 1 and usage.tokens - middle < (middle - start) / 3


def talking(fork):
    fork.feed({"A": QUESTION[:3]})
    with torch.no_grad():
        fork.generate("A", "B", max_tokens=int(fork.graph.edges[0].gain), temperature=1)
    assert torch.is_grad_enabled()
    return fork.logprobs("A", QUESTION).sum(1) + fork.cache("A")["hook_embed"].sum((1, 2))


@pytest.mark.parametrize(
    "more",
    [
        bl.Splice("B", "A", live_weight=1),
        bl.Ablate("A", "blocks.1.mlp.hook_post", units=3),
        bl.Hook("A", "hook_embed", lambda x, hook: 2 * x),
    ],
)
def test_measures_of_several_calls_and_unequal_length_give_what_a_loop_gives(llama, more):
    def graph(layer, gain):
        return (
            steering(layer, gain) + bl.Record("A", "hook_embed") + bl.Graph(*[more] * (layer % 2))
        )

    ctx = fed(llama[1])
    close(torch.tensor(bl.grid(ctx, graph, talking, **AXES)["value"]), looped(ctx, graph, talking))


def test_a_measure_may_change_the_model_for_a_while_or_call_it():
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.hf("llama"), config)

    def measure(fork):
        on = asking(fork) + adapted(torch.tensor(ROWS[:1])).logits[0, 0, 0].item()
        if fork.graph.edges[0].gain == 1:
            return on
        with adapted.disable_adapter():
            return asking(fork)

    ctx = fed(bl.load(adapted)).fork(allow_other_weights=True)
    found = bl.grid(ctx, steering, measure, **AXES)["value"]
    close(torch.tensor(found), looped(ctx, steering, measure))


def test_a_graph_may_set_up_one_module_for_each_point(llama):
    module = torch.nn.Linear(32, 32, bias=False)

    def graph(layer, gain):
        module.weight.data = torch.eye(32) * (layer + gain)
        return bl.Graph(
            bl.Inject("B", "A", read="hook_embed", write="hook_embed", transform=module)
        )

    ctx = fed(llama[1])
    close(torch.tensor(bl.grid(ctx, graph, asking, **AXES)["value"]), looped(ctx, graph, asking))


def test_a_fault_names_its_point_and_leaves_torch_as_it_was(llama):
    def graph(width):
        return bl.Inject(
            "B", "A", read="hook_embed", write="hook_embed", transform=lambda x: x[..., :width]
        )

    with pytest.raises(bl.BridgelensError, match="must be a tensor of shape") as fault:
        bl.grid(fed(llama[1]), graph, asking, width=[32, 31, 32])
    assert fault.value.__notes__ == ["In bl.grid, at {'width': 31}."]
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("measure", "axes", "message"),
    [
        (lambda fork: torch.ones(2, 2), {"a": [1]}, r"one for each row, not \[2, 2\]"),
        (lambda fork: None, {"a": [1]}, "not None"),
        (asking, {"a": "text"}, "must list some values"),
        (asking, {"row": [1]}, "Rename"),
    ],
)
def test_bad_grids_are_refused(llama, measure, axes, message):
    with pytest.raises(bl.BridgelensError, match=message):
        bl.grid(fed(llama[1]), lambda **point: bl.Graph(), measure, **axes)


def drawn(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return np.asarray(figure.axes[0].images[0].get_array())


def test_a_heat_map_takes_any_grid(llama):
    table = bl.grid(fed(llama[1]), steering, asking, layer=[2, 0, 1], gain=[4, 1])
    figure = bl.heat_map(table)
    assert np.allclose(drawn(figure), table["value"].to_numpy().reshape(3, 2, 2).mean(-1))
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["2", "0", "1"]
    assert drawn(bl.heat_map(table.query("gain == 4").drop(columns="gain"))).shape == (1, 3)
    assert drawn(bl.heat_map(torch.ones(2, 3, requires_grad=True))).shape == (2, 3)
    assert drawn(bl.heat_map(table.assign(gain=[[g] for g in table["gain"]]))).shape == (3, 2)
    for bad, message in ((table.assign(seed=0), "two axes"), (torch.ones(2, 2, 2), "dimensions")):
        with pytest.raises(bl.BridgelensError, match=message):
            bl.heat_map(bad)


def test_an_attention_map_marks_and_names_the_spliced_keys(llama):
    site = "blocks.1.attn.hook_pattern"
    ctx = bl.Context(llama[1], bl.Graph(bl.Splice("B", "A"), bl.Record("A", site)))
    ctx.feed({"B": [" tower", " tower queen"], "A": [" apple river", " lemon"]})
    figure = bl.attention_map(ctx, "A", site, heads=[2], row=1)
    assert np.allclose(drawn(figure), ctx.cache("A")[site][1, 2, :1, :3])
    labels = [(t.get_text(), t.get_color() == "black") for t in figure.axes[0].get_xticklabels()]
    assert labels == [("B:  tower", False), ("B:  queen", False), (" lemon", True)]
    ctx.feed({"D": " piano rabbit"})
    other = ctx.fork(bl.Graph(bl.Splice("D", "A"), bl.Record("A", site)))
    labels = bl.attention_map(other, "A", site, heads=2, row=1).axes[0].get_xticklabels()
    assert labels[0].get_text() == "spliced 0"


def test_tokens_show_as_text_with_their_values(llama):
    text = " tower <b>é"
    tokens = llama[1].str_tokens(text)
    assert "".join(tokens) == text and len(tokens) == len(llama[1].tokenize(text))
    html = bl.token_map(
        ["<b>", "a", "b"], torch.tensor([-2, 2, torch.nan, torch.nan])
    )._repr_html_()
    assert "<b>" not in html and '"-2"' in html and html.count("background:#") == 2
    with pytest.raises(bl.BridgelensError, match="each of the 1 tokens"):
        bl.token_map(["a"], [1, 2])
