"""The stages of one set of materials: baseline, probe, read, patch and controls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from pandas import DataFrame

import bridgelens as bl
from bridgelens import stats

from ..analysis.effects import clusters
from ..patching.episodes import Episode, Pair, Question, tokenise
from ..patching.locating import Located, choose
from ..patching.patches import Extent
from ..patching.procedure import Procedure
from ..patching.reading import activations, answers, ask, opened
from ..study import Artifact, Stage
from .materials import CONTROLS, Case, Scene
from .verdicts import BASELINE

PLACE, CONTROL_SPAN = "place", "control_span"
DIRECTIONS = 16
"""Random directions, which a transferred one must beat."""

Rows = list[dict[str, Any]]
Artifacts = Mapping[str, Artifact]


@dataclass(frozen=True)
class Trials:
    """The stages of some materials, which follow the probe that the stage `probe` fitted."""

    procedure: Procedure
    probe: str
    guards: Sequence[str] = ()
    """Baseline stages. If the model has clearly failed one, nothing more is run."""
    swept: int = 0
    """How many cases are patched at every layer, for the curve."""

    def baseline(self, name: str, cases: Sequence[Case]) -> Stage:
        stage = self._stage(f"{name}-baseline", cases, _baseline_rows)
        return replace(stage, fit=_failed, selects=True)

    def probing(self, cases: Sequence[Case]) -> Stage:
        """Its one item is all of the episodes, since a probe needs them together."""
        ends = tuple(_episode(case, end) for case in cases for end in (0, -1))
        return replace(self._stage(self.probe, [ends], self._probe), fit=choose)

    def reading(self, name: str, cases: Sequence[Case]) -> Stage:
        return self._stage(f"{name}-read", cases, self._read)

    def patching(self, name: str, cases: Sequence[Case]) -> Stage:
        return self._stage(f"{name}-patch", cases, self._patch)

    def controlling(self, name: str, cases: Sequence[Case]) -> list[Stage]:
        """The same patch in each control that the cases have."""
        return [
            self._stage(f"{name}-{control}", some, self._control)
            for control in CONTROLS
            if (some := [case.under(control) for case in cases if control in case.controls])
        ]

    def _stage(self, name: str, items: Sequence[Any], rows: Callable[..., Rows]) -> Stage:
        reads = [self.probe, *(f"{guard}-baseline" for guard in self.guards)]
        return Stage(name, items, partial(self._guarded, rows), batch_size=32, _reads=reads)

    def _guarded(
        self, rows: Callable[..., Rows], model: bl.Model, batch: Sequence[Any], artifacts: Artifacts
    ) -> Rows:
        if any(artifacts[f"{name}-baseline"].data["failed"] for name in self.guards):
            return []
        return rows(model, batch, artifacts)

    def _probe(self, model: bl.Model, batch: Sequence[Any], _: Artifacts) -> Rows:
        return self.procedure.probe_rows(model, batch[0])

    def _read(self, model: bl.Model, cases: Sequence[Case], artifacts: Artifacts) -> Rows:
        """A row for each scene: where it lies along the probe, its refits and random directions."""
        located = Located(artifacts[self.probe])
        places = [(case, level) for case in cases for level in range(len(case.scenes))]
        held = activations(model, [_episode(*place) for place in places], located.layers)
        # Without a subspace, every scene lies at 0.
        along = [
            held[PLACE, layer] @ located.subspace(PLACE, layer).sum(dim=0).numpy()
            for layer in located.layers
        ]
        refits = zip(located._refits, located._directions.numpy(), strict=True)
        refitted = [held[site] @ direction for site, direction in refits]
        rng = np.random.default_rng(self.procedure.seed)
        randoms = held[located.best] @ rng.standard_normal((model.width, DIRECTIONS))
        return [
            {
                "group": str(case.number),
                "clusters": list(case.clusters),
                "level": level,
                "layer": located.best[1],
                "layers": located.layers,
                "along": [float(values[row]) for values in along],
                "refit_along": [float(values[row]) for values in refitted],
                "random": randoms[row].tolist(),
            }
            for row, (case, level) in enumerate(places)
        ]

    def _patch(self, model: bl.Model, cases: Sequence[Case], artifacts: Artifacts) -> Rows:
        rows, probe = [], artifacts[self.probe]
        extents: dict[bool, Extent] = {True: "every layer", False: "against random"}
        for sweep, extent in extents.items():
            pairs = [_pair(case) for case in cases if (case.number < self.swept) == sweep]
            found = self.procedure.patch_rows(model, pairs, probe, extent)
            rows += [row | {"swept": sweep} for row in found]
        beside = [_pair(case, at_control=True) for case in cases if case.scenes[0].control]
        rows += [
            row | {"patch": CONTROL_SPAN, "swept": False}
            for row in self.procedure.patch_rows(model, beside, probe, "alone")
        ]
        return sorted(rows, key=lambda row: int(row["group"]))

    def _control(self, model: bl.Model, cases: Sequence[Case], artifacts: Artifacts) -> Rows:
        pairs = list(map(_pair, cases))
        return self.procedure.patch_rows(model, pairs, artifacts[self.probe], "alone")


def baseline(rows: DataFrame) -> stats.Estimate:
    """Accuracy at both ends of every case, on the question that goes worst. A tie is wrong."""
    ends = rows.dropna(subset="right")
    right = DataFrame(np.stack(ends["right"]) > 0.5).groupby(ends["group"].to_numpy()).mean()
    return stats.rate(right[right.mean().idxmin()], clusters=clusters(ends, right.index))


def _baseline_rows(model: bl.Model, cases: Sequence[Case], _: Artifacts) -> Rows:
    ends = [(case, level) for case in cases for level in (0, len(case.scenes) - 1)]
    return [
        {"group": str(case.number), "clusters": list(case.clusters), "level": level}
        | answered
        | _words(case.scenes[level])
        for (case, level), answered in zip(ends, _answers(model, ends), strict=True)
    ]


def _failed(rows: DataFrame, _: Artifacts) -> Artifact:
    return Artifact(data={"failed": rows.empty or BASELINE.at(baseline(rows)).failed})


def _pair(case: Case, at_control: bool = False) -> Pair:
    """One at the control span has no number, and so is not patched along a refitted probe."""
    target, donor = (_episode(case, end, at_control) for end in (case.target, -1 - case.target))
    return Pair(target, donor, number=None if at_control else case.number)


def _episode(case: Case, level: int, at_control: bool = False) -> Episode:
    """Choices are sorted, so that an index means one answer at both ends of a case."""
    scene, label = case.scenes[level], str(int(level != 0))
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
        clusters=case.clusters,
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
    batch = tokenise(model, episodes)
    spans = [span if isinstance(span, bl.Span) else bl.Span(span) for span in spans]
    hidden = [
        model.find(r.chat, s.text, within=s.within) for r, s in zip(batch, spans, strict=True)
    ]
    if not all(hidden):
        missing = spans[hidden.index([])].text
        raise bl.BridgelensError(f"{missing!r} is not in its scene. Give a text from the turns.")
    before = opened(bl.Context(model), {"A": batch}, {"A": [max(1, at[0]) for at in hidden]})
    scores = ask([before.fork(bl.Graph(bl.Mask("A", hidden)))], "A", batch)[0].scores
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
