"""Patching targets from their donors. Each patch reads only the tokens from its place on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from pandas import DataFrame
from torch import Tensor

import bridgelens as bl

from .episodes import PatchPair, Tokens, site, tokenise
from .locating import Located, choose
from .procedure import Procedure
from .reading import Reply, Site, ask, log_odds, read_to, right_log_odds, states

Changes = list[Float[Tensor, "token width"]]
"""What a patch adds at each token of the place, row by row."""
Rows = list[dict[str, Any]]

_AS_GOOD = 0.05  # Validation cannot rank sites that lie this near the most accurate one.
_NAMES = {"label": ("subspace", "random"), "aside": ("aside", "aside-random")}
_ROWS_AT_ONCE = 256  # Patches share passes up to so many rows, which bounds the memory used.


@dataclass(frozen=True)
class _Patch:
    name: str
    layer: int
    changes: Changes
    draw: int = 0
    separated: Sequence[bool] | None = None
    """Whether the probe scores each donor further toward the donor's class than its target."""


def patch_rows(
    procedure: Procedure,
    model: bl.Model,
    pairs: Sequence[PatchPair],
    located: Located,
    every_layer: bool = True,
) -> Rows:
    """One row for each pair, place, layer, patch and question, pair by pair.

    Without `every_layer`, only each place's chosen layer is patched.
    """
    rows: list[Rows] = [[] for _ in pairs]
    for patcher in _patchers(model, pairs, dict.fromkeys(pairs[0].target.places, located.layers)):
        place, patches = patcher.place, []
        if place not in located.chosen:
            raise bl.BridgelensError(
                f"No probe was fitted at the place {place!r}. Use {list(located.chosen)}."
            )
        for layer in located.layers if every_layer else [located.chosen[place]]:
            chosen = layer == located.chosen[place]
            patches.append(patcher.whole(layer))
            patches += [patcher.whole(layer, "control")] if chosen and pairs[0].control else []
            randoms = procedure.randoms if chosen else 1
            patches += patcher.along_probe(located, layer, chosen, randoms, procedure.seed)
        plain, *replies = patcher.replies(patches)
        for patch, patched in zip(patches, replies, strict=True):
            chosen = patch.layer == located.chosen[place]
            marks = {"place": place, "chosen": chosen, "best": (place, patch.layer) == located.best}
            for row, found in patcher.compare(patch, plain, patched):
                rows[row].append(marks | found)
    return [row for some in rows for row in some]


@dataclass(frozen=True)
class Shifts:
    """What patches do to the log-odds of the answer that each pair's patch should favour."""

    before: Float[np.ndarray, " pair"]
    by_patch: Mapping[tuple[str, Site], Float[np.ndarray, " pair"]]
    """For "subspace", "random", "whole" and "whole-control". Random subspaces are averaged."""
    separated: Mapping[Site, Sequence[bool]]


def shifts(
    model: bl.Model,
    pairs: Sequence[PatchPair],
    located: Located,
    sites: Sequence[Site],
    randoms: int = 0,
    seed: int = 0,
    whole: Literal["donor", "control"] | None = None,
) -> Shifts:
    """Patches the probed subspace at each site, random ones too, and perhaps a whole residual."""
    layers = {place: [layer for at, layer in sites if at == place] for place, _ in sites}
    toward = [pair.toward or [q.answer for q in pair.donor.questions] for pair in pairs]

    moved: dict[tuple[str, Site], list[np.ndarray]] = {}
    separated = {}
    for patcher in _patchers(model, pairs, layers):
        here = layers[patcher.place]
        patches = [
            p for layer in here for p in patcher.along_probe(located, layer, False, randoms, seed)
        ]
        patches += [patcher.whole(layer, whole) for layer in here] if whole else []
        before, *after = (reply.log_odds(toward) for reply in patcher.replies(patches))
        for patch, patched in zip(patches, after, strict=True):
            moved.setdefault((patch.name, (patcher.place, patch.layer)), []).append(
                patched - before
            )
            if patch.separated:
                separated[patcher.place, patch.layer] = patch.separated
    return Shifts(before, {key: np.mean(some, axis=0) for key, some in moved.items()}, separated)


