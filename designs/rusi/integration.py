"""I: does the analog "I"'s self/other direction serve in the other features' episodes?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import nan

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bridgelens import stats

from ..analysis.effects import Effect, clusters
from ..analysis.figures import curves
from ..analysis.pooling import Frames, by_seed
from ..analysis.verdicts import UNTESTABLE
from ..patching.procedure import Procedure
from ..study import Stage
from . import evidence
from .materials import Feature
from .study import SELF, Rusi
from .trials import Trials, baseline
from .verdicts import BASELINE, OPEN, SUPPORTED, Evidence, Key, Verdict

_METHOD = (
    'The self/other direction is fitted on the analog "I"\'s episodes alone. Each other feature '
    "has pairs of its own that differ in whose the content is. There the direction must tell self "
    "from other, cut at the episodes' mean, better than random directions that each get their "
    "better sign. Patching along it must move answers more than random subspaces do. Both must "
    "hold in every feature that passes R and can do its self/other task."
)


def receivers(features: Mapping[str, Feature]) -> list[str]:
    """The features to which the direction is carried."""
    return [name for name, f in features.items() if f.whose and name != SELF and SELF in features]


def stages(study: Rusi, n: int, procedure: Procedure) -> list[Stage]:
    found = []
    for name in receivers(study.chosen):
        feature, whose = study.chosen[name], f"{name}-whose"
        assert feature.whose
        cases = replace(feature.whose, _piloting=study.piloting).sample(n, procedure.seed)
        guards = [SELF, *[name] * bool(feature.materials)]
        trials = Trials(procedure, f"{SELF}-probe", guards * study.gates)
        able = replace(trials, guards=[*guards, whose] * study.gates)
        found += [
            trials.baseline(whose, cases),
            able.reading(whose, cases),
            able.patching(whose, cases),
            *able.controlling(whose, cases),
        ]
    return found


def cell(study: Rusi, trials: Frames, verdicts: Mapping[Key, Verdict]) -> Evidence:
    names = receivers(study.chosen)
    if not names:
        reason = f"it needs {SELF} and another feature with self/other materials in the run"
        return Evidence(_METHOD, settled=(UNTESTABLE, reason))

    contrasts, left_out, undecided = [], [], []
    beside: dict[str, stats.Estimate] = {}
    for name in names:
        answered, verdict = evidence.answers(trials, f"{name}-whose"), verdicts[name, "R"].verdict
        gate = BASELINE.at(baseline(answered) if len(answered) else nan)
        found, described = _transfer(study, trials, name)
        described = {"baseline": gate.found, **described} if len(answered) else {}
        beside |= {f"{name} {measure}": value for measure, value in described.items()}
        has_controls = f"{name}-whose-sham" in trials
        if found and has_controls and (not study.gates or (verdict == SUPPORTED and gate.passed)):
            contrasts += found
            continue
        beside |= {contrast.name: contrast.estimate for contrast in found}
        why = (
            "no sham"
            if not has_controls
            else "R"
            if verdict != SUPPORTED
            else "self/other baseline"
        )
        left_out.append(f"{name} ({why})")
        if has_controls and verdict in (SUPPORTED, OPEN) and not gate.failed:
            undecided.append(name)

    remark = f"left out, for what they did not pass: {', '.join(left_out)}" if left_out else ""
    read = [name for name in names if len(trials[f"{name}-whose-read"])]
    nothing = OPEN if undecided else UNTESTABLE
    return Evidence(
        f"{_METHOD} {evidence.BEATS_CONTROLS} So must the direction's ordering of each pair.",
        contrasts,
        beside,
        needs=(SELF, "R"),
        settled=None if contrasts else (nothing, f"all other features are {remark}"),
        remark=remark,
        pending=f"it is still open whether {', '.join(undecided)} must count" * bool(undecided),
        figure=lambda: _figure(read, trials) if read else None,
        sample=evidence.sample(evidence.answers(trials, f"{read[0]}-whose")) if read else (),
    )


def possible(study: Rusi, trials: Frames, verdicts: Mapping[Key, Verdict]) -> list[Effect]:
    """The contrasts that may count in a larger run, where an R that is now open could pass."""
    return [
        contrast
        for name in receivers(study.chosen)
        if f"{name}-whose-sham" in trials
        and (not study.gates or verdicts[name, "R"].verdict in (SUPPORTED, OPEN))
        for contrast in _transfer(study, trials, name)[0]
    ]


def _transfer(
    study: Rusi, trials: Frames, feature: str
) -> tuple[list[Effect], dict[str, stats.Estimate]]:
    """The contrasts in one feature's self/other pairs, and what describes them."""
    name, whose = f"{feature}-whose", study.chosen[feature].whose
    read = trials[f"{name}-read"]
    if read.empty or not whose:
        return [], {}
    sides = _sides(read, np.column_stack([evidence.along(read), np.stack(read["random"])]))
    fit = evidence.refitted(read, lambda some, values: _sides(some, values)[0])
    shared, smallest = clusters(read, sides.index), study.smallest
    probing = Effect(
        "probe_over_random", sides, smallest.probe, _over_random, clusters=shared, fit=fit, step=0.5
    )
    contrasts, beside = evidence.patched(trials[f"{name}-patch"], smallest.patch)
    if f"{name}-sham" in trials:
        further, more = evidence.controlled(trials, name, smallest, reads=True)
        contrasts, beside = contrasts + further, beside | more
    named = [
        replace(one, name=f"{feature} {one.name}", available=whose._available(sampled=True))
        for one in (probing, *contrasts)
    ]
    return named, {"accuracy": stats.rate(sides[0], clusters=shared), **beside}


def _sides(read: pd.DataFrame, values: np.ndarray) -> pd.DataFrame:
    """By case, the share of episodes on their own side of each direction, cut at its mean."""
    along = pd.DataFrame(values, read.index)
    means = along.groupby(read.get("pooled_seed", pd.Series(0, read.index))).transform("mean")
    right = (along > means).eq(read["level"] > 0, axis=0)
    if along.shape[1] > 1 and "pooled_seed" in read:  # Each seed's random ones get their own sign.
        for some in by_seed(read):
            flipped = right.columns[1:][right.loc[some.index].mean()[1:] < 0.5]
            right.loc[some.index, flipped] = ~right.loc[some.index, flipped]
    return right.groupby(read["group"].to_numpy()).mean()


def _over_random(means: np.ndarray) -> np.ndarray:
    return means[0] - np.maximum(means[1:], 1 - means[1:]).mean(axis=0)


def _figure(names: Sequence[str], trials: Frames) -> Figure:
    reads = {name: trials[f"{name}-whose-read"] for name in names}
    first = reads[names[0]].iloc[0]
    points = (
        vars(stats.rate(_sides(read, np.stack(read["along"])[:, place])[0]))
        | {"series": name, "layer": layer, "chosen": layer == first["layer"]}
        for name, read in reads.items()
        for place, layer in enumerate(first["layers"])
    )
    return curves(points, "accuracy of the transferred direction", chance=0.5)
