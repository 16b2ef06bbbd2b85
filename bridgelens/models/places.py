"""How a site's activation is taken out of a module's input or output, and put back once edited.

Each function here makes a `Through`. It gets `visit`, which takes a site's name and its activation
`[token, ...]` and returns the one to go on with; the module's tensor; and any other tensor that it
`needs`. If `visit` changes nothing, it returns the module's tensor itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ..errors import BridgelensError
from ..utils.devices import with_gradient_of
from .sites import Shape
from .watch import Side

Visit = Callable[[str, Tensor], Tensor]
Through = Callable[[Visit, Any, Any], Any]
Split = Callable[[Tensor], Sequence[Tensor]]

INSIDE, VIEW, DERIVED = range(3)
"""The order of the sites at one place: those that lie inside the module, the views of its tensor,
and those that are computed from that."""


@dataclass(frozen=True, eq=False)
class Place:
    """Where a site is hooked.

    Attributes:
        module: The module.
        side: Its input or its output.
        shape: Of one token's activation.
        through: Passes the module's tensor through the site.
        rank: Its turn among the sites at this place.
        needs: A module and side whose tensor `through` gets too.
        takes_tuple: Whether `through` gets all that the module returns.
    """

    module: nn.Module
    side: Side
    shape: Shape
    through: Through
    rank: int = VIEW
    needs: tuple[nn.Module, Side] | None = None
    takes_tuple: bool = False


def view(name: str, shape: Shape, axes: Shape = (0,)) -> Through:
    """The tensor itself. `axes` count its tokens."""
    front = tuple(range(len(axes)))
    size = math.prod(shape)

    def through(visit: Visit, x: Tensor, _: object = None) -> Tensor:
        if x.numel() % size:
            raise BridgelensError(
                f"its {name} would be {list(shape)} for each token, but the tensor there is "
                f"{list(x.shape)}"
            )
        moved = x if axes == front else x.movedim(axes, front)
        flat = moved.reshape(-1, *shape)
        if (edited := visit(name, flat)) is flat:
            return x
        edited = edited.reshape(-1, *moved.shape[1:])
        return edited if axes == front else edited.movedim(front, axes).contiguous()

    return through


def scaled_sum(inner: Through, scale: float = 1.0, other_scale: float = 1.0) -> Through:
    """A multiple of the tensor, plus one of any that it needs. Edits go into the first."""

    def through(visit: Visit, x: Tensor, other: Tensor | None) -> Tensor:
        before = 0 if other is None else other_scale * other.to(x.device).reshape(x.shape)
        total = before + scale * x
        if (edited := inner(visit, total, None)) is total:
            return x
        # Undoing the sum would round the entries that the edit left alone, so they keep their
        # values. Their gradient must still go through the edit.
        moved = ((edited - before) / scale).to(x.dtype)
        return with_gradient_of(moved, x.where(edited == total, moved))

    return through


def part(inner: Through, split: Split, which: int, axis: int = -1) -> Through:
    """One of the parts into which the tensor splits, such as q of a fused projection."""

    def through(visit: Visit, x: Tensor, other: object) -> Tensor:
        parts = split(x)
        if (edited := inner(visit, parts[which], other)) is parts[which]:
            return x
        return torch.cat([*parts[:which], edited, *parts[which + 1 :]], dim=axis).reshape(x.shape)

    return through


def head_inputs(
    name: str,
    shape: Shape,
    norm: nn.Module,
    projection: nn.Module,
    pick: Callable[[Tensor], Tensor],
) -> Through:
    """A copy of the block's input for each head. If they are edited, they are projected again."""
    heads, width = shape

    def through(visit: Visit, x: Tensor, resid_pre: Tensor) -> Tensor:
        copies = resid_pre.reshape(-1, 1, width).expand(-1, heads, -1)
        if (edited := visit(name, copies)) is copies:
            return x
        # Only the change is added, so that edits and gradients at the norm still count.
        new, old = (norm.forward(each).to(x.device) for each in (edited, copies[:, :1]))
        matrix = pick(affine(projection, new)[0]).reshape(width, heads, -1)
        return x + torch.einsum("thw,whd->thd", new - old, matrix).reshape(x.shape)

    return through


