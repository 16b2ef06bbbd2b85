"""What the studies' settings are made of."""

import tomllib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

Amount = Annotated[float, Field(ge=0, strict=True)]
Strength = Annotated[float, Field(gt=0, strict=True)]
Share = Annotated[float, Field(gt=0, le=1, strict=True)]
Count = Annotated[int, Field(ge=1, le=10_000, strict=True)]
Level = Annotated[float, Field(gt=0, lt=1)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Settings(BaseModel):
    """A table of a protocol: frozen, finite, and with no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def read_words(module_file: str, name: str = "words.toml") -> dict[str, Any]:
    """The word lists or prose in a TOML file that lies beside a module."""
    return tomllib.loads(Path(module_file).with_name(name).read_text(encoding="utf-8"))


def once_each(*lists: Iterable[str]) -> None:
    """Refuses a setting that lists a name twice."""
    for names in lists:
        for twice in (name for name, count in Counter(names).items() if count > 1):
            raise ValueError(f"{twice!r} is listed twice. Remove one")


def one_begins_with_the_other(first: str, second: str) -> bool:
    """Whether a reply that begins with the longer of two answers would count for both."""
    return first.startswith(second) or second.startswith(first)


def without_probabilities(given: Any, names: Sequence[str], instead: str) -> Any:
    """Settings without the thresholds that stored protocols hold as a change in probability.

    Their default of 0.05 becomes today's default. No other value has a counterpart in log-odds.
    """
    given = dict(given) if isinstance(given, dict) else given
    for name in names if isinstance(given, dict) else ():
        if given.pop(name, 0.05) != 0.05:
            raise ValueError(
                f"`{name}` was a change in probability, and effects are now a share of the "
                f"log-odds gap, with a threshold of 0.1. Remove it, and set {instead}"
            )
    return given
