"""Replacing activations with those of another agent, or of a cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..devices import index, sent, taken
from ..engine.passes.effects import Activations, Editor, Effects
from ..engine.passes.lane import Thread
from ..engine.state.edge import Bound
from ..engine.state.memory import (
    look_up,
    widen,
)
from ..engine.state.selection import for_row, numbers
from ..engine.state.state import State
from ..errors import BridgelensError
from ..fields import CHECKS, Check, Indices, quoted, require_within
from ..models.sites import Sites
from ..positions import Positions, Span
from .stored import Stored, stored

Tokens = Int[np.ndarray, " token"]


def _agent_or_cache(name: str, value: Any) -> Any:
    saved = isinstance(value, tuple) and value and all(isinstance(v, Stored) for v in value)
    return value if saved or hasattr(value, "cache_dict") else quoted(name, value)


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Editor):
    """Replaces the target's activation with the source's, or only its part in `subspace`.

    Args:
        source: An agent, or an `ActivationCache`, which is copied.
        target: The agent to patch.
        site: Where to replace, with `*` for every layer.
        positions: The tokens to act on: numbers, "fed", "generated", a label or a `Span`.
            By default, all that come once the edge is in the context.
        source_positions: The n-th selected target token gets the n-th of these. By default, the
            same selection in the source.
        heads: The heads to replace, at a site that has heads. By default, all.
        subspace: Directions, `[width]` or `[rank, width]`, in whose span to replace.
    """

    source: Any
    target: str
    site: str
    _: KW_ONLY
    positions: Positions = None
    source_positions: Positions = None
    heads: Indices = None
    subspace: Float[Tensor, "rank width"] | None = None

    _checks: ClassVar[Mapping[str, Check]] = {**CHECKS, "source": _agent_or_cache}
    _same_tick = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if hasattr(self.source, "cache_dict"):
            self._set(source=stored(self.source, self.site))

    @property
    def _keeps(self) -> str | None:
        return self._source

    def _check(self, sites: Sites, site: str) -> None:
        shape = sites.shape(site)
        if self.heads and not sites.head_count(site):
            raise BridgelensError(f"{site} has no heads. Patch hook_z, or leave heads out.")
        require_within(f"head of {site} numbered", self.heads, sites.head_count(site))
        if self.subspace is not None and self.subspace.shape[1] != shape[-1]:
            raise BridgelensError(f"the subspace must be [rank, width of {site}].")
        if self._source is None:
            found = tuple(self._stored(site).values.shape[2:])
            if len(found) != len(shape) or any(
                b not in (a, -1) for a, b in zip(found, shape, strict=True)
            ):
                raise BridgelensError(f"the cache's {site} is {list(found)}, so of another model.")

    def _stored(self, site: str) -> Stored:
        for part in self.source:
            if part.site == site:
                return part
        raise BridgelensError(f"the cache has no {site}. Record it, or name the layers it has.")

    def _rows(self, bound: Bound, sites: Sites) -> list[int]:
        return [*super()._rows(bound, sites), 1 if self._source else len(self.source[0].values)]

    def _positions(self, of_source: bool) -> Positions:
        given = of_source and self.source_positions is not None
        return self.source_positions if given else self.positions

    def _reads_and_writes(self, source: str, target: str) -> tuple[str, str]:
        return source or "a cache", target

    def _marks(self, bound: Bound, state: State, thread: Thread) -> Tokens:
        """The source token that each token takes."""
        chosen = np.array(bound.select(state.model, thread.history, thread.row, False), np.int64)
        due = (chosen < thread.stop) & (chosen >= state.agents[self.target].lengths[thread.row])
        marks = np.full(thread.stop, -1)
        marks[chosen[due]] = self._donors(bound, state, thread.row, chosen, due)
        return marks

    def _donors(
        self, bound: Bound, state: State, row: int, chosen: Tokens, due: Bool[np.ndarray, " token"]
    ) -> Tokens:
        """The source token for each of a row's `chosen` tokens that is `due` in this pass."""
        given = self.source_positions is not None
        positions = self._positions(of_source=True)
        if not due.any() or positions is None:
            return chosen[due]
        if self._source is not None:
            history = state.agent(self._source).histories[row]
            offered = list(bound.select(state.model, history, row, of_source=True))
        elif (listed := numbers(positions, row)) is not None:
            end = for_row(self.source[0].ends, row)
            if not end and min(listed, default=0) < 0:
                self._refuse(
                    "the cache does not say where its rows end. Give run_with_cache token ids and "
                    "not text, or use bl.Record."
                )
            offered = [position + end * (position < 0) for position in listed]
        elif given:
            self._refuse("a cache has no text or labels. Give source_positions as numbers.")
        else:
            return chosen[due]

        if given and len(offered) == 1:
            offered *= len(chosen)
        closed = isinstance(self.positions, tuple | Span) and isinstance(positions, tuple | Span)
        if len(offered) <= np.flatnonzero(due)[-1] or (closed and len(offered) != len(chosen)):
            self._refuse(
                f"in row {row} it selects {len(chosen)} target tokens but {len(offered)} source "
                "tokens. Make positions and source_positions pair up."
            )
        if min(offered) < 0:
            self._refuse("a source position lies before the cache's first token.")
        return np.array(offered)[np.flatnonzero(due)]

    def _edit(self, bound: Bound, effects: Effects, site: str, x: Activations) -> Activations:
        marks = effects.lane.marks[bound]
        rows, columns = np.nonzero(marks >= 0)
        wanted = marks[rows, columns]
        if self._source is None:
            new = self._stored(site).look_up(rows, wanted)
        else:
            new = look_up(bound.kept.get(site, ()), rows, wanted)
        if new is None:
            self._refuse(
                f"the source has no {site} for some of positions {wanted.min()} to {wanted.max()}. "
                "Feed it under this graph, before the target or in the same call, or narrow the "
                "positions (for instance to 'fed')."
            )
        old = taken(x, rows, columns)
        new = widen(sent(new, x.device).to(x.dtype), old.shape[-1])
        if self.subspace is not None:
            _, sizes, axes = torch.linalg.svd(self.subspace.double(), full_matrices=False)
            axes = sent(axes[sizes > 1e-6 * sizes[0]].float(), x.device)
            new = (old.float() + (new.float() - old.float()) @ axes.T @ axes).to(x.dtype)
        if self.heads is not None:
            (heads,) = index(x, np.array(self.heads))
            old[:, heads] = new[:, heads]
            new = old
        return x.index_put(index(x, rows, columns), new)

    def _refuse(self, reason: str) -> NoReturn:
        raise BridgelensError(f"{self}: {reason}")
