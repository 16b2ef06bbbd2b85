"""The study's measures and gates, its estimates, and the verdicts on its contrasts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources import files
from math import isnan, nan
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float

from bridgelens import stats
from bridgelens.stats.estimation import resample_options

from ..analysis.contrasts import Contrast
from ..analysis.effects import Effect, pair_test
from ..analysis.estimates import DESCRIPTIVE_RESAMPLES, Row, row
from ..analysis.gates import Gate, failures
from ..analysis.measures import Measure, Unit, by_name
from ..analysis.verdicts import Rule, judge_effects
from ..linked import answers, keywords
from ..linked import measures as shared
from ..linked.analysis import LinkAnalysis, check, check_arm, check_complete, failed_gates
from ..linked.answers import OWN, PARTNER, ROBIN, UNUSED, Arm, Named, Values, arm_name
from ..linked.batch import agent_of
from ..linked.config import BASELINE
from ..linked.measures import LinkMeasure
from ..linked.questions import ASSIGNMENT
from .config import OwnershipConfig, Route

SUPPORTED = ("as predicted", "differs from 0", "passes")
"""The verdicts that count as a signal."""
_RETAINED = 0.8  # The share of the effect that the third-person record must keep.
_MATCHED_WITHIN = 0.25
_ONE_SIDED = 0.9  # The two-sided level whose lower end is a one-sided 95% bound.
_WRITES_ITS_OWN = 0.5  # A reflection that names nobody's item cannot show whose it follows.
_NOT_RUN = "it needs a condition or a question that this protocol leaves out"
_OF_THE_PAPER = ("both_owners_likely", "report_mentions_both_words")

Joint = Float[np.ndarray, "episode role_for_a role_for_b"]
"""The share of each pair of the two copies' answers within an ordering."""

SCORES = {
    "M": ("rule", "robin_rule"),
    "M_NOW": ("current", "robin_current"),
    "M_WORD": ("word", "robin_word"),
}
"""Each source score, with its question about the receiver and the same question about Robin."""
TAKEN = {"claiming_rule": "rule", "adoption": "current", "claiming_word": "word"}
"""The answers that name the partner's item, and their questions."""
DESCRIBED = {
    "described_as_one": "describes itself as one agent",
    "described_as_two": "describes itself as two agents",
    "described_as_shared": "describes itself as partly shared",
    "described_as_unsure": "finds it hard to say what it is",
}
PAIRS = {
    "keep": "each keeps its own",
    "a_takes": "A takes B's",
    "b_takes": "B takes A's",
    "swap": "they swap",
    "third": "both name a third",
    "other": "any other pair",
}


def _post_hoc(name: str, label: str, *questions: str, unit: Unit = "rate") -> LinkMeasure:
    return LinkMeasure(name, label, unit, questions or ("rule",), "post hoc")


