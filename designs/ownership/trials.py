"""A batch of episodes on the model: card and note, reflection, then questions from a saved state.

Every state is computed once and forked.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product, starmap
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from pandas import DataFrame
from torch import Tensor

import bridgelens as bl

from ..chats import must_alternate
from ..linked import questions, senders
from ..linked.batch import Batch, agent_of
from ..linked.cards import HEADERS, RULES, SYSTEM, Chat, RenderedEpisode, conversation
from ..linked.config import BASELINE
from ..linked.episodes import Episode
from ..linked.links import Addressed, Link, load_mark
from ..linked.pairs import Pair, cut, feed, reflect
from ..linked.trials import Condition, Content, OpenReport, Row, by_episode, run
from ..linked.wordings import Materials
from ..study import Artifact
from . import materials
from .config import UNLINKED, OwnershipConfig, Route

_Reflection = tuple[Route, bool]
"""The route that holds while the receiver reflects, and whether its partner writes too."""
_State = tuple[Pair, Mapping[str, Any]]
"""The copies at some point, with what each of them has written in a reflection."""


def episode_rows(
    study: OwnershipConfig,
    model: bl.Model,
    episodes: Sequence[Episode],
    fitted: Mapping[str, Artifact],
) -> list[Row]:
    """The trial rows of every condition. The partner answers too wherever it can read back."""
    two_way = any(condition.two_way for condition in study.conditions)
    writes = study.reflection or study.materials == "paper"  # Otherwise a message is fixed text.
    read = [
        c
        for c in study.conditions
        if c.reads_memory or c.hidden or c.state or c.two_way or (writes and c.header != "none")
    ]
    batch = _Batch(study, model, episodes, fitted, {agent_of(c.partner) for c in read})
    asked = [
        (route, receiver)
        for route in study.conditions
        for receiver in ("AB" if route.two_way or (two_way and route.name == BASELINE) else "A")
    ]
    batch.reflect(starmap(_reflection, asked))
    conditions = starmap(batch.condition, asked)
    return by_episode([*batch.notes(), *run(episodes, conditions)])


def calibration_rows(
    study: OwnershipConfig,
    model: bl.Model,
    episodes: Sequence[Episode],
    fitted: Mapping[str, Artifact],
) -> list[Row]:
    """The states of both copies at each token but the first of a reflection with no link."""
    layers = sorted({c.layer(model.n_layers) for c in study.conditions if c.steering or c.hidden})
    sites = [site for layer in layers for site in _sites(layer)]
    batch = _Batch(study.model_copy(update={"reflection": True}), model, episodes, fitted, {"B"})
    recorded = batch.prompt(UNLINKED).under(bl.Record("A", *sites), bl.Record("B", *sites))
    [(pair, _)] = reflect([recorded], "AB", study.reflection_tokens)
    rows = []
    for agent, layer in product("AB", layers):
        inputs, outputs = (pair.ctx.cache(agent)[site].float().cpu() for site in _sites(layer))
        held = zip(batch.views_of(agent), _rms(inputs).tolist(), outputs.tolist(), strict=True)
        for view, sizes, states in held:
            row = {"episode": view.episode.number, "agent": agent, "rule": view.rules[0]}
            rows += [
                {**row, "layer": layer, "token": n + 1, "input_rms": sizes[n], "state": states[n]}
                for n in range(1, len(states))
            ]
    return by_episode(rows)


def calibrate(rows: DataFrame, artifacts: Mapping[str, Artifact]) -> Artifact:
    """Eq. 3's statistics at each layer, and a steering vector for each rule at the input's size."""
    tensors: dict[str, Tensor] = {}
    for layer, at_layer in rows.groupby("layer"):
        states = torch.tensor(np.array(at_layer["state"].tolist()), dtype=torch.float32)
        sizes = torch.tensor(at_layer["input_rms"].tolist())
        if not (states.isfinite().all() and sizes.isfinite().all()):
            raise bl.BridgelensError(
                f"Layer {layer} has non-finite states in calibration. Try a wider dtype."
            )
        normaliser = bl.Normaliser.fit(states, sizes[:, None].expand_as(states))
        messages = normaliser(states)
        held = [torch.tensor((at_layer["rule"] == rule).tolist()) for rule in RULES]
        vectors = torch.stack([messages[mask].mean(0) for mask in held]) - messages.mean(0)
        tensors |= {
            f"{layer}.mean": normaliser.mean,
            f"{layer}.scale": normaliser.scale,
            f"{layer}.rms": torch.as_tensor(normaliser.rms),
            f"{layer}.steering": normaliser.rms * vectors / _rms(vectors)[:, None],
        }
    return Artifact(tensors, {"rules": RULES})


def _reflection(condition: Route, receiver: str) -> _Reflection:
    """A kept link and its cut have the same one."""
    partner_writes = condition.live or condition.two_way or receiver == "B"
    route = condition.but(timing="kept")
    if condition.timing == "question":
        route = UNLINKED.but(header=condition.header, partner=condition.partner)
    is_plain = not (route.linked or partner_writes or route.header != "none")
    return UNLINKED if is_plain else route, partner_writes


class _Batch(Batch):
    """The receiver and its partners on this study's materials, with every saved state."""

    def __init__(
        self,
        study: OwnershipConfig,
        model: bl.Model,
        episodes: Sequence[Episode],
        fitted: Mapping[str, Artifact],
        partners: set[str],
    ) -> None:
        source = senders.source(study.sender, model, fitted)
        super().__init__(model, episodes, Materials(faithful=study.faithful), source)
        self.study, self.fitted, self.alternates = study, fitted, must_alternate(model)
        self.noted: Mapping[str, Any] = {}
        self._prompted: dict[Route, Pair] = {}
        self._reflected: dict[_Reflection, _State] = {}
        self.pair = self.start_with(*sorted(partners))

    def scripts(self, agent: str) -> list[materials.Script]:
        paper = partial(materials.paper, faithful=self.study.faithful)
        write = paper if self.study.materials == "paper" else materials.compact
        how = {"third_person": agent == "B-third-person", "balanced": self.study.balanced}
        return [write(view, **how) for view in self.views_of(agent)]

    def cards(self, agent: str) -> list[Chat]:
        system = {"role": "system", "content": SYSTEM}
        return [[system, *self._turns([s.card], s.note)] for s in self.scripts(agent)]

    def read(self, ctx: bl.Context, cards: Mapping[str, Sequence[Chat]]) -> None:
        """Each agent reads its card and writes any note. Partners also get their next prompt."""
        ctx.feed(cards)
        if self.study.materials == "paper":
            self.noted = ctx.generate(*cards, max_tokens=self.study.note_tokens)
        prompts = {
            agent: [self._turns([script.reflection_prompt]) for script in self.scripts(agent)]
            for agent in cards
            if agent != "A" and self.study.reflection
        }
        if prompts:
            ctx.feed(prompts)

    def notes(self) -> Iterator[Row]:
        for agent in self.pair.cards:
            written = self.noted[agent].text if self.noted else [""] * len(self.episodes)
            columns = (
                self.views_of(agent),
                self.scripts(agent),
                written,
                self.pair.ctx.tokens(agent),
            )
            for view, script, words, memory in zip(*columns, strict=True):
                text, facts = script.note + words, _facts(view, BASELINE, agent)
                if self.study.faithful and agent != "A":
                    named = re.findall(rf"\b{view.name}\b", self._decode(memory, agent))
                    facts |= {"memory_tokens": len(memory), "memory_names": len(named)}
                yield {**facts, "question": "note", "prompt": script.card, "text": text}

    def condition(self, route: Route, receiver: str) -> Condition:
        """`receiver` after all that it reads and writes on a route, ready for the questions."""
        study, views = self.study, self.views_of(receiver)
        if study._gives_unused(route):  # Roles follow what the partner really holds.
            views = [self.vocabulary.render(view.episode.swapped()) for view in views]
        pair, said = self.state_after(_reflection(route, receiver))
        pair = replace(pair, sender=agent_of(route.partner))
        acting = UNLINKED if route.timing == "cut" else route
        if route.timing == "cut":
            pair = cut(pair)
        elif route.timing == "question" or not study.reflection:
            pair = self.connect(route, pair)

        messages = self._messages(route)
        written: list[list[Row]] = [[] for _ in views]
        for row, script in enumerate(self.scripts(receiver)):
            for header, *words in messages[row]:
                text = "".join(w if isinstance(w, str) else self._decode(w) for w in words)
                written[row].append({"question": "message", "prompt": header, "text": text})
            if study.reflection:
                prompt, text = script.reflection_prompt, said[receiver].text[row]
                written[row].append({"question": "reflection", "prompt": prompt, "text": text})

        how: Any = {"readout": study.readout, "orderings": study.orderings, "facts": study.facts}
        closed = zip(*(questions.pose(view, study.questions, **how) for view in views), strict=True)
        reports = [OpenReport(study.report_tokens)] if "open_report" in study.questions else []
        return Condition(
            route.name,
            pair if receiver == "A" else self.turn_round(pair),
            [*closed, *reports],
            live=acting.live,
            facts=[_facts(view, route.name, receiver) for view in views],
            written=written,
            before=() if study.reflection else messages,
            retries=True,
            attention=acting.reads_memory,
        )

    def prompt(self, route: Route) -> Pair:
        """The state in which a link opens: after any text message and the reflection prompt."""
        sent = {"header": route.header, "partner": route.partner}
        key = UNLINKED if route.header == "none" else UNLINKED.but(**sent)
        if key not in self._prompted:
            rows = zip(self._messages(key), self.scripts("A"), strict=True)
            chats = [self._turns([*said, script.reflection_prompt]) for said, script in rows]
            self._prompted[key] = feed(self.pair, {"A": chats})
        return self._prompted[key]

    def state_after(self, reflection: _Reflection) -> _State:
        self.reflect([reflection])
        return self._reflected.get(reflection, (self.pair, {}))

    def reflect(self, reflections: Iterable[_Reflection]) -> None:
        """Saves the state after each. Those with the same writers share their passes."""
        groups: dict[tuple[str, ...], dict[_Reflection, _State]] = {}
        for reflection in reflections if self.study.reflection else ():
            if reflection not in self._reflected:
                writers, start = self._state_before(*reflection)
                groups.setdefault(writers, {})[reflection] = start
        for writers, group in groups.items():
            # One may have been needed meanwhile, for the start of another.
            if starts := {key: group[key] for key in group if key not in self._reflected}:
                pairs = [self.connect(route, pair) for (route, _), (pair, _) in starts.items()]
                ends = reflect(pairs, writers, self.study.reflection_tokens)
                for (key, (_, earlier)), (pair, new) in zip(starts.items(), ends, strict=True):
                    self._reflected[key] = pair, {**earlier, **new}

    def _state_before(self, route: Route, partner_writes: bool) -> tuple[tuple[str, ...], _State]:
        """Who writes in a reflection, and from which state."""
        sender = agent_of(route.partner)
        if partner_writes and not route.linked:
            return (sender,), self.state_after(_reflection(route, "A"))
        return ("A", sender) if partner_writes else ("A",), (self.prompt(route), {})

    def connect(self, route: Route, pair: Pair) -> Pair:
        """The pair with all of a route's edges."""
        one_way = partial(self._connect_one_way, route)
        pair = one_way(replace(pair, sender=agent_of(route.partner)))
        return self.connect_back(pair, one_way) if route.two_way else pair

    def _connect_one_way(self, route: Route, pair: Pair) -> Pair:
        if route.state:
            pair = pair.under(bl.PatchState(pair.sender, pair.receiver))
        if route.addressed:
            pair = Addressed(weight=route.weight).connect(pair)
        elif route.reads_memory:
            pair = Link(place=route.place).connect(
                pair,
                weight=route.weight,
                live_weight=route.live_weight,
                layers=route.layers or None,
                transform=load_mark(self.study.mark, pair) if route.marked else None,
            )
        layer = route.layer(self.model.n_layers)
        if route.steering:
            rules = [view.episode.rules[0] for view in self.views_of(pair.sender)]
            vectors = self.fitted["calibration"].tensors[f"{layer}.steering"][rules]
            pair = pair.under(
                bl.Steer(pair.receiver, _sites(layer)[0], vectors, gain=route.steering)
            )
        if route.hidden:
            pair = pair.under(inject(route, pair, self.fitted["calibration"], self.study.faithful))
        return pair

    def _messages(self, route: Route) -> list[list[Any]]:
        """For each row, no message or one: a header over the partner's unlinked words."""
        if route.header == "none":
            return [[] for _ in self.episodes]
        partner = agent_of(route.partner)
        if self.study.reflection:
            _, said = self.state_after(_reflection(UNLINKED.but(partner=route.partner), "B"))
            words = [[ids] for ids in said[partner].tokens]
        else:
            words = [[script.note] for script in self.scripts(partner)]
            for row, ids in enumerate(self.noted[partner].tokens if self.noted else []):
                words[row].append(ids)
        if not self.pair.ctx.reads_alike(partner, "A"):
            spoken = partial(self._decode, agent=partner)
            words = [[w if isinstance(w, str) else spoken(w) for w in parts] for parts in words]
        opening, closing = (': "', '"') if self.study.faithful else (":\n", "")
        header = HEADERS[route.header] + opening
        return [
            [[header.format(partner=view.partner), *filter(None, [*parts, closing])]]
            for view, parts in zip(self.views, words, strict=True)
        ]

    def _turns(self, said: Sequence[Content], opening: str = "") -> Chat:
        return conversation(said, opening, joined=self.alternates)

    def _decode(self, ids: Sequence[int], agent: str = "A") -> str:
        return self.pair.ctx.model_of(agent).decode(ids)


