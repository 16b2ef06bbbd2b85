"""Running one protocol on several seeds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from bridgelens import BridgelensError
from bridgelens.designs import Study
from bridgelens.tools.identity import digest

from ..config import studies
from ..config.protocol import Plan, Protocol
from ..execution.resources import Resources
from ..results.pooled import POOLED, Pooled, require_new_items
from ..results.run import Run
from ..store import freezing
from ..store.folder import MANIFEST
from .writer import default_folder, execute

MOST_SEEDS = 1000


def parse_seeds(text: str, first: int) -> list[int]:
    """What --seeds gives: a count of seeds from the protocol's on, or a list with commas."""
    parts = [part.strip() for part in text.split(",")]
    seeds: list[int] = []
    if all(part.isdecimal() and len(part) < 20 for part in parts):
        numbers = list(map(int, parts))
        many = min(numbers[0], MOST_SEEDS + 1)
        seeds = numbers if numbers[1:] else list(range(first, first + many))
    if not 2 <= len(set(seeds)) == len(seeds) <= MOST_SEEDS:
        raise BridgelensError(
            f"--seeds {text!r:.80} does not give from 2 to {MOST_SEEDS} different seeds. Give how "
            "many, as in --seeds 4, or which, as in --seeds 1,2,5."
        )
    return seeds


def run_seeds(
    plan: Plan, seeds: Sequence[int], out: Path | None, resources: Resources, runs_after: int = 0
) -> Run:
    """Run or resume each seed, and write their pooled report."""
    if type(plan.study).pooled is Study.pooled:
        plan.study.pooled({})  # Its refusal comes before any work.
    each = (plan.protocol.model_dump() | {"seed": seed} for seed in seeds)
    plans = [replace(plan, protocol=studies.validate(Protocol, one, "--seeds")) for one in each]
    require_new_items(plan.study, plan.protocol.n, seeds)
    # A freeze covers one seed. The others repeat the frozen protocol as exploratory runs.
    plans = [one if one.protocol == plan.protocol else replace(one, path=None) for one in plans]
    first = default_folder(plans[0])
    folder = (
        out.expanduser() if out else first.with_name(f"{first.name}-pooled-{digest(seeds)[:4]}")
    )
    foreign = [path for path in folder.glob("*") if not path.name.startswith(("seed-", "."))]
    if (
        folder.is_file()
        or (folder / MANIFEST).exists()
        or (foreign and not (folder / POOLED).exists())
    ):
        raise BridgelensError(
            f"{folder} holds other files than pooled seeds. Give --out a new or empty folder."
        )
    if not (folder / POOLED).exists():
        freezing.require_match(plan)
    runs = [
        execute(one, out and folder / f"seed-{one.protocol.seed}", resources, runs_after=later)
        for one, later in zip(plans, count(runs_after + len(plans) - 1, -1))
    ]
    pooled = Pooled(runs, folder)
    pooled._write()
    return pooled
