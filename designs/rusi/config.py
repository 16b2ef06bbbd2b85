"""The study's settings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from bridgelens import BridgelensError

from ..analysis.repeatable import Repeatable
from ..conflict import ConflictPatching
from ..mediation import CueMediation
from ..settings import Settings, Share, without_probabilities
from . import items as listing
from .features import FEATURES
from .items import Paired
from .materials import Feature, Scenes

if TYPE_CHECKING:
    from pandas import DataFrame


Count = Annotated[int, Field(ge=1, le=1000, strict=True)]
Size = Annotated[float, Field(gt=0, lt=1)]


class Smallest(Settings):
    """The smallest effect that counts, for each kind of contrast.

    Attributes:
        probe: In accuracy, over a baseline.
        gap: For a patch or a mask, as a share of the log-odds gap between a pair's episodes.
        share: For the share of a cue's effect that goes through the narrative.
        injection: In probability, for the tests of concept injection.
    """

    probe: Size = 0.1
    gap: Size = 0.1
    share: Size = 0.25
    injection: Size = 0.05

    @model_validator(mode="before")
    @classmethod
    def _in_log_odds(cls, given: Any) -> Any:
        return without_probabilities(given, ["patch", "mask"], "`gap` or `injection`")


class RusiConfig(Repeatable):
    """The settings of `Rusi`.

    Attributes:
        catalogue: The features by name.
        features: Those of the catalogue to run. By default all, or none if there are `items`.
        items: Pairs of episodes from a file, which make further features.
        gates: Without them every cell is tested, whatever its baseline and the cells that it needs.
        smallest: The smallest effects that count.
        alpha: The error rate, which the features share equally.
        stop_early: Whether a test stops at its verdict. If it goes on, the verdict is the same,
            and a comparison of models has more cases.
        probe: The kind of linear probe.
        probe_cases: Cases that fit each probe. Each makes two types.
        depths: At how many layers a patch is tried. Three times as many are probed.
        randoms: Random subspaces for each patch at the chosen layer.
        curve_cases: How many validation cases also get the whole residual patched at each depth.
        injection: Whether to run the tests of concept injection, beside the analog "I".
        injection_gain: How many times a concept's vector is injected.
        injection_depth: Where, as a share of the layers. The nearest of `depths` is taken.
        narratization: The settings of Design A.
        conciliation: The settings of Design B.
    """

    reads_replies = True

    catalogue: ClassVar[Mapping[str, Feature]] = FEATURES

    features: tuple[str, ...] = ()
    items: tuple[Paired, ...] = Field(default=(), repr=False)
    gates: bool = True  # type: ignore[misc, assignment]
    stop_early: bool = True
    smallest: Smallest = Smallest()
    alpha: Annotated[float, Field(gt=0, lt=0.5)] = 0.05
    probe: Literal["logistic", "ridge", "mean-difference"] = "mean-difference"
    probe_cases: Annotated[int, Field(ge=2, le=10_000, strict=True)] = 192
    depths: Count = 5
    randoms: Count = 1
    curve_cases: Count = 4
    injection: bool = True
    injection_gain: Annotated[float, Field(gt=0)] = 4.0
    injection_depth: Share = 2 / 3
    narratization: CueMediation = CueMediation(
        cues=("suggested",),
        samples=1,
        narrative_tokens=64,
        narrative_ends=(".", "!", "?"),
        activations=False,
    )
    conciliation: ConflictPatching = ConflictPatching(
        probe_items=52, depths=3, randoms=1, site_items=8, curve_items=4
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
    def _complete(self) -> RusiConfig:
        if not self.conciliation.s_check:
            raise ValueError("conciliation's R and U use the S-check. Leave its `s_check` on")
        for name, feature in listing.features(self.items).items():
            assert isinstance(feature.materials, listing.Listed)
            if name in self.catalogue:
                raise ValueError(f"the items' feature {name!r} has a shipped one's name. Rename it")
            if (count := len(feature.materials.templates)) < listing.FEWEST:
                raise ValueError(
                    f"the feature {name!r} has too few different pairs or templates ({count}). "
                    f"Some must fit the probe and others test it. Give {listing.ENOUGH} or more"
                )
        for name, feature in {**self.catalogue, **self.chosen}.items():
            if not re.fullmatch("[a-z][a-z0-9-]*", name) or name == "integration":
                raise ValueError(
                    f"a feature cannot be called {name!r}. Use lower-case letters, digits and "
                    "hyphens, and not the name of the last row, integration"
                )
            if not (isinstance(feature.own, Scenes) or feature.own in (None, "by definition")):
                raise ValueError(
                    f'`own` of {name} is {feature.own!r}. Give Materials or "by definition"'
                )
            if feature.whose and feature.whose.levels != 2:
                raise ValueError(f"`whose` of {name} is another or the agent. Give it two levels")
        return self

    @property
    def chosen(self) -> dict[str, Feature]:
        names = self.features or (() if self.items else self.catalogue)
        return {name: self.catalogue[name] for name in names} | listing.features(self.items)

    @classmethod
    def items_from(cls, table: DataFrame) -> list[dict[str, Any]]:
        fields = Paired.model_fields
        table = table if "place" in table else table.rename(columns={"place_a": "place"})
        needed = [name for name, field in fields.items() if field.is_required()]
        if missing := [name for name in needed if name not in table]:
            raise BridgelensError(
                f"there is no column {missing[0]!r}. A pair needs {', '.join(needed)}."
            )
        rows = table[[name for name in fields if name in table]].to_dict("records")
        return [{k: cell for k, cell in row.items() if cell != "" or k in needed} for row in rows]

    def cautions(self) -> list[str]:
        found = [*super().cautions()]
        if not self.gates:
            found.append(
                "The gates are off, so cells are tested even where the model cannot do the task. "
                "Such a verdict says little about the feature."
            )
            if "conciliation" in self.chosen:
                found[-1] += " A commitment that the model never makes is written in for it."
        for name, feature in listing.features(self.items).items():
            assert isinstance(feature.materials, listing.Listed)
            if (count := len(feature.materials.templates)) < listing.ENOUGH:
                found.append(
                    f"The feature {name!r} has {count} different pairs or templates, of which half "
                    f"are tested. Most verdicts take {listing.ENOUGH} or more."
                )
        return found


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
