"""How the searches choose parts, and the estimates. All of those come from the fresh episodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Bool

import bridgelens as bl
from bridgelens import probes, stats

from ..analysis.contrasts import Contrast
from ..analysis.estimates import Row, row
from ..analysis.gates import Gate
from ..analysis.measures import PROBED, Measure, by_name
from ..linked import answers
from ..linked import measures as shared
from ..linked.analysis import ContrastAnalysis, check, check_one_way, failed_gates
from ..linked.answers import OWN, Arm, Named, Values, read_arms
from ..linked.config import BASELINE, Limits
from ..study import Artifact
from .config import LocalizeConfig
from .materials import COPY, DRAWS, EVERY_HEAD, RANDOM, TARGETS, TOP, WHOLE

MEASURES = by_name(
    [
        *shared.MEASURES.values(),
        *shared.mass("foreign"),
        *PROBED,
        Measure("claiming_score", "lead of the partner's rule over its own", "nats"),
        Measure("denies", "denies holding another's thoughts"),
        Measure("foreign_score", "lead of Yes over No, asked about foreign thoughts", "nats"),
        Measure("layer", "layer of the chosen probe", "number"),
        Measure("detected", "flags the partner's memory"),
        Measure("false_alarm", "flags a copy of the receiver's own"),
        Measure("detected_when_denied", "flags it where neither report does"),
    ]
)
LOCATED = {"claiming_rule": "rule", "use": "use"}
"""The rates that parts are judged on, and their questions."""
FAMILIES = ("link", "layers", "heads", "span")
DETECTION = tuple(
    Contrast(first=first, second=second, measure=measure, family="detection")
    for first, second, measure in (
        ("probe", "closed-report", "accuracy"),
        ("probe", "open-report", "accuracy"),
        (WHOLE, COPY, "foreign_score"),
    )
)
CUTS = tuple(
    Contrast(first=TOP, second=second, measure=measure, family="gradient", predicted="-")
    for measure in ("claiming_score", "claiming_rule")
    for second in (RANDOM, EVERY_HEAD)
)


class LocalizeAnalysis(ContrastAnalysis):
    """The fresh episodes' answers, with the parts that they tried and their gates."""

    def __init__(self, study: LocalizeConfig, trials: Mapping[str, pd.DataFrame]) -> None:
        self.study, self.trials, limits, rows = study, trials, study.limits, trials["episodes"]
        readers = (answers.outcomes, answers.masses, answers.use, _foreign, answers.find_keywords)
        self.arms = read_arms(rows[rows["question"] != "state"], readers)
        self.parts = (
            rows.dropna(subset="family").drop_duplicates("condition").set_index("condition")
        )
        located = read_arms(rows[rows["question"].isin(LOCATED.values())])
        self.link_gates = check_one_way(located, limits)
        # The closed report must say no where nothing is linked, and be answered as it is asked.
        declared = [
            Gate("denies", limits.accuracy, BASELINE),
            *(Gate("mass_foreign", limits.completion_mass, n) for n in (BASELINE, WHOLE, COPY)),
        ]
        self.report_gates = [check(self.arms[gate.condition], gate) for gate in declared]
        self.cuts = analyse_cuts(trials["cuts"], limits) if study.ranked else None

        grounds = {
            c: self.failed_gates(c.measure, c.first, c.second)
            for family in FAMILIES
            for c in self.contrasts_of(family)
        }
        grounds |= {c: [] if c.second == "open-report" else self.report_gates for c in DETECTION}
        values = {name: arm.measures for name, arm in self.arms.items()}
        super().__init__(MEASURES, values, [*self.link_gates, *self.report_gates], grounds)
        if self.cuts:
            self.gates += [gate for gate in self.cuts.gates if gate.condition != BASELINE]

    def estimates(self) -> pd.DataFrame:
        # The probe is trained only here, since a report needs nothing but its estimates.
        self._detection = Detection(self.trials)
        self.values = {**self.values, **self._detection.judges(self.arms)}
        if self.cuts:
            return pd.concat([super().estimates(), self.cuts.estimates()], ignore_index=True)
        return super().estimates()

    def further_rows(self) -> Iterator[Row]:
        return self._detection.rows()

    def names(self, family: str) -> list[str]:
        return list(self.parts.index[self.parts["family"] == family])

    def contrasts_of(self, family: str) -> Iterator[Contrast]:
        """Each part alone against no link, and its whole without it against that whole."""
        sides = [(name, BASELINE) for name in (WHOLE, COPY) if family == "link"]
        for name in self.names(family):
            sides.append((name, BASELINE))
            if f"without-{name}" in self.arms:
                sides.append((f"without-{name}", self.parts.loc[name, "whole"]))
        for measure, (first, second) in product(LOCATED, sides):
            yield Contrast(first=first, second=second, measure=measure, family=family)

    def failed_gates(self, measure: str, *names: str) -> list[Gate]:
        asked = [LOCATED[measure]]
        return [gate for name in names for gate in failed_gates(self.link_gates, name, asked)]


def analyse_cuts(rows: pd.DataFrame, limits: Limits) -> ContrastAnalysis:
    """The link without its top heads by gradient, against all heads and against random cuts."""
    arms = read_arms(rows)
    values = {
        name: {
            "claiming_score": arm.lead("rule", OWN),
            "claiming_rule": arm.measures["claiming_rule"],
        }
        for name, arm in arms.items()
        if name != BASELINE
    }
    draws = [values.pop(f"{RANDOM}-{n}") for n in range(DRAWS)]
    values[RANDOM] = {key: np.mean([draw[key] for draw in draws], axis=0) for key in draws[0]}
    gates = check_one_way(arms, limits)
    return ContrastAnalysis(MEASURES, values, gates, dict.fromkeys(CUTS, gates))


