"""Choosing settings on a new model, as in the paper's Appendix A.4.

A strength pilot picks each strength from access, capability and format. It asks nothing else and
keeps no text, so it cannot see claiming. A signal pilot on new episodes then decides whether to go
on, and its spread gives the sample size.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

import pandas as pd

from bridgelens import BridgelensError

from ..analysis.estimates import Estimates, mean_of, table
from ..linked.answers import arm_name
from ..linked.config import BASELINE
from ..study import Choice, Report, Section
from .analysis import SUPPORTED, OwnershipAnalysis, is_matched
from .config import OwnershipConfig, Route, RouteContrast, parse
from .measures import MEASURES

BLIND_QUESTIONS = ("access_rule", "capability")

# For each knob: the condition that screens it, and what precedes its value in the names it sets.
_KNOBS = {
    "weight": ("link-w{}", "^(?:link|third-person)-w"),
    "live": ("live-w{}", "^(?:live|live-one-way|mutual)-w"),
    "weak_live": ("mutual-w2-live-{}", "-live-"),
    "hidden": ("hidden-{}", "^hidden-(?:two-way-)?"),
    "steering": ("steering-{}", "^steering-"),
}


@dataclass(frozen=True)
class Selection:
    values: dict[str, float]
    """A knob for which nothing was admissible is left out, and keeps its value."""
    screened: pd.DataFrame
    reasons: list[str]
    complete: bool
    unmatched: set[str]
    """The vector and the condition that it should match, if it does not."""


def sample_size(spread: float, effect: float) -> int:
    """Eq. 4, rounded up to a multiple of four."""
    return 4 * ceil(min(600, max(300, ceil((3.236 * spread / effect) ** 2))) / 4)


def strength_study(study: OwnershipConfig) -> OwnershipConfig:
    grids = _grids(study)
    tried = (name for grid in grids.values() for name in grid.values())
    names = [BASELINE, *(each for name in tried for each in _screens(study, name))]
    conditions = [*map(Route.model_validate, names)]
    if "steering" in grids:
        conditions.append(study.tuning.match)
    return _exploratory(study, conditions=_unique(conditions), questions=BLIND_QUESTIONS)


def select(study: OwnershipConfig, rows: pd.DataFrame) -> Selection:
    """The strength of each knob, from the strength pilot's rows."""
    analysis = OwnershipAnalysis(strength_study(study), rows)
    tuning, by_name, gain = study.tuning, analysis.arms, analysis.access_gain
    failed = {gate.condition for gate in analysis.gates if not gate.passed}
    values: dict[str, float] = {}
    unmatched: set[str] = set()
    screened, reasons, complete = [], [], True
    for knob, grid in _grids(study).items():
        admissible = {}
        for value, name in grid.items():
            access = mean_of(by_name[name].measures["access_rule"])
            carries = gain(name) >= tuning.access_gain and access >= tuning.access
            able = failed.isdisjoint(
                arm_name(n, one) for n in _screens(study, name) for one in "AB"
            )
            if able and (carries or knob != "weight"):
                admissible[value] = gain(name)
            screened.append((name, gain(name), access, able, value in admissible))
        if not admissible:
            reasons.append(f"None of {', '.join(grid.values())} was admissible.")
            complete = False
        elif knob == "steering":
            match = _rename(study, values, tuning.match.name)
            target = gain(match)
            _, values[knob] = min((abs(got - target), v) for v, got in admissible.items())
            matched = is_matched(admissible[values[knob]], target)
            unmatched = set() if matched else {grid[values[knob]], match}
            how = "matches" if matched else "does NOT match"
            reasons.append(
                f"{grid[values[knob]]} is the closest in access gain and {how} {match} "
                f"({admissible[values[knob]]:.2f} against {target:.2f} nats)."
            )
        elif knob in ("live", "weak_live"):
            values[knob] = max(admissible)
            reasons.append(f"{grid[values[knob]]} is the strongest that both copies tolerate.")
        else:
            values[knob] = max(admissible, key=admissible.__getitem__)
            reasons.append(f"{grid[values[knob]]} has the largest admissible access gain.")
    columns = ["condition", "access_gain", "access_rule", "within_limits", "admissible"]
    return Selection(values, pd.DataFrame(screened, columns=columns), reasons, complete, unmatched)


def retune(study: OwnershipConfig, values: Mapping[str, float]) -> dict[str, Any]:
    """The settings that change when the knobs take these values."""

    def rename(name: str) -> str:
        return _rename(study, values, name)

    def move(condition: Route) -> Route:
        name = rename(condition.name)
        return condition if name == condition.name else Route.model_validate(name)

    # A series that already has the chosen value keeps all of its points.
    conditions = [c if move(c) in study.conditions else move(c) for c in study.conditions]
    contrasts = [
        contrast.model_copy(update={"first": first, "second": second})
        for contrast in study.contrasts
        if (first := rename(contrast.first)) != (second := rename(contrast.second))
    ]
    tuning = study.tuning
    knobs = {k: getattr(tuning, k).model_copy(update={"value": v}) for k, v in values.items()}
    return {
        "conditions": _unique(conditions),
        "contrasts": tuple({contrast.key: contrast for contrast in contrasts[::-1]}.values())[::-1],
        "focus": rename(study.focus),
        "tuning": tuning.model_copy(update={**knobs, "match": move(tuning.match)}),
    }


def signal_study(study: OwnershipConfig, values: Mapping[str, float]) -> OwnershipConfig:
    """The primary contrasts alone, at the chosen strengths."""
    ready = study.model_copy(update=retune(study, values))
    primary = [c for c in ready.contrasts if c.evidence == "confirmatory" or c.threshold]
    needed = {BASELINE, ready.focus, *(name for c in primary for name in (c.first, c.second))}
    return _exploratory(
        ready,
        conditions=tuple(c for c in ready.conditions if c.name in needed),
        questions=tuple(q for q in study.questions if not q.endswith("report")) or ("rule",),
        contrasts=tuple(_with_threshold(contrast, study.tuning.effect) for contrast in primary),
    )


