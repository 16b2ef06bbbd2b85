"""What a translator is fitted on, and how much gets through it."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

import torch
from pandas import DataFrame

import bridgelens as bl
from bridgelens import stats

from ..analysis.estimates import row, share, table
from .teams import SIZE, WORDS, Team

MOST_BYTES = 2**20
_LENGTH, _OPENING, _HELD_OUT = 72, 48, 24
"""The words of a passage and of its opening, and how many passages are only measured."""
_TEAMS = 12


def passages(text: str) -> tuple[list[str], list[str]]:
    """Those to fit on, and those that are held out."""
    words = text.split()
    found = [" ".join(words[n : n + _LENGTH]) for n in range(0, len(words) - _LENGTH + 1, _LENGTH)]
    if len(found) < 2 * _HELD_OUT:
        raise bl.BridgelensError(
            f"The text has {len(words):,} words, and at least {2 * _HELD_OUT * _LENGTH:,} are "
            "needed. Give about 20,000."
        )
    Random(0).shuffle(found)
    return found[_HELD_OUT:], found[:_HELD_OUT]


def fit(source: bl.Model, target: bl.Model, texts: Sequence[str]) -> bl.Translator:
    """Two chat models also read training cards, since a study's memories are chats."""
    rng, cards = Random(0), []
    if source.template.exists and target.template.exists:
        cards = [Team.draw(rng, False).card(n % SIZE) for n in range(SIZE * _TEAMS)]
    return bl.Translator.fit(source, target, [*texts, *cards])


def evaluate(
    source: bl.Model, target: bl.Model, translator: bl.Translator, held_out: Sequence[str]
) -> DataFrame:
    """The target goes on from its own memory, the source's, and the source's of another text."""
    link = bl.Graph(bl.Splice("B", "A", place="before", transform=translator))

    def after(memory: str, openings: list[str]) -> bl.Context:
        if memory == "own":
            ctx = bl.Context(target)
            ctx.feed({"A": openings})
            return ctx
        ctx = bl.Context({"A": target, "B": source}, link)
        ctx.feed({"B": openings if memory == "translated" else [*openings[1:], openings[0]]})
        return ctx

    parts = [passage.split() for passage in held_out]
    openings = [" ".join(words[:_OPENING]) for words in parts]
    # As text, these would get a BOS behind the memory of a model with other words.
    rests = [target.encode(" " + " ".join(words[_OPENING:])) for words in parts]
    found, losses = [], []
    for memory in ("own", "translated", "another text's"):
        # Behind a link, nothing predicts the first token.
        losses.append(-after(memory, openings).logprobs("A", rests)[:, 1:].nanmean(1).cpu().numpy())
        right = []
        for fact in WORDS["recall"]:
            values = [f" {value}" for value in fact["values"]]
            ctx = after(memory, [*map(fact["statement"].format, values)])
            scores = ctx.score("A", target.encode(fact["lead"]), values)
            right += (scores.argmax(1).cpu() == torch.arange(len(values))).tolist()
        found += [
            row(memory, "loss", stats.mean(losses[-1])),
            row(memory, "facts", stats.rate(right)),
        ]
    own, translated, other = losses
    recovered = share(other - translated, other - own)
    return table([*found, row("translated", "share of loss recovered", recovered)])
