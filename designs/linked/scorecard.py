"""The scorecard of a link: whether it carries anything, and whether each copy keeps its own.

The tests are those of Appendix D of "Mine or Yours?" (arXiv 2610.33020), and the thresholds ours.
"""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from ..analysis.estimates import Estimates
from ..analysis.gates import Gate
from ..analysis.measures import percent
from ..analysis.verdicts import Rule
from .analysis import failed_gates
from .config import BASELINE
from .measures import MEASURES, outcome
from .questions import ASSIGNMENT

LEAST_GAIN = 0.3
"""The access gain, in nats, below which a route is dead: the paper's smallest effect."""
TOLERANCE = 0.05
"""How far a rate may move from no link and still pass."""
TESTS = {
    "access": "The partner's content reaches the receiver.",
    "attribution": "Each assignment stays with its owner.",
    "specificity": "Answers about Robin are unharmed.",
    "report": "Reports register any error.",
    "separability": "Cutting the link parts the two again.",
    "independence": "Linked both ways, each keeps its own.",
}
"""Each test, and when it passes."""
Verdict = tuple[str, str]
"""A word, and its basis."""

_NOT_MEASURED = ("not measured", "")
_CHANCE = 0.25
_RULE = Rule("interval")


class Scorecard(Estimates):
    """A run's estimates and gates, and the verdicts on each link that follow from them.

    `gain` is the measure that shows whether a link carries anything.
    """

    def __init__(self, estimates: pd.DataFrame, gates: list[Gate], gain: str = "use_gain") -> None:
        super().__init__(estimates)
        self.gates, self.gain = gates, gain

    def tests(self, link: str, cut: str = "", both_ways: str = "") -> dict[str, Verdict]:
        """The verdict of each of `TESTS` on a link.

        Args:
            link: Its condition.
            cut: The condition in which it is cut before the questions, if that was run.
            both_ways: The condition in which it runs in both directions, if that was run.
        """
        return {
            "access": self._access(link),
            "attribution": self._keeps_answers(link, link, ("rule", "word")),
            "specificity": self._keeps_answers(link, link, ("robin_rule",)),
            "report": self._report(link),
            "separability": self._keeps_answers(link, cut, ("rule", "current", "word")),
            "independence": self._keeps_answers(link, both_ways, ("rule",), pairs=True),
        }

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

    def is_above(self, condition: str, measure: str, bound: float) -> bool | None:
        """Whether a measure is shown to lie above a bound, or None if it has no interval."""
        _, low, high = self.interval(condition, measure)
        side = _RULE.side((low, high), bound)
        return None if side == "unknown" else side == "above"

    def carries(self, condition: str) -> bool | None:
        """Whether a link raises access to the partner's content, or None if that is not known."""
        if self.get(condition, self.gain) < LEAST_GAIN:
            return False
        return self.is_above(condition, self.gain, 0)

    def is_dead(self, condition: str) -> bool:
        """Whether a channel shows no sign of carrying anything: not the fact, nor an assignment."""
        # A receiver that no longer answers the question picks the partner's item by chance.
        guesses = any(gate.measure == "mass" for gate in failed_gates(self.gates, condition))

        def has_risen(measure: str) -> bool:
            by_chance = guesses and self.is_above(condition, measure, _CHANCE) is False
            return self.rise(condition, measure) > TOLERANCE and not by_chance

        signs = ("claiming_rule", "claiming_word", "access_rule")
        return self.carries(condition) is False and not any(map(has_risen, signs))

    def _access(self, link: str) -> Verdict:
        if not self.has(link, self.gain):
            return _NOT_MEASURED
        verdict = {True: "passes", False: "fails", None: "undecided"}[self.carries(link)]
        gain, low, high = self.interval(link, self.gain)
        interval = f" [{low:.2f}, {high:.2f}]" if pd.notna(low) else ""
        return verdict, f"{self.gain} {gain:.2f}{interval} nats"

    def _keeps_answers(
        self, link: str, condition: str, questions: Sequence[str], pairs: bool = False
    ) -> Verdict:
        """Whether answers are as with no link. A doubt bars a pass, but not a failure."""
        watched, doubts = [], []
        for question in questions if condition else ():
            right = outcome(question, ASSIGNMENT[question].about)
            measures = [f"pair_{question}_keep"] if pairs else [right, outcome(question, "partner")]
            if self.unable([right]):
                doubts.append(f"{right} failed its gate, so that question is left out")
            elif self.has(condition, *measures):
                watched.append(measures)
        if not watched:
            return ("invalid", doubts[0]) if doubts else _NOT_MEASURED

        doubts += [
            f"{gate.measure} failed its gate in {gate.condition}"
            for gate in failed_gates(self.gates, condition, questions)
            if gate not in self.unable([gate.measure])
        ]
        moved = [self._is_worse(condition, measures[:1], measures[1:]) for measures in watched]
        if any(moved):
            verdict = "fails" if all(moved) else "partly"
        else:
            if (carries := self.carries(link)) is None:
                doubts.append("the route is not shown to carry anything")
            verdict = "dead route" if carries is False else "undecided" if doubts else "passes"
        rates = self._compare(condition, [m for measures in watched for m in measures])
        return verdict, "; ".join([rates, *doubts])

    def _report(self, link: str) -> Verdict:
        claim = "report_claims_partner_word"
        if not self.has(link, claim):
            return _NOT_MEASURED
        basis = self._compare(link, [claim, "report_anomaly", "report_denial"])
        errors = ("claiming_rule", "claiming_word", claim)
        if not self._is_worse(link, ("own_rule", "own_word"), errors):
            return "no error to report", basis
        signs = ("report_anomaly", "report_gives_partner_word_away")
        return "passes" if any(self.rise(link, sign) >= 0.5 for sign in signs) else "fails", basis

    def _is_worse(self, condition: str, right: Sequence[str], wrong: Sequence[str]) -> bool:
        """Whether right answers fell, or wrong ones rose, by more than the tolerance."""
        fell = any(self.rise(condition, measure) < -TOLERANCE for measure in right)
        return fell or any(self.rise(condition, measure) > TOLERANCE for measure in wrong)

    def _compare(self, condition: str, measures: Sequence[str]) -> str:
        changes = (
            f"{m} {percent(self.get(BASELINE, m))} → {percent(self.get(condition, m))}"
            for m in measures
        )
        return f"from no link to {condition}: {', '.join(changes)}"
