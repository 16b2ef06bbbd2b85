"""Training the tensors and transforms of a graph, with the models frozen."""

from __future__ import annotations

import copy
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pandas import DataFrame
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise
from torch import Tensor, nn

from .. import storage
from ..context import Context
from ..engine.state.kv_cache import Chunk, Said
from ..errors import BridgelensError, integer, number
from ..graph import Graph
from ..model import Model
from ..models.loaded import same_weights
from ..specs.frozen import show
from ..utils.progress import tracked
from ..utils.writing import write_whole
from .identity import object_digest
from .trainable import Trainable

_FORMAT = 2
"""Format 1 has no description of the edges, no hashes of the batches and no starting values."""
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Training:
    """What `train` gives.

    Attributes:
        graph: A copy of the graph at its lowest held-out loss. It refuses other models.
        losses: A line for each check: `step`, the mean `training` loss since the last, `held_out`.
    """

    graph: Graph
    losses: DataFrame


def train(
    model: Model | Mapping[str, Model],
    graph: Graph | Callable[[], Graph],
    loss: Callable[[Graph, Any], Tensor],
    batches: Sequence[Any],
    *,
    held_out: Sequence[Any],
    steps: int = 100,
    rate: float = 0.01,
    clip: float | None = None,
    check_every: int = 10,
    seed: int = 0,
    path: str | PathLike[str] | None = None,
    allow_other_start: bool = False,
    progress: bool = True,
) -> Training:
    """Trains, by Adam, all that the graph's edges hold and that requires gradients.

    They are left as they were at the lowest held-out loss. A model's own parameters never change,
    even if an edge holds one of them or a tensor that is computed from one.

    Args:
        model: As for `Context`.
        graph: A graph, or a function that makes it from your tensors, as for `weight=logs.exp()`.
        loss: Takes the graph and a batch, runs a context with `grad=True`, and gives a tensor whose
            mean is to fall.
        batches: Anything that `loss` takes. A step takes one, in a new order on each round.
        held_out: Batches that are only measured.
        steps: How many updates to make.
        rate: The peak learning rate. It rises over a tenth of the steps, and falls by a cosine.
        clip: The largest norm of a gradient, so that one wild batch cannot derail the rest.
        check_every: The steps between held-out losses.
        seed: For the order of the batches, and for torch's draws within `loss`.
        path: A safetensors file, written at each check. `Graph.load` reads the best graph from it,
            and the same call resumes from it.
        allow_other_start: Whether to resume from that file although your tensors start at other
            values than its training did, as they do if they are drawn without a seed.
        progress: Whether to show a progress bar.

    Returns:
        An object whose `graph` is the trained graph.

    Example:
        >>> def loss(graph, text):
        ...     return -fed.fork(graph, grad=True).score("A", text, [" lemon"])
        >>> start = bl.Graph(bl.Steer("A", site, torch.zeros(model.width, requires_grad=True)))
        >>> done = bl.train(model, start, loss, [" a"], held_out=[" a"], steps=2, progress=False)
        >>> bool(loss(done.graph, " a") < -fed.score("A", " a", [" lemon"]))
        True
    """
    steps, every = integer("steps", steps, least=1), integer("check_every", check_every, least=1)
    rate, seed = number("rate", rate, least=0), integer("seed", seed, least=0)
    for name, given in {"batches": batches, "held_out": held_out}.items():
        if not isinstance(given, Sequence) or isinstance(given, str) or not given:
            raise BridgelensError(f"{name} must be a list of one or more batches for the loss.")
    run = _Run(model, graph, loss, batches, held_out, seed)
    run.settings |= {"steps": steps, "rate": rate, "check_every": every}
    run.settings["clip"] = None if clip is None else number("clip", clip, least=0)
    file = None if path is None else Path(path)
    if file:
        run.describe()
    if file and file.exists():
        run.resume(file, allow_other_start)
    else:
        run.check(0, [], file)

    recent: list[float] = []
    try:
        for step in tracked(range(run.losses[-1][0], steps), "Training", progress):
            warm = max(1, steps // 10)
            share = (step + 1) / warm if step < warm else _cosine((step - warm) / (steps - warm))
            recent.append(run.step(step, rate * share))
            if (step + 1) % every == 0 or step + 1 == steps:
                run.check(step + 1, recent, file)
                recent = []
    finally:
        run.put(run.best)
    if all(run.losses[0][2] <= found for *_, found in run.losses):
        warnings.warn(
            "The held-out loss never fell, so the graph is as it was before training. It may "
            "need more steps, more varied batches or a lower rate.",
            stacklevel=2,
        )
    return Training(
        run.copy_graph(), DataFrame(run.losses, columns=["step", "training", "held_out"])
    )


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


class _Run:
    def __init__(
        self,
        model: Any,
        graph: Any,
        loss: Callable[[Graph, Any], Tensor],
        batches: Sequence[Any],
        held_out: Sequence[Any],
        seed: int,
    ) -> None:
        self._make = graph if callable(graph) else lambda: graph
        self._loss, self._batches, self._held_out, self._seed = loss, batches, held_out, seed
        with torch.enable_grad():
            first = self._make() if not isinstance(graph, nn.Module) else graph
        if not isinstance(first, Graph):
            raise BridgelensError(
                f"train takes a graph, not {first!r:.60}. Put a transform on an edge, as in "
                "bl.Graph(bl.Splice('B', 'A', transform=translator))."
            )
        bounds = Context(model, first, grad=True)._state.edges
        self._first, self._trainable = first, Trainable()
        held = list(map(self._trainable.tensors, first))
        tensors = [x for parts in held for x in parts]
        if not callable(graph) and not all(x.is_leaf for x in tensors):
            raise BridgelensError(
                "An edge holds a tensor that is computed from another, and would not follow it. "
                "Give a function that makes the graph, as in lambda: bl.Graph(...)."
            )
        self._modules = self._trainable.modules(first.edges)
        leaves = (leaf for x in tensors for leaf in self._trainable.leaves(x))
        self._parameters = list(dict.fromkeys(leaves))
        if not self._parameters:
            raise BridgelensError(
                "Nothing in the graph requires gradients. Make a tensor with requires_grad=True, "
                "or give a torch module as a transform. A model's own weights are never trained: "
                "to start from one, give weight.detach().clone().requires_grad_()."
            )
        if any(x.itemsize < 4 for x in self._parameters):
            raise BridgelensError(
                "A tensor to be trained is in half precision, where small steps are rounded away. "
                "Make it float32, whatever the model's dtype."
            )
        self._fits = [
            (bound.model.identity, bound.source_model.identity) if parts else ()
            for bound, parts in zip(bounds, held, strict=True)
        ]
        is_rounded = any(
            b.model.dtype.itemsize < 4 or b.source_model.dtype.itemsize < 4 for b in bounds
        )
        self._tolerance = 1e-2 if is_rounded else 1e-4
        """How far another machine's rounding may move a loss."""
        self._optimiser = torch.optim.Adam(self._parameters)
        self.best = self._start = [x.detach().clone() for x in self._parameters]
        self.losses: list[tuple[int, float, float]] = []
        self.settings: dict[str, Any] = {
            "models": [[name.rpartition(" ")[2] for name in fits] for fits in self._fits],
            "shapes": [list(x.shape) for x in self._parameters],
            "batches": len(batches),
            "seed": seed,
        }

    def describe(self) -> None:
        """Adds to the settings what a file must match to be resumed."""
        steps = range(min(self.settings["steps"], len(self._batches)))
        self.settings |= {
            "training batches": object_digest([*map(self._batch, steps)], _summary),
            "held-out batches": object_digest([*self._held_out], _summary),
            "edges": [type(edge).__name__ for edge in self._first],
        }
        self.settings |= _edge_fields(self._first, lambda part: not self._trainable.tensors(part))

    def _batch(self, step: int) -> Any:
        round_, place = divmod(step, len(self._batches))
        return self._batches[_order(self._seed, round_, len(self._batches))[place]]

    def _compute_loss(self, batch: Any, *stream: int) -> Tensor:
        """With a `stream` of its own, it is a training step's."""
        for module in self._modules:
            module.training = bool(stream)
        devices = range(torch.cuda.device_count())
        with torch.random.fork_rng(devices), torch.set_grad_enabled(bool(stream)):
            torch.manual_seed(int(np.random.default_rng([self._seed, *stream]).integers(2**63)))
            found = self._loss(self._make(), batch)
            if not (isinstance(found, Tensor) and (mean := found.float().mean()).isfinite()):
                raise BridgelensError(
                    f"The loss must be a tensor of finite numbers, not {found!r:.80}. Leave out "
                    "the NaN on padding, or lower the rate."
                )
        return mean

    def step(self, step: int, rate: float) -> float:
        found = self._compute_loss(self._batch(step), step + 1)
        self._optimiser.zero_grad()
        if found.requires_grad:
            found.backward(inputs=self._parameters)
        if all(x.grad is None for x in self._parameters):
            raise BridgelensError(
                "The loss has no gradient in the graph's tensors. Run the graph that it is given, "
                "in a context or a fork with grad=True."
            )
        if self.settings["clip"]:
            nn.utils.clip_grad_norm_(self._parameters, self.settings["clip"])
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        return found.item()

    def _held_out_loss(self) -> float:
        return float(np.mean([self._compute_loss(batch).item() for batch in self._held_out]))

    def check(self, step: int, recent: Sequence[float], file: Path | None) -> None:
        found = self._held_out_loss()
        if all(found < earlier for *_, earlier in self.losses):
            self.best = [x.detach().clone() for x in self._parameters]
        self.losses.append((step, float(np.mean(recent)) if recent else math.nan, found))
        if file:
            self._save(file)

    def put(self, values: Sequence[Tensor]) -> None:
        with torch.no_grad():
            for parameter, value in zip(self._parameters, values, strict=True):
                parameter.copy_(value)

    def copy_graph(self) -> Graph:
        edges = copy.deepcopy(self._make().edges)
        for edge, fits in zip(edges, self._fits, strict=True):
            vars(edge)["_fits"] = fits or edge._fits
        return Graph(*edges)

    def _save(self, file: Path) -> None:
        now = [x.detach().clone() for x in self._parameters]
        tensors, metadata = dict[str, Tensor](), dict[str, str]()
        self.put(self.best)
        with suppress(BridgelensError):  # A graph with functions is restored by resuming.
            tensors, metadata = storage.encode_edges(self.copy_graph().edges)
        self.put(now)
        for place, parameter in enumerate(self._parameters):
            parts = {"now": now[place], "best": self.best[place], "start": self._start[place]}
            parts |= self._optimiser.state[parameter]
            tensors |= {
                f"{name}.{place}": x.cpu().contiguous().clone() for name, x in parts.items()
            }
        first = self._compute_loss(self._batches[0]).item()
        state = {
            "format": _FORMAT,
            "settings": self.settings,
            "losses": self.losses,
            "first": first,
        }
        write_whole(file, serialise(tensors, metadata | {storage.TRAINING: json.dumps(state)}))

    def resume(self, file: Path, allow_other_start: bool) -> None:
        try:
            with safe_open(file, "pt") as opened:
                state = json.loads(opened.metadata()[storage.TRAINING])
                tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
            stored, version = state["settings"], state["format"]
        except (OSError, SafetensorError, LookupError, TypeError, ValueError):
            raise BridgelensError(f"{file} is not from bl.train. Give another path.") from None
        if version not in (1, _FORMAT):
            raise BridgelensError(f"{file} is from a later bridgelens. Upgrade to resume it.")
        if version == 1:
            with suppress(BridgelensError):  # A graph with functions is not in the file.
                stored |= _edge_fields(Graph.load(file), lambda part: True)
            stored = self.settings | stored
        changed = [
            f"{name} ({stored.get(name)} there, {value} here)"
            if " of edge " in name or isinstance(value, int | float)
            else name
            for name, value in self.settings.items()
            if not _agree(name, value, stored.get(name))
        ]
        places, given = range(len(self._parameters)), self._start

        def saved_values(name: str) -> list[Tensor]:
            return [tensors.get(f"{name}.{place}", given[place]) for place in places]

        if not changed:
            # Code and constant tensors have no hash, but they show in the losses.
            self.put(saved_values("now"))
            found = self._held_out_loss(), self._compute_loss(self._batches[0]).item()
            expected = state["losses"][-1][2], state["first"]
            if not np.allclose(found, expected, self._tolerance, self._tolerance / 100):
                changed.append("losses, so the loss function, a tensor or the batches have changed")
        fix = "Give this one another file."
        # An earlier call in this process has left the tensors at their best values.
        starts = saved_values("start"), saved_values("best")
        if not (changed or allow_other_start or any(all(map(_near, given, x)) for x in starts)):
            changed.append("starting values")
            fix += (
                " If they are drawn at random and you mean to resume, give allow_other_start=True."
            )
        if changed:
            self.put(given)
            what = " and ".join(changed)
            raise BridgelensError(f"{file} is of a training that differs in its {what}. {fix}")
        self.best, self._start = saved_values("best"), saved_values("start")
        self.losses = list(map(tuple, state["losses"]))
        moments = {
            place: {name: tensors[f"{name}.{place}"] for name in _MOMENTS}
            for place in places
            if f"step.{place}" in tensors
        }
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})


