"""The one procedure behind most cells: R by probing, U by patching, S by both on own content."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pandas as pd

from bridgelens import stats

from ..analysis.effects import clusters
from ..analysis.pooling import Frames
from ..analysis.verdicts import UNTESTABLE
from ..patching.figures import patch_figure
from ..patching.procedure import Procedure
from ..patching.scores import patch_scores
from ..study import Stage
from .evidence import (
    BEATS_CONTROLS,
    NO_CONTROLS,
    answers,
    both,
    controlled,
    layers,
    masked,
    net,
    ordered,
    patched,
    probed,
    sample,
)
from .materials import Feature, Materials
from .trials import Trials, baseline
from .verdicts import DEFINED, Evidence

if TYPE_CHECKING:
    from .study import Rusi

_NOT_RUN = "The model failed the task, so nothing was probed or patched."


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
        elif own and materials and materials.sham:
            # The variable is whose the content is, so the probe too must tell the agent apart.
            cells["S"] = self._controlled(cells["U"], self.name, trials, reads=True)
        elif own:
            settled = (DEFINED, "the feature is about the agent itself")
            method = "The evidence below is that of its U cell."
            cells["S"] = replace(cells["U"], method=method, baseline=None, settled=settled)
        return cells

    def available(self, condition: str) -> tuple[int, ...]:
        """How many clusters of each kind a larger run of a cell can draw on, if that is known."""
        own = self.feature.own if condition == "S" else None
        materials = own if isinstance(own, Materials) else self.feature.materials
        return materials._available(sampled=False) if materials else ()

    def _stages(self, name: str, materials: Materials, n: int, procedure: Procedure) -> list[Stage]:
        drawn = replace(materials, _piloting=self.study.piloting)
        cases = drawn.cases(self.study.probe_cases, n, procedure.seed)
        held = [case for case in cases if case.split == "held-out"]
        trials = Trials(
            procedure, f"{name}-probe", [name] * self.study.gates, self.study.curve_cases
        )
        return [
            replace(trials, guards=()).baseline(name, held),
            trials.probing(cases),
            *[trials.reading(name, held)] * (materials.levels > 2),
            trials.patching(name, held),
            *trials.controlling(name, held),
        ]

    def _represented(self, name: str, materials: Materials, trials: Frames) -> Evidence:
        answered = answers(trials, name)
        if trials[f"{name}-probe"].empty:
            return Evidence(_NOT_RUN, baseline=baseline(answered), sample=sample(answered))
        found = probed(materials.variable, trials[f"{name}-probe"], self.study.smallest)
        if materials.levels > 2:
            # The ends alone would pass for any two categories, and a third lies between them.
            method = (
                f"{found.method} The probe sees only the ends of {materials.levels} levels. Each "
                "step between neighbours must rise along it more often than the half that chance "
                "gives."
            )
            steps = ordered(trials[f"{name}-read"], self.study.smallest.probe)
            found = replace(found, method=method, contrasts=[*found.contrasts, *steps])
        return replace(found, baseline=baseline(answered), sample=sample(answered))

    def _used(self, name: str, trials: Frames) -> Evidence:
        answered, rows = answers(trials, name), trials[f"{name}-patch"]
        if rows.empty:
            return Evidence(_NOT_RUN, baseline=baseline(answered), sample=sample(answered))
        smallest = self.study.smallest
        contrasts, beside = patched(rows, smallest.patch)
        method = (
            f"At layer {layers(rows[rows['best']])}, the probed subspace takes its value from the "
            "paired episode. A shift is the rise in the probability of that episode's answer. It "
            "must beat random subspaces of the same rank and size of change, for every question. "
            "The whole residual shows how much any patch at this site could do."
        )
        if "masked" in answered:
            contrast, masks = masked(answered, smallest.mask)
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
            baseline(answered),
            remark=missed if whole < smallest.patch else "",
            figure=lambda: patch_figure(swept, "shift"),
            sample=sample(answered),
        )

    def _own(self, materials: Materials, trials: Frames) -> Evidence:
        name = f"{self.name}-own"
        found = both(self._represented(name, materials, trials), self._used(name, trials))
        own, other = (trials.get(f"{n}-patch", ()) for n in (name, self.name))
        if len(own) and len(other):
            gap = net(own) - net(other)
            beside = stats.mean(gap, clusters=clusters(pd.concat([own, other]), gap.index))
            found = replace(found, beside={**found.beside, "own_minus_third_party": beside})
        return self._controlled(found, name, trials)

    def _controlled(
        self, cell: Evidence, name: str, trials: Frames, reads: bool = False
    ) -> Evidence:
        if not cell.contrasts:
            return cell
        if f"{name}-sham" not in trials:
            return replace(cell, settled=(UNTESTABLE, NO_CONTROLS))
        contrasts, beside = controlled(trials, name, self.study.smallest, reads)
        return replace(
            cell,
            method=f"{cell.method}\n\n{BEATS_CONTROLS}",
            contrasts=[*cell.contrasts, *contrasts],
            beside={**cell.beside, **beside},
        )
