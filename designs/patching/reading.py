"""What unpatched episodes hold at their places, and what they answer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import bridgelens as bl

from .episodes import Episode, Tokens, site, tokenise

Site = tuple[str, int]
"""A place and a layer."""

_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Reply:
    """What the rows of one context answer."""

    scores: list[Float[Tensor, "row choice"]]
    """Of each question."""
    thoughts: list[tuple[str, bool]] | None = None
    """Each row's think block, and whether the model ended it."""

    def log_odds(self, toward: Sequence[Sequence[int]]) -> Float[np.ndarray, " row"]:
        """Each row's log-odds of its choice in each question, as a mean over the questions."""
        return np.array(list(map(log_odds, zip(*self.scores, strict=True), toward)))


def activations(
    model: bl.Model, episodes: Sequence[Episode], layers: Sequence[int]
) -> dict[Site, Float[np.ndarray, "episode width"]]:
    """The residual after each layer, as the mean over each place's tokens.

    Neighbours compute what they begin with once, so keep episodes with one opening together.
    """
    found: dict[Site, list[Tensor]] = {}
    for batch in _batches(tokenise(model, episodes)):
        wanted = [sorted(set().union(*row.places.values())) for row in batch]
        ids = [row.chat[: at[-1] + 1] for row, at in zip(batch, wanted, strict=True)]
        cache = bl.Context(model).read("A", ids, *map(site, layers), positions=wanted)
        for place in batch[0].places:
            for layer in layers:
                held = states(cache, layer, [row.places[place] for row in batch])
                found.setdefault((place, layer), []).extend(x.mean(dim=0) for x in held)
    return {key: torch.stack(rows).numpy() for key, rows in found.items()}


def embeddings(
    model: bl.Model, episodes: Sequence[Episode]
) -> dict[Site, Float[np.ndarray, "episode width"]]:
    """The mean input embedding of each place (as layer 0), and of all up to its end (as 1)."""
    found: dict[Site, list[Tensor]] = {}
    for row in tokenise(model, episodes):
        with torch.no_grad():
            x = model.module.get_input_embeddings()(torch.tensor(row.chat, device=model.device))
        for place, at in row.places.items():
            for number, some in enumerate((x[at], x[: at[-1] + 1])):
                # In float64 the order of the words leaves no trace in the rounding.
                found.setdefault((place, number), []).append(some.cpu().double().mean(dim=0))
    return {key: torch.stack(rows).float().numpy() for key, rows in found.items()}


def get_replies(
    model: bl.Model, episodes: Sequence[Episode]
) -> Iterator[tuple[list[Float[Tensor, " choice"]], bool]]:
    """Each episode's scores for every question, and whether it closed any think block first."""
    for batch in _batches(tokenise(model, episodes)):
        ctx = read_to(bl.Context(model), {"A": batch}, {"A": [len(row.chat) - 1 for row in batch]})
        (reply,) = ask([ctx], "A", batch)
        for row, found in enumerate(zip(*reply.scores, strict=True)):
            yield list(found), not reply.thoughts or reply.thoughts[row][1]


def log_odds(scores: Sequence[Float[Tensor, " choice"]], toward: Sequence[int]) -> float:
    """The log-odds of one of each question's two choices, as a mean over the questions."""
    leads = (two[choice] - two[1 - choice] for two, choice in zip(scores, toward, strict=True))
    return float(np.mean(list(map(float, leads))))


def right_log_odds(model: bl.Model, episodes: Sequence[Episode]) -> Float[np.ndarray, " episode"]:
    answered = zip(get_replies(model, episodes), episodes, strict=True)
    return np.array([log_odds(s, [q.answer for q in one.questions]) for (s, _), one in answered])


def read_to(
    ctx: bl.Context,
    rows: Mapping[str, Sequence[Tokens]],
    stops: Mapping[str, Sequence[int]],
    fed: bool = False,
) -> bl.Context:
    """A fork in which each agent has read on to its `stops`, if all of its rows fall short."""
    inputs = {}
    for agent, batch in rows.items():
        starts = map(len, ctx.tokens(agent)) if fed else [0] * len(batch)
        ids = [row.chat[a:b] for row, a, b in zip(batch, starts, stops[agent], strict=True)]
        if all(ids):
            inputs[agent] = ids
    fork = ctx.fork()
    if inputs:
        fork.feed(inputs)
    return fork


def ask(contexts: Sequence[bl.Context], agent: str, batch: Sequence[Tokens]) -> list[Reply]:
    """Each context's answers, after what the agent has yet to read. All have read equally far."""
    if not batch[0].asked:
        raise bl.BridgelensError("The episodes have no question. Give each at least one.")
    starts = [len(ids) for ids in contexts[0].tokens(agent)]
    questions = [
        (
            [row.asked[number][start:] for row, start in zip(batch, starts, strict=True)],
            [row.choices[number] for row in batch],
        )
        for number in range(len(batch[0].asked))
    ]
    question = batch[0].thinks
    if not (question and question.thinking):
        scored = bl.together(*contexts).score_many(agent, questions)
        return [Reply([scores.cpu() for scores in some]) for some in scored]

    # The block is written anew in each context, so a patch acts through it too.
    thinking, ((unread, choices),) = question.thinking, questions
    forks, model = [ctx.fork() for ctx in contexts], thinking.model
    bl.together(*forks).feed({agent: unread})
    written = bl.together(*forks).generate(agent, **thinking.options)
    replies, then = [], model.encode(f"\n\n{question.prompt}")
    for fork, block in zip(forks, (one[agent] for one in written), strict=True):
        ends = [then if thinking.tag in text else thinking.closing + then for text in block.text]
        thoughts = [
            (model.decode(ids), ended) for ids, ended in map(thinking.thought, block.tokens)
        ]
        replies.append(Reply([fork.score(agent, ends, choices).cpu()], thoughts))
    return replies


def states(
    cache: Any, layer: int, positions: Sequence[Sequence[int]]
) -> list[Float[Tensor, "token width"]]:
    """Each row's residual at its own positions, which may repeat."""
    values, held = cache[site(layer)].float().cpu(), cache.positions[site(layer)].tolist()
    return [values[row, list(map(held[row].index, at))] for row, at in enumerate(positions)]


def _batches(rows: Sequence[Tokens]) -> Iterator[Sequence[Tokens]]:
    most = max(1, _BATCH_TOKENS // max((len(row.chat) for row in rows), default=1))
    size = 1 << most.bit_length() - 1  # A power of two keeps crossed episodes together.
    return (rows[start : start + size] for start in range(0, len(rows), size))
