"""Grouped splits, and the control tasks of Hewitt and Liang (2019)."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from .inputs import DataError, TaskName, as_codes, as_targets

PARTS = ("train", "validation", "test")
_DEAL = np.array(["train", "test", "validation", "train", "train"])
_DEAL_BESIDE_TEST = _DEAL[_DEAL != "test"]


def grouped_split(
    y: Any,
    groups: Any = None,
    *,
    seed: int = 0,
    test: Any = None,
    task: TaskName = "classification",
) -> np.ndarray:
    """Each example's part: "train", "validation" or "test", for 60, 20 and 20% of the groups.

    A group stays whole. Groups are shuffled, sorted by their rarest label and dealt out in turn,
    so that the parts have much the same mix of labels.

    Args:
        y: Each example's label.
        groups: Each example's group, such as its sentence, which stays on one side of the
            split. By default each example is its own.
        seed: Seeds the shuffle.
        test: Whether each example is in a test set that is given, such as a published one. The
            others' groups then go to training and validation, 75 and 25%.
        task: For "regression", groups are sorted by the fifth that their mean label lies in.

    Example:
        >>> int((probes.grouped_split(y) == "test").sum())
        40
    """
    y = as_targets(y, None, task)
    given = np.zeros(len(y), bool) if test is None else np.asarray(test)
    if test is not None and (given.shape != y.shape or given.dtype != bool or len(set(given)) < 2):
        raise DataError(f"test must be true or false for each of the {len(y)} examples, with both.")
    groups = pd.factorize(as_codes(groups, "groups", len(y))[~given])[0]
    if task == "regression":
        strata = np.ceil(5 * pd.Series(y[~given]).groupby(groups).mean().rank(pct=True)).to_numpy()
    else:
        labels = pd.factorize(y[~given])[0]
        ranks = np.bincount(labels).argsort(kind="stable").argsort()
        strata = pd.Series(ranks[labels]).groupby(groups).min().to_numpy()
    order = generator(seed, 0).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    deal, split = _DEAL if test is None else _DEAL_BESIDE_TEST, np.full(len(y), "test", _DEAL.dtype)
    split[~given] = deal[np.argsort(order) % len(deal)][groups]
    for part in PARTS[: 3 if test is None else 2]:
        if len(np.unique(y[split == part])) < 2:
            raise DataError(
                f"There are too few groups: with {len(order)}, the {part} split does not get two "
                "classes. Add examples in new groups, until each class is in five or more. Texts "
                "that differ only in case, spacing or punctuation are one group, unless `groups` "
                "(--groups) says otherwise."
            )
    return split


def within_parts(groups: Any, split: Any) -> Any:
    """Default groups, each divided where the user's own split, if there is one, divides it."""
    if split is None or np.shape(split) != np.shape(groups):  # `check_split` refuses the latter
        return groups
    return list(zip(groups, split, strict=True))


def check_split(split: Any, y: np.ndarray, groups: Int[np.ndarray, " example"]) -> np.ndarray:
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


def control_task(
    y: Any, types: Any = None, *, seed: int = 0, task: TaskName = "classification"
) -> np.ndarray:
    """Labels that can only be memorised: each type gets one, drawn from the distribution of `y`.

    Args:
        y: Each example's real label.
        types: Each example's type, such as its word. Without types, the labels are shuffled
            among the examples, which is a weaker control.
        seed: Seeds the draw.
        task: "classification" or "regression".

    Example:
        >>> labels = probes.control_task([0, 1, 1, 0], types=["dog", "cat", "dog", "cat"])
        >>> bool(labels[0] == labels[2])
        True
    """
    y = as_targets(y, None, task)
    if types is None:
        return generator(seed, 1).permutation(y)
    types = as_codes(types, "types", len(y))
    return generator(seed, 1).choice(y, types.max() + 1)[types]


def generator(seed: int, stream: int) -> np.random.Generator:
    """Streams that are independent of each other and of any that the user drew from this seed."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise DataError(f"The seed is {seed!r}. Give a whole number, 0 or above.")
    return np.random.default_rng([seed, stream, 0x70726F62])