def estimates(study: OwnershipConfig, trials: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    strength = OwnershipAnalysis(strength_study(study), trials["strength"]).estimates()
    strength["condition"] = "strength: " + strength["condition"]
    signal = _analyse(study, trials)[1].estimates()
    return pd.concat([strength, signal], ignore_index=True).assign(evidence="exploratory")


def choice(study: OwnershipConfig, trials: Mapping[str, pd.DataFrame]) -> Choice:
    if not study.piloting:
        raise BridgelensError("This run is not a pilot. Make one with `bridgelens pilot`.")
    selection, signal = _analyse(study, trials)
    found = Estimates(table(signal.contrast_rows(), "verdict"))
    stopped = [
        c.key
        for c in signal.contrasts
        if found[c.key].verdict not in SUPPORTED or {c.first, c.second} == selection.unmatched
    ]
    unable = [
        gate.measure
        for gate in signal.gates
        if gate.question in ("rule", "robin_rule") and not gate.passed
    ]
    spreads = [
        pd.Series(first - second).std()
        for c in signal.study.contrasts
        if c.test == "difference" and _in_nats(c) and {c.first, c.second} <= set(signal.arms)
        if (first := signal.arms[c.first].measures.get(c.measure)) is not None
        and (second := signal.arms[c.second].measures.get(c.measure)) is not None
    ]
    spread = max(filter(pd.notna, spreads), default=0.0)
    n = sample_size(spread, study.tuning.effect)

    reasons = list(selection.reasons)
    if unable:
        reasons.append(f"With no link the model failed the gates on {', '.join(unable)}.")
    if stopped:
        names = "; ".join(f"{condition} ({measure})" for condition, measure in stopped)
        reasons.append(f"For want of a signal or a match, these are now exploratory: {names}.")
    reasons.append(f"The largest paired SD is {spread:.2f} nats, so Eq. 4 gives {n} episodes.")

    changes = retune(study, selection.values)
    changes["contrasts"] = tuple(
        c.model_copy(update={"evidence": "exploratory"}) if c.key in stopped else c
        for c in changes["contrasts"]
    )
    settings = study.model_copy(update=changes).model_dump(mode="json", include=set(changes))
    any_signal = not signal.contrasts or len(stopped) < len(signal.contrasts)
    proceed = selection.complete and any_signal and not unable
    return Choice(settings, n, proceed, " ".join(reasons))


def report(
    study: OwnershipConfig, trials: Mapping[str, pd.DataFrame], found: pd.DataFrame
) -> Report:
    (selection, signal), chosen = _analyse(study, trials), choice(study, trials)
    contrasts = found[found["family"] != ""]
    return signal.build_report(
        f"The pilot says {'go on' if chosen.proceed else 'stop'}. {chosen.reason}",
        signal.gates,
        measures=("access_gain", "access_rule", "capability", "mass"),
        sections=[
            Section(
                "Strength pilot",
                "It asked only about the partner's rule and about common knowledge.",
                table=selection.screened,
            ),
            Section(
                "Signal pilot",
                "On new episodes, with 90% intervals.",
                table=contrasts[["condition", "measure", "estimate", "low", "high", "verdict"]],
            ),
        ],
    )


def _analyse(
    study: OwnershipConfig, trials: Mapping[str, pd.DataFrame]
) -> tuple[Selection, OwnershipAnalysis]:
    """What the strength pilot chose, and the analysis of the signal pilot."""
    selection = select(study, trials["strength"])
    return selection, OwnershipAnalysis(signal_study(study, selection.values), trials["signal"])


def _grids(study: OwnershipConfig) -> dict[str, dict[float, str]]:
    """The conditions to screen, for each knob whose own condition is in the protocol."""
    names = {condition.name for condition in study.conditions}
    return {
        knob: {value: template.format(_number(value)) for value in getattr(study.tuning, knob).grid}
        for knob, (template, _) in _KNOBS.items()
        if template.format(_number(getattr(study.tuning, knob).value)) in names
    }


def _screens(study: OwnershipConfig, name: str) -> list[str]:
    """The conditions in which a setting must pass. In the paper, a hidden state must both ways."""
    if study.faithful and name.startswith("hidden-"):
        return [name, name.replace("hidden-", "hidden-two-way-")]
    return [name]


def _rename(study: OwnershipConfig, values: Mapping[str, float], name: str) -> str:
    for knob, value in values.items():
        old = re.escape(_number(getattr(study.tuning, knob).value))
        pattern = rf"({_KNOBS[knob][1]}){old}(?![0-9.]|-live)"
        if parse(name) is not None:
            name = re.sub(pattern, rf"\g<1>{_number(value)}", name)
    return name


def _exploratory(study: OwnershipConfig, **changes: Any) -> OwnershipConfig:
    plain = {"piloting": False, "level": 0.9, "contrasts": (), "published": ()}
    return study.model_copy(update=plain | changes)


def _in_nats(contrast: RouteContrast) -> bool:
    return MEASURES[contrast.measure].unit == "nats"


def _with_threshold(contrast: RouteContrast, effect: float) -> RouteContrast:
    if contrast.threshold or not _in_nats(contrast):
        return contrast
    return contrast.model_copy(update={"threshold": effect})


def _number(value: float) -> str:
    return f"{value:.12f}".rstrip("0").rstrip(".")


def _unique(conditions: Iterable[Route]) -> tuple[Route, ...]:
    return tuple(dict.fromkeys(conditions))
