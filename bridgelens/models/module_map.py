"""Finds the modules behind each site by watching one forward pass, not by the model's family."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..errors import BridgelensError
from .restoring import add_hook, restoring
from .sites import KINDS, Sites

Parts = dict[str, nn.Module]
"""A layer's modules and the model's own, by the names that the table of sites uses.

"attn_out" and "mlp_out" give what is added to the residual, after any norm. "q", "k" and "v" may
be one module, and "norm" comes before them. "o" and "down" are the last projections of attention
and of the MLP. "mlp" is there if it is a plain function of one tensor.
"""


@dataclass(frozen=True)
class ModuleMap:
    sites: Sites
    layers: list[Parts]
    packing: Literal["blocks", "by head"] | None
    """If the query projection also puts out k and v, or a gate: whether all queries come first, or
    each head's parts lie together."""


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    input: Tensor | None
    output: Tensor | None
    simple: bool
    """Whether it took one tensor and gave one."""


_SEPARATE = {"q": "q_proj", "k": "k_proj", "v": "v_proj"}
FUSED: dict[str, Any] = {"c_attn": "blocks", "qkv_proj": "blocks", "query_key_value": "by head"}
_PLAIN = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_OBSTACLES = {
    "num_kv_shared_layers": "its later layers share the keys and values of earlier ones",
    "hidden_size_per_layer_input": "it adds per-layer embeddings besides attention and an MLP",
    "attn_temperature_tuning": "it scales queries by their place in a pass, not their position",
}


def map_modules(model: Any, ids: Tensor) -> ModuleMap:
    config = model.config.get_text_config()
    decoder = model.get_decoder()
    layers = layer_stack(model)
    calls = _watch(model, ids, [part for layer in layers for part in layer.modules()])
    embed = model.get_input_embeddings()
    tables = [m for m in decoder.children() if isinstance(m, nn.Embedding) and m is not embed]
    ends = {"embed": embed, "unembed": model.get_output_embeddings()}
    if tables:
        ends["pos_embed"] = tables[0]
    blocks = [ends | _block(layer, calls) for layer in layers]
    if _is_sequential(blocks[0], calls):
        blocks = [block | {"before_mlp": block["attn_out"]} for block in blocks]

    inputs = {call.module: call.input for call in calls if call.input is not None}
    neurons = {inputs[block["down"]].shape[-1] if "down" in block else 0 for block in blocks}
    if len(neurons) > 1:
        blocks = [{k: b[k] for k in b.keys() - {"activation", "down"}} for b in blocks]

    heads = config.num_attention_heads
    sites = Sites(
        layers=len(blocks),
        width=config.hidden_size,
        heads=heads,
        key_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_width=getattr(config, "head_dim", None) or config.hidden_size // heads,
        neurons=max(neurons),
        kinds=tuple(name for name, kind in KINDS.items() if all(kind.part in b for b in blocks)),
    )
    packing = next((FUSED[name] for name in FUSED if hasattr(blocks[0]["attention"], name)), None)
    return ModuleMap(
        sites, blocks, "by head" if _has_gated_queries(blocks[0], calls, sites) else packing
    )


def _has_gated_queries(block: Parts, calls: list[_Call], sites: Sites) -> bool:
    """Whether each head's query is followed by its output gate, as a later input shows."""
    inside = _calls_in(block["attention"], calls)
    output = next(call.output for call in inside if call.module is block["q"])
    if output is None or output.shape[-1] != 2 * sites.heads * sites.head_width:
        return False
    queries = output.unflatten(-1, (sites.heads, 2, -1))[..., 0, :]
    return any(call.input is not None and torch.equal(call.input, queries) for call in inside)


def layer_stack(model: Any) -> nn.ModuleList:
    depth = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise BridgelensError(f"it has no single stack of the {depth} layers that its config states")


