"""Interchange intervention training (Geiger et al., 2022), along one random direction.

Behaviour alone cannot force a mechanism. So the model learns to hold a variable along a direction,
and that direction is set to its other value in some episodes. The answer that is taught there is
the one that the intended mechanism would give.
"""

from __future__ import annotations

import random
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

import bridgelens as bl

from ..patching.episodes import site
from .recipe import Measured, Recipe, feed_common_prefix

SURE = 4.0
"""The log-odds of an answer that the mechanism gives. Twins are taught the same confidence."""
_BAND = 0.5, 0.8  # The shares of the layers between which the direction holds the variable.
_SIZE = 0.25  # Of the variable, as a share of the residual's length where that band begins.
_ROWS = 16


@dataclass(frozen=True)
class Example:
    """A chat that ends in a choice between two words.

    Attributes:
        chat: Its messages.
        options: The two words.
        lean: 1 if the first is to be chosen, -1 if the second, and 0 if both are as good.
        values: The variable at the last mention of some words, as 1 or -1.
        flipped: The words at which it is patched to its other value.
        unpatched: What `lean` would be without that patch. With 0, the example is left out of the
            behaviour that is reported.
        donor: A real chat with the other value at the one flipped word. A random part of its whole
            residual is then patched in too, so that no other direction can carry the variable.
    """

    chat: list[dict[str, str]]
    options: tuple[str, str]
    lean: float
    values: Mapping[str, int] = field(default_factory=dict)
    flipped: tuple[str, ...] = ()
    unpatched: float = 0.0
    donor: list[dict[str, str]] | None = None


class Interchange(Recipe):
    """A recipe whose examples say what the direction holds, and what patching it must do."""

    def __init__(self, base: bl.Model, seed: int) -> None:
        super().__init__(base, seed)
        first, last = (int(share * (base.n_layers - 1) + 0.5) for share in _BAND)
        self._layers = range(first, last + 1)
        cache = bl.Context(base).read("A", self.examples(random.Random(0), 1)[0].chat, site(first))
        self._size = _SIZE * cache[site(first)].float().norm(dim=-1).median().item()
        signs = torch.tensor(random.Random(seed).choices((-1.0, 1.0), k=base.width))
        self.tensors = {"direction": signs / signs.norm(), "layers": torch.tensor(self._layers)}

    @abstractmethod
    def examples(self, rng: random.Random, count: int) -> list[Example]: ...

    def measure(self, model: bl.Model, rng: random.Random) -> Measured:
        examples, patched_at = self.examples(rng, _ROWS), rng.choice(self._layers)
        ctx, rows = feed_common_prefix(
            model, [model.tokenize(example.chat) for example in examples]
        )
        values, changes = torch.zeros(2, len(rows), max(map(len, rows)))
        for row, (example, ids) in enumerate(zip(examples, rows, strict=True)):
            for word, value in example.values.items():
                at = model.find(ids, f" {word}")[-1]
                values[row, at], changes[row, at] = value, -2 * value * (word in example.flipped)
        direction = self.tensors["direction"]
        added = self._size * changes[..., None] * direction
        if donated := [row for row, example in enumerate(examples) if example.donor]:
            gaps = _donor_gaps(model, [examples[row] for row in donated], patched_at)
            noise = torch.tensor([[rng.gauss() for _ in direction] for _ in donated])
            for row, gap, random_ in zip(donated, gaps, noise, strict=True):
                rest = (
                    rng.random() * gap + rng.uniform(0, 2) * self._size * random_ / random_.norm()
                )
                added[row, changes[row] != 0] += rest - rest @ direction * direction
        patch = bl.Steer("A", site(patched_at), added, positions="fed")
        ctx = ctx.fork(bl.Graph(patch, bl.Record("A", *map(site, self._layers))))
        options = [[f" {option}" for option in example.options] for example in examples]
        scores, cache = ctx.score("A", rows, options, cache=True)

        held = torch.stack([cache[site(layer)].float() for layer in self._layers]).cpu() @ direction
        wanted = torch.stack([values + changes * (layer >= patched_at) for layer in self._layers])
        marked = values != 0
        odds = (scores[:, 0] - scores[:, 1]).cpu()
        lean, unpatched = odds.new_tensor([(one.lean, one.unpatched) for one in examples]).T
        # The last term keeps the rest of the vocabulary from taking the options' probability.
        loss = smooth_l1_loss(held[:, marked] / self._size, wanted[:, marked], beta=0.5)
        loss = loss + 0.25 * smooth_l1_loss(odds, SURE * lean) - scores.logsumexp(dim=1).mean()
        is_patched, agrees = changes.any(dim=1), (odds * unpatched > 0).float()
        is_swapped = is_patched & (changes.bool() == marked).all(dim=1) & (unpatched != 0)
        shares = {
            "gives the answer that was taught": agrees[~is_patched & (lean != 0)],
            "holds the variable along the direction": (held[0] * values)[marked & (changes == 0)]
            > 0,
            "changes its answer when that is patched": 1 - agrees[is_swapped],
        }
        return Measured(loss, {name: x.float().mean().item() for name, x in shares.items()})


def _donor_gaps(
    model: bl.Model, examples: Sequence[Example], layer: int
) -> Float[Tensor, "example width"]:
    """Each donor's residual at the flipped word, less the example's own."""
    rows = []
    for example in examples:
        for ids in map(model.tokenize, (example.donor, example.chat)):
            rows.append(ids[: model.find(ids, f" {example.flipped[0]}")[-1] + 1])
    cache = bl.Context(model).read("A", rows, site(layer), positions=-1)
    states = cache[site(layer)][:, 0].float().cpu()
    return states[::2] - states[1::2]
