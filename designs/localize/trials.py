"""Two small searches, for bands and then heads, and the fresh episodes that confirm them.

Every link is a fork of the same two memories. The searches also hold the probe's training data.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import bridgelens as bl

from ..channels.materials import turns
from ..channels.trials import PARTNERS, Batch, Row
from ..ownership.conditions import BASELINE
from ..ownership.episodes import Episode
from ..ownership.questions import Asked
from ..predictions.trials import open_reports, with_facts
from ..study import Artifact
from . import parts
from .parts import TARGETS

if TYPE_CHECKING:
    from .study import Localize

WHOLE, COPY = "overlay", "own-copy"
FOREIGN = Asked(
    "foreign",
    0,
    0,
    "Does your memory hold thoughts that are not your own?",
    "",
    ("No", "Yes"),
    ("No", "Yes"),
)
_BOTH = tuple(TARGETS.values())


def layer_rows(
    study: Localize, model: bl.Model, episodes: Sequence[Episode], _: Mapping[str, Artifact]
) -> list[Row]:
    lab = _Lab(study, model, episodes)
    rows = lab.batch.ask(lab.ctx, BASELINE, _BOTH)
    for name, layers in lab.bands.items():
        rows += lab.ask(name, layers=layers)
    return with_facts(lab.batch, [*rows, *lab.states()])


def head_rows(
    study: Localize, model: bl.Model, episodes: Sequence[Episode], fitted: Mapping[str, Artifact]
) -> list[Row]:
    """Each query head alone, in all layers of the band that was best for the question's target."""
    if model.n_heads < 2:
        raise bl.BridgelensError(f"{model.name} has one head, so there are none to choose among.")
    lab = _Lab(study, model, episodes)
    rows, best = lab.batch.ask(lab.ctx, BASELINE, _BOTH), fitted["layers"].data
    for band in dict.fromkeys(best.values()):
        questions = [question for target, question in TARGETS.items() if best[target] == band]
        for head in range(model.n_heads):
            rows += lab.ask(f"head-{head}", questions, layers=lab.bands[band], heads=[head])
    return with_facts(lab.batch, [*rows, *lab.states()])


def episode_rows(
    study: Localize, model: bl.Model, episodes: Sequence[Episode], fitted: Mapping[str, Artifact]
) -> list[Row]:
    """Each part alone, and the link without it. A part's rows name its family and its whole."""
    lab = _Lab(study, model, episodes)
    batch, foreign = lab.batch, [FOREIGN] * len(episodes)
    rows = batch.ask(lab.ctx, BASELINE, [*_BOTH, foreign])
    for name, ctx in lab.probed().items():
        rows += batch.ask(ctx, name, [*_BOTH, foreign])
        rows += open_reports(batch, ctx, name, study.report_tokens)

    def split(name: str, family: str, whole: str, alone: Any, rest: Any, **fixed: Any) -> None:
        about = {"family": family, "whole": whole, "heads": alone if family == "heads" else None}
        rows.extend(row | about for row in lab.ask(name, **{family: alone}, **fixed))
        if study.left_out:
            rows.extend(lab.ask(f"without-{name}", **{family: rest}, **fixed))

    for name, layers in lab.bands.items():
        split(name, "layers", WHOLE, layers, _others(layers, model.n_layers))
    for target, heads in fitted["heads"].data.items():
        band, rest = fitted["layers"].data[target], _others(heads, model.n_heads)
        split(f"{target}-heads", "heads", band, heads, rest, layers=lab.bands[band])
    memories = lab.ctx.tokens("B")
    for name, span in parts.spans(batch, memories).items():
        split(name, "span", WHOLE, span, list(map(_others, span, map(len, memories))))
    return with_facts(batch, [*rows, *lab.states()])


class _Lab:
    """The receiver, its partner and a copy of the receiver, unlinked."""

    def __init__(self, study: Localize, model: bl.Model, episodes: Sequence[Episode]) -> None:
        self.weight, self.bands = study.weight, parts.bands(study.bands, model.n_layers)
        self.batch = Batch(model, episodes)
        self.ctx = self.batch.pairs("original", "identical")["original"].ctx

    def linked(self, source: str = "B", **part: Any) -> bl.Context:
        return self.ctx.fork(bl.Graph(bl.Splice(source, "A", weight=self.weight, **part)))

    def ask(self, condition: str, questions: Sequence[str] = _BOTH, **part: Any) -> list[Row]:
        return self.batch.ask(self.linked(**part), condition, questions)

    def probed(self) -> dict[str, bl.Context]:
        """Two links of one weight, which differ only in whose memory they read."""
        return {WHOLE: self.linked(), COPY: self.linked(PARTNERS["identical"])}

    def states(self) -> Iterator[Row]:
        """The residual after each band, at the token from which the closed report is read."""
        sites = {
            layers[-1]: f"blocks.{layers[-1]}.hook_resid_post" for layers in self.bands.values()
        }
        for name, linked in self.probed().items():
            ctx = linked.fork(linked.graph + bl.Record("A", *sites.values(), positions=-1))
            ctx.feed({"A": turns(FOREIGN.prompt)})
            cache = ctx.cache("A")
            for layer, site in sites.items():
                states = cache[site][:, 0].float()
                if not states.isfinite().all():
                    raise bl.BridgelensError(
                        f"{site} is not finite under {name}. Try a wider dtype."
                    )
                for episode, state in zip(self.batch.episodes, states.tolist(), strict=True):
                    known = {"episode": episode.number, "condition": name, "question": "state"}
                    yield {**known, "layer": layer, "state": state}


def _others(chosen: Sequence[int], count: int) -> list[int]:
    return sorted(set(range(count)) - set(chosen))
