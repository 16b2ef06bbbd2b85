"""Finding a circuit by edge attribution patching, and testing how much of a behaviour it keeps.

The residual stream is a sum of what its **sources** wrote: the embedding, the heads and the MLPs.
Each **target** reads that sum: a head's queries, keys or values, an MLP, or the logits. An edge is
one source's part in one target's input.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from pandas import DataFrame
from torch import Tensor

from ..context import Context
from ..edges import Edge, Hook, Record, Steer
from ..engine.self_check import relative_error, sample_ids, tolerance
from ..errors import BridgelensError, integer
from ..graph import Graph
from ..model import Model
from ..models.sites import site_name
from .paired import Metric, mean_metric, prefix_length, prompt_pairs, require_gap

_NUMBERS = 2**26
"""About how many numbers the sources of one batch of prompts may hold."""
_START = site_name("resid_pre", 0)


@torch.inference_mode(False)
@torch.enable_grad()
def edge_attribution(
    model: Model,
    clean: Any,
    corrupted: Any,
    *,
    answers: Any = None,
    metric: Metric | None = None,
    steps: int = 5,
) -> DataFrame:
    """Estimates how much each edge between a model's parts adds to the clean prompts' metric.

    An edge's score is the change in what its source writes, from the corrupted prompt to the clean
    one, times the metric's gradient at its target's input. The scores of the edges out of "embed"
    sum to about the clean metric minus the corrupted one.

    Args:
        model: From `bl.load`.
        clean: Prompts, as rows of an input.
        corrupted: A prompt of the same length for each.
        answers: A (right, wrong) pair of tokens per row, whose logit difference is the metric.
        metric: In place of `answers`, a function from the last logits to a number per row.
        steps: With 1, the gradient is taken on the corrupted prompts. With more, it is averaged
            over so many points between the two prompts' embeddings (Hanna et al., 2024).

    Returns:
        A table with the columns `source`, `target` and `score`, the largest in size first. A source
        is named like "embed", "L9H6" or "MLP3", and a target like "L9H6.q", "MLP3" or "logits".

    Example:
        >>> clean, corrupted = "Monday, Tuesday,", "Friday, Saturday,"
        >>> answers = [(" Wednesday", " Sunday")]
        >>> edges = bl.edge_attribution(model, clean, corrupted, answers=answers, steps=1)
        >>> list(edges)
        ['source', 'target', 'score']
    """
    shares = [0.0] if integer("steps", steps, least=1) == 1 else (np.arange(steps) + 0.5) / steps
    task = _PromptPairs(model, clean, corrupted, answers, metric)
    graph, scores = task.graph, torch.zeros(len(task.graph.sources), len(task.graph.targets))
    for batch in task.batches():
        change = graph.stack_sources(batch.clean) - graph.stack_sources(batch.corrupted)
        gradients = dict.fromkeys(graph.readers, 0.0)
        for share in shares:
            toward = Steer("A", _START, change[:, :, 0], gain=share)
            ctx = batch.start.fork(Graph(toward, Record("A", *graph.readers)), grad=True)
            ctx.feed({"A": batch.ids["corrupted"]})
            # The metric is given all rows, of which this batch's have gradients.
            value = task.measure(task.logits.index_put((batch.rows,), ctx.logits("A")))
            if not value.requires_grad:
                raise BridgelensError("The metric has no gradient. Use logits, not their argmax.")
            value.backward()
            cache = ctx.cache("A")
            gradients = {site: total + cache[site].grad for site, total in gradients.items()}
        for site, reader in graph.readers.items():
            gradient = _by_head(torch.as_tensor(gradients[site])) / len(shares)
            found = torch.einsum("rtsw,rthw->sh", change[:, :, : reader.sees], gradient)
            scores[: reader.sees, reader.targets] += found.cpu()
    require_gap(*task.ends)
    if not scores.isfinite().all():
        raise BridgelensError("Some gradients are not finite. Load the model in float32.")
    gap, total = task.ends[0] - task.ends[1], float(scores[0].sum())
    if steps > 1 and abs(total - gap) > 0.25 * abs(gap):
        warnings.warn(
            f"The scores out of the embedding sum to {total:.3g}, and should equal the gap of "
            f"{gap:.3g}. Raise `steps`. If that does not help, do not trust these scores.",
            RuntimeWarning,
            stacklevel=4,
        )
    down, across = np.nonzero(graph.exists)
    names = np.array(graph.sources)[down], np.array(graph.targets)[across]
    table = DataFrame(
        {"source": names[0], "target": names[1], "score": scores[down, across].double()}
    )
    table = table.sort_values("score", key=abs, ascending=False, ignore_index=True)
    table.attrs = dict(zip(("clean", "corrupted"), task.ends, strict=True))
    return table


@torch.no_grad()
def faithfulness(
    model: Model,
    clean: Any,
    corrupted: Any,
    edges: Any,
    *,
    answers: Any = None,
    metric: Metric | None = None,
) -> float:
    """The share of the gap between the two metrics that is left if only these edges are clean.

    The model reads the clean prompts. Along every other edge, a target gets what the source wrote
    on the corrupted prompts. So all edges give 1, and none give 0.

    Args:
        model: From `bl.load`.
        clean: Prompts, as rows of an input.
        corrupted: A prompt of the same length for each.
        edges: Some rows of the table from `bl.edge_attribution`, or (source, target) pairs.
        answers: A (right, wrong) pair of tokens per row, whose logit difference is the metric.
        metric: In place of `answers`, a function from the last logits to a number per row.

    Example:
        >>> clean, corrupted = "Monday, Tuesday,", "Friday, Saturday,"
        >>> answers = [(" Wednesday", " Sunday")]
        >>> edges = [("embed", "logits")]
        >>> bl.faithfulness(model, clean, corrupted, edges, answers=answers) < 0.5
        True
    """
    task = _PromptPairs(model, clean, corrupted, answers, metric)
    graph, logits = task.graph, task.logits.clone()
    is_cut = torch.tensor(graph.exists & ~graph.marks(edges))
    for batch in task.batches():
        ctx = batch.start.fork(Graph(*_cutting_hooks(graph, batch.corrupted, is_cut)))
        ctx.feed({"A": batch.ids["clean"]})
        logits[batch.rows] = ctx.logits("A")
    high, low = task.ends
    require_gap(high, low)
    return (float(task.measure(logits)) - low) / (high - low)


def _cutting_hooks(
    graph: _ResidualGraph, corrupted: Mapping[str, Tensor], is_cut: Tensor
) -> Iterator[Edge]:
    """Hooks that note how each source differs from the corrupted run, and take cut edges out."""
    changes = torch.zeros_like(graph.stack_sources(corrupted))

    def note(sources: slice, x: Tensor, hook: Any) -> None:
        changes[:, :, sources] = _by_head(x.to(changes)) - _by_head(corrupted[hook.name])

    def cut(reader: _Reader, x: Tensor, hook: Any) -> Tensor:
        weights = is_cut[: reader.sees, reader.targets].to(changes)
        gone = torch.einsum("rtsw,sh->rthw", changes[:, :, : reader.sees], weights)
        return x - gone.view(x.shape).to(x)

    yield from (Hook("A", site, partial(note, at)) for site, at in graph.writers.items())
    yield from (Hook("A", site, partial(cut, at)) for site, at in graph.readers.items())


def _by_head(x: Float[Tensor, "rows position ... width"]) -> Float[Tensor, "rows position n width"]:
    return x.float().reshape(*x.shape[:2], -1, x.shape[-1])


@dataclass(frozen=True)
class _Reader:
    targets: slice
    sees: int
    """How many of the sources come before it."""


class _ResidualGraph:
    """A model's sources and targets, and the sites at which they write and read."""

    def __init__(self, model: Model) -> None:
        self._sites = sites = model._backend.sites
        self.sources, self.targets = list[str](), list[str]()
        self.writers, self.readers = dict[str, slice](), dict[str, _Reader]()
        kinds = ("resid_pre", "result", "attn_out", "mlp_out", "resid_post")
        names = [site_name(kind, layer) for layer in range(sites.layers) for kind in kinds]
        seen = Context(model).read("A", sample_ids(model)[0], *filter(sites.named.get, names))
        self._write(_START, "embed")
        for layer in range(sites.layers):
            before = len(self.sources)
            self._add_mixer(layer, seen, tolerance(model))
            if (out := site_name("mlp_out", layer)) in seen:
                is_sequential = site_name("resid_mid", layer) in sites.named
                self._read(
                    site_name("mlp_in", layer), f"MLP{layer}", None if is_sequential else before
                )
                self._write(out, f"MLP{layer}")
        self._read(end := site_name("resid_post", sites.layers - 1), "logits")
        # Differences between tokens leave out the biases, which belong to no head.
        total, stream = (
            x.diff(dim=1) for x in (self.stack_sources(seen).sum(dim=2), seen[end].float())
        )
        if not relative_error(total, stream) <= tolerance(model):
            raise BridgelensError(_NO_SUM)
        self.exists = np.zeros((len(self.sources), len(self.targets)), dtype=bool)
        for reader in self.readers.values():
            self.exists[: reader.sees, reader.targets] = True

    def _add_mixer(self, layer: int, seen: Mapping[str, Tensor], limit: float) -> None:
        """A mixer counts as a whole if it is recurrent, or if a norm joins its heads' outputs."""
        if (out := site_name("attn_out", layer)) not in seen:
            return
        inputs = [site_name(f"{x}_input", layer) for x in "qkv"]
        if all(site in self._sites.named for site in inputs):
            for site, x in zip(inputs, "qkv", strict=True):
                is_grouped = self._sites.head_count(site) < self._sites.head_count(inputs[0])
                self._read(site, f"L{layer}{'KV' if is_grouped else 'H'}{{}}.{x}")
        else:
            self._read(site_name("ln1.in", layer), f"L{layer}")
        heads = site_name("result", layer)
        if (
            heads in seen
            and relative_error(seen[heads].sum(dim=2).diff(dim=1), seen[out].diff(dim=1)) <= limit
        ):
            self._write(heads, f"L{layer}H{{}}")
        else:
            self._write(out, f"L{layer}")

    def _add(self, names: list[str], site: str, name: str) -> slice:
        if site not in self._sites.named:
            raise BridgelensError(f"The edges need the site {site}, which this model lacks.")
        count = self._sites.head_count(site) or 1
        names += map(name.format, range(count))
        return slice(len(names) - count, len(names))

    def _write(self, site: str, name: str) -> None:
        self.writers[site] = self._add(self.sources, site, name)

    def _read(self, site: str, name: str, sees: int | None = None) -> None:
        self.readers[site] = _Reader(self._add(self.targets, site, name), sees or len(self.sources))

    def stack_sources(
        self, cache: Mapping[str, Tensor]
    ) -> Float[Tensor, "rows position source width"]:
        return torch.cat([_by_head(cache[site]) for site in self.writers], dim=2)

    def marks(self, edges: Any) -> np.ndarray:
        """Which of all pairs of a source and a target are among these edges."""
        if isinstance(edges, DataFrame) and {"source", "target"} <= {*edges.columns}:
            edges = edges[["source", "target"]].itertuples(index=False)
        down, across = ({name: n for n, name in enumerate(x)} for x in (self.sources, self.targets))
        found = np.zeros_like(self.exists)
        for edge in edges:
            source, target = edge if len(edge) == 2 else (None, None)
            if not (
                source in down and target in across and self.exists[down[source], across[target]]
            ):
                raise BridgelensError(
                    f"{edge!r} is not an edge of this model. Give rows of the table from "
                    "bl.edge_attribution, or pairs such as ('embed', 'logits'). A head that is a "
                    "target needs .q, .k or .v, as in ('L0H1', 'L1H0.q')."
                )
            found[down[source], across[target]] = True
        return found


