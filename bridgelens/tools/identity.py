"""Hashes that tell whether two things are the same: data, objects that hold code, and source.

Each is the same in every process, and is stored with runs, so none may change its formula.
"""

from __future__ import annotations

import ast
import builtins
import copyreg
import dataclasses
import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_WRAPPERS = ("__func__", "__self__", "fget")
"""What methods and properties hold."""


def plain(value: Any) -> Any:
    """A value as JSON data that is the same in every process: no addresses, no order of sets."""
    if isinstance(value, Enum):
        return plain(value.value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseModel):
        return plain(dict(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(plain, value), key=json.dumps)
    if isinstance(value, Sequence):
        return [plain(item) for item in value]
    return to_jsonable_python(value, fallback=lambda other: type(other).__qualname__)


def digest(value: Any, *contents: bytes) -> str:
    """The SHA-256 of a value, and of any files' contents with it."""
    hashed = hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode())
    for content in contents:
        hashed.update(content)
    return hashed.hexdigest()


def object_digest(holder: object, summary: Callable[[Any], Any] = lambda value: value) -> str:
    """A hash of what an object does: its code, and every value that the code can reach.

    Code of other packages than the holder's counts by its name. `summary` may put something simpler
    in the place of any object.
    """
    import torch

    from ..model import Model

    packages = {_package(kind.__module__) for kind in type(holder).__mro__}
    own = {"__main__", *packages} - {"bridgelens", "pydantic", "abc", "builtins"}
    known: dict[int, tuple[object, str]] = {}

    def hashed(value: Any) -> str:
        if value is None or isinstance(value, str | int | float):
            return repr(value)
        if id(value) not in known:
            known[id(value)] = value, "a cycle"
            found = (
                value
                if isinstance(value, bytes)
                else repr([*map(hashed, parts(summary(value)))]).encode()
            )
            known[id(value)] = value, hashlib.sha256(found).hexdigest()
        return known[id(value)][1]

    def parts(value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
            yield from (str(value.dtype), *value.shape, flat.numpy().tobytes())
        elif isinstance(value, Model):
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
                yield from (bytecode(value.__code__), value.__defaults__, value.__kwdefaults__)
                yield from (value.__globals__.get(name) for name in _names(value.__code__))
        elif wrappers := [name for name in _WRAPPERS if hasattr(type(value), name)]:
            yield from (getattr(value, name) for name in wrappers)
        else:
            yield from (type(value), getattr(value, "__wrapped__", None), _state(value))

    return hashed(holder)


class _Statement(NamedTuple):
    name: str
    """The name that it defines, if any."""
    content: str
    origin: str | None = None
    """For an import of a name as it is: the top package, or "" if the import is relative."""
    calls: tuple[str, ...] = ()
    """Its decorators, or "" if it is an assignment that calls something."""


def source_digest(files: Iterable[Path], packages: Collection[str] = ()) -> str:
    """A hash of Python files that comments, docstrings, layout and moved definitions leave alone.

    Statements that may act on one another keep their order. A file keeps its whole layout if a
    statement of its defines no name, or one that stands for something else in another place.
    `packages` are the names by which the files import one another.
    """
    return _digest_of(tuple((file.stem, file.read_bytes()) for file in files), frozenset(packages))


@lru_cache(maxsize=8)
def _digest_of(sources: tuple[tuple[str, bytes], ...], packages: frozenset[str]) -> str:
    parsed = [(stem, _statements(source)) for stem, source in sources]
    statements = [statement for _, found in parsed for statement in found]
    inner = {"", *packages}
    defined = {s.name for s in statements if s.origin is None}
    movable = defined - {*vars(builtins)}
    meanings = {
        (s.name, s.content) for s in statements if not (s.origin in inner and s.name in movable)
    }
    counts = Counter(name for name, _ in meanings)
    fixed, orders, ours = [], [], {"", *defined}
    for stem, found in parsed:
        if any(not s.name or counts[s.name] > 1 for s in found):
            fixed.append([stem, *(s.content for s in found)])
        if len(acting := [s.content for s in found if ours.intersection(s.calls)]) > 1:
            orders.append(acting)
    return digest([sorted(meanings), sorted(fixed), sorted(orders)])


def list_imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Each module that a file may import, anywhere in it: how many dots lead, and its path."""
    for node in ast.walk(_parse(file.read_bytes()) or ast.Pass()):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None)
            for alias in node.names:
                yield (
                    getattr(node, "level", 0),
                    ".".join(filter(None, [package, alias.name])).split("."),
                )


def _parse(source: bytes) -> ast.Module | None:
    with suppress(SyntaxError, ValueError):  # Such as a draft that lies in the study's package.
        return ast.parse(source)
    return None


@lru_cache(maxsize=1024)
def _statements(source: bytes) -> list[_Statement]:
    if (tree := _parse(source)) is None:
        return [_Statement("", digest(None, source))]
    found = []
    for node in filter(_is_code, tree.body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            for alias in node.names:
                origin = None if alias.asname or not module else module.partition(".")[0]
                found.append(
                    _Statement(alias.asname or alias.name, f"{module} {alias.name}", origin)
                )
            continue
        target = getattr(node, "targets", [getattr(node, "target", None)])[0]
        name = getattr(node, "name", None) or getattr(target, "id", "")
        calls = [re.split(r"\W", ast.unparse(d))[0] for d in getattr(node, "decorator_list", ())]
        if target and any(isinstance(part, ast.Call) for part in ast.walk(node)):
            calls.append("")
        found.append(_Statement(name, digest(None, repr(_tree(node)).encode()), None, (*calls,)))
    return found


def _is_code(node: object) -> bool:
    return not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _tree(node: Any) -> Any:
    """Unlike `ast.dump`, it leaves out empty fields, which each version of Python adds to."""
    if isinstance(node, ast.AST):
        parts = [(name, _tree(value)) for name, value in ast.iter_fields(node)]
        return [
            type(node).__name__,
            *(part for part in parts if part[1] is not None and part[1] != []),
        ]
    return [*map(_tree, filter(_is_code, node))] if isinstance(node, list) else node


def bytecode(code: Any) -> Any:
    """What a function does, without where it was typed."""
    if isinstance(code, CodeType):
        return [code.co_code.hex(), code.co_names, *map(bytecode, code.co_consts)]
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
