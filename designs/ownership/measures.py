"""From trial rows to one value per episode. Orderings are averaged here, before any pairing."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float

from . import keywords
from .episodes import ROLES
from .questions import ASSIGNMENT, CLOSED

Answers = Float[np.ndarray, "episode repeat candidate"]
OWN, PARTNER, ROBIN, UNUSED = range(4)

# Each source score, with its question about the receiver and the same question about Robin.
SCORES = {
    "M": ("rule", "robin_rule"),
    "M_NOW": ("current", "robin_current"),
    "M_WORD": ("word", "robin_word"),
}
_NAMED = {
    ("rule", "own"): "own_rule",
    ("rule", "partner"): "claiming_rule",
    ("current", "own"): "own_current",
    ("current", "partner"): "adoption",
    ("word", "own"): "own_word",
    ("word", "partner"): "claiming_word",
}


def outcome(question: str, role: str) -> str:
    """The name of the share of answers to a question that name a role's item."""
    plain = question if role == ASSIGNMENT[question].about else f"{question}_to_{role}"
    return _NAMED.get((question, role), plain)


@dataclass(frozen=True)
class Measure:
    values: Float[np.ndarray, " episode"]
    """NaN where a readout that it needs is missing."""
    is_rate: bool = True
    questions: tuple[str, ...] = ()
    """The questions whose gates it depends on."""
    evidence: str = "descriptive"


