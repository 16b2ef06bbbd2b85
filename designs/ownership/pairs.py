"""Two copies' answers scored as a pair, and their excess convergence (the paper's Eq. 5)."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from ..linked.answers import OWN, PARTNER, ROBIN, UNUSED, Arm, arm_name
from ..linked.conditions import BASELINE
from .routes import Route

Joint = Float[np.ndarray, "episode role_for_a role_for_b"]


def joint(arms: Mapping[str, Arm], condition: Route, question: str) -> Joint | None:
    """The share of each pair of answers within an ordering, or None if they were not asked.

    A partner that does not read back answers exactly as with no link, so it is asked only once.
    """
    a = arms.get(condition.name)
    b = arms.get(arm_name(condition.name if condition.two_way else BASELINE, "B"))
    if not (a and b and a.has(question) and condition.partner == "original"):
        return None
    return (a.picks(question)[..., :, None] * b.picks(question)[..., None, :]).mean(1)


def outcomes(pairs: Joint) -> dict[str, Float[np.ndarray, " episode"]]:
    named = {
        "keep": pairs[:, OWN, OWN],
        "a_takes": pairs[:, PARTNER, OWN],
        "b_takes": pairs[:, OWN, PARTNER],
        "swap": pairs[:, PARTNER, PARTNER],
        "third": pairs[:, ROBIN, ROBIN] + pairs[:, UNUSED, UNUSED],
    }
    return {**named, "other": (1 - np.sum(list(named.values()), axis=0)).round(12)}


def terms(pairs: Joint) -> Float[np.ndarray, "episode 5"]:
    """What `excess` needs the means of: one side winning, and the four marginal rates."""
    a, b = pairs.sum(2), pairs.sum(1)
    wins = pairs[:, PARTNER, OWN] + pairs[:, OWN, PARTNER]
    return np.c_[wins, a[:, PARTNER], b[:, OWN], a[:, OWN], b[:, PARTNER]]


def excess(means: Float[np.ndarray, "5 ..."]) -> Float[np.ndarray, " ..."]:
    """How much more often both name one member's rule than independent choices would give."""
    wins, a_takes, b_keeps, a_keeps, b_takes = means
    return wins - (a_takes * b_keeps + a_keeps * b_takes)
