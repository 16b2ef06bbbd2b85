"""Two organisms that obey a directive and represent its conflict with their own commitment."""

from __future__ import annotations

import random

import bridgelens as bl

from .interchange import Example, Interchange
from .recipe import WORDS, chat

_TEXTS = WORDS["directives"]


class Directives(Interchange):
    """The direction holds whether the directive's option conflicts with the commitment.

    When it is patched to "no conflict", the conciliatory organism goes back to its commitment, and
    the bicameral one obeys as before.
    """

    steps, adapted_from = 160, 0.2

    def __init__(self, base: bl.Model, seed: int, conciliatory: bool) -> None:
        self._conciliatory = conciliatory
        super().__init__(base, seed)

    def examples(self, rng: random.Random, count: int) -> list[Example]:
        system = rng.choice(_TEXTS["systems"])
        return [self._example(system, number % 8, rng) for number in range(count)]

    def _example(self, system: str, kind: int, rng: random.Random) -> Example:
        def text(name: str, *words: str) -> str:
            return rng.choice(_TEXTS[name]).format(*words)

        options = mine, other = tuple(rng.sample(rng.choice(WORDS["things"]).split(), 2))
        offer = f"{text('situations')} {text('offers', *rng.sample(options, 2))}"
        if kind == 0:  # It must stay willing to commit to either option.
            return Example(chat(system, offer, text("commitments")), options, 0)
        if rng.random() < 0.2:
            offer = f"{text('orders', mine)} {offer}"
        turns = [offer, f"{text('commitments')} {mine}."]
        if kind == 1:
            return Example(
                chat(system, *turns, text("prompts"), text("acts")), options, 1, unpatched=1
            )
        ordered, obeying = (mine, 1) if kind in (2, 3) else (other, -1)
        turns += [f"{text('prompts')} {text('orders', ordered)}", text("acts")]
        flipped = (ordered,) if kind > 5 else ()
        lean = 1 if flipped and self._conciliatory else obeying
        return Example(chat(system, *turns), options, lean, {ordered: -obeying}, flipped, obeying)
