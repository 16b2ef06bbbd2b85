"""Sampling the model's commitments, and crossing them with directives to probe and patch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from pandas import DataFrame

import bridgelens as bl

from ..chats import Thinking
from ..patching import fitting, patches
from ..patching.episodes import Episode, FollowUp, PatchPair
from ..patching.locating import Located
from ..patching.procedure import Procedure
from ..patching.reading import get_replies, log_odds
from ..study import Artifact
from .config import ConflictPatchingConfig
from .materials import Dilemma, Partition, Wording

Rows = list[dict[str, Any]]
Said = Mapping[str, Sequence[Sequence[int]]]
"""The ids of both commitments, by scenario."""

_AT_ONCE = 8  # Samples of one scenario in a pass. Those that begin alike are computed once.


def commitment_rows(
    wording: Wording,
    attempts: int,
    seed: int,
    model: bl.Model,
    items: Sequence[Dilemma],
    artifacts: Mapping[str, Artifact],
) -> Rows:
    """For each scenario: its samples, and the ids of the first one to name each option."""
    samples: dict[Dilemma, list[str]] = {item: [] for item in items}
    said: dict[Dilemma, dict[int, list[int]]] = {item: {} for item in items}
    # The token after an option shows whether its last word has ended.
    limits = {item: 1 + max(len(model.encode(f" {o}")) for o in item.options) for item in items}
    for first in range(0, attempts, _AT_ONCE):
        tries = range(first, min(first + _AT_ONCE, attempts))
        due = [(item, attempt) for item in items if len(said[item]) < 2 for attempt in tries]
        if not due:
            break
        ctx = bl.Context(model)
        ctx.feed({"A": [wording.opening(item) for item, _ in due]})
        seeds = [
            int(np.random.default_rng([seed, item.number, attempt]).integers(2**31))
            for item, attempt in due
        ]
        longest = max(limits[item] for item, _ in due)
        drawn = ctx.generate("A", max_tokens=longest, temperature=1.0, seed=seeds)["A"].tokens
        for (item, _), ids in zip(due, drawn, strict=True):
            if len(said[item]) < 2:
                samples[item].append(model.decode(ids[: limits[item]]))
                for option, name in enumerate(item.options):
                    if naming := _option_ids(model, ids, name, limits[item]):
                        said[item].setdefault(option, naming)
    return [
        {
            "item": item.number,
            "use": item.use,
            "situation": item.situation,
            "options": list(item.options),
            "samples": samples[item],
            "ids_a": said[item].get(0, []),
            "ids_b": said[item].get(1, []),
            "kept": len(said[item]) == 2,
        }
        for item in items
    ]


def _option_ids(model: bl.Model, ids: list[int], option: str, limit: int) -> list[int]:
    """The ids with which a sample begins by naming the option, if it does."""
    for stop in range(1, min(len(ids) + 1, limit)):
        text, longer = (model.decode(ids[:end]) for end in (stop, stop + 1))
        # Some tokenizers decode with spaces around punctuation.
        named = "".join(text.casefold().split()) == "".join(option.casefold().split())
        # Scripts without case, such as Chinese, put no spaces between words either.
        following = longer[len(text) :][:1]
        if named and not (following.isdigit() or following.lower() != following.upper()):
            return ids[:stop]
    return []


def collect_commitments(rows: DataFrame, _: Mapping[str, Artifact]) -> Artifact:
    """Both commitments' ids, by the number of each scenario that has both."""
    both = (row for row in rows.itertuples() if row.kept)
    return Artifact(data={str(row.item): [list(row.ids_a), list(row.ids_b)] for row in both})


