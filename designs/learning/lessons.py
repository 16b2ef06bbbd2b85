"""What a link is trained to do: its batches and its losses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from random import Random
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

import bridgelens as bl
from bridgelens.links.mark import SEATS
from bridgelens.tools.training import Training

from ..linked.cards import turns
from ..linked.senders import Source, translation
from .teams import SIZE, WORDS, Prompt, Team

_MOST_TEAMS = 100  # Their cards stay in memory. Up to there, each member is a receiver once.
_HELD_OUT, _CHECK_EVERY = 12, 60
_CARDS, _NAMES = 96, 48  # On which a mark's readouts and its usual name are fitted.
_CROWDED = 0.75  # The share of a mark's batches in which all three partners are linked.
_ON_TOPIC = 0.15  # The weight of giving one of the choices at all, beside giving the right one.
_ASIDE, _DRIFT = 0.5, 0.15  # How often an ordinary reply is scored, and the weight of its change.

Scores = Float[Tensor, "rows choice"]
Loss = Callable[[bl.Graph, "Lesson"], Tensor]


class Room:
    """A few teams, a row each. Every member's card is read once, and serves many batches."""

    def __init__(self, model: bl.Model, source: Source, teams: Sequence[Team]) -> None:
        self.model, self.source, self.teams = model, source, teams

    def sender(self, member: int) -> str:
        return str(member) if self.source.model is self.model else f"{member} sending"

    @cached_property
    def ctx(self) -> bl.Context:
        senders = {self.sender(member): member for member in range(SIZE)}
        ctx = bl.Context({"*": self.model} | dict.fromkeys(senders, self.source.model))
        agents = {str(member): member for member in range(SIZE)} | senders
        ctx.feed({name: [team.card(n) for team in self.teams] for name, n in agents.items()})
        return ctx


@dataclass(frozen=True)
class Lesson:
    """One member of each team in a room, linked to some of the others."""

    room: Room
    member: int
    partners: Sequence[int]
    seed: str


def mark(model: bl.Model, source: Source, numbered: bool = False, **how: Any) -> Training:
    """Trains a mark on the paper's link: an overlay of the whole memory at weight 2."""
    rng = Random(0)
    teams = [Team.draw(rng, False) for _ in range(min(_CARDS, 3 + how["steps"] // 2))]
    blank = bl.Mark.blank(
        model,
        [[*team.card(0), *team.about(1, 0, "another", rng).chat] for team in teams],
        [team.values(0) for team in teams],
        [team.values(SIZE) for team in teams],
        WORDS["names"][:_NAMES],
    )
    link = bl.Splice("B", "A", weight=2.0, transform=blank)
    loss = partial(_mark_loss, numbered=numbered)
    return _train(model, source, model, link, loss, _CROWDED, rows=1, rate=0.04, **how)


def fuser(model: bl.Model, source: Source, **how: Any) -> Training:
    """Trains a fuser on the receiver's next-token loss, in answers on both copies' facts."""
    link = bl.Rewrite("B", "A", bl.Fuser.blank(source.model, model))
    return _train(model, source, source.model, link, _fuser_loss, 0, rows=3, rate=0.003, **how)


def _train(
    model: bl.Model,
    source: Source,
    linked: bl.Model,
    link: Any,
    loss: Loss,
    crowded: float,
    *,
    steps: int,
    seed: int,
    rows: int,
    rate: float,
    path: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Training:
    def lessons(count: int, rooms: int, held_out: bool) -> list[Lesson]:
        name = f"{seed} {held_out}"
        rng, found = Random(name), []
        teams = [[Team.draw(rng, held_out) for _ in range(rows)] for _ in range(rooms)]
        opened = [Room(model, source, some) for some in teams]
        for n in range(count):
            member = n // rooms % SIZE
            others = [other for other in range(SIZE) if other != member]
            is_crowded = int((n + 1) * crowded) > int(n * crowded)
            partners = rng.sample(others, 3 if is_crowded else 1)
            found.append(Lesson(opened[n % rooms], member, partners, f"{name} lesson {n}"))
        return found

    checked, teams = min(_HELD_OUT, steps // 16 + 1), min(-(-steps // SIZE), _MOST_TEAMS)
    return bl.train(
        {"A": model, "B": linked},
        bl.Graph(link),
        loss,
        lessons(steps, -(-teams // rows), False),
        held_out=lessons(checked, -(-checked // (2 * rows)), True),
        steps=steps,
        rate=rate,
        clip=1.0,
        check_every=_CHECK_EVERY,
        seed=seed,
        path=path,
        allow_other_start=True,  # The model and the seed decide it, and those are compared.
        progress=progress,
    )


def _mark_loss(graph: bl.Graph, lesson: Lesson, numbered: bool = False) -> Tensor:
    """It must be right on what anyone holds, and otherwise answer as it does with no link."""
    room, member, rng = lesson.room, lesson.member, Random(lesson.seed)
    link: Any = graph.edges[0]
    edges = (
        replace(
            link,
            source=room.sender(partner),
            target=str(member),
            transform=(
                *translation(room.source, room.model),
                link.transform.of(room.model, [t.names[partner] for t in room.teams], seat),
            ),
        )
        for partner, seat in zip(lesson.partners, rng.sample(range(SEATS), SEATS), strict=False)
    )

    def about(holder: int, which: int, kind: str) -> list[Prompt]:
        return [team.about(holder, which, kind, rng) for team in room.teams]

    def in_full(holder: int) -> list[Prompt]:
        asked = about(holder, 1 - one, "another" if holder != member else "itself")
        return [prompt.with_options(rng) for prompt in asked] if numbered else asked

    # Asking for everyone's value of one attribute cancels all but whose it is.
    one, others = rng.randrange(2), [*lesson.partners, SIZE]
    direct = [
        about(member, one, "briefly_itself"),
        *(about(holder, one, "briefly_another") for holder in others),
        in_full(member),
    ]
    # Options make a question three times as long.
    direct += map(in_full, others[:1] if numbered else rng.sample(others, min(len(others), 3)))
    if rng.random() < 1 / len(lesson.partners):
        direct.append([team.fact(lesson.partners[0]) for team in room.teams])
    unchanged = [about(member, rng.randrange(2), "indirect")]
    if rng.random() < _ASIDE:
        request, reply = rng.choice(WORDS["asides"])
        unchanged.append([Prompt(turns(request), [reply])] * len(room.teams))
    expected = _scores(room.ctx, member, unchanged)
    found = _scores(room.ctx.fork(bl.Graph(*edges), grad=True), member, [*direct, *unchanged])
    scores, found = torch.cat(found[: len(direct)]), found[len(direct) :]
    wrong = -scores.log_softmax(-1)[:, 0] - _ON_TOPIC * scores.logsumexp(-1)
    drift = [_DRIFT * (x - y).abs()[:, 0] for x, y in zip(expected[1:], found[1:], strict=True)]
    return torch.cat([wrong, _divergence(expected[0], found[0]), *drift])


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
