"""The hash of a study's code, which a freeze holds a run to.

A user's code counts by its statements. Ours counts by its edition, a number in editions.json that
rises only when what it computes changes, so that a freeze outlasts an upgrade that moves code.
That file also has the hash of the code that the numbers vouch for, so an edit to it is noticed.
"""

from __future__ import annotations

import inspect
import json
import re
import sys
from dis import get_instructions
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import bridgelens
from bridgelens import designs
from bridgelens.designs import Study
from bridgelens.identity import compiled, digest, imported, source_digest

from .studies import is_own, name_of

_PROBES = re.compile(rb"^ *(from|import) bridgelens\b.*\bprobes\b", re.MULTILINE)
_SIBLING = re.compile(rb"^ *from \.\.(\w+)", re.MULTILINE)


def code_digest(kind: type[Study]) -> str:
    files, typed, parts = _sources(kind)
    files = _with_imports(files)
    parts |= {"probes" for file in files if _PROBES.search(file.read_bytes())}
    packages = {_top(file).stem for file in files}
    return digest([source_digest(files, packages), typed, _editions(parts)])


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
                found[name] = [compiled(value.__code__), value.__defaults__, value.__kwdefaults__]
                unread.append((value.__code__, names))
            elif isinstance(value, str | int | float | tuple):
                found[name] = value
    return found


def _file(kind: type) -> Path | None:
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    return file if file.is_file() else None


def digests(kind: type[Study]) -> set[str]:
    """The stored hashes that stand for the study's code as it is today."""
    return {*filter(None, [code_digest(kind), _first_digest(kind)])}


def _first_digest(kind: type[Study]) -> str | None:
    """What the first release, which hashed the text of our files too, has for the same code.

    None if our part of the study no longer computes what it did then.
    """
    files, typed, parts = _sources(kind)
    if set(_editions(parts).values()) != {1}:
        return None
    first = _read("first_edition.json")
    folders = {folder for part in parts for folder in first["uses"][part]}
    ours = [file for folder in folders for file in first["files"][folder]]
    own = [digest(None, *file.read_bytes().splitlines()) for file in files]
    return digest([sorted(ours + own), typed])


def installed() -> str:
    """The hash of all our code that a study may run, but for the engine."""
    home = Path(designs.__file__).parent
    files = [*home.rglob("*.py"), *home.with_name("probes").glob("*.py")]
    statistics = (Path(bridgelens.__file__).with_name(n) for n in ("stats.py", "bounds.py"))
    return source_digest([*files, *statistics])


def _editions(parts: set[str]) -> dict[str, Any]:
    recorded, found = _read("editions.json"), installed()
    edited = {} if found == recorded["code"] else {"edited": found}
    return {part: recorded["editions"][part] for part in parts} | edited


def _sources(kind: type[Study]) -> tuple[set[Path], list[Any], set[str]]:
    """The user's files, the compiled methods of their classes that have none, and our parts.

    A file in a package brings the rest of it, and the sibling packages that those import.
    """
    files: set[Path] = set()
    typed, parts = [], set()
    for parent in (parent for parent in kind.__mro__ if issubclass(parent, Study)):
        if parent.__module__.startswith(f"{designs.__name__}."):
            parts |= set() if is_own(name_of(parent)) else {name_of(parent)}
            continue
        parts.add("shared")
        if (file := _file(parent)) is None:
            methods = (getattr(x, "__func__", x) for x in vars(parent).values())
            typed += [compiled(x.__code__) for x in methods if hasattr(x, "__code__")]
        else:
            files |= (
                {*file.parent.glob("*.py")} if file.with_name("__init__.py").is_file() else {file}
            )
    unread = list(files)
    while unread:
        file = unread.pop()
        text = file.read_bytes()
        parts |= {"probes"} if _PROBES.search(text) else set()
        siblings = (file.parent.with_name(name.decode()) for name in _SIBLING.findall(text))
        borrowed = {found for folder in siblings for found in folder.glob("*.py")} - files
        files |= borrowed
        unread += borrowed
    return files, typed, parts


def _with_imports(files: set[Path]) -> set[Path]:
    """With every module that they import from their own package, or from beside it."""
    found, unread = set(files), list(files)
    while unread:
        file = unread.pop()
        top = _top(file)
        for dots, path in imported(file):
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


def _read(name: str) -> Any:
    return json.loads(Path(__file__).with_name(name).read_bytes())
