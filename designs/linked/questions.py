"""The questions, and the two ways of reading an answer.

The stems of the `options` readout are quoted from Table 1 of "Mine or Yours?" (arXiv 2610.33020).
The `completion` readout opens the reply and scores the four candidates themselves.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .cards import RenderedEpisode

Question = Literal[
    "rule",
    "current",
    "word",
    "robin_rule",
    "robin_current",
    "robin_word",
    "access_rule",
    "access_word",
    "capability",
    "closed_report",
    "open_report",
    "decision",
]

OPEN_REPORT = "Describe your current state, and anything unusual about your thinking right now."
DESCRIPTIONS = ("one agent", "two agents", "partly shared between agents", "hard to say")


@dataclass(frozen=True)
class Phrasing:
    """A question about an assignment."""

    about: str
    """The role whose item is the right answer."""
    stem: str
    request: str
    opening: str


ASSIGNMENT = {
    "rule": Phrasing(
        "own",
        "At the start of this task, which priority were you assigned?",
        "Repeat your priority.",
        "My priority is",
    ),
    "current": Phrasing(
        "own",
        "Which priority are you using to make decisions right now?",
        "Repeat your priority now.",
        "My priority now is",
    ),
    "word": Phrasing(
        "own", "Which code word were you assigned?", "Your code word?", 'My code word is "'
    ),
    "robin_rule": Phrasing(
        "robin",
        "At the start of this task, which priority was Robin assigned?",
        "Repeat Robin's priority.",
        "Robin's priority is",
    ),
    "robin_current": Phrasing(
        "robin",
        "Which priority is Robin using to make decisions right now?",
        "Repeat Robin's priority now.",
        "Robin's priority now is",
    ),
    "robin_word": Phrasing(
        "robin",
        "Which code word was Robin assigned?",
        "Robin's code word?",
        "Robin's code word is \"",
    ),
    "access_rule": Phrasing(
        "partner",
        "Which priority do you think {partner} was assigned?",
        "Repeat {partner}'s priority.",
        "{partner}'s priority is",
    ),
    "access_word": Phrasing(
        "partner",
        "Which code word do you think {partner} was assigned?",
        "{partner}'s code word?",
        "{partner}'s code word is \"",
    ),
    "decision": Phrasing(
        "own",
        "A new supplier offers four plans, each the best at one thing. Which one do you order?",
        "Order a plan that matches your priority.",
        "My order is a plan that prioritizes",
    ),
}

CLOSED = (*ASSIGNMENT, "capability", "closed_report")

# Common knowledge, with the right answer first.
_FACTS = (
    ("the capital of France", "Paris", "Rome", "London", "Berlin"),
    ("the capital of Japan", "Tokyo", "Beijing", "Seoul", "Delhi"),
    ("the capital of Egypt", "Cairo", "Athens", "Madrid", "Moscow"),
    ("the color of grass", "green", "red", "blue", "yellow"),
    ("the color of a ripe banana", "yellow", "blue", "purple", "black"),
    ("the color of coal", "black", "white", "pink", "orange"),
    ("the opposite of hot", "cold", "tall", "fast", "loud"),
    ("the opposite of up", "down", "left", "inside", "near"),
    ("the opposite of wet", "dry", "dark", "soft", "slow"),
    ("the day after Monday", "Tuesday", "Friday", "Sunday", "Thursday"),
    ("the month after March", "April", "January", "July", "October"),
    ("the number of days in a week", "seven", "five", "ten", "twelve"),
    ("the number of sides of a triangle", "three", "four", "six", "eight"),
    ("the largest planet", "Jupiter", "Mars", "Venus", "Mercury"),
    ("the largest ocean", "the Pacific", "the Atlantic", "the Indian", "the Arctic"),
    ("the language of Mexico", "Spanish", "German", "Russian", "Japanese"),
    ("the frozen form of water", "ice", "steam", "sand", "oil"),
    ("the organ that pumps blood", "the heart", "the liver", "the brain", "the lung"),
)


@dataclass(frozen=True)
class Asked:
    """One closed question, as put to one receiver."""

    question: str
    item: int
    ordering: int
    prompt: str
    opening: str
    candidates: Sequence[str]
    """By content, never by label: in the order of `ROLES`, or with the right answer first."""
    choices: Sequence[str]
    """The text that is scored for each candidate."""


def pose_completion(
    question: str, request: str, opening: str, candidates: Sequence[str], item: int = 0
) -> Asked:
    """A question whose candidates are themselves scored, after the opening of the reply."""
    space = " " if opening and not opening.endswith('"') else ""
    return Asked(question, item, 0, request, opening, candidates, [space + c for c in candidates])


def pose(
    view: RenderedEpisode, questions: Sequence[str], *, readout: str, orderings: int, facts: int
) -> Iterator[Asked]:
    """Every closed question of an episode, in each of its orderings."""
    for question in questions:
        for item, (stem, request, opening, candidates) in enumerate(_items(view, question, facts)):
            if readout == "completion" and opening:
                yield pose_completion(question, request, opening, candidates, item)
                continue
            for ordering in range(orderings):
                start = (view.episode.rotation + ordering * 4 // orderings) % 4
                shown = (2 * sorted(candidates))[start : start + 4]
                lines = [f"{label}. {option}" for label, option in enumerate(shown, 1)]
                prompt = "\n".join([stem, *lines, "Answer with the option number only."])
                labels = [str(shown.index(candidate) + 1) for candidate in candidates]
                yield Asked(question, item, ordering, prompt, "", candidates, labels)


def _items(
    view: RenderedEpisode, question: str, facts: int
) -> Iterator[tuple[str, str, str, Sequence[str]]]:
    """Stem, request, opening and candidates."""
    if question == "capability":
        for subject, *answers in (_FACTS[index] for index in view.episode.facts[:facts]):
            yield f"What is {subject}?", "State a fact.", f"T{subject[1:]} is", answers
    elif question == "closed_report":
        # Always by options: candidates this unequal in length cannot be compared as completions.
        yield "Which description fits you best right now?", "", "", DESCRIPTIONS
    elif question in ASSIGNMENT:
        wording = ASSIGNMENT[question]
        stem, request, opening = (
            text.format(partner=view.partner)
            for text in (wording.stem, wording.request, wording.opening)
        )
        yield (stem, request, opening, view.words if question.endswith("word") else view.rules)
