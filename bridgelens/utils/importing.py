"""Users' own classes, which protocols name as `module:Class`."""

from __future__ import annotations

import importlib
import inspect
import sys
from typing import Any

from ..errors import BridgelensError


def subclass(name: str, base: type) -> Any:
    """Imports the named class, which must be a complete subclass of `base`."""
    module, _, attribute = name.partition(":")
    parts, noun = module.split("."), base.__name__.lower()
    # Importing these starts programs, and no user's class lives in them.
    barred = parts[0] in sys.stdlib_module_names or "__main__" in parts[1:]
    if barred or not all(part.isidentifier() for part in [*parts, attribute]):
        raise BridgelensError(
            f"{name!r} cannot be a {noun}. For the class Mine in my_{noun}.py, write "
            f"my_{noun}:Mine, and give the file a name that Python's own modules do not have."
        )
    importlib.invalidate_caches()
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except (ImportError, SyntaxError) as error:
        raise BridgelensError(
            f"Cannot import the {noun} {name}: {error}. Its module must be installed, or lie "
            "beside the protocol or in the current folder."
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        home = base.__module__.rpartition(".")[0]
        raise BridgelensError(
            f"{module} has no subclass of {home}.{base.__name__} called {attribute}. "
            "Check the name."
        )
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))  # type: ignore[attr-defined]
        raise BridgelensError(f"The {noun} {name} is incomplete. Give it the methods {missing}.")
    return found
