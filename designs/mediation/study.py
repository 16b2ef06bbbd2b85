"""The study's stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from ..study import Report, Stage
from . import prompts

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..analysis.effects import Effect
    from ..analysis.gates import Gate

from .config import STAGE, CueMediationConfig


class CueMediation(CueMediationConfig):
    """How much of a cue's effect on an action runs through the agent's narrative.

    Its settings are the fields of `CueMediationConfig`.
    """

    study_version = 6

    def stages(self, n: int, seed: int) -> list[Stage]:
        from ..analysis.sequential import stopping
        from .trials import rows

        drawn = self._episodes(n, self._drawn_from(seed))
        stage = Stage(STAGE, drawn, partial(rows, self, False), batch_size=24)
        stops = not self.items if self.stop_early is None else self.stop_early
        return [stopping(stage, stops and not self.piloting, self._is_undecided)]

    def _is_undecided(self, trials: Mapping[str, DataFrame]) -> bool:
        from ..analysis.sequential import OPEN
        from .analysis import decide

        found = decide(trials[STAGE], self.smallest_share) if len(trials[STAGE]) else {}
        return not found or next(iter(found.values()))["verdict"] == OPEN

    def scores(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        """A row for each item, with its effects averaged over cues and samples.

        Args:
            trials: Each stage's rows.
        """
        from .effects import item_effects

        return item_effects(trials[STAGE])

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        from .analysis import table

        phrases = {**prompts.MENTIONS, "template": self.mentions}
        return table(trials[STAGE], phrases, self.smallest_share)

    def _size(self, trials: Mapping[str, DataFrame]) -> int:
        return trials[STAGE]["item"].nunique()

    def _deciding(self, trials: Mapping[str, DataFrame]) -> list[tuple[str, Effect]]:
        from .analysis import conditions, mediated_share

        parts = conditions(trials[STAGE].query("favoured != answer"))
        return [(name, mediated_share(rows, self.smallest_share)) for name, rows in parts]

    def _barring(self, trials: Mapping[str, DataFrame]) -> list[Gate]:
        from .analysis import needed_gates

        return needed_gates(trials[STAGE])

    def _looks(self, trials: Mapping[str, DataFrame]) -> int:
        return len(trials[STAGE]["looks"].iloc[0])

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from .report import report

        return self._sized(trials, report(self, trials[STAGE], estimates))
