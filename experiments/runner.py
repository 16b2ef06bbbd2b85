"""Running a study's stages into a run folder, from wherever the last attempt stopped."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import bridgelens as bl
from bridgelens.designs import Artifact, Stage, Study

from . import files, freezing, studies, terminal
from .folder import Folder, locked, stored_manifest
from .identity import bullets, differences
from .manifest import Manifest, Outline, Sitting, changed_items, outlines
from .protocol import Plan, plan
from .results import Run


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
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> Run:
    """Run or resume a protocol, as `bridgelens run` does, and open its folder.

    `protocol` is a shipped name, a TOML file, or a Study, which needs `model` and `n`. The other
    arguments override it; the keys of `settings` may be dotted.
    """
    held = None
    if isinstance(model, str | os.PathLike):
        model = os.fspath(model)
    elif model is not None:
        if not isinstance(model, bl.Model) or (dtype or device or revision):
            raise bl.BridgelensError(
                "Give `model` a name, a folder or the result of bl.load. A loaded model keeps its "
                "dtype, device and revision, so leave those out."
            )
        held, dtype = model, _dtype(model)
        model = held.name or "unnamed"
    options = {"n": n, "seed": seed, "dtype": dtype, "revision": revision, "batch_size": batch_size}
    return execute(plan(protocol, settings, model=model, **options), out, device, held, progress)


def execute(
    plan: Plan,
    out: str | Path | None,
    device: str | None,
    model: bl.Model | None = None,
    progress: bool = True,
) -> Run:
    """Bring a plan's folder to its end: rows, artifacts, estimates and report."""
    protocol = plan.protocol
    named = f"{files.slug(plan.name)}-{files.slug(protocol.model)}-{protocol.hash()[:8]}"
    path = Path("runs", named) if out is None else Path(out).expanduser()
    stages = plan.study.stages(protocol.n, protocol.seed)
    outline = outlines(stages)
    frozen = freezing.find(plan)
    voice = terminal.Voice(quiet=not progress)
    for caution in plan.study.cautions():
        voice.warn(caution)

    _resumable(path, plan, outline)  # before the lock, whose file would be a change to the folder
    with locked(path):
        manifest = _resumable(path, plan, outline)
        finished = manifest is not None and _is_finished(Folder(path, manifest))
        # Only its weights can tell whether a model on disk or in hand is still the same one.
        if manifest is None or not finished or model or _may_differ(manifest, plan):
            if model is None:
                voice.say(f"Loading {protocol.model}")
                model = bl.load(
                    protocol.model, dtype=protocol.dtype, device=device, revision=protocol.revision
                )
            fresh = _manifest(plan, outline, model)
            if manifest is None:
                manifest = fresh.model_copy(update={"frozen": frozen})
                if frozen and (changes := freezing.departures(frozen, fresh, [fresh.code_hash])):
                    voice.warn(f"This run does not match what was frozen:{bullets(changes)}")
            else:
                _refuse_if(path, differences(_loaded(manifest), _loaded(fresh)))
                if not finished:
                    manifest.resumed.append(Sitting(device=fresh.device, code_hash=fresh.code_hash))

        folder = Folder(path, manifest)
        for stage in manifest.stages:
            if discarded := folder.discard_unsound(stage):
                names = bullets([file.name for file in discarded])
                voice.warn(f"Moved damaged or outdated shards to {path / 'discarded'}:{names}")
        if finished or model is None:
            voice.say(f"{path} already holds every row.")
        else:
            voice.say(f"{'Resuming' if manifest.resumed else 'Running into'} {path}")
            folder.write_manifest()
            _fill(folder, stages, model, protocol.batch_size, voice)
        result = Run(path, plan.study)
        result._write()
    return result


def _fill(
    folder: Folder,
    stages: Sequence[Stage],
    model: bl.Model,
    batch_size: int | None,
    voice: terminal.Voice,
) -> None:
    """Rows and artifacts are always read back from disk, so a resumed run sees the same ones."""
    from torch import OutOfMemoryError

    artifacts: dict[str, Artifact] = {}
    for stage, outline in zip(stages, folder.manifest.stages, strict=True):
        folder.discard_unsound(outline)  # those made with an artifact that was just fitted anew
        size, gaps = batch_size or stage.batch_size, folder.missing(outline)
        spans = [gap[i : i + size] for gap in gaps for i in range(0, len(gap), size)]
        with voice.progress(stage.name, outline.items, sum(map(len, gaps))) as advance:
            for span in spans:
                try:
                    rows = stage.rows(model, stage.items[span.start : span.stop], dict(artifacts))
                except (MemoryError, OutOfMemoryError):
                    raise bl.BridgelensError(
                        f"Memory ran out in stage {stage.name!r}, on a batch of {len(span)}. Give "
                        "the command again with a lower --batch-size: finished batches are kept."
                    ) from None
                folder.write_rows(outline, span, rows)
                advance(len(span))
        if stage.fit is not None:
            if not folder.has_artifact(outline):
                folder.write_artifact(outline, stage.fit(folder.rows(outline), dict(artifacts)))
            artifacts[stage.name] = folder.artifact(outline)


def _resumable(path: Path, plan: Plan, outline: Sequence[Outline]) -> Manifest | None:
    """The manifest of this same run, or None for a free folder. Any other folder is refused."""
    manifest = stored_manifest(path)
    if manifest is None:
        return None
    # A revision or dtype that one of the two left open is compared once the model is loaded.
    old, new = manifest.protocol.essence(), plan.protocol.essence()
    old |= {"revision": new["revision"], "dtype": new["dtype"] and manifest.dtype}
    _refuse_if(path, differences(old, new) or changed_items(manifest.stages, outline))
    return manifest


def _refuse_if(path: Path, changes: Sequence[str]) -> None:
    if changes:
        raise bl.BridgelensError(
            f"{path} holds another run. From that one to this, these differ:{bullets(changes)}\n"
            "Give --out a new folder, or resume with what that run had."
        )


def _is_finished(folder: Folder) -> bool:
    return not any(
        folder.missing(stage) or (stage.fits and not folder.has_artifact(stage))
        for stage in folder.manifest.stages
    )


def _may_differ(manifest: Manifest, plan: Plan) -> bool:
    asked = plan.protocol
    return asked.revision != manifest.protocol.revision or Path(asked.model).expanduser().exists()


def _manifest(plan: Plan, outline: list[Outline], model: bl.Model) -> Manifest:
    return Manifest(
        name=plan.name,
        protocol=plan.protocol,
        protocol_hash=plan.protocol.hash(),
        stages=outline,
        code_hash=studies.code_digest(type(plan.study)),
        model=plan.protocol.model,
        revision=model.revision,
        dtype=_dtype(model),
        fingerprint=model.fingerprint,
        device=str(model.device),
        seed=plan.protocol.seed,
    )


def _loaded(manifest: Manifest) -> dict[str, Any]:
    return manifest.model_dump(include={"revision", "dtype"}) | {"weights": manifest.fingerprint}


def _dtype(model: bl.Model) -> str:
    return str(model.dtype).removeprefix("torch.")