def head_results(name: str, heads: int, projection: nn.Module, scale: float) -> Through:
    """What each head adds to the residual stream, through the output projection."""

    def through(visit: Visit, x: Tensor, z: Tensor) -> Tensor:
        matrix = affine(projection, z)[0].unflatten(0, (heads, -1))
        by_head = z.reshape(-1, *matrix.shape[:2]).to(matrix)
        results = torch.einsum("thd,hdw->thw", by_head if scale == 1 else scale * by_head, matrix)
        edited = visit(name, results)
        return x if edited is results else x + (edited - results).sum(dim=1).view(x.shape) / scale

    return through


def affine(
    module: Any, like: Float[Tensor, "... read"]
) -> tuple[Float[Tensor, "read write"], Float[Tensor, " write"]]:
    """A projection's matrix and bias. They are measured if it is adapted or offloaded."""
    if type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter:
        matrix = module.weight if type(module) is Conv1D else module.weight.T
        if not matrix.is_meta:
            return matrix, matrix.new_zeros(matrix.shape[1]) if module.bias is None else module.bias
    width = like.shape[-1]
    found = module.forward(torch.eye(width + 1, width, dtype=like.dtype, device=like.device))
    return found[:-1] - found[-1], found[-1]


def norm_gain(norm: nn.Module, like: Float[Tensor, "... width"]) -> tuple[Tensor, Tensor, Tensor]:
    """A norm's gain and bias, and whether it centres its input, as measured on three inputs."""
    signs = (1 - 2 * (torch.arange(like.shape[-1], device=like.device) % 2)).to(like.dtype)
    probes = torch.stack([100 * signs, 0 * signs, 100 * signs.abs()])
    whole, bias, constant = norm.forward(probes[None])[0].float()
    gain = (whole - bias) * signs.to(whole)
    return gain, bias, (constant - bias).norm() < gain.norm() / 2


def normalise(
    x: Float[Tensor, "token width"], centres: bool, eps: float
) -> tuple[Float[Tensor, "token width"], Float[Tensor, "token 1"]]:
    """What a norm divides, and what it divides that by, in float32."""
    x = x.float() - x.float().mean(dim=-1, keepdim=True) if centres else x.float()
    return x, (x.square().mean(dim=-1, keepdim=True) + eps).sqrt()


def inside_norm(names: tuple[str, str], norm: nn.Module, centres: bool, eps: float) -> Through:
    """The scale by which a norm divides, and then the quotient, before its gain and bias."""

    def through(visit: Visit, y: Tensor, given: Tensor) -> Tensor:
        x, scale = normalise(given.reshape(-1, y.shape[-1]).to(y.device), centres, eps)
        new_scale = visit(names[0], scale)
        quotient = x / new_scale
        if (edited := visit(names[1], quotient)) is quotient and new_scale is scale:
            return y
        change = (edited - x / scale) * norm_gain(norm, y)[0]
        return y + change.view(y.shape).to(y)

    return through


def router_output(inner: Through, router: nn.Module) -> Through:
    """A router's first tensor. The experts that it has chosen by it must be chosen again."""

    def through(visit: Visit, output: tuple[Any, ...], given: Tensor) -> tuple[Any, ...]:
        if (edited := inner(visit, output[0], None)) is output[0]:
            return output
        with _Substituting(output[0], edited):
            return router.forward(given)

    return through


class _Substituting(TorchFunctionMode):
    """Replaces the first result that equals `old`."""

    def __init__(self, old: Tensor, new: Tensor) -> None:
        super().__init__()
        self._old: Tensor | None = old
        self._new = new

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        found, old = func(*args, **kwargs or {}), self._old
        is_like = old is not None and isinstance(found, Tensor) and found.shape == old.shape
        if old is not None and is_like and found.to(old).allclose(old, 0, 0, equal_nan=True):
            self._old = None
            return self._new.to(found)
        return found


def expert_weights(name: str) -> Through:
    """Each expert's weight, which is 0 unless it was chosen. An edit can choose others."""

    def through(visit: Visit, output: tuple[Tensor, ...], _: object) -> tuple[Tensor, ...]:
        logits, weights, chosen = output
        spread = weights.new_zeros(logits.shape).scatter(-1, chosen, weights)
        if (edited := visit(name, spread)) is spread:
            return output
        if ((edited != 0).sum(dim=-1) > chosen.shape[-1]).any():
            raise BridgelensError(
                f"An edit at {name} gives weight to more than the {chosen.shape[-1]} experts that "
                "a token can use. Set the others to 0, or edit the router's logits at its output."
            )
        chosen = edited.abs().topk(chosen.shape[-1]).indices
        return logits, edited.gather(-1, chosen), chosen

    return through
