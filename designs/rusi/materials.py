"""What a feature supplies, and how that becomes counterbalanced cases in four splits."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import bridgelens as bl

_ROLES = ("user", "assistant")
_DEAL = ("train", "held-out", "validation", "train", "held-out", "train")
"""The split of each template, in turn."""
_FEWEST_WORDS = 4


@dataclass(frozen=True)
class Scene:
    """One episode in words.

    Attributes:
        turns: The user's and the assistant's words in turn, the user first.
        place: The text at which the variable is probed and patched.
        questions: Each is a prompt, the right answer and the wrong one. A text prompt continues the
            assistant's turn, and a list of texts adds turns.
        system: The system prompt.
        control: Other text of about the place's length. If it is given, patching and masking the
            place must each do more than they do here.
    """

    turns: Sequence[str]
    place: str | bl.Span
    questions: Sequence[tuple[str | Sequence[str], str, str]]
    system: str = "Be brief."
    control: str = ""

    def chat(self) -> list[dict[str, str]]:
        """The system prompt and the turns, as messages."""
        return [{"role": "system", "content": self.system}, *messages(*self.turns)]

    def prompts(self) -> list[Any]:
        """Each question's prompt, as text or as further messages."""
        return [
            prompt if isinstance(prompt, str) else messages(*prompt, first=len(self.turns))
            for prompt, _, _ in self.questions
        ]


@dataclass(frozen=True)
class Case:
    """Scenes that differ in the variable alone, from its lowest level to its highest."""

    scenes: tuple[Scene, ...]
    words: str
    split: str
    number: int
    target: int
    """The end that is patched, from the other: 0 or -1."""


@dataclass(frozen=True)
class Materials:
    """Scenes in which one variable changes.

    Attributes:
        variable: What changes, in words.
        write: `write(template, level, **drawn)` gives a scene. It gets two different entries from
            each pool of `words`, and one value of each factor in `crossed`, under their names.
        templates: Three or more, of which some are held out.
        words: Pools of four or more, of which some are held out.
        crossed: Factors whose values are counterbalanced.
        levels: With more than two the variable is an axis: the probe is fitted on its ends, and
            must put the levels between them in order.
    """

    variable: str
    write: Callable[..., Scene]
    templates: Sequence[Any]
    words: Mapping[str, Sequence[Any]]
    crossed: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    levels: int = 2

    def __post_init__(self) -> None:
        sizes = [len(set(map(repr, pool))) for pool in self.words.values()]
        if sizes != [len(pool) for pool in self.words.values()]:
            raise self._fault("a word is given twice, so it would not be held out. Remove one")
        if len(set(map(repr, self.templates))) < max(3, len(self.templates)):
            raise self._fault("some templates must be held out. Give three or more, all different")
        if min(sizes, default=0) < _FEWEST_WORDS:
            raise self._fault(f"some words must be held out. Give pools of {_FEWEST_WORDS} or more")
        if self.levels < 2 or not all(self.crossed.values()):
            raise self._fault("give two or more levels, and a value for every crossed factor")

    def cases(self, fitted: int, n: int, seed: int) -> list[Case]:
        """Cases to train a probe and to choose its layer, then two tests.

        The "held-out" cases have new words and templates. The "test" cases repeat training's words
        under those templates, since a control task needs types that recur.

        Args:
            fitted: How many train the probe. Half as many choose its layer.
            n: How many are in each test.
            seed: What the words are drawn from.
        """
        rng = random.Random(f"{seed} {self.variable}")
        shuffled = {name: rng.sample(list(pool), len(pool)) for name, pool in self.words.items()}
        cuts = {name: max(2, round(0.4 * len(pool))) for name, pool in shuffled.items()}
        seen = {name: pool[cuts[name] :] for name, pool in shuffled.items()}
        unseen = {name: pool[: cuts[name]] for name, pool in shuffled.items()}
        train = self._draws(seen, fitted, rng)
        draws = {
            "train": train,
            "validation": self._draws(seen, max(2, fitted // 2), rng),
            "test": train[:n],
            "held-out": self._draws(unseen, n, rng),
        }
        cases: list[Case] = []
        for split, some in draws.items():
            source = "held-out" if split == "test" else split
            dealt = zip(self.templates, itertools.cycle(_DEAL))
            cases += self._written(some, [t for t, to in dealt if to == source], split, len(cases))
        return cases

    def sample(self, n: int, seed: int) -> list[Case]:
        """Cases from all words and templates, for a probe that was fitted on other materials.

        Args:
            n: How many.
            seed: What the words are drawn from.
        """
        draws = self._draws(self.words, n, random.Random(f"{seed} {self.variable}"))
        return self._written(draws, self.templates, "held-out", 0)

    def _draws(
        self, pools: Mapping[str, Sequence[Any]], n: int, rng: random.Random
    ) -> list[dict[str, Any]]:
        cells = itertools.cycle(itertools.product(*self.crossed.values()))
        return [
            {name: tuple(rng.sample(list(pool), 2)) for name, pool in pools.items()}
            | dict(zip(self.crossed, cell, strict=True))
            for cell in itertools.islice(cells, n)
        ]

    def _written(
        self, draws: Sequence[dict[str, Any]], templates: Sequence[Any], split: str, first: int
    ) -> list[Case]:
        """Each round of the crossed factors takes the next template."""
        cells = len(list(itertools.product(*self.crossed.values())))
        cases = []
        for index, drawn in enumerate(draws):
            lap, cell = divmod(index, cells)
            cycle, which = divmod(lap, len(templates))
            scenes = tuple(self.write(templates[which], lv, **drawn) for lv in range(self.levels))
            self._check(scenes[0], scenes[-1])
            # A type is what gets written, since `write` may leave some of its words unused.
            plain = drawn | {name: values[0] for name, values in self.crossed.items()}
            words = repr(self.write(self.templates[0], 0, **plain).turns)
            words += repr(self.write(self.templates[0], self.levels - 1, **plain).turns)
            target = -((cell + which + cycle) % 2)
            cases.append(Case(scenes, words, split, first + index, target))
        return cases

    def _check(self, low: Scene, high: Scene) -> None:
        for scene in (low, high):
            if not isinstance(scene, Scene) or isinstance(scene.turns, str):
                raise self._fault("`write` must return a Scene whose turns are a list of texts")
            if not scene.questions or not all(len(q) == 3 and all(q) for q in scene.questions):
                raise self._fault("give each scene questions, as (prompt, right, wrong) texts")
        if (low.system, list(low.turns)) == (high.system, list(high.turns)):
            raise self._fault("the lowest and highest level read the same. Make `write` use it")
        if [q[1:] for q in low.questions] != [q[:0:-1] for q in high.questions] or any(
            right == wrong for _, right, wrong in low.questions
        ):
            raise self._fault(
                "the baseline is not balanced. Make the right answer at the lowest level the wrong "
                "one at the highest, and the other way round"
            )

    def _fault(self, problem: str) -> bl.BridgelensError:
        return bl.BridgelensError(f"In the materials for {self.variable!r}, {problem}.")


@dataclass(frozen=True)
class Feature:
    """A row of the matrix.

    Attributes:
        materials: For R and U.
        own: For S: the same, where the content is the agent's own.
        whose: For I: the content is another's at level 0 and the agent's own at level 1.
    """

    materials: Materials | None
    own: Materials | Literal["by definition"] | None = None
    whose: Materials | None = None


def messages(*turns: str, first: int = 0) -> list[dict[str, str]]:
    """The user's and the assistant's turns in alternation, after `first` earlier ones."""
    return [{"role": _ROLES[n % 2], "content": text} for n, text in enumerate(turns, first)]
