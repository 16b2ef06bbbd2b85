"""Planted agents for R/U/S/I, which tell whether two colours differ in ways that are known."""

from planted import ONE, Circuit

TEMPLATES = [f"See{n}" for n in range(24)]
THINGS = [f"thing{n}" for n in range(24)]
COLOURS, ANSWERS = ("red", "blue"), ("alike", "apart")


def comparer(reads=("here", "there", "own"), there="kept", needs=(), keeps=(), bias=0, layers=1):
    """It keeps whether the colours differ at "here", and at "there" in the feature named.

    It answers from what it kept at the places in `reads`, in its own turns only if "own" is among
    them. Otherwise it compares the colours again, and is just as right. It reads a place only
    where it has all that it `needs`: "in_own" for its own turn, and "about_me" for the word "I".
    It keeps anything only where it has all in `keeps`.
    """
    circuit = Circuit(" ".join([*TEMPLATES, *THINGS, "aside"]), noise=24, layers=layers)
    circuit.word("red", colour=1)
    circuit.word("blue", colour=1, blue=1)
    circuit.word("<user>", role=1)
    circuit.word("<assistant>", role=1, own=1)
    circuit.word("I", me=1)
    circuit.attend(0, to="me", copy={"me": "about_me"})
    circuit.attend(0, to="colour", copy={"blue": "first"}, pick="first")
    circuit.attend(0, to="colour", copy={"blue": "last"}, pick="last")
    circuit.attend(0, to="role", copy={"own": "in_own"}, pick="last")
    for place, store in (("here", "kept"), ("there", there), ("So", "again")):
        circuit.word(place, **{place: 1})
        for one, other in (("first", "last"), ("last", "first")):
            circuit.all_of(0, [place, one, *keeps], {store: 2}, but=[other])
    for place in {"here", "there"} & set(reads):
        circuit.all_of(0, [place, *needs], "read", but=[] if "own" in reads else ["in_own"])
    circuit.attend(1, to="read", copy={"kept": "heard", "apart": "heard", "read": "found"})
    circuit.unit(1, {"again": 1, "found": -2, ONE: 0}, "heard")
    if there == "masked":  # With nothing to fall back on, it depends on the place alone.
        circuit.unit(1, {"again": 1, "found": -2}, {"heard": -1})
    circuit.say("apart", {"heard": 10})
    circuit.say("alike", {ONE: 10 + bias})
    return circuit.load()