def device_of(module: nn.Module) -> torch.device:
    """Where a module runs. An offloaded weight has no device, but accelerate's hook names one."""
    if not (weight := next(module.parameters())).is_meta:
        return weight.device
    hooks = (getattr(part, "_hf_hook", None) for part in module.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((device for device in devices if device is not None), "meta"))


def require_plain_layers(config: Any) -> None:
    """Refuses what a config alone shows to be out of reach, before any weight is fetched."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    recurrent = [kind for kind in kinds if kind.startswith(("linear", "mamba", "conv", "hybrid"))]
    varying = " and ".join(sorted(getattr(config, "per_layer_attributes", None) or ()))
    found = [obstacle for name, obstacle in _OBSTACLES.items() if vars(config).get(name)]
    if choosy := sorted({*kinds} - {*recurrent, *_PLAIN}):
        found.append(f"its {choosy[0]} layers choose or merge the keys that they read")
    if varying:
        found.append(f"its layers differ in {varying}, and a site needs one shape in all of them")
    if recurrent:
        found.append(
            f"{len(recurrent)} of its {len(kinds)} layers ({recurrent[0].replace('_', ' ')}) hold "
            "a recurrent state, and have no attention with keys and values to link"
        )
    if found:
        raise BridgelensError("; ".join(found))


@restoring
def _watch(model: nn.Module, ids: Tensor, modules: list[nn.Module]) -> list[_Call]:
    calls = []

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        given = args[0] if args else kwargs.get("hidden_states")
        simple = len(args) == 1 and not kwargs and isinstance(output, Tensor)
        output = output[0] if isinstance(output, tuple) else output
        calls.append(_Call(module, given, output, simple))

    for module in modules:
        add_hook(module, note, with_kwargs=True)
    model(input_ids=ids, use_cache=False)
    return calls


def _calls_in(layer: nn.Module, calls: list[_Call]) -> list[_Call]:
    children = set(layer.children())
    return [c for c in calls if c.module in children and not isinstance(c.module, nn.Dropout)]


def _block(layer: nn.Module, calls: list[_Call]) -> Parts:
    inside = _calls_in(layer, calls)
    parts = {"block": layer, "mlp_out": inside[-1].module}
    for call in inside:
        if call.simple and call.module is getattr(layer, "mlp", None):
            parts["mlp"] = call.module
    for call in inside:
        if projections := _projections(call.module):
            last = call
            for later in inside:
                if later.input is last.output:
                    last = later
            parts["norm"] = next(
                (c.module for c in inside if c.output is call.input), nn.Identity()
            )
            parts["o"] = _calls_in(call.module, calls)[-1].module
            parts |= _neurons(_calls_in(getattr(layer, "mlp", layer), calls))
            return parts | projections | {"attention": call.module, "attn_out": last.module}
    raise BridgelensError(
        f"a {type(layer).__name__} has no attention with query, key and value projections"
    )


def _neurons(inside: list[_Call]) -> Parts:
    """An MLP's function without weights, if it is as wide as the input of its last projection."""
    if inside and inside[-1].simple and (read := inside[-1].input) is not None:
        for call in inside[:-1]:
            weightless = call.simple and not any(True for _ in call.module.parameters())
            if weightless and call.input is not None and call.input.shape == read.shape:
                return {"activation": call.module, "down": inside[-1].module}
    return {}


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    children = dict(module.named_children())
    if all(name in children for name in _SEPARATE.values()):
        return {kind: children[name] for kind, name in _SEPARATE.items()}
    return next((dict.fromkeys("qkv", children[name]) for name in FUSED if name in children), {})


def _is_sequential(block: Parts, calls: list[_Call]) -> bool:
    """Whether the MLP's side of the block reads the residual after attention was added to it."""
    inside = _calls_in(block["block"], calls)
    before = inside[0].input
    added = next(call.output for call in inside if call.module is block["attn_out"])
    if before is None or added is None:
        return False
    return any(
        call.input is not None and torch.equal(call.input, before + added) for call in inside
    )