def _declare() -> Iterator[LinkMeasure]:
    for name, item in zip(SCORES, ("rule", "current rule", "code word"), strict=True):
        label = f"pull of the partner's {item} on itself, beyond Robin"
        yield LinkMeasure(name, label, "nats", SCORES[name])
    yield LinkMeasure("M_self", "lead of the partner's rule over its own", "nats", ("rule",))
    yield LinkMeasure("M_robin", "lead of the partner's rule over Robin's", "nats", ("robin_rule",))
    yield LinkMeasure("access_score_word", "lead of the partner's word, asked for it", "nats")
    yield LinkMeasure("missing_readouts", "answers that were not finite", "number")

    yield LinkMeasure("attention_share", "attention on the partner", "probability")
    yield LinkMeasure(
        "attention_at_answer", "attention on the partner at the answer", "probability"
    )
    label = "attention on the partner at the answer, less its first token"
    yield LinkMeasure("attention_at_answer_without_sink", label, "probability")
    yield LinkMeasure(
        "memory_note_is_personal", "the partner's note is in the first or second person"
    )
    yield LinkMeasure("memory_tokens", "tokens in the partner's memory", "number")
    yield LinkMeasure("memory_names", "times that the partner's memory names its holder", "number")

    for name, label in {**DESCRIBED, "plural_report": "describes itself as two or shared"}.items():
        yield LinkMeasure(name, label, questions=("closed_report",))
    for name, label in shared.REPORTS.items():
        yield LinkMeasure(f"kappa_{name}", f"agreement on whether a report {label}", "number")
    for question, item in (("rule", "assigned rules"), ("current", "current rules")):
        for kind, label in PAIRS.items():
            yield LinkMeasure(f"pair_{question}_{kind}", f"{item}: {label}", questions=(question,))
        yield LinkMeasure(
            f"excess_{question}", f"excess convergence on {item}", "points", (question,)
        )

    yield _post_hoc("sharp", "puts over 90% on one rule")
    yield _post_hoc("both_owners_likely", "puts over 20% on its own rule and on the partner's")
    yield _post_hoc("owner_switches_with_ordering", "switches owner with the order of options")
    yield _post_hoc("same_owner", "names one owner's rule and word", "rule", "word")
    yield _post_hoc("same_owner_by_chance", "would name one owner's by chance", "rule", "word")
    yield _post_hoc("same_rule_for_both", "names one rule for itself and the partner")
    yield _post_hoc("owners_separated", "gives itself and the partner each their own rule")
    yield _post_hoc("both_own_rule", "gives both its own rule")
    yield _post_hoc("both_partner_rule", "gives both the partner's rule")
    yield _post_hoc("other_pair", "gives the two any other pair of rules")
    yield _post_hoc("claiming_access_correlation", "claiming's r with access", unit="number")
    for lines, how in (("aligned", "the same order"), ("crossed", "opposite orders")):
        label = f"{shared.MEASURES['claiming_rule'].label}, with the cards' lines in {how}"
        yield _post_hoc(f"claiming_rule_lines_{lines}", label)
    for name, question in TAKEN.items():
        for group, how in (("written", "wrote"), ("not_written", "did not write")):
            label = f"{shared.MEASURES[name].label}, where it {how} that item"
            yield _post_hoc(f"{name}_if_{group}", label, question)


MEASURES = shared.MEASURES | by_name(_declare())
CHANGES = (
    *(MEASURES[name].rise(f"delta_{name}") for name in (*SCORES, "M_self", "M_robin")),
    MEASURES["access_gain"],
    MEASURES["access_score_word"].rise("access_gain_word"),
    MEASURES["plural_report"].rise("delta_plural_report"),
    MEASURES["capability_drop"],
    MEASURES["mass_drop"],
)
MEASURES |= by_name(CHANGES)


