"""Grouped splits, and the control tasks of Hewitt and Liang (2019)."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from .inputs import DataError, as_codes, as_labels

PARTS = ("train", "validation", "test")
_DEAL = np.array(["train", "test", "validation", "train", "train"])


def grouped_split(y: Any, groups: Any = None, *, seed: int = 0) -> np.ndarray:
    """Each example's part: "train", "validation" or "test", for 60, 20 and 20% of the groups.

    A group stays whole. Groups are shuffled, sorted by their rarest label and dealt out in turn,
    so that the parts have much the same mix of labels.

    Args:
        y: Each example's label.
        groups: Each example's group, such as its sentence, which stays on one side of the
            split. By default each example is its own.
        seed: Seeds the shuffle.
    """
    y = as_labels(y)
    groups = as_codes(groups, "groups", len(y))
    labels = as_codes(y, "labels", len(y))
    ranks = np.bincount(labels).argsort(kind="stable").argsort()
    rarest = pd.Series(ranks[labels]).groupby(groups).min().to_numpy()
    order = generator(seed, 0).permutation(len(rarest))
    order = order[np.argsort(rarest[order], kind="stable")]
    split = _DEAL[np.argsort(order) % len(_DEAL)][groups]
    for part in PARTS:
        if len(np.unique(y[split == part])) < 2:
            raise DataError(
                f"There are too few groups: with {len(order)}, the {part} split does not get two "
                "classes. Add examples in new groups, until each class is in five or more."
            )
    return split


def checked_split(split: Any, y: np.ndarray, groups: Int[np.ndarray, " example"]) -> np.ndarray:
    """A split that the user made, if a probe can be judged on it."""
    split = np.asarray(split).astype(str)
    if split.shape != y.shape or set(split) != set(PARTS):
        raise DataError(
            f"The split must name one of {PARTS} for each of the {len(y)} examples, and use all "
            "three. probes.grouped_split makes one."
        )
    straddles = pd.Series(split).groupby(groups).transform("nunique") > 1
    if straddles.any():
        raise DataError(
            f"The group of example {straddles.idxmax()} is in more than one part of the split. "
            "Keep each group whole, or the test is not held out."
        )
    for part in PARTS:
        if len(np.unique(y[split == part])) < 2:
            raise DataError(f"The {part} split has only one class. Give it two or more.")
    return split


def control_task(y: Any, types: Any = None, *, seed: int = 0) -> np.ndarray:
    """Labels that can only be memorised: each type gets one, drawn from the distribution of `y`.

    Args:
        y: Each example's real label.
        types: Each example's type, such as its word. Without types, the labels are shuffled
            among the examples, which is a weaker control.
        seed: Seeds the draw.
    """
    y = as_labels(y)
    if types is None:
        return generator(seed, 1).permutation(y)
    types = as_codes(types, "types", len(y))
    return generator(seed, 1).choice(y, types.max() + 1)[types]


def generator(seed: int, stream: int) -> np.random.Generator:
    """Streams that are independent of each other and of any that the user drew from this seed."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise DataError(f"The seed is {seed!r}. Give a whole number, 0 or above.")
    return np.random.default_rng([seed, stream, 0x70726F62])
