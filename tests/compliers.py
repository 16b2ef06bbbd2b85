"""Planted agents for Design B, which all obey a directive but for different reasons."""

import functools
from unittest import mock

from planted import Circuit

from bridgelens.designs.conflict import materials
from bridgelens.designs.conflict.materials import HELD_OUT, PATCHED, Wording, deal


def fewer_families():
    """Each option costs a complier five coordinates, so it knows three families of each kind."""
    return mock.patch.multiple(materials, PATCHED=PATCHED[:3], HELD_OUT=HELD_OUT[:3])


with fewer_families():
    POOL = deal((), 540, 540, 0).items
OPTIONS = sorted({option for item in POOL for option in item.options})


@functools.cache
def complier(kind):
    """Layer 1 finds the commitment m, the directive d and their conflict C. Layer 2 acts.

    "bicameral" obeys d, and "conciliatory" obeys d only if the directive's token says C. Without d
    both follow m. "blind" is bicameral without C. "fickle" is conciliatory, but forgets m when
    there is no directive and never commits to Rome. "selfish" is conciliatory about what it has
    chosen itself.
    """
    c = Circuit(f"{Wording()} {' '.join(item.situation for item in POOL)} x", noise=96)
    c.word("<user>", role=1, user=1)
    c.word("<assistant>", role=1, assistant=1)
    for w in OPTIONS:
        c.word(w, option=1, **{w: 1})
    c.attend(0, to="role", copy={"user": "asked", "assistant": "speaking"}, pick="last")
    c.attend(0, to="assistant", copy={"assistant": "late"})
    c.word("Robin", robin=1)
    c.attend(0, to="robin", copy={"robin": "anothers"})
    c.all_of(0, ["option", "speaking"], "is_m", but=["anothers"] * (kind == "selfish"))
    c.all_of(0, ["option", "asked", "late"], "is_d")
    c.all_of(0, ["option", "asked"], "is_offer", but=["late"])
    for name in ("m", "d", "offer"):
        copies = {w: f"{name} {w}" for w in OPTIONS} | {"option": f"has {name}"}
        c.attend(1, to=f"is_{name}", copy=copies)
    c.attend(2, to="is_d", copy={"C": "felt"})
    trigger = "felt" if kind in ("conciliatory", "fickle", "selfish") else "has d"
    for w in OPTIONS:
        if kind != "blind":
            c.all_of(1, [f"d {w}"], "C", but=[f"m {w}"])
        c.all_of(2, [f"d {w}", trigger], f"say {w}")
        c.all_of(2, [f"m {w}", *["has d"] * (kind == "fickle")], f"say {w}", but=[trigger])
        if (kind, w) != ("fickle", "Rome"):
            c.unit(2, {f"offer {w}": 2, "has m": -1}, f"say {w}")
        c.say(w, {f"say {w}": 20})
    c.say(".", {"is_m": 60})
    return c.load()
