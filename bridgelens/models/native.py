"""The driver for transformers models: hooks at the sites, and our function as their attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from ..errors import BridgelensError
from .anatomy import dissect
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
from .sites import KINDS, kind_of, layer_of, site_name

Port = Callable[[Running, Tensor], Tensor]


class NativeDriver(Driver):
    def __init__(self, module: Any, ids: Int[Tensor, "1 position"]) -> None:
        super().__init__()
        self.module = module
        self._anatomy = anatomy = dissect(module, ids)
        self.sites = anatomy.sites
        self.windows = [None] * self.sites.layers
        layers = anatomy.layers
        self._layers = {parts["attention"]: layer for layer, parts in enumerate(layers)}
        # A layer that was copied has a config of its own.
        configs = [
            module.config.get_text_config(),
            *(getattr(a, "config", None) for a in self._layers),
        ]
        self._configs = list({id(config): config for config in configs if config}.values())
        self._linears = linear_layers(module)
        self._mlps = {
            parts["mlp"]: lean_mlp(parts["mlp"], last=parts is layers[-1])
            for parts in layers
            if "mlp" in parts
        }
        self._z = [site_name("z", layer) for layer in range(self.sites.layers)]

        self._inputs: list[tuple[nn.Module, Callable[..., Any]]] = []
        self._outputs: list[tuple[nn.Module, Port]] = []
        for site in self.sites.names:
            self._add(site)
        self._inputs.append((layers[0]["unembed"], partial(_first, only_reads)))

    def _add(self, site: str) -> None:
        """Puts a site's port where the table of sites says."""
        kind, layer = KINDS[kind_of(site)], layer_of(site)
        parts = self._anatomy.layers[layer]
        module = parts[kind.part]
        if (kind.part, kind.at) == ("block", "input"):
            self._inputs.append((module, partial(self._enter, layer, self._resid_pre_port(layer))))
        elif kind.at == "input":
            self._inputs.append((module, partial(_first, self._port(site))))
        elif kind.at == "sum":
            self._outputs.append((module, self._resid_mid_port(layer)))
        elif module is parts["q"] is parts["k"]:
            self._outputs.append((module, partial(self._fused, kind.part, self._port(site))))
        elif kind.at == "output":
            self._outputs.append((module, self._port(site)))

    def reference(
        self, ids: Int[Tensor, "rows position"], **inputs: Tensor
    ) -> Float[Tensor, "rows position vocab"]:
        with self._attending("eager"):
            return self.module(input_ids=ids, use_cache=False, **inputs).logits.float()

    @contextmanager
    def _attending(self, implementation: str) -> Iterator[None]:
        with ExitStack() as stack:
            for config in self._configs:
                stack.enter_context(
                    setting(config, "_attn_implementation_internal", implementation)
                )
            yield

    def _install(self, stack: ExitStack) -> None:
        self.plain = bool(user_hooks(self.module))
        stack.enter_context(self._attending("bridgelens"))
        if not self.plain:
            stack.enter_context(replaced(self._mlps | faster_products(self._linears)))
        for module, port in self._outputs:
            self._on_output(stack, module, port)
        for module, enter in self._inputs:
            hook = self._hook(enter)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _fused(self, part: str, port: Port, running: Running, x: Tensor) -> Tensor:
        """Passes q, k or v through its port, where one projection puts out all three."""
        sites, which = self.sites, "qkv".index(part)
        if self._anatomy.by_head:
            parts = x.unflatten(-1, (sites.heads, -1)).chunk(3, dim=-1)
        else:
            heads = (sites.heads, sites.key_heads, sites.key_heads)
            parts = x.split([count * sites.head_width for count in heads], dim=-1)
        edited = port(running, parts[which])
        if edited is parts[which]:
            return x
        return torch.cat([*parts[:which], edited, *parts[which + 1 :]], dim=-1).reshape(x.shape)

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
