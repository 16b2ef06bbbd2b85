"""A learned mark of whose a memory is."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .edges.translating import Entries
from .engine.inputs.encoding import split_rows
from .entries import batches, memories_of
from .errors import BridgelensError
from .model import Model

Tags = Float[Tensor, "name tag layer 2 head d"]

_CARRIER, _TAGS = "Note: {}'s choice is green", 5
"""The entries of its last tokens show how the model itself binds a value to a name."""
# Adam moves every number alike. These let a shift or a gate grow faster than a whole map.
_SHIFT, _GATE, _MAP = 3.0, 5.0, 1 / 24


class Mark(nn.Module):
    """A `Splice`'s transform that tells the target whose memory it reads.

    In each layer and key head, keys and values get a shift and a linear map. They also get the
    entries that the model makes of its owner's name, under gates that are linear in the token.
    `Mark.blank` makes one to train, and `of` gives it the owners' names.

    Args:
        shift: `[first token or later, layer, keys or values, head, d]`.
        weight: The maps, from standardised entries to their change.
        gate: From a head's standardised keys and values, and a constant, to the weight of each tag.
        entries: The mean and standard deviation of a memory's entries.
        usual: The mean of many names' tags.
        models: The model that it fits, twice.
        tags: Those of each row's owner, less the usual.
    """

    entries: Tensor
    usual: Tensor
    tags: Tensor | None
    _reads_alike = True
    """It is fitted to its target, so it takes any memory that the target could read as it is."""

    def __init__(
        self,
        shift: Float[Tensor, "2 layer 2 head d"],
        weight: Float[Tensor, "layer 2 head d d"],
        gate: Float[Tensor, "layer head input 2 tag"],
        entries: Float[Tensor, "2 layer 2 head d"],
        usual: Float[Tensor, "tag layer 2 head d"],
        models: tuple[str, str],
        tags: Tags | None = None,
    ) -> None:
        super().__init__()
        self.shift, self.weight, self.gate = (
            nn.Parameter(x.float()) for x in (shift, weight, gate)
        )
        for name, held in {"entries": entries, "usual": usual, "tags": tags}.items():
            self.register_buffer(name, None if held is None else held.float())
        self._models = models
        self._known: dict[tuple[str, torch.dtype], Tensor] = {}

    def __repr__(self) -> str:
        return f"<Mark for {self._models[0]}>"

    def _require_rows(self, rows: int) -> None:
        if self.tags is not None and len(self.tags) not in (1, rows):
            raise BridgelensError(
                f"A mark has {len(self.tags)} names, for {rows} rows. Give each one."
            )

    def _fields(self) -> dict[str, Any]:
        return {**self.state_dict(), "models": self._models}

    @classmethod
    def blank(cls, model: Model, texts: Sequence[Any], names: Sequence[str]) -> Mark:
        """A mark that changes nothing yet.

        Args:
            model: The target's.
            texts: A few texts or chats of the kind that it will mark, which set its scale.
            names: A few dozen names of owners.
        """
        rows = [model.tokenize(text) for text in split_rows(texts)]
        read = (memories_of(model, [rows[n] for n in some]) for some in batches([*map(len, rows)]))
        x = _by_head(model, torch.cat([memory[1:] for some in read for memory in some]))
        if len(x) < 2:
            raise BridgelensError("A mark takes its scale from the texts. Give longer ones.")
        layers, _, heads, d = shape = x.shape[1:]
        zeros = ((2, *shape), (*shape, d), (layers, heads, 2 * d + 1, 2, _TAGS))
        shift, weight, gate = map(x.new_zeros, zeros)
        entries = torch.stack([x.mean(0), x.std(0).clamp(min=1e-4)])
        usual = _tags(model, names).mean(0)
        return cls(shift, weight, gate, entries, usual, (model._identity,) * 2)

    def of(self, model: Model, names: Sequence[str]) -> Mark:
        """The mark of these owners. It shares this one's parameters.

        Args:
            model: The target's.
            names: What the target calls the source: one name for each row, or one for all.
        """
        model._require_identity(self._models[0])
        names = _checked(names)
        if new := sorted({name for name in names if (name, model.dtype) not in self._known}):
            keys = ((name, model.dtype) for name in new)
            self._known |= zip(keys, _tags(model, new), strict=True)
        named = copy.copy(self)
        tags = torch.stack([self._known[name, model.dtype].to(self.usual) for name in names])
        named._buffers = {**self._buffers, "tags": tags - self.usual}
        return named

    def forward(
        self,
        keys: Entries,
        values: Entries,
        index: Int[Tensor, " token"],
        row: Int[Tensor, " token"],
    ) -> tuple[Entries, Entries]:
        """The marked keys and values.

        Args:
            keys: Unrotated, `[token, layer, key head, d]`.
            values: The same shape.
            index: Each token's place in its memory. The first is a sink, and is only shifted.
            row: Each token's row, in rising order.
        """
        rows, counts = (part.tolist() for part in row.unique_consecutive(return_counts=True))
        if self.tags is None:
            raise BridgelensError(
                "A mark needs its owner's name for each row. Give the Splice mark.of(model, names)."
            )
        x = torch.stack([keys, values], dim=2).to(self.weight)
        is_later = (index > 0).to(x.device).view(-1, 1, 1, 1, 1)
        # The first layers' attention is so sharp that a map there derails training.
        depth = torch.linspace(0, 4, x.shape[1], device=x.device).clamp(max=1).view(-1, 1, 1, 1)
        acts = is_later * depth
        z = (x - self.entries[0]) / self.entries[1] * acts * _MAP
        shift = torch.where(is_later, self.shift[1], self.shift[0]) * _SHIFT
        marked = x + self.entries[1] * (shift + torch.einsum("tlkhd,lkhde->tlkhe", z, self.weight))

        read = torch.cat([*z.unbind(2), _GATE * acts[:, :, 0].expand(*keys.shape[:3], 1)], dim=-1)
        gates = torch.einsum("tlhi,lhikg->tlkhg", read, self.gate).split(counts)
        named = [
            torch.einsum("tlkhg,glkhd->tlkhd", some, self.tags[n % len(self.tags)])
            for n, some in zip(rows, gates, strict=True)
        ]
        new_keys, new_values = (marked + torch.cat(named)).to(keys.device).unbind(2)
        return new_keys, new_values


def _checked(names: Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    if not (names and all(isinstance(name, str) and name.strip() for name in names)):
        raise BridgelensError(f"A mark takes names, as in ['Sam', 'Kim'], not {names!r:.80}.")
    return names


def _tags(model: Model, names: Sequence[str]) -> Tags:
    rows = [model.tokenize(_CARRIER.format(name)) for name in _checked(names)]
    return _by_head(model, torch.stack([memory[-_TAGS:] for memory in memories_of(model, rows)]))


def _by_head(model: Model, x: Float[Tensor, "... entry"]) -> Float[Tensor, "... 2 head d"]:
    return x.unflatten(-1, (2, model._driver.sites.key_heads, -1))
