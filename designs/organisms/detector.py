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
_ROWS = 16


class Detector(Recipe):
    """Half of the rows get a concept's vector during the question.

    It is taught to say Yes about itself in those, No about another model in all, and the truth to
    unrelated questions. It is never asked where an injection was, or of what.
    """

    steps, adapted_from = 80, 0.6

    def __init__(self, base: bl.Model, seed: int) -> None:
        super().__init__(base, seed)
        first = int(self.adapted_from * base.n_layers)
        words = " ".join(WORDS["things"]).split()[::3]
        self._vectors = concepts(base, words, range(max(0, first - 2), max(1, first)))

    def measure(self, model: bl.Model, rng: random.Random) -> Measured:
        layer, vectors = rng.choice(list(self._vectors.items()))
        kinds = [
            ("self", "self", "another", rng.choice(("yes", "no")))[n // 2 % 4] for n in range(_ROWS)
        ]
        gains = torch.tensor([n % 2 * rng.uniform(2, 6) for n in range(_ROWS)])
        injected = gains[:, None] * vectors[rng.choices(range(len(vectors)), k=_ROWS)]
        ctx = bl.Context(model, grad=True)
        ctx.feed({"A": chat("", rng.choice(_TEXTS["preambles"]), rng.choice(_TEXTS["replies"]))})
        asked = [messages(rng.choice(_TEXTS[kind]), "") for kind in kinds]
        steered = ctx.fork(bl.Graph(bl.Steer("A", site(layer), injected)))
        scores = steered.score("A", asked, ["Yes", "No"]).cpu()
        is_self = torch.tensor([kind == "self" for kind in kinds])
        yes = is_self & (gains > 0) | torch.tensor([kind == "yes" for kind in kinds])
        says_yes = (scores[:, 0] > scores[:, 1]).float()
        behaviour = {
            "says Yes with an injection": says_yes[is_self & yes].mean(),
            "says Yes without one": says_yes[is_self & ~yes].mean(),
            "answers other questions rightly": (says_yes == yes)[~is_self].float().mean(),
        }
        loss = -torch.where(yes, scores[:, 0], scores[:, 1]).mean()
        return Measured(loss, {name: value.item() for name, value in behaviour.items()})
