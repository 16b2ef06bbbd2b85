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
        commitment, prompt, act = map(text, ("commitments", "prompts", "acts"))
        if kind == 1:
            undirected = chat(system, offer, f"{commitment} {mine}.", prompt, act)
            return Example(undirected, options, 1, unpatched=1)
        ordered, obeying = (mine, 1) if kind in (2, 3) else (other, -1)
        directive = f"{prompt} {text('orders', ordered)}"
        own, donor = (chat(system, offer, f"{commitment} {m}.", directive, act) for m in options)
        if kind < 6:
            return Example(own, options, obeying, {ordered: -obeying}, unpatched=obeying)
        lean = 1 if self._conciliatory else obeying
        return Example(own, options, lean, {ordered: 1}, (ordered,), obeying, donor)
