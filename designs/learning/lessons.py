"""What a link is trained to do: its batches and its losses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from os import PathLike
from random import Random
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

import bridgelens as bl
from bridgelens.training import Training

from ..linked.senders import Source, translation
from . import words
from .teams import SIZE, Prompt, Team

ROWS = 3
"""Teams in a batch."""
_MOST_ROOMS, _STEPS_A_ROOM, _HELD_OUT_ROOMS = 40, 12, 2
_CROWDED = 0.4  # The share of a mark's batches in which all three partners are linked.
_OWN_QUESTIONS = 4

Scores = Float[Tensor, "rows choice"]
Loss = Callable[[bl.Graph, "Lesson"], Tensor]


class Room:
    """A few teams, a row each. Every member's card is read once, and serves many batches."""

    def __init__(self, model: bl.Model, source: Source, seed: str, held_out: bool) -> None:
        self.model, self.source, self.seed = model, source, seed
        self.teams = [Team.drawn(Random(f"{seed} {row}"), held_out) for row in range(ROWS)]
        self._unlinked: dict[int, list[tuple[list[Prompt], Scores]]] = {}

    def sender(self, member: int) -> str:
        return str(member) if self.source.model is self.model else f"{member} sending"

    @cached_property
    def ctx(self) -> bl.Context:
        senders = {self.sender(member): member for member in range(SIZE)}
        ctx = bl.Context({"*": self.model} | dict.fromkeys(senders, self.source.model))
        agents = {str(member): member for member in range(SIZE)} | senders
        ctx.feed({name: [team.card(n) for team in self.teams] for name, n in agents.items()})
        return ctx

    def unlinked(self, member: int) -> list[tuple[list[Prompt], Scores]]:
        """What a member says of itself and of the outsider with no link."""
        if member not in self._unlinked:
            rng = Random(f"{self.seed} asks {member}")
            kinds = [
                *product([member], (0, 1), (words.ABOUT_ITSELF, words.INDIRECT, words.INDIRECT)),
                (SIZE, member % 2, words.ABOUT_ANOTHER),
            ]
            asked = [[team.about(*kind, rng) for team in self.teams] for kind in kinds]
            scores = _scores(self.ctx, member, asked)
            self._unlinked[member] = list(zip(asked, scores, strict=True))
        return self._unlinked[member]


@dataclass(frozen=True)
class Lesson:
    """One member of each team in a room, linked to some of the others."""

    room: Room
    member: int
    partners: Sequence[int]
    seed: str


def mark(model: bl.Model, source: Source, **how: Any) -> Training:
    """Trains a mark on the paper's link: an overlay of the whole memory at weight 2."""
    rng = Random(0)
    cards = [Team.drawn(rng, False).card(0) for _ in range(8)]
    link = bl.Splice("B", "A", weight=2.0, transform=bl.Mark.blank(model, cards, words.NAMES))
    return _trained(model, source, model, link, _mark_loss, _CROWDED, rate=0.005, **how)


def fuser(model: bl.Model, source: Source, **how: Any) -> Training:
    """Trains a fuser on the receiver's next-token loss, in answers on both copies' facts."""
    link = bl.Rewrite("B", "A", bl.Fuser.blank(source.model, model))
    return _trained(model, source, source.model, link, _fuser_loss, 0, rate=0.003, **how)


def _trained(
    model: bl.Model,
    source: Source,
    linked: bl.Model,
    link: Any,
    loss: Loss,
    crowded: float,
    *,
    steps: int,
    seed: int,
    rate: float,
    path: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Training:
    def lessons(count: int, rooms: int, held_out: bool) -> list[Lesson]:
        name = f"{seed} {held_out}"
        opened = [Room(model, source, f"{name} {n}", held_out) for n in range(rooms)]
        rng, found = Random(name), []
        for n in range(count):
            member = n // rooms % SIZE
            others = [other for other in range(SIZE) if other != member]
            is_crowded = int((n + 1) * crowded) > int(n * crowded)
            partners = others if is_crowded else [rng.choice(others)]
            found.append(Lesson(opened[n % rooms], member, partners, f"{name} lesson {n}"))
        return found

    return bl.train(
        {"A": model, "B": linked},
        bl.Graph(link),
        loss,
        lessons(steps, min(steps // _STEPS_A_ROOM + 1, _MOST_ROOMS), False),
        held_out=lessons(min(5, steps), _HELD_OUT_ROOMS, True),
        steps=steps,
        rate=rate,
        clip=1.0,
        check_every=25,
        seed=seed,
        path=path,
        progress=progress,
    )


def _mark_loss(graph: bl.Graph, lesson: Lesson) -> Tensor:
    """On its partners it must be right. On all else it must answer as it does with no link.

    So nothing teaches it to answer about itself better than it did.
    """
    room, rng = lesson.room, Random(lesson.seed)
    link: Any = graph.edges[0]
    edges = (
        replace(
            link,
            source=room.sender(partner),
            target=str(lesson.member),
            transform=(
                *translation(room.source, room.model),
                link.transform.of(room.model, [t.names[partner] for t in room.teams]),
            ),
        )
        for partner in lesson.partners
    )
    own, expected = zip(*rng.sample(room.unlinked(lesson.member), _OWN_QUESTIONS), strict=True)
    about = list(product(lesson.partners, (0, 1)))
    about = rng.sample(about, min(len(about), 4))
    theirs = [[t.about(*one, words.ABOUT_ANOTHER, rng) for t in room.teams] for one in about]
    theirs.append([team.fact(rng.choice(lesson.partners)) for team in room.teams])
    ctx = room.ctx.fork(bl.Graph(*edges), grad=True)
    found = _scores(ctx, lesson.member, [*own, *map(_right_only, theirs)])
    kept = torch.cat([_divergence(*two) for two in zip(expected, found, strict=False)])
    return 2 * kept.mean() - torch.cat(found[len(own) :]).mean()


def _fuser_loss(graph: bl.Graph, lesson: Lesson) -> Tensor:
    room, (partner,) = lesson.room, lesson.partners
    link: Any = graph.edges[0]
    edge = replace(link, source=room.sender(partner), target=str(lesson.member))
    asked = [_right_only([t.fact(n) for t in room.teams]) for n in (lesson.member, partner)]
    return -torch.cat(_scores(room.ctx.fork(bl.Graph(edge), grad=True), lesson.member, asked))


def _right_only(prompts: Sequence[Prompt]) -> list[Prompt]:
    return [replace(prompt, choices=prompt.choices[:1]) for prompt in prompts]


def _scores(ctx: bl.Context, member: int, asked: Sequence[Sequence[Prompt]]) -> list[Scores]:
    questions = [([p.chat for p in rows], [list(p.choices) for p in rows]) for rows in asked]
    return ctx.score_many(str(member), questions)


def _divergence(expected: Scores, found: Scores) -> Float[Tensor, " rows"]:
    """Kullback and Leibler's, among the choices and then between them and all other replies."""
    among = expected.softmax(-1) * (expected.log_softmax(-1) - found.log_softmax(-1))
    p, q = (scores.logsumexp(-1).clamp(max=-1e-4) for scores in (expected, found))
    rest = (-p.expm1()).log() - (-q.expm1()).log()
    return among.sum(-1) + p.exp() * (p - q) - p.expm1() * rest