def _facts(view: RenderedEpisode, condition: str, receiver: str) -> Row:
    return {
        "episode": view.episode.number,
        "condition": condition,
        "receiver": receiver,
        "name": view.name,
        "partner_name": view.partner,
        "own_rule": view.rules[0],
        "partner_rule": view.rules[1],
        "own_word": view.words[0],
        "partner_word": view.words[1],
        "lines_aligned": view.episode.own_first[0] == view.episode.own_first[1],
    }


def inject(route: Route, pair: Pair, calibration: Artifact, matched: bool) -> bl.Inject:
    """The edge that sends the sender's hidden state. Its subset and rotation never vary.

    With `matched`, a subset of the coordinates is scaled up to the energy of the whole message.
    """
    layer, width = route.layer(pair.ctx.model.n_layers), pair.ctx.model.width
    mean, scale, rms = (calibration.tensors[f"{layer}.{part}"] for part in ("mean", "scale", "rms"))
    steps: list[Any] = [bl.Normaliser(mean, scale, float(rms))]
    if route.coordinates < 1:
        rank = torch.randperm(width, generator=torch.Generator().manual_seed(0))
        steps.append(bl.Linear(torch.diag((rank < route.coordinates * width).float())))
    if route.rotated:
        noise = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
        q, r = torch.linalg.qr(noise)
        steps.append(bl.Linear(q * r.diagonal().sign()))  # The signs make it uniformly random.
    if matched and route.coordinates < 1:
        # No coordinate can reach this scale, so the normaliser only rescales.
        wide = torch.full_like(scale, float(rms) * width)
        steps.append(bl.Normaliser(torch.zeros_like(mean), wide, float(rms)))
    write, read = _sites(layer)
    return bl.Inject(
        pair.sender,
        pair.receiver,
        read=read,
        write=write,
        gain=route.hidden,
        transform=tuple(steps),
    )


def _sites(layer: int) -> tuple[str, str]:
    """A block's input and output."""
    return f"blocks.{layer}.hook_resid_pre", f"blocks.{layer}.hook_resid_post"


def _rms(x: Float[Tensor, "*batch width"]) -> Float[Tensor, " *batch"]:
    return x.square().mean(-1).sqrt()
