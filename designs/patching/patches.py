"""Patching targets from their donors. Each patch reads only the tokens from its place on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import bridgelens as bl

from .episodes import Pair, Tokens, site, tokenise
from .locating import Located
from .reading import ask, opened, states

Changes = list[Float[Tensor, "token width"]]
"""What a patch adds at each token of the place, row by row."""

_NAMES = {"label": ("subspace", "random"), "aside": ("aside", "aside-random")}


@dataclass(frozen=True)
class _Patch:
    name: str
    graph: bl.Graph
    changes: Changes
    draw: int = 0
    separated: Sequence[bool] | None = None
    """Whether the probe scores each donor further toward the donor's class than its target."""


def patch_rows(
    model: bl.Model,
    pairs: Sequence[Pair],
    located: Located,
    *,
    sweep: bool,
    randoms: int,
    seed: int,
) -> list[dict[str, Any]]:
    """One row for each pair, place, layer, patch and question, pair by pair."""
    roles = ["target", "donor", *(["control"] if any(pair.control for pair in pairs) else [])]
    episodes = [getattr(pair, role) for role in roles for pair in pairs]
    if not all(episodes):
        raise bl.BridgelensError("Only some pairs have a control donor. Give all one, or none.")
    flat = tokenise(model, episodes)
    tokens = {role: flat[n * len(pairs) : (n + 1) * len(pairs)] for n, role in enumerate(roles)}
    if unknown := set(flat[0].places) - set(located.chosen):
        raise bl.BridgelensError(
            f"No probe was fitted at the place {min(unknown)!r}. Use {list(located.chosen)}."
        )

    def stops(places: Sequence[str]) -> dict[str, list[int]]:
        return {r: [min(t.places[p][0] for p in places) for t in tokens[r]] for r in roles}

    rows: list[list[dict[str, Any]]] = [[] for _ in pairs]
    root = opened(bl.Context(model), tokens, stops(list(flat[0].places)))
    for place in flat[0].places:
        layers = located.layers if sweep else [located.chosen[place]]
        patcher = _Patcher(
            opened(root, tokens, stops([place]), fed=True), pairs, tokens, place, layers
        )
        for layer in layers:
            chosen = layer == located.chosen[place]
            where = {"place": place, "layer": layer, "chosen": chosen}
            where["best"] = (place, layer) == located.best
            for patch in patcher.patches(located, layer, chosen, randoms if chosen else 1, seed):
                for row, found in patcher.results(patch):
                    rows[row].append(where | found)
    return [row for some in rows for row in some]


class _Patcher:
    """A batch that has been read up to one place, with what its episodes hold and answer."""

    def __init__(
        self,
        ctx: bl.Context,
        pairs: Sequence[Pair],
        tokens: dict[str, list[Tokens]],
        place: str,
        layers: Sequence[int],
    ) -> None:
        self._ctx, self._pairs, self._tokens, self._place = ctx, pairs, tokens, place
        self._scores, self._caches, self._at = {}, {}, {}
        lengths = [len(row.places[place]) for row in tokens["target"]]
        for role, batch in tokens.items():
            at = [row.places[place] for row in batch]
            record = bl.Record(role, *map(site, layers), positions=at)
            found = ask(ctx.fork(bl.Graph(record)), role, batch, cache=True)
            self._scores[role] = [scores for scores, _ in found]
            self._caches[role] = found[0][1]
            # Places are paired from their ends. A shorter donor's first token serves for the rest.
            self._at[role] = [(own[:1] * n + own)[-n:] for own, n in zip(at, lengths, strict=True)]

    def patches(
        self, located: Located, layer: int, chosen: bool, randoms: int, seed: int
    ) -> Iterator[_Patch]:
        """Every patch of a layer. The second variable and the control donor need a chosen one."""
        gaps = self._gaps("donor", layer)
        yield self._from("whole", "donor", layer, None)
        for variable in located.classes if chosen else ["label"]:
            name, control = _NAMES[variable]
            subspace = located.subspace(self._place, layer, variable)
            leads = [
                located.lead(
                    self._place,
                    layer,
                    variable,
                    getattr(pair.donor, variable),
                    getattr(pair.target, variable),
                )
                for pair in self._pairs
            ]
            separated = [bool(g.mean(dim=0) @ w > 0) for g, w in zip(gaps, leads, strict=True)]
            real = self._from(name, "donor", layer, subspace, separated)
            yield real
            for draw in range(randoms):
                changes = [
                    _random(gap, change, len(subspace), [seed, layer, draw, *row.chat])
                    for gap, change, row in zip(
                        gaps, real.changes, self._tokens["target"], strict=True
                    )
                ]
                yield _Patch(control, self._adding(layer, changes), changes, draw)
        if chosen and "control" in self._tokens:
            yield self._from("control", "control", layer, located.subspace(self._place, layer))

    def results(self, patch: _Patch) -> Iterator[tuple[int, dict[str, Any]]]:
        """What each row answers under a patch, beside what it answered before."""
        scored = self._scores["target"]
        if any(change.any() for change in patch.changes):
            scored = ask(self._ctx.fork(patch.graph), "target", self._tokens["target"])
        for number, scores in enumerate(scored):
            unpatched = self._scores["target"][number]
            before, after = unpatched.softmax(dim=-1), scores.softmax(dim=-1)
            donor = self._scores["donor"][number].softmax(dim=-1)
            for row, pair in enumerate(self._pairs):
                theirs = pair.donor.questions[number].answer
                toward = theirs if pair.toward is None else pair.toward[number]
                found = {
                    "group": pair.target.group,
                    "type": pair.target.type,
                    "label": pair.target.label,
                    "question": number,
                    "patch": patch.name,
                    "draw": patch.draw,
                    "before": before[row].tolist(),
                    "after": after[row].tolist(),
                    "mass": unpatched[row].exp().sum().item(),
                    "right": before[row, pair.target.questions[number].answer].item(),
                    "donor_right": donor[row, theirs].item(),
                    "tv": (after[row] - before[row]).abs().sum().item() / 2,
                    "shift": (after[row, toward] - before[row, toward]).item(),
                    "size": patch.changes[row].norm().item(),
                    "separated": float(patch.separated[row]) if patch.separated else np.nan,
                }
                yield row, found

    def _gaps(self, role: str, layer: int) -> Changes:
        """A donor's residual less the target's."""
        theirs, own = (states(self._caches[r], layer, self._at[r]) for r in (role, "target"))
        return [one - other for one, other in zip(theirs, own, strict=True)]

    def _from(
        self,
        name: str,
        role: str,
        layer: int,
        subspace: Float[Tensor, "rank width"] | None,
        separated: Sequence[bool] | None = None,
    ) -> _Patch:
        changes = self._gaps(role, layer)
        if subspace is not None:
            changes = [gap @ subspace.T @ subspace for gap in changes]
            if not len(subspace):
                return _Patch(name, bl.Graph(), changes, separated=separated)
        edge = bl.Patch(
            self._caches[role],
            "target",
            site(layer),
            positions=self._at["target"],
            source_positions=self._at[role],
            subspace=subspace,
        )
        return _Patch(name, bl.Graph(edge), changes, separated=separated)

    def _adding(self, layer: int, changes: Changes) -> bl.Graph:
        """An edge adds one vector to a row, so each of the place's tokens has its own."""
        vectors = torch.nn.utils.rnn.pad_sequence(changes)
        return bl.Graph(
            *(
                bl.Steer(
                    "target", site(layer), v, positions=[at[n : n + 1] for at in self._at["target"]]
                )
                for n, v in enumerate(vectors)
            )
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
