"""The gates of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..analysis.gates import Gate
from ..linked.answers import Arm, arm_name
from ..linked.conditions import BASELINE
from ..linked.gates import complete, within

if TYPE_CHECKING:
    from .study import Ownership


def check(study: Ownership, arms: Mapping[str, Arm]) -> list[Gate]:
    found: list[Gate] = []
    for name, arm in arms.items():
        baseline = arms[arm_name(BASELINE, arm.rows["receiver"].iloc[0])]
        found += within(study.limits, study.readout, name, arm, baseline)
    return [*found, complete("all conditions", *arms.values())]
