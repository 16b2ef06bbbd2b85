"""The pass behind a patching sweep: every patch is a branch that begins at its own layer.

Below its layer, and before its position, a branch is the corrupted run. So the pass starts with
the corrupted tokens alone, and each layer adds copies of the tokens that its patches can affect.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...devices import sent
from ...models.driver import Scoring, Tap, Tokens
from ...models.loaded import Loaded
from ...models.sites import site_name
from . import kernel


@dataclass(frozen=True)
class Branch:
    """A patch at one position, or of one head at all positions from `start` on."""

    layer: int
    start: int
    head: int | None = None


class Branching(Tap):
    """Tokens lie in a grid with one row per pair of prompts.

    Its columns are the corrupted prompt, then the branches, each from its `start` to the end. The
    first branch is the clean prompt, from the first position at which the prompts differ.
    """

    reads_only = True

    def __init__(
        self,
        model: Loaded,
        clean: Int[np.ndarray, "rows position"],
        corrupted: Int[np.ndarray, "rows position"],
        kind: str,
        branches: Sequence[Branch],
    ) -> None:
        self._rows, self._length = rows, length = clean.shape
        self._device = model.device
        self._sites = {site_name(kind, branch.layer): branch.layer for branch in branches}
        self._shared = shared = int((clean != corrupted).any(axis=0).argmax())
        self._branches = branches
        starts = np.array([0, shared, *(branch.start for branch in branches)])
        self._ends = np.cumsum(length - starts)
        self._owner = np.repeat(np.arange(len(starts)), length - starts)
        self._position = np.concatenate([np.arange(start, length) for start in starts])
        self._starts = starts
        self._width = self._base = int(self._ends[1])
        self._biases: dict[object, Tensor] = {}

        self.ids = self._tensor(np.concatenate([corrupted, clean[:, shared:]], axis=1)).view(-1, 1)
        self.positions = self._tensor(np.tile(self._position[: self._base], rows)).view(-1, 1)
        self.reads = self._flat(self._ends - 1, int(self._ends[-1]))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return sent(array, self._device)

    def _flat(self, columns: np.ndarray, width: int) -> Int[Tensor, " token"]:
        return self._tensor((np.arange(self._rows)[:, None] * width + columns).ravel())

    def regroup(self, layer: int) -> tuple[Int[Tensor, " token"], Int[Tensor, " token"]] | None:
        old = self._width
        self._width = int(self._ends[1 + sum(branch.layer <= layer for branch in self._branches)])
        if self._width == old:
            return None
        self._biases = {}
        columns = np.concatenate([np.arange(old), self._position[old : self._width]])
        return self._flat(columns, old), self._flat(self._position[: self._width], self._base)

    def site(self, name: str, x: Tokens) -> Tokens:
        if name not in self._sites:
            return x
        grid = x.unflatten(0, (self._rows, -1)).clone()
        clean = grid[:, self._length : self._base]
        for number, branch in enumerate(self._branches, start=1):
            if branch.layer == self._sites[name]:
                first = self._ends[number]
                if branch.head is None:
                    grid[:, first] = clean[:, branch.start - self._shared]
                else:
                    grid[:, first : self._ends[number + 1], branch.head] = clean[:, :, branch.head]
        return grid.flatten(0, 1)

    def attend(
        self, layer: int, q: Tokens, k: Tokens, v: Tokens, scoring: Scoring, window: int | None
    ) -> Tokens:
        q, k, v = (x.unflatten(0, (self._rows, -1)).transpose(1, 2) for x in (q, k, v))
        outputs, first = [], 0
        # A few branches at a time, so that none scores the keys of all the others.
        for end in self._ends[self._ends <= self._width].tolist():
            if end - first >= 48 or end == self._width:
                own = slice(first, end)
                seen = [slice(self._length), own] if first else [own]
                keys, values = ([x[:, :, block] for block in seen] for x in (k, v))
                reading = kernel.Reading(keys, values, self._bias(seen, window).to(q.device))
                outputs.append(kernel.attend(q[:, :, own], reading, scoring)[0])
                first = end
        return torch.cat(outputs, dim=2).transpose(1, 2).flatten(0, 1)

    def _bias(self, seen: list[slice], window: int | None) -> Float[Tensor, "rows 1 query key"]:
        """A branch sees the corrupted prompt before its start, and then itself."""
        own = seen[-1]
        if (own.start, window) not in self._biases:
            owner, position = self._owner[own, None], self._position[own, None]
            keys = np.r_[*seen]
            earlier = (self._owner[keys] == 0) & (self._position[keys] < self._starts[owner])
            distance = position - self._position[keys]
            sees = (earlier | (self._owner[keys] == owner)) & (distance >= 0)
            sees &= distance < (window or self._length)
            bias = self._tensor(np.where(sees, np.float32(0), -np.inf))
            self._biases[own.start, window] = bias.expand(self._rows, 1, -1, -1)
        return self._biases[own.start, window]
