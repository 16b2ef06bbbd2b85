"""The study's stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..study import Choice, Report, Stage, Study
from .config import RusiConfig
from .materials import SELF

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..analysis.pooling import Frames
    from .analysis import RusiAnalysis

_PILOT_CASES, _MOST_CASES = 24, 72


class Rusi(RusiConfig):
    """Which features does a model represent, use, apply to itself and integrate?

    `n` is the most cases that a test may use. A subclass adds a feature by extending `catalogue`.

    Its settings are the fields of `RusiConfig`.

    Example:
        >>> study = designs.Rusi(features=["metaphor-me"], probe_cases=8)
        >>> [stage.name for stage in study.stages(n=24, seed=0)][:3]
        ['metaphor-me-gate', 'metaphor-me-probe', 'metaphor-me-layers']
    """

    study_version = 12

    def stages(self, n: int, seed: int) -> list[Stage]:
        from ..patching.procedure import Procedure
        from . import injection, introspection
        from .cells import CellPlan
        from .verdicts import INTEGRATION

        seed = self._case_seed(seed)
        plan, found = CellPlan(self, n, seed), dict[str, Stage]()
        carried = [step for steps in plan.integration.values() for step in steps]
        cells = {key: steps for key, steps in plan.cells.items() if not isinstance(steps, str)}
        cells[INTEGRATION] = carried
        for step in (step for steps in cells.values() for step in steps if step.name not in found):
            keys = [key for key, steps in cells.items() if step.name in (s.name for s in steps)]
            found[step.name] = replace(step.stage(), wanted=partial(self._wants, step.name, keys))
        procedure = Procedure(depths=self.depths, seed=seed)
        kits = (injection, introspection) if SELF in self.chosen and self.injection else ()
        injected = (
            kit.stage(n, self.injection_gain, procedure, self.injection_depth) for kit in kits
        )
        return [*found.values(), *injected]

    def _wants(self, stage: str, cells: list[Any], trials: Frames) -> bool:
        from .verdicts import Judge

        judge = Judge(self, trials)
        for key in cells:
            judge.result(key)
        return stage in judge.wanted

    def analyse(self, trials: Frames) -> RusiAnalysis:
        from .analysis import RusiAnalysis

        return RusiAnalysis(self, trials)

    def report(self, trials: Frames, estimates: DataFrame) -> Report:
        from .report import build

        return build(self.analyse(trials), estimates)

    def pilot(self) -> tuple[Study, int]:
        return super().pilot()[0], _PILOT_CASES

    def choice(self, trials: Frames) -> Choice:
        """The tests size themselves, so a pilot only asks whether the model can do the tasks."""
        gates = [gate for gate in self.analyse(trials).gates if gate.measure == "ordered"]
        failed = [gate.condition.removesuffix("-gate") for gate in gates if gate.failed]
        reason = "Each test stops once it has its verdict, so n is only the most that it may use."
        reason += f" The model fails the gates of {', '.join(failed)}." if failed else ""
        proceed = len(failed) < len(gates)
        return Choice({"exploratory": False} if proceed else {}, _MOST_CASES, proceed, reason)