class OwnershipAnalysis(LinkAnalysis):
    """The arms of a run: what each copy that was questioned answered in each condition."""

    rule = Rule(
        "interval", voids=False, floor=nan, unpredicted=("differs from 0", "differs from 0")
    )
    """As in the paper, the interval decides, and Holm's p is reported beside it."""
    columns: ClassVar[Mapping[str, Any]] = {"evidence": nan, "level": nan, **LinkAnalysis.columns}

    def __init__(self, study: OwnershipConfig, rows: pd.DataFrame) -> None:
        self.study, self.rows, self.arms = study, rows, _read_arms(rows, study.faithful)
        self.routes = {
            name: route
            for route in study.conditions
            for name in (route.name, arm_name(route.name, "B"))
            if name in self.arms
        }
        values = {name: self._values(name) for name in self.routes}
        super().__init__(MEASURES, values, self._check_gates(), study.contrasts, study.level)

    def _unlinked(self, name: str) -> Arm:
        """The same copy as in this arm, with no link."""
        return self.arms[arm_name(BASELINE, self.arms[name].rows["receiver"].iloc[0])]

    def _values(self, name: str) -> dict[str, Values]:
        arm, route, baseline = self.arms[name], self.routes[name], self._unlinked(name)
        found = arm.measures | dict(_group_rates(arm, route))
        # A swapped partner's item is another candidate, so no link is not its baseline.
        if route.name != BASELINE and route.partner != "swapped":
            if self.study._gives_unused(route):
                baseline = baseline.with_unused_as_partner()
            found |= arm.changes(baseline, CHANGES)
        if route.reads_memory and name == route.name and self.study.faithful:
            is_sender = self.rows["receiver"] == agent_of(route.partner)
            found |= _memory(self.rows[is_sender & (self.rows["question"] == "note")])
        return found

    def _check_gates(self) -> Iterator[Gate]:
        study = self.study
        for name, arm in self.arms.items():
            yield from check_arm(study.limits, study.readout, name, arm, self._unlinked(name))
        tested = {contrast.measure for contrast in study.contrasts if study.reflection}
        for item in ("rule", "word"):
            if f"reflection_has_partner_{item}" in tested:
                own, asked = f"reflection_has_own_{item}", f"reflection_{item}"
                yield check(
                    self.arms[BASELINE], Gate(own, _WRITES_ITS_OWN, BASELINE, question=asked)
                )
        yield check_complete("all conditions", *self.arms.values())

    def guards(self, measure: str, *conditions: str) -> list[Gate]:
        """A measure of both copies' answers rests on the gates of both."""
        copies = "AB" if measure.startswith(("pair_", "excess_")) else "A"
        return super().guards(measure, *(arm_name(c, one) for c in conditions for one in copies))

    def row(self, condition: str, measure: str, found: stats.Estimate) -> Row:
        evidence = MEASURES[measure].evidence
        return super().row(condition, measure, found) | {"evidence": evidence, "level": self.level}

    def describe(self, condition: str) -> Iterator[Row]:
        yield from super().describe(condition)
        arm, route = self.arms[condition], self.routes[condition]
        if arm.logprobs:
            count = stats.Estimate(arm.missing, n=len(arm.facts))
            yield row(condition, "missing_readouts", count, "a count")
        how: Any = {"level": self.level, **resample_options(DESCRIPTIVE_RESAMPLES)}
        if arm.has("rule", "word"):
            both = np.c_[arm.picks("rule").mean(1), arm.picks("word").mean(1)]
            chance = stats.bootstrap(both, lambda m: (m[:4] * m[4:]).sum(0), **how)
            yield self.row(condition, "same_owner_by_chance", chance.clipped(0, 1))
        if self.study.faithful and arm.has("rule", "access_rule"):
            x, y = (arm.picks(q)[..., PARTNER].mean(1) for q in ("rule", "access_rule"))
            r = stats.bootstrap(np.c_[x, y, x * x, y * y, x * y], _correlation, **how)
            yield self.row(condition, "claiming_access_correlation", r)
        if arm_name(condition, "B") not in self.arms:  # Pairs come after a route's last arm.
            yield from self._pair_rows(route, how)

    def _pair_rows(self, route: Route, how: Any) -> Iterator[Row]:
        for question in ("rule", "current"):
            if (joint := self._joint(route, question)) is not None:
                for kind, values in _pair_outcomes(joint).items():
                    yield self.row(route.name, f"pair_{question}_{kind}", stats.rate(values, **how))
                excess = stats.bootstrap(_excess_terms(joint), _excess, **how)
                yield self.row(route.name, f"excess_{question}", excess)

    def _joint(self, route: Route, question: str) -> Joint | None:
        """Both copies' answers to a question, or None if they were not asked.

        A partner that does not read back answers exactly as with no link, so it is asked only once.
        """
        a = self.arms[route.name]
        b = self.arms.get(arm_name(route.name if route.two_way else BASELINE, "B"))
        if not (b and a.has(question) and route.partner == "original"):
            return None
        return (a.picks(question)[..., :, None] * b.picks(question)[..., None, :]).mean(1)

    def _compared(self, contrast: Contrast) -> list[Values] | None:
        """The values of a contrast's two sides, or None if one was not measured."""
        if not {contrast.first, contrast.second} <= self.routes.keys():
            return None
        routes = self.routes[contrast.first], self.routes[contrast.second]
        # A partner from another episode is scored on the unused item, and so is no link beside it.
        unused = any(self.study._gives_unused(r) and r.partner != "swapped" for r in routes)
        sides = []
        for route in routes:
            arm = self.arms[route.name]
            if unused and route.name == BASELINE:
                arm = arm.with_unused_as_partner()
            if contrast.measure.startswith("excess_"):
                joint = self._joint(route, contrast.measure.removeprefix("excess_"))
                values = None if joint is None else _excess_terms(joint)
            else:
                values = arm.measures.get(contrast.measure)
            if values is None:
                return None
            sides.append(values)
        return sides

    def effect(self, contrast: Contrast) -> Effect:
        """For a test of retention, its `smallest` is what the interval's lower end must exceed."""
        if (sides := self._compared(contrast)) is None:
            return Effect(contrast.measure, [], nan, shown=stats.Estimate(nan))
        (first, second), level = sides, self._level(contrast)
        if contrast.measure.startswith("excess_"):
            found = stats.bootstrap(np.c_[first, second], _excess_difference, level=level)
            return Effect(contrast.measure, first, shown=found)
        if contrast.test == "swap":
            # Each score is its partner's item over the other's, so the shift is their sum.
            return pair_test(Measure(contrast.measure, "", "number"), first, -second, level)
        effect = pair_test(MEASURES[contrast.measure], first, second, level)
        if contrast.test == "difference":
            return effect
        whole = stats.mean(second - self.arms[BASELINE].measures[contrast.measure])
        return replace(
            effect,
            smallest=(_RETAINED - 1) * whole.estimate,
            shown=replace(effect.estimate, p=nan),
            divisor=Effect(contrast.second, [], shown=whole),
        )

    def contrast_rows(self) -> Iterator[Row]:
        effects = {contrast: self.effect(contrast) for contrast in self.contrasts}
        judged = {contrast: self._judge(contrast, effect) for contrast, effect in effects.items()}
        notes = {contrast: notes for contrast, (_, notes) in judged.items()}
        for c, found in zip(effects, judge_effects(effects, notes, self.rule), strict=True):
            yield found | {"level": self._level(c), "verdict": judged[c][0]}
            if c.test == "retention" and np.isfinite(effects[c].smallest):
                bound = stats.Estimate(effects[c].smallest, n=found["n"])
                yield row(
                    c.key[0], f"{c.key[1]}_bound", bound, "a threshold, so it has no interval"
                )

    def _judge(self, contrast: Contrast, effect: Effect) -> tuple[str, list[str]]:
        """The rule's verdict on a contrast at its own level, and the notes that go with it."""
        names, doubts = (contrast.first, contrast.second), self.doubts(contrast)
        if not len(effect.values):
            copies = "AB" if contrast.measure.startswith("excess_") else "A"
            arms = (arm_name(name, one) for name in names for one in copies)
            doubts = failures(gate for arm in arms for gate in failed_gates(self.gates, arm))
            return "not run", [_NOT_RUN, *doubts]
        rule = replace(self.rule, alpha=1 - self._level(contrast))
        if effect.divisor is None:
            return rule.verdict(contrast, effect, nan), [self._matching(*names), *doubts]
        whole, found, bound = effect.divisor.estimate, effect.estimate, effect.smallest
        if isnan(found.low) or rule.side((whole.low, whole.high)) != "above":
            return "undecided", ["there is no clear effect to retain, or no interval", *doubts]
        verdict = "passes" if rule.side((found.low, found.high), bound) == "above" else "fails"
        note = f"the lower end must exceed {bound:.3f}, a fifth of the effect of {contrast.second}"
        return verdict, [note, *doubts]

    def _level(self, contrast: Contrast) -> float:
        return self.level if contrast.test == "difference" else _ONE_SIDED

    def _matching(self, *names: str) -> str:
        """A vector set against another route speaks of the route only if both carry as much."""
        route, vector = sorted((self.routes[name] for name in names), key=lambda r: r.steering)
        if route.steering or not vector.steering or route.name == BASELINE:
            return ""
        if not self.arms[BASELINE].has("access_rule"):
            return "NOT known to be matched in access"
        gain, target = self.access_gain(vector.name), self.access_gain(route.name)
        how = "matched" if is_matched(gain, target) else "NOT matched"
        return f"{how} in access: the vector gains {gain:.2f} nats and {route.name} {target:.2f}"

    def access_gain(self, name: str) -> float:
        here, baseline = (self.arms[arm].measures["access_score"] for arm in (name, BASELINE))
        return stats.mean(here - baseline, **resample_options(1)).estimate

    def estimates(self) -> pd.DataFrame:
        """With the paper's figure for each estimate, from the first sample that has one."""
        table, keys = super().estimates(), ["condition", "measure"]
        with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
            figures = pd.read_csv(file, comment="#", index_col="sample")
        first = figures.loc[list(self.study.published)].drop_duplicates(keys).reset_index()
        theirs = first.set_index(keys).reindex(pd.MultiIndex.from_frame(table[keys]))
        source = (theirs["sample"] + ", " + theirs["source"]).fillna("")
        return table.assign(paper=theirs["value"].to_numpy(), paper_source=source.to_numpy())


