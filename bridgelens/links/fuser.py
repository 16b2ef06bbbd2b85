"""A small fuser in the manner of Cache-to-Cache (Fu et al., ICLR 2026)."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, pad

from ..edges.rewrite import Memory
from ..errors import BridgelensError, integer
from ..model import Model
from ..models.assignment import alike

_OPEN = 2.0  # A gate's first log-odds.
# Adam moves every number alike. An MLP that moves as fast as the blend learns its cards by heart.
_CHANGE, _BLEND = 0.005, 20.0


class Fuser(nn.Module):
    """A `Rewrite`'s function that adds to each of the target's entries what an MLP makes of both.

    Entries are paired by their place. Each layer has an MLP for keys and one for values, whose
    output is weighted by a sigmoid for each token and head, and a gate that is open or shut.
    Between models that are alike, each head also moves straight toward the source's entry.

    Args:
        first: `[layer, keys or values, input, hidden]`.
        second: `[layer, keys or values, hidden, output]`: the change, then each head's weight.
        gates: Each layer's log-odds of being open. Training draws the gate from them.
        models: The source and the target that it fits.
        blend: `[layer, keys or values, head]`: how far each moves toward the source's entry.

    Example:
        >>> edge = bl.Rewrite("B", "A", bl.Fuser.blank(model, model))  # Then use bl.train.
    """

    def __init__(
        self,
        first: Float[Tensor, "layer 2 input hidden"],
        second: Float[Tensor, "layer 2 hidden output"],
        gates: Float[Tensor, " layer"],
        models: tuple[str, str],
        blend: Float[Tensor, "layer 2 head"] | None = None,
    ) -> None:
        super().__init__()
        # A slice of one tensor would get a whole tensor's gradient, in every layer and row.
        self.first, self.second = (nn.ParameterList(x.clone() for x in w) for w in (first, second))
        self.gates, self.trained_for = nn.Parameter(gates), models
        self.blend = None if blend is None else nn.Parameter(blend)
        self.eval()

    def __repr__(self) -> str:
        return f"<Fuser from {' to '.join(self.trained_for)}>"

    def _fields(self) -> dict[str, Any]:
        weights = {name: torch.stack([*getattr(self, name)]) for name in ("first", "second")}
        return {**weights, "gates": self.gates, "models": self.trained_for, "blend": self.blend}

    @classmethod
    def blank(cls, source: Model, target: Model, hidden: int = 128) -> Fuser:
        """A fuser that changes nothing yet.

        Args:
            source: The model whose KV cache is read.
            target: The model whose KV cache is changed.
            hidden: The width of the MLPs.
        """
        if not (isinstance(source, Model) and isinstance(target, Model)):
            raise BridgelensError("Fuser.blank takes two models from bl.load.")
        layers = [model._backend.sites.common_layer() for model in (source, target)]
        theirs, own = (layer.key_heads * layer.key_width for layer in layers)
        heads, generator = layers[1].key_heads, torch.Generator().manual_seed(0)
        shape, hidden = (target.n_layers, 2), integer("hidden", hidden, least=1)
        first = torch.randn(*shape, own + theirs, hidden, generator=generator)
        second = torch.zeros(*shape, hidden, own + heads)
        gates, models = torch.full(shape[:1], _OPEN), (source.identity, target.identity)
        blend = torch.zeros(*shape, heads) if alike(source, target) else None
        return cls(first / (own + theirs) ** 0.5, second, gates, models, blend).to(target.device)

    def forward(self, own: Memory, other: Memory, layer: int) -> tuple[Tensor, Tensor]:
        """The target's new keys and values.

        Args:
            own: Its keys and values in one layer and row.
            other: The source's. What lies past the end of the target's is not read.
            layer: The target's layer.
        """
        odds = self.gates[layer]
        if self.training:  # A Gumbel sigmoid, whose gradient passes straight through the threshold.
            odds = odds + torch.rand_like(odds).logit(1e-6)
        gate = (odds > 0) + odds.sigmoid() - odds.sigmoid().detach()
        fused = []
        for part, (x, y) in enumerate(zip(own, other, strict=True)):
            first, second = self.first[layer][part], self.second[layer][part]
            _, heads, length, d = x.shape
            flat = [z[0, :, :length].transpose(0, 1).flatten(1).to(first) for z in (x, y)]
            missing = (0, 0, 0, length - len(flat[1]))
            normed = [layer_norm(z, z.shape[1:]) for z in flat]
            hidden = gelu(torch.cat([normed[0], pad(normed[1], missing)], 1) @ first)
            change, weight = (hidden @ second).split([heads * d, heads], 1)
            size = flat[0].square().mean(1, keepdim=True).sqrt()
            change = (size * change).view(length, heads, d)
            if self.blend is not None:
                apart = pad(flat[1] - flat[0][: len(flat[1])], missing).view_as(change)
                change = _CHANGE * change + _BLEND * self.blend[layer, part, :, None] * apart
            change = gate * weight.sigmoid()[..., None] * change
            fused.append(x + change.transpose(0, 1).to(x))
        return fused[0], fused[1]
