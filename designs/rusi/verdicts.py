"""From a cell's evidence to its verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import TYPE_CHECKING

import numpy as np

from bridgelens import stats

from ..analysis.effects import Effect
from ..analysis.gates import Gate
from ..analysis.measures import in_words
from ..analysis.verdicts import UNTESTABLE, Rule

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE = Gate("baseline", 0.8, test="clearly at least")
FEWEST_CLUSTERS = 14
"""Of each kind, for a rate to be clearly at least that."""
SUPPORTED, UNDERMINED, OPEN = "supported", "undermined", "not established"
DEFINED = "by definition"

Key = tuple[str, str]
"""A feature and a condition."""


@dataclass(frozen=True)
class Evidence:
    """All that stands behind one cell."""

    method: str
    contrasts: Sequence[Effect] = ()
    beside: Mapping[str, stats.Estimate] = field(default_factory=dict)
    """The effects and controls themselves, and whatever else only describes."""
    baseline: stats.Estimate | None = None
    needs: Key | None = None
    settled: tuple[str, str] | None = None
    """The verdict and reason of a cell that no test decides."""
    remark: str = ""
    """What to add to the reason."""
    figure: Callable[[], Figure | None] | None = None
    sample: Sequence[tuple[str, str]] = ()
    gates: Mapping[str, Gate] = field(default_factory=dict)
    """Any beside the baseline, by what they measure in words."""
    pending: str = ""
    """Why more contrasts may yet be due. Those at hand can then undermine, and not support."""

    @property
    def p(self) -> tuple[float, float]:
        """Support takes every contrast. Any one can undermine, so those share the level."""
        effects = [c.p[1] for c in self.contrasts if not c.premise]
        if self.settled or not effects:
            return nan, nan
        premises = [c.p[0] for c in self.contrasts if c.premise]
        below = max([min(1.0, len(effects) * min(effects)), *premises])
        return max(c.p[0] for c in self.contrasts), below


@dataclass(frozen=True)
class Verdict:
    verdict: str
    reason: str
    effect: stats.Estimate = field(default_factory=lambda: stats.Estimate(nan))
    """That of the cell's weakest contrast."""
    p: tuple[float, float] = (nan, nan)
    """Holm-adjusted, for support and for undermining."""


def judge(cells: Mapping[Key, Evidence], alpha: float, gates: bool) -> dict[Key, Verdict]:
    """Each cell's verdict. A cell comes after the one that it needs.

    Holm's family is every cell that is not by definition, so a gate never eases another's test.
    """
    family = [key for key, cell in cells.items() if not cell.settled or cell.settled[0] != DEFINED]
    raw = np.array([cells[key].p for key in family])
    adjusted = dict(zip(family, zip(*map(stats.holm, raw.T), strict=True), strict=True))
    verdicts: dict[Key, Verdict] = {}
    for key, cell in cells.items():
        barred = _barred(cell, verdicts)
        if cell.settled:
            # What a cell lacks may be the work of a gate, which is then the better reason.
            by_gate = gates and barred and barred[0] == UNTESTABLE
            by_gate = by_gate and cell.settled[0] != DEFINED
            verdicts[key] = Verdict(*(barred if by_gate and barred else cell.settled))
            continue
        if not cell.contrasts:  # A seed failed the task, though the pooled seeds may not.
            verdicts[key] = Verdict(*barred or (OPEN, "nothing was probed or patched"))
            continue
        weakest = _weakest(cell)
        if barred and gates:
            verdicts[key] = Verdict(*barred, weakest.estimate)
            continue
        above, below = adjusted[key]
        verdict, reason = _tested(cell, weakest, above, below, alpha)
        parts = [reason, cell.remark, barred and f"tested without gates, though {barred[1]}"]
        reason = "; ".join(filter(None, parts))
        verdicts[key] = Verdict(verdict, reason, weakest.estimate, (above, below))
    return verdicts


def _weakest(cell: Evidence) -> Effect:
    """The contrast that is surest to be too small or, if none looks so, least sure to be large."""

    def strength(contrast: Effect) -> tuple[float, float]:
        above, below = contrast.p
        return below - above, contrast.estimate.estimate - contrast.smallest

    return min((contrast for contrast in cell.contrasts if not contrast.premise), key=strength)


def _barred(cell: Evidence, verdicts: Mapping[Key, Verdict]) -> tuple[str, str] | None:
    """The verdict and reason of a cell that its gates, or the cell that it needs, keep from a test.

    What is clearly missed makes it not testable. What is too close to call leaves it open.
    """
    found = []
    baseline = {"baseline accuracy": BASELINE.at(cell.baseline)} if cell.baseline else {}
    for name, gate in (baseline | dict(cell.gates)).items():
        if np.isnan(gate.value):
            found.append((UNTESTABLE, "the baseline could not be measured"))
        elif gate.failed:
            found.append((UNTESTABLE, f"{name} is {gate.value:.1%}, under {gate.threshold:.0%}"))
        elif gate.unclear:
            close = f"too close to {gate.threshold:.0%} to call: raise n, or add seeds"
            found.append((OPEN, f"{name} is {in_words(gate.found, 'rate')}, {close}"))
    if cell.needs and (needed := verdicts[cell.needs].verdict) != SUPPORTED:
        verdict = OPEN if needed == OPEN else UNTESTABLE
        found.append((verdict, f"it needs {' '.join(cell.needs)}, which is {needed}"))
    return min(found, key=lambda one: one[0] == OPEN, default=None)


def _tested(
    cell: Evidence, weakest: Effect, above: float, below: float, alpha: float
) -> tuple[str, str]:
    bar = f"{weakest.name} is {{}} {weakest.smallest:g}"
    side = Rule(alpha=alpha).side(p=(above, below))
    if side == "above" and cell.pending:
        return OPEN, f"its contrasts hold, but {cell.pending}"
    if side == "above":
        return SUPPORTED, f"{bar.format('above')} (Holm p = {above:.2g})"
    if side == "below":
        return UNDERMINED, f"{bar.format('below')} (Holm p = {below:.2g})"
    premises = [c for c in cell.contrasts if c.premise and c.p[0] >= min(*weakest.p, alpha)]
    if doubted := max(premises, key=lambda contrast: contrast.p[0], default=None):
        return OPEN, f"its premise, {doubted.name} above {doubted.smallest:g}, was not shown"
    return (
        OPEN,
        f"{bar.format('not shown to be above or below')} (Holm p = {min(above, below):.2g})",
    )
