"""Whether a folder holds this very run, and how far it has got."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bridgelens import BridgelensError

from ..config import study_code
from ..config.protocol import Plan
from ..execution.worker import Placement
from ..store.folder import Folder, stored_manifest
from ..store.manifest import Manifest, Outline, changed_items
from ..utils.differences import bullets, differences
from ..utils.model_names import changed_folders, respell


def find_resumable(path: Path, plan: Plan, outline: Sequence[Outline]) -> Manifest | None:
    """The manifest of this same run, or None for a free folder. Any other folder is refused."""
    manifest = stored_manifest(path)
    if manifest is None:
        return None
    if manifest.protocol.study == plan.protocol.study:
        _require_same_version(path, manifest, plan)
    # Two names may stand for one commit, so revisions are compared once the model is loaded.
    old, new = manifest.protocol.hashed_settings(), plan.protocol.hashed_settings()
    old |= {"revision": new["revision"], "dtype": new["dtype"] and manifest.dtype}
    old["model"] = respell(old["model"], like=new["model"])
    old["date"] = new.setdefault("date", None) and manifest.date
    _refuse_if(path, differences(old, new) or changed_items(manifest.stages, outline))
    return manifest


def _require_same_version(path: Path, manifest: Manifest, plan: Plan) -> None:
    if manifest.has_version_of(type(plan.study)):
        return
    if is_finished(Folder(path, manifest)):
        state, fix = "a finished", "`bridgelens report` shows the results that it stored."
    else:
        state, fix = "an unfinished", "To finish it, install the version that began it."
    raise BridgelensError(
        f"{path} holds {state} run from {manifest.version_text} of the study "
        f"{plan.protocol.study}, whose method has changed since. Its rows are left as they are. "
        f"{fix} To use the current method, give --out a new folder."
    )


def require_same_code(path: Path, manifest: Manifest, plan: Plan) -> None:
    """Rows that other code made may differ from those that the study makes now."""
    last = manifest.attempts[-1]
    is_same = last.code_hash == study_code.code_digest(type(plan.study))
    is_same &= last.helpers_hash in (None, study_code.helpers_digest(plan.study))
    if not (is_same or plan.allow_changed_code):
        raise BridgelensError(
            f"The study's code has changed since the rows in {path} were made, so they may not be "
            "the rows that it makes now. Give --out a new folder to compute them again. If your "
            "change cannot affect those rows, add --allow-changed-code to keep them (in Python, "
            "allow_changed_code=True)."
        )


def require_same_folders(path: Path, manifest: Manifest, model_hashes: Mapping[str, str]) -> None:
    _refuse_if(path, changed_folders(manifest.model_hashes, model_hashes))


def pin_plan(plan: Plan, manifest: Manifest | None) -> Plan:
    """The plan with the commit, dtype and date that its run began with, where it leaves them open.

    A branch on the hub moves on, as does the clock, and another device has another default dtype.
    """
    if manifest is None:
        return plan
    began: dict[str, str | None] = {"dtype": manifest.dtype, "date": manifest.day}
    if plan.protocol.revision in (None, manifest.protocol.revision):
        began["revision"] = manifest.revision
    return replace(plan, protocol=plan.protocol.model_copy(update=began))


def require_same_model(path: Path, manifest: Manifest, setup: Placement) -> None:
    if manifest.fingerprint is None or setup.weights is None:
        raise BridgelensError(
            f"{path} already holds rows, and the model carried hooks then or does now. There is no "
            "telling whether they act alike, so give `out` a new folder."
        )
    stored = manifest.model_dump(include={"revision", "dtype", "chat_template_kwargs"})
    stored |= {"weights": manifest.fingerprint, "date": manifest.day}
    _refuse_if(path, differences(stored, setup.loaded()))


def model_may_differ(manifest: Manifest, plan: Plan) -> bool:
    """Only its weights can tell whether a model on disk or in memory is still the same one."""
    asked = plan.protocol
    is_local = manifest.held or Path(asked.model).expanduser().exists()
    return is_local or asked.revision != manifest.protocol.revision


def is_finished(folder: Folder) -> bool:
    return not any(
        folder.missing(stage) or (stage.fits and not folder.has_artifact(stage))
        for stage in folder.manifest.stages
    )


def _refuse_if(path: Path, changes: Sequence[str]) -> None:
    if changes:
        raise BridgelensError(
            f"{path} holds another run. From that one to this, these differ:{bullets(changes)}\n"
            "Give --out a new folder, or resume with what that run had."
        )
