"""Each other library's fastest way to read and edit activations, behind one interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from jaxtyping import Float, Int
from nnsight import NNsight
from torch import Tensor

from .setup import Setup

Ids = Int[Tensor, "rows position"]


@dataclass(frozen=True)
class Edit:
    """A change to a block's output, or to its heads' outputs, which then lie side by side."""

    layer: int
    change: Callable[[Tensor], Tensor]
    site: Literal["hook_resid_post", "attn.hook_z"] = "hook_resid_post"


class Peer(Protocol):
    """None of them keeps a KV cache."""

    def logits(self, ids: Ids, edit: Edit | None = None, keep: int = 1) -> Tensor:
        """The logits of the last `keep` tokens, or with 0 of all."""

    def read(self, ids: Ids, layers: Sequence[int]) -> list[Float[Tensor, "rows position width"]]:
        """The outputs of these blocks. No later block runs."""

    def patterns(self, ids: Ids) -> list[Float[Tensor, "rows head query key"]]: ...


def peers(setup: Setup) -> dict[str, Peer]:
    # nnsight changes a model for good, so it gets one of its own.
    stock, other = (each.stock.requires_grad_(False) for each in (setup, replace(setup)))
    return {"stock": _Stock(stock), "TransformerLens": _Lens(setup), "nnsight": _Traced(other)}


class _Stock:
    """The transformers model, with PyTorch's own hooks."""

    def __init__(self, model: Any) -> None:
        self._model, self._blocks = model, model.get_decoder().layers

    def logits(self, ids: Ids, edit: Edit | None = None, keep: int = 1) -> Tensor:
        with ExitStack() as hooks:
            if edit and edit.site == "attn.hook_z":
                register = self._blocks[edit.layer].self_attn.o_proj.register_forward_pre_hook
                hooks.enter_context(register(lambda _, given: edit.change(given[0])))
            elif edit:
                register = self._blocks[edit.layer].register_forward_hook
                hooks.enter_context(register(lambda _, __, x: edit.change(x)))
            return self._model(ids, logits_to_keep=keep, use_cache=False).logits

    def read(self, ids: Ids, layers: Sequence[int]) -> list[Tensor]:
        found: list[Tensor] = []

        def keep(_: Any, __: Any, x: Tensor) -> None:
            found.append(x)
            if len(found) == len(layers):
                raise StopIteration

        with ExitStack() as hooks, suppress(StopIteration):
            for layer in layers:
                hooks.enter_context(self._blocks[layer].register_forward_hook(keep))
            self._model(ids, use_cache=False)
        return found

    def patterns(self, ids: Ids) -> list[Tensor]:
        with _eager(self._model):
            decoder = self._model.get_decoder()
            return list(decoder(ids, use_cache=False, output_attentions=True).attentions)


class _Lens:
    def __init__(self, setup: Setup) -> None:
        self._bridge, self._layers = setup.model.bridge(), range(setup.model.n_layers)

    def logits(self, ids: Ids, edit: Edit | None = None, keep: int = 1) -> Tensor:
        def changed(x: Tensor, hook: Any) -> Tensor:
            return edit.change(x.flatten(2)).view_as(x) if edit else x

        hooks = [(f"blocks.{edit.layer}.{edit.site}", changed)] if edit else []
        return self._bridge.run_with_hooks(
            ids, fwd_hooks=hooks, logits_to_keep=keep, use_cache=False
        )

    def read(self, ids: Ids, layers: Sequence[int], site: str = "hook_resid_post") -> list[Tensor]:
        names = [f"blocks.{layer}.{site}" for layer in layers]
        options = {"stop_at_layer": layers[-1] + 1, "logits_to_keep": 1, "use_cache": False}
        cache = self._bridge.run_with_cache(ids, names_filter=names, **options)[1]
        return [cache[name] for name in names]

    def patterns(self, ids: Ids) -> list[Tensor]:
        return self.read(ids, self._layers, "attn.hook_pattern")


class _Traced:
    def __init__(self, model: Any) -> None:
        self._model, self._envoy = model, NNsight(model)
        self._blocks = self._envoy.model.layers

    def logits(self, ids: Ids, edit: Edit | None = None, keep: int = 1) -> Tensor:
        with self._envoy.trace(ids, logits_to_keep=keep, use_cache=False):
            if edit and edit.site == "attn.hook_z":
                projection = self._blocks[edit.layer].self_attn.o_proj
                projection.input = edit.change(projection.input)
            elif edit:
                self._blocks[edit.layer].output = edit.change(self._blocks[edit.layer].output)
            found = self._envoy.output.logits.save()
        return found  # noqa: RET504  A trace cannot be left by `return`.

    def read(self, ids: Ids, layers: Sequence[int], patterns: bool = False) -> list[Tensor]:
        found = []
        with self._envoy.trace(ids, use_cache=False) as tracer:
            for layer in layers:
                block = self._blocks[layer]
                found.append((block.self_attn.output[1] if patterns else block.output).save())
            tracer.stop()
        return found

    def patterns(self, ids: Ids) -> list[Tensor]:
        with _eager(self._model):
            return self.read(ids, range(len(self._blocks)), patterns=True)


def _eager(model: Any) -> ExitStack:
    """Only the eager implementation of attention computes its patterns."""
    undo = ExitStack()
    undo.callback(model.set_attn_implementation, model.config._attn_implementation)
    model.set_attn_implementation("eager")
    return undo
