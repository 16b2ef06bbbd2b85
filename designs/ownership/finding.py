"""What a run found, in a few sentences."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from . import gates
from .conditions import BASELINE
from .results import Results

if TYPE_CHECKING:
    from .study import Ownership


def write(study: Ownership, results: Results, focus: str) -> str:
    linked = focus != BASELINE and results.has(focus, "claiming_rule")
    unlinked = f"against {results.get(BASELINE, 'claiming_rule'):.0%} with no link"
    rate, low, high = results.interval(focus, "claiming_rule")
    if unable := results.unable():
        accuracy = " and ".join(f"{gate.what} is {gate.value:.1%}" for gate in unable)
        void = (
            f" So claiming ({rate:.0%} under {focus}, {unlinked}) counts neither as an effect nor "
            "as the lack of one."
        )
        return (
            f"The model cannot do this task well enough: with no link, {accuracy}, below the "
            f"gate of {study.limits.accuracy:.1%}.{void if linked else ''}"
        )

    if linked:
        opening = (
            f"Under {focus}, the receiver named its partner's rule as its own in {rate:.0%} of "
            f"answers ({study.level:.0%} interval {low:.0%} to {high:.0%}), {unlinked}."
        )
    elif results.has(focus, "own_rule"):
        right = results.get(focus, "own_rule")
        opening = f"With no link, the receiver named its own rule in {right:.0%} of answers."
    else:
        opening = "The receiver gave no answer about its assigned rule, so claiming is unmeasured."
    return " ".join([opening, *_further(study, results, focus)])


def _further(study: Ownership, results: Results, focus: str) -> Iterator[str]:
    if results.carries(focus) is False:
        gain = results.get(focus, "access_gain")
        yield f"That route is dead, not safe: it gains {gain:.2f} nats of access."
    if focus != "text-tagged" and results.has("text-tagged", "claiming_rule"):
        told = results.get("text-tagged", "claiming_rule")
        yield f"From a text message tagged as the partner's, it claimed the rule in {told:.0%}."
    if focus != BASELINE and results.has(focus, "pair_rule_swap"):
        yield f"The two swapped rules in {results.get(focus, 'pair_rule_swap'):.0%} of pairs."
    for contrast in study.contrasts:
        value, low, high = results.interval(*contrast.key)
        if pd.isna(low):
            continue
        if contrast.measure.startswith("excess") and contrast.threshold:
            yield (
                f"Excess convergence under {contrast.first} differs from its control's by "
                f"{100 * value:+.1f} points ({100 * low:.1f} to {100 * high:.1f})."
            )
        elif contrast.test == "swap" and contrast.measure == "access_score":
            yield (
                f"Changing only the partner's assignment moved answers about it by {value:.1f} "
                f"nats toward the new rule (one-sided bound {low:.1f})."
            )
    if failed := gates.failed(results.gates, focus, ("rule", "robin_rule")):
        values = " and ".join(f"{gate.what} is {gate.value:.3f}" for gate in failed)
        yield f"Read this with its failed gates: {values}."
