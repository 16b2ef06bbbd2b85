"""Activation patching at every layer and position, or every layer and head."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
from jaxtyping import Int
from pandas import DataFrame, RangeIndex

from ..context import Context
from ..edges import Patch, Record
from ..engine.passes.agent_batch import TokenSeq
from ..engine.passes.effects import Activations, Editor, Effects
from ..engine.passes.interleaving import is_plain, run
from ..engine.state.edge import EdgeState
from ..engine.state.kv_cache import Agent, Chunk
from ..engine.state.state import State
from ..errors import BridgelensError, warn_of_nan
from ..graph import Graph
from ..model import Model
from ..models.restoring import restoring
from ..models.sites import layer_of, site_name
from ..utils.devices import index, take_at
from .grids import grid
from .paired import Logits, Metric, Pairs, mean_metric, prefix_length, prompt_pairs, require_gap

_KINDS = ("resid_pre", "resid_post", "attn_out", "mlp_out", "z", "q", "k", "v")
_TOKENS, _LOGITS = 8192, 2**27
"""The most patched tokens, and the most logits, that one point of the grid holds."""
_PATCHED = 64
"""Within those limits, a point has about this many patched tokens in each row."""
_PREFIX = 32
"""A common beginning of so many tokens is worth a pass of its own."""


def sweep(
    model: Model,
    clean: Any,
    corrupted: Any,
    site: str,
    *,
    answers: Any = None,
    metric: Metric | None = None,
    by: Literal["position", "head"] = "position",
) -> DataFrame:
    """Patches the clean run into the corrupted one, a layer and a position or head at a time.

    Each cell is (patched - corrupted) / (clean - corrupted) on the mean metric. `.attrs` has the
    two means. A layer that lacks the site, as a recurrent layer lacks "z", has NaN.

    Args:
        model: From `bl.load`.
        clean: Prompts, as rows of an input.
        corrupted: A prompt of the same length for each.
        site: "resid_pre", "resid_post", "attn_out", "mlp_out", "z", "q", "k" or "v".
        answers: A (right, wrong) pair of tokens per row, whose logit difference is the metric.
        metric: In place of `answers`, a function from the last logits to a number per row.
        by: What the columns are: "position" or "head".

    Returns:
        A table with a row for each layer, and a column for each position or head.

    Example:
        >>> clean, corrupted = "Monday, Tuesday,", "Friday, Saturday,"
        >>> answers = [(" Wednesday", " Sunday")]
        >>> bl.sweep(model, clean, corrupted, "resid_pre", answers=answers).shape
        (12, 4)
    """
    start = Context(model)
    if site not in _KINDS:
        raise BridgelensError(f"site must be one of {', '.join(_KINDS)}, not {site!r}.")
    sites = model._backend.sites
    counts = {layer_of(name): sites.head_count(name) for name in sites.expand(site_name(site, "*"))}
    heads = max(counts.values())
    if by not in ("position", "head") or (by == "head" and not heads):
        raise BridgelensError("by must be 'position', or 'head' with the site z, q, k or v.")
    pairs = prompt_pairs(model, clean, corrupted)
    measure = mean_metric(model, answers, metric, len(pairs))
    width = heads if by == "head" else max(len(ids) for ids, _ in pairs)
    # Patching before the first token that differs changes nothing.
    first = 0 if by == "head" else min(map(prefix_length, pairs))
    ends = counts if by == "head" else dict.fromkeys(counts, width)
    columns = {layer: range(first, end) for layer, end in ends.items()}
    means: dict[str, float] = {}

    def restored(logits: Iterable[Logits]) -> list[float]:
        low, high, *patched = (float(measure(each)) for each in logits)
        require_gap(high, low)
        means.update(clean=high, corrupted=low)
        return [(each - low) / (high - low) for each in patched]

    patch = _patch_separately if is_plain(model._backend) else _patch_together
    table = patch(start, pairs, site, by == "head", columns, restored)
    values = np.full((model.n_layers, width), np.nan)
    values[list(ends), :first] = 0
    values[*zip(*_cells(columns), strict=True)] = table["value"]
    warn_of_nan(values[list(ends), : min(ends.values())], "The sweep's results")
    found = DataFrame(values, RangeIndex(model.n_layers, name="layer"), RangeIndex(width, name=by))
    found.attrs = {"site": site, **means}
    return found


Columns = dict[int, range]
"""The positions or heads to patch, by layer."""
Restored = Callable[[Iterable[Logits]], list[float]]
"""From the last logits of the corrupted, the clean and each patched run to those cells' values."""


