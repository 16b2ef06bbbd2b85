"""Running a protocol from Python."""

from __future__ import annotations

import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bridgelens as bl
from bridgelens.designs import Study
from bridgelens.models.template import template_variables

from ..config.protocol import plan
from ..execution.resources import Resources
from ..execution.worker import dtype_name
from ..results.run import Run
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
    chat_template_kwargs: Mapping[str, Any] | None = None,
    date: datetime.date | str | None = None,
    batch_size: int | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    allow_changed_code: bool = False,
    progress: bool = True,
) -> Run:
    """Run or resume a protocol, as `bridgelens run` does, and open its folder.

    An argument that is None leaves the protocol's value, or else the default.

    Args:
        protocol: A shipped name, a TOML file, or a `Study`, which needs `model` and `n`.
        model: A hub name, a folder or, without workers, the result of `bl.load`. A loaded
            model keeps its dtype, device and revision, and brings its `chat_template_kwargs`,
            and its `date` if it was given one.
        n: The number of episodes.
        seed: Seeds the episodes. From 0 to 2**32 - 1.
        dtype: "float32", "bfloat16", "float16" or "auto".
        device: Such as "cpu", "cuda:1", or "auto" to span GPUs. By default the best present.
        revision: The model's commit, branch or tag.
        chat_template_kwargs: The chat template's variables, such as `enable_thinking`.
        date: The day that the chat template shows, such as "2026-01-31".
        batch_size: Items in a batch. By default batches are sized from memory.
        memory: What a batch may take beyond the model, in bytes or as text such as "8GB".
        workers: How many Ray workers share the batches, each with its own copy of the model.
        ray: The address of a Ray cluster to join.
        settings: The study's settings to override. Dots in a key lead into tables and lists.
        out: The run folder. By default `runs/PROTOCOL-MODEL-HASH`.
        allow_changed_code: Whether to keep the rows in that folder although you have changed your
            study's code since they were made. By default such a folder is refused.
        progress: Whether to show progress.

    Returns:
        The finished `Run`.

    Example:
        >>> run = experiments.run(Counting(), model=model, n=8, progress=False)
        >>> run.estimates[["measure", "n"]].values.tolist()
        [['lead', 8]]
    """
    resources = Resources(device, memory, workers, ray)
    held, variables = None, template_variables(chat_template_kwargs)
    if isinstance(model, str | os.PathLike):
        model = os.fspath(model)
    elif model is not None:
        if not isinstance(model, bl.Model) or dtype or revision or device:
            raise bl.BridgelensError(
                "Give `model` a name, a folder or the result of bl.load. A loaded model keeps its "
                "dtype, device and revision, so leave those out."
            )
        if resources.uses_ray:
            raise bl.BridgelensError(
                "Each Ray worker loads the model for itself. Give `model` a name or a folder."
            )
        held, dtype = model, dtype_name(model)
        model = held.name or "unnamed"
        variables = held.chat_template_kwargs | variables
        date = date or (held.date if held.template.is_dated else None)
    options = {"n": n, "seed": seed, "dtype": dtype, "revision": revision, "batch_size": batch_size}
    planned = plan(
        protocol, settings, model=model, chat_template_kwargs=variables, date=date, **options
    )
    planned = resources.adjust(planned, batch_size, allow_changed_code)
    return execute(planned, out, resources, held, progress)
