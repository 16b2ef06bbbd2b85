"""Finds what `bl.train` may change in an edge, which is never a model's own parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..errors import BridgelensError
from ..models.loaded import LOADED_MODULES
from ..models.snapshot import storage_address
from ..specs.frozen import Value


class Trainable:
    def __init__(self) -> None:
        self._model_modules = {part for root in LOADED_MODULES for part in root.modules()}
        self._model_weights = {x for root in LOADED_MODULES for x in root.parameters()}
        self._model_storage = set(filter(None, map(storage_address, self._model_weights)))

    def tensors(self, value: object) -> list[Tensor]:
        """The tensors in an edge or a field that are to be trained, or computed from such."""
        parts = _parts(value)
        held = (x for part in parts for x in (part.parameters() if _is_module(part) else [part]))
        return [x for x in held if self.leaves(x)]

    def modules(self, value: object) -> list[nn.Module]:
        """The modules to put into training mode during a step."""
        trained = [part for part in _parts(value) if _is_module(part) and self.tensors(part)]
        return [
            part for root in trained for part in root.modules() if part not in self._model_modules
        ]

    def leaves(self, x: Tensor) -> list[Tensor]:
        """The user's own tensors from which `x` is computed."""
        found = [x] if x.is_leaf and x.requires_grad else []
        nodes: list[Any] = [] if x.is_leaf else [x.grad_fn]
        seen = set(nodes)
        for node in nodes:
            if hasattr(node, "variable"):
                found.append(node.variable)
            for before, _ in node.next_functions:
                if before and before not in seen:
                    seen.add(before)
                    nodes.append(before)
        found = [leaf for leaf in found if leaf not in self._model_weights]
        if any(storage_address(leaf) in self._model_storage for leaf in found):
            raise BridgelensError(
                "A tensor to be trained shares its memory with a model's weights, so training it "
                "would change the model. Make it with .detach().clone().requires_grad_()."
            )
        return found


def _is_module(part: object) -> bool:
    return isinstance(part, nn.Module)


def _parts(value: object) -> Iterator[Any]:
    """The tensors and modules within a value."""
    if isinstance(value, Tensor | nn.Module):
        yield value
    elif isinstance(value, Value | tuple):
        for part in value._fields().values() if isinstance(value, Value) else value:
            yield from _parts(part)
