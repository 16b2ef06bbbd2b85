"""What unpatched episodes hold at their places, and what they answer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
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


def activations(
    model: bl.Model, episodes: Sequence[Episode], layers: Sequence[int]
) -> dict[Site, Float[np.ndarray, "episode width"]]:
    """The residual after each layer, as the mean over each place's tokens.

    Neighbours compute what they begin with once, so keep episodes with one opening together.
    """
    found: dict[Site, list[Tensor]] = {}
    for batch in _batches(tokenise(model, episodes)):
        wanted = [sorted(set().union(*row.places.values())) for row in batch]
        ctx = bl.Context(model, bl.Graph(bl.Record("A", *map(site, layers), positions=wanted)))
        ctx.feed({"A": [row.chat[: at[-1] + 1] for row, at in zip(batch, wanted, strict=True)]})
        cache = ctx.cache("A")
        for place in batch[0].places:
            for layer in layers:
                held = states(cache, layer, [row.places[place] for row in batch])
                found.setdefault((place, layer), []).extend(x.mean(dim=0) for x in held)
    return {key: torch.stack(rows).numpy() for key, rows in found.items()}


def answers(model: bl.Model, episodes: Sequence[Episode]) -> list[list[list[float]]]:
    """For each episode and question, the choices' probabilities, scaled to sum to 1."""
    found: list[list[list[float]]] = []
    for batch in _batches(tokenise(model, episodes)):
        ctx = opened(bl.Context(model), {"A": batch}, {"A": [len(row.chat) - 1 for row in batch]})
        shares = [scores.softmax(dim=-1).tolist() for scores in ask(ctx, "A", batch)]
        found += map(list, zip(*shares, strict=True))
    return found


def opened(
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


def ask(ctx: bl.Context, agent: str, batch: Sequence[Tokens], cache: bool = False) -> list[Any]:
    """Each question's scores, `[row, choice]`, after whatever the agent has yet to read."""
    if not batch[0].asked:
        raise bl.BridgelensError("The episodes have no question. Give each at least one.")
    starts = [len(ids) for ids in ctx.tokens(agent)]
    questions = [
        (
            [row.asked[number][start:] for row, start in zip(batch, starts, strict=True)],
            [row.choices[number] for row in batch],
        )
        for number in range(len(batch[0].asked))
    ]
    return ctx.score_many(agent, questions, cache=cache)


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
