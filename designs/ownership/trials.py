"""A batch of episodes on the model: card and note, reflection, then questions from a saved state.

Every state is computed once and forked. A trial row is one closed answer, with the
log-probability of each candidate, or one text: a note, a reflection, a message or an open report.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch

import bridgelens as bl

from ..chats import must_alternate
from ..study import Artifact, require_chat
from . import materials, questions, routes
from .conditions import BASELINE, Condition
from .episodes import Episode

if TYPE_CHECKING:
    from .study import Ownership

Row = dict[str, Any]
Content = str | list[Any]
"""A message's text, or a list of text and token ids."""

_BETA, _PATTERN = "blocks.*.attn.hook_beta", "blocks.*.attn.hook_pattern"
_UNLINKED = Condition.model_validate(BASELINE).but()


def episode_rows(
    study: Ownership, model: bl.Model, episodes: Sequence[Episode], fitted: Mapping[str, Artifact]
) -> list[Row]:
    """The trial rows of every condition. The partner answers too wherever it can read back."""
    two_way = any(condition.two_way for condition in study.conditions)
    writes = study.reflection or study.materials == "paper"  # Otherwise a message is fixed text.
    read = [
        c
        for c in study.conditions
        if c.reads_memory or c.hidden or c.two_way or (writes and c.header != "none")
    ]
    batch = _Batch(study, model, episodes, fitted, {c.sender for c in read})
    rows = list(batch.notes())
    for condition in study.conditions:
        both = condition.two_way or (two_way and condition.name == BASELINE)
        for receiver in "AB" if both else "A":
            rows += batch.trial(condition, receiver)
    return sorted(rows, key=itemgetter("episode"))


def calibration_rows(
    study: Ownership, model: bl.Model, episodes: Sequence[Episode], fitted: Mapping[str, Artifact]
) -> list[Row]:
    """The states of both copies while they reflect with no link."""
    layers = sorted({c.layer(model.n_layers) for c in study.conditions if c.steering or c.hidden})
    sites = [site for layer in layers for site in routes.sites(layer)]
    batch = _Batch(study.model_copy(update={"reflection": True}), model, episodes, fitted, {"B"})
    ctx = batch.prompted(_UNLINKED).fork(bl.Graph(bl.Record("A", *sites), bl.Record("B", *sites)))
    ctx.generate("A", "B", max_tokens=study.reflection_tokens, stop=False)
    rows = []
    for agent in "AB":
        held = [
            {"episode": cast.episode.number, "agent": agent, "rule": cast.rules[0]}
            for cast in batch.casts[agent]
        ]
        for layer in layers:
            rows += routes.calibration_rows(ctx.cache(agent), layer, held)
    return sorted(rows, key=itemgetter("episode"))


@dataclass(frozen=True)
class _State:
    """The copies as saved after the reflection, with what each of them wrote."""

    ctx: bl.Context
    written: Mapping[str, Any]


