"""Freezing a protocol before it runs, and holding a run to it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from bridgelens import BridgelensError
from bridgelens.designs import Study

from ..config import study_code
from ..config.protocol import SHIPPED, Plan
from ..utils import files
from ..utils.differences import bullets, differences
from ..utils.model_names import changed_folders, folder_hashes, respell
from .manifest import Frozen, ProtocolFile, changed_items, outlines


def frozen_path(plan: Plan) -> Path:
    return plan.home / f"{plan.name}.frozen.json"


def freeze(plan: Plan) -> Frozen:
    """Write the plan's frozen file. One that is there already stands, and keeps its date."""
    fresh, standing = _as_it_stands(plan), find(plan)
    if standing is None:
        files.write(frozen_path(plan), fresh.text())
        return fresh
    if changes := departures(standing, fresh, type(plan.study)):
        raise BridgelensError(
            f"{frozen_path(plan)} already freezes this protocol, which has changed since:"
            f"{bullets(changes)}\nSave the new one under another name, or delete that file."
        )
    return standing


def require_match(plan: Plan) -> None:
    """Refuse to start a frozen protocol in any other form than the one that was frozen."""
    frozen = find(plan)
    if frozen and (changes := departures(frozen, _as_it_stands(plan), type(plan.study))):
        source = plan.name if plan.path is None or plan.path.parent == SHIPPED else plan.path.name
        raise BridgelensError(
            f"This run differs from what was frozen in {frozen_path(plan)}:{bullets(changes)}\n"
            "Undo these changes to run the frozen protocol. For an exploratory run, put the line "
            f'extends = "{source}" in a new TOML file, and run that file with the same options.'
        )


def _as_it_stands(plan: Plan) -> Frozen:
    protocol, study = plan.protocol, plan.study
    return Frozen(
        protocol=protocol,
        protocol_hash=protocol.hash(),
        stages=outlines(study.stages(protocol.n, protocol.seed)),
        code_hash=study_code.code_digest(type(study)),
        helpers_hash=study_code.helpers_digest(study),
        model_hashes=folder_hashes({"model": protocol.model, **study.other_models()}),
    )


def find(plan: Plan) -> Frozen | None:
    return Frozen.read(frozen_path(plan)) if plan.path and frozen_path(plan).exists() else None


def departures(
    frozen: Frozen, actual: ProtocolFile, kind: type[Study], code_hashes: Iterable[str] = ()
) -> list[str]:
    """How a run differs from what was frozen, under today's code and any that made its rows."""
    left_open = {} if frozen.protocol.date else {"date": None}
    old, new = (x.protocol.hashed_settings() | left_open for x in (frozen, actual))
    changes = differences(old | {"model": respell(old["model"], like=new["model"])}, new)
    changes = changes or changed_items(frozen.stages, actual.stages)
    changes = changes or changed_folders(frozen.model_hashes, actual.model_hashes)
    has_same_helpers = frozen.helpers_hash in (None, actual.helpers_hash)
    if not (
        has_same_helpers and {frozen.code_hash, *code_hashes} == {study_code.code_digest(kind)}
    ):
        changes.append("the study's code")
    return changes
