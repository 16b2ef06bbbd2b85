"""Lays out one agent's new tokens for a forward pass, as a grid of rows and columns.

A row has one sequence in a feed, and one for each question and choice in a score. They are merged
into a prefix tree, so that tokens with the same past and the same edges share one cell.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int
from torch import Tensor

from ...errors import BridgelensError
from ...utils.devices import round_length
from ..state.edge import Edge, EdgeState
from ..state.kv_cache import History, Rows, length
from ..state.state import State

Grid = Int[np.ndarray, "rows column"]
Cells = tuple[Int[np.ndarray, " cell"], Int[np.ndarray, " cell"]]


@dataclass(frozen=True)
class TokenSeq:
    """A row's history, to be processed from the end of its KV cache up to `stop`."""

    row: int
    history: History
    stop: int
    reads: int = 0
    """How many of the last tokens to unembed."""
    group: int | None = 0
    """Under which number its activations are kept, if at all."""

    def selected(self, bound: EdgeState) -> Int[np.ndarray, " token"]:
        """The tokens of its history that an edge acts on."""
        return np.array(bound.select(self.history, self.row, False), np.int64)


class Marker(Edge):
    """An edge that acts on single tokens. Those that it marks differently are computed apart."""

    @property
    def _has_marks(self) -> bool:
        return True

    def _marks(self, bound: EdgeState, state: State, seq: TokenSeq) -> Int[np.ndarray, " token"]:
        """For each token, -1 if the edge leaves it alone, or what it needs to know of it."""
        chosen = seq.selected(bound)
        marks = np.full(seq.stop, -1)
        marks[chosen[chosen < seq.stop]] = 0
        return marks


