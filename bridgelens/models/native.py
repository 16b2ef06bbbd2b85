"""The backend for transformers models, which hooks their sites and replaces their token mixers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from ..errors import BridgelensError
from .backend import RUNNING, Backend, Callbacks, Finished, Running, Scoring, only_reads
from .cpu_optimisations import fused_norms, lean_mlp, replace_forwards
from .model_map import ModelMap
from .module_map import device_of, layer_stack
from .places import VIEW, Place
from .products import faster_products, linear_layers
from .recurrent import RecurrentMixer
from .restoring import add_hook, restoring, set_attribute, set_item
from .sites import site_name
from .watch import Side

Hooked = tuple[nn.Module, Side, Callable[..., Any]]

_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_NOT_ATTENTION = ("linear", "mamba", "conv", "hybrid", "moe", "mlp")
_PLANS = 64


class NativeBackend(Backend):
    """With an `obstacle`, the model keeps its own attention, and reads all text in each pass."""

    def __init__(self, module: Any, ids: Int[Tensor, "1 position"], obstacle: str = "") -> None:
        super().__init__()
        self.module, self.recomputes = module, bool(obstacle)
        # A layer that was copied has a config of its own.
        parts = (getattr(part, "config", None) for part in layer_stack(module).modules())
        configs = {id(one): one for one in (module.config.get_text_config(), *parts)}.values()
        self._configs = [one for one in configs if hasattr(one, "_attn_implementation_internal")]
        if obstacle:
            self._map = found = ModelMap(module, ids, [], obstacle)
        else:
            self._map = found = self._map_replaceable(ids)
        self.sites, self.mixers = found.sites, found.mixers
        self.after_embed, self.rereads_ids = found.after_embed, found.rereads_ids
        self.windows = [None] * self.sites.layers
        self._linears = linear_layers(module)
        last = self.sites.layers - 1
        mlps = {mlp: lean_mlp(mlp, last=layer == last) for mlp, layer in found.mlps.items()}
        self._forwards = mlps | fused_norms(module)
        self._plans: dict[frozenset[str], list[Hooked]] = {}

    def _map_replaceable(self, ids: Int[Tensor, "1 position"]) -> ModelMap:
        """Refuses a model whose attention takes more than queries, keys and values."""
        kinds = getattr(self._configs[0], "layer_types", None) or ()
        for layer, kind in enumerate(kinds):
            if kind not in _PLAIN_LAYERS and not kind.startswith(_NOT_ATTENTION):
                raise BridgelensError(f"layer {layer} ({kind}) chooses or merges its keys")
        own = "its layers mix tokens by code of their own, outside transformers' interfaces"
        try:
            found = ModelMap(self.module, ids, self._configs)
        except (AttributeError, TypeError) as error:
            raise BridgelensError(own) from error
        if not (found.sites.attending or found.mixers):
            raise BridgelensError(own)
        for name, option in found.options.items():
            if isinstance(option, Tensor) and name not in ("s_aux", "position_ids"):
                raise BridgelensError(f"its attention also takes {name}")
        takes = inspect.signature(type(self.module).forward).parameters
        if found.sites.attending and "position_ids" not in takes:
            raise BridgelensError("it cannot be told the positions of its tokens")
        return found

    @restoring
    def reference(
        self, ids: Int[Tensor, "rows position"], **inputs: Any
    ) -> Float[Tensor, "rows position vocab"]:
        if not self.recomputes:
            self._use_attention("eager")
        return self.module(input_ids=ids, **{"use_cache": False} | inputs).logits.float()

    def _use_attention(self, implementation: str) -> None:
        for config in self._configs:
            set_attribute(config, "_attn_implementation_internal", implementation)

    def _install(self) -> None:
        self.plain = bool(self.user_hooks) or self.recomputes
        self._devices = {block: device_of(block) for block in self._map.stack}
        if not self.recomputes:
            self._use_attention("bridgelens")
        if not self.plain:
            replace_forwards(self._forwards)
        if not self.user_hooks:
            replace_forwards(faster_products(self._linears))
        # This check reads the ids, which would wait for a GPU and cannot be compiled.
        check = "warn_if_padding_and_no_attention_mask"
        set_item(vars(self.module.base_model), check, lambda *_: None)
        # Llama 4 scales a query by its place in the pass. Within our context limit the scale is 1.
        for attention in self._map.attention:
            if getattr(attention, "attn_temperature_tuning", False):
                set_attribute(attention, "attn_temperature_tuning", False)

    def _prepare(self, callbacks: Callbacks) -> None:
        for layer, mixer in self.mixers.items():
            set_attribute(mixer, "forward", mixer.module.forward)
            set_item(vars(mixer.module), "forward", partial(_recur, layer, mixer))
        for block in self._map.stack if callbacks.joining else ():
            add_hook(block, self._hook(_give_positions), before=True, with_kwargs=True)
        if (plan := self._plans.get(callbacks.sites)) is None:
            if len(self._plans) >= _PLANS:
                self._plans.clear()
            plan = self._plans[callbacks.sites] = self._plan(callbacks.sites)
        for module, side, hook in plan:
            add_hook(module, hook, before=side == "input", with_kwargs=side == "input")
        if callbacks.depth is None:
            narrow = self._hook(partial(_on_input, only_reads))
            add_hook(self._map.unembed, narrow, before=True, with_kwargs=True)
        else:
            stack, depth = self._map.stack, callbacks.depth
            last = stack[depth] if depth < len(stack) else self._map.unembed
            add_hook(last, self._hook(_finish), before=True)

    def _plan(self, sites: frozenset[str]) -> list[Hooked]:
        """One hook for each module and side that some of these sites lie at, or need."""
        groups: dict[tuple[nn.Module, Side], list[Place]] = {}
        places = [place for name, place in self._map.places.items() if name in sites]
        for place in {place.through: place for place in places}.values():
            groups.setdefault((place.module, place.side), []).append(place)
        needed = {place.needs for place in places if place.needs}
        plan: list[Hooked] = []
        for at in {*groups, *needed}:
            here = sorted(groups.get(at, ()), key=lambda place: place.rank)
            visit = partial(self._visit, at, _steps(here), at in needed)
            plan.append(
                (*at, self._hook(partial(_on_input if at[1] == "input" else _on_output, visit)))
            )
        return plan

    def _visit(
        self,
        at: tuple[nn.Module, Side],
        steps: Sequence[tuple[Place, str]],
        is_needed: bool,
        running: Running,
        x: Any,
    ) -> Any:
        """Passes a module's input, or all that it returns, through the sites there."""
        if at[1] == "input" and at[0] in self._devices:
            x = x.to(self._devices[at[0]])  # accelerate would move it only after the site.
        callbacks = running.callbacks
        for place, phase in steps:
            visit = partial(callbacks.site, phase=phase) if phase else callbacks.site
            other = running.seen.get(place.needs)
            if isinstance(x, tuple | list) and not place.takes_tuple:
                x = _with_first(x, place.through(visit, x[0], other))
            else:
                x = place.through(visit, x, other)
        if is_needed:
            running.seen[at] = x[0] if isinstance(x, tuple | list) else x
        return x


