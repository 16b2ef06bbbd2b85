"""A model's queries as its keys meet them, which is what tells how a key should be moved."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ..engine.passes import kernel
from ..errors import BridgelensError
from ..model import Model
from ..models.backend import Callbacks, Scoring, Tokens
from ..models.native import NativeBackend
from ..models.restoring import restoring

Queries = Float[Tensor, "token layer head d"]

_CALLS = ("What is {}", "Reply:\n{}")
"""A name is spelt one way after a space, and another at the start of a line."""
_DISTANCES = range(16, 256)  # From a question to the KV cache that it asks about.


class _Listening(Callbacks):
    """A plain pass over rows that are padded on the right. No site has a query after its norm."""

    def __init__(self, model: Model, rows: Sequence[list[int]]) -> None:
        ids = nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)
        self.ids = ids.to(model.device)
        self.positions = torch.arange(ids.shape[1], device=model.device).expand_as(ids)
        self.reads = self.positions[0, :1]
        self.heard: list[Float[Tensor, "rows head position d"]] = []

    def site(self, name: str, x: Tokens, phase: str = "") -> Tokens:
        return x

    def attend(
        self, layer: int, q: Tokens, k: Tokens, v: Tokens, scoring: Scoring, window: int | None
    ) -> Tokens:
        q, k, v = (x.unflatten(0, self.ids.shape).transpose(1, 2) for x in (q, k, v))
        self.heard.append(q.to(self.ids.device, torch.float32) * scoring.scale)
        distance = (self.positions[:, None, :, None] - self.positions[:, None, None]).to(q.device)
        sees = (distance >= 0) & (distance < (window or distance.shape[-1]))
        reading = kernel.KeyBlocks([k], [v], torch.where(sees, 0.0, -torch.inf))
        return kernel.attend(q, reading, scoring)[0].transpose(1, 2).flatten(0, 1)


@restoring
def queries_of(model: Model, rows: Sequence[list[int]]) -> list[Queries]:
    """Unrotated and scaled, so that the product with a key at the same position is its score."""
    if not isinstance(model._backend, NativeBackend):
        raise BridgelensError("A bridge keeps its queries to itself. Load the model by its name.")
    model._backend.sites.common_layer()
    seen = _Listening(model, rows)
    model._attach()
    model._backend.run(seen)
    unrotated = model._rotation.rotate(seen.heard, -seen.positions)
    queries = torch.stack(unrotated).permute(1, 3, 0, 2, 4)
    return [some[: len(ids)] for some, ids in zip(queries, rows, strict=True)]


def fit_whitening(
    model: Model, rows: list[list[int]]
) -> tuple[Float[Tensor, "layer head d d"], Float[Tensor, "layer head d"]]:
    """What makes a key head's queries alike in all directions, and their whitened mean.

    They are turned as for keys at many distances, so what depends on distance counts as noise. A
    step in any direction then moves the scores as far, which makes training many times quicker.
    """
    generator, sums = torch.Generator().manual_seed(0), []
    for ids in rows:
        queries = queries_of(model, [ids])[0][1:]
        by = torch.randint(_DISTANCES.start, _DISTANCES.stop, (len(queries),), generator=generator)
        q = _by_key_head(model, _rotate(model, queries, by)).permute(1, 2, 0, 3, 4).flatten(2, 3)
        q = nn.functional.pad(q, (0, 1), value=1).cpu().double()
        sums.append(q.mT @ q)
    total = torch.stack(sums).sum(0)
    moments = total / total[..., -1:, -1:]
    variances, axes = torch.linalg.eigh(moments[..., :-1, :-1])
    floor = 0.01 * variances.median(-1, keepdim=True).values + 1e-6 * variances[..., -1:]
    whiten = axes * (variances + floor).rsqrt()[..., None, :] @ axes.mT
    mean = torch.einsum("lhd,lhde->lhe", moments[..., -1, :-1], whiten)
    return whiten.to(model.device, torch.float32), mean.to(model.device, torch.float32)


def at_names(
    model: Model, names: Sequence[str], whiten: Float[Tensor, "layer head d d"]
) -> Float[Tensor, "name layer head tag d"]:
    """Each query head's whitened query at a name's last token, as a distant key meets it."""
    rows = [model.tokenize(call.format(name)) for name in names for call in _CALLS]
    last = torch.stack([queries[-1] for queries in queries_of(model, rows)])
    far = _DISTANCES[len(_DISTANCES) // 3 :: 5]
    mean = sum(_rotate(model, last, torch.full((len(last),), by)) for by in far) / len(far)
    q = _by_key_head(model, torch.as_tensor(mean)).unflatten(0, (len(names), -1))
    return torch.einsum("nclhgd,lhde->nlhcge", q.to(whiten), whiten).flatten(3, 4)


def _rotate(model: Model, queries: Queries, by: Int[Tensor, " token"]) -> Queries:
    layers = queries.permute(1, 2, 0, 3)[:, None].unbind()
    return torch.cat(model._rotation.rotate(layers, by[None])).permute(2, 0, 1, 3)


def _by_key_head(model: Model, queries: Queries) -> Float[Tensor, "token layer key_head group d"]:
    return queries.unflatten(2, (model._backend.sites.common_layer().key_heads, -1))
