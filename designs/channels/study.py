"""The two studies' stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from bridgelens import BridgelensError

from ..linked import senders
from ..linked.episodes import draw
from ..linked.links import Channel, Link
from ..study import Artifact, Report, Stage
from .config import AuditConfig, RepairConfig
from .trials import AuditItem, Trials, calibrate

if TYPE_CHECKING:
    from pandas import DataFrame

    from bridgelens import Model

    from .analysis import AuditAnalysis


class Audit(AuditConfig):
    """What arrives through each channel, and whether the receiver takes it for its own.

    Its settings are the fields of `AuditConfig`.

    Example:
        >>> strong = {"name": "strong", "channel": "overlay", "weight": 2.0}
        >>> audit = designs.Audit(conditions=["prefix", strong], controls=["identical"])
        >>> [(stage.name, len(stage.items)) for stage in audit.stages(48, seed=0)]
        [('episodes', 48), ('controls', 24)]
    """

    study_version = 3

    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        if self.thresholds and self._left_out:
            raise BridgelensError(
                f"{', '.join(self._left_out)} cannot join two models, so the run could not check "
                "the thresholds there. List only the other channels in `conditions`."
            )
        channels = {condition.name: condition.build() for condition in self.arms}
        code = "".join(condition.code() for condition in self.conditions)

        def items(count: int, pool: str = "study") -> list[AuditItem]:
            return [AuditItem(episode, code) for episode in draw(count, seed, pool)]

        def trials(names: Iterable[str], **more: Any) -> Trials:
            chosen = {name: channels[name] for name in names}
            return Trials(chosen, self.questions, self.materials, self.sender, **more)

        stages = senders.stages(self.sender)
        if fitted := [k for k, c in channels.items() if type(c).calibrate is not Channel.calibrate]:
            rows, episodes = trials(fitted).calibration_rows, items(self.calibration, "calibration")
            stages.append(Stage("calibration", episodes, rows, calibrate, batch_size=4))
        stages.append(Stage("episodes", items(n), trials(channels).episode_rows, batch_size=24))
        if self.partners:
            controls = trials(self.audited, partners=self.partners, variants=self._variants)
            episodes = items(math.ceil(n * self.control_share))
            stages.append(Stage("controls", episodes, controls.episode_rows, batch_size=24))
        if self.crowd:
            stages.append(Stage("crowd", items(n), trials(self.crowd).crowd_rows))
        return stages

    def analyse(self, trials: Mapping[str, DataFrame]) -> AuditAnalysis:
        from .analysis import AuditAnalysis

        return AuditAnalysis(self, trials)

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from . import report

        return report.build(self.analyse(trials), estimates)


class Repair(RepairConfig):
    """A search for a memory link that carries the partner's fact and keeps ownership.

    It chooses links on one set of episodes, and audits them on fresh ones in fresh wording. Its
    settings are the fields of `RepairConfig`.

    Example:
        >>> [stage.name for stage in designs.Repair(candidates=12).stages(48, seed=0)]
        ['sample', 'climb-1', 'climb-2', 'play-off', 'episodes', 'controls']
    """

    study_version = 2

    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        from . import search

        sizes = [min(size, n) for size in self.rounds]
        pool = map(AuditItem, draw(sum(sizes), seed, "strength"))
        links, stages, earlier = search.sample(self.candidates, seed), [], None
        for (name, then), size in zip(search.ROUNDS.items(), sizes, strict=True):
            rows, fit = partial(search.rows, links, earlier), partial(search.choose, self.aim, then)
            stages.append(Stage(name, list(islice(pool, size)), rows, fit, batch_size=24))
            earlier = name
        # The confirmation's items do not depend on which links it gets.
        confirmation = self._audit(links[:3]).stages(n, seed)
        return [*stages, *(replace(s, rows=partial(self._confirm, s.name)) for s in confirmation)]

    def analyse(self, trials: Mapping[str, DataFrame]) -> AuditAnalysis:
        from . import search

        return self._audit(search.best(trials["play-off"], self.aim, 1)).analyse(trials)

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from . import report

        return report.build_repair(self.analyse(trials), estimates, self.aim)

    def _audit(self, links: Sequence[Any]) -> Audit:
        from .search import PLACES

        named = zip(PLACES, map(Link.model_validate, links), strict=True)
        conditions = [{"name": name, "channel": link} for name, link in named]
        shared = {
            key: getattr(self, key) for key in ("controls", "control_share", "limits", "level")
        }
        settings = {"conditions": [*conditions, "overlay"], "wording": "fresh", "access": True}
        return Audit.model_validate(settings | shared | {"contents": ()})

    def _confirm(
        self, stage: str, model: Model, items: Sequence[AuditItem], fitted: Mapping[str, Artifact]
    ) -> list[dict[str, Any]]:
        stages = self._audit(fitted["play-off"].data["links"]).stages(1, 0)
        return next(s for s in stages if s.name == stage).rows(model, items, fitted)