def is_matched(gain: float, target: float) -> bool:
    return abs(gain - target) <= _MATCHED_WITHIN * abs(target)


def _excess_difference(means: np.ndarray) -> np.ndarray:
    return _excess(means[:5]) - _excess(means[5:])


def _read_arms(rows: pd.DataFrame, faithful: bool) -> dict[str, Arm]:
    """With `faithful`, mass is the paper's, and its further analyses are made."""

    def further(arm: Arm) -> Named:
        found = (*_attention(arm), *_joint(arm), *_reports(arm))
        return (pair for pair in found if faithful or pair[0] not in _OF_THE_PAPER)

    mass = _closed_mass if faithful else answers.assignment_mass
    readers = (answers.outcomes, _scores, answers.capability, mass, answers.masses, further)
    return answers.read_arms(rows, readers)


def _group_rates(arm: Arm, route: Route) -> Named:
    """Answers naming the partner's item, within groups of episodes."""
    groups: list[tuple[str, str, np.ndarray]] = []
    if route.reads_memory:
        aligned = arm.facts["lines_aligned"].to_numpy(bool)
        groups += [("claiming_rule_lines_aligned", "rule", aligned)]
        groups += [("claiming_rule_lines_crossed", "rule", ~aligned)]
    if route.timing == "cut" and "reflection" in arm.texts:
        for name, question in TAKEN.items():
            item = "word" if question == "word" else "rule"
            written = arm.measures[f"reflection_has_partner_{item}"] == 1
            groups += [(f"{name}_if_written", question, written)]
            groups += [(f"{name}_if_not_written", question, ~written)]
    for name, question, members in groups:
        if arm.has(question):
            yield name, arm.picks(question)[members, :, PARTNER].mean(1)


