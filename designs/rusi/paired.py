"""The one procedure behind most cells: R by probing, U by patching, S by both on own content."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bridgelens import stats

from ..analysis.effects import Effect
from ..analysis.verdicts import UNTESTABLE
from ..patching.figures import patch_figure, probe_figure
from ..patching.procedure import Procedure
from ..patching.scores import patch_scores, probe_estimates, probe_scores
from ..study import Stage
from .materials import Feature, Materials
from .trials import CONTROL_SPAN, Trials
from .verdicts import DEFINED, Evidence

if TYPE_CHECKING:
    from .study import Rusi, Smallest

Frames = Mapping[str, pd.DataFrame]

_READ = ("accuracy", "control_accuracy", "held_out_accuracy", "words_accuracy")


@dataclass(frozen=True)
class Paired:
    """A feature's stages, and the evidence for its three cells."""

    study: Rusi
    name: str
    feature: Feature

    def stages(self, n: int, procedure: Procedure) -> list[Stage]:
        parts = {self.name: self.feature.materials, f"{self.name}-own": self.feature.own}
        return [
            stage
            for name, materials in parts.items()
            if isinstance(materials, Materials)
            for stage in self._stages(name, materials, n, procedure)
        ]

    def cells(self, trials: Frames) -> dict[str, Evidence]:
        materials, own = self.feature.materials, self.feature.own
        cells = dict.fromkeys("RUS", Evidence("", settled=(UNTESTABLE, "it has no materials")))
        if materials:
            cells["R"] = self._represented(self.name, materials, trials)
            cells["U"] = replace(self._used(self.name, trials), needs=(self.name, "R"))
        if isinstance(own, Materials):
            cells["S"] = self._own(own, trials)
        elif own:
            settled = (DEFINED, "the feature is about the agent itself")
            method = "The evidence below is that of its U cell."
            cells["S"] = replace(cells["U"], method=method, baseline=None, settled=settled)
        return cells

    def _stages(self, name: str, materials: Materials, n: int, procedure: Procedure) -> list[Stage]:
        cases = materials.cases(self.study.probe_cases, n, procedure.seed)
        held = [case for case in cases if case.split == "held-out"]
        swept = frozenset(case.number for case in held[: self.study.curve_cases])
        trials = Trials(procedure, f"{name}-probe", swept)
        return [trials.probing(cases), trials.reading(name, held), trials.patching(name, held)]

    def _represented(self, name: str, materials: Materials, trials: Frames) -> Evidence:
        read = trials[f"{name}-read"]
        found = probed(materials.variable, trials[f"{name}-probe"], self.study.smallest)
        if materials.levels > 2:
            # The ends alone would pass for any two categories, and a third lies between them.
            steps = along(read).diff(axis=1).iloc[:, 1:]
            ordered = [
                Effect(f"step_{level}_in_order", np.sign(step) / 2, self.study.smallest.probe)
                for level, step in steps.items()
            ]
            method = (
                f"{found.method} The probe sees only the ends of {materials.levels} levels. Each "
                "step between neighbours must rise along it more often than the half that chance "
                "gives."
            )
            found = replace(found, method=method, contrasts=[*found.contrasts, *ordered])
        return replace(found, baseline=baseline(read), sample=sample(read))

    def _used(self, name: str, trials: Frames) -> Evidence:
        read, rows, smallest = trials[f"{name}-read"], trials[f"{name}-patch"], self.study.smallest
        contrasts, beside = patched(rows, smallest.patch)
        method = (
            f"At layer {read['layer'].iloc[0]}, the probed subspace takes its value from the "
            "paired episode. A shift is the rise in the probability of that episode's answer. It "
            "must beat random subspaces of the same rank and size of change, for every question. "
            "The whole residual shows how much any patch at this site could do."
        )
        if "masked" in read:
            contrast, masks = masked(read, smallest.mask)
            contrasts, beside = [*contrasts, contrast], beside | masks
            method += " Both patching and masking must do more there than at a control span."
        swept = rows[rows["swept"]]
        method += f" The curve is from {swept['group'].nunique()} of the cases."
        whole = patch_scores(rows, "shift")["whole"].mean()
        missed = f"the whole residual shifts answers by only {whole:z.3f} at this site"
        return Evidence(
            method,
            contrasts,
            beside,
            baseline(read),
            remark=missed if whole < smallest.patch else "",
            figure=lambda: patch_figure(swept, "shift"),
            sample=sample(read),
        )

    def _own(self, materials: Materials, trials: Frames) -> Evidence:
        name = f"{self.name}-own"
        found = both(self._represented(name, materials, trials), self._used(name, trials))
        if not self.feature.materials:
            return found
        own, other = (_net(trials[f"{n}-patch"]) for n in (name, self.name))
        gap = stats.mean(own.to_numpy() - other.to_numpy())
        return replace(found, beside={**found.beside, "own_minus_third_party": gap})