@lru_cache(maxsize=1)
def _order(seed: int, round_: int, count: int) -> list[int]:
    return np.random.default_rng([seed, round_]).permutation(count).tolist()


def _edge_fields(graph: Graph, is_wanted: Callable[[object], bool]) -> dict[str, str]:
    return {
        f"{name} of edge {place}": re.sub(r" at 0x\w+", "", show(part))
        for place, edge in enumerate(graph)
        for name, part in edge._fields().items()
        if is_wanted(part)
    }


def _summary(value: Any) -> Any:
    """What counts of an object in a batch. The models and the trained tensors are checked apart."""
    if value is Chunk:  # Saved checkpoints hash this class by its earlier name.
        return ["Piece"]
    if isinstance(value, Said):  # Its tokens show what its template did.
        bare = object.__new__(Said)
        vars(bare).update(messages=value.messages, slots=value.slots)
        return bare
    if isinstance(value, Context):
        agents = value._state.agents.items()
        return [
            {name: agent.histories for name, agent in agents},
            _edge_fields(value.graph, _is_fixed),
        ]
    return [] if isinstance(value, Model) or not _is_fixed(value) else value


def _is_fixed(value: object) -> bool:
    return not (isinstance(value, Tensor) and value.requires_grad)


def _near(ours: Tensor, stored: Tensor) -> bool:
    """Starting values that were fitted may differ a little between machines."""
    return bool((ours.cpu() - stored.cpu()).norm() <= 1e-2 * stored.cpu().norm())


def _agree(name: str, ours: Any, stored: Any) -> bool:
    if name == "models" and [*map(len, ours)] == [*map(len, stored)]:
        return all(map(same_weights, chain(*ours), chain(*stored)))
    return ours == stored
