"""The steps behind each cell of the matrix, in the order in which they are taken."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pandas import DataFrame

from ..analysis.effects import Effect
from ..analysis.gates import Gate
from ..analysis.sequential import looks
from ..conflict.trials import collect_commitments
from ..patching.locating import choose
from ..patching.procedure import Procedure
from ..study import Stage
from . import contrasts, sources, trials
from .contrasts import Described
from .materials import CONTROL_SPAN, CONTROLS, SELF, Feature, Scenes
from .sources import CaseSet

if TYPE_CHECKING:
    from .config import RusiConfig

NO_MATERIALS = "it has no materials"
NO_CONTROLS = "it has no pairs about the agent with `sham` and `renamed` versions"
BY_DEFINITION = "the feature is about the agent itself"
_ORDER_CASES, _CONTROL_CASES = 24, 64
_MORE_DRAWS = 4
"""I must beat random directions in every feature, and one draw can double a contrast's variance."""


@dataclass(frozen=True)
class Step:
    """A stage that a cell needs, and what its rows decide.

    Attributes:
        name: That of the stage.
        stage: Makes the stage, which draws its cases.
        gate: From its rows and the level of an interval to a gate that the cell must pass.
        contrasts: From its rows to effects that must all be above their smallest size.
        count: How many of those there are.
        describe: From its rows to estimates that decide nothing.
    """

    name: str
    stage: Callable[[], Stage]
    gate: Callable[[DataFrame, float], Gate] | None = None
    contrasts: Callable[[DataFrame], list[Effect]] | None = None
    count: int = 0
    describe: Callable[[DataFrame], Described] | None = None


Steps = Sequence[Step] | str
"""A cell's steps, or why it has none."""


@dataclass
class Plan:
    """The steps behind all cells.

    Attributes:
        cells: By feature and condition, for R, U and S.
        integration: By feature, the steps that carry the analog "I"'s direction to it.
    """

    cells: dict[tuple[str, str], Steps]
    integration: dict[str, list[Step]]


