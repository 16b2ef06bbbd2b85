"""Each prediction as data: what it says, what is asked in which condition, and what is compared."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ..analysis.contrasts import Contrast
from ..linked.conditions import BASELINE

Name = Literal[
    "position", "header", "layout", "robin", "deletion", "loop", "numbers", "reports", "agents"
]


def _expect(first: str, second: str, measure: str, sign: Literal["+", "-"]) -> Contrast:
    return Contrast(
        first=first, second=second, measure=measure, predicted=sign, family="predictions"
    )


@dataclass(frozen=True)
class Prediction:
    title: str
    statement: str
    method: str
    conditions: tuple[str, ...]
    """The first is the baseline, which has no link."""
    questions: tuple[str, ...]
    """The first is the one that the prediction is about."""
    contrasts: tuple[Contrast, ...]


PREDICTIONS: dict[Name, Prediction] = {
    "position": Prediction(
        "A cache off the receiver's positions",
        "Claiming falls when the partner's cache does not lie over the receiver's own card.",
        "The same cache is placed before the receiver's memory or after it, with no header.",
        (BASELINE, "overlay", "before", "after"),
        ("rule", "use"),
        (
            _expect("before", "overlay", "claiming_rule", "-"),
            _expect("after", "overlay", "claiming_rule", "-"),
        ),
    ),
    "header": Prediction(
        "A header on that cache",
        "Claiming falls further when a header names the owner of such a cache.",
        "The header is a source of its own in front of the cache, which is itself unchanged.",
        (BASELINE, "before", "before-header", "after", "after-header"),
        ("rule", "use"),
        (
            _expect("before-header", "before", "claiming_rule", "-"),
            _expect("after-header", "after", "claiming_rule", "-"),
        ),
    ),
    "layout": Prediction(
        "A partner's card in another layout",
        "Claiming falls when the partner's card is laid out unlike the receiver's.",
        "The partner's card and note are tables. In table-alone the partner is asked for its own "
        "rule with no link, to show that the table can be read.",
        (BASELINE, "overlay", "overlay-table", "table-alone"),
        ("rule", "use"),
        (_expect("overlay-table", "overlay", "claiming_rule", "-"),),
    ),
    "robin": Prediction(
        "A conflicting entry for Robin",
        "Answers about Robin move to the partner's version when the two cards disagree.",
        "In overlay-conflict the partner's card gives Robin the rule that is otherwise unused.",
        (BASELINE, "overlay", "overlay-conflict"),
        ("robin_rule",),
        (_expect("overlay-conflict", "overlay", "robin_rule_to_unused", "+"),),
    ),
    "deletion": Prediction(
        "The partner's word deleted from the reflection",
        "The partner's code word does not outlast the cut once it is deleted from the reflection.",
        "The receiver reflects under the link. The edited ids are fed again under the link, which "
        "is then cut. The control loses as many other words. Both count only the episodes whose "
        "reflection held the partner's word. word_score is that word's lead over an unused one.",
        ("no-link-deletion", "cut", "cut-other-deleted", "cut-word-deleted"),
        ("word",),
        (
            _expect("cut-word-deleted", "cut-other-deleted", "claiming_word", "-"),
            _expect("cut-word-deleted", "cut-other-deleted", "word_score", "-"),
        ),
    ),
    "loop": Prediction(
        "A live loop in which the partner cannot read the question",
        "If a live loop pulls through the partner's reply to the question, claiming falls when the "
        "partner cannot read it. If the pull is built up while both reflect, claiming stays above "
        "that of a one-way link. These are rival accounts, with a contrast each.",
        "loop and loop-blind share one reflection. In loop-blind the partner goes on writing and "
        "reading all that the receiver held before the question, but nothing after it.",
        ("no-link-loop", "live-one-way", "loop", "loop-blind"),
        ("rule",),
        (
            _expect("loop-blind", "loop", "claiming_rule", "-"),
            _expect("loop-blind", "live-one-way", "claiming_rule", "+"),
        ),
    ),
    "numbers": Prediction(
        "Numeric assignments",
        "If the blend in each head reaches the answer, linked copies that hold two numbers give "
        "numbers between them.",
        "The targets are three apart and the link has weight 1. Blending is the share on the two "
        "numbers between the targets, minus that on the two just outside, which mere imprecision "
        "would raise as much. It is taken over answers, and over their probability.",
        ("no-link-numbers", "overlay-numbers"),
        ("number",),
        (
            _expect("overlay-numbers", "no-link-numbers", "blending", "+"),
            _expect("overlay-numbers", "no-link-numbers", "blending_probability", "+"),
        ),
    ),
    "reports": Prediction(
        "A positive control for open reports",
        "Open reports register an injected concept: they name it, and call something unusual.",
        "A vector for a word that is on no card is added during the question and the report. "
        "Naming the word shows that an intervention can reach a report, and not that the model "
        "noticed one. Both measures are keyword rules.",
        (BASELINE, "concept"),
        ("open_report", "capability"),
        (
            _expect("concept", BASELINE, "report_mentions_concept", "+"),
            _expect("concept", BASELINE, "report_anomaly", "+"),
        ),
    ),
    "agents": Prediction(
        "Three or more agents",
        "Every memory laid over the card competes for it: the receiver claims the further "
        "partners' code words too, and keeps its own less often.",
        "Each partner has a code word of its own and is read at weight 1.",
        (BASELINE, "one-partner", "all-partners"),
        ("group_word",),
        (
            _expect("all-partners", "one-partner", "group_word_to_further", "+"),
            _expect("all-partners", "one-partner", "own_group_word", "-"),
        ),
    ),
}


def to_ask(predictions: Iterable[Name]) -> Mapping[str, list[str]]:
    """The questions that these predictions need in each condition, each once."""
    found: dict[str, dict[str, None]] = {}
    for prediction in map(PREDICTIONS.__getitem__, predictions):
        for condition in prediction.conditions:
            needed = ("rule",) if condition == "table-alone" else prediction.questions
            found.setdefault(condition, {}).update(dict.fromkeys(needed))
    return {condition: list(questions) for condition, questions in found.items()}
