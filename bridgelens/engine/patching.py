"""Which source token a `Patch` takes for each target token, and how it writes it."""

from __future__ import annotations

from typing import NoReturn

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..devices import index, sent, taken
from ..errors import BridgelensError
from ..positions import Span
from .binding import Bound
from .memory import Kept, look_up, widen
from .selection import for_row, numbers
from .state import State

Indices = Int[np.ndarray, " token"]


def donors(
    state: State, bound: Bound, row: int, chosen: Indices, due: Bool[np.ndarray, " token"]
) -> Indices:
    """The source token for each of a row's `chosen` target tokens that is `due` in this pass."""
    edge = bound.edge
    given = edge.source_positions is not None
    positions = bound.positions(of_source=True)
    if not due.any() or positions is None:
        return chosen[due]
    if bound.source is not None:
        history = state.agent(bound.source).histories[row]
        offered = list(bound.select(state.model, history, row, of_source=True))
    elif (listed := numbers(positions, row)) is not None:
        end = for_row(edge.source[0].ends, row)
        if not end and min(listed, default=0) < 0:
            _refuse(
                bound,
                "the cache does not say where its rows end. Give run_with_cache token ids and not "
                "text, or use bl.Record.",
            )
        offered = [position + end * (position < 0) for position in listed]
    elif given:
        _refuse(bound, "a cache has no text or labels. Give source_positions as numbers.")
    else:
        return chosen[due]

    if given and len(offered) == 1:
        offered *= len(chosen)
    closed = isinstance(edge.positions, tuple | Span) and isinstance(positions, tuple | Span)
    if len(offered) <= np.flatnonzero(due)[-1] or (closed and len(offered) != len(chosen)):
        _refuse(
            bound,
            f"in row {row} it selects {len(chosen)} target tokens but {len(offered)} source "
            "tokens. Make positions and source_positions pair up.",
        )
    if min(offered) < 0:
        _refuse(bound, "a source position lies before the cache's first token.")
    return np.array(offered)[np.flatnonzero(due)]


def patch(
    bound: Bound,
    site: str,
    x: Float[Tensor, "rows column ..."],
    marks: Int[np.ndarray, "rows column"],
) -> Float[Tensor, "rows column ..."]:
    edge = bound.edge
    rows, columns = np.nonzero(marks >= 0)
    wanted = marks[rows, columns]
    if bound.source is not None:
        new = look_up(bound.kept.get(site, ()), rows, wanted)
    else:
        stored = next(stored for stored in edge.source if stored.site == site)
        cells = np.nonzero(stored.positions.numpy() >= 0)
        values = taken(stored.values, *cells)
        kept = Kept(cells[0], stored.positions.numpy()[cells], values, cells[0] * 0)
        new = look_up([kept], rows * (len(stored.values) > 1), wanted)
    if new is None:
        _refuse(
            bound,
            f"the source has no {site} for some of positions {wanted.min()} to {wanted.max()}. "
            "Feed it under this graph, before the target or in the same call, or narrow the "
            "positions (for instance to 'fed').",
        )
    old = taken(x, rows, columns)
    new = widen(sent(new, x.device).to(x.dtype), old.shape[-1])
    if edge.subspace is not None:
        _, sizes, axes = torch.linalg.svd(edge.subspace.double(), full_matrices=False)
        axes = sent(axes[sizes > 1e-6 * sizes[0]].float(), x.device)
        new = (old.float() + (new.float() - old.float()) @ axes.T @ axes).to(x.dtype)
    if edge.heads is not None:
        (heads,) = index(x, np.array(edge.heads))
        old[:, heads] = new[:, heads]
        new = old
    return x.index_put(index(x, rows, columns), new)


def _refuse(bound: Bound, reason: str) -> NoReturn:
    raise BridgelensError(f"{bound.edge}: {reason}")
