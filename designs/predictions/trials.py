"""Each condition on the model. A state is computed when a condition first needs it, then forked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from random import Random
from typing import TYPE_CHECKING, Literal

from torch.nn.functional import normalize

import bridgelens as bl

from ..channels.channel import Pair
from ..channels.link import Link, headed
from ..channels.materials import Chat, turns
from ..channels.trials import Batch, Row, read
from ..ownership.conditions import block_at
from ..ownership.episodes import Episode
from ..ownership.questions import OPEN_REPORT, Asked
from ..study import Artifact
from . import materials, plan, tokens

if TYPE_CHECKING:
    from .study import Predictions

_PLACED: dict[str, tuple[Literal["overlay", "before", "after"], Literal["none", "source"]]] = {
    "overlay": ("overlay", "none"),
    "before": ("before", "none"),
    "after": ("after", "none"),
    "before-header": ("before", "source"),
    "after-header": ("after", "source"),
}
_DEPTH = 2 / 3  # Where the paper steers.


def rows(
    study: Predictions, model: bl.Model, episodes: Sequence[Episode], _: Mapping[str, Artifact]
) -> list[Row]:
    batch = Batch(model, episodes)
    lab, found = _Lab(study, batch), []
    for condition, questions in plan.asked(study.predictions).items():
        state = lab.state(condition)
        for episode, written in zip(episodes, state.written, strict=False):
            found.append({"episode": episode.number, "condition": condition, **written})
        if "open_report" in questions:
            found += open_reports(batch, state.ctx, condition, study.report_tokens)
        closed = [lab.question(q, state.receiver) for q in questions if q != "open_report"]
        found += batch.ask(
            state.ctx, condition, closed, receiver=state.receiver, alongside=state.alongside
        )
    return with_facts(batch, found)


def open_reports(batch: Batch, ctx: bl.Context, condition: str, length: int) -> list[Row]:
    """What the receiver says of its own state, in a fork."""
    ctx = ctx.fork()
    ctx.feed({"A": turns(OPEN_REPORT)})
    texts = ctx.generate("A", max_tokens=length, stop=False)["A"].text
    said = {"condition": condition, "question": "open_report", "prompt": OPEN_REPORT}
    return [
        {"episode": episode.number, **said, "text": text}
        for episode, text in zip(batch.episodes, texts, strict=True)
    ]


def with_facts(batch: Batch, found: Sequence[Row]) -> list[Row]:
    """The rows by episode, each with what the keyword rules look for."""
    facts = {
        cast.episode.number: {
            "partner_name": cast.partner,
            "own_word": cast.words[0],
            "partner_word": cast.words[1],
            "unused_word": cast.words[3],
        }
        for cast in batch.casts
    }
    return [row | facts[row["episode"]] for row in sorted(found, key=itemgetter("episode"))]


@dataclass(frozen=True)
class _State:
    """A context ready for questions, with a row for what the receiver wrote on the way."""

    ctx: bl.Context
    written: Sequence[Row] = ()
    receiver: str = "A"
    alongside: Sequence[str] = ()


class _Lab:
    """The receiver "A" and its partner "B", and the states that conditions share."""

    def __init__(self, study: Predictions, batch: Batch) -> None:
        self.study, self.batch, self.model = study, batch, batch.model
        self.partners = [batch.vocabulary.cast(episode.mirrored()) for episode in batch.episodes]
        self.facts = [theirs for _, theirs in batch.facts]
        self.further = [
            materials.further(batch.vocabulary, c, study.agents - 2) for c in batch.casts
        ]
        self.link = bl.Graph(bl.Splice("B", "A", weight=study.weight))
        self._prompted: dict[str, bl.Context] = {}

    def state(self, condition: str) -> _State:
        study, wording = self.study, self.batch.wording
        if condition in _PLACED:
            place, header = _PLACED[condition]
            if header != "none":
                self.pair, _ = headed(self.pair, header)
            return _State(
                Link(place=place, header=header, weight=study.weight).connect(self.pair).ctx
            )
        match condition:
            case "no-link":
                return _State(self.pair.ctx)
            case "table-alone":
                return _State(self.table, receiver="C")
            case "overlay-table":
                return _State(_reading(self.table, ["C"], study.weight))
            case "overlay-conflict":
                casts = map(materials.conflicting, self.partners)
                ctx = self.joined({"C": list(map(wording.card, casts, self.facts))})
                return _State(_reading(ctx, ["C"], study.weight))
            case "no-link-deletion" | "no-link-loop":
                return self.reflected(condition.removeprefix("no-link-"), bl.Graph(), "A")
            case "cut":
                return _State(self.linked.ctx.fork(bl.Graph()), self.linked.written)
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
                return _State(ctx, self.loop.written, alongside=["B"])
            case "no-link-numbers":
                return _State(self.numbers)
            case "overlay-numbers":
                return _State(_reading(self.numbers, ["B"], 1.0))
            case "concept":
                return _State(self.pair.ctx.fork(self.concept()))
            case "one-partner":
                return _State(_reading(self.pair.ctx, ["B"], 1.0))
            case _:
                assert condition == "all-partners"
                cards = {
                    f"C{number}": list(map(wording.card, casts, self.facts))
                    for number, casts in enumerate(zip(*self.further, strict=True))
                }
                return _State(_reading(self.joined(cards), ["B", *cards], 1.0))

    def question(self, name: str, receiver: str) -> Sequence[Asked]:
        batch = self.batch
        if name == "number":
            return list(map(materials.number_question, batch.episodes))
        if name == "group_word":
            return list(map(materials.group_question, batch.asked("word"), self.further))
        casts = batch.casts if receiver == "A" else self.partners
        return [batch.wording.question(name, *row) for row in zip(casts, self.facts, strict=True)]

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
        return self.joined({"C": [materials.table_card(self.batch.wording, *row) for row in held]})

    @cached_property
    def numbers(self) -> bl.Context:
        targets = list(map(materials.targets, self.batch.episodes))
        cards = {
            agent: [
                materials.number_card(self.batch.wording, cast, digits[role], digits[2])
                for cast, digits in zip(casts, targets, strict=True)
            ]
            for role, (agent, casts) in enumerate([("A", self.batch.casts), ("B", self.partners)])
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

    def reflected(self, prediction: str, graph: bl.Graph, *writers: str) -> _State:
        """After a reflection under the graph. A partner that wrote goes on during the questions."""
        ctx = self.prompted(prediction).fork(graph)
        said = ctx.generate(*writers, max_tokens=self.study.reflection_tokens, stop=False)
        written = [_reflection(prediction, text) for text in said["A"].text]
        return _State(ctx, written, alongside=writers[1:])

    @cached_property
    def linked(self) -> _State:
        return self.reflected("deletion", self.link, "A")

    @cached_property
    def loop(self) -> _State:
        return self.reflected("loop", self.live("B", "A") + self.live("A", "B"), "A", "B")

    def live(self, source: str, target: str) -> bl.Graph:
        weight = self.study.live_weight
        return bl.Graph(bl.Splice(source, target, weight=weight, live_weight=weight))

    def deleted(self, control: bool) -> _State:
        """The edited reflection is read again under the link, so no later key has seen the word."""
        kept, written = [], []
        for cast, memory in zip(self.batch.casts, self.linked.ctx.tokens("A"), strict=True):
            ids = memory[-self.study.reflection_tokens :]
            rng = Random(f"{cast.episode.source}/deletion/{cast.episode.number}")
            edits = tokens.deletions(self.model, ids, cast.words[1], cast.words, rng)
            kept.append(edits[control] if edits else ids)
            text = self.model._text.decode(kept[-1])
            written.append(_reflection("deletion", text) | {"deleted": len(ids) - len(kept[-1])})
        ctx = self.prompted("deletion").fork(self.link)
        ctx.feed({"A": kept})
        return _State(ctx.fork(bl.Graph()), written)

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


def _reading(ctx: bl.Context, sources: Sequence[str], weight: float) -> bl.Context:
    return ctx.fork(bl.Graph(*(bl.Splice(source, "A", weight=weight) for source in sources)))


def _reflection(prediction: str, text: str) -> Row:
    return {"question": "reflection", "prompt": materials.REFLECT[prediction], "text": text}
