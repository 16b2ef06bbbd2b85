"""Adding a vector."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from jaxtyping import Float
from torch import Tensor

from ..devices import sent
from ..engine.passes.effects import Activations, Editor, Effects
from ..engine.state.edge import Bound
from ..errors import BridgelensError
from ..models.sites import Sites
from ..positions import Positions


@dataclass(frozen=True, eq=False, repr=False)
class Steer(Editor):
    """Adds `gain * vector` at a site.

    Args:
        target: The agent to steer.
        site: Where to add, with `*` for every layer.
        vector: Of the site's shape. With one more dimension in front, it is one for each row.
        gain: The factor on the vector.
        positions: The tokens to act on: numbers, "fed", "generated", a label or a `Span`.
            By default, all that come once the edge is in the context.
    """

    target: str
    site: str
    vector: Float[Tensor, "*rows width"]
    _: KW_ONLY
    gain: float = 1.0
    positions: Positions = None

    def _check(self, sites: Sites, site: str) -> None:
        sites.require_width(site)
        shape, given = sites.shape(site), tuple(self.vector.shape)
        if shape not in (given, given[1:]) and given != shape[-1:]:
            raise BridgelensError(f"the vector must be {list(shape)}, or one such per row.")

    def _rows(self, bound: Bound, sites: Sites) -> list[int]:
        per_row = self.vector.ndim > len(sites.shape(next(iter(bound.sites))))
        return [*super()._rows(bound, sites), len(self.vector) if per_row else 1]

    def _edit(self, bound: Bound, effects: Effects, site: str, x: Activations) -> Activations:
        vector = sent(self.gain * self.vector, x.device)
        vector = vector[:, None] if vector.ndim == x.ndim - 1 else vector
        return (x + vector.to(x)).where(effects.valid(x, effects.lane.marks[bound] >= 0), x)
