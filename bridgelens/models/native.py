"""The backend for transformers models, which hooks their sites and replaces their attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from ..errors import BridgelensError
from .backend import RUNNING, Backend, Running, Scoring, only_reads
from .by_head import affine, head_results
from .cpu_optimisations import faster_products, lean_mlp, linear_layers, replace_forwards
from .module_map import Parts, device_of, map_modules
from .restoring import add_hook, restoring, set_attribute
from .sites import KINDS, kind_of, layer_of, on_demand

SiteHook = Callable[[Running, Tensor], Tensor]
Placed = tuple[nn.Module, str, Callable[..., Any]]
"""A module, the side of it, and the function to hook there."""


class NativeBackend(Backend):
    def __init__(self, module: Any, ids: Int[Tensor, "1 position"]) -> None:
        super().__init__()
        self.module = module
        self._module_map = module_map = map_modules(module, ids)
        self.sites = module_map.sites
        self.windows = [None] * self.sites.layers
        layers = module_map.layers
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
        self._site_hooks = [self._find(site) for site in self.sites.names if not on_demand(site)]
        self._site_hooks.append((layers[0]["unembed"], "input", partial(_first, only_reads)))

    def _find(self, site: str) -> Placed:
        """A site's hook, and where the table of sites puts it."""
        kind, layer = KINDS[kind_of(site)], layer_of(site)
        parts = self._module_map.layers[layer]
        module, hook = parts[kind.part], self._site_hook(site)
        match kind.at:
            case "input" if kind.part == "block":
                return module, "input", partial(self._enter, layer, self._resid_pre_hook(layer))
            case "input":
                return module, "input", partial(_first, hook)
            case "sum":
                return module, "output", self._resid_mid_hook(layer)
            case "head outputs":
                return module, "both", partial(self._results, site, module)
            case "head inputs":
                hook = partial(self._head_inputs, site, parts, kind.part)
        if module is parts["q"] and self._module_map.packing:
            hook = partial(self._fused, kind.part, hook)
        return module, kind.at, hook

    @restoring
    def reference(
        self, ids: Int[Tensor, "rows position"], **inputs: Tensor
    ) -> Float[Tensor, "rows position vocab"]:
        self._use_attention("eager")
        return self.module(input_ids=ids, use_cache=False, **inputs).logits.float()

    def _use_attention(self, implementation: str) -> None:
        for config in self._configs:
            set_attribute(config, "_attn_implementation_internal", implementation)

    def _install(self) -> None:
        self.plain = bool(self.user_hooks)
        self._devices = [device_of(parts["block"]) for parts in self._module_map.layers]
        self._use_attention("bridgelens")
        if not self.plain:
            replace_forwards(self._mlps | faster_products(self._linears))
        for placed in self._site_hooks:
            self._put(*placed)

    def _demand(self, site: str) -> None:
        self._put(*self._find(site))

    def _put(self, module: nn.Module, side: str, fn: Callable[..., Any]) -> None:
        if side == "input":
            add_hook(module, self._hook(fn), before=True, with_kwargs=True)
        elif side == "both":
            add_hook(module, self._hook(fn))
        elif side != "attention":
            self._on_output(module, fn, prepend=side == "head inputs")

    def _unpacked(self, x: Float[Tensor, "... fused"]) -> Sequence[Tensor]:
        """What the query projection puts out, in parts: q, then k and v or an output gate."""
        sites, packing = self.sites, self._module_map.packing
        if packing == "blocks":
            heads = (sites.heads, sites.key_heads, sites.key_heads)
            return x.split([count * sites.head_width for count in heads], dim=-1)
        return x.unflatten(-1, (sites.heads, -1)).split(sites.head_width, dim=-1)

    def _fused(self, part: str, hook: SiteHook, running: Running, x: Tensor) -> Tensor:
        """Passes q, k or v through its hook, where its projection puts out other things too."""
        parts, which = self._unpacked(x), "qkv".index(part)
        edited = hook(running, parts[which])
        if edited is parts[which]:
            return x
        return torch.cat([*parts[:which], edited, *parts[which + 1 :]], dim=-1).reshape(x.shape)

    def _head_inputs(
        self, site: str, parts: Parts, part: str, running: Running, x: Tensor
    ) -> Tensor:
        """Gives each head a copy of the block's input, and projects again if they are edited."""
        assert running.resid_pre is not None
        heads, width = self.sites.shape(site)
        copies = running.resid_pre.reshape(-1, 1, width).expand(-1, heads, -1)
        edited = running.callbacks.site(site, copies)
        if edited is copies:
            return x
        normed = parts["norm"].forward(edited).to(x.device)
        matrix, bias = affine(parts[part], normed)
        if parts[part] is parts["q"] and self._module_map.packing:
            matrix, bias = (self._unpacked(whole)["qkv".index(part)] for whole in (matrix, bias))
        by_head = torch.einsum("thw,whd->thd", normed, matrix.reshape(width, heads, -1))
        return (by_head + bias.reshape(heads, -1)).reshape(x.shape)

    def _results(
        self, site: str, module: nn.Module, running: Running, args: tuple[Tensor], x: Tensor
    ) -> Tensor:
        results = head_results(module, args[0], self.sites.heads)
        edited = running.callbacks.site(site, results)
        return x if edited is results else x + (edited - results).sum(dim=1).view(x.shape)

    def _enter(
        self,
        layer: int,
        hook: SiteHook,
        running: Running,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Starts a block, and gives their positions to any tokens that have joined the pass."""
        if (origins := running.callbacks.origins) is not None:
            kwargs = dict(kwargs)
            if isinstance(rotation := kwargs.get("position_embeddings"), tuple):
                kwargs["position_embeddings"] = tuple(x[origins.to(x.device)] for x in rotation)
            if (positions := kwargs.get("position_ids")) is not None:
                kwargs["position_ids"] = positions[origins.to(positions.device)]

        def start(running: Running, x: Tensor) -> Tensor:
            # accelerate would move the input only after this hook, and so after the site.
            return hook(running, x.to(self._devices[layer]))

        return _first(start, running, args, kwargs)


def _first(
    hook: SiteHook, running: Running, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (hook(running, args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": hook(running, kwargs["hidden_states"])}


def _attention(
    module: nn.Module,
    query: Float[Tensor, "batch head length d"],
    key: Float[Tensor, "batch key_head length d"],
    value: Float[Tensor, "batch key_head length d"],
    attention_mask: object,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch length head d"], None]:
    running = RUNNING.get()
    backend = running and running.backend
    if running is None or not isinstance(backend, NativeBackend) or module not in backend._layers:
        raise BridgelensError(
            "The model was called directly while a bridgelens call was using it. "
            "Call it before or after, or use another Context."
        )
    layer = backend._layers[module]
    running.count_layer()
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, options.get("softcap"), options.get("s_aux"))
    window = backend.windows[layer]
    z = running.callbacks.attend(layer, q, k, v, scoring, window)
    return z.unflatten(0, (len(query), -1)).contiguous(), None


AttentionInterface.register("bridgelens", _attention)