def gaps(model: bl.Model, pairs: Sequence[PatchPair], before: np.ndarray) -> np.ndarray:
    """How far a complete patch would move the log-odds, which is right for a case's mean."""
    if references := [pair.reference for pair in pairs if pair.reference]:
        return right_log_odds(model, references) - before
    return -2 * before  # Each donor is the other pair's target, with the two answers swapped.


def site_merits(
    model: bl.Model, tried: Sequence[PatchPair], smallest: float, rows: Rows
) -> list[tuple[bool, bool, float]]:
    """Sites that matter go first, then the most accurate, then those where the patch does most.

    The pairs that are `tried` need a control donor and a reference. A site matters if its subspace,
    or the control donor's whole residual, closes `smallest` of their log-odds gap.

    It also notes each site's two shifts in its row.
    """
    sites = [(row["place"], row["layer"]) for row in rows]
    located = Located(choose(DataFrame(rows)))
    found = shifts(model, tried, located, sites, whole="control")
    least = smallest * gaps(model, tried, found.before).mean()
    for row, at in zip(rows, sites, strict=True):
        row["validation_shift"] = float(found.by_patch["subspace", at].mean())
        row["validation_whole"] = float(found.by_patch["whole-control", at].mean())
    matters = [max(row["validation_whole"], row["validation_shift"]) >= least for row in rows]
    accuracies = [row["validation_accuracy"] for row in rows]
    top = max(compress(accuracies, matters), default=max(accuracies))
    return [
        (matter, accuracy >= top - _AS_GOOD, round(row["validation_shift"], 3))
        for row, matter, accuracy in zip(rows, matters, accuracies, strict=True)
    ]


def _patchers(
    model: bl.Model, pairs: Sequence[PatchPair], layers: Mapping[str, Sequence[int]]
) -> Iterator[_Patcher]:
    """One for each place in `layers`, which can patch at that place's layers."""
    roles = ["target", "donor", *(["control"] if any(pair.control for pair in pairs) else [])]
    episodes = [getattr(pair, role) for role in roles for pair in pairs]
    if not all(episodes):
        raise bl.BridgelensError("Only some pairs have a control donor. Give all one, or none.")
    flat = tokenise(model, episodes)
    tokens = {role: flat[n * len(pairs) : (n + 1) * len(pairs)] for n, role in enumerate(roles)}

    def stops(places: Sequence[str]) -> dict[str, list[int]]:
        return {r: [min(t.places[p][0] for p in places) for t in tokens[r]] for r in roles}

    root = read_to(bl.Context(model), tokens, stops(list(layers)))
    for place, some in layers.items():
        yield _Patcher(read_to(root, tokens, stops([place]), fed=True), pairs, tokens, place, some)


