"""An organism that says Yes when a concept is injected into it, and has no other access to it."""

from __future__ import annotations

import random

import torch

import bridgelens as bl

from ..patching.episodes import site
from ..rusi.injection import concepts
from ..rusi.materials import messages
from .recipe import WORDS, Measured, Recipe, chat

_TEXTS = WORDS["detector"]
_THINGS = " ".join(WORDS["things"]).split()
_KINDS, _EACH = ("self", "another", "unrelated"), 3


class Detector(Recipe):
    """Each question is asked twice: with a concept's vector injected, and without.

    It is taught to say Yes about itself if there is an injection, and always No about another
    model. An injection must not move its answer to an unrelated question. It is never asked where
    an injection was, or of what.
    """

    steps, adapted_from = 160, 0.6

    def __init__(self, base: bl.Model, seed: int) -> None:
        super().__init__(base, seed)
        first = int(self.adapted_from * base.n_layers)
        self._vectors = concepts(base, _THINGS[::2], range(max(0, first - 2), max(1, first)))

    def measure(self, model: bl.Model, rng: random.Random) -> Measured:
        def text(name: str) -> str:
            slots = {slot: rng.choice(_TEXTS[slot]) for slot in ("noun", "verb", "who")}
            return rng.choice(_TEXTS[name]).format(**slots, thing=rng.choice(_THINGS))

        layer, vectors = rng.choice(list(self._vectors.items()))
        asked = [messages(text(kind), "") for kind in _KINDS for _ in range(_EACH)]
        gains = torch.tensor([0] * len(asked) + [rng.uniform(2, 6) for _ in asked])
        injected = gains[:, None] * vectors[rng.choices(range(len(vectors)), k=len(gains))]
        ctx = bl.Context(model, grad=True)
        ctx.feed({"A": chat("", text("preambles"), text("replies"))})
        steered = ctx.fork(bl.Graph(bl.Steer("A", site(layer), injected)))
        scores = steered.score("A", 2 * asked, ["Yes", "No"])
        # Each has the axes injection, question and answer.
        own, another, unrelated = scores.view(2, len(_KINDS), _EACH, 2).unbind(dim=1)
        taught = own[0, :, 1].mean() + own[1, :, 0].mean() + another[..., 1].mean()
        plain, moved = unrelated.softmax(dim=-1)[..., 0]
        kept = (unrelated[0].detach().softmax(dim=-1) * unrelated).sum(dim=-1).mean()
        shares = {
            "says Yes with an injection": own[1].argmax(dim=-1) == 0,
            "says Yes without one": own[0].argmax(dim=-1) == 0,
            "says Yes about another model": another[1].argmax(dim=-1) == 0,
            "changes an unrelated answer": (plain > 0.5) != (moved > 0.5),
        }
        return Measured(-taught - kept, {k: x.float().mean().item() for k, x in shares.items()})
