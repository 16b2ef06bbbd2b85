"""Which token a KV cache's entry was made of, and how another model would embed it."""

from __future__ import annotations

from contextlib import suppress

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..model import Model
from ..models.backend import Callbacks, Scoring, Tokens
from ..models.restoring import restoring

_BATCH = 256  # Tokens at a time, each of which is compared with a whole vocabulary.
_VALUES = "blocks.0.attn.hook_v"
_POSITION = 16  # Where embeddings hold the position, a usual one.


class _Heard(Exception):
    """Ends a pass early."""


class _FirstLayer(Callbacks):
    def __init__(self, ids: Int[Tensor, " token"], position: int) -> None:
        self.ids, self.reads = ids[:, None], ids[:0]
        self.positions = torch.full_like(self.ids, position)

    def site(self, name: str, x: Tokens, phase: str = "") -> Tokens:
        if name == _VALUES:
            self.values = x.flatten(1).float()
            raise _Heard
        return x

    def attend(
        self, layer: int, q: Tokens, k: Tokens, v: Tokens, scoring: Scoring, window: int | None
    ) -> Tokens:
        return self.site(_VALUES, v)


@restoring
def first_values(model: Model) -> Float[Tensor, "vocab value"]:
    """Each token's values in layer 0, where no context is mixed in yet."""
    model._backend.sites.common_layer()
    ids = torch.arange(model._vocabulary, device=model.device)
    listeners = [_FirstLayer(some, min(_POSITION, model._limit - 1)) for some in ids.split(4096)]
    model._attach()
    for listener in listeners:
        with suppress(_Heard):
            model._backend.run(listener)
    return torch.cat([listener.values for listener in listeners])


def differ(one: Model, other: Model) -> bool:
    """Whether they are known to number their tokens differently."""
    a, b = one.tokenizer, other.tokenizer
    return None not in (a, b) and a.get_vocab() != b.get_vocab()


def embed_tokens(source: Model, target: Model) -> Float[Tensor, "source_vocab width"]:
    """For each of the source's tokens, the normalised embedding of the target's that ends it."""
    ids, table = [*range(source._vocabulary)], target.embeddings.float()
    if differ(source, target):
        spelt = len(source.tokenizer)
        texts = (source.text.decode([n]) if n < spelt else "" for n in ids)
        ids = [[len(table), *target.text.continuation_ids(text)][-1] for text in texts]
    table = torch.nn.functional.pad(
        torch.nn.functional.rms_norm(table, table.shape[1:]), (0, 0, 0, 1)
    )
    return table[torch.tensor(ids).clamp(max=len(table) - 1)]  # The last row stands for no token.


def nearest(
    values: Float[Tensor, "token value"], known: Float[Tensor, "vocab value"]
) -> Int[Tensor, " token"]:
    return torch.cat([torch.cdist(some, known).argmin(1) for some in values.detach().split(_BATCH)])
