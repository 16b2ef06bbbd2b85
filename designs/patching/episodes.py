"""Episodes with named places, pairs of them, and their tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import bridgelens as bl

from ..chats import Thinking


@dataclass(frozen=True)
class FollowUp:
    """What is asked after an episode's chat."""

    prompt: Any
    """Text or chat messages. If it is empty, the choices follow the chat at once."""
    choices: Sequence[str]
    answer: int = 0
    """The index of the right choice."""
    thinking: Thinking | None = None
    """With it the chat ends in an open think block. The prompt is text, and follows that block."""


@dataclass(frozen=True)
class Episode:
    """One input, the value of a variable in it, and the places where to look for that value."""

    chat: Any
    """One row of any input."""
    places: Mapping[str, int | range | str | bl.Span]
    """Each is a position in `chat`, a range of them, or the tokens of a text in it."""
    label: str
    type: str = ""
    """What a control task's labels follow: the episode's content words."""
    group: str = ""
    """The unit that intervals resample."""
    split: str = ""
    """For probing: "train", "validation", "test" or "held-out". Types recur between training and
    test. Held-out episodes have new words."""
    questions: Sequence[FollowUp] = ()
    aside: str = ""
    """The value of a second variable, whose subspace is patched for comparison."""
    clusters: Sequence[str] = ()
    """What it shares with other groups: its template, then its words."""


@dataclass(frozen=True)
class PatchPair:
    """An episode to patch, and one that differs from it in the variable alone."""

    target: Episode
    donor: Episode
    toward: Sequence[int] | None = None
    """For each question, the choice that the patch should favour. By default the donor's answer."""
    control: Episode | None = None
    """Another donor, with the target's own label."""
    reference: Episode | None = None
    """The episode whose answer a complete patch would bring about, if that is not the donor."""


class Tokens:
    """An episode as ids. Knowing them before any pass lets a context stop just short of a place.

    Attributes:
        chat: The ids of the chat.
        places: The positions of each place.
        choices: Those of each question.
        thinks: The one question, if the model thinks before it answers.
    """

    def __init__(self, model: bl.Model, episode: Episode) -> None:
        self._model, self._episode, self.chat = model, episode, model.tokenize(episode.chat)
        self.places = {
            name: _positions(model, self.chat, name, place)
            for name, place in episode.places.items()
        }
        self.choices = [list(question.choices) for question in episode.questions]
        self.thinks = next((q for q in episode.questions if q.thinking), None)

    @cached_property
    def asked(self) -> list[list[int]]:
        """The chat followed by each question's prompt. Probing never needs these."""
        chat = self._episode.chat
        prompts = [""] if self.thinks else [q.prompt for q in self._episode.questions]
        return [self._model.tokenize(chat, prompt) if prompt else self.chat for prompt in prompts]


def tokenise(model: bl.Model, episodes: Sequence[Episode]) -> list[Tokens]:
    """The tokens of episodes that can share a batch."""
    shapes = {(tuple(e.places), tuple(len(q.choices) for q in e.questions)) for e in episodes}
    if len(shapes) > 1:
        raise bl.BridgelensError(
            "The episodes differ in their places, or in how many questions and choices they have. "
            "Give all of them the same."
        )
    # An episode is often one pair's target and another's donor.
    distinct = {id(episode): episode for episode in episodes}
    found = {key: Tokens(model, episode) for key, episode in distinct.items()}
    return [found[id(episode)] for episode in episodes]


def _positions(model: bl.Model, ids: list[int], name: str, place: Any) -> list[int]:
    if isinstance(place, int | range):
        listed = [place] if isinstance(place, int) else place
        inside = all(-len(ids) <= position < len(ids) for position in listed)
        found = sorted(position % len(ids) for position in listed) if inside else []
    else:
        span: Any = place if isinstance(place, bl.Span) else bl.Span(place)
        found = model.find(ids, span.text, within=span.within)
    if not found or found[0] == 0:
        raise bl.BridgelensError(
            f"The place {name!r}, {place!r}, is not in its episode, or starts at the first token. "
            "Give a position or a text that comes later in the chat."
        )
    return found


def site(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"