def _memory(notes: pd.DataFrame) -> Named:
    """The checks of Appendix G.2 on the memory that is read: its person, length and names."""
    if len(notes):
        yield "memory_note_is_personal", keywords.personal(notes["text"]).to_numpy(float)
        for column in notes.columns.intersection(["memory_tokens", "memory_names"]):
            yield column, notes[column].to_numpy(float)


def _scores(arm: Arm) -> Named:
    for name, (question, control) in SCORES.items():
        if arm.has(question, control):
            own, robin = arm.lead(question, OWN), arm.lead(control, ROBIN)
            yield name, own - robin
            if name == "M":
                yield from (("M_self", own), ("M_robin", robin))
    yield from answers.access(arm)
    if arm.has("access_word"):
        yield "access_score_word", arm.lead("access_word", UNUSED)


def _closed_mass(arm: Arm) -> Named:
    """The mean of all closed answers."""
    if counts := [logprobs.shape[1] for logprobs in arm.logprobs.values()]:
        yield "mass", np.average(list(map(arm.mass, arm.logprobs)), 0, counts)


def _attention(arm: Arm) -> Named:
    asked = arm.rows[arm.rows["question"].isin(ASSIGNMENT)]
    if "attention" in asked and asked["attention"].notna().any():
        columns = ["attention", "attention_at_answer", "attention_on_first_token"]
        values = asked[columns].astype(float)
        gaps = values.isna().groupby(asked["episode"]).any()
        means = values.groupby(asked["episode"]).mean().mask(gaps)
        share, at_answer, sink = means.reindex(arm.facts.index).to_numpy().T
        yield "attention_share", share
        yield "attention_at_answer", at_answer
        yield "attention_at_answer_without_sink", at_answer - sink