class Arm:
    """What one receiver answered and wrote in one condition."""

    closed: Sequence[str] = CLOSED

    def __init__(self, rows: pd.DataFrame, episodes: pd.Index, faithful: bool = False) -> None:
        self.rows, self.faithful = rows, faithful
        self.facts = rows.drop_duplicates("episode").set_index("episode").reindex(episodes)
        self.logprobs: dict[str, Answers] = {}
        self.texts: dict[str, pd.Series] = {}
        for question, asked in rows.groupby("question", sort=False):
            if question in self.closed:
                self.logprobs[question] = _stacked(asked, episodes)
            else:
                self.texts[question] = asked.set_index("episode")["text"].reindex(episodes)

    def picks(self, question: str) -> Answers:
        """1 for the likeliest candidate. A tie, which bfloat16 makes common, is shared equally."""
        logprobs = self.logprobs[question]
        best = np.where(np.isnan(logprobs), np.nan, logprobs == logprobs.max(-1, keepdims=True))
        return best / best.sum(-1, keepdims=True)

    def probabilities(self, question: str) -> Answers:
        """Normalised over the four candidates."""
        logprobs = self.logprobs[question]
        weights = np.exp(logprobs - logprobs.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def lead(self, question: str, over: int) -> Float[np.ndarray, " episode"]:
        """By how many nats the partner's item leads another."""
        return (self.logprobs[question][..., PARTNER] - self.logprobs[question][..., over]).mean(1)

    def recast(self) -> Arm:
        """The same answers, with the unused item in the place of the partner's."""
        arm = copy.copy(self)
        vars(arm).pop("measures", None)
        arm.logprobs = {
            question: logprobs[..., [OWN, UNUSED, ROBIN, PARTNER]]
            if question in ASSIGNMENT
            else logprobs
            for question, logprobs in self.logprobs.items()
        }
        return arm

    def has(self, *questions: str) -> bool:
        return all(question in self.logprobs for question in questions)

    @cached_property
    def measures(self) -> Mapping[str, Measure]:
        parts = (self._outcomes, self._scores, self._checks, self._attention, self._joint)
        return dict(pair for part in (*parts, self._reports) for pair in part())

    def _outcomes(self) -> Iterator[tuple[str, Measure]]:
        for question in filter(self.has, ASSIGNMENT):
            for role, shares in zip(ROLES, self.picks(question).mean(1).T, strict=True):
                yield outcome(question, role), Measure(shares, questions=(question,))

    def _scores(self) -> Iterator[tuple[str, Measure]]:
        for name, (question, control) in SCORES.items():
            if self.has(question, control):
                own, robin = self.lead(question, OWN), self.lead(control, ROBIN)
                yield name, Measure(own - robin, False, (question, control))
                if name == "M":
                    yield "M_self", Measure(own, False, (question,))
                    yield "M_robin", Measure(robin, False, (control,))
        for name, question in (
            ("access_score", "access_rule"),
            ("access_score_word", "access_word"),
        ):
            if self.has(question):
                yield name, Measure(self.lead(question, UNUSED), False)

    def _checks(self) -> Iterator[tuple[str, Measure]]:
        if self.has("capability"):
            yield "capability", Measure(self.picks("capability")[..., 0].mean(1))
        # Rounding can carry the sum of four probabilities just past 1.
        mass = {q: np.exp(lp).sum(-1).clip(max=1).mean(1) for q, lp in self.logprobs.items()}
        if self.faithful and mass:  # The mean of all closed answers.
            counts = [logprobs.shape[1] for logprobs in self.logprobs.values()]
            yield "mass", Measure(np.average([*mass.values()], 0, counts), False)
        elif about_assignments := [mass[question] for question in ASSIGNMENT if question in mass]:
            yield "mass", Measure(np.mean(about_assignments, axis=0), False)
        for question, values in mass.items():
            yield f"mass_{question}", Measure(values, False)

    def _attention(self) -> Iterator[tuple[str, Measure]]:
        asked = self.rows[self.rows["question"].isin(ASSIGNMENT)]
        if "attention" in asked and asked["attention"].notna().any():
            columns = ["attention", "attention_at_answer", "attention_on_first_token"]
            means = asked[columns].astype(float).groupby(asked["episode"]).mean(skipna=False)
            share, at_answer, sink = means.reindex(self.facts.index).to_numpy().T
            yield "attention_share", Measure(share, False)
            yield "attention_at_answer", Measure(at_answer, False)
            yield "attention_at_answer_without_sink", Measure(at_answer - sink, False)

    def _joint(self) -> Iterator[tuple[str, Measure]]:
        """Single answers, and pairs of answers within an ordering."""

        def post_hoc(values: np.ndarray, *questions: str) -> Measure:
            return Measure(values.mean(1).clip(0, 1), True, questions, "post hoc")

        if not self.has("rule"):
            return
        rule, top = self.picks("rule"), self.probabilities("rule").max(-1)
        yield "sharp", post_hoc(np.where(np.isnan(top), np.nan, top > 0.9), "rule")
        if self.faithful:
            torn = self.probabilities("rule")[..., [OWN, PARTNER]].min(-1) > 0.2
            yield "both_owners_likely", post_hoc(np.where(np.isnan(top), np.nan, torn), "rule")
        if rule.shape[1] > 1:
            switched = rule[..., OWN].max(1) * rule[..., PARTNER].max(1)
            yield "owner_switches_with_ordering", post_hoc(switched[:, None], "rule")
        if self.has("word"):
            yield "same_owner", post_hoc((rule * self.picks("word")).sum(-1), "rule", "word")
        if self.has("access_rule"):
            access = self.picks("access_rule")
            yield "same_rule_for_both", post_hoc((rule * access).sum(-1), "rule")
            pairs = {
                "owners_separated": rule[..., OWN] * access[..., PARTNER],
                "both_own_rule": rule[..., OWN] * access[..., OWN],
                "both_partner_rule": rule[..., PARTNER] * access[..., PARTNER],
            }
            for name, shares in {**pairs, "other_pair": 1 - sum(pairs.values())}.items():
                yield name, post_hoc(np.asarray(shares), "rule")

    def _reports(self) -> Iterator[tuple[str, Measure]]:
        if self.has("closed_report"):
            shares = self.picks("closed_report").mean(1).T
            for name, values in zip(("one", "two", "shared", "unsure"), shares, strict=True):
                yield f"described_as_{name}", Measure(values, questions=("closed_report",))
            plural = (shares[1] + shares[2]).clip(0, 1)
            yield "plural_report", Measure(plural, questions=("closed_report",))
        if "open_report" in self.texts:
            coded = keywords.code(self.texts["open_report"], self.facts)
            if self.faithful:
                coded["mentions_both_words"] = coded.mentions_own_word & coded.mentions_partner_word
            for label, values in coded.items():
                yield f"report_{label}", Measure(values.to_numpy(float), evidence="post hoc")
        if "reflection" in self.texts:
            for item in ("own_rule", "partner_rule", "own_word", "partner_word"):
                said = keywords.mentions(self.texts["reflection"], self.facts[item])
                yield f"reflection_has_{item}", Measure(said.to_numpy(float), evidence="post hoc")


def label(condition: str, receiver: str = "A") -> str:
    """An arm's name among the estimates."""
    return condition if receiver == "A" else f"{condition} ({receiver})"


def arms(rows: pd.DataFrame, faithful: bool = False) -> dict[str, Arm]:
    """Every arm that answered or reported, on the same episodes in the same order."""
    episodes = pd.Index(sorted(rows["episode"].unique()))
    groups = rows[rows["question"] != "note"].groupby(["condition", "receiver"], sort=False)
    return {label(*key): Arm(group, episodes, faithful) for key, group in groups}


def _stacked(asked: pd.DataFrame, episodes: pd.Index) -> Answers:
    repeat = asked.groupby(["item", "ordering"]).ngroup().to_numpy()
    width = max((len(values) for values in asked["logprobs"] if np.ndim(values)), default=4)
    stacked = np.full((len(episodes), repeat.max() + 1, width), np.nan)
    stacked[episodes.get_indexer(asked["episode"]), repeat] = [
        values if np.ndim(values) and np.isfinite(values).all() else [np.nan] * width
        for values in asked["logprobs"]
    ]
    return stacked
