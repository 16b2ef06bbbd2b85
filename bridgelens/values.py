"""Frozen data that may hold tensors: what edges and transforms are made of."""

from __future__ import annotations

import operator
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .errors import BridgelensError

_LONGEST_RANGE = 2**20


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Compares by content, and prints the shapes of tensors in place of their numbers.

    It holds copies of its tensors, and remembers the originals of those that require gradients.
    """

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            if _requires_grad(given := vars(self).get(name)):
                vars(self)["_given"] = {name: given} | self._originals
            object.__setattr__(self, name, value)

    @property
    def _originals(self) -> dict[str, Any]:
        return vars(self).get("_given", {})

    def __getstate__(self) -> dict[str, Any]:
        held = vars(self._current()).items()
        return {
            name: value.detach() if isinstance(value, Tensor) else value
            for name, value in held
            if name not in ("_given", "_trained")
        }

    def _current(self, grad: bool = False) -> Self:
        """Once it has run with gradients, it follows its originals wherever it is used or saved."""
        if not (grad or "_trained" in vars(self)) or (tracked := self._tracked()) is self:
            return self
        vars(self)["_trained"] = True
        return tracked

    def _tracked(self) -> Self:
        """With the originals, as they are now, in place of the copies."""

        def tracked(value: Any) -> Any:
            if isinstance(value, tuple) and any(isinstance(part, Value) for part in value):
                parts = tuple(map(tracked, value))
                return value if all(map(operator.is_, parts, value)) else parts
            return value._tracked() if isinstance(value, Value) else value

        changes = {k: new for k, old in vars(self).items() if (new := tracked(old)) is not old}
        for name, given in self._originals.items():
            held = torch.as_tensor(getattr(self, name))
            whole = given if isinstance(given, Tensor) else torch.stack(list(given))
            changes[name] = whole.to(held.device, held.dtype).reshape(held.shape)
        if not changes:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def _is_stale(self) -> bool:
        """Whether an original has changed since it was copied."""

        def stale(value: Any) -> bool:
            if isinstance(value, tuple):
                return any(map(stale, value))
            return isinstance(value, Value) and value._is_stale()

        now = self._tracked() if self._originals else self
        pairs = ((getattr(x, name) for x in (self, now)) for name in self._originals)
        changed = any(not torch.equal(torch.as_tensor(old), new) for old, new in pairs)
        return changed or any(map(stale, vars(self).values()))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is type(self)
            and all(_same(getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        )

    def __hash__(self) -> int:
        return hash((type(self), *(v for v in vars(self).values() if isinstance(v, str))))

    def __repr__(self) -> str:
        shown = []
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default is MISSING or not _same(value, field.default):
                shown.append(f"{field.name}={_show(value)}" if field.kw_only else _show(value))
        return f"{type(self).__name__}({', '.join(shown)})"


def _requires_grad(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, Tensor) and part.requires_grad for part in parts)


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a.cpu(), b.cpu())
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and a == b


def _show(value: object) -> str:
    if isinstance(value, Tensor):
        return f"<{' x '.join(map(str, value.shape))}>" if value.ndim else f"{value.item():g}"
    if isinstance(value, tuple) and any(map(callable, value)):
        return f"({', '.join(map(_show, value))})"
    if isinstance(value, torch.nn.Module):
        return type(value).__name__
    return getattr(value, "__name__", None) or repr(value)


def frozen_tensor(name: str, value: Any, *ranks: int) -> Tensor:
    """A private float32 copy of `value`, so that the user's later edits cannot reach it."""
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            value = torch.stack(list(value))
        elif not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(value, dtype=np.float32))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BridgelensError(f"{name} must be a tensor or an array of numbers: {error}") from None
    if value.ndim not in ranks or not value.numel():
        wanted = " or ".join(map(str, ranks))
        raise BridgelensError(
            f"{name} must have {wanted} dimensions, none empty; its shape is {list(value.shape)}."
        )
    if not value.isfinite().all():
        raise BridgelensError(f"{name} holds NaN or infinity. Give finite numbers.")
    return value.detach().to(torch.float32, copy=True)


def as_list(value: Any) -> Any:
    """Arrays, ranges and tuples as lists; anything else as it is."""
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, range) and value[_LONGEST_RANGE:]:
        raise BridgelensError(
            f"{value} has over {_LONGEST_RANGE:,} numbers. To select all, leave the argument out."
        )
    return list(value) if isinstance(value, range | tuple) else value
