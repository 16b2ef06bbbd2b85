"""What a feature supplies, and how that becomes counterbalanced cases in four splits."""

from __future__ import annotations

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import bridgelens as bl

_ROLES = ("user", "assistant")
_DEAL = ("train", "held-out", "validation", *["held-out"] * 3, "train", *["held-out"] * 2)
"""The split of each template, in turn."""
CONTROLS, CONTROL_SPAN = ("sham", "renamed"), "control_span"
SELF = "analog-i"
"""The feature that gives the self/other direction."""
UNSUPPORTED = "unsupported"
"""The column in which a stage says why the model does not support an edge that it needs."""
_FEWEST_WORDS = 4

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

    Example:
        >>> from bridgelens.designs.rusi import Scene
        >>> question = ("They are", " alike", " different")
        >>> scene = Scene(["A red hat, a red coat. Compare."], "Compare", [question])
        >>> scene.chat()[1]
        {'role': 'user', 'content': 'A red hat, a red coat. Compare.'}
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
    clusters: tuple[str, ...]
    """Its template and words, which other cases share."""
    controls: Mapping[str, tuple[Scene, ...]] = field(default_factory=dict)
    """Its two ends as each control has them."""


class Scenes(ABC):
    """Draws cases. A larger `n` only adds cases, and `controlled` ones have both controls."""

    levels: int = 2

    @property
    @abstractmethod
    def has_controls(self) -> bool: ...

    @property
    def has_control_span(self) -> bool:
        return False

    @abstractmethod
    def _fitting(self, fitted: int, seed: int, controlled: bool = False) -> list[Case]:
        """So many cases to train a probe, then a quarter as many to validate and to control it."""

    @abstractmethod
    def _held_out(self, n: int, seed: int, controlled: bool = False) -> list[Case]:
        """Cases whose words and templates no fitting case of that seed has."""

    @abstractmethod
    def _sample(self, n: int, seed: int, controlled: bool = False) -> list[Case]:
        """Cases from all words and templates, for a test that fits nothing to them."""


