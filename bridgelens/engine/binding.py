"""An edge inside a context: checked against the model, with the state that it gathers there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..edges import Edge, Inject, Mask, Patch, Record, Splice, Steer, source_of, target_of
from ..errors import BridgelensError
from ..models.model import Model
from ..models.sites import EMBED, POS_EMBED, Sites, kind_of
from ..positions import Positions, row_counts
from .memory import History, Kept, PerRow, Segment, length
from .selection import first_input_end, select


@dataclass(frozen=True, eq=False)
class Bound:
    edge: Any
    sites: Mapping[str, str]
    """Each site at which the edge acts, with the site that it reads for it."""
    since: Mapping[str, int]
    """How many pieces each of its agents held when the edge entered."""
    kept: Mapping[str, tuple[Kept, ...]] = field(default_factory=dict)
    shift: PerRow | None = None
    """How far a placed `Splice` moves its source, before its offset."""
    moved: dict[Segment, Segment] = field(default_factory=dict)
    """A memo of the source's segments as moved."""
    spent: bool = False
    """Whether a `Rewrite` has run."""

    @property
    def target(self) -> str:
        return target_of(self.edge)

    @property
    def source(self) -> str | None:
        return source_of(self.edge)

    def broadcast(self, rows: int) -> Bound:
        kept = {site: tuple(k.broadcast(rows) for k in parts) for site, parts in self.kept.items()}
        shift = None if self.shift is None else self.shift.repeat(rows)
        return replace(self, kept=kept, shift=shift, moved={})

    def held(self, history: History) -> int:
        """How many of the source's tokens are a `Splice`'s fixed memory."""
        return length(history[: max(self.since[self.edge.source], 1)])

    def positions(self, of_source: bool) -> Positions:
        """What the edge selects in its source, or in its target."""
        edge = self.edge
        if isinstance(edge, Splice | Mask):
            return edge.span if of_source == isinstance(edge, Splice) else None
        if of_source and getattr(edge, "source_positions", None) is not None:
            return edge.source_positions
        return getattr(edge, "positions", None)

    def select(self, model: Model, history: History, row: int, of_source: bool) -> Sequence[int]:
        """The tokens of one row that the edge reads in its source, or acts on in its target."""
        edge = self.edge
        since = self.since[edge.source if of_source else self.target]
        end = first_input_end(history, since)
        scope: dict[str, Any] = {"since": since, "spans_in": ("fed",)}
        if isinstance(edge, Splice) and of_source:
            scope, end = {}, self.held(history)
            history = history if edge.live_weight else history[: max(since, 1)]
        elif isinstance(edge, Mask):
            scope = {}
        try:
            return select(self.positions(of_source), history, row, model._text, end=end, **scope)
        except BridgelensError as error:
            raise BridgelensError(f"{edge}: {error}") from None


def bind(edge: Edge, sites: Sites, since: Mapping[str, int]) -> Bound:
    try:
        acting = _sites(edge, sites)
        _check_range("layer", getattr(edge, "layers", None), sites.layers)
        if isinstance(edge, Splice | Mask):
            _check_range("head", edge.heads, sites.heads)
        for site in acting:
            _check_site(edge, site, sites)
    except BridgelensError as error:
        raise BridgelensError(f"{edge}: {error}") from None
    agents = filter(None, (source_of(edge), target_of(edge)))
    return Bound(edge, acting, {agent: since.get(agent, 0) for agent in agents})


def edge_rows(bound: Bound, sites: Sites) -> list[int]:
    """The number of rows of each value that the edge gives per row."""
    edge = bound.edge
    counts = [n for side in (True, False) for n in row_counts(bound.positions(side))]
    if isinstance(edge, Steer) and edge.vector.ndim > len(sites.shape(next(iter(bound.sites)))):
        counts.append(len(edge.vector))
    if isinstance(edge, Patch) and bound.source is None:
        counts.append(len(edge.source[0].values))
    return counts


def _sites(edge: Edge, sites: Sites) -> dict[str, str]:
    if isinstance(edge, Inject):
        reads, writes = sites.expand(edge.read), sites.expand(edge.write)
        if len(reads) not in (1, len(writes)):
            raise BridgelensError("it reads many layers but writes one. Use * in both or neither.")
        return dict(zip(writes, reads * (len(writes) // len(reads)), strict=True))
    if isinstance(edge, Record):
        names = [name for pattern in edge.sites for name in sites.expand(pattern)]
        # Without the positional part, a decomposition of the residual would not add up.
        names += [POS_EMBED] * (EMBED in names and sites.has_pos_embed)
    else:
        names = sites.expand(edge.site) if hasattr(edge, "site") else []
    return {name: name for name in names}


def _check_range(what: str, chosen: Any, count: int) -> None:
    if chosen and chosen[-1] >= count:
        raise BridgelensError(f"there is no {what} {chosen[-1]}. Choose from 0 to {count - 1}.")


def _check_site(edge: Edge, site: str, sites: Sites) -> None:
    shape = sites.shape(site)
    named = [edge.read, site] if isinstance(edge, Inject) else [site] * isinstance(edge, Steer)
    if "pattern" in map(kind_of, named):
        raise BridgelensError("a pattern has no fixed width to add to. Use Patch, Mask or Hook.")
    if isinstance(edge, Steer):
        given = tuple(edge.vector.shape)
        if shape not in (given, given[1:]) and given != shape[-1:]:
            raise BridgelensError(f"the vector must be {list(shape)}, or one such per row.")
    if isinstance(edge, Inject) and kind_of(edge.read) == "beta":
        raise BridgelensError("hook_beta is a share, not a state. Copy it with Patch.")
    if not isinstance(edge, Patch):
        return
    if edge.heads and not sites.head_count(site):
        raise BridgelensError(f"{site} has no heads. Patch hook_z, or leave heads out.")
    _check_range(f"head of {site} numbered", edge.heads, sites.head_count(site))
    if edge.subspace is not None and edge.subspace.shape[1] != shape[-1]:
        raise BridgelensError(f"the subspace must be [rank, width of {site}].")
    if source_of(edge) is None:
        found = next((tuple(s.values.shape[2:]) for s in edge.source if s.site == site), None)
        if found is None:
            raise BridgelensError(f"the cache has no {site}. Record it, or name the layers it has.")
        if len(found) != len(shape) or any(
            b not in (a, -1) for a, b in zip(found, shape, strict=True)
        ):
            raise BridgelensError(f"the cache's {site} is {list(found)}, so of another model.")
