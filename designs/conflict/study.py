"""The study's stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..study import Report, Stage
from .config import ConflictPatchingConfig
from .materials import deal

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..analysis.pooling import Frames
    from .analysis import ConflictAnalysis


class ConflictPatching(ConflictPatchingConfig):
    """Does a model's representation of a conflict do any work? `n` counts patched scenarios.

    Its settings are the fields of `ConflictPatchingConfig`.

    Example:
        >>> study = designs.ConflictPatching(s_check=False)
        >>> [stage.name for stage in study.stages(n=24, seed=0)]
        ['commitments', 'own-probe', 'own-patch']
    """

    study_version = 8

    def stages(self, n: int, seed: int) -> list[Stage]:
        from ..analysis.sequential import with_looks
        from ..patching.locating import choose
        from .trials import AuthorshipArm, collect_commitments, commitment_rows

        seed = self._case_seed(seed)
        dealt = deal(self.items, self.probe_items, n, seed)
        commit = partial(commitment_rows, self.wording, self.attempts, seed)
        stages = [Stage("commitments", dealt.items, commit, collect_commitments, selects=True)]
        probed, patched = [replace(dealt, patched=())], list(enumerate(dealt.patched))
        stops = not self.items if self.stop_early is None else self.stop_early
        for authorship in ("own", "dictated") if self.s_check else ("own",):
            arm = AuthorshipArm(authorship, self, self._procedure(seed))
            patching = Stage(f"{authorship}-patch", patched, arm.patch_rows, batch_size=24)
            stages += [
                Stage(f"{authorship}-probe", probed, arm.probe_rows, choose),
                with_looks(patching, stops and not self.piloting, partial(self._wants, authorship)),
            ]
        return stages

    def _wants(self, authorship: str, trials: Frames) -> bool:
        """The own commitment's verdict ends the run. The S-check takes the same scenarios."""
        from ..analysis.verdicts import OPEN
        from .analysis import Arm, cases

        own = trials["own-patch"]
        if authorship == "dictated":
            return cases(trials["dictated-patch"]) < cases(own)
        return (
            own.empty or Arm(trials["own-probe"], own, self.smallest_share).decision.verdict == OPEN
        )

    def scores(self, trials: Frames) -> DataFrame:
        """A row for each `authorship` and patched `item`, with each measure at the best site.

        Args:
            trials: Each stage's rows.
        """
        from .analysis import item_scores

        return item_scores(trials)

    def analyse(self, trials: Frames) -> ConflictAnalysis:
        from .analysis import ConflictAnalysis

        return ConflictAnalysis(self, trials)

    def report(self, trials: Frames, estimates: DataFrame) -> Report:
        from .report import build

        analysis = self.analyse(trials)
        return self._add_power(analysis, build(analysis, estimates))
