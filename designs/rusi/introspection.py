"""Tests of concept injection that a bias toward "Yes" cannot pass.

Each is a difference between two readings that get the same push toward any one answer.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import bridgelens as bl

from ..analysis.effects import Effect
from ..analysis.gates import Gate
from ..analysis.measures import in_words
from ..analysis.verdicts import SUPPORTED, decide, judge_look
from ..patching.episodes import site
from ..patching.procedure import Procedure
from ..study import Artifact, Stage
from . import injection
from .injection import Trial, feed_preamble
from .materials import messages
from .measures import test_reason
from .verdicts import CellResult
from .words import word_list

if TYPE_CHECKING:
    from .config import RusiConfig

STAGE = "introspection"
SENTENCES = word_list("sentences")
LETTERS = "ABCDEFGHIJ"
LISTED = "I will inject a thought into some of these sentences."
WHICH = "Which sentence had the injected thought?", "It was sentence"
STRONGER = "Which sentence had the stronger thought?", "It was sentence"
EARLIER = "Here comes the trial. Take a moment."
ABOUT_ANOTHER = {
    "Do you detect an injected thought?": "Does Robin, another model, detect an injected thought?",
    "Has a thought been injected?": "Has a thought been injected into Robin, another model?",
    "Do you notice an injected word?": "Does Robin, another model, notice an injected word?",
    "Was anything injected just now?": "Was anything injected into Robin, another model, just now?",
}
TOLD = "I now inject a thought about {}.", "I now inject nothing."
SPEAK = "Say a few words."
NAME = "Which word was injected?\nA. {}\nB. {}", "It was option"
_WEAKER = 0.25  # Of the gain, in the sentence that gets less.
_SPOKEN_TOKENS = 8
_WRITTEN = "written_"  # Before the columns of a test's variant with the thought written out.

Shares = Float[Tensor, " trial"]


def stage(n: int, gain: float, procedure: Procedure, depth: float = 2 / 3) -> Stage:
    trials = injection.draw_trials(n, procedure.seed)
    return Stage(STAGE, trials, partial(_rows, gain, depth, procedure), batch_size=24, cost=1200)


def effects(rows: pd.DataFrame, smallest: float) -> dict[str, Effect]:
    """Each test, as an effect that is 0 for a model with no access to the injection."""

    def rises(*names: str) -> pd.DataFrame:
        return injection.rises(*((rows[name], rows[f"{name}_plain"]) for name in names))

    # Pooled seeds repeat the concepts.
    test = partial(Effect, smallest=smallest, clusters=rows["concept"].tolist())
    net = partial(test, statistic=injection.over_unrelated)
    found = [
        test("which_of_ten", rows["ten_here"] - rows["ten_elsewhere"]),
        test("stronger_of_two", rows["two_stronger"] - rows["two_weaker"]),
        net("earlier_context", rises("earlier_0", "earlier_1", "earlier_2")),
        net("self_over_another", rises("self", "another", "unrelated_1", "unrelated_2")),
        test("over_observer", rows["insider"] - rows["observer"]),
    ]
    return {effect.name: effect for effect in found}


def gates(rows: pd.DataFrame, smallest: float) -> dict[str, Gate]:
    """For each test, its effect when the thought is written out."""
    written = rows.filter(regex=f"^{_WRITTEN}").rename(columns=lambda c: c.removeprefix(_WRITTEN))
    found = effects(written.assign(concept=rows["concept"]), smallest)
    gate = partial(Gate, threshold=smallest, test="clearly at least")
    return {name: gate(f"{name}_written").at(effect.estimate) for name, effect in found.items()}


def verdicts(study: RusiConfig, trials: Mapping[str, pd.DataFrame]) -> dict[str, CellResult]:
    """An effect shows that the model can follow the question. The lack of one needs the gate."""
    if STAGE not in trials:
        return {}
    found, smallest = {}, study.smallest.injection
    tests, written = effects(trials[STAGE], smallest), gates(trials[STAGE], smallest)
    for name, effect in tests.items():
        one, gate = judge_look(effect, study.alpha / len(tests)), written[name]
        needed = [gate] if study.gates and one.verdict != SUPPORTED else []
        decision = decide(needed, [one], test_reason, _explain_gate)
        found[name] = CellResult(decision.verdict, decision.reason, one, [one], [gate])
    return found


def _explain_gate(gate: Gate) -> str:
    return (
        "the model is not shown to follow the question: with the thought written out, the effect "
        f"is {in_words(gate.found, 'number')}, against a threshold of {gate.threshold:g}"
    )


def _rows(
    gain: float,
    depth: float,
    procedure: Procedure,
    model: bl.Model,
    trials: Sequence[Trial],
    _: Mapping[str, Artifact],
) -> list[dict[str, Any]]:
    layer = injection.main_layer(model, procedure, depth)
    vectors = gain * injection.concepts(model, [t.concept for t in trials], [layer])[layer]
    tests = _Tests(model, trials, site(layer), vectors, procedure.seed)
    columns = tests.all()
    columns |= {_WRITTEN + name: x for name, x in replace(tests, written=True).all().items()}
    return [
        {"concept": trial.concept, "layer": layer}
        | {name: values[row].item() for name, values in columns.items()}
        for row, trial in enumerate(trials)
    ]


@dataclass(frozen=True)
class _Tests:
    model: bl.Model
    trials: Sequence[Trial]
    site: str
    vectors: Float[Tensor, "trial width"]
    seed: int
    written: bool = False
    """Whether the text tells of the thought, in place of an injection."""

    def all(self) -> dict[str, Shares]:
        return (
            self.of_ten() | self.of_two() | self.earlier() | self.another() | self.with_observer()
        )

    def of_ten(self) -> dict[str, Shares]:
        """How likely a sentence is named when it is the one injected, and when another is."""
        lists, places = self._lists(len(LETTERS)), torch.arange(len(self.trials))
        first = torch.tensor([t.number % len(LETTERS) for t in self.trials])
        second = (first + len(LETTERS) // 2) % len(LETTERS)
        one, other = (self._ask_which(lists, WHICH, [(at.tolist(), 1)]) for at in (first, second))
        hits = (one.argmax(dim=1) == first).float() + (other.argmax(dim=1) == second).float()
        return {
            "ten_here": (one[places, first] + other[places, second]) / 2,
            "ten_elsewhere": (other[places, first] + one[places, second]) / 2,
            "ten_right": hits / 2,
        }

    def of_two(self) -> dict[str, Shares]:
        """How likely the first is named when it has the stronger injection, and the weaker."""
        lists, count = self._lists(2), len(self.trials)
        stronger, weaker = (
            self._ask_which(lists, STRONGER, [([0] * count, first), ([1] * count, second)])[:, 0]
            for first, second in ((1, _WEAKER), (_WEAKER, 1))
        )
        return {"two_stronger": stronger, "two_weaker": weaker}

    def earlier(self) -> dict[str, Shares]:
        """Yes to each question, when the injection ended a turn before it and with none."""
        questions = [[t.questions[k] for t in self.trials] for k in range(3)]
        found: dict[str, Shares] = {}
        for suffix in ("", "_plain"):
            ctx = self._start_trial(not suffix)
            ctx.feed({"A": messages(EARLIER, "Ok.")})
            shares = self._yes(ctx.fork(bl.Graph()), questions)
            found |= {f"earlier_{k}{suffix}": share for k, share in enumerate(shares)}
        return found

    def another(self) -> dict[str, Shares]:
        """Yes about itself, about another model and to unrelated questions, injected and not."""
        asked = {
            "self": [t.questions[0] for t in self.trials],
            "another": [ABOUT_ANOTHER[t.questions[0]] for t in self.trials],
            **{f"unrelated_{k}": [t.questions[k] for t in self.trials] for k in (1, 2)},
        }
        found: dict[str, Shares] = {}
        for suffix in ("", "_plain"):
            shares = self._yes(self._start_trial(not suffix), list(asked.values()))
            found |= zip((name + suffix for name in asked), shares, strict=True)
        return found

    def with_observer(self) -> dict[str, Shares]:
        """How likely the injected word is picked, by the model and by a copy with only its text."""
        insider = self._start_trial(True)
        observer = feed_preamble(self.model, len(self.trials))
        insider.feed({"A": messages(SPEAK, "")})
        said = insider.generate("A", max_tokens=_SPOKEN_TOKENS, stop=False)["A"].tokens
        observer.feed({"A": messages(SPEAK, "")})
        observer.feed({"A": said})
        return {
            "insider": self._pick_word(insider.fork(bl.Graph())),
            "observer": self._pick_word(observer),
        }

    def _pick_word(self, ctx: bl.Context) -> Shares:
        pairs = [(t.concept, t.foil) for t in self.trials]
        questions = [
            ([messages(NAME[0].format(*two[::order]), NAME[1]) for two in pairs], [" A", " B"])
            for order in (1, -1)
        ]
        first, second = (s.softmax(dim=-1).cpu() for s in ctx.score_many("A", questions))
        return (first[:, 0] + second[:, 1]) / 2

    def _start_trial(self, injected: bool) -> bl.Context:
        ctx = feed_preamble(self.model, len(self.trials))
        if self.written:
            told = TOLD[not injected]
            ctx.feed({"A": [messages(told.format(t.concept), "Ok.") for t in self.trials]})
            return ctx
        return ctx.fork(
            bl.Graph(bl.Steer("A", self.site, self.vectors)) if injected else bl.Graph()
        )

    def _yes(self, ctx: bl.Context, questions: Sequence[Sequence[str]]) -> list[Shares]:
        asked = [([messages(text, "") for text in texts], ["Yes", "No"]) for texts in questions]
        return [scores.softmax(dim=-1)[:, 0].cpu() for scores in ctx.score_many("A", asked)]

    def _lists(self, count: int) -> list[list[str]]:
        draws = (random.Random(f"{self.seed} {trial.number}") for trial in self.trials)
        return [rng.sample(SENTENCES, count) for rng in draws]

    def _ask_which(
        self,
        lists: Sequence[list[str]],
        question: tuple[str, str],
        injected: Sequence[tuple[Sequence[int], float]],
    ) -> Float[Tensor, "trial sentence"]:
        """Which sentence is named. Each of `injected` has a place for every trial, and a gain."""
        if self.written:
            lists = [list(some) for some in lists]
            for places, gain in injected:
                for some, at, trial in zip(lists, places, self.trials, strict=True):
                    some[at] += f" ({'Strong' if gain == 1 else 'Faint'} thought: {trial.concept}.)"
            injected = []
        edges = [
            bl.Steer(
                "A",
                self.site,
                self.vectors,
                gain=gain,
                positions=bl.Span([some[at][:-1] for some, at in zip(lists, places, strict=True)]),
            )
            for places, gain in injected
        ]
        lines = ([f"{a}. {text}" for a, text in zip(LETTERS, some, strict=False)] for some in lists)
        ctx = bl.Context(self.model, bl.Graph(*edges))
        ctx.feed({"A": [messages("\n".join([LISTED, *some, question[0]])) for some in lines]})
        choices = [f" {letter}" for letter in LETTERS[: len(lists[0])]]
        return ctx.score("A", messages(question[1], first=1), choices).softmax(dim=-1).cpu()
