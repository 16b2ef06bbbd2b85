"""Replacing the states of recurrent layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

from ..engine.state.edge import EdgeState, Rewriter
from ..engine.state.kv_cache import Agent, new_prefix_ids
from ..errors import BridgelensError
from ..models.assignment import alike
from ..specs.fields import CHECKS, Check, Indices
from ..specs.frozen import as_list, held_tensor


@dataclass(frozen=True, eq=False, repr=False)
class PatchState(Rewriter):
    """Gives the target the recurrent and convolution states of the source, once both have some.

    Each of the target's states becomes `(1 - weight) * own + weight * source's`. Its keys and
    values stay as they are. It is for models with recurrent layers, such as Qwen3.5 and Mamba.

    Args:
        source: The agent whose states are read.
        target: The agent whose states are replaced.
        layers: The recurrent layers to replace. By default, all.
        weight: The share of the source's state.

    Example:
        >>> graph = bl.Graph(bl.PatchState("B", "A"))  # For a model with recurrent layers.
        >>> model.refusal(*graph) is None  # GPT-2 has none.
        False
    """

    source: str
    target: str
    _: KW_ONLY
    layers: Indices = None
    weight: float | Float[Tensor, ""] = 1.0

    _checks: ClassVar[Mapping[str, Check]] = {
        **CHECKS,
        "weight": lambda name, value: held_tensor(name, value, 0),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source == self.target:
            raise BridgelensError(f"PatchState joins two agents, but both are {self.source!r}.")

    def _check_source(self, bound: EdgeState) -> None:
        sites = bound.model._backend.sites
        if not sites.recurrent:
            because = f", because {sites.obstacle}" if sites.obstacle else ". Use Splice or Rewrite"
            raise BridgelensError(f"bridgelens holds no recurrent state of this model{because}.")
        if other := [layer for layer in as_list(self.layers) or () if layer not in sites.recurrent]:
            raise BridgelensError(
                f"layer {other[0]} has no recurrent state. Choose among {sites.recurrent}."
            )
        if not alike(bound.source_model, bound.model):
            raise BridgelensError("its two agents run on models that are built differently.")

    def _rewrite(self, bound: EdgeState, target: Agent, source: Agent) -> Agent:
        def mix(own: Tensor, other: Tensor) -> Tensor:
            weight = self._on(own.device).weight
            return ((1 - weight) * own.float() + weight * other.to(own.device).float()).to(
                own.dtype
            )

        states = dict(target.states)
        for layer in as_list(self.layers) or states:
            states[layer] = {k: mix(x, source.states[layer][k]) for k, x in states[layer].items()}
        prefix_id = new_prefix_ids(len(target.lengths))
        return replace(target, states=states, replay=None, prefix_id=prefix_id)