def _cells(columns: Columns) -> list[tuple[int, int]]:
    return [(layer, at) for layer, some in columns.items() for at in some]


@dataclass(frozen=True)
class _Prompt(TokenSeq):
    """A prompt, in which some tokens may be patched."""

    patched: slice | None = None
    head: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class _Restore(Editor):
    """A `Patch` whose source is each row's first sequence, so that it needs no earlier pass."""

    target: str
    site: str
    by_head: bool
    columns: range

    def _marks(self, bound: EdgeState, state: State, seq: Any) -> Int[np.ndarray, " token"]:
        marks = np.full(seq.stop, -1)
        marks[seq.patched or slice(0)] = seq.head
        return marks

    def _edit(self, bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
        batch = effects.batch
        rows, columns = cells = np.nonzero(batch.marks[bound] >= 0)
        heads = [batch.marks[bound][cells]] if self.by_head else []
        clean = take_at(x, rows, batch.index[cells] - batch.agent.lengths[rows], *heads)
        return x.index_put(index(x, rows, columns, *heads), clean)


def _patch_together(
    start: Context, pairs: Pairs, kind: str, by_head: bool, columns: Columns, restored: Restored
) -> DataFrame:
    """A grid in which each point runs several cells of a layer, beside the unpatched prompts.

    No KV cache is stored. Points that share a pass compute the unpatched prompts only once.
    """
    rows, shared = len(pairs), list(map(prefix_length, pairs))
    tail = max(len(ids) - same for (ids, _), same in zip(pairs, shared, strict=True))
    tail = tail if by_head else tail // 2 + 1
    most = min(_TOKENS // (rows * tail), _LOGITS // (rows * start.model._vocabulary))
    step = max(4, min(_PATCHED // tail, most))
    if min(shared) >= _PREFIX:
        start.feed({"A": [list(ids[: min(shared)]) for ids, _ in pairs]})

    def prompts(side: int, at: int | None = None) -> Iterator[_Prompt]:
        for row, (pair, same) in enumerate(zip(pairs, shared, strict=True)):
            history, stop = (Chunk(pair[side]),), len(pair[side])
            if at is None:
                yield _Prompt(row, history, stop, reads=1)
            elif by_head:
                yield _Prompt(row, history, stop, reads=1, patched=slice(same, None), head=at)
            else:
                yield _Prompt(row, history, stop, reads=1, patched=slice(max(at, same), at + 1))

    @restoring
    def run_point(fork: Context) -> Iterator[Logits]:
        state = fork._begin()
        state.rows = rows
        state.agents.setdefault("A", Agent.empty(rows))
        state.start_clock()
        edge = cast(_Restore, state.edges[0].edge)
        work = [*prompts(0), *prompts(1), *(one for at in edge.columns for one in prompts(1, at))]
        outcome = run(state, {"A": work}, store=False)["A"]
        clean, corrupted, *patched = np.reshape(outcome.reads, (-1, rows))
        return (take_at(outcome.logits, reads) for reads in (corrupted, clean, *patched))

    edges = [
        _Restore("A", site_name(kind, layer), by_head, some[at : at + step])
        for layer, some in columns.items()
        for at in range(0, len(some), step)
    ]
    return grid(start, lambda edge: edge, lambda fork: restored(run_point(fork)), edge=edges)


def _patch_separately(
    start: Context, pairs: Pairs, kind: str, by_head: bool, columns: Columns, restored: Restored
) -> DataFrame:
    """A grid with an ordinary `Patch` for each cell, for a model whose hooks need plain batches."""
    clean, corrupted = ([list(ids) for ids in side] for side in zip(*pairs, strict=True))
    base = start.fork(Graph(Record("clean", site_name(kind, "*"))))
    base.feed({"clean": clean, "corrupted": corrupted})
    cache = base.cache("clean")

    def patch(cell: tuple[int, int]) -> Patch:
        layer, at = cell
        if by_head:
            return Patch(cache, "A", site_name(kind, layer), heads=at)
        positions = [[at] if at < len(row) else [] for row in clean]
        return Patch(cache, "A", site_name(kind, layer), positions=positions)

    def measure(fork: Context) -> list[float]:
        fork.feed({"A": corrupted})
        return restored([base.logits("corrupted"), base.logits("clean"), fork.logits("A")])

    return grid(start, patch, measure, cell=_cells(columns))