_NO_SUM = (
    "This model's residual stream is not just a sum of what its heads and MLPs write, so it has no "
    "such edges. Use bl.sweep, or gradients at single sites."
)


@dataclass(frozen=True)
class _PromptBatch:
    """Some pairs of prompts: a context that holds their common beginning, and the rest of them."""

    rows: Tensor
    start: Context
    ids: Mapping[str, list[list[int]]]
    clean: Mapping[str, Tensor]
    corrupted: Mapping[str, Tensor]


class _PromptPairs:
    def __init__(self, model: Model, clean: Any, corrupted: Any, answers: Any, metric: Any) -> None:
        self._empty, self._pairs = Context(model), prompt_pairs(model, clean, corrupted)
        self.measure = mean_metric(model, answers, metric, len(self._pairs))
        self.graph = _ResidualGraph(model)
        self.logits = torch.zeros(len(self._pairs), model._vocabulary, device=model.device)
        """After the corrupted prompts of the batches so far."""
        self._clean_logits = torch.zeros_like(self.logits)

    @property
    def ends(self) -> tuple[float, float]:
        """The clean metric and the corrupted one, once all batches have been read."""
        return float(self.measure(self._clean_logits)), float(self.measure(self.logits))

    def batches(self) -> Iterator[_PromptBatch]:
        """The tokens before a pair's first difference are read once, as no edge differs there."""
        longest = max(len(pair[0]) - prefix_length(pair) for pair in self._pairs)
        size = max(1, _NUMBERS // (longest * len(self.graph.sources) * self._empty.model.width))
        for rows in torch.arange(len(self._pairs)).split(size):
            pairs, start = [self._pairs[row] for row in rows], self._empty.fork()
            cuts = list(map(prefix_length, pairs))
            if min(cuts):
                start.feed({"A": [p[0][:cut] for p, cut in zip(pairs, cuts, strict=True)]})
            else:
                cuts = [0] * len(pairs)
            ids, caches = {}, []
            sides = {"clean": self._clean_logits, "corrupted": self.logits}
            for side, (name, logits) in enumerate(sides.items()):
                ids[name] = [list(p[side][cut:]) for p, cut in zip(pairs, cuts, strict=True)]
                ctx = start.fork(Graph(Record("A", *self.graph.writers)))
                ctx.feed({"A": ids[name]})
                logits[rows] = ctx.logits("A")
                caches.append(ctx.cache("A"))
            yield _PromptBatch(rows.to(self.logits.device), start, ids, *caches)
