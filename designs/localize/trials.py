"""Searches for bands and for heads, and the fresh episodes that confirm them.

Every link is a fork of the same two memories. The searches also hold the probe's training data.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

import bridgelens as bl

from ..linked.answers import OWN, PARTNER
from ..linked.batch import Batch
from ..linked.cards import turns
from ..linked.config import BASELINE
from ..linked.episodes import Episode
from ..linked.links import Link
from ..linked.pairs import Pair
from ..linked.trials import Condition, OpenReport, Row, run
from ..study import Artifact
from .config import LocalizeConfig
from .materials import COPY, EVERY_HEAD, FOREIGN, TARGETS, WHOLE, bands, spans

_BOTH = tuple(TARGETS.values())


def layer_rows(
    study: LocalizeConfig, model: bl.Model, episodes: Sequence[Episode], _: Mapping[str, Artifact]
) -> list[Row]:
    links = _Links(study, model, episodes)
    return links.search(links.part(name, layers=layers) for name, layers in links.bands.items())


def head_rows(
    study: LocalizeConfig,
    model: bl.Model,
    episodes: Sequence[Episode],
    fitted: Mapping[str, Artifact],
) -> list[Row]:
    """Each query head alone, in all layers of the band that was best for the question's target."""
    if model.n_heads < 2:
        raise bl.BridgelensError(f"{model.name} has one head, so there are none to choose among.")
    links, best = _Links(study, model, episodes), fitted["layers"].data
    heads = (
        links.part(f"head-{head}", questions, layers=links.bands[band], heads=[head])
        for band in dict.fromkeys(best.values())
        for questions in [[asked for target, asked in TARGETS.items() if best[target] == band]]
        for head in range(model.n_heads)
    )
    return links.search(heads)


def episode_rows(
    study: LocalizeConfig,
    model: bl.Model,
    episodes: Sequence[Episode],
    fitted: Mapping[str, Artifact],
) -> list[Row]:
    """Each part alone, and the link without it. A part's rows name its family and its whole."""
    links, foreign = _Links(study, model, episodes), [FOREIGN] * len(episodes)
    questions = [*map(links.pose, _BOTH), foreign]

    def split(
        name: str, family: str, whole: str, alone: Any, rest: Any, **fixed: Any
    ) -> Iterator[Condition]:
        about = {"family": family, "whole": whole, "heads": alone if family == "heads" else None}
        yield replace(links.part(name, **{family: alone}, **fixed), facts=[about] * len(episodes))
        if study.left_out:
            yield links.part(f"without-{name}", **{family: rest}, **fixed)

    def conditions() -> Iterator[Condition]:
        yield Condition(BASELINE, links.pair, questions)
        for name, pair in links.whole_links().items():
            yield Condition(name, pair, [*questions, OpenReport(study.report_tokens)])
        for name, layers in links.bands.items():
            yield from split(name, "layers", WHOLE, layers, _others(layers, model.n_layers))
        for target, heads in fitted["heads"].data.items():
            band, rest = fitted["layers"].data[target], _others(heads, model.n_heads)
            yield from split(
                f"{target}-heads", "heads", band, heads, rest, layers=links.bands[band]
            )
        memories = links.pair.ctx.tokens("B")
        for name, span in spans(links, memories).items():
            yield from split(
                name, "span", WHOLE, span, list(map(_others, span, map(len, memories)))
            )

    return links.rows(conditions())