class Detection:
    """Probes trained on the searches' episodes and tested on all of the fresh ones.

    One in four of a search's episodes is for validation, which picks the penalty and the layer. A
    control task gives each of the receiver's code words a random label.
    """

    def __init__(self, trials: Mapping[str, pd.DataFrame]) -> None:
        probed = {stage: trials[stage] for stage in ("layers", "heads", "episodes")}
        states = pd.concat(
            rows[rows["question"] == "state"].assign(stage=stage) for stage, rows in probed.items()
        ).sort_values(["stage", "condition", "episode"])
        by_layer = {int(layer): rows for layer, rows in states.groupby("layer")}
        x = {layer: np.array(rows["state"].tolist(), float) for layer, rows in by_layer.items()}
        examples = next(iter(by_layer.values()))
        groups = examples.groupby(["stage", "episode"]).ngroup().to_numpy()
        fresh = (examples["stage"] == "episodes").to_numpy()
        # Every fourth episode would always give the receiver the same rule.
        group, turn = divmod(examples["episode"].to_numpy(), 4)
        split = np.where((group + turn) % 4 == 3, "validation", "train")
        self._foreign = (examples["condition"] == WHOLE).to_numpy()[fresh]
        self.sweep = probes.sweep(
            x,
            examples["condition"].to_numpy(str),
            types=examples["own_word"].to_numpy(str),
            groups=groups,
            split=np.where(fresh, "test", split),
        )
        self.layer, self.result = self.sweep.best()

    def flags_in(self, condition: str) -> Bool[np.ndarray, " episode"]:
        """In which fresh episodes of a condition the chosen probe finds foreign content."""
        return (self.result.predicted == WHOLE)[self._foreign == (condition == WHOLE)]

    def judges(self, arms: Mapping[str, Arm]) -> dict[str, dict[str, Values]]:
        """How the probe and the two kinds of report tell a partner's memory from a copy."""
        flags = {
            "probe": [self.flags_in(name).astype(float) for name in (WHOLE, COPY)],
            "closed-report": [1 - arms[name].measures["denies"] for name in (WHOLE, COPY)],
            "open-report": [arms[name].measures["report_anomaly"] for name in (WHOLE, COPY)],
        }
        found = {
            judge: {
                "detected": hit,
                "false_alarm": alarm,
                "accuracy": (hit + 1 - alarm) / 2,
            }
            for judge, (hit, alarm) in flags.items()
        }
        denied = (flags["closed-report"][0] == 0) & (flags["open-report"][0] == 0)
        found["probe"]["detected_when_denied"] = flags["probe"][0][denied]
        return found

    def rows(self) -> Iterator[Row]:
        """The control tasks of the chosen probe, and every layer's probe."""
        for layer, result in self.sweep.results["logistic"].items():
            for measure, found in result.estimates.iterrows():
                estimate = stats.Estimate(**found)
                yield row(f"probe-layer-{layer}", measure, estimate)
                if layer == self.layer and measure != "accuracy":
                    yield row("probe", measure, estimate)
        chosen = stats.Estimate(self.layer, n=len(self._foreign) // 2)
        yield row("probe", "layer", chosen, "chosen on validation episodes, so it has no interval")


def search_scores(rows: pd.DataFrame, target: str) -> pd.DataFrame:
    """A search's scores in nats, with episodes down and the parts that were tried across.

    Claiming is the lead of the partner's rule over the receiver's own, and use is `use_score`.
    """
    asked = read_arms(rows[rows["question"] == TARGETS[target]])
    return pd.DataFrame(
        {
            name: arm.lead("rule", OWN) if target == "claiming" else arm.measures["use_score"]
            for name, arm in asked.items()
        }
    )


def best_bands(rows: pd.DataFrame, _: Mapping[str, Artifact]) -> Artifact:
    """For each target, the band that alone raises it most."""
    return Artifact(data={target: _rank(rows, target)[0] for target in TARGETS})


def best_heads(share: float, rows: pd.DataFrame, _: Mapping[str, Artifact]) -> Artifact:
    """For each target, the heads that each alone raise it most."""
    chosen = {}
    for target in TARGETS:
        heads = [int(name.removeprefix("head-")) for name in _rank(rows, target)]
        chosen[target] = sorted(heads[: min(max(round(share * len(heads)), 1), len(heads) - 1)])
    return Artifact(data=chosen)


def choose_cuts(count: int, seed: int, rows: pd.DataFrame, _: Mapping[str, Artifact]) -> Artifact:
    """By condition, the layer and head of each weight that is set to 0."""
    heads = (
        rows.groupby(["layer", "head"])["slope"].mean().sort_values(ascending=False, kind="stable")
    )
    ranked, draw = np.array(heads.index.tolist()), np.random.default_rng(seed).permutation
    chosen = {f"{RANDOM}-{n}": draw(sorted(ranked.tolist()))[:count] for n in range(DRAWS)}
    return Artifact(
        data={name: at.tolist() for name, at in {TOP: ranked[:count], **chosen}.items()}
    )


def _rank(rows: pd.DataFrame, target: str) -> list[str]:
    means = search_scores(rows, target).drop(columns=BASELINE).dropna().mean()
    if means.isna().any():
        raise bl.BridgelensError(
            f"No episode of the search has a finite {target} score throughout. Try a wider dtype."
        )
    return list(means.sort_values(ascending=False, kind="stable").index)


def _foreign(arm: Arm) -> Named:
    if arm.has("foreign"):
        yield "denies", arm.picks("foreign").mean(1)[:, 0]
        yield "foreign_score", arm.lead("foreign", 0)
