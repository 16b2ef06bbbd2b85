"""The link's heads ranked by the gradient of claiming in their weights, and cuts that test it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import torch

import bridgelens as bl

from ..analysis.contrasts import Contrast
from ..analysis.estimates import measure_rows
from ..analysis.gates import Gate, failures
from ..analysis.verdicts import estimate_table, tabulate
from ..linked import answers, gates
from ..linked.answers import OWN, PARTNER
from ..linked.batch import Batch, link
from ..linked.cards import conversation
from ..linked.conditions import BASELINE, Condition
from ..linked.episodes import Episode
from ..linked.trials import Row, run
from ..study import Artifact, Section
from .config import LocalizeConfig
from .measures import MEASURES

WHOLE, TOP, RANDOM = "every-head", "without-top-heads", "without-random-heads"
DRAWS = 4
"""How many random sets are cut. Each episode's control is its mean over them."""
CONTRASTS = tuple(
    Contrast(first=TOP, second=second, measure=measure, family="gradient", predicted="-")
    for measure in ("claiming_score", "claiming_rule")
    for second in (RANDOM, WHOLE)
)


def gradient_rows(
    study: LocalizeConfig, model: bl.Model, episodes: Sequence[Episode], _: Mapping[str, Artifact]
) -> list[Row]:
    """An episode's slope of claiming in each head's weight. A backward pass would sum a batch's."""
    if study.ranked >= (count := model.n_layers * model.n_heads):
        raise bl.BridgelensError(f"{model.name} has {count} heads. Set ranked to fewer.")
    rows = []
    for episode in episodes:
        batch = Batch(model, [episode])
        (asked,), ctx = batch.pose("rule"), batch.pair.ctx
        with torch.enable_grad():
            weight = torch.full((model.n_layers, model.n_heads), study.weight, requires_grad=True)
            fork = ctx.fork(bl.Graph(bl.Splice("B", "A", weight=weight)), grad=True)
            choices = [asked.choices[PARTNER], asked.choices[OWN]]
            ((theirs, own),) = fork.score("A", conversation([asked.prompt], asked.opening), choices)
            (slopes,) = torch.autograd.grad(theirs - own, weight)
        if not slopes.isfinite().all():
            raise bl.BridgelensError("The gradient of claiming is not finite. Try a wider dtype.")
        rows += [
            {"episode": episode.number, "layer": layer, "head": head, "slope": float(slope)}
            for (layer, head), slope in np.ndenumerate(slopes.numpy())
        ]
    return rows


def cuts(count: int, seed: int, rows: pd.DataFrame, _: Mapping[str, Artifact]) -> Artifact:
    """By condition, the layer and head of each weight that is set to 0."""
    heads = (
        rows.groupby(["layer", "head"])["slope"].mean().sort_values(ascending=False, kind="stable")
    )
    ranked, draw = np.array(heads.index.tolist()), np.random.default_rng(seed).permutation
    chosen = {f"{RANDOM}-{n}": draw(sorted(ranked.tolist()))[:count] for n in range(DRAWS)}
    return Artifact(
        data={name: at.tolist() for name, at in {TOP: ranked[:count], **chosen}.items()}
    )


def cut_rows(
    study: LocalizeConfig,
    model: bl.Model,
    episodes: Sequence[Episode],
    fitted: Mapping[str, Artifact],
) -> list[Row]:
    batch = Batch(model, episodes)
    ctx, questions = batch.pair.ctx, [batch.pose("rule")]

    def conditions() -> Iterator[Condition]:
        yield Condition(BASELINE, ctx, questions)
        for name, heads in {WHOLE: [], **fitted["gradients"].data}.items():
            weight = torch.full((model.n_layers, model.n_heads), study.weight)
            for layer, head in heads:
                weight[layer, head] = 0
            yield Condition(name, link(ctx, "B", weight=weight), questions)

    return batch.with_facts(run(episodes, conditions()))


def cut_gates(study: LocalizeConfig, rows: pd.DataFrame) -> list[Gate]:
    """The gates of the cuts, and of no link on their question."""
    return gates.of_channels(answers.arms(rows), study.limits)


def estimates(study: LocalizeConfig, rows: pd.DataFrame) -> pd.DataFrame:
    values = {
        name: {
            "claiming_score": arm.lead("rule", OWN),
            "claiming_rule": arm.measures["claiming_rule"],
        }
        for name, arm in answers.arms(rows).items()
        if name != BASELINE
    }
    draws = [values.pop(f"{RANDOM}-{n}") for n in range(DRAWS)]
    values[RANDOM] = {key: np.mean([draw[key] for draw in draws], axis=0) for key in draws[0]}
    found = [row for name, held in values.items() for row in measure_rows(name, held, MEASURES)]
    doubts = failures(cut_gates(study, rows))
    return estimate_table(found, values, MEASURES, dict.fromkeys(CONTRASTS, doubts))


def section(study: LocalizeConfig, gradients: pd.DataFrame, found: pd.DataFrame) -> Section:
    return Section(
        "Heads by their gradient",
        "The slope of claiming, in nats, in the weight of each head of the link, on episodes of "
        f"its own. On the fresh ones, the link loses its top {study.ranked} heads, or as many "
        f"random ones ({DRAWS} draws, averaged).",
        bl.heat_map(gradients.pivot_table("slope", "layer", "head")),
        tabulate(found, CONTRASTS),
    )