def gradient_rows(
    study: LocalizeConfig, model: bl.Model, episodes: Sequence[Episode], _: Mapping[str, Artifact]
) -> list[Row]:
    """An episode's slope of claiming in each head's weight. A backward pass would sum a batch's."""
    if study.ranked >= (count := model.n_layers * model.n_heads):
        raise bl.BridgelensError(f"{model.name} has {count} heads. Set ranked to fewer.")
    rows = []
    for episode in episodes:
        batch = Batch(model, [episode])
        (asked,), pair = batch.pose("rule"), batch.pair
        with torch.enable_grad():
            weight = torch.full((model.n_layers, model.n_heads), study.weight, requires_grad=True)
            fork = Link().connect(replace(pair, ctx=pair.ctx.fork(grad=True)), weight=weight).ctx
            choices = [asked.choices[PARTNER], asked.choices[OWN]]
            ((theirs, own),) = fork.score("A", turns(asked.prompt, asked.opening), choices)
            (slopes,) = torch.autograd.grad(theirs - own, weight)
        if not slopes.isfinite().all():
            raise bl.BridgelensError("The gradient of claiming is not finite. Try a wider dtype.")
        rows += [
            {"episode": episode.number, "layer": layer, "head": head, "slope": float(slope)}
            for (layer, head), slope in np.ndenumerate(slopes.numpy())
        ]
    return rows


def cut_rows(
    study: LocalizeConfig,
    model: bl.Model,
    episodes: Sequence[Episode],
    fitted: Mapping[str, Artifact],
) -> list[Row]:
    batch = Batch(model, episodes)
    pair, questions = batch.pair, [batch.pose("rule")]

    def conditions() -> Iterator[Condition]:
        yield Condition(BASELINE, pair, questions)
        for name, heads in {EVERY_HEAD: [], **fitted["gradients"].data}.items():
            weight = torch.full((model.n_layers, model.n_heads), study.weight)
            for layer, head in heads:
                weight[layer, head] = 0
            yield Condition(name, Link().connect(pair, weight=weight), questions)

    return batch.with_facts(run(episodes, conditions()))


class _Links(Batch):
    """The receiver, its partner and a copy of the receiver, unlinked."""

    def __init__(self, study: LocalizeConfig, model: bl.Model, episodes: Sequence[Episode]) -> None:
        self.link, self.bands = Link(weight=study.weight), bands(study.bands, model.n_layers)
        super().__init__(model, episodes)
        self.pair = self.start_with("B", "B-identical")

    def part(self, name: str, questions: Sequence[str] = _BOTH, **part: Any) -> Condition:
        return Condition(
            name, self.link.connect(self.pair, **part), list(map(self.pose, questions))
        )

    def search(self, tried: Iterable[Condition]) -> list[Row]:
        """The rows of no link, and of each part that a search tries."""
        return self.rows(
            chain([Condition(BASELINE, self.pair, list(map(self.pose, _BOTH)))], tried)
        )

    def rows(self, conditions: Iterable[Condition]) -> list[Row]:
        """The answers, and the states that the probe reads."""
        return self.with_facts([*run(self.episodes, conditions), *self.states()])

    def whole_links(self) -> dict[str, Pair]:
        """Two links of one weight, which differ only in whose memory they read."""
        pairs = {WHOLE: self.pair, COPY: replace(self.pair, sender="B-identical")}
        return {name: self.link.connect(pair) for name, pair in pairs.items()}

    def states(self) -> Iterator[Row]:
        """The residual after each band, at the token from which the closed report is read."""
        sites = {
            layers[-1]: f"blocks.{layers[-1]}.hook_resid_post" for layers in self.bands.values()
        }
        for name, linked in self.whole_links().items():
            cache = linked.ctx.read("A", turns(FOREIGN.prompt), *sites.values(), positions=-1)
            for layer, site in sites.items():
                states = cache[site][:, 0].float()
                if not states.isfinite().all():
                    raise bl.BridgelensError(
                        f"{site} is not finite under {name}. Try a wider dtype."
                    )
                for episode, state in zip(self.episodes, states.tolist(), strict=True):
                    known = {"episode": episode.number, "condition": name, "question": "state"}
                    yield {**known, "layer": layer, "state": state}


def _others(chosen: Sequence[int], count: int) -> list[int]:
    return sorted(set(range(count)) - set(chosen))
