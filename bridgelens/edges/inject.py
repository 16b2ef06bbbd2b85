"""Sends one agent's hidden state to another at every decoding step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from ..engine.passes.effects import Activations, Editor, Effects, by_row, require_shape
from ..engine.state.edge import EdgeState
from ..engine.state.kv_cache import Agent, Kept, look_up
from ..errors import BridgelensError
from ..models.sites import Sites, kind_of, layer_of, site_name
from ..specs.fields import Transform
from ..specs.transforms import run_transform
from ..utils.devices import send


@dataclass(frozen=True, eq=False, repr=False)
class Inject(Editor):
    """Adds the source's state at `read`, from one step earlier, to the target at `write`.

    Args:
        source: The agent that sends.
        target: The agent that receives.
        read: The source's site, with `*` for every layer.
        write: The target's site, with `*` for every layer.
        gain: The factor on the message, or one for each row.
        transform: First maps the messages, `[rows, position, ...]`. Several apply in order.

    Example:
        >>> ctx = bl.Context(model, bl.Graph(bl.Inject("B", "A", read=site, write=site, gain=0.1)))
        >>> ctx.feed({"A": "Monday, Tuesday,", "B": "One, two, three,"})
        >>> ctx.generate("A", "B", max_tokens=3)["B"].text
        [' four, five']
    """

    source: str
    target: str
    _: KW_ONLY
    read: str
    write: str
    gain: float | Float[Tensor, "*rows"] | Sequence[float] = 1.0
    transform: Transform | Sequence[Transform] | None = None

    _is_plannable = True

    @property
    def _live(self) -> bool:
        return True

    @property
    def _keeps(self) -> str:
        return self.source

    def _sites(self, sites: Sites, of_source: Sites) -> dict[str, str]:
        return sites.pair_sites(self.read, self.write, of_source)

    def _check(self, sites: Sites, site: str) -> None:
        sites.require_width(self.read)
        sites.require_width(site)
        if kind_of(self.read) == "beta":
            raise BridgelensError("hook_beta is a share, not a state. Copy it with Patch.")

    def _catch_up(self, bound: EdgeState, source: Agent) -> EdgeState:
        """Of all that the source holds, only its last token is still to be sent."""
        if not source.last:
            return bound
        rows, kept = np.arange(len(source.lengths)), {}
        for site in bound.sites.values():
            below = (
                site_name("resid_post", layer_of(site) - 1) if kind_of(site) == "resid_pre" else ""
            )
            if (last := source.last.get(site, source.last.get(below))) is None:
                raise BridgelensError(
                    f"{self}: no edge named {site} when the source processed its last token, so it "
                    "has no first message. Feed or generate that token under this edge, or under a "
                    "Record of that site."
                )
            kept[site] = (Kept(rows, source.lengths - 1, last, rows * 0),)
        return replace(bound, kept=kept)

    def _listed_tokens(self, chosen: Sequence[int], count: int, of_source: bool) -> Sequence[int]:
        return range(max((chosen[0] if chosen else count) - 1, 0), count) if of_source else chosen

    def _edit(self, bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
        state = effects.state
        if not state.ready(self.source):
            return x
        clock = state.starts[self.source][:, None] + effects.batch.step
        index = np.minimum(clock, state.agents[self.source].lengths[:, None]) - 1
        rows = np.arange(state.rows).repeat(index.shape[1])
        found = look_up(bound.kept[bound.sites[site]], rows, index.ravel())
        assert found is not None
        message = run_transform(self.transform, send(found, x.device).unflatten(0, index.shape))
        require_shape(f"The message from {self.source!r} to {self.target!r}", message, x.shape)
        return x + (by_row(self.gain, x) * message).to(x)
