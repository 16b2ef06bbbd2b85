"""Puts the maps of a model's blocks together, and adds the sites outside them and the modules'."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from ..errors import BridgelensError
from . import places
from .block_map import BlockMap, Finder
from .module_map import layer_stack
from .places import Place
from .recurrent import RecurrentMixer, find_mixer
from .sites import IN_ATTENTION, Layer, Shape, Sites, in_order, site_name
from .watch import Side, Watch, key

_SIDES: tuple[Side, ...] = ("input", "output")


class ModelMap:
    """Where each site of a model is hooked, and which modules mix tokens.

    Args:
        model: A transformers model.
        ids: A few tokens to watch it on.
        configs: The configs that choose its attention. With none, it keeps its own attention and
            its own recurrent layers, and `obstacle` says why.
        obstacle: As in `Sites`.
    """

    def __init__(
        self, model: Any, ids: Int[Tensor, "1 position"], configs: list[Any], obstacle: str = ""
    ) -> None:
        self._watch = watch = Watch(model, ids, configs)
        self.stack, config = list(layer_stack(model)), model.config.get_text_config()
        if not all(block in watch.calls for block in self.stack):
            raise BridgelensError("its layers do not each run once in a pass")
        self.unembed, self._embed = model.get_output_embeddings(), model.get_input_embeddings()
        self.mixers: dict[int, RecurrentMixer] = {}
        for layer, block in enumerate(self.stack if configs else ()):
            if mixer := find_mixer(watch, block, config):
                self.mixers[layer] = mixer
        self._blocks = [
            BlockMap(watch, n, block, self.mixers[n].module if n in self.mixers else None, config)
            for n, block in enumerate(self.stack)
        ]
        self.after_embed: Callable[[Tensor], Tensor]
        """What lies between the embedding table and hook_embed: a factor, a norm or nothing."""
        self.places = self._ends(model)
        for mapped in self._blocks:
            self.places |= mapped.places
        entry = self.places[site_name("in", 0)]
        by_layer = tuple(map(self._describe, range(len(self.stack))))
        named = self._site_shapes(by_layer, has_rotary=hasattr(model.get_decoder(), "rotary_emb"))
        self.sites = Sites(entry.shape[-1], by_layer, named, *self._modules(model), obstacle)
        tables = (c for c in watch.calls.values() if isinstance(c.module, nn.Embedding))
        self.rereads_ids = any(
            key(call.input) == key(watch.ids) and call.module not in self._embed.modules()
            for call in tables
        )
        """Whether another table than the embedding looks tokens up, as in Gemma 4."""
        self.options = {
            name: x for heard in watch.attention.values() for name, x in heard.options.items()
        }
        """What the model gives to attention besides queries, keys and values."""
        self.attention = {
            b.attention: b.layer for b in self._blocks if b.attention in watch.attention
        }
        self.mlps = {block.mlp: block.layer for block in self._blocks if block.mlp}
        del self._watch, self._blocks

    def _ends(self, model: Any) -> dict[str, Place]:
        found, calls = Finder(self._watch), self._watch.calls
        if self._embed not in calls or not found.view("unembed", self.unembed, "input"):
            raise BridgelensError("it does not embed and unembed each token once")
        tokens, start = calls[self._embed].output, calls[self.stack[0]].input
        assert tokens is not None
        scales = [x for x in vars(model.get_decoder()).values() if type(x) is float and x != 0]
        scale = next((x for x in scales if key(tokens * x) == key(start)), 1.0)
        self.after_embed = partial(torch.mul, scale)
        found.scaled_view("embed", self._embed, scale)
        for call in (call for call in calls.values() if call.is_simple):
            if key(call.input) == key(tokens) != key(call.output) == key(start):
                self.after_embed = call.module.forward
                found.view("embed", call.module, "output")
        for module, call in calls.items():
            added = call.output if isinstance(module, nn.Embedding) else None
            if (
                added is not None
                and added.shape == tokens.shape
                and key(tokens + added) == key(start)
            ):
                found.view("pos_embed", module, "output")
        read = key(calls[self.unembed].input)
        found.norm("ln_final", next((c for c in calls.values() if key(c.output) == read), None))
        return found.places

    def _describe(self, layer: int) -> Layer:
        block, heard = self._blocks[layer], self._watch.attention
        described = replace(block.description, is_recurrent=layer in self.mixers)
        if block.attention not in heard:
            return described
        keys = [key(heard[b.attention].k) if b.attention in heard else None for b in self._blocks]
        return replace(described, keys_from=keys.index(keys[layer]))

    def _site_shapes(self, by_layer: tuple[Layer, ...], has_rotary: bool) -> dict[str, Shape]:
        shapes = {name: place.shape for name, place in self.places.items()}
        for n, layer in enumerate(by_layer):
            if layer.keys_from is not None:
                for kind in IN_ATTENTION:
                    shapes[site_name(kind, n)] = (
                        (layer.heads,) if kind == "beta" else (layer.heads, -1)
                    )
                if has_rotary and site_name("q", n) in shapes:
                    shapes[site_name("rot_q", n)] = layer.heads, layer.key_width
                # An edit there would not reach the later layers that share these keys.
                is_shared = [other.keys_from for other in by_layer].count(n) > 1
                if has_rotary and site_name("k", n) in shapes and not is_shared:
                    shapes[site_name("rot_k", n)] = layer.key_heads, layer.key_width
        return {name: shapes[name] for name in in_order(len(by_layer)) if name in shapes}

    def _modules(self, model: Any) -> tuple[dict[str, tuple[Shape, int]], dict[str, str]]:
        """The modules' inputs and outputs that are sites, and why the others are not."""
        layers, watch, ended = {}, self._watch, 0
        for module in watch.calls:  # A module's call ends before that of the block around it.
            layers[module] = ended
            ended += module in self.stack
        within = {part: n for n, mixer in self.mixers.items() for part in mixer.module.modules()}
        found, refused = {}, {}
        for path, module in model.named_modules():
            for side in _SIDES:
                name, layout = f"{path}.{side}", watch.layout(module, side)
                if module in within and module is not self.mixers[within[module]].module:
                    refused[name] = (
                        "it lies inside a recurrent mixer. Use that one's input or output"
                    )
                elif module is self.unembed and side == "output":
                    refused[name] = "logits are computed only where they are read. Use ctx.logits"
                elif layout is None or re.search(r"experts?\.(expert_)?\d", path):
                    refused[name] = (
                        "it does not have one vector of numbers for each token of a pass"
                    )
                elif (
                    side == "output"
                    and watch.calls[module].is_router
                    and not watch.calls[module].is_unary
                ):
                    refused[name] = (
                        "an edit there could not change the indices that it also returns"
                    )
                else:
                    found[name] = layout[1], layers[module]
                    self.places[name] = self._place(name, module, side, *layout)
        return found, refused

    def _place(self, name: str, module: nn.Module, side: Side, axes: Shape, shape: Shape) -> Place:
        through = places.view(name, shape, axes)
        if side == "output" and self._watch.calls[module].is_router:
            through = places.router_output(through, module)
            return Place(module, side, shape, through, places.INSIDE, (module, "input"), True)
        return Place(module, side, shape, through)
