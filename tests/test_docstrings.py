"""Every public function, class and method documents its arguments, and its examples hold."""

import doctest
import inspect
import re
import runpy
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest

PACKAGES = [
    "bridgelens",
    "bridgelens.experiments",
    "bridgelens.probes",
    "bridgelens.stats",
    *(f"bridgelens.designs{part}" for part in ("", ".channels", ".patching", ".rusi")),
]


def documented(*things):
    """The names that have a description under `Args:` or `Attributes:` in these docstrings."""
    names = set()
    for thing in things:
        text = inspect.cleandoc(thing.__doc__ or "")
        for section in re.findall(r"^(?:Args|Attributes):\n((?: +.*\n?|\n)+)", text, flags=re.M):
            names.update(re.findall(r"^ {4}\**(\w+)(?: \(.*?\))?:(?: +|\n {5,})\S", section, re.M))
    return names


def arguments(function):
    names = inspect.signature(function).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def gaps(name, thing):
    """What a function or class leaves out. What a class inherits, its parents may document."""
    if not inspect.isclass(thing):
        return _gaps(name, arguments(thing), [thing])
    homes = ("bridgelens", thing.__module__)
    parents = [parent for parent in thing.__mro__ if parent.__module__.startswith(homes)]
    methods = {}
    for parent in parents:
        for key in vars(parent):
            if inspect.isroutine(method := getattr(parent, key, None)) and callable(method):
                methods.setdefault(key, []).append(method)
    is_plain_error = issubclass(thing, Exception) and "__init__" not in methods
    taken = [] if is_plain_error else arguments(thing)
    found = [] if thing.__doc__ else [f"{name} has no docstring"]
    found += _gaps(name, taken, [*parents, *methods.get("__init__", [])])
    for key, versions in methods.items():
        is_public = key == "__call__" or not key.startswith("_")
        if is_public and versions[0].__module__.startswith(homes):
            found += _gaps(f"{name}.{key}", arguments(versions[0]), versions)
    return list(dict.fromkeys(found))


def _gaps(name, taken, sources):
    if not any(source.__doc__ for source in sources):
        return [f"{name} has no docstring"]
    missing = [argument for argument in taken if argument not in documented(*sources)]
    return [f"{name}({', '.join(missing)})"] if missing else []


def gaps_in(package):
    module = import_module(package)
    public = {name: getattr(module, name) for name in module.__all__}
    return [gap for name, thing in public.items() if callable(thing) for gap in gaps(name, thing)]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_documents_its_arguments(package):
    assert gaps_in(package) == []


@pytest.fixture(scope="module")
def names():
    return runpy.run_path(str(Path(__file__).parents[1] / "docs/reference/example_names.py"))


@pytest.mark.real
@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_an_example_that_holds(package, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = import_module(package)
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    without, failures = set(), []
    for name in module.__all__:
        if callable(thing := getattr(module, name)):
            tests = finder.find(thing, name, globs=names)
            without |= set() if any(test.examples for test in tests) else {name}
            for test in tests:
                runner.run(test, out=failures.append)
    assert not failures, "".join(failures)
    assert not without


def test_what_is_left_out_is_found():
    def function(listed, *rest, in_prose, empty):
        """Takes `in_prose`.

        Args:
            listed: A description, which goes on to say
                in_prose: this is no entry.
            *rest: More.
            empty:

        Returns:
            in_prose: Nor is this.
        """

    @dataclass
    class Parent:
        """A parent.

        Attributes:
            old: A field.
        """

        old: int

        def overridden(self, x):
            """A method.

            Args:
                x: An argument.
            """

        @classmethod
        def inherited(cls, y):
            """A method."""

    @dataclass
    class Child(Parent):
        """A child."""

        new: int

        def overridden(self, x): ...
        def bare(self): ...
        def _private(self, z): ...

    assert gaps("function", function) == ["function(in_prose, empty)"]
    assert gaps("Child", Child) == [
        "Child(new)",
        "Child.bare has no docstring",
        "Child.inherited(y)",
    ]
