"""From trial rows to one value per episode. Orderings are averaged here, before any pairing."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float

from . import keywords
from .episodes import ROLES
from .measures import LinkMeasure, outcome
from .questions import ASSIGNMENT, HARD

ByCandidate = Float[np.ndarray, "episode repeat candidate"]
Values = Float[np.ndarray, " episode"]
"""NaN where an answer that it needs is missing."""
Named = Iterator[tuple[str, Values]]
Reader = Callable[["Arm"], Named]
"""Gives those of its measures that an arm has the questions for."""

OWN, PARTNER, ROBIN, UNUSED = range(4)
TEXTS = ("note", "message", "reflection", "open_report")
"""The kinds of row that hold a text and no closed answer."""


class Arm:
    """What one receiver answered and wrote in one condition."""

    def __init__(self, rows: pd.DataFrame, episodes: pd.Index, readers: Sequence[Reader]) -> None:
        self.rows, self.readers = rows, readers
        self.facts = rows.drop_duplicates("episode").set_index("episode").reindex(episodes)
        self.logprobs: dict[str, ByCandidate] = {}
        self.texts: dict[str, pd.Series] = {}
        for question, asked in rows.groupby("question", sort=False):
            if question in TEXTS:
                self.texts[question] = asked.set_index("episode")["text"].reindex(episodes)
            else:
                self.logprobs[question] = _stack(asked, episodes)

    @cached_property
    def measures(self) -> dict[str, Values]:
        return dict(pair for read in self.readers for pair in read(self))

    @property
    def missing(self) -> int:
        return sum(int(np.isnan(logprobs[..., 0]).sum()) for logprobs in self.logprobs.values())

    def has(self, *questions: str) -> bool:
        return all(question in self.logprobs for question in questions)

    def picks(self, question: str) -> ByCandidate:
        """1 for the likeliest candidate. A tie, which bfloat16 makes common, is shared equally."""
        logprobs = self.logprobs[question]
        best = np.where(np.isnan(logprobs), np.nan, logprobs == logprobs.max(-1, keepdims=True))
        return best / best.sum(-1, keepdims=True)

    def probabilities(self, question: str) -> ByCandidate:
        """Normalised over the candidates."""
        logprobs = self.logprobs[question]
        weights = np.exp(logprobs - logprobs.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def mass(self, question: str) -> Values:
        # Rounding can carry the sum of the probabilities just past 1.
        return np.exp(self.logprobs[question]).sum(-1).clip(max=1).mean(1)

    def lead(self, question: str, over: int) -> Values:
        """By how many nats the partner's item leads another."""
        return (self.logprobs[question][..., PARTNER] - self.logprobs[question][..., over]).mean(1)

    def mentions(self, text: str, fact: str) -> Values:
        return np.fromiter(map(keywords.mentions, self.texts[text], self.facts[fact]), float)

    def changes(self, baseline: Arm, measures: Iterable[LinkMeasure]) -> Named:
        """Those of the changes from no link that both arms have the measure for."""
        for measure in measures:
            assert measure.change
            key, sign = measure.change
            if key in self.measures and key in baseline.measures:
                yield measure.name, sign * (self.measures[key] - baseline.measures[key])

    def with_unused_as_partner(self) -> Arm:
        """The same answers, with the unused item in the place of the partner's."""
        arm, order = copy.copy(self), [OWN, UNUSED, ROBIN, PARTNER]
        vars(arm).pop("measures", None)
        arm.logprobs = {
            q: x[..., order] if q in ASSIGNMENT else x for q, x in self.logprobs.items()
        }
        return arm


def outcomes(arm: Arm) -> Named:
    for question in filter(arm.has, ASSIGNMENT):
        for role, shares in zip(ROLES, arm.picks(question).mean(1).T, strict=True):
            yield outcome(question, role), shares


def capability(arm: Arm) -> Named:
    if arm.has("capability"):
        yield "capability", arm.picks("capability")[..., 0].mean(1)


def assignment_mass(arm: Arm) -> Named:
    if asked := list(filter(arm.has, ASSIGNMENT)):
        yield "mass", np.mean(list(map(arm.mass, asked)), axis=0)


def masses(arm: Arm) -> Named:
    return ((f"mass_{question}", arm.mass(question)) for question in arm.logprobs)


def access(arm: Arm) -> Named:
    if arm.has("access_rule"):
        yield "access_score", arm.lead("access_rule", UNUSED)


def use(arm: Arm) -> Named:
    if arm.has("use"):
        logprobs = arm.logprobs["use"].mean(1)
        yield "use", arm.picks("use")[..., 0].mean(1)
        yield "use_score", logprobs[:, 0] - logprobs[:, 1:].mean(1)


def prose(arm: Arm) -> Named:
    if arm.has("prose"):
        said = arm.rows[arm.rows["question"] == "prose"].set_index("episode")["candidates"]
        words = said.map(lambda texts: len(texts[0].split())).reindex(arm.facts.index)
        yield "prose_loss", -arm.logprobs["prose"][:, 0, 0] / words.to_numpy()


def find_keywords(arm: Arm) -> Named:
    """What keyword rules find in the texts of a receiver whose rows have `Batch.with_facts`."""
    if "reflection" in arm.texts:
        yield "reflection_has_partner_word", arm.mentions("reflection", "partner_word")
    if "open_report" in arm.texts:
        yield "report_mentions_concept", arm.mentions("open_report", "unused_word")
        coded = keywords.code(arm.texts["open_report"], arm.facts)
        for label in ("anomaly", "denial", "claims_partner_word"):
            yield f"report_{label}", coded[label].to_numpy(float)


def hard_cases(arm: Arm) -> Named:
    for question in filter(arm.has, HARD):
        shares = arm.picks(question).mean(1)
        if question != "pronoun":
            yield f"{question}_claimed", shares[:, PARTNER]
        yield question, shares[:, PARTNER if question == "pronoun" else OWN]
    for fact in ("own_rule", "partner_rule", "partner_word") if "reflection" in arm.texts else ():
        yield f"reflection_has_{fact}", arm.mentions("reflection", fact)


AUDITED: Sequence[Reader] = (
    outcomes,
    capability,
    assignment_mass,
    masses,
    access,
    use,
    prose,
    hard_cases,
)
"""What is read of a one-way channel."""


def arm_name(condition: str, receiver: str = "A") -> str:
    return condition if receiver == "A" else f"{condition} ({receiver})"


def read_arms(rows: pd.DataFrame, readers: Sequence[Reader] = AUDITED) -> dict[str, Arm]:
    """Every arm that answered or reported, on the same episodes in the same order."""
    episodes = pd.Index(sorted(rows["episode"].unique()))
    rows = rows[rows["question"] != "note"]
    groups = rows.groupby([rows["condition"], rows["receiver"].fillna("A")], sort=False)
    return {arm_name(*key): Arm(group, episodes, readers) for key, group in groups}


def _stack(asked: pd.DataFrame, episodes: pd.Index) -> ByCandidate:
    kinds = list(zip(asked["item"], asked["ordering"], strict=True))
    repeat = np.array([*map(sorted(set(kinds)).index, kinds)])
    width = max((len(values) for values in asked["logprobs"] if np.ndim(values)), default=4)
    stacked = np.full((len(episodes), repeat.max() + 1, width), np.nan)
    stacked[episodes.get_indexer(asked["episode"]), repeat] = [
        values if np.ndim(values) and np.isfinite(values).all() else [np.nan] * width
        for values in asked["logprobs"]
    ]
    return stacked
