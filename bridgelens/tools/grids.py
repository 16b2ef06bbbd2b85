"""One measure under every combination of an intervention's settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from pandas import DataFrame

from ..context import Context
from ..edges import Edge
from ..engine.passes.interleaving import interleave
from ..errors import BridgelensError
from ..graph import Graph
from ..specs.frozen import as_list


def grid(
    ctx: Context,
    graph: Callable[..., Graph | Edge],
    measure: Callable[[Context], Any],
    **axes: Iterable[Any],
) -> DataFrame:
    """Measures a fork of `ctx` at every combination of the axes. `ctx` is unchanged.

    The points take turns, so that they share their passes through the model, and compute once the
    tokens that no edge has reached, and the layers below a point's first edit.

    Args:
        ctx: What all points start from.
        graph: Takes a value of each axis by its name, and gives that point's graph.
        measure: Takes the fork, and gives a number or a text, or one for each row.
        axes: The values of each setting.

    Returns:
        A table with a column for each axis, `row` and `value`.

    Example:
        >>> bl.grid(
        ...     fed,
        ...     lambda layer: bl.Ablate("A", f"blocks.{layer}.hook_mlp_out"),
        ...     lambda fork: fork.score("A", " Wednesday,", [" Thursday"])[:, 0],
        ...     layer=range(12),
        ... ).shape
        (12, 3)
    """
    if not (isinstance(ctx, Context) and callable(graph) and callable(measure) and axes):
        raise BridgelensError(
            "grid takes a context, two functions and an axis, as in "
            "bl.grid(ctx, lambda gain: bl.Graph(...), lambda fork: ..., gain=[1, 2])."
        )
    values = [_axis(name, given) for name, given in axes.items()]
    points = [dict(zip(axes, point, strict=True)) for point in product(*values)]

    def measure_point(point: dict[str, Any]) -> list[Any]:
        try:
            made = graph(**point)
            return _values(measure(ctx.fork(Graph() + made)))
        except Exception as error:
            error.add_note(f"In bl.grid, at {point!r:.200}.")
            raise

    results = interleave(ctx._state.models, (partial(measure_point, point) for point in points))
    lines = [
        (*point.values(), row, value)
        for point, result in zip(points, results, strict=True)
        for row, value in enumerate(result)
    ]
    return DataFrame(lines, columns=[*axes, "row", "value"])


def _axis(name: str, given: Any) -> list[Any]:
    if name in ("row", "value"):
        raise BridgelensError(f"The table has a column {name!r} of its own. Rename that axis.")
    given = as_list(given) if getattr(given, "ndim", 1) <= 1 else given
    if isinstance(given, str) or not isinstance(given, Iterable) or not (values := list(given)):
        raise BridgelensError(f"The axis {name} must list some values, as in {name}=[1, 2].")
    return values


def _values(result: Any) -> list[Any]:
    texts = [result] if isinstance(result, str) else result
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        return list(texts)
    try:
        numbers = np.atleast_1d(as_list(result))
    except ValueError:
        numbers = np.array([])
    if numbers.ndim > 1 or not numbers.size or numbers.dtype.kind not in "biuf":
        found = list(result.shape) if hasattr(result, "shape") else f"{result!r:.60}"
        raise BridgelensError(
            f"measure must give a number or a text, or one for each row, not {found}."
        )
    return numbers.astype(float).tolist()