class _Patcher:
    """A batch that has been read up to one place, with what its episodes hold there."""

    def __init__(
        self,
        ctx: bl.Context,
        pairs: Sequence[PatchPair],
        tokens: dict[str, list[Tokens]],
        place: str,
        layers: Sequence[int],
    ) -> None:
        self._ctx, self._pairs, self._targets, self.place = ctx, pairs, tokens["target"], place
        at = {role: [row.places[place] for row in batch] for role, batch in tokens.items()}
        records = (bl.Record(role, *map(site, layers), positions=at[role]) for role in at)
        ends = {role: [own[-1] + 1 for own in at[role]] for role in at}
        read = read_to(ctx.fork(bl.Graph(*records)), tokens, ends, fed=True)
        self._caches = {role: read.cache(role) for role in at}
        # Places are paired from their ends. A shorter donor's first token serves for the rest.
        lengths = list(map(len, at["target"]))
        self._at = {
            role: [(own[:1] * n + own)[-n:] for own, n in zip(at[role], lengths, strict=True)]
            for role in at
        }

    def whole(self, layer: int, role: str = "donor") -> _Patch:
        name = "whole" if role == "donor" else f"whole-{role}"
        return _Patch(name, layer, self._gaps(role, layer))

    def along_probe(
        self, located: Located, layer: int, further: bool, randoms: int, seed: int
    ) -> Iterator[_Patch]:
        """A layer's subspace and random ones. `further` adds the aside and the control donor."""
        gaps = self._gaps("donor", layer)
        for variable in located.classes if further else ["label"]:
            name, control = _NAMES[variable]
            subspace = located.subspace(self.place, layer, variable)
            classes = ([getattr(e, variable) for e in (p.donor, p.target)] for p in self._pairs)
            leads = [located.lead(self.place, layer, variable, *two) for two in classes]
            separated = [bool(g.mean(dim=0) @ w > 0) for g, w in zip(gaps, leads, strict=True)]
            real = [gap @ subspace.T @ subspace for gap in gaps]
            yield _Patch(name, layer, real, separated=separated)
            for draw in range(randoms):
                changes = [
                    _random(gap, change, len(subspace), [seed, layer, draw, *row.chat])
                    for gap, change, row in zip(gaps, real, self._targets, strict=True)
                ]
                yield _Patch(control, layer, changes, draw)
        if further and "control" in self._at:
            subspace = located.subspace(self.place, layer)
            changes = [gap @ subspace.T @ subspace for gap in self._gaps("control", layer)]
            yield _Patch("control", layer, changes)

    def replies(self, patches: Sequence[_Patch]) -> list[Reply]:
        """The answers with no patch, and then with each."""
        acting = [n for n, p in enumerate(patches) if any(change.any() for change in p.changes)]
        graphs = [bl.Graph(), *(self._graph(patches[n]) for n in acting)]
        step, replies = max(1, _ROWS_AT_ONCE // len(self._pairs)), []
        for start in range(0, len(graphs), step):
            forks = [self._ctx.fork(graph) for graph in graphs[start : start + step]]
            replies += ask(forks, "target", self._targets)
        patched = dict(zip(acting, replies[1:], strict=True))
        return [replies[0], *(patched.get(n, replies[0]) for n in range(len(patches)))]

    def compare(
        self, patch: _Patch, plain: Reply, patched: Reply
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """What each row answers under a patch, beside what it answered before."""
        for number, (unpatched, scores) in enumerate(
            zip(plain.scores, patched.scores, strict=True)
        ):
            before, after = unpatched.softmax(dim=-1), scores.softmax(dim=-1)
            for row, pair in enumerate(self._pairs):
                theirs = pair.donor.questions[number].answer
                toward = theirs if pair.toward is None else pair.toward[number]
                odds = [log_odds([some[row]], [toward]) for some in (unpatched, scores)]
                found = {
                    "layer": patch.layer,
                    "group": pair.target.group,
                    "clusters": list(pair.target.clusters),
                    "type": pair.target.type,
                    "label": pair.target.label,
                    "question": number,
                    "patch": patch.name,
                    "draw": patch.draw,
                    "before": before[row].tolist(),
                    "after": after[row].tolist(),
                    "mass": unpatched[row].exp().sum().item(),
                    "right": before[row, pair.target.questions[number].answer].item(),
                    "tv": (after[row] - before[row]).abs().sum().item() / 2,
                    "shift": (after[row, toward] - before[row, toward]).item(),
                    "log_odds": odds[0],
                    "log_odds_shift": odds[1] - odds[0],
                    "size": patch.changes[row].norm().item(),
                    "separated": float(patch.separated[row]) if patch.separated else np.nan,
                }
                if plain.thoughts and patched.thoughts:
                    texts, closed = zip(plain.thoughts[row], patched.thoughts[row], strict=True)
                    found["thought"], found["patched_thought"] = texts
                    found["finished"] = all(closed)
                yield row, found

    def _gaps(self, role: str, layer: int) -> Changes:
        """A donor's residual less the target's."""
        theirs, own = (states(self._caches[r], layer, self._at[r]) for r in (role, "target"))
        return [one - other for one, other in zip(theirs, own, strict=True)]

    def _graph(self, patch: _Patch) -> bl.Graph:
        vectors = torch.nn.utils.rnn.pad_sequence(patch.changes, batch_first=True)
        return bl.Graph(
            bl.Steer("target", site(patch.layer), vectors, positions=self._at["target"])
        )


def _random(
    gap: Float[Tensor, "token width"],
    real: Float[Tensor, "token width"],
    rank: int,
    seed: list[int],
) -> Float[Tensor, "token width"]:
    """The gap's part in a random subspace, scaled at each token to the size of the real change."""
    drawn = np.random.default_rng(seed).standard_normal((gap.shape[1], rank), dtype=np.float32)
    basis = torch.linalg.qr(torch.from_numpy(drawn)).Q
    direction = torch.nn.functional.normalize(gap @ basis @ basis.T, dim=-1)
    return direction * real.norm(dim=-1, keepdim=True)
