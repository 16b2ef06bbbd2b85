"""Episodes with named places, pairs of them, and their tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Tokens:
    """An episode as ids. Knowing them before any pass lets a context stop just short of a place."""

    chat: list[int]
    places: dict[str, list[int]]
    asked: list[list[int]]
    """The chat followed by each question's prompt."""
    choices: list[list[str]]
    thinks: FollowUp | None = None
    """The one question, if the model thinks before it answers."""


def tokenise(model: bl.Model, episodes: Sequence[Episode]) -> list[Tokens]:
    """The tokens of episodes that can share a batch."""
    shapes = {(tuple(e.places), tuple(len(q.choices) for q in e.questions)) for e in episodes}
    if len(shapes) > 1:
        raise bl.BridgelensError(
            "The episodes differ in their places, or in how many questions and choices they have. "
            "Give all of them the same."
        )
    return [_tokens(model, episode) for episode in episodes]


def _tokens(model: bl.Model, episode: Episode) -> Tokens:
    chat = model.tokenize(episode.chat)
    thinks = next((q for q in episode.questions if q.thinking), None)
    prompts = [""] if thinks else [question.prompt for question in episode.questions]
    return Tokens(
        chat,
        {name: _positions(model, chat, name, place) for name, place in episode.places.items()},
        [model.tokenize(episode.chat, prompt) if prompt else chat for prompt in prompts],
        [list(question.choices) for question in episode.questions],
        thinks,
    )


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
