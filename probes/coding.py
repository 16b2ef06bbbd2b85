"""Description length by online coding (Voita and Titov, EMNLP 2020)."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from .estimators import LogisticProbe
from .inputs import DataError, as_codes, as_features, as_labels
from .tasks import generator

SHARES = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)
"""Where the blocks end."""


@dataclass(frozen=True, eq=False)
class Code:
    """What it costs to send the labels to someone who has the activations.

    Attributes:
        bits: The length of the online code.
        uniform_bits: That of the uniform code, log2(classes) for each example.
        compression: `uniform_bits / bits`. More means that the labels are easier to learn.
        blocks: Each block's `start`, `stop` and `bits`, which give the learning curve.
    """

    bits: float
    uniform_bits: float
    compression: float
    blocks: pd.DataFrame = field(repr=False)


def description_length(
    x: Any, y: Any, *, groups: Any = None, seed: int = 0, probe: Any = None
) -> Code:
    """Send the labels in growing blocks, each coded by a probe that was fitted on those before it.

    Args:
        x: Activations `[example, width]`, usually those of the training split.
        y: Each example's class.
        groups: Each example's group. A group goes in one block, so that it cannot tell on itself.
        seed: Seeds the order of the groups.
        probe: A classifier with `predict_proba`, such as `result.probe`, whose settings are used.
            By default `LogisticProbe()`.

    Returns:
        The code's length in `bits`, that of a uniform code in `uniform_bits`, their ratio in
        `compression`, and each block's cost in `blocks`.

    Example:
        >>> probes.description_length(x, y).compression > 2
        True
    """
    x = as_features(x)
    classes, codes = np.unique(as_labels(y, len(x), is_part=True), return_inverse=True)
    probe = LogisticProbe() if probe is None else probe
    if not hasattr(probe, "predict_proba"):
        raise DataError(f"{probe!r} gives no probabilities. Use a LogisticProbe or an MLPProbe.")
    groups = as_codes(groups, "groups", len(x))
    turns = generator(seed, 4).permutation(groups.max() + 1)[groups]
    order, ends = np.argsort(turns, kind="stable"), np.bincount(turns).cumsum()
    stops = np.unique(ends[np.searchsorted(ends, np.round(np.multiply(SHARES, len(x))))])

    blocks = []
    for start, stop in pairwise([0, *stops.tolist()]):
        sent, block = order[:start], order[start:stop]
        seen, guessed = np.unique(codes[sent]), np.zeros((len(block), len(classes)))
        if len(seen) > 1:
            guessed[:, seen] = clone(probe).fit(x[sent], codes[sent]).predict_proba(x[block])
        else:
            guessed[:, seen] = 1
        # One imagined example of each class, so that a class not yet seen has a finite cost.
        # With nothing sent, this is the uniform code.
        chances = (start * guessed[np.arange(len(block)), codes[block]] + 1) / (
            start + len(classes)
        )
        blocks.append((start, stop, -np.log2(chances).sum()))
    table = pd.DataFrame(blocks, columns=["start", "stop", "bits"])
    bits, uniform = float(table["bits"].sum()), len(x) * float(np.log2(len(classes)))
    return Code(bits, uniform, uniform / bits, table)
