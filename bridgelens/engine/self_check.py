"""The quick check that every model passes when it is loaded."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from ..errors import BridgelensError
from ..models.backend import evaluate, silence_user_hooks
from ..models.bridged import BridgeBackend, build_bridge
from ..models.context_window import context_limit, narrow_windows
from ..models.fingerprint import is_offloaded, switches
from ..models.loaded import Loaded, Usage
from ..models.module_map import require_plain_layers
from ..models.native import NativeBackend
from ..models.restoring import restoring
from ..models.rotation import Rotation
from ..models.sites import EMBED, POS_EMBED, site_name
from .calls import feeding
from .passes.effects import Activations, Editor, Effects
from .state.edge import EdgeState
from .state.memory import Agent
from .state.state import State

_OFFSET = 7
_FAULTS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def sample_ids(model: Loaded, count: int = 6, seed: int = 0) -> Int[Tensor, "1 position"]:
    """Common tokens, since rare ones may be untrained and behave wildly in low precision."""
    vocabulary = min(model._vocabulary, 2000)
    ids = np.random.default_rng(seed).integers(vocabulary // 4, vocabulary, (1, count))
    return torch.from_numpy(ids).to(model.device)


def tolerance(model: Loaded) -> float:
    """The relative error that rounding may cause over a whole pass."""
    return 1e-3 if model.dtype.itemsize >= 4 else 0.3


def comparable(model: Loaded, logits: Tensor) -> Tensor:
    """Logits without their common offset, which would hide errors.

    In 16 bits the offset stays, since it sets the size of the rounding: GPT-2's is near -100.
    """
    return logits.float() - logits.float().mean() * (model.dtype.itemsize >= 4)


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.detach().float().cpu(), expected.detach().float().cpu()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))


@restoring
def examine(model: Loaded) -> None:
    """Finds out how to run a model. One that fails its self-check is refused."""
    module, is_bridge = model._module, model._root is not model._module
    trial = copy.copy(model)
    trial.usage = Usage()
    evaluate(model._root)
    silence_user_hooks(model._root)
    with refusing(model.name):
        require_plain_layers(module.config)
        ids = sample_ids(model)
        trial._backend = BridgeBackend(model._root) if is_bridge else NativeBackend(module, ids)
        trial._limit = context_limit(module.config.get_text_config())
        windows = narrow_windows(trial._backend, ids)
        _self_check(trial, ids)
    trial._backend.windows = windows
    vars(model).update(vars(trial), usage=model.usage)


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Gives any fault within the block as the reason that a model is refused."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (BridgelensError, *_FAULTS) as error:
        reason = error if isinstance(error, BridgelensError) else f"its self-check raised {error!r}"
        raise BridgelensError(
            f"bridgelens cannot run {name} exactly: {reason}. Use a supported family, such as "
            "Llama, Qwen3, Mistral, Gemma 3, Phi-3, GPT-2, GPT-NeoX, OLMo 2 or gpt-oss."
        ) from error


@restoring
def checked_bridge(model: Loaded) -> Any:
    """A TransformerLens bridge on the model's weights, if it computes what the model does."""
    module, cannot = model._module, f"TransformerLens cannot bridge {model.name}"
    if is_offloaded(module):
        raise BridgelensError(f"{cannot} while weights are offloaded. Load it without offloading.")
    if any(type(part).__module__.startswith("bitsandbytes") for part in module.modules()):
        raise BridgelensError(
            f"{cannot}: its weights are quantised by bitsandbytes, which a bridge cannot share. "
            "Load it without quantisation."
        )
    ids = sample_ids(model)
    try:
        bridge = build_bridge(module, model.tokenizer, model.name)
        evaluate(module)
        silence_user_hooks(module)
        found, expected = bridge(ids), model._backend.reference(ids)
    except torch.OutOfMemoryError:
        raise
    except (ImportError, *_FAULTS) as error:
        raise BridgelensError(f"{cannot}: {error}") from error
    if switches(module) and not (
        relative_error(comparable(model, found), comparable(model, expected)) <= tolerance(model)
    ):
        raise BridgelensError(f"{cannot}: it would leave out an adapter. Merge the adapter first.")
    return bridge


@restoring
def _self_check(model: Loaded, ids: Int[Tensor, "1 position"]) -> None:
    """Compares cached logits with the model's own, and the sites with their names.

    A second row reads the same tokens at later positions, to learn how keys move.
    """
    expected = model._backend.reference(ids)[0, -1]
    state = replace(State.on(model), rows=2)
    state.agents["A"] = replace(Agent.empty(2), next_position=np.array([0, _OFFSET]))
    model._backend.attach()
    for part in (ids[0, :-1], ids[0, -1:]):
        feeding.feed(state, {"A": [part]}, None, ())
    agent = state.agents["A"]
    assert agent.logits is not None

    one_step = min(tolerance(model), 0.1)

    def require(found: Tensor, wanted: Tensor, fault: str, limit: float = one_step) -> None:
        if not (error := relative_error(found, wanted)) <= limit:
            raise BridgelensError(f"{fault} (relative error {error:.2g})")

    found, expected = comparable(model, agent.logits[0]), comparable(model, expected)
    fault = "its logits differ under our attention"
    if any(type(part).__name__ == "Linear8bitLt" for part in model._module.modules()):
        fault = "in 8 bits, bitsandbytes rounds each token by the others that share its pass"
    require(found, expected, fault, tolerance(model))
    other_values = "its q, k and v have an unknown layout"
    if any(hasattr(part, "v_norm") for part in model._module.modules()):
        other_values = "it normalises its values, so hook_v would not be what its memory holds"
    last = {site: x.cpu() for site, x in agent.last.items()}
    stream = last[EMBED] + last.get(POS_EMBED, 0)
    for layer in range(model.n_layers):
        pre, attn, mlp, post = (
            last[site_name(kind, layer)]
            for kind in ("resid_pre", "attn_out", "mlp_out", "resid_post")
        )
        require(stream, pre, f"the input of layer {layer} is not the output of what precedes it")
        require(pre + attn + mlp, post, f"layer {layer} does not just add attention and an MLP")
        values = agent.segments[-1].values[layer][:, :, -1]
        require(last[site_name("v", layer)], values, other_values)
        stream = post
    model._rotation = Rotation(model._module, agent.segments[0].keys, _OFFSET, one_step)
    model._joins_late = isinstance(model._backend, NativeBackend)
    model._joins_late = model._joins_late and _can_join_late(model, ids, expected)


@dataclass(frozen=True, eq=False, repr=False)
class _Idle(Editor):
    """An edit that changes nothing."""

    target: str
    site: str

    def _edit(self, bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
        return x


def _can_join_late(model: Loaded, ids: Int[Tensor, "1 position"], expected: Tensor) -> bool:
    """Whether tokens that join a pass after its first layer get the model's own logits."""
    state = State.on(model)
    state.enter([_Idle("B", site_name("resid_post", 0))])
    try:
        feeding.feed(state, {"A": [ids[0]], "B": [ids[0]]}, None, ())
    except (BridgelensError, *_FAULTS):
        return False
    found = (agent.logits for agent in state.agents.values())
    return all(
        x is not None and relative_error(comparable(model, x[0]), expected) <= tolerance(model)
        for x in found
    )
