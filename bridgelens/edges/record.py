"""Keeping activations."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from ..engine.state.edge import Recorder
from ..errors import BridgelensError
from ..models.sites import EMBED, POS_EMBED, Sites
from ..specs.fields import check_name
from ..specs.positions import Positions


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Record(Recorder):
    """Keeps an agent's activations, after the edits at each site, for `Context.cache`.

    Args:
        agent: The agent to record.
        sites: The sites, with `*` for every layer.
        positions: The tokens to keep: numbers, "fed", "generated", a label or a `Span`.
            By default, all that come once the edge is in the context.

    Example:
        >>> ctx = bl.Context(model, bl.Graph(bl.Record("A", "blocks.*.hook_resid_post")))
        >>> ctx.feed({"A": "Monday, Tuesday,"})
        >>> len(ctx.cache("A"))
        12
    """

    agent: str
    sites: tuple[str, ...]
    _: KW_ONLY
    positions: Positions = None

    def __init__(self, agent: str, *sites: str, positions: Positions = None) -> None:
        if not sites:
            raise BridgelensError("Record needs a site, such as 'blocks.*.hook_resid_post'.")
        sites = tuple(check_name("Each of Record's sites", site) for site in sites)
        self._set(agent=agent, sites=sites, positions=positions)
        self.__post_init__()

    @classmethod
    def _from_fields(cls, **parts: Any) -> Self:
        return cls(parts.pop("agent"), *parts.pop("sites"), **parts)

    @property
    def _target(self) -> str:
        return self.agent

    _keeps = _target

    def _sites(self, sites: Sites, of_source: Sites) -> dict[str, str]:
        names = [name for pattern in self.sites for name in sites.expand(pattern)]
        # Without the positional part, a decomposition of the residual would not add up.
        if EMBED in names and POS_EMBED in sites.names:
            names.append(POS_EMBED)
        return {name: name for name in names}

    def _reads_and_writes(self, source: str, target: str) -> tuple[str, str]:
        return target, ""
