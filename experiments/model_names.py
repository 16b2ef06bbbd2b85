"""One folder of weights has many spellings, and is one model under all of them."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def normalised(model: str) -> str:
    """A folder without `./` and the like. What is no folder here must not turn into a hub name."""
    return str(Path(model)) if model and os.path.isdir(model) else model.rstrip("/")  # noqa: PTH112


def respelled(model: Any, like: Any) -> str:
    """`like` if the two are the same folder, and else `model`. The weights are checked apart."""
    with suppress(OSError, ValueError, RuntimeError):
        if Path(model) == Path(like) or Path(model).expanduser().samefile(Path(like).expanduser()):
            return like
    return model


def spellings(model: str) -> list[str]:
    """The names under which an earlier run may have had this model, its own first."""
    if not os.path.isdir(model):  # noqa: PTH112 (it takes a name that is too long)
        return [model]
    whole, names = Path(model).absolute(), [model]
    if whole.is_relative_to(Path.cwd()):
        names += [str(near := whole.relative_to(Path.cwd())), f"./{near}"]
    return list(dict.fromkeys([*names, str(whole)]))
