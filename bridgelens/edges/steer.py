"""Adding a vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from jaxtyping import Float
from torch import Tensor

from ..engine.passes.effects import Activations, Effects, by_row
from ..engine.state.edge import EdgeState
from ..specs.frozen import whole
from ..specs.positions import Positions
from .given import ValueEditor


@dataclass(frozen=True, eq=False, repr=False)
class Steer(ValueEditor):
    """Adds `gain * vector` at a site.

    Args:
        target: The agent to steer.
        site: Where to add, with `*` for every layer.
        vector: Of the site's shape, or `[rows, ...]`, or `[rows, position, ...]` with one for each
            selected token.
        gain: The factor on the vector, or one for each row.
        positions: The tokens to act on: numbers, "fed", "generated", a label or a `Span`.
            By default, all that come once the edge is in the context.

    Example:
        >>> vector = bl.steering_vector(model, ["January, February,"], ["Monday, Tuesday,"], site)
        >>> ctx = bl.Context(model, bl.Graph(bl.Steer("A", site, vector, positions=-1)))
        >>> ctx.feed({"A": "Monday, Tuesday,"})
        >>> ctx.generate("A", max_tokens=1)["A"].text
        [' March']
    """

    target: str
    site: str
    vector: Float[Tensor, "*rows width"]
    _: KW_ONLY
    gain: float | Float[Tensor, "*rows"] | Sequence[float] = 1.0
    positions: Positions = None

    @property
    def _tensor(self) -> Tensor:
        return whole(self.vector)

    def _edit(self, bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
        return effects.where_marked(
            bound, x + (by_row(self.gain, x) * self._values(bound, effects, x)).to(x), x
        )