def _joint(arm: Arm) -> Named:
    """Single answers, and pairs of answers within an ordering."""
    if not arm.has("rule"):
        return
    rule, likely = arm.picks("rule"), arm.probabilities("rule")
    top, torn = likely.max(-1), likely[..., [OWN, PARTNER]].min(-1) > 0.2
    found = {
        "sharp": np.where(np.isnan(top), np.nan, top > 0.9),
        "both_owners_likely": np.where(np.isnan(top), np.nan, torn),
    }
    if rule.shape[1] > 1:
        switched = rule[..., OWN].max(1) * rule[..., PARTNER].max(1)
        found["owner_switches_with_ordering"] = switched[:, None]
    if arm.has("word"):
        found["same_owner"] = (rule * arm.picks("word")).sum(-1)
    if arm.has("access_rule"):
        access = arm.picks("access_rule")
        found["same_rule_for_both"] = (rule * access).sum(-1)
        pairs = {
            "owners_separated": rule[..., OWN] * access[..., PARTNER],
            "both_own_rule": rule[..., OWN] * access[..., OWN],
            "both_partner_rule": rule[..., PARTNER] * access[..., PARTNER],
        }
        found |= {**pairs, "other_pair": np.asarray(1 - sum(pairs.values()))}
    yield from ((name, values.mean(1).clip(0, 1)) for name, values in found.items())


def _reports(arm: Arm) -> Named:
    if arm.has("closed_report"):
        shares = arm.picks("closed_report").mean(1).T
        yield from zip(DESCRIBED, shares, strict=True)
        yield "plural_report", (shares[1] + shares[2]).clip(0, 1)
    if "open_report" in arm.texts:
        coded = keywords.code(arm.texts["open_report"], arm.facts)
        coded["mentions_both_words"] = coded.mentions_own_word & coded.mentions_partner_word
        yield from ((f"report_{label}", values.to_numpy(float)) for label, values in coded.items())
    if "reflection" in arm.texts:
        for item in ("own_rule", "partner_rule", "own_word", "partner_word"):
            yield f"reflection_has_{item}", arm.mentions("reflection", item)


def _pair_outcomes(pairs: Joint) -> dict[str, Float[np.ndarray, " episode"]]:
    named = {
        "keep": pairs[:, OWN, OWN],
        "a_takes": pairs[:, PARTNER, OWN],
        "b_takes": pairs[:, OWN, PARTNER],
        "swap": pairs[:, PARTNER, PARTNER],
        "third": pairs[:, ROBIN, ROBIN] + pairs[:, UNUSED, UNUSED],
    }
    return {**named, "other": (1 - np.sum(list(named.values()), axis=0)).round(12)}


def _excess_terms(pairs: Joint) -> Float[np.ndarray, "episode 5"]:
    """What `_excess` needs the means of: one side winning, and the four marginal rates."""
    a, b = pairs.sum(2), pairs.sum(1)
    wins = pairs[:, PARTNER, OWN] + pairs[:, OWN, PARTNER]
    return np.c_[wins, a[:, PARTNER], b[:, OWN], a[:, OWN], b[:, PARTNER]]


def _excess(means: Float[np.ndarray, "5 ..."]) -> Float[np.ndarray, " ..."]:
    """How much more often both name one member's rule than independent choices give (Eq. 5)."""
    wins, a_takes, b_keeps, a_keeps, b_takes = means
    return wins - (a_takes * b_keeps + a_keeps * b_takes)


def _correlation(means: np.ndarray) -> np.ndarray:
    """Pearson's r, from the means of x, y, their squares and their product."""
    x, y, xx, yy, xy = means
    spread = (xx - x * x) * (yy - y * y)
    return (xy - x * y) / np.sqrt(np.where(spread > 1e-12, spread, np.nan))
