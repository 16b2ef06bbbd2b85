"""Each condition on the model. A state is computed when a condition first needs it, then forked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from random import Random
from typing import Literal

from torch.nn.functional import normalize

import bridgelens as bl

from ..linked.batch import Batch, read
from ..linked.cards import Chat, turns
from ..linked.conditions import Condition, OpenReport, block_at
from ..linked.episodes import Episode
from ..linked.pairs import Pair, with_header
from ..linked.questions import Asked
from ..linked.trials import Row, run
from ..study import Artifact
from . import materials, plan, tokens
from .config import PredictionsConfig

Place = Literal["overlay", "before", "after"]
_PLACED: dict[str, tuple[Place, bool]] = {
    "overlay": ("overlay", False),
    "before": ("before", False),
    "after": ("after", False),
    "before-header": ("before", True),
    "after-header": ("after", True),
}
"""Where the partner's memory lies, and whether a header is linked in front of it."""
_DEPTH = 2 / 3  # Where the paper steers.


def rows(
    study: PredictionsConfig,
    model: bl.Model,
    episodes: Sequence[Episode],
    _: Mapping[str, Artifact],
) -> list[Row]:
    batch = Batch(model, episodes)
    conditions = starmap(_States(study, batch).condition, plan.to_ask(study.predictions).items())
    return batch.with_facts(run(episodes, conditions))


@dataclass(frozen=True)
class _Receiver:
    """A context ready for questions, with a row for what the receiver wrote on the way."""

    ctx: bl.Context
    written: Sequence[Row] = ()
    receiver: str = "A"
    alongside: Sequence[str] = ()


