"""A hash of all that decides a model's outputs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import MISSING, fields
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import BridgelensError
from ..utils.edits import edit_count

_LIBRARIES = ("torch.", "transformers", "transformer_lens.", "nnsight.")
_OF_ANY_MODULE = {*vars(nn.Module()), "_is_hf_initialized"}
_IDLE = ("_", "architectures", "dtype", "output_", "transformers_version", "use_cache")
"""The entries of a config that do not change what a model computes begin with one of these."""


def fingerprint(module: Any, *about: Any) -> str:
    """Each weight gives a sample, and the sum of all its bits, which is the same on any device."""
    facts = [_settings(module.config), *about, *filter(None, [switches(module)])]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    for name, weight in _weights(module):
        flat = weight.detach().flatten()
        digest.update(f"{name}{tuple(weight.shape)}".encode())
        digest.update(flat[:: len(flat) // 257 + 1].float().cpu().numpy().tobytes())
        bits = flat.view(torch.int32 if flat.itemsize >= 4 else torch.uint8)
        digest.update(str(int(sum(part.sum() for part in bits.split(2**22)))).encode())
    return digest.hexdigest()


def identity(module: nn.Module) -> str:
    """A short hash of a sample of each weight: the same in float32 and bfloat16, on any device.

    If the model has adapters, a "+" and a hash of how they are switched follow it.
    """
    digest = hashlib.sha256()
    for _, weight in _weights(module):
        flat = weight.detach().flatten()
        digest.update(flat[:: len(flat) // 61 + 1].bfloat16().float().cpu().numpy().tobytes())
    adapters = _adapter_switches(module.modules())
    switched = f"+{hashlib.sha256(repr(adapters).encode()).hexdigest()[:8]}" if adapters else ""
    return digest.hexdigest()[:16] + switched


def active_settings(config: Any) -> dict[str, Any]:
    """The entries of a config that can change what a forward pass computes."""
    entries = vars(config.get_text_config()).items()
    return {k: v for k, v in entries if not (k.startswith(_IDLE) or k.endswith("_token_id"))}


def weights_version(parts: Iterable[nn.Module]) -> list[object]:
    """Changes when a weight is replaced or edited, or an adapter is switched. It reads no weight.

    torch does not count edits that are made through `weight.data`, so those do not show.
    """
    parts = list(parts)
    weights = [x for part in parts for x in part._parameters.values() if x is not None]
    edits = [(x.data_ptr(), edit_count(x)) for x in weights]
    return [edits, [type(part) for part in parts], _adapter_switches(parts)]


def _adapter_switches(parts: Iterable[Any]) -> list[object]:
    """For each of peft's layers, which adapters act and at what scale, whatever their names."""
    found: list[object] = []
    for part in parts:
        if type(part).__module__.startswith("peft.") and hasattr(part, "disable_adapters"):
            active = [] if part.disable_adapters else part.active_adapters
            scales = vars(part).get("scaling")
            if isinstance(scales, dict):
                found.append([float(scale) * (name in active) for name, scale in scales.items()])
            else:
                found.append(len(active) if len(part._get_available_adapters()) < 2 else [*active])
    return found


def switches(module: nn.Module) -> dict[str, str]:
    """The plain settings of added modules, such as whether an adapter is on, and its scale."""
    found = {}
    for path, part in _added_modules(module):
        for name, value in vars(part).items():
            with suppress(TypeError, ValueError):
                if name not in _OF_ANY_MODULE:
                    found[f"{path}.{name}"] = json.dumps(value, sort_keys=True)
    return found


def is_offloaded(module: nn.Module) -> bool:
    """Whether some weights wait on the disk or the host until their layer runs."""
    return any(weight.is_meta for weight in module.parameters())


def _added_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that no model library defines."""
    parts = module.named_modules()
    return (
        (path, part) for path, part in parts if not type(part).__module__.startswith(_LIBRARIES)
    )


def _weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, weight in module.named_parameters():
        yield name, _fetch_weight(module, name) if weight.is_meta else weight
        # bitsandbytes keeps the scales of a quantised weight beside it.
        if (state := getattr(weight, "quant_state", None)) is not None:
            yield f"{name}.scales", state.absmax
    for path, part in _added_modules(module):
        yield from part.named_buffers(path, recurse=False)


def _fetch_weight(module: nn.Module, name: str) -> Tensor:
    """An offloaded weight, from the store of the accelerate hook that is in charge of it."""
    steps = name.split(".")
    for depth in reversed(range(len(steps))):
        hook = getattr(module.get_submodule(".".join(steps[:depth])), "_hf_hook", None)
        if (store := getattr(hook, "weights_map", None)) is not None:
            return store[".".join(steps[depth:])].to(module.get_parameter(name).dtype)
    raise BridgelensError(
        f"The weight {name} is offloaded to a place that bridgelens cannot read, so the model has "
        "no fingerprint. Load it whole, or offload it with accelerate's device_map."
    )


def _settings(config: Any) -> dict[str, Any]:
    """What differs from the family's defaults, so that a key new to transformers does not count."""
    config = config.get_text_config()
    declared = {
        field.name: field.default for field in fields(config) if field.default is not MISSING
    }
    usual = getattr(config, "default_config_fields", lambda: declared)()  # New since 5.17.
    given = config.to_dict().items()
    return {k: v for k, v in given if v != usual.get(k) and not k.startswith(_IDLE)}
