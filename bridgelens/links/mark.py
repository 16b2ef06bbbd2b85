"""A learned mark of whose a KV cache is."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from ..edges.translating import Entries
from ..engine.inputs.encoding import split_rows
from ..errors import BridgelensError, integer
from ..model import Model
from ..specs.transforms import steps
from . import assigned
from .queries import at_names, fit_whitening

SEATS = 3
_QUERIED = 12  # Texts whose queries are read.
# Adam moves every number alike, so each kind of parameter has its unit.
_KEY, _VALUE, _SEAT, _CODE, _NAME, _LEVEL = 0.25, 0.35, 0.5, 3.0, 4.0, 2.0
_HIDDEN, _QUIET = -6.0, -2.0  # What is first added to the scores of a nameplate, and of the rest.


class Mark(nn.Module):
    """A `Splice`'s transform that tells the target whose KV cache it reads.

    Two readouts tell the values that a text gives its owner from those that it gives others, and
    each kind of token gets its own shift. In the early layers the first token becomes a nameplate:
    the owner's name attends to it, and fetches the code of a seat. In the later ones, the owner's
    values answer to that code. `Mark.blank` makes one to train, and `of` gives it its owners.

    Args:
        shift: For all tokens after the first, for the owner's values and for other people's.
        level: What a score gains on average on the first token, and then on those three kinds.
        seats: Each seat's keys for the owner's values, and its code in the nameplate's values.
        gain: The weight of each tag in the nameplate's keys.
        readout: From keys to whether a token is a value, and to whether that is the owner's.
        bias: Of those two.
        whiten: From a direction among whitened queries to the key that scores it.
        scale: The standard deviation of a KV cache's values.
        usual: The mean of many names' whitened queries, then that of all queries.
        models: The model that it fits, twice.
        tags: For each row's owner, the directions that tell that name from others.
        seat: Theirs.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> tiny = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=16))  # It is untrained.
        >>> small = bl.load(tiny, tokenizer=model.tokenizer)
        >>> texts = ["I like chess, and Kim likes golf."]
        >>> mark = bl.Mark.blank(small, texts, [["chess"]], [["golf"]], ["Sam", "Kim"])
        >>> edge = bl.Splice("B", "A", transform=mark.of(small, "Sam"))  # Then use bl.train.
    """

    readout: Tensor
    bias: Tensor
    whiten: Tensor
    scale: Tensor
    usual: Tensor
    tags: Tensor | None
    _reads_alike = True
    """It is fitted to its target, so it takes any KV cache that the target could read as it is."""

    def __init__(
        self,
        shift: Float[Tensor, "3 2 layer head d"],
        level: Float[Tensor, "4 layer head"],
        seats: Float[Tensor, "seat 2 layer head d"],
        gain: Float[Tensor, "layer head tag"],
        readout: Float[Tensor, "2 layer head d"],
        bias: Float[Tensor, " 2"],
        whiten: Float[Tensor, "layer head d d"],
        scale: Float[Tensor, "layer head d"],
        usual: Float[Tensor, "layer head tag+1 d"],
        models: tuple[str, str],
        tags: Float[Tensor, "name layer head tag d"] | None = None,
        seat: int = 0,
    ) -> None:
        super().__init__()
        trained = (nn.Parameter(x.float()) for x in (shift, level, seats, gain))
        self.shift, self.level, self.seats, self.gain = trained
        fitted = {"readout": readout, "bias": bias, "whiten": whiten, "scale": scale}
        for name, held in (fitted | {"usual": usual, "tags": tags}).items():
            self.register_buffer(name, None if held is None else held.float())
        self.trained_for, self._seat = models, seat
        self._known: dict[tuple[str, torch.dtype], Tensor] = {}

    def __repr__(self) -> str:
        return f"<Mark for {self.trained_for[0]}>"

    def _require_rows(self, rows: int) -> None:
        if self.tags is not None and len(self.tags) not in (1, rows):
            raise BridgelensError(
                f"A mark has {len(self.tags)} names, for {rows} rows. Give each one."
            )

    def _fields(self) -> dict[str, Any]:
        return {**self.state_dict(), "models": self.trained_for, "seat": self._seat}

    @classmethod
    def blank(
        cls,
        model: Model,
        texts: Sequence[Any],
        own: Sequence[Sequence[str]],
        others: Sequence[Sequence[str]],
        names: Sequence[str],
    ) -> Mark:
        """A mark whose readouts and scales are fitted, and whose shifts are still to be trained.

        Args:
            model: The target's.
            texts: About a hundred texts or chats of the kind that it will mark.
            own: For each text, the values that it gives its owner, such as `["chess"]`.
            others: Those that it gives other people.
            names: A few dozen names of owners.
        """
        rows = [model.tokenize(text) for text in split_rows(texts)]
        names = _check_names(names)
        whiten, query = fit_whitening(model, rows[:_QUERIED])
        readout, bias, scale = assigned.fit_readouts(model, rows, own, others)
        each = at_names(model, names, whiten)
        called = each.mean(0)

        shift, seats = (scale.new_zeros(count, 2, *scale.shape) for count in (3, SEATS))
        # Codes that began alike would have no gradient.
        codes = torch.randn(seats[:, 1].shape, generator=torch.Generator().manual_seed(0))
        seats[:, 1] = 0.3 * codes
        level = scale.new_zeros(4, *scale.shape[:2])
        level[:2] = _QUIET / _LEVEL
        level[0, _early(scale)[:, 0, 0]] = _HIDDEN / _LEVEL
        gain = scale.new_full(called.shape[:3], 0.7)
        usual, models = torch.cat([called, query[:, :, None]], dim=2), (model.identity,) * 2
        mark = cls(shift, level, seats, gain, readout, bias, whiten, scale, usual, models)
        mark._known = {(name, model.dtype): one for name, one in zip(names, each, strict=True)}
        return mark

    def of(self, model: Model, names: Sequence[str], seat: int = 0) -> Mark:
        """The mark of these owners. It shares this one's parameters.

        Args:
            model: The target's.
            names: What the target calls the source: one name for each row, or one for all.
            seat: 0, 1 or 2. Each source that a target reads needs a seat of its own.
        """
        model.require_identity(self.trained_for[0])
        names = _check_names(names)
        if (seat := integer("seat", seat, least=0)) >= len(self.seats):
            raise BridgelensError(f"A mark has seats 0 to {len(self.seats) - 1}, and not {seat}.")
        if new := sorted({name for name in names if (name, model.dtype) not in self._known}):
            keys = ((name, model.dtype) for name in new)
            self._known |= zip(keys, at_names(model, new, self.whiten), strict=True)
        called = torch.stack([self._known[name, model.dtype].to(self.usual) for name in names])
        apart = called - self.usual[:, :, :-1]
        # A name scores nearly 1 on its own tag, and less in a head that can hardly tell it.
        tags = apart / (apart.square().sum(-1, keepdim=True) + 4)
        named = copy.copy(self)
        named._buffers, named._seat = {**self._buffers, "tags": tags}, seat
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
            index: Each token's place in its KV cache.
            row: Each token's row.
        """
        if self.tags is None:
            raise BridgelensError(
                "A mark needs its owner's name for each row. Give the Splice mark.of(model, names)."
            )
        device, is_early = self.shift.device, _early(self.scale)
        is_first = (index == 0).to(device)
        read = torch.einsum("tlhd,rlhd->rt", keys.to(device), self.readout)
        value, own = (read + self.bias[:, None]).sigmoid() * ~is_first
        kinds = torch.stack([~is_first, value * own, value * (1 - own)], dim=1)
        (first,) = is_first.nonzero(as_tuple=True)
        owners = row.to(device)[first] % len(self.tags)

        # The first layers' attention is so sharp that a free shift there derails training.
        fade = torch.linspace(-1, 7, len(is_early), device=device).clamp(0, 1).view(-1, 1, 1)
        seat_keys, code = self.seats[self._seat] - self.seats.mean(0)
        levels = _LEVEL * self.level[..., None] * self.usual[:, :, -1]
        name = _NAME * torch.einsum("lhg,nlhgd->nlhd", self.gain, self.tags) * is_early
        later, owned, others = _KEY * self.shift[:, 0] * fade + levels[1:]
        owned = owned + _SEAT * seat_keys * ~is_early * fade
        to_keys = torch.cat([name + levels[0], torch.stack([later, owned, others])])
        code = (_CODE * code * is_early).expand_as(name)
        to_values = torch.cat([code, _VALUE * self.shift[:, 1] * fade]) * self.scale

        def add_shifts(x: Entries, added: Float[Tensor, "name+3 layer head d"]) -> Entries:
            shifts = torch.einsum("tc,clhd->tlhd", kinds, added[-3:])
            return x + shifts.index_add(0, first, added[owners]).to(x.device)

        to_keys = torch.einsum("clhd,lhde->clhe", to_keys, self.whiten)
        return add_shifts(keys, to_keys), add_shifts(values, to_values)


def require_seats(edges: Sequence[Any]) -> None:
    """Refuses two owners on one seat of a target, whom it could not tell apart."""
    seated: dict[tuple[str, int], Tensor] = {}
    for edge in edges:
        for mark in steps(getattr(edge, "transform", None)):
            if isinstance(mark, Mark) and mark.tags is not None:
                tags = seated.setdefault((edge.target, mark._seat), mark.tags)
                if not torch.equal(tags, mark.tags.to(tags)):
                    raise BridgelensError(
                        f"{edge.target} reads two owners on seat {mark._seat}. Give each its own, "
                        "as in mark.of(model, names, seat=1)."
                    )


def _early(like: Float[Tensor, "layer ..."]) -> Bool[Tensor, "layer 1 1"]:
    """The layers that have a nameplate: the first half, but for the first sixteenth."""
    layer = torch.arange(len(like), device=like.device).view(-1, 1, 1)
    return (layer >= len(like) // 16) & (2 * layer < len(like))


def _check_names(names: Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    if not (names and all(isinstance(name, str) and name.strip() for name in names)):
        raise BridgelensError(f"A mark takes names, as in ['Sam', 'Kim'], not {names!r:.80}.")
    return [name.strip() for name in names]
