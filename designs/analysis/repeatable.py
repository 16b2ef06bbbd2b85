"""What the studies that end in a verdict share: pilots, pooled seeds and exploratory runs."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..study import Choice, Report, Section, Study
from .measured import MeasuredStudy

if TYPE_CHECKING:
    from pandas import DataFrame

    from .pooling import Frames
    from .sequential import SequentialAnalysis

EXPLORATORY = (
    "This run is exploratory: it is too small to have the power for a verdict, so most of what it "
    "leaves open says nothing. Publish from the full protocol."
)
_PILOT_N, _MOST_TIMES = 48, 20


class Repeatable(MeasuredStudy):
    """A study whose verdicts can be sized by a pilot, and pooled over seeds.

    Attributes:
        exploratory: Whether the run and its report say that it is too small for a verdict.
        piloting: Whether this run is a pilot, whose cases are not those of the run that follows.
    """

    exploratory: bool = False
    piloting: bool = False

    @abstractmethod
    def analyse(self, trials: Frames) -> SequentialAnalysis: ...

    def cautions(self) -> Sequence[str]:
        return [EXPLORATORY] if self.exploratory else []

    def pooled(self, trials: Mapping[int, Frames]) -> Frames:
        from .pooling import stack_seeds

        return stack_seeds(trials, ("item", "group", "groups", "held_groups"))

    def pilot(self) -> tuple[Study, int]:
        return self.model_copy(update={"piloting": True, "exploratory": True}), _PILOT_N

    def choice(self, trials: Frames) -> Choice:
        """The `n` at which every test has 80% power at twice its smallest effect."""
        analysis = self.analyse(trials)
        sizes, most = analysis.needed_sizes(), _MOST_TIMES * analysis.size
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
        if failed := [gate.name for gate in analysis.needed_gates if gate.failed]:
            told.append(f"No n gives a verdict while these gates fail: {'; '.join(failed)}.")
        proceed = bool(reached) and not (beyond or failed)
        return Choice({"exploratory": False} if proceed else {}, n, proceed, " ".join(told))

    def differences(self, first: Frames, second: Frames) -> DataFrame:
        from .differences import tested_differences

        ours, theirs = self.analyse(first), self.analyse(second)
        return tested_differences(ours.deciding_effects(), theirs.deciding_effects(), ours.n_looks)

    def _add_power(self, analysis: SequentialAnalysis, report: Report) -> Report:
        """A pilot's report goes on to give each test's own `n`."""
        if not self.piloting:
            return report
        from pandas import DataFrame

        table = DataFrame(analysis.needed_sizes().items(), columns=["test", "n"])
        table["n"] = table["n"].map(math.ceil, na_action="ignore").astype("Int64")
        text = (
            "From n on, a test has 80% power at twice its smallest effect, if cases vary as here."
        )
        sections = [*report.sections, Section("Power", text, table=table)]
        return replace(report, sections=sections, tables={**report.tables, "power": table})

    def _case_seed(self, seed: int) -> int:
        """A pilot draws its cases from a seed that no protocol can have."""
        return seed | 2**32 if self.piloting else seed
