"""Freezing a protocol before it runs, and holding a run to it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from bridgelens import BridgelensError

from . import files, studies
from .identity import bullets, differences
from .manifest import Frozen, Record, changed_items, outlines
from .protocol import Plan


def frozen_path(plan: Plan) -> Path:
    return plan.home / f"{plan.name}.frozen.json"


def freeze(plan: Plan) -> Frozen:
    """Write the plan's frozen file. One that is there already stands, and keeps its date."""
    protocol = plan.protocol
    fresh = Frozen(
        protocol=protocol,
        protocol_hash=protocol.hash(),
        stages=outlines(plan.study.stages(protocol.n, protocol.seed)),
        code_hash=studies.code_digest(type(plan.study)),
    )
    standing = find(plan)
    if standing is None:
        files.write(frozen_path(plan), fresh.text())
        return fresh
    if changes := departures(standing, fresh, [fresh.code_hash]):
        raise BridgelensError(
            f"{frozen_path(plan)} already freezes this protocol, which has changed since:"
            f"{bullets(changes)}\nSave the new one under another name, or delete that file."
        )
    return standing


def find(plan: Plan) -> Frozen | None:
    return Frozen.read(frozen_path(plan)) if plan.path and frozen_path(plan).exists() else None


def departures(frozen: Frozen, actual: Record, code_hashes: Iterable[str]) -> list[str]:
    """How a run differs from what was frozen, given each version of the code that touched it."""
    changes = differences(frozen.protocol.essence(), actual.protocol.essence())
    changes = changes or changed_items(frozen.stages, actual.stages)
    if set(code_hashes) != {frozen.code_hash}:
        changes.append("the study's code")
    return changes
