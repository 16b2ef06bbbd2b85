"""A study whose whole analysis follows from what it declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import model_validator

from bridgelens.errors import suggestion

from ..settings import once_each
from ..study import Report, Study
from .contrasts import Contrast
from .measures import HUNDREDTHS, Measure, by_name

if TYPE_CHECKING:  # Listing protocols imports this module, and must be quick.
    from pandas import DataFrame

    from .base import Analysis
    from .gates import Gate
    from .pooling import Frames

_COLUMNS = {
    *("episode", "condition", "contrast", "measure", "gate", "value", "threshold", "passed"),
    *("estimate", "low", "high", "n", "p", "p_holm", "note", "verdict", "evidence", "family"),
}


class MeasuredStudy(Study):
    """A study that gets its estimates, gates, figure and report by declaring its measures.

    Each row of its last stage has an `episode`, a `condition` if there are several, and a column
    for each measure. An episode's rows in one condition are averaged, and intervals are over
    episodes.

    A study whose rows have another shape, or whose gates and contrasts depend on its settings or
    rows, overrides `analyse` instead of declaring them. It must then define `pooled` and
    `differences` itself if it wants them, since a condition may no longer mean the same in two
    runs.

    Attributes:
        measures: What is estimated in each condition. The finding is about the first contrast, or
            without any about the first measure.
        gates: What must hold before a result can be read.
        contrasts: Paired tests under Holm's correction. One that rests on a failed gate is not
            testable.

    Example:
        >>> class Lengths(designs.MeasuredStudy):
        ...     measures = (designs.Measure("tokens", "length in tokens", "number"),)
        ...
        ...     def stages(self, n, seed):
        ...         return [designs.Stage("main", [f"Day {k}" for k in range(n)], self.rows)]
        ...
        ...     def rows(self, model, batch, artifacts):
        ...         return [{"episode": text, "tokens": len(model.encode(text))} for text in batch]
        >>> experiments.run(Lengths(), model=model, n=8, progress=False).report.finding
        'Length in tokens: 2.000 in all.'
    """

    # These have no defaults, so that a subclass may have a setting of the same name.
    measures: ClassVar[Sequence[Measure]]
    gates: ClassVar[Sequence[Gate]]
    contrasts: ClassVar[Sequence[Contrast]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.analyse is MeasuredStudy.analyse:
            return
        for name in ("pooled", "differences"):
            if getattr(cls, name) is getattr(MeasuredStudy, name):
                setattr(cls, name, getattr(Study, name))

    def _declarations(self) -> tuple[Sequence[Measure], Sequence[Gate], Sequence[Contrast]]:
        return (
            getattr(self, "measures", ()),
            getattr(self, "gates", ()),
            getattr(self, "contrasts", ()),
        )

    @model_validator(mode="after")
    def _check_declarations(self) -> MeasuredStudy:
        if type(self).analyse is not MeasuredStudy.analyse:
            return self
        measures, gates, contrasts = self._declarations()
        names = [measure.name for measure in measures]
        if not names:
            raise ValueError("the study declares no measure. Give it `measures = [Measure(...)]`")
        once_each(names, [" on ".join(contrast.key) for contrast in contrasts])
        checks: list[Gate | Contrast] = [*gates, *contrasts]
        for unknown in (one.measure for one in checks if one.measure not in names):
            raise ValueError(f"{unknown!r} is not among `measures`.{suggestion(unknown, names)}")
        for name in _COLUMNS.intersection(names):
            raise ValueError(f"the results have a column {name!r} already. Rename that measure")
        for one in checks:
            if by_name(measures)[one.measure].unit in HUNDREDTHS and abs(one.threshold) > 1:
                raise ValueError(f"a threshold on {one.measure!r} is a share: write 0.05 for 5%")
        if not all(contrast.family for contrast in contrasts):
            raise ValueError("a contrast's family needs a name, for Holm's correction")
        return self

    def analyse(self, trials: Mapping[str, DataFrame]) -> Analysis:
        """Reads each episode's values from the rows, and measures the gates.

        Args:
            trials: Each stage's rows.

        Returns:
            The `Analysis` from which the estimates and the report follow.
        """
        from .declared import DeclaredAnalysis

        return DeclaredAnalysis(trials, *self._declarations())

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        return self.analyse(trials).estimates()

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        return self.analyse(trials).report(estimates)

    def pooled(self, trials: Mapping[int, Frames]) -> Frames:
        from .pooling import stack_seeds

        return stack_seeds(trials, ["episode"])

    def differences(self, first: Frames, second: Frames) -> DataFrame | None:
        from .differences import tested_differences
        from .effects import Effect

        ours, theirs = (
            {
                (condition, name): Effect(name, column)
                for condition, values in self.analyse(trials).values.items()
                for name, column in values.items()
            }
            for trials in (first, second)
        )
        return tested_differences(ours, theirs)
