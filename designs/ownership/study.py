"""The study's stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..linked import senders
from ..linked.episodes import Episode, draw
from ..study import Artifact, Choice, Report, Sheet, Stage, Study
from .config import OwnershipConfig

if TYPE_CHECKING:
    from pandas import DataFrame

    from bridgelens import Model

    from .analysis import OwnershipAnalysis

_PERCENTILE = (
    "As in the paper, intervals are percentile bootstraps and tests are plain t-tests. On few or "
    "skewed episodes they cover less than they state."
)


class Ownership(OwnershipConfig):
    """Two copies hold private assignments, one reads the other, and is asked which is its own.

    Its settings are the fields of `OwnershipConfig`.

    Example:
        >>> study = designs.Ownership(conditions=["no-link", "link-w2", "steering-0.1"])
        >>> [(stage.name, len(stage.items)) for stage in study.stages(96, seed=0)]
        [('calibration', 60), ('episodes', 96)]
    """

    study_version = 2

    def _statistics(self) -> AbstractContextManager[None]:
        from bridgelens.stats.estimation import percentile_intervals

        return percentile_intervals() if self.faithful else nullcontext()

    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        from . import pilot, trials

        screened = pilot.strength_study(self) if self.piloting else self
        files = [self.mark] if any(condition.marked for condition in self.conditions) else []
        stages = senders.stages(self.sender, files)
        if any(c.steering or c.hidden for c in (*self.conditions, *screened.conditions)):
            episodes = draw(min(self.calibration, max(n, 4)), seed, "calibration")
            everything = self.model_copy(
                update={"conditions": self.conditions + screened.conditions}
            )
            rows = partial(trials.calibration_rows, everything)
            stages.append(Stage("calibration", episodes, rows, trials.calibrate))
        if not self.piloting:
            rows = partial(trials.episode_rows, self)
            return [*stages, Stage("episodes", draw(n, seed), rows, batch_size=24)]

        def strength_rows(
            model: Model, batch: Sequence[Episode], fitted: Mapping[str, Artifact]
        ) -> list[dict[str, Any]]:
            rows = trials.episode_rows(screened, model, batch, fitted)
            return [row for row in rows if row["question"] in pilot.BLIND_QUESTIONS]

        def signal_rows(
            model: Model, batch: Sequence[Episode], fitted: Mapping[str, Artifact]
        ) -> list[dict[str, Any]]:
            study = pilot.signal_study(self, fitted["strength"].data)
            return trials.episode_rows(study, model, batch, fitted)

        return [
            *stages,
            Stage(
                "strength",
                draw(n, seed, "strength"),
                strength_rows,
                lambda rows, _: Artifact(data=pilot.select(self, rows).values),
            ),
            Stage("signal", draw(2 * n, seed, "signal"), signal_rows),
        ]

    def analyse(self, trials: Mapping[str, DataFrame]) -> OwnershipAnalysis:
        from .analysis import OwnershipAnalysis

        return OwnershipAnalysis(self, trials["episodes"])

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        from . import pilot

        with self._statistics():
            return pilot.estimates(self, trials) if self.piloting else super().estimates(trials)

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from . import pilot, report

        with self._statistics():
            if self.piloting:
                found = pilot.report(self, trials, estimates)
            else:
                found = report.build(self.analyse(trials), estimates)
        found = replace(found, finding=senders.sender_text(self.sender) + found.finding)
        return replace(found, legend=f"{found.legend} {_PERCENTILE}") if self.faithful else found

    def pooled(self, trials: Mapping[int, Mapping[str, DataFrame]]) -> Mapping[str, DataFrame]:
        """A condition means the same in every seed, so their episodes can be pooled."""
        return super().pooled(trials)

    def blinded(self, trials: Mapping[str, DataFrame]) -> Sheet:
        from . import blinding

        return blinding.sheet(trials.get("episodes"))

    def unblinded(self, trials: Mapping[str, DataFrame], labels: DataFrame) -> DataFrame:
        from . import blinding

        with self._statistics():
            return blinding.estimates(trials.get("episodes"), labels, self.level)

    def pilot(self) -> tuple[Study, int]:
        return self.model_copy(update={"piloting": True}), 40

    def choice(self, trials: Mapping[str, DataFrame]) -> Choice:
        from . import pilot

        with self._statistics():
            return pilot.choice(self, trials)
