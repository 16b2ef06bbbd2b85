"""The contrasts behind the cells, from the rows of their stages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bridgelens import stats

from ..analysis.effects import Effect, Fit, clusters
from ..analysis.pooling import Frames, by_seed
from ..patching.figures import probe_figure
from ..patching.scores import Probed, Value, between, patch_effect, patch_scores, probe_estimates
from .materials import CONTROLS
from .trials import CONTROL_SPAN
from .verdicts import Evidence

if TYPE_CHECKING:
    from .study import Smallest

BEATS_CONTROLS = (
    "The same patch must do more than in a sham, where a second third party takes the agent's "
    "place, and than in a renamed version, which differs in a name alone."
)
NO_CONTROLS = "its materials have no `sham` and `renamed` versions to beat"


def answers(trials: Frames, name: str) -> pd.DataFrame:
    """The unpatched answers to some materials."""
    return trials[f"{name}-baseline"]


def probed(variable: str, rows: pd.DataFrame, smallest: Smallest) -> Evidence:
    """R, from the rows of a probe stage."""
    found = Probed(rows)
    best = found.best.iloc[0]
    rivals = ", and the same probe on the input embeddings and on a model with random weights"
    return Evidence(
        f"A linear probe must read {variable} at layer {layers(found.best)}, chosen on validation. "
        f"Under new templates it must beat its control tasks, in which each of {best['types']} "
        f"types has a random label ({best['recurrence']:.0%} of test episodes have a type from "
        "training). With new words too, it must beat a bag-of-words classifier"
        f"{rivals * (len(found.rivals) > 1)}.",
        [
            found.selectivity(smallest.probe),
            *(found.over(rival, smallest.probe) for rival in found.rivals),
        ],
        found.accuracies(),
        figure=lambda: probe_figure(probe_estimates(rows)),
    )


def patched(rows: pd.DataFrame, smallest: float) -> tuple[list[Effect], dict[str, stats.Estimate]]:
    """For each question, the patch against each of its controls, and the shifts themselves."""
    contrasts: list[Effect] = []
    beside: dict[str, stats.Estimate] = {}
    for question, some in rows.groupby("question"):
        suffix = f"_q{question + 1}" if rows["question"].nunique() > 1 else ""
        shifts = patch_scores(some, "shift")
        contrasts += [
            patch_effect(f"shift_over_{rival}{suffix}", some, "shift", rival, smallest)
            for rival in ("random", CONTROL_SPAN)
            if rival in shifts
        ]
        for patch, values in shifts.items():
            values = values.dropna()
            beside[f"shift_{patch}{suffix}"] = stats.mean(
                values, clusters=clusters(some, values.index)
            )
    return contrasts, beside


def controlled(
    trials: Frames, name: str, smallest: Smallest, reads: bool
) -> tuple[list[Effect], dict[str, stats.Estimate]]:
    """The patch, and with `reads` the probe, against the sham and the renamed version."""
    rows = trials[f"{name}-patch"]
    values: dict[Value, float] = {"shift": smallest.patch}
    values |= {"separated": smallest.probe} if reads else {}
    contrasts, beside = [], {}
    for value, least in values.items():
        for control in CONTROLS:
            rival = trials[f"{name}-{control}"]
            contrasts.append(patch_effect(f"{value}_over_{control}", rows, value, rival, least))
            theirs = patch_scores(rival, value)["subspace"]
            described = stats.rate if value == "separated" else stats.mean
            beside[f"{value}_{control}"] = described(theirs, clusters=clusters(rows, theirs.index))
    return contrasts, beside


def masked(rows: pd.DataFrame, smallest: float) -> tuple[Effect, dict[str, stats.Estimate]]:
    """What masking the place costs the right answer, beyond masking the control span."""
    ends = rows.dropna(subset="right")
    shares = ends[["right", "masked", "control_masked"]].map(np.mean).groupby(ends["group"]).mean()
    costs = {f"{name}_cost": shares["right"] - shares[name] for name in shares.columns[1:]}
    lead, shared = shares["control_masked"] - shares["masked"], clusters(ends, shares.index)
    contrast = Effect("mask_over_control", lead, smallest, clusters=shared)
    return contrast, {name: stats.mean(cost, clusters=shared) for name, cost in costs.items()}


def both(represented: Evidence, used: Evidence) -> Evidence:
    """S. A patch along a probe that reads nothing shows nothing, so the probe is a premise."""
    premises = [replace(contrast, premise=True) for contrast in represented.contrasts]
    return replace(
        used,
        method="\n\n".join(dict.fromkeys([represented.method, used.method])),
        contrasts=[*premises, *used.contrasts],
        beside={**represented.beside, **used.beside},
    )


def along(read: pd.DataFrame) -> np.ndarray:
    """Where each scene lies along the probe, at the chosen layer."""
    rows = zip(read["along"], read["layers"], read["layer"], strict=True)
    return np.array([values[list(layers).index(layer)] for values, layers, layer in rows])


def refitted(read: pd.DataFrame, effect: Callable[[pd.DataFrame, np.ndarray], pd.Series]) -> Fit:
    """How each case's `effect` of where its scenes lie differs between refitted probes."""
    if "refit_along" not in read:
        return Fit()
    seeds = ((some, np.stack(some["refit_along"]).T) for some in by_seed(read))
    return between([np.array([effect(some, one) for one in refits]) for some, refits in seeds])


def sample(read: pd.DataFrame) -> list[tuple[str, str]]:
    """The first case: one end in full, and the lines in which the other differs."""
    case = read[read["group"] == read["group"].iloc[0]]
    low, high = case.iloc[0], case.iloc[-1]
    shown = list(zip(low["speakers"], low["words"], strict=True))
    other = zip(high["speakers"], high["words"], strict=True)
    changed = [(f"paired {who}", words) for who, words in other if (who, words) not in shown]
    chances = [", ".join(f"{p:.2f}" for p in end["right"]) for end in (low, high)]
    return [*shown, ("P(right)", chances[0]), *changed, ("paired P(right)", chances[1])]


def ordered(read: pd.DataFrame, smallest: float) -> Iterator[Effect]:
    def rises(level: int, some: pd.DataFrame, values: np.ndarray) -> pd.Series:
        places = some.assign(value=values).pivot(index="group", columns="level", values="value")
        return np.sign(places[level] - places[level - 1]) / 2

    for level in range(1, read["level"].nunique()):
        step = partial(rises, level)
        found = step(read, along(read))
        shared, fit = clusters(read, found.index), refitted(read, step)
        yield Effect(f"step_{level}_in_order", found, smallest, clusters=shared, fit=fit, step=1)


def layers(rows: pd.DataFrame) -> str:
    """Pooled seeds may have chosen several."""
    return " or ".join(map(str, sorted(set(rows["layer"]))))


def net(rows: pd.DataFrame) -> pd.Series:
    shifts = patch_scores(rows, "shift").sort_index(key=lambda groups: groups.astype(int))
    return shifts["subspace"] - shifts["random"]