def _with_first(output: Any, first: Tensor) -> Any:
    return getattr(output, "_make", type(output))([first, *output[1:]])


def _steps(places: Sequence[Place]) -> list[tuple[Place, str]]:
    """Where several names show one tensor, the edits at all of them come before any recording."""
    views = [place for place in places if place.rank == VIEW]
    phases = ("edit", "keep") if views[1:] else ("",)
    return [
        *((place, "") for place in places if place.rank < VIEW),
        *((place, phase) for phase in phases for place in views),
        *((place, "") for place in places if place.rank > VIEW),
    ]


def _on_input(
    visit: Callable[[Running, Any], Any], running: Running, args: tuple[Any, ...], kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (visit(running, args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": visit(running, kwargs["hidden_states"])}


def _on_output(
    visit: Callable[[Running, Any], Any], running: Running, _: object, output: Any
) -> Any:
    return visit(running, output)


def _finish(running: Running, _: object) -> None:
    raise Finished


def _give_positions(running: Running, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives a block the positions of any tokens that have joined the pass."""
    if (origins := running.callbacks.origins) is not None:
        kwargs = dict(kwargs)
        for name in ("position_embeddings", "position_ids"):
            if isinstance(given := kwargs.get(name), tuple):
                kwargs[name] = tuple(x[origins.to(x.device)] for x in given)
            elif given is not None:
                kwargs[name] = given[origins.to(given.device)]
    return args, kwargs


def _current() -> Running:
    if (running := RUNNING.get()) is None:
        raise BridgelensError(
            "The model was called directly while a bridgelens call was using it. "
            "Call it before or after, or use another Context."
        )
    return running


def _recur(
    layer: int, mixer: RecurrentMixer, hidden_states: Tensor, *_: object, **__: object
) -> Any:
    (running := _current()).count_layer()
    y = running.callbacks.recur(layer, hidden_states.flatten(0, 1), mixer)
    y = y.unflatten(0, hidden_states.shape[:2])
    return y if mixer.rest is None else (y, *mixer.rest)


def _attention(
    module: nn.Module,
    query: Float[Tensor, "batch head length d"],
    key: Float[Tensor, "batch key_head length d"],
    value: Float[Tensor, "batch key_head length d"],
    attention_mask: object,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch length head d"], None]:
    running = _current()
    backend, callbacks = running.backend, running.callbacks
    assert isinstance(backend, NativeBackend)
    layer = backend._map.attention[module]
    running.count_layer()
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, options.get("softcap"), options.get("s_aux"))
    if callbacks.is_step:
        return callbacks.attend(layer, query, key, value, scoring, None), None
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    if callbacks.demanded:
        q, k = (
            callbacks.site(name, x) if name in callbacks.sites else x
            for name, x in ((site_name("rot_q", layer), q), (site_name("rot_k", layer), k))
        )
    z = callbacks.attend(layer, q, k, v, scoring, backend.windows[layer])
    return z.unflatten(0, (len(query), -1)).contiguous(), None


AttentionInterface.register("bridgelens", _attention)
