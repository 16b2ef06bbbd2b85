"""Edges that hold the values that they write."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int
from torch import Tensor

from ..engine.passes.agent_batch import TokenSeq
from ..engine.passes.effects import Activations, Editor, Effects
from ..engine.state.edge import EdgeState
from ..engine.state.state import State
from ..errors import BridgelensError
from ..models.sites import Sites
from ..utils.devices import take_at


class ValueEditor(Editor):
    """Its tensor has the site's shape or last axis. Before the site's shape it may have an axis of
    rows, and after that one of the selected tokens. An axis of length 1 serves all."""

    _is_plannable = True

    @property
    def _tensor(self) -> Tensor:
        raise NotImplementedError

    def _leading_shape(self, bound: EdgeState) -> tuple[int, ...]:
        """Its numbers of rows and of tokens, as far as it has them."""
        return tuple(self._tensor.shape[: -len(bound.known.shape(next(iter(bound.sites))))])

    def _check(self, sites: Sites, site: str) -> None:
        shape, given = sites.shape(site), tuple(self._tensor.shape)
        if given:
            sites.require_width(site)
        if given not in ((), shape[-1:]) and shape not in (given, given[1:], given[2:]):
            raise BridgelensError(
                f"the vector must be {list(shape)}, or one such per row, or per row and token."
            )

    def _rows(self, bound: EdgeState) -> list[int]:
        return [*super()._rows(bound), *self._leading_shape(bound)[:1]]

    def _marks(self, bound: EdgeState, state: State, seq: TokenSeq) -> Int[np.ndarray, " token"]:
        """Which of the values for single tokens each token takes."""
        count = (*self._leading_shape(bound), 1, 1)[1]
        if count == 1:
            return super()._marks(bound, state, seq)
        chosen = seq.selected(bound)
        for_all_rows = isinstance(at := self._positions(False), tuple) and isinstance(at[0], int)
        if len(chosen) > count or (for_all_rows and len(chosen) < count):
            raise BridgelensError(
                f"{self} has values for {count} tokens, but selects {len(chosen)} in row "
                f"{seq.row}. Give one for each, or narrow the positions (for instance to 'fed')."
            )
        marks = np.full(seq.stop, -1)
        marks[chosen[chosen < seq.stop]] = np.flatnonzero(chosen < seq.stop)
        return marks

    def _values(self, bound: EdgeState, effects: Effects, x: Activations) -> Tensor:
        """Its tensor, shaped to broadcast against `x`."""
        values = self._tensor
        if values.ndim == x.ndim:
            marks = effects.batch.marks[bound].clip(min=0)
            return take_at(values, np.arange(len(x))[:, None] * (len(values) > 1), marks)
        return values[:, None] if values.ndim == x.ndim - 1 else values
