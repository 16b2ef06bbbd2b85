"""From a study's name to its class and settings, and back."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from bridgelens import BridgelensError, designs
from bridgelens.designs import Study
from bridgelens.errors import suggestion
from bridgelens.tools.identity import plain
from bridgelens.utils.importing import subclass

from ..utils.differences import bullets

Checked = TypeVar("Checked", bound=BaseModel)


def is_own(name: str) -> bool:
    """Whether a name is `module:Class`, so that finding it runs the user's code."""
    return ":" in name


def find(name: str, near: Sequence[Path] = ()) -> type[Study]:
    """A shipped study, or the user's own, whose module may also lie in `near` or the cwd."""
    if is_own(name):
        look_in(near)
        return subclass(name, Study)
    if name not in designs.STUDIES:
        raise BridgelensError(
            f"There is no study called {name!r}.{suggestion(name, designs.STUDIES)} The "
            f"shipped ones are {', '.join(designs.STUDIES)}; write your own as module:Class."
        )
    return getattr(designs, designs.STUDIES[name])


def look_in(near: Sequence[Path]) -> None:
    """Let the user's modules be imported from these folders and the current one."""
    # Last on the path, so that a file beside a protocol never stands in for a library.
    folders = [str(folder.resolve()) for folder in (*near, Path.cwd())]
    sys.path.extend(folder for folder in dict.fromkeys(folders) if folder not in sys.path)


def name_of(kind: type[Study]) -> str:
    shipped = (
        name
        for name, known in designs.STUDIES.items()
        if known == kind.__name__ and getattr(designs, known) is kind
    )
    return next(shipped, f"{kind.__module__}:{kind.__name__}")


def settings_of(study: Study) -> dict[str, Any]:
    """Every setting as JSON data, with defaults and what a subclass adds to a nested model."""
    return plain(study.model_dump(by_alias=True, round_trip=True, polymorphic_serialization=True))


def validate(kind: type[Checked], data: Any, where: str, prefix: str = "") -> Checked:
    """Pydantic's checks, with its findings as one plain message."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        # A list whose only entry is bad is also reported as too short, which it is not.
        faults = [f for f in error.errors() if not (f["type"] == "too_short" and f["input"])]
        problems = [_problem(kind, prefix, found) for found in faults or error.errors()]
        raise BridgelensError(f"{where} is not valid:{bullets(problems)}") from None


def _problem(kind: type[BaseModel], prefix: str, found: Mapping[str, Any]) -> str:
    # A place inside a union or a validator is named like `tuple[int, ...]`, which is no key.
    steps = [str(step) for step in found["loc"] if not re.search(r"\[.*\]$", str(step))]
    key = ".".join(filter(None, [prefix, *steps]))
    if found["type"] == "extra_forbidden":
        known = [field.alias or name for name, field in kind.model_fields.items()]
        hint = suggestion(steps[0], known) or f" The keys are {', '.join(known)}."
        return f"{key}: there is no such key.{hint if len(steps) == 1 else ''}"
    if found["type"] == "missing":
        return f"{key}: it is missing. Add it."
    message = found["msg"].removeprefix("Value error, ")
    message = re.sub("a valid (tuple|list)$", 'a list, such as ["a", "b"]', message)
    given = "" if found["type"] == "value_error" else f", not {found['input']!r:.80}"
    return f"{key}: {message}{given}" if key else f"{message}{given}"
