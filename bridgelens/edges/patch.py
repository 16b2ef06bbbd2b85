"""Replacing activations with those of another agent, or of a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..engine.passes.agent_batch import TokenSeq
from ..engine.passes.effects import Activations, Effects, require_shape
from ..engine.state.edge import EdgeState
from ..engine.state.kv_cache import look_up, widen
from ..engine.state.selection import for_row, numbers
from ..engine.state.state import State
from ..errors import BridgelensError
from ..models.sites import Sites, by_key, no_key
from ..specs.fields import CHECKS, Check, Indices, Transform, check_name
from ..specs.positions import Positions, Span
from ..specs.transforms import run_transform
from ..utils.devices import index, send, take_at
from .replacing import PartEditor
from .stored import Stored, read_cache

Flags = Bool[np.ndarray, " token"]
Tokens = Int[np.ndarray, " token"]


def _agent_or_cache(name: str, value: Any) -> Any:
    saved = isinstance(value, tuple) and value and all(isinstance(v, Stored) for v in value)
    return value if saved or hasattr(value, "cache_dict") else check_name(name, value)


@dataclass(frozen=True, eq=False, repr=False)
class Patch(PartEditor):
    """Replaces the target's activation with the source's, or only its part in `subspace`.

    Args:
        source: An agent, or an `ActivationCache`.
        target: The agent to patch.
        site: Where to replace, with `*` for every layer.
        positions: The tokens to act on: numbers, "fed", "generated", a label or a `Span`.
            By default, all that come once the edge is in the context.
        source_positions: The n-th selected target token gets the n-th of these. By default, the
            same selection in the source.
        heads: The heads to replace, at a site that has heads. By default, all.
        subspace: Directions, `[width]` or `[rank, width]`, in whose span to replace.
        source_site: Where to read, if not at `site`.
        transform: First maps what is read, `[rows, position, ...]`. Several apply in order.

    Example:
        >>> ctx = bl.Context(model, bl.Graph(bl.Patch("B", "A", site, positions=-1)))
        >>> ctx.feed({"A": "Monday, Tuesday,", "B": "January, February,"})
        >>> model.decode(ctx.logits("A").argmax(-1).tolist())
        ' March'
    """

    source: Any
    target: str
    site: str
    _: KW_ONLY
    positions: Positions = None
    source_positions: Positions = None
    heads: Indices = None
    subspace: Float[Tensor, "rank width"] | None = None
    source_site: str | None = None
    transform: Transform | Sequence[Transform] | None = None

    _checks: ClassVar[Mapping[str, Check]] = {**CHECKS, "source": _agent_or_cache}
    _same_step = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if hasattr(self.source, "cache_dict"):
            self._set(source=read_cache(self.source, self.source_site or self.site))

    @property
    def _keeps(self) -> str | None:
        return self._source

    def _sites(self, sites: Sites, of_source: Sites) -> dict[str, str]:
        return sites.pair_sites(self.source_site or self.site, self.site, of_source)

    def _check(self, sites: Sites, site: str) -> None:
        self._check_part(sites, site)

    def _check_source(self, bound: EdgeState) -> None:
        super()._check_source(bound)
        for site, read in bound.sites.items():
            wanted = bound.known.shape(site)
            found = bound.known_to_source.shape(read)
            if self.transform is None and found != wanted:
                raise BridgelensError(
                    f"{read} is {list(found)} and {site} is {list(wanted)}. Give a transform."
                )
            if self._source is None:
                held = tuple(self._cached_site(read).values.shape[2:])
                fits = held[:1] == found[:1] and len(held) == 2 if by_key(read) else held == found
                if self.transform is None and not fits:
                    raise BridgelensError(
                        f"the cache's {read} is {list(held)}, so of another model."
                    )

    def _cached_site(self, site: str) -> Stored:
        for part in self.source:
            if part.site == site:
                return part
        raise BridgelensError(f"the cache has no {site}. Record it, or name the layers it has.")

    def _rows(self, bound: EdgeState) -> list[int]:
        return [*super()._rows(bound), 1 if self._source else len(self.source[0].values)]

    def _positions(self, of_source: bool) -> Positions:
        given = of_source and self.source_positions is not None
        return self.source_positions if given else self.positions

    def _reads_and_writes(self, source: str, target: str) -> tuple[str, str]:
        return source or "a cache", target

    def _marks(self, bound: EdgeState, state: State, seq: TokenSeq) -> Tokens:
        """The source token that each token takes."""
        chosen = seq.selected(bound)
        due = (chosen < seq.stop) & (chosen >= state.agents[self.target].lengths[seq.row])
        marks = np.full(seq.stop, -1)
        marks[chosen[due]] = self._donors(bound, state, seq.row, chosen, due)
        return marks

    def _donors(
        self, bound: EdgeState, state: State, row: int, chosen: Tokens, due: Flags
    ) -> Tokens:
        """The source token for each of a row's `chosen` tokens that is `due` in this pass."""
        given = self.source_positions is not None
        positions = self._positions(of_source=True)
        if not due.any() or positions is None:
            return chosen[due]
        if self._source is not None:
            history = state.agent(self._source).histories[row]
            offered = list(bound.select(history, row, of_source=True))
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

    def _edit(self, bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
        marks = effects.batch.marks[bound]
        rows, columns = np.nonzero(marks >= 0)
        wanted = marks[rows, columns]
        read = bound.sites[site]
        if self._source is None:
            new = self._cached_site(read).look_up(rows, wanted)
        else:
            new = look_up(bound.kept.get(read, ()), rows, wanted, no_key(read))
        if new is None and self._source == self.target:
            self._refuse(
                "an agent can take only from tokens of its earlier calls. Feed the same input to a "
                "second agent, and patch from that."
            )
        if new is None:
            self._refuse(
                f"the source has no {read} for some of positions {wanted.min()} to {wanted.max()}. "
                "Feed it under this graph, before the target or in the same call, or narrow the "
                "positions (for instance to 'fed')."
            )
        old, new = take_at(x, rows, columns), send(new, x.device)
        if self.transform is not None:
            cells = index(x, rows, np.arange(len(rows)) - np.searchsorted(rows, rows))
            grid = new.new_zeros(len(x), np.bincount(rows).max(), *new.shape[1:])
            mapped = run_transform(self.transform, grid.index_put(cells, new))
            shape = (*grid.shape[:2], *(grid if by_key(site) else x).shape[2:])
            new = require_shape(f"What the transform of {self} gave", mapped, shape).to(x)[cells]
        new = widen(new.to(x.dtype), old.shape[-1], no_key(site))
        return x.index_put(index(x, rows, columns), self._replace_part(old, new))

    def _refuse(self, reason: str) -> NoReturn:
        raise BridgelensError(f"{self}: {reason}")
