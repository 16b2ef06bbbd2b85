"""The study's settings. Listing protocols must be quick, so methods import what they need."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ..analysis.repeatable import Repeatable
from ..conflict import ConflictPatching
from ..mediation import CueMediation
from ..settings import Settings, Share
from ..study import Choice, Report, Stage
from .features import FEATURES
from .materials import Feature, Materials

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..analysis.effects import Effect

SELF = "analog-i"
"""The feature that gives the self/other direction."""

Count = Annotated[int, Field(ge=1, le=1000, strict=True)]
Size = Annotated[float, Field(gt=0, lt=1)]


class Smallest(Settings):
    """The smallest effect that counts, for each kind of contrast.

    Attributes:
        probe: In accuracy, over a control.
        patch: In probability, for a patch.
        mask: In probability, for a mask.
        share: Of a mediated share.
    """

    probe: Size = 0.1
    patch: Size = 0.05
    mask: Size = 0.05
    share: Size = 0.25


class Rusi(Repeatable):
    """Which features does a model represent, use, apply to itself and integrate?

    `n` counts each test's held-out cases. A subclass adds a feature by extending `catalogue`.

    Attributes:
        catalogue: The features by name.
        features: Those to run. By default, all.
        gates: Without them every cell is tested, whatever its baseline and the cells that it needs.
        smallest: The smallest effects that count.
        alpha: The level of Holm's correction over all cells.
        probe: The kind of linear probe.
        probe_cases: Cases that fit each probe. Each makes two types.
        depths: How many evenly spaced layers to probe.
        randoms: Random subspaces for each patch at the chosen layer.
        curve_cases: How many held-out cases are patched at every depth, and not only at the chosen
            one.
        injection: Whether to run the tests of concept injection, beside the analog "I".
        injection_gain: How many times a concept's vector is injected.
        injection_depth: Where, as a share of the layers. The nearest of `depths` is taken.
        narratization: The settings of Design A.
        conciliation: The settings of Design B.
    """

    study_version = 8
    reads_replies = True

    catalogue: ClassVar[Mapping[str, Feature]] = FEATURES

    features: tuple[str, ...] = ()
    gates: bool = True
    smallest: Smallest = Smallest()
    alpha: Annotated[float, Field(gt=0, lt=0.5)] = 0.05
    probe: Literal["logistic", "ridge", "mean-difference"] = "mean-difference"
    probe_cases: Annotated[int, Field(ge=2, le=10_000, strict=True)] = 384
    depths: Count = 5
    randoms: Count = 1
    curve_cases: Count = 8
    injection: bool = True
    injection_gain: Annotated[float, Field(gt=0)] = 4.0
    injection_depth: Share = 2 / 3
    narratization: CueMediation = CueMediation(
        cues=("suggested",), families=("categories",), samples=1, narrative_tokens=64
    )
    conciliation: ConflictPatching = ConflictPatching(
        depths=3, randoms=1, site_items=8, curve_items=8
    )

    @field_validator("narratization", "conciliation", mode="before")
    @classmethod
    def _over_our_defaults(cls, given: Any, info: ValidationInfo) -> Any:
        """What a table leaves out stays as it is here, and not as in that study on its own."""
        default = cls.model_fields[str(info.field_name)].default
        return default.model_dump(exclude_unset=True) | given if isinstance(given, dict) else given

    @field_validator("features")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """In the catalogue's order and spelling, so that one choice has one hash."""
        known = {_bare(name) for name in cls.catalogue}
        if unknown := [name for name in names if _bare(name) not in known]:
            raise ValueError(
                f"there is no feature {unknown[0]!r}. Choose from {', '.join(cls.catalogue)}"
            )
        return tuple(name for name in cls.catalogue if _bare(name) in map(_bare, names))

    @model_validator(mode="after")
    def _complete(self) -> Rusi:
        if not self.conciliation.s_check:
            raise ValueError("conciliation's R and U use the S-check. Leave its `s_check` on")
        for name, feature in self.catalogue.items():
            if not re.fullmatch("[a-z][a-z0-9-]*", name) or name == "integration":
                raise ValueError(
                    f"a feature cannot be called {name!r}. Use lower-case letters, digits and "
                    "hyphens, and not the name of the last row, integration"
                )
            if not (isinstance(feature.own, Materials) or feature.own in (None, "by definition")):
                raise ValueError(
                    f'`own` of {name} is {feature.own!r}. Give Materials or "by definition"'
                )
            if feature.whose and feature.whose.levels != 2:
                raise ValueError(f"`whose` of {name} is another or the agent. Give it two levels")
        return self

    @property
    def chosen(self) -> dict[str, Feature]:
        return {name: self.catalogue[name] for name in self.features or self.catalogue}

    def stages(self, n: int, seed: int) -> list[Stage]:
        from .cells import stages

        return stages(self, n, self._drawn_from(seed))

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        from .cells import estimates

        return estimates(self, trials)

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from .report import report

        return self._sized(trials, report(self, trials, estimates))

    def cautions(self) -> list[str]:
        ungated = (
            "The gates are off, so cells are tested even where the model cannot do the task. "
            "Such a verdict says little about the feature."
        )
        return [*super().cautions(), *[ungated] * (not self.gates)]

    def choice(self, trials: Mapping[str, DataFrame]) -> Choice:
        from .verdicts import FEWEST_CLUSTERS

        choice = super().choice(trials)
        few = [
            name
            for name, feature in self.chosen.items()
            if any(
                min(part._available(sampled=key == "whose")) < FEWEST_CLUSTERS
                for key, part in vars(feature).items()
                if isinstance(part, Materials)
            )
        ]
        if not (self.gates and few):
            return choice
        reason = (
            f"{choice.reason} But no n passes the baseline gate of {', '.join(few)}, which takes "
            f"{FEWEST_CLUSTERS} held-out templates and as many words in each pool. Add some."
        )
        return replace(choice, settings={}, proceed=False, reason=reason)

    def _level(self) -> float:
        """What Holm's correction asks of the first of all cells."""
        return self.alpha / (3 * len(self.chosen) + 1)

    def _size(self, trials: Mapping[str, DataFrame]) -> int:
        for name, rows in trials.items():
            if name.endswith("-baseline"):
                return rows["group"].nunique()
        return self.conciliation._size({"commitments": trials["conciliation-commitments"]})

    def _deciding(self, trials: Mapping[str, DataFrame]) -> dict[str, Effect]:
        from .cells import deciding

        return deciding(self, trials)


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