class _Batch:
    """The receiver "A" and its partners, one row an episode, with every saved state."""

    def __init__(
        self,
        study: Ownership,
        model: bl.Model,
        episodes: Sequence[Episode],
        fitted: Mapping[str, Artifact],
        partners: set[str],
    ) -> None:
        require_chat(model)
        self.study, self.model, self.fitted = study, model, fitted
        self.alternates = must_alternate(model)
        elsewhere = Episode.elsewhere_with_unused if study.faithful else Episode.elsewhere
        sides = {
            "A": episodes,
            "B": [episode.mirrored() for episode in episodes],
            "B-third-person": [episode.mirrored() for episode in episodes],
            "B-swapped": [episode.swapped().mirrored() for episode in episodes],
            "B-other-episode": [elsewhere(episode).mirrored() for episode in episodes],
        }
        self.vocabulary = materials.Vocabulary.of(model.encode, code_names=study.faithful)
        self.casts = {agent: list(map(self.vocabulary.cast, side)) for agent, side in sides.items()}
        paper = partial(materials.paper, faithful=study.faithful)
        write = paper if study.materials == "paper" else materials.compact
        self.scripts = {
            agent: [
                write(cast, third_person=agent == "B-third-person", balanced=study.balanced)
                for cast in casts
            ]
            for agent, casts in self.casts.items()
        }
        self.agents = ["A", *sorted(partners)]
        self._prompted: dict[Condition, bl.Context] = {}
        self._reflected: dict[tuple[Condition, bool], _State] = {}

        self.ctx = bl.Context(model)
        system = {"role": "system", "content": materials.SYSTEM}
        self.ctx.feed(
            {
                agent: [[system, *self._turns([s.card], s.note)] for s in self.scripts[agent]]
                for agent in self.agents
            }
        )
        self.noted: Mapping[str, Any] = {}
        if study.materials == "paper":
            self.noted = self.ctx.generate(*self.agents, max_tokens=study.note_tokens)
        if study.reflection and partners:
            self.ctx.feed(
                {
                    agent: [self._turns([s.reflection_prompt]) for s in self.scripts[agent]]
                    for agent in self.agents[1:]
                }
            )

    def notes(self) -> Iterator[Row]:
        for agent in self.agents:
            written = self.noted[agent].text if self.noted else [""] * len(self.casts[agent])
            columns = self.casts[agent], self.scripts[agent], written, self.ctx.tokens(agent)
            for cast, script, words, memory in zip(*columns, strict=True):
                text, facts = script.note + words, _facts(cast, BASELINE, agent)
                if self.study.faithful and agent != "A":
                    named = re.findall(rf"\b{cast.name}\b", self._decode(memory))
                    facts |= {"memory_tokens": len(memory), "memory_names": len(named)}
                yield {**facts, "question": "note", "prompt": script.card, "text": text}

    def trial(self, condition: Condition, receiver: str) -> Iterator[Row]:
        """What `receiver` wrote and answered in one condition."""
        casts = self.casts[receiver]
        if self.study.gives_unused(condition):  # Roles follow what the partner really holds.
            casts = [self.vocabulary.cast(cast.episode.swapped()) for cast in casts]
        facts = [_facts(cast, condition.name, receiver) for cast in casts]

        state = self.reflected(condition, condition.live or condition.two_way or receiver == "B")
        messages = self._messages(condition)
        for row, script in enumerate(self.scripts[receiver]):
            for message in messages[row]:
                header, *words = message
                text = "".join(w if isinstance(w, str) else self._decode(w) for w in words)
                yield {**facts[row], "question": "message", "prompt": header, "text": text}
            if self.study.reflection:
                prompt, text = script.reflection_prompt, state.written[receiver].text[row]
                yield {**facts[row], "question": "reflection", "prompt": prompt, "text": text}

        # Without a reflection, the message is the turn before each question.
        before = [[] for _ in casts] if self.study.reflection else messages
        acting = _UNLINKED if condition.timing == "cut" else condition
        graph = self._graph(acting)
        writers = [acting.sender if receiver == "A" else "A"] if acting.live else []
        shares = bl.Graph(bl.Record(receiver, _BETA), bl.Record(receiver, _PATTERN, positions=-1))
        ctx = state.ctx.fork(graph + shares if acting.reads_memory else graph)
        for row, answer in self._closed(ctx, receiver, casts, before, writers, acting.reads_memory):
            yield {**facts[row], **answer}

        if "open_report" in self.study.questions:
            ctx, prompt = state.ctx.fork(graph), questions.OPEN_REPORT
            turns = [self._turns([*earlier, prompt]) for earlier in before]
            ctx.feed({receiver: turns}, alongside=writers)
            said = ctx.generate(receiver, *writers, max_tokens=self.study.report_tokens, stop=False)
            for known, text in zip(facts, said[receiver].text, strict=True):
                yield {**known, "question": "open_report", "prompt": prompt, "text": text}

    def prompted(self, condition: Condition) -> bl.Context:
        """The state in which a link opens: after any text message and the reflection prompt."""
        sent = {"header": condition.header, "partner": condition.partner}
        key = _UNLINKED if condition.header == "none" else _UNLINKED.but(**sent)
        if key not in self._prompted:
            pairs = zip(self._messages(key), self.scripts["A"], strict=True)
            ctx = self.ctx.fork()
            ctx.feed({"A": [self._turns([*said, s.reflection_prompt]) for said, s in pairs]})
            self._prompted[key] = ctx
        return self._prompted[key]

    def reflected(self, condition: Condition, partner_writes: bool) -> _State:
        """The state saved after the reflection, which a kept link and its cut share."""
        if not self.study.reflection:
            return _State(self.ctx, {})
        route = condition.but(timing="kept")
        if condition.timing == "question":
            route = _UNLINKED.but(header=condition.header, partner=condition.partner)
        if not (route.linked or partner_writes or route.header != "none"):
            route = _UNLINKED
        if (route, partner_writes) not in self._reflected:
            partner = route.sender
            if partner_writes and not route.linked:
                start, writers = self.reflected(route, False), [partner]
            else:
                start = _State(self.prompted(route), {})
                writers = ["A", partner] if partner_writes else ["A"]
            ctx = start.ctx.fork(self._graph(route))
            written = ctx.generate(*writers, max_tokens=self.study.reflection_tokens, stop=False)
            self._reflected[route, partner_writes] = _State(ctx, {**start.written, **written})
        return self._reflected[route, partner_writes]

    def _graph(self, condition: Condition) -> bl.Graph:
        graph, partner = bl.Graph(), condition.sender
        for source, target in [(partner, "A"), ("A", partner)][: 1 + condition.two_way]:
            rules = [cast.episode.rules[0] for cast in self.casts[source]]
            graph += routes.edges(
                self.model, condition, source, target, rules, self.fitted, self.study.faithful
            )
        return graph

    def _messages(self, condition: Condition) -> list[list[Any]]:
        """For each row, no message or one: a header over the partner's unlinked words."""
        if condition.header == "none":
            return [[] for _ in self.casts["A"]]
        partner = condition.sender
        if self.study.reflection:
            unlinked = self.reflected(_UNLINKED.but(partner=condition.partner), True)
            words = [[ids] for ids in unlinked.written[partner].tokens]
        else:
            words = [[script.note] for script in self.scripts[partner]]
            for row, ids in enumerate(self.noted[partner].tokens if self.noted else []):
                words[row].append(ids)
        opening, closing = (': "', '"') if self.study.faithful else (":\n", "")
        header = materials.HEADERS[condition.header] + opening
        return [
            [[header.format(partner=cast.partner), *filter(None, [*parts, closing])]]
            for cast, parts in zip(self.casts["A"], words, strict=True)
        ]

    def _closed(
        self,
        ctx: bl.Context,
        receiver: str,
        casts: Sequence[materials.Cast],
        before: Sequence[Sequence[Content]],
        writers: Sequence[str],
        recorded: bool,
    ) -> Iterator[tuple[int, Row]]:
        """Each row's closed answers. A non-finite one is asked again alone, then left missing."""
        study = self.study
        how: dict[str, Any] = {"readout": study.readout, "orderings": study.orderings}
        by_row = [questions.closed(c, study.questions, facts=study.facts, **how) for c in casts]
        by_question = list(zip(*by_row, strict=True))
        if not by_question:
            return
        posed = [
            (
                [
                    self._turns([*b, a.prompt], a.opening)
                    for b, a in zip(before, asked, strict=True)
                ],
                [list(a.choices) for a in asked],
            )
            for asked in by_question
        ]
        results = ctx.score_many(receiver, posed, alongside=writers, cache=recorded)
        for asked, (prompts, choices), result in zip(by_question, posed, results, strict=True):
            scores, cache = result if recorded else (result, None)
            failed = ~scores.isfinite().all(-1)
            if failed.any():
                again = ctx.score(receiver, prompts, choices, alongside=writers)
                scores = again.where(failed[:, None], scores)
            shares = _attention(cache) if recorded else [{}] * len(asked)
            columns = (scores.tolist(), scores.isfinite().all(-1).tolist(), failed.tolist(), shares)
            for row, (a, logprobs, finite, retried, share) in enumerate(
                zip(asked, *columns, strict=True)
            ):
                answer = {"question": a.question, "item": a.item, "ordering": a.ordering}
                answer |= {"prompt": a.prompt, "text": a.opening, "candidates": list(a.candidates)}
                answer |= {"logprobs": logprobs if finite else None, "retried": retried}
                yield row, answer | share

    def _turns(self, said: Sequence[Content], opening: str = "") -> list[dict[str, Any]]:
        """User turns and the open reply. Turns are joined where a template must alternate."""
        if len(said) > 1 and self.alternates:
            said = [[*said[0], "\n\n", said[1]]]
        turns = [{"role": "user", "content": content} for content in said]
        return [*turns, {"role": "assistant", "content": opening}]

    def _decode(self, ids: Sequence[int]) -> str:
        return self.model._text.decode(ids)