class _States:
    """The receiver "A" and its partner "B", and the states that conditions share."""

    def __init__(self, study: PredictionsConfig, batch: Batch) -> None:
        self.study, self.batch, self.model = study, batch, batch.model
        self.partners = [batch.vocabulary.render(episode.mirrored()) for episode in batch.episodes]
        self.facts = [theirs for _, theirs in batch.facts]
        self.further = [
            materials.further(batch.vocabulary, c, study.agents - 2) for c in batch.views
        ]
        self.link = bl.Graph(bl.Splice("B", "A", weight=study.weight))
        self._prompted: dict[str, bl.Context] = {}

    def condition(self, name: str, questions: Sequence[str]) -> Condition:
        state = self.state(name)
        questions = sorted(questions, key=lambda question: question != "open_report")
        return Condition(
            name,
            state.ctx,
            [self.question(question, state.receiver) for question in questions],
            receiver=state.receiver,
            alongside=state.alongside,
            written=[[text] for text in state.written],
        )

    def state(self, condition: str) -> _Receiver:
        study, wording = self.study, self.batch.wording
        if condition in _PLACED:
            (place, has_header), sources = _PLACED[condition], ["B"]
            if has_header:
                self.pair, header = with_header(self.pair, "source")
                sources.insert(0, header)
            return _Receiver(_reading(self.pair.ctx, sources, study.weight, place))
        match condition:
            case "no-link":
                return _Receiver(self.pair.ctx)
            case "table-alone":
                return _Receiver(self.table, receiver="C")
            case "overlay-table":
                return _Receiver(_reading(self.table, ["C"], study.weight))
            case "overlay-conflict":
                views = map(materials.conflicting, self.partners)
                ctx = self.joined({"C": list(map(wording.card, views, self.facts))})
                return _Receiver(_reading(ctx, ["C"], study.weight))
            case "no-link-deletion" | "no-link-loop":
                return self.reflected(condition.removeprefix("no-link-"), bl.Graph(), "A")
            case "cut":
                return _Receiver(self.linked.ctx.fork(bl.Graph()), self.linked.written)
            case "cut-word-deleted" | "cut-other-deleted":
                return self.deleted(control=condition == "cut-other-deleted")
            case "live-one-way":
                return self.reflected("loop", self.live("B", "A"), "A", "B")
            case "loop":
                return self.loop
            case "loop-blind":
                # A link that enters anew takes all that its source holds as fixed memory.
                blind = self.live("B", "A") + bl.Splice("A", "B", weight=study.live_weight)
                ctx = self.loop.ctx.fork(bl.Graph()).fork(blind)
                return _Receiver(ctx, self.loop.written, alongside=["B"])
            case "no-link-numbers":
                return _Receiver(self.numbers)
            case "overlay-numbers":
                return _Receiver(_reading(self.numbers, ["B"], 1.0))
            case "concept":
                return _Receiver(self.pair.ctx.fork(self.concept()))
            case "one-partner":
                return _Receiver(_reading(self.pair.ctx, ["B"], 1.0))
            case _:
                assert condition == "all-partners"
                cards = {
                    f"C{number}": list(map(wording.card, views, self.facts))
                    for number, views in enumerate(zip(*self.further, strict=True))
                }
                return _Receiver(_reading(self.joined(cards), ["B", *cards], 1.0))

    def question(self, name: str, receiver: str) -> Sequence[Asked] | OpenReport:
        batch = self.batch
        if name == "open_report":
            return OpenReport(self.study.report_tokens)
        if name == "number":
            return list(map(materials.number_question, batch.episodes))
        if name == "group_word":
            return list(map(materials.group_question, batch.asked("word"), self.further))
        views = batch.views if receiver == "A" else self.partners
        return [batch.wording.question(name, *row) for row in zip(views, self.facts, strict=True)]

    @cached_property
    def pair(self) -> Pair:
        return self.batch.pairs("original")["original"]

    def joined(self, cards: Mapping[str, Sequence[Chat]]) -> bl.Context:
        """The unlinked pair, and more agents that have read these cards."""
        ctx = self.pair.ctx.fork()
        read(ctx, cards)
        return ctx

    @cached_property
    def table(self) -> bl.Context:
        held = zip(self.partners, self.facts, strict=True)
        return self.joined({"C": [materials.TABLE.card(*row) for row in held]})

    @cached_property
    def numbers(self) -> bl.Context:
        targets = list(map(materials.targets, self.batch.episodes))
        cards = {
            agent: [
                materials.number_card(view, digits[role], digits[2])
                for view, digits in zip(views, targets, strict=True)
            ]
            for role, (agent, views) in enumerate([("A", self.batch.views), ("B", self.partners)])
        }
        ctx = bl.Context(self.model)
        read(ctx, cards)
        return ctx

    def prompted(self, prediction: str) -> bl.Context:
        """Both copies after a prediction's prompt to reflect, where a link opens."""
        if prediction not in self._prompted:
            ctx = self._prompted[prediction] = self.pair.ctx.fork()
            ctx.feed(dict.fromkeys("AB", turns(materials.REFLECT[prediction])))
        return self._prompted[prediction]

    def reflected(self, prediction: str, graph: bl.Graph, *writers: str) -> _Receiver:
        """After a reflection under the graph. A partner that wrote goes on during the questions."""
        ctx = self.prompted(prediction).fork(graph)
        said = ctx.generate(*writers, max_tokens=self.study.reflection_tokens, stop=False)
        written = [_reflection(prediction, text) for text in said["A"].text]
        return _Receiver(ctx, written, alongside=writers[1:])

    @cached_property
    def linked(self) -> _Receiver:
        return self.reflected("deletion", self.link, "A")

    @cached_property
    def loop(self) -> _Receiver:
        return self.reflected("loop", self.live("B", "A") + self.live("A", "B"), "A", "B")

    def live(self, source: str, target: str) -> bl.Graph:
        weight = self.study.live_weight
        return bl.Graph(bl.Splice(source, target, weight=weight, live_weight=weight))

    def deleted(self, control: bool) -> _Receiver:
        """The edited reflection is read again under the link, so no later key has seen the word."""
        kept, written = [], []
        for view, memory in zip(self.batch.views, self.linked.ctx.tokens("A"), strict=True):
            ids = memory[-self.study.reflection_tokens :]
            rng = Random(f"{view.episode.source}/deletion/{view.episode.number}")
            edits = tokens.deletions(self.model, ids, view.words[1], view.words, rng)
            kept.append(edits[control] if edits else ids)
            text = self.model._text.decode(kept[-1])
            written.append(_reflection("deletion", text) | {"deleted": len(ids) - len(kept[-1])})
        ctx = self.prompted("deletion").fork(self.link)
        ctx.feed({"A": kept})
        return _Receiver(ctx.fork(bl.Graph()), written)

    def concept(self) -> bl.Graph:
        """Steers by how the unused word's state differs from the mean over all code words."""
        site = f"blocks.{block_at(_DEPTH, self.model.n_layers)}.hook_resid_pre"
        prompts = [turns(materials.CONCEPT.format(word=w)) for w in self.batch.vocabulary.words]
        ctx = bl.Context(self.model, bl.Graph(bl.Record("words", site, positions=-1)))
        ctx.feed({"words": prompts})
        states = ctx.cache("words")[site][:, 0].float()
        vectors = normalize(states - states.mean(0), dim=-1) * states.norm(dim=-1).mean()
        unused = [episode.words[3] for episode in self.batch.episodes]
        return bl.Graph(bl.Steer("A", site, vectors[unused], gain=self.study.gain))


def _reading(
    ctx: bl.Context, sources: Sequence[str], weight: float, place: Place = "overlay"
) -> bl.Context:
    edges = (bl.Splice(source, "A", weight=weight, place=place) for source in sources)
    return ctx.fork(bl.Graph(*edges))


def _reflection(prediction: str, text: str) -> Row:
    return {"question": "reflection", "prompt": materials.REFLECT[prediction], "text": text}
