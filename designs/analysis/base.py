"""From each episode's values, with gates and contrasts, to estimates, verdicts and a report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from math import nan
from typing import Any, ClassVar

import pandas as pd

from bridgelens import BridgelensError
from bridgelens.stats import Estimate
from bridgelens.stats.estimation import resample_options

from ..study import Report, Section
from .contrasts import Contrast
from .effects import Effect, pair_test
from .estimates import DESCRIPTIVE_RESAMPLES, Estimates, Row, estimate, row, table
from .gates import Gate, failures
from .measures import Measure, in_words, of_difference
from .report import build_report
from .verdicts import Rule, judge_effects, tabulate


class Analysis:
    """The analysis of one run of a `MeasuredStudy`.

    It estimates every measure in every condition, tests the contrasts, and writes a report. A
    subclass may override any of these steps.

    Args:
        measures: By name, every measure that the values, gates and contrasts name.
        values: By condition and then by measure, one value for each episode. All conditions list
            the same episodes in the same order, with NaN where an episode has no value.
        gates: Every gate of the run, once it is measured.
        contrasts: The paired tests.
        level: The share that the intervals cover.

    Attributes:
        rule: How a contrast gets its verdict.
        columns: The further columns of the estimates, each with its value in rows that give none.

    Example:
        >>> right = designs.Measure("right", "repeats the code")
        >>> analysis = designs.Analysis({"right": right}, {"plain": {"right": [1, 1, 0, 1]}})
        >>> analysis.estimates()[["condition", "measure", "estimate", "n"]]
          condition measure  estimate  n
        0     plain   right      0.75  4
    """

    rule: ClassVar[Rule] = Rule()
    columns: ClassVar[Mapping[str, Any]] = {
        "evidence": "descriptive",
        "family": "",
        "verdict": "",
        "p": nan,
        "p_holm": nan,
    }

    def __init__(
        self,
        measures: Mapping[str, Measure],
        values: Mapping[str, Any],
        gates: Iterable[Gate] = (),
        contrasts: Iterable[Contrast] = (),
        level: float = 0.95,
    ) -> None:
        if not isinstance(measures, Mapping):
            raise BridgelensError(
                "Analysis takes its measures in a dict by name, as in {'right': Measure('right', "
                "'is right')}. The trial rows are kept."
            )
        self.measures, self.values, self.level = measures, values, level
        self.gates, self.contrasts = list(gates), list(contrasts)

    def guards(self, measure: str, *conditions: str) -> Iterable[Gate]:
        """The gates that a measure rests on. By default, all of them.

        Args:
            measure: The measure's name.
            *conditions: The condition of an estimate, or the two of a contrast.
        """
        return self.gates

    def doubts(self, contrast: Contrast) -> list[str]:
        """The reasons why a contrast cannot be tested. By default, its gates that did not pass.

        Args:
            contrast: One of the contrasts.
        """
        return failures(self.guards(contrast.measure, contrast.first, contrast.second))

    def effect(self, contrast: Contrast) -> Effect:
        """A contrast's estimate and test. By default, the paired difference of its measure.

        Args:
            contrast: One of the contrasts.
        """
        sides = []
        for name in (contrast.first, contrast.second):
            if contrast.measure not in self.values.get(name, ()):
                raise BridgelensError(
                    f"A contrast needs {contrast.measure!r} in the condition {name!r}, but the "
                    "analysis has no such values. The trial rows are kept."
                )
            sides.append(self.values[name][contrast.measure])
        first, second = sides
        if all(isinstance(x, pd.Series) for x in sides) and not first.index.equals(second.index):
            raise BridgelensError(
                f"The values of {contrast.first!r} and {contrast.second!r} have different indexes, "
                "so they cannot be paired. List the same episodes in the same order in both."
            )
        return pair_test(self.measures[contrast.measure], first, second, self.level)

    def row(self, condition: str, measure: str, found: Estimate) -> Row:
        """An estimate as a row of the table, with a note on its gates that did not pass.

        Args:
            condition: Where it was measured.
            measure: The measure's name.
            found: The estimate.
        """
        return row(condition, measure, found, *failures(self.guards(measure, condition)))

    def describe(self, condition: str) -> Iterable[Row]:
        """The rows of one condition. By default, the mean of each measure with its interval.

        Args:
            condition: A key of `values`.
        """
        how: Any = {"level": self.level, **resample_options(DESCRIPTIVE_RESAMPLES)}
        for name, values in self.values[condition].items():
            yield self.row(condition, name, estimate(self.measures[name], values, **how))

    def further_rows(self) -> Iterable[Row]:
        """Rows that are neither a mean of `values` nor a contrast. By default there are none."""
        return ()

    @cached_property
    def described(self) -> list[Row]:
        """The rows of every condition, and then the further rows."""
        rows = [one for condition in self.values for one in self.describe(condition)]
        return [*rows, *self.further_rows()]

    def contrast_rows(self) -> Iterable[Row]:
        """A row for each contrast, with its verdict."""
        effects = {contrast: self.effect(contrast) for contrast in self.contrasts}
        doubts = {contrast: self.doubts(contrast) for contrast in self.contrasts}
        return judge_effects(effects, doubts, self.rule)

    def estimates(self) -> pd.DataFrame:
        """The table that `Study.estimates` returns."""
        return table([*self.described, *self.contrast_rows()], *self.columns, **self.columns)

    def report(self, estimates: pd.DataFrame) -> Report:
        """A report with a figure of every measure and a table of the contrasts.

        Its finding is about the first contrast, or without any about the first measure.

        Args:
            estimates: What `estimates` returned.
        """
        from .figures import intervals

        found, held = Estimates(estimates), set(estimates["measure"])
        measures = [measure for measure in self.measures.values() if measure.name in held]
        points = (
            found.point(name, m.name, line=name, panel=m.label, unit=m.unit)
            for m in measures
            for name in self.values
        )
        text = f"With {self.level:.0%} intervals over episodes."
        sections = [Section("By condition", text, intervals(points))]
        measure, conditions, difference = measures[0], list(self.values), ""
        if self.contrasts:
            text = "Paired differences. A verdict follows the test's p, after Holm's correction."
            sections.append(Section("Contrasts", text, table=tabulate(estimates, self.contrasts)))
            first = self.contrasts[0]
            measure, conditions = self.measures[first.measure], [first.first, first.second]
            gap = found[first.key]
            size = in_words(gap, of_difference(measure.unit))
            difference = f" The difference is {size}: {gap.verdict}."
        told = ", ".join(
            f"{in_words(found[name, measure.name], measure.unit)} in {name}"
            for name in conditions
            if measure.name in self.values[name]
        )
        return self.build_report(
            f"{measure.label[:1].upper()}{measure.label[1:]}: {told}.{difference}",
            self.guards(measure.name, *conditions),
            measures=[measure.name for measure in measures],
            sections=sections,
        )

    def build_report(self, finding: str, rests_on: Iterable[Gate], /, **parts: Any) -> Report:
        """A report of your own, with the table of gates and the labels and units filled in.

        Args:
            finding: The result in a sentence or a few.
            rests_on: The gates that the finding rests on. It goes on to name any that failed.
            **parts: The other fields of `Report`.
        """
        return build_report(finding, self.measures, self.gates, rests_on, self.contrasts, **parts)
