"""Setting activations to a constant."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from jaxtyping import Float
from torch import Tensor

from ..engine.passes.effects import Activations, Effects
from ..engine.state.edge import EdgeState
from ..errors import BridgelensError
from ..models.sites import Sites
from ..specs.fields import Indices
from ..specs.frozen import as_list, whole
from ..specs.positions import Positions
from .given import ValueEditor
from .replacing import PartEditor


@dataclass(frozen=True, eq=False, repr=False)
class Ablate(ValueEditor, PartEditor):
    """Sets an activation to `to`: all of it, some units or heads, or its part in a subspace.

    Args:
        target: The agent to ablate in.
        site: Where, with `*` for every layer.
        to: A number, or a tensor such as a mean, shaped like a `Steer`'s vector.
        units: Indices on the site's last axis, such as neurons. By default, all.
        heads: The heads, at a site that has heads. By default, all.
        subspace: Directions, `[width]` or `[rank, width]`, in whose span to set it.
        positions: The tokens to act on: numbers, "fed", "generated", a label or a `Span`.
            By default, all that come once the edge is in the context.

    Example:
        >>> ctx = fed.fork(bl.Graph(bl.Ablate("A", "blocks.9.attn.hook_z", heads=[6, 9])))
        >>> z = ctx.read("A", " Wednesday", "blocks.9.attn.hook_z")["blocks.9.attn.hook_z"]
        >>> float(z[:, :, 6].abs().max())
        0.0
    """

    target: str
    site: str
    _: KW_ONLY
    to: float | Float[Tensor, "*rows width"] = 0.0
    units: Indices = None
    heads: Indices = None
    subspace: Float[Tensor, "rank width"] | None = None
    positions: Positions = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.units and self.subspace is not None:
            raise BridgelensError("Ablate takes units or a subspace, not both. Use two edges.")

    @property
    def _tensor(self) -> Tensor:
        return whole(self.to)

    def _check(self, sites: Sites, site: str) -> None:
        super()._check(sites, site)
        self._check_part(sites, site)

    def _edit(self, bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
        if self.units and min(as_list(self.units)) >= x.shape[-1]:
            raise BridgelensError(
                f"{self}: these tokens have only {x.shape[-1]} keys. Select later positions."
            )
        if isinstance(self.to, float):
            values = x.new_full(x.shape, self.to)
        else:
            values = self._values(bound, effects, x).to(x).expand_as(x)
        new = self._replace_part(x.flatten(0, 1), values.flatten(0, 1)).view(x.shape)
        return effects.where_marked(bound, new, x)