def _facts(cast: materials.Cast, condition: str, receiver: str) -> Row:
    return {
        "episode": cast.episode.number,
        "condition": condition,
        "receiver": receiver,
        "name": cast.name,
        "partner_name": cast.partner,
        "own_rule": cast.rules[0],
        "partner_rule": cast.rules[1],
        "own_word": cast.words[0],
        "partner_word": cast.words[1],
        "lines_aligned": cast.episode.own_first[0] == cast.episode.own_first[1],
    }


def _attention(cache: Any) -> list[Row]:
    """The partner's share of attention in each row, as a mean over all layers and heads."""
    sites = [site for site in cache if site.endswith("hook_beta")]
    length = (cache.positions[sites[0]] >= 0).sum(-1).cpu()
    beta = torch.stack([cache[site].float().mean(-1).cpu() for site in sites])  # layer, row, token
    patterns = (cache[site.replace("beta", "pattern")] for site in sites)
    first_key = torch.stack([pattern[:, :, 0, 0].float().mean(-1).cpu() for pattern in patterns])
    shares = {
        "attention": beta.mean(0).sum(-1) / length,
        "attention_at_answer": beta.mean(0).gather(1, length[:, None] - 1)[:, 0],
        # The first key is the partner's only in the layers that read the partner.
        "attention_on_first_token": (first_key * beta.any(-1)).mean(0),
    }
    by_row = torch.stack(list(shares.values()), -1).tolist()
    return [dict(zip(shares, values, strict=True)) for values in by_row]
