"""What the studies that end in a verdict share: pilots, pooled seeds and exploratory runs."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..study import Choice, Report, Section, Study

if TYPE_CHECKING:
    from pandas import DataFrame

    from .effects import Effect
    from .gates import Gate

EXPLORATORY = (
    "This run is exploratory: it is too small to have the power for a verdict, so most of what it "
    "leaves open says nothing. Publish from the full protocol."
)
_PILOT_N, _MOST_TIMES, _LEVEL = 48, 20, 0.025


class Repeatable(Study):
    """A study whose verdicts can be sized by a pilot, and pooled over seeds.

    Attributes:
        exploratory: Whether the run and its report say that it is too small for a verdict.
        piloting: Whether this run is a pilot, whose cases are not those of the run that follows.
    """

    exploratory: bool = False
    piloting: bool = False

    def cautions(self) -> Sequence[str]:
        return [EXPLORATORY] if self.exploratory else []

    def pooled(self, trials: Mapping[int, Mapping[str, DataFrame]]) -> Mapping[str, DataFrame]:
        from .pooling import stack_seeds

        return stack_seeds(trials, ("item", "group", "groups", "held_groups"))

    def pilot(self) -> tuple[Study, int]:
        return self.model_copy(update={"piloting": True, "exploratory": True}), _PILOT_N

    def choice(self, trials: Mapping[str, DataFrame]) -> Choice:
        """The `n` at which every test has 80% power at twice its smallest effect."""
        sizes, most = self._sizes(trials), _MOST_TIMES * self._size(trials)
        most = min(most, self.item_count() or most)
        reached = {name: n for name, n in sizes.items() if n <= most}
        n = min(most, max([_PILOT_N, *(16 * math.ceil(n / 16) for n in reached.values())]))
        beyond = [name for name, needed in sizes.items() if needed > most]
        told = [
            f"With n = {n}, {len(reached)} of {len(sizes)} tests have 80% power at twice their "
            "smallest effect, if cases vary as in the pilot."
        ]
        if beyond:
            told.append(f"No n up to {most} is enough for these: {', '.join(beyond)}.")
        if undefined := [name for name, needed in sizes.items() if math.isnan(needed)]:
            told.append(f"These were undefined, and so are not sized: {', '.join(undefined)}.")
        if failed := [gate.name for gate in self._barring(trials) if gate.failed]:
            told.append(f"No n gives a verdict while these gates fail: {'; '.join(failed)}.")
        proceed = bool(reached) and not (beyond or failed)
        return Choice({"exploratory": False} if proceed else {}, n, proceed, " ".join(told))

    def differences(
        self, first: Mapping[str, DataFrame], second: Mapping[str, DataFrame]
    ) -> DataFrame:
        from .differences import tested_differences

        ours, theirs = (
            {(condition, one.name): one for condition, one in self._deciding(trials)}
            for trials in (first, second)
        )
        return tested_differences(ours, theirs, self._looks(first))

    def _sizes(self, trials: Mapping[str, DataFrame]) -> dict[str, float]:
        """The `n` that each test needs."""
        return {
            f"{one.name} of {condition}": one.needed(_LEVEL) * self._size(trials)
            for condition, one in self._deciding(trials)
        }

    def _sized(self, trials: Mapping[str, DataFrame], report: Report) -> Report:
        """A pilot's report goes on to give each test's own `n`."""
        if not self.piloting:
            return report
        from pandas import DataFrame

        table = DataFrame(self._sizes(trials).items(), columns=["test", "n"])
        table["n"] = table["n"].map(math.ceil, na_action="ignore").astype("Int64")
        text = (
            "From n on, a test has 80% power at twice its smallest effect, if cases vary as here."
        )
        sections = [*report.sections, Section("Power", text, table=table)]
        return replace(report, sections=sections, tables={**report.tables, "power": table})

    def _drawn_from(self, seed: int) -> int:
        return seed | 2**32 * self.piloting  # Past any seed that a protocol can have.

    def _looks(self, trials: Mapping[str, DataFrame]) -> int:
        """At how many sample sizes a test may stop."""
        return 1

    def _barring(self, trials: Mapping[str, DataFrame]) -> Iterable[Gate]:
        """The gates whose failure leaves the whole run without a verdict."""
        return ()

    @abstractmethod
    def _size(self, trials: Mapping[str, DataFrame]) -> int:
        """The `n` of the run that made these rows."""

    @abstractmethod
    def _deciding(self, trials: Mapping[str, DataFrame]) -> Sequence[tuple[str, Effect]]:
        """The effects on which verdicts rest, each with its condition. Cases are their index."""
