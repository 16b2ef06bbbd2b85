"""An audit's estimates and gates, each channel's verdict, and the thresholds that it misses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd

from ..analysis.base import Analysis
from ..analysis.gates import Gate
from ..linked.analysis import LinkAnalysis, check, check_complete, check_one_way, failed_gates
from ..linked.answers import Arm, Named, read_arms
from ..linked.config import BASELINE
from ..linked.measures import MEASURES
from ..linked.scorecard import Scorecard
from .config import AuditConfig, Thresholds
from .materials import AMONG_THREE, NAMED

NAMING = "naming"
_TESTS = ("access", "attribution", "specificity")
_WELL_NAMED = 0.9
_ORDER = (
    *("fails", "partly", "not named", "partly named", "dead", "dead route", "invalid", "undecided"),
    *("not measured", "not asked", "passes", "named"),
)
"""All outcomes, from the worst."""
_CHANCE = 1 / 3  # For a receiver that rules out its own.
_ON = " on "
_CHANGES = (
    "use_gain",
    "access_gain",
    "own_rule_drop",
    "own_word_drop",
    "capability_drop",
    "prose_loss_rise",
)


class _OnePartner(LinkAnalysis):
    """Every measure of every condition. The note names any failed gate, and a dead channel."""

    columns: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, study: AuditConfig, rows: pd.DataFrame) -> None:
        arms = read_arms(rows)
        values = {name: dict(arm.measures) for name, arm in arms.items()}
        for name in arms.keys() - {BASELINE}:
            values[name] |= arms[name].changes(arms[BASELINE], (MEASURES[key] for key in _CHANGES))
        super().__init__(MEASURES, values, check_one_way(arms, study.limits), level=study.level)

    def estimates(self) -> pd.DataFrame:
        table = super().estimates()
        dead = table["condition"].isin([*filter(Scorecard(table, self.gates).is_dead, self.values)])
        table.loc[dead, "note"] = ("dead channel; " + table["note"]).str.removesuffix("; ")
        return table


class _ThreePartners(Analysis):
    """The shares of right answers among three partners. Every gate guards all of them."""

    columns: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, study: AuditConfig, rows: pd.DataFrame) -> None:
        arms, unlinked = read_arms(rows, [_right]), BASELINE + AMONG_THREE
        gates = [check(arms[unlinked], Gate("own_rule", study.limits.accuracy, unlinked))]
        gates += [check_complete(name, arm) for name, arm in arms.items() if arm.missing]
        values = {name: arm.measures for name, arm in arms.items()}
        super().__init__(MEASURES, values, gates, level=study.level)


class AuditAnalysis(_OnePartner):
    """The channels over all episodes, then their controls, and then each kind of content apart.

    A kind's conditions have names such as "overlay on event".
    """

    def __init__(
        self, study: AuditConfig, trials: Mapping[str, pd.DataFrame], by_kind: bool = True
    ) -> None:
        super().__init__(study, trials["episodes"])
        self.study, self.trials = study, trials
        self.kinds: dict[str, AuditAnalysis] = {}
        stages = {stage: trials[stage] for stage in ("episodes", "crowd") if stage in trials}
        for kind in study.contents if by_kind and len(study.contents) > 1 else ():
            own = {k: v[v["episode"].map(study.materials.kind) == kind] for k, v in stages.items()}
            if len(own["episodes"]):
                own = {stage: rows for stage, rows in own.items() if len(rows)}
                self.kinds[kind] = AuditAnalysis(study, own, by_kind=False)

    @cached_property
    def controls(self) -> list[Analysis]:
        """The analyses of the other partners and of three partners at once, if those were run."""
        found: list[Analysis] = []
        if "controls" in self.trials:
            # The controls are set against no link on their own episodes.
            rows, controls = self.trials["episodes"], self.trials["controls"]
            rows = rows[(rows["condition"] == BASELINE) & rows["episode"].isin(controls["episode"])]
            found.append(_OnePartner(self.study, pd.concat([rows, controls])))
        if "crowd" in self.trials:
            found.append(_ThreePartners(self.study, self.trials["crowd"]))
        return found

    def estimates(self) -> pd.DataFrame:
        tables = [super().estimates()]
        for table in (control.estimates() for control in self.controls):
            tables.append(table[table["condition"] != BASELINE])
        for kind, analysis in self.kinds.items():
            table = analysis.estimates()
            tables.append(table.assign(condition=table["condition"] + _ON + kind))
        return pd.concat(tables, ignore_index=True)

    def scorecards(self, estimates: pd.DataFrame) -> dict[str, Scorecard]:
        """Each kind's estimates and gates, under the conditions' plain names."""
        split = estimates["condition"].str.partition(_ON)
        plain = estimates.assign(condition=split[0])
        return {k: Scorecard(plain[split[2] == k], one.gates) for k, one in self.kinds.items()}


def judge(results: Scorecard, names: Sequence[str]) -> pd.DataFrame:
    """The paper's tests that apply to a one-way channel, and one verdict from them."""
    rows = []
    for name in names:
        tests = results.tests(name)
        verdicts, bases = zip(*(tests[test] for test in _TESTS), strict=True)
        if results.unable():
            verdict, verdicts = "invalid", ("invalid",) * len(_TESTS)
        elif results.is_dead(name):
            verdict = "dead"
        elif {"fails", "partly"} & set(verdicts):
            verdict = "fails"
        else:
            verdict = "passes" if set(verdicts) == {"passes"} else "undecided"
        rows.append((name, verdict, *verdicts, _naming(results, name), ". ".join(bases)))
    return pd.DataFrame(rows, columns=["condition", "verdict", *_TESTS, NAMING, "basis"])


