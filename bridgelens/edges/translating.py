"""A KV cache as another model, or a transform, has it."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.passes.effects import require_shape
from ..engine.state.edge import EdgeState
from ..engine.state.kv_cache import PerRow, Segment
from ..errors import BridgelensError
from ..models.loaded import Loaded
from ..specs.transforms import move_fitted, steps
from ..utils.devices import index, send

Entries = Float[Tensor, "token layer key_head d"]


def unrotate(model: Loaded, segment: Segment) -> tuple[Entries, Entries]:
    """The keys and values of a segment's tokens, row after row, in float32."""
    model._backend.sites.common_layer()
    device, rows = model.device, segment.rows
    floats = [keys.float() for keys in segment.keys]
    cells = tuple(send(at, device) for at in np.nonzero(segment.index[rows] >= 0))

    def entries(layers: Sequence[Tensor]) -> Entries:
        return torch.stack([x.to(device).transpose(1, 2)[cells].float() for x in layers], dim=1)

    keys = model._rotation.rotate(floats, send(-segment.position[rows], device))
    return entries(keys), entries(segment.values)


def translate(bound: EdgeState, segment: Segment, shift: PerRow) -> Segment:
    """Through a link's transform, and rotated by the target's rule to its place there."""
    target, places = bound.model, segment.index[segment.rows]
    if shift.any():
        target._rotation.require_movable()
    keys, values = (x.to(target.device) for x in unrotate(bound.source_model, segment))
    rows = np.arange(len(segment.index))[segment.rows][np.nonzero(places >= 0)[0]]
    where = {"index": send(places[places >= 0], target.device), "row": send(rows, target.device)}
    for step in steps(bound.edge.transform):
        move_fitted(step, target.device)
        if hasattr(step, "_require_rows"):
            step._require_rows(len(segment.index))
        found = step(keys, values, **{name: where[name] for name in further_arguments(step)})
        if not (isinstance(found, tuple | list) and len(found) == 2):
            raise BridgelensError("A Splice's transform must return keys and values, as a pair.")
        keys, values = found
    layer, cells = target._backend.sites.common_layer(), index(keys, *np.nonzero(places >= 0))

    def layers(name: str, x: Entries) -> Sequence[Tensor]:
        shape = (len(cells[0]), target.n_layers, layer.key_heads, layer.key_width)
        x = require_shape(f"The {name} from the transform of {bound.edge}", x, shape)
        grid = x.new_zeros(*places.shape, *shape[1:]).index_put(cells, x)
        return grid.permute(2, 0, 3, 1, 4).unbind()

    position = segment.position + shift[:, None]
    turned = target._rotation.rotate(
        layers("keys", keys), send(position[segment.rows], keys.device)
    )
    held = replace(segment, keys=turned, values=layers("values", values), position=position)
    return to_model(held, target)


def to_model(segment: Segment, model: Loaded) -> Segment:
    """In the model's dtype, with each layer's part on the device that runs the layer."""
    keys, values = (
        tuple(
            x.to(device, model.dtype).contiguous()
            for x, device in zip(layers, model._layer_devices, strict=True)
        )
        for layers in (segment.keys, segment.values)
    )
    return replace(segment, keys=keys, values=values)


def further_arguments(step: Any) -> list[str]:
    """Refuses a transform that cannot take keys and values."""
    try:
        signature = inspect.signature(getattr(step, "forward", step))
        more = {name: None for name in ("index", "row") if name in signature.parameters}
        signature.bind(None, None, **more)
    except (TypeError, ValueError):
        raise BridgelensError(
            "its transform must take (keys, values), as a bl.Translator does, and not one state."
        ) from None
    return list(more)
