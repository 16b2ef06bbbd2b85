"""Frozen data that may hold tensors: what edges and transforms are made of."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import BridgelensError, number
from ..utils.devices import send
from ..utils.edits import edit_count

_LONGEST_RANGE = 2**20


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Compares by content, and prints the shapes of tensors in place of their numbers.

    It holds a tensor that requires gradients by reference, as a torch module holds a parameter. It
    copies any other tensor.
    """

    def _set(self, **values: object) -> None:
        vars(self).update(values)
        if any(x.requires_grad for x in _tensors_in(tuple(values.values()))):
            vars(self)["_holds_references"] = True

    _holds_references = False

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _tensors(self) -> tuple[Tensor, ...]:
        return tuple(_tensors_in(tuple(self._fields().values())))

    @property
    def _versions(self) -> tuple[int, ...]:
        """How often each of its tensors has been edited in place."""
        return tuple(map(edit_count, self._tensors))

    @property
    def _can_change(self) -> bool:
        return self._holds_references or any(x.requires_grad for x in self._tensors)

    def _on(self, device: torch.device, occasion: object = None) -> Self:
        """The same value with its tensors on a device, in float32, ready to compute with.

        The result is reused, with whatever it has cached. A tensor that is held by reference can
        change unseen, so then it is reused only for the same `occasion`, such as one call.
        """
        if not self._tensors:
            return self

        def move(part: Any) -> Any:
            if _is_tensor(part):
                return send(whole(part).float(), device)
            if isinstance(part, tuple):
                return tuple(map(move, part))
            return part._on(device, occasion) if isinstance(part, Value) else part

        valid_for = (occasion or object()) if self._can_change else self._versions
        ready = vars(self).setdefault("_ready", {})
        key = device, torch.is_inference_mode_enabled()
        if key not in ready or ready[key][0] != valid_for:
            made = object.__new__(type(self))
            vars(made).update({k: move(part) for k, part in self._fields().items()}, _tensors=())
            ready[key] = valid_for, made
        return ready[key][1]

    @cached_property
    def _key(self) -> Hashable:
        """Equal for equal values that hold the same references, and seldom for any others."""

        def key(part: Any) -> Hashable:
            if isinstance(part, Tensor) and not part.requires_grad:
                flat = part.flatten()
                return float((flat * torch.linspace(1, 2, len(flat), device=flat.device)).sum())
            if isinstance(part, tuple):
                return tuple(map(key, part))
            if isinstance(part, Value):
                return part._key
            if isinstance(part, Tensor):
                return id(part)
            return part if isinstance(part, Hashable) else None

        return type(self), *map(key, self._fields().values())

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_tensors", "_ready", "_key")}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy with the tensors' present values, which no longer follows them."""
        for x in self._tensors:
            memo.setdefault(id(x), x.detach().clone())
        made = object.__new__(type(self))
        vars(made).update(copy.deepcopy(self.__getstate__(), memo), _holds_references=False)
        made.__post_init__()
        return made

    def __post_init__(self) -> None:
        """Checks the fields, and puts them into their usual form."""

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
                shown.append(f"{field.name}={show(value)}" if field.kw_only else show(value))
        return f"{type(self).__name__}({', '.join(shown)})"


def _tensors_in(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, Value):
        yield from part._tensors
    elif isinstance(part, tuple):
        for item in part:
            yield from _tensors_in(item)


def _is_tensor(part: object) -> bool:
    """Whether it is a tensor, or the rows of one."""
    return isinstance(part[0] if isinstance(part, list | tuple) and part else part, Tensor)


def whole(held: Any) -> Tensor:
    """A field as one tensor. Rows that are held by reference lie in it as a tuple."""
    return torch.stack(held) if isinstance(held, tuple) else torch.as_tensor(held)


def _same(a: object, b: object) -> bool:
    if all(_is_tensor(x) or isinstance(x, float) for x in (a, b)) and any(map(_is_tensor, (a, b))):
        return a is b or torch.equal(*(torch.atleast_2d(whole(x)).cpu().float() for x in (a, b)))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and a == b


def show(value: Any) -> str:
    if _is_tensor(value):
        value = whole(value)
        return f"<{' x '.join(map(str, value.shape))}>" if value.ndim else f"{value.item():g}"
    if isinstance(value, tuple) and any(map(callable, value)):
        return f"({', '.join(map(show, value))})"
    if isinstance(value, torch.nn.Module):
        return type(value).__name__
    return getattr(value, "__name__", None) or repr(value)


def held_tensor(name: str, given: Any, *ranks: int) -> Any:
    """`given` itself if it requires gradients. Otherwise a float32 copy, or for no axes a float."""
    if isinstance(given, Mapping):
        raise BridgelensError(f"{name} is a dictionary. Make one edge for each of its sites.")
    if 0 in ranks and not (isinstance(given, list | tuple | Tensor) or np.ndim(given)):
        return number(name, given)
    given = tuple(given) if isinstance(given, list) else given
    try:
        value = whole(given if _is_tensor(given) else np.array(given, dtype=np.float32))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BridgelensError(f"{name} must be a tensor or an array of numbers: {error}") from None
    if value.ndim not in ranks or not value.numel():
        wanted = " or ".join(map(str, ranks))
        if ranks == (0,):
            raise BridgelensError(f"{name} must be one number.")
        raise BridgelensError(
            f"{name} must have {wanted} dimensions, none empty; its shape is {list(value.shape)}."
        )
    if not value.isfinite().all():
        raise BridgelensError(f"{name} holds NaN or infinity. Give finite numbers.")
    if _is_tensor(given) and any(x.requires_grad for x in _tensors_in(given)):
        return given
    return value.to(torch.float32, copy=True) if value.ndim else float(value)


def as_list(value: Any) -> Any:
    """Arrays, ranges and tuples as lists; anything else as it is."""
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, range) and value[_LONGEST_RANGE:]:
        raise BridgelensError(
            f"{value} has over {_LONGEST_RANGE:,} numbers. To select all, leave the argument out."
        )
    return list(value) if isinstance(value, range | tuple) else value
