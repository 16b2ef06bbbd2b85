"""TransformerLens bridges: driving one that the user holds, and building one on shared weights."""

from __future__ import annotations

import copy
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ..errors import BridgelensError
from .backend import Backend, Callbacks, Running, only_reads, user_hooks
from .merged import show_merged_weights
from .sites import KINDS, UNEMBED, Sites, by_key, kind_of, layer_of, on_demand, site_name


class BridgeBackend(Backend):
    """A bridge computes attention itself, so that the user's hooks act on the real thing.

    It gets our keys from a stand-in cache, and our mask and link weights at `hook_attn_scores`.
    The callbacks must be the engine's `ForwardPass`, with one agent in it.
    """

    def __init__(self, bridge: Any) -> None:
        super().__init__()
        self.bridge = bridge
        self.module = bridge.original_model
        self._points = points = bridge.hook_dict
        cfg = bridge.cfg
        self.sites = Sites(
            layers=cfg.n_layers,
            width=cfg.d_model,
            heads=cfg.n_heads,
            key_heads=cfg.n_key_value_heads or cfg.n_heads,
            head_width=cfg.d_head,
            neurons=cfg.d_mlp,
            kinds=tuple(
                name
                for name, kind in KINDS.items()
                if not kind.absent or (site_name(name, 0) in points and "head" not in kind.at)
            ),
        )
        self.windows = [None] * self.sites.layers
        if absent := [n for n in self.sites.names if n not in points and kind_of(n) != "beta"]:
            raise BridgelensError(f"its bridge has no {absent[0]}")

    def reference(
        self, ids: Int[Tensor, "rows position"], **inputs: Tensor
    ) -> Float[Tensor, "rows position vocab"]:
        return self.module(input_ids=ids, use_cache=False, **inputs).logits.float()

    def _arguments(self, callbacks: Callbacks) -> dict[str, Any]:
        # A 4D mask passes through transformers untouched, and the bridge crops it to the keys.
        rows, length = callbacks.ids.shape
        mask = torch.zeros((), device=callbacks.ids.device).expand(rows, 1, length, 2**24)
        return {"past_key_values": _Memory(self), "use_cache": True, "attention_mask": mask}

    def _install(self) -> None:
        def around(point: str, hook: Any) -> None:
            """Edges act before the user's hooks, and recording follows them."""
            self._on_output(self._points[point], partial(_phase, "edit", hook), prepend=True)
            self._on_output(self._points[point], partial(_phase, "keep", hook))

        for name in filterfalse(on_demand, self.sites.names):
            kind, layer = kind_of(name), layer_of(name)
            if kind == "resid_pre":
                around(name, self._resid_pre_hook(layer))
            elif kind == "resid_mid":
                point = self._points[site_name("attn_out", layer)]
                self._on_output(point, partial(_phase, "edit", self._resid_mid_hook(layer)))
                self._on_output(self._points[name], partial(_phase, "keep", self._site_hook(name)))
            elif kind == "pattern":
                scores = self._points[name.replace("pattern", "attn_scores")]
                self._on_output(scores, partial(_add_bias, layer), prepend=True)
                around(name, partial(_pattern, layer))
            elif name == UNEMBED:
                around(name, self._site_hook(name))
                self._on_output(self._points[name], only_reads)
            elif kind != "beta":
                around(name, self._site_hook(name))

    def _demand(self, site: str) -> None:
        hook = partial(_scores, layer_of(site)) if by_key(site) else self._site_hook(site)
        self._on_output(self._points[site], hook)


class _Memory:
    """Stands in for a transformers cache."""

    def __init__(self, backend: BridgeBackend) -> None:
        self._update = backend._hook(partial(_all_keys, backend))

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: object) -> tuple[Tensor, Tensor]:
        return self._update(None, keys, values, layer)


def _all_keys(
    backend: BridgeBackend, running: Running, keys: Tensor, values: Tensor, layer: int
) -> tuple[Tensor, Tensor]:
    running.count_layer()
    reading = running.callbacks.view.read(layer, keys, values, backend.windows[layer])
    return torch.cat(reading.keys, dim=2), torch.cat(reading.values, dim=2)


def _add_bias(layer: int, running: Running, scores: Tensor) -> Tensor:
    return scores + running.callbacks.view.reading.bias.to(scores)


def _scores(layer: int, running: Running, scores: Tensor) -> Tensor:
    return running.callbacks.scores(layer, scores)


def _pattern(layer: int, running: Running, pattern: Tensor) -> Tensor:
    return running.callbacks.pattern(layer, pattern)


def _phase(phase: str, hook: Any, running: Running, x: Tensor) -> Tensor:
    with running.callbacks.only(phase):
        return hook(running, x)


def build_bridge(module: Any, tokenizer: Any, name: str) -> Any:
    """A bridge rewrites its model, so it gets a copy of the modules that shares their storage."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    shared: dict[int, Any] = {
        id(weight): nn.Parameter(weight.data, weight.requires_grad)
        for weight in module.parameters()
    }
    shared |= {id(hooks): type(hooks)() for hooks, _ in user_hooks(module)}
    # nnsight and our optimisations wrap the original modules' forward. A device map's must stay.
    wrappers = ("__nnsight__", "forward")
    for state in map(vars, module.modules()):
        shared |= {id(state[k]): None for k in wrappers if k in state and "_hf_hook" not in state}
    clone = copy.deepcopy(module, shared).eval()
    for part in clone.modules():
        for key in wrappers:
            if key in vars(part) and vars(part)[key] is None:
                delattr(part, key)
    show_merged_weights(clone)
    clone.config._attn_implementation = "eager"
    return build_bridge_from_module(
        clone,
        type(module).__name__,
        hf_config=clone.config,
        tokenizer=copy.deepcopy(tokenizer),
        model_name=name,
    )
