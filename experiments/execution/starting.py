"""Starting the workers that a run asks for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import bridgelens as bl
from bridgelens.designs import Stage

from ..config.protocol import Plan
from ..store.manifest import Outline
from ..utils.console import inform
from .pool import OwnProcess, Pool
from .resources import Resources
from .worker import Worker, load


@contextmanager
def start_pool(
    plan: Plan,
    stages: Sequence[Stage],
    outline: Sequence[Outline],
    resources: Resources,
    model: bl.Model | None,
    progress: bool,
) -> Iterator[Pool]:
    """The pool that `resources` ask for, with its model loaded."""
    if not resources.uses_ray:
        if model is None:
            inform(f"Loading {plan.protocol.model}", progress)
            model = load(plan.protocol, resources.device)
        else:
            model = model.with_template(plan.protocol.chat_template_kwargs, plan.protocol.date)
        yield OwnProcess(Worker(plan.study, stages, model))
        return
    if find_spec("ray") is None:
        raise bl.BridgelensError(
            "--workers and --ray need the extra bridgelens[ray]. In a clone, install it with "
            "pip install '.[ray]'."
        )

    from .actors import Actors
    from .cluster import connect
    from .job import Job

    job = Job.of(plan, resources.device)
    with connect(resources) as claims:
        actors = Actors(job, claims, outline, progress)
        try:
            actors.start()
            yield actors
        finally:
            actors.stop()