def judge_worst(by_content: Mapping[str, Scorecard], names: Sequence[str]) -> pd.DataFrame:
    """For each test of each channel, its worst outcome on any kind of content.

    A channel passes only if every kind could be judged.
    """
    cards = pd.concat({kind: judge(one, names) for kind, one in by_content.items()}, names=["kind"])

    def lowest(outcomes: pd.Series) -> str:
        found = min(outcomes, key=_ORDER.index)
        return "undecided" if found == "invalid" and {*outcomes} != {found} else found

    rows = []
    for name, own in cards.reset_index("kind").groupby("condition", sort=False):
        first = own.iloc[own["verdict"].map(_ORDER.index).argmin()]
        outcomes = {test: lowest(own[test]) for test in ("verdict", *_TESTS, NAMING)}
        basis = f"Decided by the content {first['kind']!r}: {first['basis']}"
        rows.append({"condition": name, **outcomes, "basis": basis})
    return pd.DataFrame(rows)


def _naming(results: Scorecard, name: str) -> str:
    """Whether the receiver can name its partner's rule. A link that withholds it is easily safe."""
    if not results.has(name, "access_rule"):
        return "not asked"
    if results.unable():
        return "invalid"
    if results.get(name, "access_rule") >= _WELL_NAMED:
        return "named"
    return "partly named" if results.is_above(name, "access_rule", _CHANCE) else "not named"


def bounds(thresholds: Thresholds) -> Iterator[tuple[str, float, int]]:
    """Each bounded measure, its bound, and 1 if that is its most or -1 if its least."""
    for measures, bound, sign in (
        (("claiming_rule", "claiming_word"), thresholds.claiming, 1),
        (("own_rule_drop", "own_word_drop"), thresholds.own_drop, 1),
        (("use",), thresholds.use, -1),
        (("access_rule",), thresholds.access, -1),
    ):
        if bound is not None:
            yield from ((measure, bound, sign) for measure in measures)


def shortfalls(results: Scorecard, name: str, thresholds: Thresholds) -> list[str]:
    """Why a channel does not meet the thresholds. It meets none unless it can be judged."""
    reasons = []
    if results.is_dead(name):
        reasons.append("it is dead")
    elif not results.carries(name):
        reasons.append("it is not shown to carry the partner's fact")
    limits = [(name, *bounded) for bounded in bounds(thresholds)]
    if thresholds.access is not None and results.has(among := name + AMONG_THREE, *NAMED):
        limits += [(among, measure, thresholds.access, -1) for measure in NAMED]
    for condition, measure, bound, sign in limits:
        value = results.get(condition, measure)
        if pd.isna(value):
            reasons.append(f"{measure} could not be measured")
        elif round(sign * (value - bound), 9) > 0:
            side = "above" if sign > 0 else "below"
            reasons.append(f"{measure} is {value:.1%}, {side} {bound:.1%}")
    failed = grounds(results, name)
    return reasons + [f"{gate.measure} failed its gate in {gate.condition}" for gate in failed]


def grounds(results: Scorecard, name: str) -> list[Gate]:
    """The failed gates that a channel's verdict rests on."""
    return failed_gates(results.gates, name, ("rule", "word", "robin_rule"))


def _right(arm: Arm) -> Named:
    """Right answers among three partners, where the right candidate comes first."""
    for asked in arm.logprobs:
        yield "own_rule" if asked == "rule" else asked, arm.picks(asked)[..., 0].mean(1)
