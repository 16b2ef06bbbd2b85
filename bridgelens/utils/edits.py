"""Counts how often a tensor has been changed in place, without reading it."""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

_STEPS = WeakIdKeyDictionary()


def edit_count(x: Tensor) -> int:
    """torch's own count, plus the steps of optimisers, since it leaves out those of fused ones."""
    return (0 if x.is_inference() else x._version) + (_STEPS.get(x, 0) if _STEPS else 0)


def _count_step(optimiser: Optimizer, *_: object) -> None:
    for group in optimiser.param_groups:
        for x in group["params"]:
            if x.grad is not None:
                _STEPS[x] = _STEPS.get(x, 0) + 1


register_optimizer_step_post_hook(_count_step)
