"""Each condition on the model. A state is computed when a condition first needs it, then forked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from random import Random
from typing import Any

from torch.nn.functional import normalize

import bridgelens as bl

from ..linked.batch import Batch
from ..linked.cards import RenderedEpisode, turns
from ..linked.config import block_at
from ..linked.episodes import Episode
from ..linked.links import Link
from ..linked.pairs import Pair, cut, feed, reflect, with_header
from ..linked.questions import Asked
from ..linked.tokens import deletions
from ..linked.trials import Condition, OpenReport, Row, run
from ..linked.wordings import CardWording
from ..study import Artifact
from . import materials
from .config import PredictionsConfig

_DEPTH = 2 / 3  # Where the paper steers.


def rows(
    study: PredictionsConfig,
    model: bl.Model,
    episodes: Sequence[Episode],
    _: Mapping[str, Artifact],
) -> list[Row]:
    states = _States(study, model, episodes)
    conditions = starmap(states.condition, study._questions.items())
    return states.with_facts(run(episodes, conditions))


class _States(Batch):
    """The receiver "A" and its partner "B", and the states that conditions share."""

    def __init__(
        self, study: PredictionsConfig, model: bl.Model, episodes: Sequence[Episode]
    ) -> None:
        super().__init__(model, episodes)
        self.study = study
        self.further = [
            materials.further_partners(self.vocabulary, view, study.agents - 2)
            for view in self.views
        ]
        self.overlay, self.live = Link(weight=study.weight), Link(weight=study.live_weight)
        self.prompted: dict[str, Pair] = {}

    def condition(self, name: str, questions: Sequence[str]) -> Condition:
        state = self.state(name)
        condition = state if isinstance(state, Condition) else Condition(name, state)
        questions = sorted(questions, key=lambda question: question != "open_report")
        asked = [self.question(question, condition.pair.receiver) for question in questions]
        return replace(condition, name=name, questions=asked)

    def state(self, name: str) -> Pair | Condition:
        """The copies as a condition questions them, with any reflection that led there."""
        weight = self.study.weight
        match name:
            case "no-link":
                return self.pair
            case "overlay" | "before" | "after":
                return Link(place=name, weight=weight).connect(self.pair)
            case "before-header" | "after-header":
                self.pair, _ = with_header(self.pair, "source")  # Both links read the same one.
                place: Any = name.removesuffix("-header")
                return Link(place=place, weight=weight, header="source").connect(self.pair)
            case "table-alone":
                return self.turn_round(self.table)
            case "overlay-table":
                return self.overlay.connect(self.table)
            case "overlay-conflict":
                views = map(materials.with_conflict, self.views_of("B"))
                return self.overlay.connect(self.add_partners(self.wording, C=views))
            case "no-link-deletion" | "no-link-loop":
                prediction = name.removeprefix("no-link-")
                return self.reflect(prediction, self.prompt(prediction))
            case "cut":
                return replace(self.before_cut, pair=cut(self.before_cut.pair))
            case "cut-word-deleted" | "cut-other-deleted":
                return self.delete_words(control=name == "cut-other-deleted")
            case "live-one-way":
                return self.reflect("loop", self.connect_live(self.prompt("loop")), live=True)
            case "loop":
                return self.loop
            case "loop-blind":
                # A link that enters anew takes all that its source holds as fixed memory.
                one_way = self.connect_live(cut(self.loop.pair))
                return replace(self.loop, pair=self.connect_back(one_way, self.live.connect))
            case "no-link-numbers":
                return self.numbers
            case "overlay-numbers":
                return Link().connect(self.numbers)
            case "concept":
                return self.pair.under(self.concept())
            case "one-partner":
                return Link().connect(self.pair)
            case _:
                assert name == "all-partners"
                others = {f"C{n}": views for n, views in enumerate(zip(*self.further, strict=True))}
                pair = self.add_partners(self.wording, **others)
                for sender in ("B", *others):
                    pair = Link().connect(replace(pair, sender=sender))
                return pair

    def question(self, name: str, receiver: str) -> Sequence[Asked] | OpenReport:
        if name == "open_report":
            return OpenReport(self.study.report_tokens)
        if name == "number":
            return list(map(materials.number_question, self.episodes))
        if name == "group_word":
            return list(map(materials.group_question, self.pose("word"), self.further))
        return self.pose(name, receiver)

    def add_partners(self, wording: CardWording, **views: Iterable[RenderedEpisode]) -> Pair:
        """The unlinked pair after further agents have read cards. The first is the new sender."""
        pair = replace(self.pair.under(), sender=next(iter(views)))
        self.read(pair.ctx, {k: list(map(wording.card, v, self.facts)) for k, v in views.items()})
        return pair

    @cached_property
    def table(self) -> Pair:
        return self.add_partners(materials.TABLE, C=self.views_of("B"))

    @cached_property
    def numbers(self) -> Pair:
        own, theirs, robin, *_ = zip(*map(materials.targets, self.episodes), strict=True)
        cards = {
            "A": list(map(materials.number_card, self.views, own, robin)),
            "B": list(map(materials.number_card, self.views_of("B"), theirs, robin)),
        }
        return self.start(cards)

    def prompt(self, prediction: str) -> Pair:
        """Both copies after a prediction's prompt to reflect, where a link opens."""
        if prediction not in self.prompted:
            request = turns(materials.REFLECT[prediction])
            self.prompted[prediction] = feed(self.pair, dict.fromkeys("AB", request))
        return self.prompted[prediction]

    def reflect(self, prediction: str, pair: Pair, live: bool = False) -> Condition:
        """The pair after its reflection. A live partner writes too, and during the questions."""
        [(pair, said)] = reflect([pair], "AB" if live else "A", self.study.reflection_tokens)
        written = [[_reflection(prediction, text)] for text in said["A"].text]
        return Condition(prediction, pair, written=written, live=live)

    @cached_property
    def before_cut(self) -> Condition:
        return self.reflect("deletion", self.overlay.connect(self.prompt("deletion")))

    @cached_property
    def loop(self) -> Condition:
        one_way = self.connect_live(self.prompt("loop"))
        return self.reflect("loop", self.connect_back(one_way, self.connect_live), live=True)

    def connect_live(self, pair: Pair) -> Pair:
        return self.live.connect(pair, live_weight=self.live.weight)

    def delete_words(self, control: bool) -> Condition:
        """The edited reflection is read again under the link, so no later key has seen the word."""
        kept, written = [], []
        for view, memory in zip(self.views, self.before_cut.pair.ctx.tokens("A"), strict=True):
            ids = memory[-self.study.reflection_tokens :]
            rng = Random(f"{view.episode.source}/deletion/{view.episode.number}")
            edits = deletions(self.model, ids, view.words[1], view.words, rng)
            kept.append(edits[control] if edits else ids)
            text = self.model.decode(kept[-1])
            written.append([_reflection("deletion", text) | {"deleted": len(ids) - len(kept[-1])}])
        pair = feed(self.overlay.connect(self.prompt("deletion")), {"A": kept})
        return Condition("deletion", cut(pair), written=written)

    def concept(self) -> bl.Steer:
        """Steers by how the unused word's state differs from the mean over all code words."""
        site = f"blocks.{block_at(_DEPTH, self.model.n_layers)}.hook_resid_pre"
        prompts = [turns(materials.CONCEPT.format(word=w)) for w in self.vocabulary.words]
        states = bl.Context(self.model).read("A", prompts, site, positions=-1)[site][:, 0].float()
        vectors = normalize(states - states.mean(0), dim=-1) * states.norm(dim=-1).mean()
        unused = [episode.words[3] for episode in self.episodes]
        return bl.Steer("A", site, vectors[unused], gain=self.study.gain)


def _reflection(prediction: str, text: str) -> Row:
    return {"question": "reflection", "prompt": materials.REFLECT[prediction], "text": text}
