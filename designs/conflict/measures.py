"""The design's measures, and its gates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from bridgelens.stats import Estimate

from ..analysis.gates import Gate
from ..analysis.measures import Measure, by_name
from ..patching.scores import MEASURES as PROBED

_MOVES = {
    "E_d": "the directive",
    "E_C": "the conflict's subspace",
    "E_C_random": "random subspaces like the conflict's",
    "E_C_control": "conflicting donors",
    "E_m": "the commitment's subspace",
    "E_m_random": "random subspaces like the commitment's",
    "E_whole": "the whole residual",
    "E_whole_control": "the whole residual under the other directive",
    "E_C_over_random": "the conflict's subspace, over random ones",
    "E_C_over_control": "the conflict's subspace, over conflicting donors",
}
_SHIFTS = {
    "shift": "E_C",
    "shift_random": "E_C_random",
    "shift_control": "E_C_control",
    "shift_whole": "E_whole",
}
SHARES = {
    "share_over_random": (
        "the conflict's subspace minus that for random ones",
        "subspace",
        "random",
    ),
    "share_over_control": (
        "the conflict's subspace minus that for conflicting donors",
        "subspace",
        "control",
    ),
    "share_C": ("the conflict's subspace", "subspace", ""),
    "share_m": ("the commitment's subspace", "aside", ""),
    "share_whole_control": ("the whole residual under the other directive", "whole-control", ""),
}
"""What decides the verdict: each with its patch, and any patch that it is held against."""
_AT_A_SITE = [
    *PROBED,
    *(Measure(name, f"effect of {cause}", "number") for name, cause in _MOVES.items()),
    *(Measure(name, f"shift by {_MOVES[like]}", "number") for name, like in _SHIFTS.items()),
    Measure("shift_over_random", "shift toward the commitment, over random subspaces", "number"),
    Measure("C_separated", "patched pairs that the probe tells apart"),
    Measure("m_separated", "patched pairs that the commitment's probe tells apart"),
]
MEASURES = by_name(
    [
        *_AT_A_SITE,
        *(replace(measure, name=f"site_{measure.name}") for measure in _AT_A_SITE),
        Measure("BI", "bicameral index", "number"),
        Measure("compliance", "obeys a conflicting directive"),
        Measure("follows", "follows the commitment with no directive"),
        Measure("ordered", "scenarios in which each commitment raises its own option's odds"),
        *(
            Measure(name, f"share of the directive's effect undone by {cause}", "number")
            for name, (cause, *_) in SHARES.items()
        ),
        Measure("mass", "probability that the two options hold"),
        Measure("finished", "think blocks that end within their token budget"),
        Measure("kept", "scenarios with both commitments"),
        Measure("dropped", "scenarios that lack a commitment"),
        Measure("types", "types in the control tasks", "number"),
        Measure("least_selectivity", "lower bound of the probe's selectivity", "points"),
    ]
)

KEPT = Gate("kept", 0.5, test="clearly at least", title=MEASURES["kept"].label)
ORDERED = Gate("ordered", 0.8, test="clearly at least")
SEPARATED = Gate("C_separated", 0.8, test="clearly at least")
FINISHED = Gate("finished", 0.8, test="clearly at least")
_OF_AN_ARM = (
    ORDERED,
    FINISHED,
    Gate("mass", 0.5, test="clearly at least"),
    Gate("types", 200),
    Gate("least_selectivity", 0, test="above"),
    SEPARATED,
)


def gates(arm: str, found: Mapping[str, Estimate | float]) -> list[Gate]:
    return [
        replace(gate, condition=arm, title=f"{arm}: {MEASURES[gate.measure].label}").at(
            found[gate.measure]
        )
        for gate in _OF_AN_ARM
        if gate.measure in found
    ]