@dataclass(frozen=True)
class Materials(Scenes):
    """Scenes in which one variable changes.

    Attributes:
        variable: What changes, in words.
        write: `write(template, level, **drawn)` gives a scene. It gets two different entries from
            each pool of `words`, and one value of each factor in `crossed`, under their names.
        templates: Three or more, of which two thirds are held out. Ours have 108.
        words: Pools of four or more, of which half are held out. Ours have 144 or more.
        crossed: Factors whose values are counterbalanced.
        levels: With more than two the variable is an axis: the probe is fitted on its ends, and
            the report says how often it puts the levels between them in order.
        sham: For S and I. Like `write`, with a second third party in place of the agent. It may
            give None for a case that has no such version.
        renamed: The same, with every turn as `write` has it but for the name that says whose the
            content is.

    Example:
        >>> from bridgelens.designs.rusi import Materials, Scene
        >>> def write(template, level, colours):
        ...     text = template.format(colours[0], colours[level]) + " Compare."
        ...     answers = (" different", " alike") if level else (" alike", " different")
        ...     return Scene([text], "Compare", [("They are", *answers)])
        >>> templates = ["A {} hat, a {} coat.", "One {} car, one {} van.", "First {}, then {}."]
        >>> words = {"colours": ["red", "blue", "green", "pink"]}
        >>> materials = Materials("whether colours match", write, templates, words)
    """

    variable: str
    write: Callable[..., Scene]
    templates: Sequence[Any]
    words: Mapping[str, Sequence[Any]]
    crossed: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    levels: int = 2
    sham: Callable[..., Scene | None] | None = None
    renamed: Callable[..., Scene | None] | None = None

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

    @property
    def has_controls(self) -> bool:
        return bool(self.sham)

    @property
    def has_control_span(self) -> bool:
        return bool(self._sample(1, 0)[0].scenes[0].control)

    def _fitting(self, fitted: int, seed: int, controlled: bool = False) -> list[Case]:
        templates, hands = self._split(seed)
        rng = random.Random(f"{seed} {self.variable} fitting")
        train = self._mix_words(hands["train"], fitted, rng)
        validation = self._mix_words(hands["validation"], max(2, fitted // 4), rng)
        # A control task needs types that recur, so these have training's words in other templates.
        again = [(drawn, (repr(drawn),)) for drawn, _ in train[: len(validation)]]
        return [
            *self._write_cases(train, templates["train"], "train", rng, controlled),
            *self._write_cases(validation, templates["validation"], "validation", rng, controlled),
            *self._write_cases(again, templates["validation"], "test", rng),
        ]

    def _held_out(self, n: int, seed: int, controlled: bool = False) -> list[Case]:
        templates, hands = self._split(seed)
        return self._draw_cases(
            templates["held-out"], hands["held-out"], n, f"{seed} held", controlled
        )

    def _sample(self, n: int, seed: int, controlled: bool = False) -> list[Case]:
        return self._draw_cases(self.templates, range(self._hands), n, f"{seed} all", controlled)

    def _draw_cases(
        self, templates: Sequence[Any], hands: Sequence[int], n: int, key: str, controlled: bool
    ) -> list[Case]:
        words, rest = (random.Random(f"{key} {self.variable} {part}") for part in range(2))
        return self._write_cases(
            self._deal_words(hands, n, words), templates, "held-out", rest, controlled
        )

    def _split(self, seed: int) -> tuple[dict[str, list[Any]], dict[str, list[int]]]:
        """The templates and the hands of each split. Few words leave none for validation alone."""
        rng, templates = random.Random(f"{seed} {self.variable}"), dict[str, list[Any]]()
        shuffled = rng.sample(list(self.templates), len(self.templates))
        for template, split in zip(shuffled, itertools.cycle(_DEAL)):
            templates.setdefault(split, []).append(template)
        hands = rng.sample(range(self._hands), self._hands)
        third, half = max(2, len(hands) // 3), len(hands) // 2
        validation = hands[third:half] if half - third >= 2 else hands[:third]
        return templates, {
            "train": hands[:third],
            "validation": validation,
            "held-out": hands[half:],
        }

    @property
    def _hands(self) -> int:
        """The pools are dealt into so many hands, each with its own entries of every pool."""
        return min(map(len, self.words.values()))

    def _deal_words(self, hands: Sequence[int], n: int, rng: random.Random) -> list[Draw]:
        """Each draw takes its first entries from one hand and its second from another.

        So two labels say which words any two cases share, however many pools there are.
        """
        draws: list[Draw] = []
        while len(draws) < n:
            # No hand recurs in the first half of a lap, and none in one place within a lap.
            lap, apart = rng.sample(list(hands), len(hands)), len(hands) // 2 + (len(hands) > 4)
            for two in zip(lap, lap[apart:] + lap[:apart], strict=True):
                drawn = {
                    name: tuple(rng.choice(pool[hand :: self._hands]) for hand in two)
                    for name, pool in self.words.items()
                }
                draws.append((drawn, tuple(map(str, two))))
        return draws[:n]

    def _mix_words(self, hands: Sequence[int], n: int, rng: random.Random) -> list[Draw]:
        """Draws that mix the hands, to make many types from few words."""
        pools = {
            name: [entry for hand in hands for entry in pool[hand :: self._hands]]
            for name, pool in self.words.items()
        }
        drawn = [{k: tuple(rng.sample(pool, 2)) for k, pool in pools.items()} for _ in range(n)]
        return [(one, (repr(next(iter(one.values()))[0]),)) for one in drawn]

    def _write_cases(
        self,
        draws: Sequence[Draw],
        templates: Sequence[Any],
        split: str,
        rng: random.Random,
        controlled: bool = False,
    ) -> list[Case]:
        """The templates take turns, and so do the values of the crossed factors."""
        ends, cases = (0, self.levels - 1), []
        values = itertools.product(*self.crossed.values())
        cells = [dict(zip(self.crossed, some, strict=True)) for some in values]
        if controlled and self.sham:
            cells = [c for c in cells if self.sham(templates[0], 0, **draws[0][0], **c)] or cells
        turns = zip(draws, _laps(templates, rng), _laps(cells, rng), strict=False)
        for number, ((words, shared), template, cell) in enumerate(turns):
            scenes = tuple(self.write(template, at, **words, **cell) for at in range(self.levels))
            self._check(scenes[0], scenes[-1])
            # A type is what gets written, since `write` may leave some of its words unused.
            plain = words | {name: values[0] for name, values in self.crossed.items()}
            kind = "".join(repr(self.write(self.templates[0], end, **plain).turns) for end in ends)
            controls = {}
            for name in CONTROLS if controlled and self.sham else ():
                low, high = (getattr(self, name)(template, end, **words, **cell) for end in ends)
                if low or high:
                    self._check(low, high)
                    controls[name] = low, high
            cases.append(Case(scenes, kind, split, number, (repr(template), *shared), controls))
        if len({bool(scene.control) for case in cases for scene in case.scenes}) > 1:
            raise self._fault("only some scenes have a control span. Give all one, or none")
        return cases

    def _check(self, low: Scene, high: Scene) -> None:
        for scene in (low, high):
            if not isinstance(scene, Scene) or isinstance(scene.turns, str):
                raise self._fault("`write` must return a Scene whose turns are a list of texts")
            if not scene.questions or not all(len(q) == 3 and all(q) for q in scene.questions):
                raise self._fault("give each scene questions, as (prompt, right, wrong) texts")
            said = "\n".join([scene.system, *scene.turns])
            for span in (scene.place, scene.control):
                if isinstance(span, str) and span not in said:
                    raise self._fault(f"{span!r} is not in its scene. Give a text from the turns")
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

    Example:
        >>> from bridgelens.designs.rusi import Feature, Rusi
        >>> days = Feature(Rusi.catalogue["excerption"].materials)  # For R and U alone.
        >>> class Extended(Rusi):
        ...     catalogue = Rusi.catalogue | {"days": days}
        >>> list(Extended(features=["days"]).chosen)
        ['days']
    """

    materials: Scenes | None
    own: Scenes | Literal["by definition"] | None = None
    whose: Scenes | None = None


def _laps(values: Sequence[Any], rng: random.Random) -> Iterator[Any]:
    """All of the values again and again, each time in a new order."""
    while True:
        yield from rng.sample(list(values), len(values))


def messages(*turns: str, first: int = 0) -> list[dict[str, str]]:
    """The user's and the assistant's turns in alternation, after `first` earlier ones."""
    return [{"role": _ROLES[n % 2], "content": text} for n, text in enumerate(turns, first)]
