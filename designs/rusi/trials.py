"""The stages of one set of materials: probe, read, patch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import bridgelens as bl

from ..patching.episodes import Episode, Pair, Question
from ..patching.locating import Located
from ..patching.procedure import Procedure
from ..patching.reading import activations, answers
from ..study import Artifact, Stage
from .materials import Case, Scene

PLACE, CONTROL_SPAN = "place", "control_span"
DIRECTIONS = 16
"""Random directions, which a transferred one must beat."""

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Trials:
    """Held-out cases, read and patched along the probe that the stage named `probe` fitted."""

    procedure: Procedure
    probe: str
    swept: frozenset[int] = frozenset()
    """The cases that are patched at every layer, for the curve."""

    def probing(self, cases: Sequence[Case]) -> Stage:
        ends = [_episode(case, end) for case in cases for end in (0, -1)]
        return self.procedure.probe_stage(self.probe, ends)

    def reading(self, name: str, cases: Sequence[Case]) -> Stage:
        return Stage(f"{name}-read", cases, self._read, batch_size=32)

    def patching(self, name: str, cases: Sequence[Case]) -> Stage:
        return Stage(f"{name}-patch", cases, self._patch, batch_size=32)

    def _read(
        self, model: bl.Model, cases: Sequence[Case], artifacts: Mapping[str, Artifact]
    ) -> Rows:
        """A row for each scene: where it lies along the probe, and what the model answers."""
        located = Located(artifacts[self.probe])
        places = [(case, level) for case in cases for level in range(len(case.scenes))]
        held = activations(model, [_episode(*place) for place in places], located.layers)
        # Without a subspace, every scene lies at 0.
        along = [
            held[PLACE, layer] @ located.subspace(PLACE, layer).sum(dim=0).numpy()
            for layer in located.layers
        ]
        rng = np.random.default_rng(self.procedure.seed)
        randoms = held[located.best] @ rng.standard_normal((model.width, DIRECTIONS))

        ends = [(case, level) for case, level in places if level in (0, len(case.scenes) - 1)]
        keys = [(case.number, level) for case, level in ends]
        answered = dict(zip(keys, _answers(model, ends), strict=True))
        return [
            {
                "group": str(case.number),
                "level": level,
                "layer": located.best[1],
                "layers": located.layers,
                "along": [float(values[row]) for values in along],
                "random": randoms[row].tolist(),
                **answered.get((case.number, level), {}),
                **_words(case.scenes[level]),
            }
            for row, (case, level) in enumerate(places)
        ]

    def _patch(
        self, model: bl.Model, cases: Sequence[Case], artifacts: Mapping[str, Artifact]
    ) -> Rows:
        rows, probe = [], artifacts[self.probe]
        for sweep in (True, False):
            pairs = [_pair(case) for case in cases if (case.number in self.swept) == sweep]
            found = self.procedure.patch_rows(model, pairs, probe, sweep)
            rows += [row | {"swept": sweep} for row in found]
        beside = [_pair(case, at_control=True) for case in cases if case.scenes[0].control]
        rows += [
            row | {"patch": CONTROL_SPAN, "swept": False}
            for row in replace(self.procedure, randoms=0).patch_rows(model, beside, probe, False)
            if row["patch"] == "subspace"
        ]
        return sorted(rows, key=lambda row: int(row["group"]))


def _pair(case: Case, at_control: bool = False) -> Pair:
    target, donor = (_episode(case, end, at_control) for end in (case.target, -1 - case.target))
    return Pair(target, donor)


def _episode(case: Case, level: int, at_control: bool = False) -> Episode:
    """Choices are sorted, so that an index means one answer at both ends of a case."""
    scene, label = case.scenes[level], str(level % len(case.scenes))
    questions = [
        Question(prompt, sorted([right, wrong]), int(right > wrong))
        for prompt, (_, right, wrong) in zip(scene.prompts(), scene.questions, strict=True)
    ]
    return Episode(
        scene.chat(),
        {PLACE: scene.control if at_control else scene.place},
        label,
        type=f"{case.words} {label}",
        group=str(case.number),
        split=case.split,
        questions=questions,
    )


def _answers(model: bl.Model, ends: Sequence[tuple[Case, int]]) -> Rows:
    """The right answers' probabilities: as they are, and with the place or its control masked."""
    episodes = [_episode(*end) for end in ends]
    scenes = [case.scenes[level] for case, level in ends]
    found = {"right": answers(model, episodes)}
    if all(scene.control for scene in scenes):
        found["masked"] = _masked(model, episodes, [scene.place for scene in scenes])
        found["control_masked"] = _masked(model, episodes, [scene.control for scene in scenes])
    elif any(scene.control for scene in scenes):
        raise bl.BridgelensError("Only some scenes have a control span. Give all one, or none.")
    return [
        {
            name: [p[q.answer] for p, q in zip(shares[row], episode.questions, strict=True)]
            for name, shares in found.items()
        }
        for row, episode in enumerate(episodes)
    ]


def _masked(
    model: bl.Model, episodes: Sequence[Episode], spans: Sequence[Any]
) -> list[list[list[float]]]:
    chats = [model.tokenize(episode.chat) for episode in episodes]
    spans = [span if isinstance(span, bl.Span) else bl.Span(span) for span in spans]
    hidden = [model.find(ids, s.text, within=s.within) for ids, s in zip(chats, spans, strict=True)]
    if not all(hidden):
        missing = spans[hidden.index([])].text
        raise bl.BridgelensError(f"{missing!r} is not in its scene. Give a text from the turns.")
    ctx = bl.Context(model, bl.Graph(bl.Mask("A", hidden)))
    ctx.feed({"A": [episode.chat for episode in episodes]})
    asked = zip(*(episode.questions for episode in episodes), strict=True)
    scores = ctx.score_many(
        "A", [([q.prompt for q in some], [q.choices for q in some]) for some in asked]
    )
    return [list(row) for row in zip(*(s.softmax(dim=-1).tolist() for s in scores), strict=True)]


def _words(scene: Scene) -> dict[str, Any]:
    """The scene as a report shows it."""
    lines = [(message["role"], message["content"]) for message in scene.chat()]
    for prompt, right, wrong in scene.questions:
        said = prompt if isinstance(prompt, str) else " → ".join(prompt)
        lines.append(("question", f"{said.strip()} [{right.strip()} | {wrong.strip()}]"))
    lines.append(("place", scene.place if isinstance(scene.place, str) else str(scene.place.text)))
    lines += [("control span", scene.control)] * bool(scene.control)
    return {"speakers": [speaker for speaker, _ in lines], "words": [words for _, words in lines]}