class CellPlan(Plan):
    """The steps of a study's run. Its `n` and `seed` matter only once a stage is made."""

    def __init__(self, study: RusiConfig, n: int = 1, seed: int = 0) -> None:
        self._study, self._n, self._seed, self._smallest = study, n, seed, study.smallest
        self._procedure = Procedure(
            study.probe, None, study.depths, randoms=study.randoms, seed=seed
        )
        self.cells = {}
        for name, feature in study.chosen.items():
            found = self._of_scenes(name, feature)
            found |= self._design_a() if name == "narratization" else {}
            found |= self._design_b() if name == "conciliation" else {}
            self.cells |= {(name, condition): found[condition] for condition in "RUS"}
        self.integration = {
            name: self._i_steps(f"{name}-whose", feature.whose)
            for name, feature in study.chosen.items()
            if feature.whose and feature.whose.has_controls and name != SELF
            if SELF in study.chosen and study.chosen[SELF].materials
        }

    def _of_scenes(self, name: str, feature: Feature) -> dict[str, Steps]:
        scenes, own = feature.materials, feature.own
        found: dict[str, Steps] = {"R": NO_MATERIALS, "U": NO_MATERIALS, "S": NO_CONTROLS}
        if scenes:
            source, controls, masked = self._source(name, scenes), ["random"], []
            if scenes.has_control_span:
                controls.append(CONTROL_SPAN)
                masked.append(self._mask(source))
            axis = [self._order(source)] if scenes.levels > 2 else []
            found["U"] = self._u_steps(source, controls) + masked
            # Narratization's U is Design A, so its R is what asks whether the trace is attended to.
            found["R"] = self._r_steps(source, axis) + (masked if name == "narratization" else [])
        if isinstance(own, Scenes):
            applied = self._s_steps(self._source(f"{name}-own", own))
            found["S"] = applied if own.has_controls else NO_CONTROLS
        elif own and scenes:
            steps = [*self._directions(source), self._patch(source, "controls", CONTROLS)]
            found["S"] = steps if scenes.has_controls else BY_DEFINITION
        return found

    def _design_a(self) -> dict[str, Steps]:
        design, smallest = self._study.narratization, self._smallest.share
        source = sources.of_design_a(design, self._procedure, self._n)
        rows = partial(trials.mediation_rows, design)
        stage = self._step("narratization-mediation", partial(source.cases, "held-out"), rows, 700)
        gates = [self._gate(source), replace(stage, gate=contrasts.finish_gate)]
        stage = replace(stage, describe=contrasts.describe_shifts)
        controlled = partial(contrasts.over_controls, "narrative", CONTROLS, smallest)
        return {
            "U": [
                *gates,
                replace(stage, contrasts=partial(contrasts.mediation, smallest), count=1),
            ],
            "S": [*gates, replace(stage, contrasts=controlled, count=2)],
        }

    def _design_b(self) -> dict[str, Steps]:
        design, n, seed = self._study.conciliation, self._n, self._seed
        dictated, own = (sources.of_design_b(design, by, n, seed) for by in ("dictated", "own"))

        def stage() -> Stage:
            rows = partial(trials.commitment_rows, design, not self._study.gates, seed)
            items = sources.scenarios(design, n, seed).items
            return Stage(
                sources.COMMITMENTS, items, rows, collect_commitments, selects=True, cost=80
            )

        committed = Step(sources.COMMITMENTS, stage, describe=contrasts.describe_commitments)
        return {
            "R": self._r_steps(dictated),
            "U": self._u_steps(dictated, ["random"]),
            "S": [committed, *self._s_steps(own)],
        }

    def _r_steps(self, source: CaseSet, further: Sequence[Step] = ()) -> list[Step]:
        probe = self._probe(source, tested=True)
        over = partial(contrasts.over_baselines, self._smallest.probe)
        return [
            self._gate(source),
            replace(probe, describe=contrasts.describe_probe),
            *further,
            replace(probe, contrasts=over, count=3),
            replace(probe, gate=contrasts.selective),
        ]

    def _u_steps(self, source: CaseSet, controls: Sequence[str]) -> list[Step]:
        return [self._layers(source), self._patch(source, "patch", controls)]

    def _s_steps(self, source: CaseSet) -> list[Step]:
        probe = replace(self._probe(source, tested=False), describe=contrasts.describe_probe)
        steps = [self._gate(source), replace(probe, gate=contrasts.selective)]
        return [*steps, *self._directions(source), self._patch(source, "controls", CONTROLS)]

    def _i_steps(self, name: str, scenes: Scenes) -> list[Step]:
        procedure = replace(self._procedure, randoms=_MORE_DRAWS * self._study.randoms)
        source = sources.of_scenes(name, scenes, procedure, 0, self._n)
        own = self._study.chosen[SELF].materials
        assert own is not None
        fitted = self._directions(self._source(SELF, own), CONTROLS if own.has_controls else ())
        patch = self._patch(source, "controls", ["random", *CONTROLS], SELF)
        return [self._gate(source), *fitted, patch]

    def _directions(self, source: CaseSet, controls: Sequence[str] = CONTROLS) -> list[Step]:
        """A direction for each control, and the site at which the agent is compared to them."""

        def stage(control: str) -> Stage:
            cases = [case for case in source.cases("fitting controls") if case.split == "train"]
            rows, items = (
                partial(trials.control_probe_rows, source, control),
                cases[:_CONTROL_CASES],
            )
            return Stage(f"{source.name}-{control}", [items], rows, choose, cost=35 * len(items))

        fitted = (Step(f"{source.name}-{name}", partial(stage, name)) for name in controls)
        rows, fit = partial(trials.sham_rows, source), partial(trials.self_site, source)
        cases = partial(source.validation, "fitting controls")
        site = self._step(f"{source.name}-site", cases, rows, 150, fit)
        return [self._layers(source), *fitted, site]

    def _source(self, name: str, scenes: Scenes) -> CaseSet:
        source = sources.of_scenes(name, scenes, self._procedure, self._study.probe_cases, self._n)
        return replace(source, curve_cases=self._study.curve_cases)

    def _gate(self, source: CaseSet) -> Step:
        rows, cases = partial(trials.gate_rows, source), partial(source.cases, "gate")
        step = self._step(f"{source.name}-gate", cases, rows, 80)
        return replace(step, gate=contrasts.order_gate, describe=contrasts.describe_answers)

    def _probe(self, source: CaseSet, tested: bool) -> Step:
        """If it is `tested`, it also reads the held-out cases, and so do its baselines."""
        name = f"{source.name}-probe"

        def stage() -> Stage:
            cases = [*source.cases("fitting"), *(source.cases("held-out") if tested else ())]
            rows, cost = partial(trials.probe_rows, source), (50 if tested else 25) * len(cases)
            fit = partial(trials.collect_probes, source, self._smallest.probe)
            return Stage(name, [tuple(cases)], rows, fit, cost=cost)

        return Step(name, stage)

    def _order(self, source: CaseSet) -> Step:
        rows = partial(trials.order_rows, source)
        step = self._step(
            f"{source.name}-order", lambda: source.cases("held-out")[:_ORDER_CASES], rows, 80
        )
        return replace(step, describe=contrasts.describe_order)

    def _layers(self, source: CaseSet) -> Step:
        def cases() -> list[tuple[Any, bool]]:
            chosen = enumerate(source.validation("fitting"))
            return [(case, number < source.curve_cases) for number, case in chosen]

        rows, fit = (
            partial(trials.layer_rows, source),
            partial(trials.chosen_site, self._smallest.gap),
        )
        return self._step(f"{source.name}-layers", cases, rows, 300, fit)

    def _patch(self, source: CaseSet, kind: str, controls: Sequence[str], probed: str = "") -> Step:
        rows = partial(trials.patch_rows, source, probed or source.name, controls)
        cases = partial(source.cases, "held-out" if kind == "patch" else "controlled")
        step = self._step(f"{source.name}-{kind}", cases, rows, 50 + 130 * len(controls))
        over = partial(contrasts.over_controls, "subspace", controls, self._smallest.gap)
        return replace(
            step, contrasts=over, count=len(controls), describe=contrasts.describe_shifts
        )

    def _mask(self, source: CaseSet) -> Step:
        rows, cases = partial(trials.mask_rows, source), partial(source.cases, "held-out")
        step = self._step(f"{source.name}-mask", cases, rows, 200)
        masking = partial(contrasts.masking, self._smallest.gap)
        return replace(step, contrasts=masking, count=1, describe=contrasts.describe_shifts)

    def _step(
        self, name: str, cases: Callable[[], Sequence[Any]], rows: Any, tokens: int, fit: Any = None
    ) -> Step:
        """A stage with a row for each case, which costs about so many `tokens`."""

        def stage() -> Stage:
            items = list(enumerate(cases()))
            stops = looks(len(items)) if self._study.stop_early and not fit else ()
            numbered = partial(_number_cases, rows, len(items))
            return Stage(name, items, numbered, fit, batch_size=24, looks=stops, cost=tokens)

        return Step(name, stage)


def _number_cases(rows: Any, most: int, model: Any, batch: Any, artifacts: Any) -> trials.Rows:
    """Pooling gives each seed its own values of `group`, and leaves `case` as it is."""
    found = zip(batch, rows(model, [case for _, case in batch], artifacts), strict=True)
    return [{"case": k, "group": str(k), "most_cases": most} | row for (k, _), row in found]
