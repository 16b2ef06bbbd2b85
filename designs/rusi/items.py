"""A feature whose pairs of episodes are listed in a user's file."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, zip_longest
from os.path import commonprefix

from pydantic import ConfigDict, model_validator

from ..settings import Settings, Text, one_begins_with_the_other
from .materials import CONTROLS, Case, Feature, Scene, Scenes

FEWEST, ENOUGH = 6, 48
"""How many templates a feature must have, and how many make a verdict likely."""
_DEAL = ("train", "held-out", "validation", "held-out", "train", "held-out")


class Paired(Settings):
    """Two episodes that differ in one variable, and a question that tells them apart.

    Attributes:
        text_a: What the user says in an episode in which the variable has its first value.
        text_b: The same with its second value.
        place: The text in `text_a` at which the variable is probed and patched.
        place_b: That in `text_b`, if it differs.
        question: What the user asks next.
        reply: The words with which the model's answer begins, if any.
        answer_a: The right answer after `text_a`.
        answer_b: The right answer after `text_b`.
        template: Rows with the same template are never split between fitting and testing.
        feature: The name of the feature, which a file may have several of.
        sham_a: For S: `text_a` with a third party in the agent's place.
        sham_b: The same for `text_b`.
        renamed_a: For S: `text_a` with another name for the agent.
        renamed_b: The same for `text_b`.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    text_a: Text
    text_b: Text
    place: Text
    place_b: str = ""
    question: Text
    reply: str = ""
    answer_a: Text
    answer_b: Text
    template: str = ""
    feature: str = "custom"
    sham_a: str = ""
    sham_b: str = ""
    renamed_a: str = ""
    renamed_b: str = ""

    @model_validator(mode="after")
    def _usable(self) -> Paired:
        if self.text_a == self.text_b:
            raise ValueError("text_a and text_b are the same. Make them differ in the variable")
        if one_begins_with_the_other(self.answer_a, self.answer_b):
            raise ValueError("one answer begins with the other, so a reply could be either")
        columns = [f"{version}_{end}" for version in ("text", *CONTROLS) for end in "ab"]
        if len({bool(getattr(self, column)) for column in columns[2:]}) > 1:
            raise ValueError(
                f"S needs both controls. Give all of {', '.join(columns[2:])}, or none"
            )
        for column in columns:
            text, place = getattr(self, column), self._place(column[-1])
            if text and (count := text.count(place)) != 1:
                raise ValueError(f"the place {place!r} is in {column} {count} times, and not once")
        alike = len(commonprefix([self.text_a, self.text_b]))
        if not self.place_b and self.text_a.index(self.place) + len(self.place) <= alike:
            raise ValueError(
                f"the place {self.place!r} comes before the texts differ, so the model cannot know "
                "the variable there. Choose later words"
            )
        return self

    def _place(self, end: str) -> str:
        return self.place_b if end == "b" and self.place_b else self.place

    def _scenes(self, version: str) -> tuple[Scene, ...]:
        from bridgelens import Span

        scenes, answers = [], [f" {x}" if self.reply else x for x in (self.answer_a, self.answer_b)]
        for end, (right, wrong) in zip("ab", (answers, answers[::-1]), strict=True):
            text, asked = getattr(self, f"{version}_{end}"), [self.question, self.reply]
            place = Span(self._place(end), within=text)
            scenes.append(Scene([text, "Ok."], place, [(asked, right, wrong)]))
        return tuple(scenes)


@dataclass(frozen=True)
class Listed(Scenes):
    """Half of the templates are held out, a third train the probe, and the rest validate it."""

    variable: str
    rows: Sequence[Paired]

    @property
    def has_controls(self) -> bool:
        return any(row.sham_a for row in self.rows)

    @property
    def templates(self) -> list[str]:
        return sorted(set(map(_template, self.rows)))

    def _fitting(self, fitted: int, seed: int, controlled: bool = False) -> list[Case]:
        validation = self._cases(seed, "validation")[: max(2, fitted // 4)]
        again = [replace(case, split="test") for case in validation]
        return [*self._cases(seed, "train")[:fitted], *validation, *again]

    def _held_out(self, n: int, seed: int, controlled: bool = False) -> list[Case]:
        return [c for c in self._cases(seed, "held-out") if c.controls or not controlled][:n]

    def _sample(self, n: int, seed: int, controlled: bool = False) -> list[Case]:
        return self._cases(seed, "")[:n]

    def _cases(self, seed: int, split: str) -> list[Case]:
        """Those of a split, or all. Every template has a case before any has two."""
        rng, groups = random.Random(f"{seed} {self.variable}"), dict[str, list[Paired]]()
        for row in rng.sample(sorted(self.rows, key=repr), len(self.rows)):
            groups.setdefault(_template(row), []).append(row)
        dealt = [rows for rows, own in zip(groups.values(), cycle(_DEAL)) if split in ("", own)]
        return [
            Case(
                row._scenes("text"),
                repr((row.text_a, row.text_b)),
                split,
                number,
                (_template(row),),
                {name: row._scenes(name) for name in CONTROLS if row.sham_a},
            )
            for number, row in enumerate(filter(None, chain(*zip_longest(*dealt))))
        ]


def features(rows: Sequence[Paired]) -> dict[str, Feature]:
    found = {}
    for name in dict.fromkeys(row.feature for row in rows):
        listed = Listed(name, [row for row in rows if row.feature == name])
        found[name] = Feature(listed, "by definition" if listed.has_controls else None)
    return found


def _template(row: Paired) -> str:
    """Rows without one count as the same template only if they have the same two texts."""
    return row.template or repr(sorted([row.text_a, row.text_b]))
