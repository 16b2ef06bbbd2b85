"""The quick check that every model passes when it is loaded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from .engine import feeding
from .engine.branching import Branch, Branching
from .engine.memory import Agent
from .engine.observers import Observers
from .engine.state import State
from .errors import BridgelensError
from .models.model import Model
from .models.native import NativeDriver
from .models.rotation import Rotation
from .models.sites import EMBED, POS_EMBED, site_name

_OFFSET = 7


def sample_ids(module: Any, count: int = 6, seed: int = 0) -> Int[Tensor, "1 position"]:
    """Common tokens, since rare ones may be untrained and behave wildly in low precision."""
    vocabulary = min(module.config.get_text_config().vocab_size, 2000)
    ids = np.random.default_rng(seed).integers(vocabulary // 4, vocabulary, (1, count))
    return torch.from_numpy(ids).to(module.device)


def tolerance(model: Model) -> float:
    """The relative error that rounding may cause over a whole pass."""
    return 1e-3 if model.dtype.itemsize >= 4 else 0.3


def comparable(model: Model, logits: Tensor) -> Tensor:
    """Logits without their common offset, which would hide errors.

    In 16 bits the offset stays, since it sets the size of the rounding: GPT-2's is near -100.
    """
    return logits.float() - logits.float().mean() * (model.dtype.itemsize >= 4)


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.float().cpu(), expected.float().cpu()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))


def self_check(model: Model, ids: Int[Tensor, "1 position"]) -> None:
    """Compares cached logits with the model's own, and the sites with their names.

    A second row reads the same tokens at later positions, to learn how keys move.
    """
    expected = model._driver.reference(ids)[0, -1]
    state = State(model, Observers(model._driver.sites), rows=2)
    state.agents["A"] = replace(Agent.empty(2), next_position=np.array([0, _OFFSET]))
    with model._driver.attached():
        for part in (ids[0, :-1], ids[0, -1:]):
            feeding.feed(state, {"A": [part]}, None, ())
    agent = state.agents["A"]
    assert agent.logits is not None

    one_step = min(tolerance(model), 0.1)

    def require(found: Tensor, wanted: Tensor, fault: str, limit: float = one_step) -> None:
        if not (error := relative_error(found, wanted)) <= limit:
            raise BridgelensError(f"{fault} (relative error {error:.2g})")

    found, expected = comparable(model, agent.logits[0]), comparable(model, expected)
    require(found, expected, "its logits differ under our attention", tolerance(model))
    stream = agent.last[EMBED] + agent.last.get(POS_EMBED, 0)
    for layer in range(model.n_layers):
        pre, attn, mlp, post = (
            agent.last[site_name(kind, layer)]
            for kind in ("resid_pre", "attn_out", "mlp_out", "resid_post")
        )
        require(stream, pre, f"the input of layer {layer} is not the output of what precedes it")
        require(pre + attn + mlp, post, f"layer {layer} does not just add attention and an MLP")
        values = agent.segments[-1].values[layer][:, :, -1]
        require(agent.last[site_name("v", layer)], values, "its q, k and v have an unknown layout")
        stream = post
    model._rotation = Rotation(model._module, agent.segments[0].keys, _OFFSET, one_step)
    model._branches = isinstance(model._driver, NativeDriver) and _can_branch(model, ids)


def _can_branch(model: Model, ids: Int[Tensor, "1 position"]) -> bool:
    """Whether tokens can join a pass between layers, as in a sweep.

    Patching the one token that differs must give the clean run's logits.
    """
    clean, corrupted = ids.cpu().numpy()[:, [[0, 1, 2], [0, 3, 2]]].swapaxes(0, 1)
    try:
        tap = Branching(model, clean, corrupted, "resid_pre", [Branch(0, 1)])
        _, whole, patched = model._driver.run(tap)
    except (IndexError, RuntimeError, ValueError):
        return False
    return relative_error(patched, whole) <= tolerance(model)
