"""A hash of what a user's object does: its code, and every value that the code can reach."""

from __future__ import annotations

import copyreg
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

import bridgelens as bl

_WRAPPERS = ("__func__", "__self__", "fget")
"""What methods and properties hold."""


def digest(holder: object) -> str:
    """The same in every process. Code of other packages than the holder's counts by its name."""
    import torch

    packages = {_package(kind.__module__) for kind in type(holder).__mro__}
    own = {"__main__", *packages} - {"bridgelens", "pydantic", "abc", "builtins"}
    known: dict[int, tuple[object, str]] = {}

    def hashed(value: Any) -> str:
        if value is None or isinstance(value, str | int | float):
            return repr(value)
        if id(value) not in known:
            known[id(value)] = value, "a cycle"
            found = (
                value if isinstance(value, bytes) else repr([*map(hashed, parts(value))]).encode()
            )
            known[id(value)] = value, hashlib.sha256(found).hexdigest()
        return known[id(value)][1]

    def parts(value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
            yield from (str(value.dtype), *value.shape, flat.numpy().tobytes())
        elif isinstance(value, bl.Model):
            yield value.fingerprint
        elif isinstance(value, BaseModel):
            yield from (type(value), dict(value), value.__pydantic_private__)
        elif isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, set | frozenset):
            yield from sorted(map(hashed, value))
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, ModuleType | type):
            yield value.__name__
            if _package(getattr(value, "__module__", value.__name__)) in own:
                yield from (*getattr(value, "__bases__", ()), *_members(value))
        elif isinstance(value, FunctionType):
            yield value.__name__
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # It is not filled yet.
                    yield cell.cell_contents
            if _package(value.__globals__.get("__name__", "")) in own:
                yield from (compiled(value.__code__), value.__defaults__, value.__kwdefaults__)
                yield from (value.__globals__.get(name) for name in _names(value.__code__))
        elif wrappers := [name for name in _WRAPPERS if hasattr(type(value), name)]:
            yield from (getattr(value, name) for name in wrappers)
        else:
            yield from (type(value), getattr(value, "__wrapped__", None), _state(value))

    return hashed(holder)


def compiled(code: Any) -> Any:
    """What a function does, without where it was typed."""
    if isinstance(code, CodeType):
        return [code.co_code.hex(), code.co_names, *map(compiled, code.co_consts)]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _members(holder: object) -> Iterator[tuple[str, Any]]:
    """What the user defined in a class or module, without Python's and pydantic's bookkeeping."""
    for name, member in sorted(vars(holder).items()):
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
            yield name, member


def _state(value: Any) -> Any:
    """What a copy of the object would be made from, if it can be copied."""
    with suppress(Exception):
        reduce = copyreg.dispatch_table.get(type(value))
        return reduce(value) if reduce else value.__reduce_ex__(4)
    return None


def _package(module: str) -> str:
    return module.partition(".")[0]
