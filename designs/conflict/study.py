"""The study's stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..study import Report, Stage
from .materials import deal

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..analysis.effects import Effect
    from ..analysis.gates import Gate

from .config import ConflictPatchingConfig


class ConflictPatching(ConflictPatchingConfig):
    """Does a model's representation of a conflict do any work? `n` counts patched scenarios.

    Its settings are the fields of `ConflictPatchingConfig`.
    """

    study_version = 8

    def stages(self, n: int, seed: int) -> list[Stage]:
        from ..analysis.sequential import stopping
        from ..patching.locating import choose
        from . import commitments
        from .trials import AuthorshipArm

        seed = self._drawn_from(seed)
        dealt = deal(self.items, self.probe_items, n, seed)
        commit = partial(commitments.rows, self.wording, self.attempts, seed)
        stages = [Stage("commitments", dealt.items, commit, commitments.collect, selects=True)]
        probed, patched = [replace(dealt, patched=())], list(enumerate(dealt.patched))
        stops = not self.items if self.stop_early is None else self.stop_early
        for authorship in ("own", "dictated") if self.s_check else ("own",):
            arm = AuthorshipArm(authorship, self, self._procedure(seed))
            patching = Stage(f"{authorship}-patch", patched, arm.patch_rows, batch_size=24)
            stages += [
                Stage(f"{authorship}-probe", probed, arm.probe_rows, choose),
                stopping(patching, stops and not self.piloting, partial(self._wants, authorship)),
            ]
        return stages

    def _wants(self, authorship: str, trials: Mapping[str, DataFrame]) -> bool:
        """The own commitment's verdict ends the run. The S-check takes the same scenarios."""
        from ..analysis.sequential import OPEN
        from .verdicts import cases, decide

        own = trials["own-patch"]
        if authorship == "dictated":
            return cases(trials["dictated-patch"]) < cases(own)
        return own.empty or decide(trials["own-probe"], own, self.smallest_share)[0] == OPEN

    def scores(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        """A row for each `authorship` and patched `item`, with each measure at the best site.

        Args:
            trials: Each stage's rows.
        """
        from .scores import item_scores

        return item_scores(trials)

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        from .analysis import estimates

        return estimates(trials, self.smallest_share)

    def _size(self, trials: Mapping[str, DataFrame]) -> int:
        return int((trials["commitments"]["use"] == "patch").sum())

    def _deciding(self, trials: Mapping[str, DataFrame]) -> list[tuple[str, Effect]]:
        from .verdicts import USE, share

        rows = trials["own-patch"]
        return [("own", share(name, rows, self.smallest_share)) for name in USE if len(rows)]

    def _barring(self, trials: Mapping[str, DataFrame]) -> list[Gate]:
        from .verdicts import needed_gates

        rows = trials["own-patch"]
        return needed_gates(trials["own-probe"], rows) if len(rows) else []

    def _looks(self, trials: Mapping[str, DataFrame]) -> int:
        return max(map(len, trials["own-patch"].get("looks", ())), default=1)

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from .report import report

        return self._sized(trials, report(trials, estimates, self.wording))
