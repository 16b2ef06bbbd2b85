"""Watches two short forward passes, to learn how a model's modules hand tensors to each other."""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from .restoring import add_hook, restoring, set_attribute
from .sites import Shape

Side = Literal["input", "output"]
_ROWS, _LENGTH = 2, 5
"""The second pass. The first has one row of another length."""
_HEARD: ContextVar[dict[nn.Module, Attention]] = ContextVar("attention calls")


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a module. Its tensors are copies on the CPU, and of a tuple the first.

    Attributes:
        module: The module.
        input: What it was given.
        output: What it passed on, with any noise.
        computed: What it returned, without noise.
        rest: The other entries of a tuple that it returned.
        is_unary: Whether it took one tensor and nothing else.
    """

    module: nn.Module
    input: Tensor | None
    output: Tensor | None
    computed: Tensor | None
    rest: tuple[Any, ...] | None
    is_unary: bool

    @property
    def is_simple(self) -> bool:
        return self.is_unary and self.rest is None and self.output is not None

    @property
    def is_router(self) -> bool:
        """Whether it also returns indices, which it has chosen by its first tensor."""
        return any(isinstance(x, Tensor) and x.dtype == torch.long for x in self.rest or ())


@dataclass(frozen=True)
class Attention:
    """What a module gave to transformers' attention interface."""

    q: Float[Tensor, "1 head position d"]
    k: Float[Tensor, "1 key_head position d"]
    v: Float[Tensor, "1 key_head position d"]
    options: dict[str, Any]


def key(x: Tensor | None) -> int | None:
    """Equal for tensors with the same numbers in the same order, whatever their shapes."""
    return None if x is None else hash((x if x.is_complex() else x.float()).numpy().tobytes())


class Watch:
    """The calls of all modules that run exactly once in a pass.

    Every module with weights gets noise on its output. Two tensors are then equal only if the
    model's code makes them so, even where weights are zero.

    Args:
        model: A transformers model.
        ids: One row of tokens.
        configs: If given, these are switched to a stand-in attention, and tokens get positions.
    """

    def __init__(self, model: Any, ids: Int[Tensor, "1 position"], configs: list[Any]) -> None:
        self.ids = ids.cpu()
        self.calls, self.attention = _run(model, ids, configs)
        self._others, _ = _run(model, ids[:, :_LENGTH].repeat(_ROWS, 1), configs)

    def inside(self, module: nn.Module) -> list[Call]:
        """The calls at any depth within a module, in the order in which they end."""
        parts = set(module.modules()) - {module}
        found = (call for part, call in self.calls.items() if part in parts)
        return [call for call in found if not isinstance(call.module, nn.Dropout)]

    def children(self, module: nn.Module) -> list[Call]:
        parts = set(module.children())
        return [call for call in self.inside(module) if call.module in parts]

    def layout(self, module: nn.Module, side: Side) -> tuple[Shape, Shape] | None:
        """The axes that count tokens, and the shape of the rest, if each token has one entry."""
        one, other = (getattr(x.get(module), side, None) for x in (self.calls, self._others))
        if one is None or other is None or one.ndim != other.ndim or not one.is_floating_point():
            return None
        sizes, length = list(zip(one.shape, other.shape, strict=True)), self.ids.shape[1]
        shape = tuple(size for size, again in sizes if size == again)
        for wanted in ([(1, _ROWS), (length, _LENGTH)], [(length, _ROWS * _LENGTH)]):
            if shape and sorted(pair for pair in sizes if pair[0] != pair[1]) == wanted:
                return tuple(map(sizes.index, wanted)), shape
        return None


@restoring
def _run(
    model: Any, ids: Tensor, configs: list[Any]
) -> tuple[dict[nn.Module, Call], dict[nn.Module, Attention]]:
    calls, inputs, noise = list[Call](), dict[nn.Module, Any](), torch.Generator().manual_seed(0)

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = args[0] if args else kwargs.get("hidden_states")
        inputs[module] = _copy(given), len(args) == 1 and not kwargs

    def after(module: nn.Module, args: object, output: Any) -> Any:
        rest = tuple(output[1:]) if isinstance(output, tuple | list) and output else None
        computed = _copy(output if rest is None else output[0])
        has_weights = any(True for _ in module.parameters(recurse=False))
        if rest is None and computed is not None and computed.is_floating_point() and has_weights:
            output = output + (0.1 * torch.randn(output.shape, generator=noise)).to(output)
        passed = _copy(output) if rest is None else computed
        calls.append(Call(module, inputs[module][0], passed, computed, rest, inputs[module][1]))
        return output

    for module in model.modules():
        add_hook(module, before, before=True, with_kwargs=True)
        add_hook(module, after)
    for config in configs:
        set_attribute(config, "_attn_implementation_internal", "bridgelens_watch")
    _HEARD.set(heard := dict[nn.Module, Attention]())
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    model(input_ids=ids, use_cache=False, **{"position_ids": positions} if configs else {})
    counts = Counter(call.module for call in calls)
    return {call.module: call for call in calls if counts[call.module] == 1}, heard


def _copy(x: object) -> Tensor | None:
    return x.detach().cpu().clone() if isinstance(x, Tensor) else None


def _attend_to_itself(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (x.detach().cpu().clone() for x in (query, key, value))
    _HEARD.get()[module] = Attention(q, k, v, options)
    values = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
    return values.transpose(1, 2).contiguous(), None


AttentionInterface.register("bridgelens_watch", _attend_to_itself)
