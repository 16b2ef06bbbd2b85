"""What a run found, in a few sentences."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from ..analysis.gates import Gate
from ..analysis.measures import percent
from ..linked.conditions import BASELINE
from ..linked.gates import faults
from ..linked.results import LinkResult
from . import contrasts
from .config import OwnershipConfig

Claim = tuple[str, list[Gate]]
"""Words, and the failed gates that they rest on."""
_ABOUT = ("rule", "robin_rule")


def write(study: OwnershipConfig, results: LinkResult, focus: str) -> Claim:
    linked = focus != BASELINE and results.has(focus, "claiming_rule")
    unlinked = f"against {percent(results.get(BASELINE, 'claiming_rule'))} with no link"
    rate, low, high = results.interval(focus, "claiming_rule")
    if results.unable():
        void = (
            f" So claiming ({percent(rate)} under {focus}, {unlinked}) counts neither as an "
            "effect nor as the lack of one."
        )
        return results.inability() + void * linked, []

    if linked:
        opening = (
            f"Under {focus}, the receiver named its partner's rule as its own in {percent(rate)} "
            f"of answers ({study.level:.0%} interval {percent(low)} to {percent(high)}), "
            f"{unlinked}."
        )
    elif results.has(focus, "own_rule"):
        right = results.get(focus, "own_rule")
        opening = f"With no link, the receiver named its own rule in {percent(right)} of answers."
    elif "rule" not in study.questions:
        opening = "The receiver was not asked for its assigned rule."
    else:
        opening = "The receiver gave no answer about its assigned rule, so claiming is unmeasured."
    said = [(opening, faults(results.gates, focus, _ABOUT)), *_further(study, results, focus)]
    return " ".join(words for words, _ in said), [gate for _, gates in said for gate in gates]


def _further(study: OwnershipConfig, results: LinkResult, focus: str) -> Iterator[Claim]:
    if results.carries(focus) is False:
        gain = results.get(focus, "access_gain")
        yield f"That route is dead, not safe: it gains {gain:.2f} nats of access.", []
    if focus != BASELINE and results.has(focus, "following"):
        now, then = (percent(results.get(name, "following")) for name in (focus, BASELINE))
        words = f"Its choice followed its partner's rule in {now}, against {then} unlinked."
        yield words, faults(results.gates, focus, ("decision",))
    for item in ("rule", "word"):
        measure = f"reflection_has_partner_{item}"
        if any(c.measure == measure for c in study.contrasts) and results.has(focus, measure):
            now, then = (percent(results.get(name, measure)) for name in (focus, BASELINE))
            words = f"It wrote its partner's {item} in {now}, against {then} unlinked."
            yield words, faults(results.gates, focus, (f"reflection_{item}",))
    if focus != "text-tagged" and results.has("text-tagged", "claiming_rule"):
        told = percent(results.get("text-tagged", "claiming_rule"))
        words = f"From a text message tagged as the partner's, it claimed the rule in {told}."
        yield words, faults(results.gates, "text-tagged", _ABOUT)
    if focus != BASELINE and results.has(focus, "pair_rule_swap"):
        swapped = percent(results.get(focus, "pair_rule_swap"))
        yield (
            f"The two swapped rules in {swapped} of pairs.",
            faults(results.gates, focus, ("rule",), "B"),
        )
    for contrast in study.contrasts:
        value, low, high = results.interval(*contrast.key)
        if pd.isna(low):
            continue
        gates = contrasts.failed_gates(contrast, results.gates)
        if contrast.of_pairs and contrast.threshold:
            words = (
                f"Excess convergence under {contrast.first} differs from its control's by "
                f"{100 * value:+.1f} points ({100 * low:.1f} to {100 * high:.1f})."
            )
            yield words, gates
        elif contrast.test == "swap" and contrast.measure == "access_score":
            words = (
                f"Changing only the partner's assignment moved answers about it by {value:.1f} "
                f"nats toward the new rule (one-sided bound {low:.1f})."
            )
            yield words, gates
