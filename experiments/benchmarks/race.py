"""Times several ways to the same result, and checks that it is the same."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from pandas import DataFrame
from torch import Tensor
from torch.overrides import TorchFunctionMode

import bridgelens as bl

from ..execution.memory import Meter

OURS, LIMIT = "bridgelens", "its linear layers alone"


@dataclass(frozen=True)
class Partial:
    """From a way too slow to run whole: some entries, and how long the rest would take."""

    values: Tensor
    ran: slice
    """Which of our entries they are."""
    skipped_seconds: float


Way = Callable[[], Tensor | Partial]


def race(
    model: bl.Model,
    ours: Way,
    peers: Mapping[str, Way],
    slow: Mapping[str, Way],
    repeats: int,
    limit: bool = True,
    tolerance: float = 2e-3,
) -> DataFrame:
    """The ways take turns, `repeats` times, and the `slow` ones run once.

    Each one's fastest time counts, since other work on the machine can only add to it. Its
    memory is the most that it took on top of what was in use before. With `limit`, our linear
    layers are also timed alone. In float32, results must agree to within `tolerance`.
    """
    with torch.no_grad():
        with _Products(model) as products:  # This also warms up what all the ways share.
            expected = _time(ours)[0].values
        alone = {LIMIT: products.replay} if limit and products.calls else {}
        ways = {OURS: ours, **alone, **peers}
        seconds: dict[str, list[float]] = {name: [] for name in (*ways, *slow)}
        difference, peak, meter = {}, dict.fromkeys(seconds, 0), Meter(model)
        for name, way in [*list(ways.items()) * repeats, *slow.items()]:
            meter.reset()
            with meter.watching():
                found, took = _time(way)
            peak[name] = max(peak[name], meter.growth)
            seconds[name].append(took)
            if name not in (OURS, LIMIT):
                compared = found.values - expected[found.ran]
                difference[name] = float(compared.abs().max())
                most = tolerance if model.dtype == torch.float32 else math.inf
                if not difference[name] < most:
                    raise bl.BridgelensError(
                        f"{name} differs from bridgelens by {difference[name]:.2g}, so their times "
                        "cannot be compared. Run `bridgelens check` on the model."
                    )
    table = DataFrame({"seconds": {name: min(times) for name, times in seconds.items()}})
    return table.assign(
        **{"times ours": table["seconds"] / table["seconds"][OURS]},
        slowest=[max(times) for times in seconds.values()],
        MB=[size / 1e6 for size in peak.values()],
        difference=[difference.get(name, math.nan) for name in seconds],
    )


def _time(way: Way) -> tuple[Partial, float]:
    start = time.perf_counter()
    found = way()
    part = found if isinstance(found, Partial) else Partial(found, slice(None), 0)
    part = replace(part, values=part.values.cpu().float())  # Waits for a GPU.
    return part, time.perf_counter() - start + part.skipped_seconds


class _Products(TorchFunctionMode):
    """Notes each product with a weight matrix, so that they can be run again with nothing else."""

    def __init__(self, model: bl.Model) -> None:
        super().__init__()
        self._weights = {_storage(x) for x in model.module.parameters() if x.ndim == 2}
        self._inputs: dict[object, Tensor] = {}
        self.calls: list[tuple[Callable[..., Tensor], list[Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = getattr(func, "__name__", "") in (
            "linear",
            "_linear_pointwise",
            "addmm",
            "bmm",
        )
        if is_product and any(map(self._is_weight, args)):
            self.calls.append((func, list(map(self._kept, args))))
        return func(*args, **kwargs or {})

    def _is_weight(self, x: object) -> bool:
        return isinstance(x, Tensor) and (x.is_mkldnn or _storage(x) in self._weights)

    def _kept(self, x: Any) -> Any:
        """One input of each shape stands for all."""
        is_input = isinstance(x, Tensor) and x.ndim > 1 and not self._is_weight(x)
        return self._inputs.setdefault((x.shape, x.dtype), x) if is_input else x

    def replay(self) -> Tensor:
        for func, args in self.calls:
            last = func(*args)
        return last.flatten()[:1]


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