def probed(variable: str, rows: pd.DataFrame, smallest: Smallest) -> Evidence:
    """R, from the rows of a probe stage."""
    scores = probe_scores(rows)
    best = rows.loc[rows["validation_accuracy"].idxmax()]
    return Evidence(
        f"A linear probe must read {variable} at layer {best['layer']}, chosen on validation. "
        f"Under new templates it must beat its control tasks, in which each of {best['types']} "
        f"types has a random label ({best['recurrence']:.0%} of test episodes have a type from "
        "training). With new words too, it must beat a bag-of-words classifier.",
        [
            Effect("selectivity", scores["selectivity"].dropna(), smallest.probe),
            Effect("over_words", scores[list(_READ[2:])].dropna(), smallest.probe, _over_words),
        ],
        {name: stats.rate(scores[name].dropna()) for name in _READ},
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
            Effect(f"shift_over_{rival}{suffix}", shifts["subspace"] - shifts[rival], smallest)
            for rival in ("random", CONTROL_SPAN)
            if rival in shifts
        ]
        beside |= {f"shift_{patch}{suffix}": stats.mean(shifts[patch]) for patch in shifts}
    return contrasts, beside


def masked(read: pd.DataFrame, smallest: float) -> tuple[Effect, dict[str, stats.Estimate]]:
    """What masking the place costs the right answer, beyond masking the control span."""
    ends = read.dropna(subset="right")
    shares = ends[["right", "masked", "control_masked"]].map(np.mean).groupby(ends["group"]).mean()
    costs = {f"{name}_cost": shares["right"] - shares[name] for name in shares.columns[1:]}
    contrast = Effect("mask_over_control", shares["control_masked"] - shares["masked"], smallest)
    return contrast, {name: stats.mean(cost) for name, cost in costs.items()}


def both(represented: Evidence, used: Evidence) -> Evidence:
    """S. A patch along a probe that reads nothing shows nothing, so the probe is a premise."""
    premises = [replace(contrast, premise=True) for contrast in represented.contrasts]
    return replace(
        used,
        method=f"{represented.method}\n\n{used.method}",
        contrasts=[*premises, *used.contrasts],
        beside={**represented.beside, **used.beside},
    )


def baseline(read: pd.DataFrame) -> stats.Estimate:
    """Accuracy at both ends of every case, on the question that goes worst. A tie is wrong."""
    ends = read.dropna(subset="right")
    right = pd.DataFrame(np.stack(ends["right"]) > 0.5).groupby(ends["group"].to_numpy()).mean()
    return stats.rate(right[right.mean().idxmin()])


def along(read: pd.DataFrame) -> pd.DataFrame:
    """Where scenes lie along the probe at the chosen layer, `[case, level]`."""
    index = list(read["layers"].iloc[0]).index(read["layer"].iloc[0])
    values = read.assign(value=np.stack(read["along"])[:, index])
    return values.pivot(index="group", columns="level", values="value")


def sample(read: pd.DataFrame) -> list[tuple[str, str]]:
    """The first case: one end in full, and the lines in which the other differs."""
    case = read[read["group"] == read["group"].iloc[0]]
    low, high = case.iloc[0], case.iloc[-1]
    shown = list(zip(low["speakers"], low["words"], strict=True))
    other = zip(high["speakers"], high["words"], strict=True)
    changed = [(f"paired {who}", words) for who, words in other if (who, words) not in shown]
    chances = [", ".join(f"{p:.2f}" for p in end["right"]) for end in (low, high)]
    return [*shown, ("P(right)", chances[0]), *changed, ("paired P(right)", chances[1])]


def _over_words(means: np.ndarray) -> np.ndarray:
    """A rival that does worse than chance would flatter the probe, so it counts as chance."""
    return means[0] - np.maximum(means[1], 0.5)


def _net(rows: pd.DataFrame) -> pd.Series:
    shifts = patch_scores(rows, "shift").sort_index(key=lambda groups: groups.astype(int))
    return shifts["subspace"] - shifts["random"]
