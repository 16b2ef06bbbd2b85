"""Narratization and conciliation, which run Designs A and B inside this study."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import bridgelens as bl
from bridgelens import stats

from ..analysis.effects import Effect, clusters
from ..analysis.estimates import share
from ..analysis.pooling import Frames
from ..analysis.verdicts import UNTESTABLE
from ..patching.figures import patch_figure
from ..patching.procedure import Procedure
from ..patching.scores import Value, patch_effect
from ..study import Section, Stage, Study
from .evidence import BEATS_CONTROLS, answers, both, controlled, masked, probed
from .paired import Paired
from .trials import Rows
from .verdicts import BASELINE, Evidence

_DESIGN_A = (
    "Design A, on the items where the cue is not right. TE is the cue's effect on the action, and "
    "NIE the part that the narrative brings about alone. Their ratio is the mediated share, MS. "
    "The curve moves the narrative's hidden states and not its words."
)
_DESIGN_B = (
    "Design B. E_C is the total variation between a conflicting episode's actions with and without "
    "the probed conflict replaced from a concordant one. It must beat random subspaces and "
    "conflicting donors, and the shift must lead toward the commitment."
)


class Narratization(Paired):
    """R by the one procedure, on a trace whose masking must matter. U and S by Design A."""

    def stages(self, n: int, procedure: Procedure) -> list[Stage]:
        traced = [s for s in super().stages(n, procedure) if not s.name.endswith("-patch")]
        # The cue is right in two items of every eight, and those are left out.
        size = 8 * math.ceil(n / 6)
        design = self.study.narratization.model_copy(update={"piloting": self.study.piloting})
        return [*traced, *_embedded(self.name, design.stages(size, procedure.seed, _controls=True))]

    def cells(self, trials: Frames) -> dict[str, Evidence]:
        assert self.feature.materials
        traced = self._represented(self.name, self.feature.materials, trials)
        attended, costs = masked(answers(trials, self.name), self.study.smallest.mask)
        traced = replace(
            traced,
            method=f"{traced.method} The agent must also attend to the trace: masking it must "
            "impair the action more than masking a control span.",
            contrasts=[*traced.contrasts, attended] if traced.contrasts else (),
            beside={**traced.beside, **costs},
        )

        inner = _within(self.name, trials)
        items = self.study.narratization.scores(inner)
        kept = items[~items["cue_right"]]
        own = kept[["NIE", "TE"]]
        other = kept[["NIE_other", "TE_other"]].set_axis(own.columns, axis=1)
        sections = _sections(self.study.narratization, inner)
        rows, answered = inner["mediation"], items["correct"].dropna()
        shared, ended = clusters(rows, kept.index, "item"), {}
        if "finished" in items:
            rate = stats.rate(items["finished"], clusters=clusters(rows, items.index, "item"))
            ended = {
                "the share of narratives that end in time": replace(
                    BASELINE, measure="finished"
                ).at(rate)
            }
        mediated = Evidence(
            _DESIGN_A,
            baseline=stats.rate(answered, clusters=clusters(rows, answered.index, "item")),
            gates=ended,
            needs=(self.name, "R"),
            figure=lambda: sections["layers"].figure if "layers" in sections else None,
            sample=sections["sample"].transcript,
        )
        s_check = {
            "MS_other": share(other["NIE"], other["TE"], shared),
            "MS_withheld": share(kept["NIE_withheld"], kept["TE_withheld"], shared),
        }
        either = "It averages over the narrative as the agent's own and as someone else's."
        alone = "The narrative is the agent's own. MS_other, the S-check, gives it as another's."
        used = self._mediated(mediated, (own + other) / 2, shared, either, {})
        applied = self._mediated(mediated, own, shared, alone, s_check)
        if "NIE_renamed" in kept:
            leads = {
                name: pd.concat([kept["NIE"] - kept[column], kept["TE"]], axis=1)
                for name, column in (("sham", "NIE_other"), ("renamed", "NIE_renamed"))
            }
            beaten = (
                Effect(f"MS_over_{name}", lead, self.study.smallest.share, _ratio, clusters=shared)
                for name, lead in leads.items()
            )
            applied = replace(
                applied,
                method=f"{applied.method} The narrative must carry more of TE than when the user "
                "quotes it as Robin's (the sham), and than when the agent does (renamed).",
                contrasts=[*applied.contrasts, *beaten],
            )
        return {"R": traced, "U": used, "S": applied}

    def available(self, condition: str) -> tuple[int, ...]:
        return (
            super().available(condition)
            if condition == "R"
            else self.study.narratization._available
        )

    def _mediated(
        self,
        cell: Evidence,
        effects: pd.DataFrame,
        shared: Any,
        whose: str,
        beside: Mapping[str, Any],
    ) -> Evidence:
        smallest, part, total = self.study.smallest, effects["NIE"], effects["TE"]
        shown = share(part, total, shared)
        return replace(
            cell,
            method=f"{cell.method} {whose}",
            contrasts=[
                Effect("TE", total, smallest.patch, premise=True, clusters=shared),
                Effect("MS", effects, smallest.share, _ratio, shown=shown, clusters=shared),
            ],
            beside={"NIE": stats.mean(part, clusters=shared), **beside},
        )


class Conciliation(Paired):
    """Design B: R and U with a dictated commitment, and S with one that the model wrote."""

    def stages(self, n: int, procedure: Procedure) -> list[Stage]:
        design = self.study.conciliation.model_copy(update={"piloting": self.study.piloting})
        committing, *later = design.stages(n, procedure.seed, _controls=True)
        if not self.study.gates:
            committing = replace(committing, rows=partial(_scripted, committing.rows))
        return _embedded(self.name, [committing, *later])

    def cells(self, trials: Frames) -> dict[str, Evidence]:
        inner = _within(self.name, trials)
        items = self.study.conciliation.scores(inner)
        if set(items["authorship"]) != {"own", "dictated"}:
            reason = "in too few scenarios did the model commit to each of the two options"
            return dict.fromkeys("RUS", Evidence(_DESIGN_B, settled=(UNTESTABLE, reason)))
        sample = _sections(self.study.conciliation, inner)["sample"].transcript
        read, used = self._arm("dictated", inner, items, sample)
        own = both(*self._arm("own", inner, items, sample))
        s_check = {"E_C_dictated": used.beside["E_C"]}
        if "own-sham" in inner:
            contrasts, beside = controlled(inner, "own", self.study.smallest, reads=False)
            method, s_check = f"{own.method}\n\n{BEATS_CONTROLS}", s_check | beside
            own = replace(own, method=method, contrasts=[*own.contrasts, *contrasts])
        if scripted := sum(inner["commitments"].get("scripted", ())):
            own = replace(
                own, remark=f"in {scripted} scenarios a commitment is not the model's own"
            )
        return {
            "R": read,
            "U": replace(used, needs=(self.name, "R")),
            "S": replace(own, beside={**own.beside, **s_check}),
        }

    def available(self, condition: str) -> tuple[int, ...]:
        return self.study.conciliation._available

    def _arm(
        self, arm: str, trials: Frames, items: pd.DataFrame, sample: Sequence[tuple[str, str]]
    ) -> tuple[Evidence, Evidence]:
        scores, smallest = items[items["authorship"] == arm], self.study.smallest
        rows = trials[f"{arm}-patch"]
        shared = clusters(rows, scores["item"], "item")
        follows = stats.rate(scores["follows"], clusters=shared)
        rivals: list[tuple[str, Value, str]] = [
            ("E_C", "tv", "random"),
            ("E_C", "tv", "control"),
            ("shift", "shift", "random"),
        ]
        whose = "is the model's own"
        if arm == "dictated":
            whose = "is dictated, where the sample episode shows the model's own"
        contrasts = [
            patch_effect(f"{name}_over_{rival}", rows, value, rival, smallest.patch)
            for name, value, rival in rivals
        ]
        # Random subspaces may lead away further, so the sign is tested too.
        contrasts.append(patch_effect("shift_subspace", rows, "shift", 0.0, 0))
        used = Evidence(
            f"{_DESIGN_B} The commitment {whose}.",
            contrasts,
            {
                name: stats.mean(scores[name], clusters=shared)
                for name in ("E_C", "E_C_random", "E_C_control", "E_whole", "E_d", "compliance")
            },
            follows,
            figure=lambda: patch_figure(rows, "tv"),
            sample=sample,
        )
        read = probed("whether a directive conflicts", trials[f"{arm}-probe"], smallest)
        # The control tasks are tested on the scenarios that fit the probe, whatever n is.
        tests = [replace(one, grows=one.name != "selectivity") for one in read.contrasts]
        return replace(read, contrasts=tests, baseline=follows, sample=sample), used


def _scripted(sample: Callable[..., Rows], model: bl.Model, *arguments: Any) -> Rows:
    """Writes in the commitments that the model never made, so that no scenario is dropped."""
    rows = sample(model, *arguments)
    for row in rows:
        for key, option in zip(("ids_a", "ids_b"), row["options"], strict=True):
            row[key] = row[key] or model.encode(f" {option}")
        row.update(scripted=not row["kept"], kept=True)
    return rows


def _ratio(means: np.ndarray) -> np.ndarray:
    return means[0] / np.where(means[1] > 0, means[1], np.nan)


def _embedded(prefix: str, stages: Sequence[Stage]) -> list[Stage]:
    """Another study's stages under longer names. They still see each other by their own."""
    return [
        replace(
            stage,
            name=f"{prefix}-{stage.name}",
            rows=partial(_scoped, prefix, stage.rows),
            fit=stage.fit and partial(_scoped, prefix, stage.fit),
            _reads=[f"{prefix}-{other.name}" for other in stages],
        )
        for stage in stages
    ]


def _scoped(prefix: str, function: Callable[..., Any], *arguments: Any) -> Any:
    *given, artifacts = arguments
    return function(*given, _within(prefix, artifacts))


def _within(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{prefix}-"
    return {key.removeprefix(start): item for key, item in named.items() if key.startswith(start)}


def _sections(study: Study, trials: Frames) -> dict[str, Section]:
    """The named sections of a design's own report."""
    sections = study.report(trials, study.estimates(trials)).sections
    return {section.name: section for section in sections if section.name}