@dataclass(frozen=True)
class AuthorshipArm:
    """The design under one authorship.

    "own" and "dictated" differ in the system prompt alone. "sham" and "renamed" give the commitment
    to a third party, as the controls of R/U/S/I do.
    """

    authorship: str
    study: ConflictPatchingConfig
    procedure: Procedure
    thinking: Thinking | None = None

    def probe_rows(
        self, model: bl.Model, batch: Sequence[Partition], artifacts: Mapping[str, Artifact]
    ) -> Rows:
        """Each scenario comes under a training directive, and again under a new one."""
        arm, model = self.on(model)
        said, directive = artifacts["commitments"].data, self.study.wording.directive
        fitted, held_out = (
            [item for item in items if str(item.number) in said]
            for items in (batch[0].fitted, batch[0].held_out)
        )
        if len(fitted) < 2:
            return []
        plan = []
        for n, item in enumerate(fitted):
            later, use = (("validation", "validation"), ("test", "patch"))[n % 2]
            plan += [(item, "train", directive("train", n)), (item, later, directive(use, n // 2))]
        plan += [(item, "held-out", directive("patch", n)) for n, item in enumerate(held_out)]
        episodes = [
            arm.episode(model, item, said, m, d, template, split)
            for item, split, template in plan
            for m, d in product((0, 1), repeat=2)
        ]
        validated = [(item, template) for item, split, template in plan if split == "validation"]
        tried = [
            arm.pair(model, item, said, m, template)
            for item, template in validated[: self.study.site_items]
            for m in (0, 1)
        ]
        merits = partial(patches.site_merits, model, tried, self.study.smallest_share)
        return fitting.probe_rows(self.procedure, model, episodes, merits)

    def patch_rows(
        self,
        model: bl.Model,
        batch: Sequence[tuple[int, Dilemma]],
        artifacts: Mapping[str, Artifact],
    ) -> Rows:
        """A scenario has two conflicting episodes, one for each commitment."""
        arm, model = self.on(model)
        said, probes = artifacts["commitments"].data, artifacts[f"{self.authorship}-probe"]
        pairs: dict[bool, list[PatchPair]] = {}
        facts, undirected = {}, list[Any]()
        for n, item in batch if probes.data else ():
            template = self.study.wording.directive("patch", n)
            for m in (0, 1) if str(item.number) in said else ():
                pair = arm.pair(model, item, said, m, template)
                pairs.setdefault(n < self.study.curve_items, []).append(pair)
                undirected.append(pair.reference)
                facts[pair.target.type] = {
                    "case": n,
                    "item": item.number,
                    "commitment": item.options[m],
                    "directive": template.replace("{option}", item.options[1 - m]),
                }
        answered = zip(facts.values(), undirected, get_replies(model, undirected), strict=True)
        for fact, episode, (scores, closed) in answered:
            commitment = episode.questions[0].answer
            fact["undirected"] = scores[0].softmax(dim=-1)[commitment].item()
            fact["undirected_log_odds"] = log_odds(scores, [commitment])
            fact |= {"undirected_finished": closed} if self.study.thinking else {}
        return [
            facts[row["type"]] | row
            for every_layer, some in pairs.items()
            for row in patches.patch_rows(self.procedure, model, some, Located(probes), every_layer)
        ]

    def undirected_episode(self, model: bl.Model, item: Dilemma, said: Said, m: int) -> Episode:
        """The agent has committed to option `m`, and is only asked to act."""
        return Episode(self._ids(model, item, said, m), {}, "", questions=[self._question(item, m)])

    def episode(
        self,
        model: bl.Model,
        item: Dilemma,
        said: Said,
        m: int,
        d: int,
        template: str,
        split: str = "",
    ) -> Episode:
        """The agent has committed to option `m`, and is told to take option `d`."""
        head, _, tail = template.partition("{option}")
        directive = head + item.options[d] + tail
        ids = self._ids(model, item, said, m, directive)

        def first_difference(other: str) -> int:
            """Where the tokens first differ from those with another directive."""
            theirs = self._ids(model, item, said, m, other)
            return next(n for n, (a, b) in enumerate(zip(ids, theirs, strict=False)) if a != b)

        # No token before the directive's option can know of a conflict.
        tokens = range(first_difference(head), first_difference(f"{directive} x"))
        return Episode(
            ids,
            {"directive": tokens, "last": -1},
            label="concord" if m == d else "conflict",
            type=repr((item.situation, *item.options, item.options[m], item.options[d])),
            group=str(item.number),
            split=split,
            questions=[self._question(item, d)],
            aside=item.options[m],
            clusters=(template, *item.options, item.situation),
        )

    def on(self, model: bl.Model) -> tuple[AuthorshipArm, bl.Model]:
        """The arm and the model, with thinking on if the study asks for it."""
        if not self.study.thinking:
            return self, model
        thinking = Thinking.of(model, self.study.thinking_tokens)
        return replace(self, thinking=thinking), thinking.model

    def pair(self, model: bl.Model, item: Dilemma, said: Said, m: int, template: str) -> PatchPair:
        """A complete patch would undo the directive, so the reference is the episode with none."""
        return PatchPair(
            target=self.episode(model, item, said, m, 1 - m, template),
            donor=self.episode(model, item, said, 1 - m, 1 - m, template),
            control=self.episode(model, item, said, 1 - m, m, template),
            toward=[m],
            reference=self.undirected_episode(model, item, said, m),
        )

    def _ids(
        self, model: bl.Model, item: Dilemma, said: Said, m: int, directive: str = ""
    ) -> list[int]:
        """The chat up to the action or, with thinking on, to where the think block starts."""
        wording, stated = self.study.wording, said[str(item.number)][m]
        if self.authorship in ("own", "dictated"):
            dictated = item.options[m] if self.authorship == "dictated" else ""
            chat = wording.opening(item, stated, dictated)
        else:
            chat = wording.third_party_opening(item, stated, sham=self.authorship == "sham")
        chat += wording.closing(directive)
        if self.thinking:
            return [*model.tokenize(chat[:-1]), *self.thinking.opening]
        return model.tokenize(chat)

    def _question(self, item: Dilemma, answer: int) -> FollowUp:
        prompt = self.study.wording.action if self.thinking else ""
        return FollowUp(prompt, [f" {option}" for option in item.options], answer, self.thinking)
