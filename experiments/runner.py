"""Running a protocol from Python."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pandas import DataFrame

import bridgelens as bl
from bridgelens.designs import Study

from .execution.resources import Resources
from .execution.worker import dtype_name
from .forecasting import predict
from .protocol import Plan, plan
from .results import Run
from .writer import execute


def run(
    protocol: str | Path | Study,
    *,
    model: str | Path | bl.Model | None = None,
    n: int | None = None,
    seed: int | None = None,
    dtype: str | None = None,
    device: str | None = None,
    revision: str | None = None,
    batch_size: int | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> Run:
    """Run or resume a protocol, as `bridgelens run` does, and open its folder.

    `protocol` is a shipped name, a TOML file, or a Study, which needs `model` and `n`. The other
    arguments override it; the keys of `settings` may be dotted.
    """
    resources = Resources(device, memory, workers, ray)
    options = {"n": n, "seed": seed, "dtype": dtype, "revision": revision, "batch_size": batch_size}
    planned, held = _planned(protocol, model, settings, resources, options)
    return execute(planned, out, resources, held, progress)


def forecast(
    protocol: str | Path | Study,
    *,
    model: str | Path | bl.Model | None = None,
    n: int | None = None,
    seed: int | None = None,
    dtype: str | None = None,
    device: str | None = None,
    revision: str | None = None,
    batch_size: int | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> DataFrame:
    """What `run` would cost with these arguments, as `--dry-run` prints it.

    The columns are `stage, items, batch_size, tokens, memory, seconds`. `memory` is one worker's
    peak in bytes, with the model.
    """
    resources = Resources(device, memory, workers, ray)
    options = {"n": n, "seed": seed, "dtype": dtype, "revision": revision, "batch_size": batch_size}
    planned, held = _planned(protocol, model, settings, resources, options)
    return predict(planned, resources, held, progress)


def _planned(
    protocol: str | Path | Study,
    model: str | Path | bl.Model | None,
    settings: Mapping[str, Any] | None,
    resources: Resources,
    options: dict[str, Any],
) -> tuple[Plan, bl.Model | None]:
    held = None
    if isinstance(model, str | os.PathLike):
        model = os.fspath(model)
    elif model is not None:
        moved = options["dtype"] or options["revision"] or resources.device
        if not isinstance(model, bl.Model) or moved:
            raise bl.BridgelensError(
                "Give `model` a name, a folder or the result of bl.load. A loaded model keeps its "
                "dtype, device and revision, so leave those out."
            )
        if resources.uses_ray:
            raise bl.BridgelensError(
                "Each Ray worker loads the model for itself. Give `model` a name or a folder."
            )
        held, options = model, options | {"dtype": dtype_name(model)}
        model = held.name or "unnamed"
    planned = plan(protocol, settings, model=model, **options)
    return resources.applied(planned, options["batch_size"]), held
