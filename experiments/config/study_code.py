"""A study's version, and the hash of its code, by which runs are frozen and resumed.

A user's code is hashed statement by statement. The studies that ship with bridgelens are hashed by
their version alone, so that a freeze outlasts an upgrade that computes the same.
"""

from __future__ import annotations

import inspect
import re
import sys
from dis import get_instructions
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from bridgelens import designs
from bridgelens.designs import Study
from bridgelens.designs.study import SHARED_VERSION
from bridgelens.tools.identity import bytecode, digest, list_imports, source_digest

from .studies import find, is_own, name_of

_PROBES = re.compile(rb"^ *(from|import) bridgelens\b.*\bprobes\b", re.MULTILINE)
_SIBLING = re.compile(rb"^ *from \.\.(\w+)", re.MULTILINE)


def version(kind: type[Study]) -> dict[str, int]:
    """The study's version. A user's study also has those of the parts of ours that it builds on."""
    own = {"own": kind.study_version} if is_own(name_of(kind)) else {}
    return own | _sources(kind)[2]


def code_digest(kind: type[Study]) -> str:
    files, typed, versions = _sources(kind)
    packages = {_top(file).stem for file in files}
    return digest([source_digest(files, packages), typed, versions])


def helpers_digest(study: Study) -> str | None:
    """A hash of the user's code that `code_digest` does not reach, or None if there is none.

    That is the modules which the settings name, such as a channel's, and what a study in a notebook
    takes from the notebook's other cells.
    """
    named = (getattr(import_module(name), "__file__", None) for name in study.modules())
    files = _with_imports({Path(file) for file in named if file})
    cells = _notebook_names(type(study))
    packages = {_top(file).stem for file in files}
    return digest([source_digest(files, packages), cells]) if files or cells else None


def _notebook_names(kind: type[Study]) -> dict[str, Any]:
    """The global functions and constants that the methods of a class with no file refer to."""
    typed = (parent for parent in kind.__mro__ if issubclass(parent, Study) and not _file(parent))
    members = (getattr(x, "__func__", x) for parent in typed for x in vars(parent).values())
    found: dict[str, Any] = {}
    unread = [(x.__code__, x.__globals__) for x in members if isinstance(x, FunctionType)]
    while unread:
        code, names = unread.pop()
        unread += [(inner, names) for inner in code.co_consts if isinstance(inner, CodeType)]
        loaded = {step.argval for step in get_instructions(code) if step.opname == "LOAD_GLOBAL"}
        for name in (loaded & names.keys()) - found.keys():
            value = inspect.unwrap(names[name]) if callable(names[name]) else names[name]
            if isinstance(value, FunctionType) and value.__globals__ is names:
                found[name] = [bytecode(value.__code__), value.__defaults__, value.__kwdefaults__]
                unread.append((value.__code__, names))
            elif isinstance(value, str | int | float | tuple):
                found[name] = value
    return found


def _file(kind: type) -> Path | None:
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    return file if file.is_file() else None


def _sources(kind: type[Study]) -> tuple[set[Path], list[Any], dict[str, int]]:
    """The user's files, the methods of their classes that have none, and our parts' versions.

    A file in a package brings the rest of it, and the sibling packages that those import.
    """
    files: set[Path] = set()
    typed = []
    versions: dict[str, int] = {}
    for parent in (parent for parent in kind.__mro__ if issubclass(parent, Study)):
        if parent.__module__.startswith(f"{designs.__name__}."):
            versions |= {} if is_own(name_of(parent)) else {name_of(parent): parent.study_version}
            continue
        versions["shared"] = SHARED_VERSION
        if (file := _file(parent)) is None:
            methods = (getattr(x, "__func__", x) for x in vars(parent).values())
            typed += [bytecode(x.__code__) for x in methods if hasattr(x, "__code__")]
        else:
            files |= (
                {*file.parent.glob("*.py")} if file.with_name("__init__.py").is_file() else {file}
            )
    unread = list(files)
    while unread:
        file = unread.pop()
        text = file.read_bytes()
        siblings = (file.parent.with_name(name.decode()) for name in _SIBLING.findall(text))
        borrowed = {found for folder in siblings for found in folder.glob("*.py")} - files
        files |= borrowed
        unread += borrowed
    files = _with_imports(files)
    if any(_PROBES.search(file.read_bytes()) for file in files):
        versions["probes"] = find("probe").study_version
    return files, typed, versions


def _with_imports(files: set[Path]) -> set[Path]:
    """With every module that they import from their own package, or from beside it."""
    found, unread = set(files), list(files)
    while unread:
        file = unread.pop()
        top = _top(file)
        for dots, path in list_imports(file):
            # Beside an installed package lie only libraries.
            is_library = (
                top.parent.name in ("site-packages", "dist-packages") and path[0] != top.stem
            )
            if not dots and (is_library or path[0] == "bridgelens"):
                continue
            start = file.parents[min(dots, len(file.parents)) - 1] if dots else top.parent
            modules = (start.joinpath(*path[:count]) for count in range(1, len(path) + 1))
            files = {f for m in modules for f in (m / "__init__.py", m.with_name(f"{m.name}.py"))}
            new = set(filter(Path.is_file, files)) - found
            found |= new
            unread += new
    return found


def _top(file: Path) -> Path:
    """A file's outermost package, or the file if it is in none."""
    while file.with_name("__init__.py").is_file():
        file = file.parent
    return file
