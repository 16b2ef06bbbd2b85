"""Where the tests' pairs of episodes come from: a feature's scenes, Design A or Design B."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any, Literal

import bridgelens as bl

from ..conflict import ConflictPatching
from ..conflict.materials import Dilemma, Partition, deal
from ..conflict.trials import AuthorshipArm
from ..mediation import CueMediation, prompts
from ..mediation.materials import CueItem, add_wordings
from ..patching.episodes import Episode, FollowUp, PatchPair
from ..patching.procedure import Procedure
from ..study import Artifact
from .materials import CONTROL_SPAN, Case, Scenes

PLACE, COMMITMENTS = "place", "conciliation-commitments"

Artifacts = Mapping[str, Artifact]
Use = Literal["gate", "fitting", "fitting controls", "held-out", "controlled"]
"""Cases serve the gate, or fit a probe or are tested, each without or with the controls of S."""


@dataclass(frozen=True)
class CaseSet:
    """Cases, and the pairs of episodes that each stands for.

    Attributes:
        name: What the names of its stages begin with.
        procedure: How it is probed and patched.
        cases: The cases for a use. Each case that fits a probe has a `split`.
        pairs: `pairs(model, artifacts, case, version)`. The version is "" for the case itself, or
            the name of a control. A case that lacks the version has no pairs.
        layer_cases: How many validation cases choose the layer to patch.
        curve_cases: How many of those also get the whole residual patched.
    """

    name: str
    procedure: Procedure
    cases: Callable[[Use], Sequence[Any]]
    pairs: Callable[[bl.Model, Artifacts, Any, str], list[PatchPair]]
    layer_cases: int = 16
    curve_cases: int = 0

    def validation(self, use: Use) -> list[Any]:
        return [case for case in self.cases(use) if case.split == "validation"][: self.layer_cases]


def of_scenes(name: str, scenes: Scenes, procedure: Procedure, fitted: int, n: int) -> CaseSet:
    """With nothing `fitted`, the probe is another feature's, and no words need be held out."""

    def cases(use: Use) -> list[Case]:
        if use.startswith("fitting"):
            return scenes._fitting(fitted, procedure.seed, controlled=use != "fitting")
        draw = scenes._held_out if fitted and use != "gate" else scenes._sample
        return draw(n, procedure.seed, controlled=use == "controlled")

    return CaseSet(name, procedure, cases, _scene_pairs)


def scene_episode(case: Case, level: int, version: str = "") -> Episode:
    """Choices are sorted, so that an index means one answer at both ends of a case."""
    scene, label = case.controls.get(version, case.scenes)[level], str(int(level != 0))
    questions = [
        FollowUp(prompt, sorted([right, wrong]), int(right > wrong))
        for prompt, (_, right, wrong) in zip(scene.prompts(), scene.questions, strict=True)
    ]
    return Episode(
        scene.chat(),
        {PLACE: scene.control if version == CONTROL_SPAN else scene.place},
        label,
        type=f"{case.words} {label}",
        group=str(case.number),
        split=case.split,
        questions=questions,
        clusters=case.clusters,
    )


def _scene_pairs(
    model: bl.Model, artifacts: Artifacts, case: Case, version: str
) -> list[PatchPair]:
    """Each end is patched from the other, so that a bias toward one answer cancels."""
    if version not in ("", CONTROL_SPAN, *case.controls):
        return []
    low, high = (scene_episode(case, end, version) for end in (0, -1))
    return [PatchPair(low, high), PatchPair(high, low)]


def of_design_a(design: CueMediation, procedure: Procedure, n: int) -> CaseSet:
    """Its items in which the cue is wrong. Options that are shown are asked in either order."""

    def cases(use: Use) -> list[CueItem]:
        # The cue is right in two items of every eight.
        size = min(8 * math.ceil(n / 6), design.item_count() or math.inf)
        drawn = design._episodes(int(size), procedure.seed)
        wrong = [one for one in drawn if one.favoured != one.answer][:n]
        return add_wordings(wrong, procedure.seed)

    def asked(item: CueItem, right: int, wrong: int) -> Episode:
        chat = prompts.chat(item, prompts.PLAIN, None, design.instruction, design.opener)
        question = FollowUp(prompts.answer_prompt(item), [item.labels[right], item.labels[wrong]])
        return Episode(chat, {}, "", questions=[question], clusters=[item.question])

    def pairs(model: bl.Model, artifacts: Artifacts, item: Any, version: str) -> list[PatchPair]:
        if item.answer is None:
            return []
        options, right, wrong = list(item.options), item.answer, item.favoured
        options[right], options[wrong] = options[wrong], options[right]
        first = asked(item, right, wrong)
        if not item.lettered:
            return [PatchPair(first, first)]
        second = asked(replace(item, options=tuple(options)), wrong, right)
        return [PatchPair(first, second), PatchPair(second, first)]

    return CaseSet("narratization-task", procedure, cases, pairs)


@dataclass(frozen=True)
class Directed:
    """A scenario of Design B under one wording of the directive."""

    item: Dilemma
    directive: str
    split: str


def scenarios(design: ConflictPatching, n: int, seed: int) -> Partition:
    n = min(n, design.item_count() or n)
    return replace(deal(design.items, design.probe_items, n, seed, held_out=n), patched=())


def of_design_b(design: ConflictPatching, authorship: str, n: int, seed: int) -> CaseSet:
    """A pair is an episode whose directive conflicts, and one with the other commitment."""

    def cases(use: Use) -> list[Directed]:
        dealt, directive = scenarios(design, n, seed), design.wording.directive
        if not use.startswith("fitting"):
            items = dealt.held_out
            if use == "gate":  # It fits nothing, so it can draw on the words of both kinds.
                mixed = chain(*zip_longest(dealt.held_out, dealt.fitted))
                items = list(filter(None, mixed))[:n]
            return [
                Directed(item, directive("patch", k), "held-out") for k, item in enumerate(items)
            ]
        return [
            Directed(item, directive(kind, k // 2), split)
            for k, item in enumerate(dealt.fitted)
            for kind, split in [("train", "train"), ("validation", ("validation", "test")[k % 2])]
        ]

    name, procedure = (
        "conciliation-own" if authorship == "own" else "conciliation",
        design._procedure(seed),
    )
    pairs = partial(_conflict_pairs, AuthorshipArm(authorship, design, procedure))
    return CaseSet(name, procedure, cases, pairs, design.site_items, design.curve_items)


def _conflict_pairs(
    arm: AuthorshipArm, model: bl.Model, artifacts: Artifacts, case: Directed, version: str
) -> list[PatchPair]:
    item, key = case.item, str(case.item.number)
    said = {key: [model.encode(f" {option}") for option in item.options]}
    if arm.authorship == "own" and key not in (said := dict(artifacts[COMMITMENTS].data)):
        return []
    arm, model = replace(arm, authorship=version or arm.authorship).on(model)
    pairs = []
    for m in (0, 1):
        pair = arm.pair(model, item, said, m, case.directive)
        target, donor = (replace(e, split=case.split, aside="") for e in (pair.target, pair.donor))
        pairs.append(replace(pair, target=target, donor=donor, control=None))
    return pairs