class AgentBatch:
    def __init__(self, state: State, name: str, seqs: Sequence[TokenSeq]) -> None:
        self.name, self.seqs = name, seqs
        self.agent, self.model = state.agents[name], state.models[name]
        self.state = state
        self.occasion = object() if state.grad else state.call
        """For how long edges may reuse what they derive from tensors that can change. With
        gradients each pass needs its own, since a backward pass frees what it goes through."""
        self.rows: Rows = np.arange(state.rows)
        self.is_rounded = state.depth is not None and not state.plain
        """Whether it is padded to a `round_length`, as in `ctx.read`, which runs over data sets."""
        self.markers = [bound for bound in state.acting(Marker, name) if bound.edge._has_marks]
        offset = self.agent.next_position - self.agent.lengths
        needed = max(length(seq.history) + offset[seq.row] for seq in seqs)
        if needed > self.model._limit:
            raise BridgelensError(
                f"Agent {name!r} would reach {needed} tokens, past the model's context of "
                f"{self.model._limit}. Use less text, or a model with a longer context."
            )
        seq_marks = [[b.edge._marks(b, state, t) for b in self.markers] for t in seqs]
        self._pack(seq_marks)
        self.row_marks = {
            seq.row: dict(zip(self.markers, marks, strict=True))
            for seq, marks in zip(seqs, seq_marks, strict=True)
        }
        """Each edge's marks on all of a row's tokens, the held ones too."""

        self.valid: Bool[np.ndarray, "rows column"] = self.index >= 0
        self.position: Grid = np.where(self.valid, self.index + offset[:, None], 0)
        self.step: Grid = np.where(self.valid, self.index - state.starts[name][:, None], 0)

    def _pack(self, seq_marks: list[list[np.ndarray]]) -> None:
        trees: list[dict[tuple[int, ...], int]] = [{} for _ in range(self.state.rows)]
        self.paths: list[Int[np.ndarray, " token"]] = []
        """The columns of each sequence's new tokens."""
        self.vectors: dict[tuple[int, int], Tensor] = {}
        for seq, marks in zip(self.seqs, seq_marks, strict=True):
            tree, start = trees[seq.row], int(self.agent.lengths[seq.row])
            ids, vectors = new_tokens(seq, start)
            path, column = [], -1
            tokens = zip(ids, *(m[start:].tolist() for m in marks), strict=True)
            for index, token in enumerate(tokens, start):
                vector = vectors.get(index)
                identity = 0 if vector is None else id(vector)
                column = tree.setdefault((column, index, identity, *token), len(tree))
                path.append(column)
                if vector is not None:
                    self.vectors[seq.row, column] = vector
            self.paths.append(np.array(path, dtype=np.int64))

        width = max(map(len, trees))
        width = round_length(width) if self.is_rounded else width
        cells = np.full((len(trees), width, 4 + len(self.markers)), -1)
        for row, tree in enumerate(trees):
            if tree:
                cells[row, : len(tree)] = list(tree)
        self.parent, self.index, self.identity, self.ids, *marks = np.moveaxis(cells, -1, 0)
        self.marks: dict[EdgeState, Grid] = dict(zip(self.markers, marks, strict=True))

    @property
    def shape(self) -> tuple[int, int]:
        return self.index.shape

    def bucket(self, rows: Rows) -> AgentBatch:
        """What attention needs of some rows, with no more columns than they fill."""
        if len(rows) == len(self.rows):
            return self
        bucket, cells = copy.copy(self), np.s_[rows, : self.valid[rows].sum(axis=1).max()]
        bucket.rows = rows
        for grid in ("parent", "index", "valid", "position", "step"):
            setattr(bucket, grid, getattr(self, grid)[cells])
        bucket.marks = {bound: marks[cells] for bound, marks in self.marks.items()}
        bucket.row_marks = {
            place: self.row_marks[row] for place, row in enumerate(rows) if row in self.row_marks
        }
        return bucket

    def ancestry(self) -> Bool[np.ndarray, "rows query key"]:
        """Which new tokens each one sees. Padding sees itself, so that no softmax is empty."""
        rows, width = self.shape
        sees = np.tile(np.eye(width, dtype=bool), (rows, 1, 1))
        for column in range(1, width):
            parents = self.parent[:, column]
            children = np.flatnonzero(parents >= 0)
            sees[children, column] |= sees[children, parents[children]]
        return sees

    def keepers(self) -> dict[str, list[tuple[int, EdgeState, Cells]]]:
        """By site, the cells that each edge keeps for each group of sequences."""
        found: dict[str, list[tuple[int, EdgeState, Cells]]] = {}
        for bound in self.state.edges:
            if bound.edge._keeps == self.name:
                for group, cells in self._selected(bound, bound.source == self.name).items():
                    for site in dict.fromkeys(bound.sites.values()):
                        found.setdefault(site, []).append((group, bound, cells))
        return found

    def _selected(self, bound: EdgeState, of_source: bool) -> dict[int, Cells]:
        groups: dict[int, list[np.ndarray]] = {}
        for seq, path in zip(self.seqs, self.paths, strict=True):
            if seq.group is not None:
                chosen = bound.select(seq.history, seq.row, of_source)
                columns = path[np.isin(self.index[seq.row, path], chosen)]
                if len(columns):
                    cells = np.stack([np.full_like(columns, seq.row), columns])
                    groups.setdefault(seq.group, []).append(cells)
        return {group: tuple(np.concatenate(cells, axis=1)) for group, cells in groups.items()}


def new_tokens(seq: TokenSeq, start: int) -> tuple[tuple[int, ...], dict[int, Tensor]]:
    """The ids of a sequence's tokens from `start` on, and the embeddings among them by index."""
    at = length(seq.history)
    ids: tuple[int, ...] = ()
    vectors: dict[int, Tensor] = {}
    for chunk in reversed(seq.history):
        if at <= start:
            break
        at -= len(chunk.ids)
        ids = chunk.ids[max(start - at, 0) : max(seq.stop - at, 0)] + ids
        vectors |= {at + place: vector for place, vector in chunk.vectors.items()}
    return ids, vectors
