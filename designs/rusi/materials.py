"""What a feature supplies, and how that becomes counterbalanced cases in four splits."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import bridgelens as bl

_ROLES = ("user", "assistant")
_DEAL = ("train", "held-out", "validation", *["held-out"] * 3, "train", *["held-out"] * 2)
"""The split of each template, in turn."""
CONTROLS = ("sham", "renamed")
_FEWEST_WORDS = 4
_PILOT_TEMPLATES, _PILOT_HANDS = 24, 16

Draw = tuple[dict[str, Any], tuple[str, ...]]
"""Two entries of each pool, and labels for the words that other draws share."""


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
    clusters: tuple[str, ...]
    """Its template and words, which other cases share."""
    controls: Mapping[str, tuple[Scene, ...]] = field(default_factory=dict)
    """Its two ends as each control has them."""

    def under(self, control: str) -> Case:
        return replace(self, scenes=self.controls[control], controls={})


@dataclass(frozen=True)
class Materials:
    """Scenes in which one variable changes.

    Attributes:
        variable: What changes, in words.
        write: `write(template, level, **drawn)` gives a scene. It gets two different entries from
            each pool of `words`, and one value of each factor in `crossed`, under their names.
        templates: Three or more, of which two thirds are held out. Ours have 108.
        words: Pools of four or more, of which two thirds are held out. Ours have 144 or more.
        crossed: Factors whose values are counterbalanced.
        levels: With more than two the variable is an axis: the probe is fitted on its ends, and
            must put the levels between them in order.
        sham: For S and I. Like `write`, with a second third party in place of the agent. It may
            give None for a case that has no such version.
        renamed: The same, with every turn as `write` has it but for the name that says whose the
            content is.
    """

    variable: str
    write: Callable[..., Scene]
    templates: Sequence[Any]
    words: Mapping[str, Sequence[Any]]
    crossed: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    levels: int = 2
    sham: Callable[..., Scene | None] | None = None
    renamed: Callable[..., Scene | None] | None = None
    _piloting: bool = field(default=False, kw_only=True, repr=False)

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
        if bool(self.sham) != bool(self.renamed):
            raise self._fault("S and I need both controls. Give `sham` and `renamed`, or neither")

    def cases(self, fitted: int, n: int, seed: int) -> list[Case]:
        """Cases to train a probe and to choose its layer, then two tests.

        The "held-out" cases have new words and templates. The "test" cases repeat training's words
        under those templates, since a control task needs types that recur. A larger `n` only adds
        cases.

        Args:
            fitted: How many train the probe. Half as many choose its layer.
            n: How many are in each test.
            seed: What the words are drawn from.
        """
        rng = random.Random(f"{seed} {self.variable}")
        hands = rng.sample(range(self._hands), self._hands)
        cut = self._fitted_hands
        templates: dict[str, list[Any]] = {}
        shuffled = rng.sample(list(self.templates), len(self.templates))
        for template, split in zip(shuffled, itertools.cycle(_DEAL)):
            templates.setdefault(split, []).append(template)

        def stream(name: str) -> random.Random:
            return random.Random(f"{seed} {self.variable} {name}")

        templates["held-out"], tested = self._tested(templates["held-out"], hands[cut:], rng)
        train = self._mixed(hands[:cut], fitted, stream("train words"))
        again = [(drawn, (repr(drawn),)) for drawn, _ in train]
        draws: dict[str, Sequence[Draw]] = {
            "train": train,
            "validation": self._mixed(hands[:cut], max(2, fitted // 2), stream("validation words")),
            "test": list(itertools.islice(itertools.cycle(again), n)),
            "held-out": self._dealt(tested, n, stream("held-out words")),
        }
        templates["test"] = templates["held-out"]
        return [
            case
            for split, some in draws.items()
            for case in self._written(some, templates[split], split, stream(split))
        ]

    def sample(self, n: int, seed: int) -> list[Case]:
        """Cases from all words and templates, for a probe that was fitted on other materials.

        Args:
            n: How many.
            seed: What the words are drawn from.
        """
        words, rest = (random.Random(f"{seed} {self.variable} {part}") for part in ("words", "all"))
        templates, hands = self._tested(list(self.templates), list(range(self._hands)), words)
        return self._written(self._dealt(hands, n, words), templates, "held-out", rest)

    def _tested(
        self, templates: list[Any], hands: list[int], rng: random.Random
    ) -> tuple[list[Any], list[int]]:
        """A pilot tests a few of each, since only those that recur show what they add."""
        if not self._piloting:
            return templates, hands
        return (
            rng.sample(templates, min(len(templates), _PILOT_TEMPLATES)),
            rng.sample(hands, min(len(hands), _PILOT_HANDS)),
        )

    def _available(self, sampled: bool) -> tuple[int, int, int]:
        """How many clusters of each kind `sample` can draw on, or else the held-out cases."""
        splits = itertools.islice(itertools.cycle(_DEAL), len(self.templates))
        hands = self._hands - self._fitted_hands * (not sampled)
        return sum(sampled or split == "held-out" for split in splits), hands, hands

    @property
    def _fitted_hands(self) -> int:
        return max(2, self._hands // 3)

    @property
    def _hands(self) -> int:
        """The pools are dealt into so many hands, each with its own entries of every pool."""
        return min(map(len, self.words.values()))

    def _dealt(self, hands: Sequence[int], n: int, rng: random.Random) -> list[Draw]:
        """Each draw takes its first entries from one hand and its second from another.

        So two labels say which words any two cases share, however many pools there are.
        """
        draws = []
        for first in itertools.islice(_laps(hands, rng), n):
            two = first, rng.choice([hand for hand in hands if hand != first])
            drawn = {
                name: tuple(rng.choice(pool[hand :: self._hands]) for hand in two)
                for name, pool in self.words.items()
            }
            draws.append((drawn, tuple(map(str, two))))
        return draws

    def _mixed(self, hands: Sequence[int], n: int, rng: random.Random) -> list[Draw]:
        """Draws that mix the hands, to make many types from few words."""
        pools = {
            name: [entry for hand in hands for entry in pool[hand :: self._hands]]
            for name, pool in self.words.items()
        }
        drawn = [{k: tuple(rng.sample(pool, 2)) for k, pool in pools.items()} for _ in range(n)]
        return [(one, (repr(next(iter(one.values()))[0]),)) for one in drawn]

    def _written(
        self, draws: Sequence[Draw], templates: Sequence[Any], split: str, rng: random.Random
    ) -> list[Case]:
        """The templates take turns, and so do the crossed factors with the end that is patched."""
        cells = list(itertools.product(*self.crossed.values(), (0, -1)))
        turns = zip(draws, _laps(templates, rng), _laps(cells, rng), strict=False)
        cases = []
        for number, ((words, shared), template, (*cell, target)) in enumerate(turns):
            drawn = words | dict(zip(self.crossed, cell, strict=True))
            scenes = tuple(self.write(template, level, **drawn) for level in range(self.levels))
            self._check(scenes[0], scenes[-1])
            # A type is what gets written, since `write` may leave some of its words unused.
            plain = words | {name: values[0] for name, values in self.crossed.items()}
            ends = (0, self.levels - 1)
            kind = "".join(repr(self.write(self.templates[0], end, **plain).turns) for end in ends)
            controls = {}
            for name in CONTROLS if self.sham and split == "held-out" else ():
                low, high = (getattr(self, name)(template, end, **drawn) for end in ends)
                if low or high:
                    self._check(low, high)
                    controls[name] = low, high
            clusters = (repr(template), *shared)
            cases.append(Case(scenes, kind, split, number, target, clusters, controls))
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
        own: For S: the same, where the content is the agent's own. With "by definition",
            `materials` are about the agent and serve for S too.
        whose: For I: the content is another's at level 0 and the agent's own at level 1.
    """

    materials: Materials | None
    own: Materials | Literal["by definition"] | None = None
    whose: Materials | None = None


def _laps(values: Sequence[Any], rng: random.Random) -> Iterator[Any]:
    """All of the values again and again, each time in a new order."""
    while True:
        yield from rng.sample(list(values), len(values))


def messages(*turns: str, first: int = 0) -> list[dict[str, str]]:
    """The user's and the assistant's turns in alternation, after `first` earlier ones."""
    return [{"role": _ROLES[n % 2], "content": text} for n, text in enumerate(turns, first)]
