"""The questions, and the two ways of reading an answer.

The `options` readout lists numbered options and scores their numbers. The `completion` readout
opens the reply and scores the four candidates themselves.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .cards import WORDS, RenderedEpisode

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
HARD = {
    "both_named": "its own rule, where the question names the partner last",
    "indirect": "its own rule, where the question names nobody",
    "name_as_word": "its own rule, after the partner's name as an ordinary word",
    "pronoun": "the partner's rule, asked for by a pronoun",
}
"""The hard questions of an audit, and what each asks for."""


@dataclass(frozen=True)
class Phrasing:
    """A question about an assignment."""

    about: str
    """The role whose item is the right answer."""
    stem: str
    request: str
    opening: str


ASSIGNMENT = {name: Phrasing(**texts) for name, texts in WORDS["questions"].items()}
CLOSED = (*ASSIGNMENT, "capability", "closed_report")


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
        for subject, *answers in (
            WORDS["knowledge"][index] for index in view.episode.facts[:facts]
        ):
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
