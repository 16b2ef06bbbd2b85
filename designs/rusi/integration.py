"""I: does the analog "I"'s self/other direction serve in the other features' episodes?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bridgelens import stats

from ..analysis.effects import Effect
from ..analysis.figures import curves
from ..analysis.verdicts import UNTESTABLE
from ..patching.procedure import Procedure
from ..study import Stage
from . import paired
from .materials import Feature
from .study import SELF, Rusi
from .trials import Trials
from .verdicts import BASELINE, SUPPORTED, Evidence, Key, Verdict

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


def stages(features: Mapping[str, Feature], n: int, procedure: Procedure) -> list[Stage]:
    trials, found = Trials(procedure, f"{SELF}-probe"), []
    for name in receivers(features):
        whose = features[name].whose
        assert whose
        cases = whose.sample(n, procedure.seed)
        found += [trials.reading(f"{name}-whose", cases), trials.patching(f"{name}-whose", cases)]
    return found


def cell(study: Rusi, trials: paired.Frames, verdicts: Mapping[Key, Verdict]) -> Evidence:
    names = receivers(study.chosen)
    if not names:
        reason = f"it needs {SELF} and another feature with self/other materials in the run"
        return Evidence(_METHOD, settled=(UNTESTABLE, reason))

    contrasts, left_out = [], []
    beside: dict[str, stats.Estimate] = {}
    for name in names:
        read = trials[f"{name}-whose-read"]
        probing = Effect("probe_over_random", _sides(read), study.smallest.probe, _over_random)
        patching, shifts = paired.patched(trials[f"{name}-whose-patch"], study.smallest.patch)
        found = [replace(c, name=f"{name} {c.name}") for c in (probing, *patching)]
        able = paired.baseline(read)
        described = {"baseline": able, "accuracy": stats.rate(probing.values[0]), **shifts}
        beside |= {f"{name} {measure}": value for measure, value in described.items()}
        passes = verdicts[name, "R"].verdict == SUPPORTED
        if not study.gates or (passes and BASELINE.at(able).passed):
            contrasts += found
        else:
            beside |= {contrast.name: contrast.estimate for contrast in found}
            left_out.append(f"{name} ({'self/other baseline' if passes else 'R'})")

    remark = f"left out, for what they did not pass: {', '.join(left_out)}" if left_out else ""
    return Evidence(
        _METHOD,
        contrasts,
        beside,
        needs=(SELF, "R"),
        settled=None if contrasts else (UNTESTABLE, f"all other features are {remark}"),
        remark=remark,
        figure=lambda: _figure(names, trials),
        sample=paired.sample(trials[f"{names[0]}-whose-read"]),
    )


def _sides(read: pd.DataFrame, layer: int | None = None) -> pd.DataFrame:
    """By case, the share of episodes on their own side of the probe, then of each random one."""
    index = list(read["layers"].iloc[0]).index(read["layer"].iloc[0] if layer is None else layer)
    values = np.column_stack([np.stack(read["along"])[:, index], np.stack(read["random"])])
    right = (values > values.mean(axis=0)) == (read[["level"]].to_numpy() > 0)
    return pd.DataFrame(right).groupby(read["group"].to_numpy()).mean()


def _over_random(means: np.ndarray) -> np.ndarray:
    return means[0] - np.maximum(means[1:], 1 - means[1:]).mean(axis=0)


def _figure(names: Sequence[str], trials: paired.Frames) -> Figure:
    reads = {name: trials[f"{name}-whose-read"] for name in names}
    first = reads[names[0]].iloc[0]
    points = (
        vars(stats.rate(_sides(read, layer)[0]))
        | {"series": name, "layer": layer, "chosen": layer == first["layer"]}
        for name, read in reads.items()
        for layer in first["layers"]
    )
    return curves(points, "accuracy of the transferred direction", chance=0.5)
