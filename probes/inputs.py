"""Turns what users pass into arrays, or says what is wrong with it."""

from __future__ import annotations

from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from bridgelens import BridgelensError

TaskName = Literal["classification", "regression"]


class DataError(BridgelensError, ValueError):
    """Bad data. It is also a ValueError, which is what scikit-learn expects of an estimator."""


class MissingKey(BridgelensError, KeyError):
    """A failed look-up. It is also a KeyError, which is what Python expects of a mapping."""

    __str__ = BridgelensError.__str__  # A KeyError would put its message in quotes.


def as_array(values: Any) -> Any:
    """A tensor as an array; anything else as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def as_features(x: Any) -> Float[np.ndarray, "example width"]:
    """Finite activations, one row for each example."""
    try:
        x = np.asarray(as_array(x))
        x = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
    except (TypeError, ValueError):
        raise DataError(
            "Activations must be one array or tensor of numbers, [example, width]. "
            "For several sites, use probes.sweep."
        ) from None
    if x.ndim == 3 and x.shape[1] == 1:  # a cache that holds one position
        x = x[:, 0]
    if x.ndim != 2 or not x.size:
        raise DataError(
            f"Activations must be [example, width], but their shape is {list(x.shape)}. "
            "Give one row for each example: record one position, or use probes.collect."
        )
    if len(bad := np.flatnonzero(~np.isfinite(x).all(axis=1))):
        raise DataError(
            f"The activations of {len(bad)} of {len(x)} examples hold NaN or infinity, first "
            f"those of example {bad[0]}. If the model overflowed, load it in float32."
        )
    return x


def as_labels(y: Any, n: int | None = None, *, is_part: bool = False) -> np.ndarray:
    """The labels of two or more classes. A part of a data set may have few examples of each."""
    labels = np.asarray(_column(y, "labels", n).tolist())
    if labels.ndim != 1 or labels.dtype.kind not in "biufU":
        raise DataError("Each example's label must be one string, integer or boolean.")
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise DataError('The labels are continuous. Give task="regression", or bin them.')
    if (classes := len(np.unique(labels))) > max(20, len(labels) / 2) and not is_part:
        raise DataError(
            f"There are {classes} classes among {len(labels)} examples, so most have one example. "
            'Check that these are the labels. For numbers, give task="regression" (on the command '
            "line, --task regression), and remove any unit such as $ or %."
        )
    if classes < 2:
        raise DataError(
            f"There is only one class, {labels[0].item()!r}. A probe needs examples of two or more."
        )
    return labels


def as_targets(y: Any, n: int | None, task: TaskName, *, is_part: bool = False) -> np.ndarray:
    """Classes, or for regression finite numbers that vary."""
    if task not in get_args(TaskName):
        raise DataError(f"task is {task!r}. Choose from {list(get_args(TaskName))}.")
    if task == "classification":
        return as_labels(y, n, is_part=is_part)
    numbers = pd.to_numeric(column := _column(y, "labels", n), errors="coerce").to_numpy(float)
    if len(bad := np.flatnonzero(~(np.abs(numbers) < 1e100))):
        raise DataError(f"The label of example {bad[0]} is {column[bad[0]]!r}. Give a number.")
    if not np.ptp(numbers):
        raise DataError(f"Every label is {numbers[0]}. Regression needs numbers that vary.")
    return numbers


def positive_class(classes: np.ndarray, positive: Any) -> Any:
    """The class to detect: the one that is named, or the second of two, or None."""
    listed = classes.tolist()
    if positive is None:
        return listed[1] if len(listed) == 2 else None
    if positive not in listed:
        raise DataError(f"positive is {positive!r}, but the classes are {listed[:20]}. Name one.")
    return listed[listed.index(positive)]


def as_texts(texts: Any, n: int | None = None) -> list[str]:
    listed = _column(texts, "texts", n).tolist()
    if not all(isinstance(text, str) for text in listed):
        raise DataError("The texts must be a list of strings.")
    return listed


def as_codes(values: Any, name: str, n: int) -> Int[np.ndarray, " example"]:
    """Types or groups, numbered from 0 as they appear. With None, each example is its own."""
    if values is None:
        return np.arange(n)
    column = _column(values, name, n)
    return pd.factorize(column.map(lambda v: tuple(v) if isinstance(v, list) else v))[0]


def _column(values: Any, name: str, n: int | None) -> pd.Series:
    values = as_array(values)
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not pd.api.types.is_list_like(values, allow_sets=False) or not (values := list(values)):
        raise DataError(f"The {name} must be a list with one value for each example.")
    column = pd.Series(values, dtype=object)
    if n is not None and len(column) != n:
        raise DataError(f"There are {n} examples but {len(column)} {name}. Give one for each.")
    if column.isna().any():
        raise DataError(
            f"The {name} have no value for example {column.isna().idxmax()}. "
            "Fill it in or leave the example out."
        )
    return column
