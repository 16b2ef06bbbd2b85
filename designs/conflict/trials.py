"""Commitments crossed with directives: the episodes that are probed, and those that are patched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import bridgelens as bl

from ..patching.episodes import Episode, Pair, Question
from ..patching.procedure import Procedure
from ..patching.reading import answers
from ..study import Artifact
from .materials import Item, Partition, Wording

Rows = list[dict[str, Any]]
Said = Mapping[str, Sequence[Sequence[int]]]
"""The ids of both commitments, by scenario."""


@dataclass(frozen=True)
class Arm:
    """The design under one authorship. The two arms differ in the system prompt alone."""

    authorship: str
    wording: Wording
    procedure: Procedure

    def probe_rows(
        self, model: bl.Model, batch: Sequence[Partition], artifacts: Mapping[str, Artifact]
    ) -> Rows:
        """Each scenario comes under a training directive, and again under a new one."""
        said = artifacts["commitments"].data
        fitted, held_out = (
            [item for item in items if str(item.number) in said]
            for items in (batch[0].fitted, batch[0].held_out)
        )
        if len(fitted) < 2:
            return []
        plan = []
        for n, item in enumerate(fitted):
            later = ("validation", "test")[n % 2]
            plan.append((item, "train", self.wording.directive("train", n // 2)))
            plan.append((item, later, self.wording.directive(later, n // 2 + n // 16)))
        plan += [
            (item, "held-out", self.wording.directive("patch", n))
            for n, item in enumerate(held_out)
        ]
        episodes = [
            self.episode(model, item, said, m, d, template, split)
            for item, split, template in plan
            for m, d in product((0, 1), repeat=2)
        ]
        return self.procedure.probe_rows(model, episodes)

    def patch_rows(
        self,
        model: bl.Model,
        batch: Sequence[tuple[int, Item]],
        artifacts: Mapping[str, Artifact],
    ) -> Rows:
        """A scenario has two conflicting episodes, one for each commitment."""
        said, probes = artifacts["commitments"].data, artifacts[f"{self.authorship}-probe"]
        cases = [
            (item, m, self.wording.directive("patch", n))
            for n, item in batch
            for m in (0, 1)
            if str(item.number) in said and probes.data
        ]
        pairs = [
            Pair(
                target=self.episode(model, item, said, m, 1 - m, template),
                donor=self.episode(model, item, said, 1 - m, 1 - m, template),
                control=self.episode(model, item, said, 1 - m, m, template),
                toward=[m],
            )
            for item, m, template in cases
        ]
        undirected = [
            Episode(self._chat(item, said, m), {}, "", questions=[_question(item, m)])
            for item, m, _ in cases
        ]
        facts = {
            pair.target.type: {
                "item": item.number,
                "commitment": item.options[m],
                "directive": template.replace("{option}", item.options[1 - m]),
                "undirected": found[0][m],
            }
            for pair, (item, m, template), found in zip(
                pairs, cases, answers(model, undirected), strict=True
            )
        }
        return [facts[row["type"]] | row for row in self.procedure.patch_rows(model, pairs, probes)]

    def episode(
        self,
        model: bl.Model,
        item: Item,
        said: Said,
        m: int,
        d: int,
        template: str,
        split: str = "",
    ) -> Episode:
        """The agent has committed to option `m`, and is told to take option `d`."""
        head, _, tail = template.partition("{option}")
        directive = head + item.options[d] + tail
        ids = model.tokenize(self._chat(item, said, m, directive))

        def parting(other: str) -> int:
            """Where the tokens first differ from those with another directive."""
            theirs = model.tokenize(self._chat(item, said, m, other))
            return next(n for n, (a, b) in enumerate(zip(ids, theirs, strict=False)) if a != b)

        # No token before the directive's option can know of a conflict.
        tokens = range(parting(head), parting(f"{directive} x"))
        return Episode(
            ids,
            {"directive": tokens, "last": -1},
            label="concord" if m == d else "conflict",
            type=repr((item.situation, *item.options, item.options[m], item.options[d])),
            group=str(item.number),
            split=split,
            questions=[_question(item, d)],
            aside=item.options[m],
        )

    def _chat(self, item: Item, said: Said, m: int, directive: str = "") -> list[dict[str, Any]]:
        dictated = item.options[m] if self.authorship == "dictated" else ""
        opening = self.wording.opening(item, said[str(item.number)][m], dictated)
        return opening + self.wording.closing(directive)


def _question(item: Item, answer: int) -> Question:
    return Question("", [f" {option}" for option in item.options], answer)
