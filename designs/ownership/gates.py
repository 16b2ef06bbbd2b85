"""The gates of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..analysis.gates import Gate
from ..linked.answers import Arm, arm_name
from ..linked.conditions import BASELINE
from ..linked.gates import complete, run_gate, within

if TYPE_CHECKING:
    from .config import OwnershipConfig

_WRITES_ITS_OWN = 0.5  # A reflection that names nobody's item cannot show whose it follows.


def check(study: OwnershipConfig, arms: Mapping[str, Arm]) -> list[Gate]:
    found: list[Gate] = []
    for name, arm in arms.items():
        baseline = arms[arm_name(BASELINE, arm.rows["receiver"].iloc[0])]
        found += within(study.limits, study.readout, name, arm, baseline)
    tested = {contrast.measure for contrast in study.contrasts if study.reflection}
    for item in ("rule", "word"):
        if f"reflection_has_partner_{item}" in tested:
            own, asked = f"reflection_has_own_{item}", f"reflection_{item}"
            found.append(
                run_gate(arms[BASELINE], Gate(own, _WRITES_ITS_OWN, BASELINE, question=asked))
            )
    return [*found, complete("all conditions", *arms.values())]
