"""The driver for transformers models: hooks at the sites, and our function as their attention."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from ..errors import BridgelensError
from .anatomy import Block, dissect
from .driver import (
    RUNNING,
    Driver,
    Running,
    Scoring,
    only_reads,
    setting,
    user_hooks,
)
from .shortcuts import faster_products, lean_mlp, linear_layers, replaced
from .sites import EMBED, POS_EMBED, UNEMBED, site_name

Port = Callable[[Running, Tensor], Tensor]


class NativeDriver(Driver):
    def __init__(self, module: Any, ids: Int[Tensor, "1 position"]) -> None:
        super().__init__()
        self.module = module
        self._config = module.config.get_text_config()
        self._anatomy = anatomy = dissect(module, ids)
        self.sites = anatomy.sites
        self.windows = [None] * self.sites.layers
        self._layers = {block.attention: layer for layer, block in enumerate(anatomy.blocks)}
        self._linears = linear_layers(module)
        self._mlps = {
            block.mlp: lean_mlp(block.mlp, last=block is anatomy.blocks[-1])
            for block in anatomy.blocks
            if block.mlp is not None
        }
        self._z = [site_name("z", layer) for layer in range(self.sites.layers)]

        self._outputs: list[tuple[nn.Module, Port]] = [
            (module.get_input_embeddings(), self._port(EMBED))
        ]
        if anatomy.pos_embed is not None:
            self._outputs.append((anatomy.pos_embed, self._port(POS_EMBED)))
        for layer, block in enumerate(anatomy.blocks):
            self._outputs += self._block_ports(layer, block)
        self._inputs = [
            (block.module, partial(self._enter, layer, self._resid_pre_port(layer)))
            for layer, block in enumerate(anatomy.blocks)
        ]
        for port in (self._port(UNEMBED), only_reads):
            self._inputs.append((module.get_output_embeddings(), partial(_first, port)))

    def reference(
        self, ids: Int[Tensor, "rows position"], **inputs: Tensor
    ) -> Float[Tensor, "rows position vocab"]:
        with setting(self._config, "_attn_implementation_internal", "eager"):
            return self.module(input_ids=ids, use_cache=False, **inputs).logits.float()

    def _install(self, stack: ExitStack) -> None:
        self.plain = bool(user_hooks(self.module))
        stack.enter_context(setting(self._config, "_attn_implementation_internal", "bridgelens"))
        if not self.plain:
            stack.enter_context(replaced(self._mlps | faster_products(self._linears)))
        for module, port in self._outputs:
            self._on_output(stack, module, port)
        for module, enter in self._inputs:
            hook = self._hook(enter)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _block_ports(self, layer: int, block: Block) -> list[tuple[nn.Module, Port]]:
        def port(kind: str) -> Port:
            return self._port(site_name(kind, layer))

        ports = [
            (module, partial(self._fused, [*map(port, kind)]) if kind == "qkv" else port(kind))
            for kind, module in block.projections.items()
        ]
        ports.append((block.attn_out, port("attn_out")))
        if self.sites.has_mid:
            ports.append((block.attn_out, self._resid_mid_port(layer)))
        return [*ports, (block.mlp_out, port("mlp_out")), (block.module, port("resid_post"))]

    def _fused(self, ports: list[Port], running: Running, x: Tensor) -> Tensor:
        sites = self.sites
        if self._anatomy.by_head:
            parts = x.unflatten(-1, (sites.heads, -1)).chunk(3, dim=-1)
        else:
            heads = (sites.heads, sites.key_heads, sites.key_heads)
            parts = x.split([count * sites.head_width for count in heads], dim=-1)
        edited = [port(running, part) for port, part in zip(ports, parts, strict=True)]
        if all(new is old for new, old in zip(edited, parts, strict=True)):
            return x
        return torch.cat(edited, dim=-1).reshape(x.shape)

    def _enter(
        self,
        layer: int,
        port: Port,
        running: Running,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Starts a block, on the tokens that the tap wants from this layer on."""
        picked = None
        if regrouped := running.tap.regroup(layer):
            picked, running.origins = regrouped
        if (origins := running.origins) is not None:
            kwargs = dict(kwargs)
            if isinstance(rotation := kwargs.get("position_embeddings"), tuple):
                kwargs["position_embeddings"] = tuple(x[origins.to(x.device)] for x in rotation)
            if (positions := kwargs.get("position_ids")) is not None:
                kwargs["position_ids"] = positions[origins.to(positions.device)]

        def start(running: Running, x: Tensor) -> Tensor:
            return port(running, x if picked is None else x[picked.to(x.device)])

        return _first(start, running, args, kwargs)


def _first(
    port: Port, running: Running, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (port(running, args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": port(running, kwargs["hidden_states"])}


def _attention(
    module: nn.Module,
    query: Float[Tensor, "batch head length d"],
    key: Float[Tensor, "batch key_head length d"],
    value: Float[Tensor, "batch key_head length d"],
    mask: object,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch length head d"], None]:
    running = RUNNING.get()
    driver = running and running.driver
    if running is None or not isinstance(driver, NativeDriver) or module not in driver._layers:
        raise BridgelensError(
            "The model was called directly while a bridgelens call was using it. "
            "Call it before or after, or use another Context."
        )
    layer = driver._layers[module]
    running.count_layer()
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, options.get("softcap"), options.get("s_aux"))
    window = driver.windows[layer]
    z = running.tap.site(driver._z[layer], running.tap.attend(layer, q, k, v, scoring, window))
    return z.unflatten(0, (len(query), -1)), None


AttentionInterface.register("bridgelens", _attention)
