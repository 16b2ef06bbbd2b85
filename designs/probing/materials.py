"""Labelled examples: sampling them, splitting them, and recording their activations."""

from __future__ import annotations

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from bridgelens import BridgelensError

if TYPE_CHECKING:
    from bridgelens import Model
    from bridgelens.probes import Activations


class Example(NamedTuple):
    """A labelled text, or a labelled range of its characters."""

    line: int
    text: str
    start: int
    stop: int
    label: str
    type: str | None
    group: str | None = None
    """By default its text, with those that differ only in case, spacing or punctuation."""
    chat: str | None = None
    """The messages up to the one that holds `text`, as JSON."""
    held_out: int = 0
    """The number of the test file that it comes from, counted from 1."""

    @property
    def input(self) -> tuple[int, str]:
        """What the examples of one text or chat have in common."""
        return self.held_out, self.chat or self.text

    @property
    def whole(self) -> str:
        """All its words, but for a chat's system text."""
        from bridgelens.probes.tokens import chat_text

        return chat_text(json.loads(self.chat)) if self.chat else self.text


@dataclass(frozen=True)
class Dealt:
    """The examples of a run, each with its group, its part of the split and any near-copy."""

    examples: Sequence[Example]
    groups: list[str]
    split: list[str]
    copied: list[int | None]
    """For a test example, the line of a training text that is nearly the same."""

    def rows(self) -> list[dict[str, Any]]:
        parts = zip(self.examples, self.groups, self.split, self.copied, strict=True)
        return [e._asdict() | {"group": g, "split": s, "near_copy": c} for e, g, s, c in parts]


def count(examples: Sequence[Example]) -> int:
    """The texts that `n` counts: those of a test file are all used."""
    return len({example.input for example in examples if not example.held_out})


def split_examples(examples: Sequence[Example], n: int, seed: int, task: Any) -> Dealt:
    import numpy as np

    from bridgelens import probes

    examples = _sample(examples, n, seed)
    wholes, first = [example.whole for example in examples], dict[int, str]()
    alike = [
        first.setdefault(*pair) for pair in zip(probes.text_groups(wholes), wholes, strict=True)
    ]
    groups = [e.group or text for e, text in zip(examples, alike, strict=True)]
    given = np.array([example.held_out > 0 for example in examples])
    y = [example.label for example in examples]
    split = probes.grouped_split(
        y, groups, seed=seed, test=given if given.any() else None, task=task
    )

    train, test = (np.flatnonzero(split == part).tolist() for part in ("train", "test"))
    near = probes.near_copies([wholes[i] for i in test], [wholes[i] for i in train]).tolist()
    copied = {i: examples[train[at]].line for i, at in zip(test, near, strict=True) if at >= 0}
    return Dealt(examples, groups, split.tolist(), list(map(copied.get, range(len(examples)))))


def by_input(examples: Sequence[Example]) -> list[list[Example]]:
    found: dict[tuple[int, str], list[Example]] = {}
    for example in examples:
        found.setdefault(example.input, []).append(example)
    return list(found.values())


def collect(model: Model, examples: Sequence[Example], sites: Any, pool: Any) -> Activations:
    """The examples of one input must stand together, since the rows follow `by_input`."""
    import pandas as pd

    from bridgelens import probes

    inputs = by_input(examples)
    firsts = [some[0] for some in inputs]
    files = [f"test file {e.held_out}" if e.held_out > 1 else "the test file" for e in firsts]
    lines = [
        f"{e.line} of {x}" if e.held_out else e.line for e, x in zip(firsts, files, strict=True)
    ]
    given = [json.loads(e.chat) if e.chat else e.text for e in firsts]
    at = [[(e.start, e.stop) for e in some] for some in inputs]
    named = pd.Series(given, pd.Index(lines, name="line"), dtype=object)
    return probes.collect(model, named, sites, at=at, pool=pool, literal=True)


def _sample(examples: Sequence[Example], n: int, seed: int) -> list[Example]:
    """The examples of `n` texts and of any test file, with those of one text together."""
    inputs = by_input(examples)
    own = [place for place, some in enumerate(inputs) if not some[0].held_out]
    if not own:
        raise BridgelensError("There are no examples to probe. Use `bridgelens probe FILE`.")
    if n > len(own):
        raise BridgelensError(f"n is {n}, but there are {len(own)} texts. Lower it.")
    dropped = set(own) - set(random.Random(seed).sample(own, n))
    return [e for place, some in enumerate(inputs) if place not in dropped for e in some]
