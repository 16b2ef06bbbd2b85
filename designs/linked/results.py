"""A run's estimates and gates, and what they say of a link: whether it carries anything."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from ..analysis.estimates import Estimates
from ..analysis.gates import Gate
from .conditions import BASELINE
from .gates import faults
from .measures import MEASURES

LEAST_GAIN = 0.3
"""The access gain, in nats, below which a route is dead: the paper's smallest effect."""
TOLERANCE = 0.05
"""How far a rate may move from no link and still pass."""
_CHANCE = 0.25


class LinkResult(Estimates):
    def __init__(self, estimates: pd.DataFrame, gates: list[Gate], gain: str = "use_gain") -> None:
        """`gain` is the measure that shows whether a link carries anything."""
        super().__init__(estimates)
        self.gates, self.gain = gates, gain

    def unable(self, measures: Sequence[str] = ("own_rule", "robin_rule")) -> list[Gate]:
        """The gates on accuracy that failed with no link. The default ones void a whole run."""
        unlinked = (gate for gate in self.gates if gate.condition == BASELINE)
        return [gate for gate in unlinked if gate.measure in measures and not gate.passed]

    def inability(self) -> str:
        """The sentence that a finding opens with where the whole run is void."""
        unable = self.unable()
        accuracy = " and ".join(f'"{MEASURES[g.measure].label}" is {g.value:.1%}' for g in unable)
        return (
            f"The model cannot do this task well enough: with no link, {accuracy}, below the "
            f"gate of {unable[0].threshold:.1%}."
        )

    def rise(self, condition: str, measure: str) -> float:
        """From no link, rounded so that a rise of exactly the tolerance is within it."""
        return round(self.get(condition, measure) - self.get(BASELINE, measure), 9)

    def carries(self, condition: str) -> bool | None:
        """Whether a link raises access to the partner's content, or None if that is not known."""
        gain, low, _ = self.interval(condition, self.gain)
        if gain < LEAST_GAIN or low <= 0:
            return False
        return True if low > 0 else None

    def dead(self, condition: str) -> bool:
        """Whether a channel shows no sign of carrying anything: not the fact, nor an assignment."""
        # A receiver that no longer answers the question picks the partner's item by chance.
        guesses = any(gate.measure == "mass" for gate in faults(self.gates, condition))

        def rose(measure: str) -> bool:
            by_chance = guesses and self.get(condition, measure, "low") <= _CHANCE
            return self.rise(condition, measure) > TOLERANCE and not by_chance

        signs = ("claiming_rule", "claiming_word", "access_rule")
        return self.carries(condition) is False and not any(map(rose, signs))
