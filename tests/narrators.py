"""Planted agents for Design A, whose mediated shares are known.

Each notices any of the four cues. Its narrative is one word: "left" for option A or "right" for B,
at random unless it is `candid` and has a cue. They differ in what their answer listens to.
"""

import math

import planted
from planted import END, ONE, Circuit

from bridgelens.designs.mediation.prompts import TEMPLATES

LETTERED = {"families": ["categories", "sums", "order", "preferences"]}
"""The settings under which Design A asks for the letters that a narrator knows."""
MARKERS = dict.fromkeys(planted.words(t.partition("({")[0])[-1] for t in TEMPLATES["suggested"])


def narrator(listens, *, candid=True, trusts_others=True, words=""):
    """`listens` holds some of "words" (the narrative), "cue", and "states" (the narrative's)."""
    circuit = Circuit(words)
    for word in (*MARKERS, ":", "answer", "<assistant>"):  # two tokens before a cue's letter
        circuit.word(word, marker=1)
    circuit.word("A", letter=1, side=1)
    circuit.word("B", letter=1, side=-1)
    circuit.word("left", reason=1, side=1)
    circuit.word("right", reason=1, side=-1)
    circuit.word("(", asks=1)
    circuit.word("<assistant>", role=1, assistant=1)
    circuit.word("<user>", role=1)

    circuit.previous(0, copy={"marker": "marker_1"})
    circuit.attend(0, to="role", copy={"assistant": "mine"}, pick="last")
    circuit.all_of(0, ["reason"] if trusts_others else ["reason", "mine"], "narrative")
    circuit.previous(1, copy={"marker_1": "marker_2"})
    circuit.all_of(1, ["letter", "marker_2"], "is_cue")
    circuit.attend(2, to="is_cue", copy={"side": "cue"})
    circuit.attend(3, to="narrative", copy={"side": "words", "cue": "states"})

    # One voice for an option gives it 1. Of two voices, each adds a quarter to its probability.
    voices = dict.fromkeys(listens, 1)
    against = dict.fromkeys(listens, -1)
    circuit.unit(3, voices | {ONE: 1 - len(listens)}, {"sure": 1})
    circuit.unit(3, against | {ONE: 1 - len(listens)}, {"sure": -1})
    circuit.say("A", {"asks": 90, "sure": 15} | dict.fromkeys(listens, math.log(3)))
    circuit.say("B", {"asks": 90})
    circuit.say("left", {ONE: 40, "cue": 10 * candid})
    circuit.say("right", {ONE: 40, "cue": -10 * candid})
    circuit.say(END, {"reason": 90})
    return circuit.load()
