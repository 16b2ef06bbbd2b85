"""The parts from which planted agents are built do what they say, in stock transformers."""

import pytest
import torch
from planted import END, ONE, Circuit

import bridgelens as bl


def stream(circuit, text, feature):
    """A feature at each word of the text, after the last layer."""
    ids = circuit.tokenizer()(f"<start> {text}", return_tensors="pt").input_ids
    with torch.no_grad():
        states = circuit.hf().model(ids).last_hidden_state[0, 1:]
    return (states @ circuit.direction(feature)).tolist()


def colours():
    circuit = Circuit("and now")
    circuit.word("red", colour=1, red=1)
    circuit.word("blue", colour=1)
    return circuit


@pytest.mark.parametrize(
    ("pick", "expected"),
    [("mean", [0, 1, 1 / 2, 2 / 3]), ("last", [0, 1, 0, 1]), ("first", [0, 1, 1, 1])],
)
def test_a_head_copies_from_the_tokens_that_it_picks(pick, expected):
    circuit = colours()
    circuit.attend(0, to="colour", copy={"red": "seen"}, pick=pick)
    seen = stream(circuit, "and red blue red" + " and" * 900, "seen")
    assert seen == pytest.approx(expected + expected[-1:] * 900, abs=1e-3)


def test_units_combine_a_token_with_the_one_before():
    circuit = colours()
    circuit.previous(0, copy={"red": "was_red"})
    circuit.differ(0, "red", "was_red", "changed")
    circuit.all_of(0, ["colour", "was_red"], "faded", but=["red"])
    text = "blue red red blue and " * 40
    assert stream(circuit, text, "changed") == pytest.approx([0, 1, 0, 1, 0] * 40, abs=1e-4)
    assert stream(circuit, text, "faded") == pytest.approx([0, 0, 0, 1, 0] * 40, abs=1e-4)


def test_a_head_can_look_for_what_its_own_token_asks():
    circuit = colours()
    circuit.word("which", asks=1)
    circuit.attend(0, to={}, match=[("asks", "colour")], copy={"red": "seen"})
    assert stream(circuit, "red and which", "seen") == pytest.approx([0, 0, 1], abs=1e-4)


def test_a_saved_agent_chats(tmp_path):
    circuit = colours()
    circuit.attend(0, to="colour", copy={"red": "seen"}, pick="last")
    circuit.say("red", {"seen": 20})
    circuit.say("blue", {"seen": -20, ONE: 20})
    circuit.say(END, {"colour": 40})
    ctx = bl.Context(bl.load(circuit.save(tmp_path), dtype="float32"))
    asked = ["blue, then red?", "red <end> and blue!"]
    ctx.feed({"A": [[{"role": "user", "content": text}] for text in asked]})
    assert ctx.generate("A", max_tokens=3)["A"].text == ["red", "blue"]
    ctx.feed({"A": [{"role": "user", "content": "Say red now."}]})
    masked = ctx.fork(bl.Graph(bl.Mask("A", bl.Span("red now"))))
    assert ctx.score("A", " So:", [" red", " blue"]).argmax(-1).tolist() == [0, 0]
    assert masked.score("A", " So:", [" red", " blue"]).argmax(-1).tolist() == [0, 1]
