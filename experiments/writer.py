"""Running a study's stages into a run folder, from wherever the last attempt stopped."""

from __future__ import annotations

import gc
import time
from pathlib import Path

import torch

import bridgelens as bl
from bridgelens.designs import Artifact

from . import files, freezing, resuming, study_code, terminal
from .differences import bullets
from .execution import scheduling
from .execution.memory import Meter
from .execution.pool import Pool, opened
from .execution.resources import Resources
from .execution.sizing import sizers
from .execution.worker import Setup
from .folder import Folder, locked, stored_manifest
from .manifest import Manifest, Sitting, outlines
from .model_names import spellings
from .progress import Bar
from .protocol import Plan
from .results import Run


def execute(
    plan: Plan,
    out: str | Path | None,
    resources: Resources,
    model: bl.Model | None = None,
    progress: bool = True,
) -> Run:
    """Bring a plan's folder to its end: rows, artifacts, estimates and report."""
    path = _default_folder(plan) if out is None else Path(out).expanduser()
    writer = _Writer(plan, path, resources, terminal.Logger(quiet=not progress))
    writer.stored()  # before the lock, whose file would be a change to the folder
    with locked(path):
        started = time.monotonic()
        writer.complete(model)
        del writer  # The model and the items make room for the report.
        if time.monotonic() > started + 10:  # In a short run, collecting costs more than it frees.
            gc.collect()
        Meter(torch.device("cpu")).release()
        result = Run(path, plan.study)
        result._write()
    return result


def _default_folder(plan: Plan) -> Path:
    """A run from before protocols had dates goes on in its folder, though it now inherits one."""
    name = f"{files.slug(plan.name)}-{files.slug(plan.protocol.model)}"

    def folder(**changes: str | None) -> Path:
        return Path("runs", f"{name}-{plan.protocol.model_copy(update=changes).hash()[:8]}")

    for model in spellings(plan.protocol.model):
        if (dated := folder(model=model)).exists():
            return dated
        earlier = stored_manifest(undated := folder(model=model, date=None))
        if earlier and earlier.date is None:
            return undated
    return folder()


class _Writer:
    def __init__(
        self, plan: Plan, path: Path, resources: Resources, logger: terminal.Logger
    ) -> None:
        self.plan, self.path, self.resources, self.logger = plan, path, resources, logger
        self.stages = plan.study.stages(plan.protocol.n, plan.protocol.seed)
        self.outline = outlines(self.stages)
        self.frozen = freezing.find(plan)
        for caution in [*(plan.reading.notes if plan.reading else ()), *plan.study.cautions()]:
            logger.warn(caution)

    def stored(self) -> Manifest | None:
        return resuming.resumable(self.path, self.plan, self.outline)

    def complete(self, model: bl.Model | None) -> None:
        """See that the folder holds every row and artifact. The caller holds the lock."""
        plan, path, manifest = self.plan, self.path, self.stored()
        finished = manifest is not None and resuming.is_finished(Folder(path, manifest))
        if manifest and finished and not (model or resuming.model_may_differ(manifest, plan)):
            self._tidied(manifest)
        else:
            plan = resuming.pinned(plan, manifest)
            with opened(
                plan, self.stages, self.outline, self.resources, model, self.logger
            ) as pool:
                folder = self._tidied(self._manifest(manifest, pool.setups[0], model is not None))
                if not finished:
                    self.logger.say(f"{'Resuming' if manifest else 'Running into'} {path}")
                    for note in folder.manifest.thinking_note:
                        self.logger.warn(note)
                    folder.write_manifest()
                    self._fill(folder, pool)
        if finished:
            self.logger.say(f"{path} already holds every row.")

    def _manifest(self, stored: Manifest | None, setup: Setup, held: bool) -> Manifest:
        protocol, kind = self.plan.protocol, type(self.plan.study)
        code_hash = study_code.code_digest(kind)
        sitting = Sitting(device=setup.device, versions=setup.versions, code_hash=code_hash)
        if stored is not None:
            resuming.require_same_model(self.path, stored, setup)
            stored.resumed.append(sitting)
            return stored
        fresh = Manifest(
            **dict(sitting),
            name=self.plan.name,
            protocol=protocol,
            protocol_hash=protocol.hash(),
            stages=self.outline,
            model=protocol.model,
            revision=setup.revision,
            dtype=setup.dtype,
            chat_template_kwargs=setup.chat_template_kwargs,
            date=setup.date,
            fingerprint=setup.weights,
            held=held,
            seed=protocol.seed,
            frozen=self.frozen,
            reading=self.plan.reading,
        )
        if self.frozen and (changes := freezing.departures(self.frozen, fresh, kind)):
            self.logger.warn(f"This run does not match what was frozen:{bullets(changes)}")
        return fresh

    def _tidied(self, manifest: Manifest) -> Folder:
        folder = Folder(self.path, manifest)
        for stage in manifest.stages:
            if discarded := folder.discard_unsound(stage):
                where, names = self.path / "discarded", bullets([f.name for f in discarded])
                self.logger.warn(f"Moved damaged or outdated shards to {where}:{names}")
        return folder

    def _fill(self, folder: Folder, pool: Pool) -> None:
        """Rows and artifacts are read back from disk, so a resumed run sees the same ones."""
        artifacts: dict[str, Artifact] = {}
        asked = self.plan.protocol.batch_size, self.resources.budget
        for number, outline in enumerate(folder.manifest.stages):
            folder.discard_unsound(outline)  # those made with an artifact that was just fitted anew
            stage, gaps = self.stages[number], folder.missing(outline)
            left = sum(map(len, gaps))
            sized = sizers(stage, left, pool.setups, *asked)
            with Bar(self.logger, stage.name, outline.items, left).shown(pool.under_way) as bar:
                for span, batch in scheduling.batches(
                    pool, number, stage.name, gaps, sized, artifacts, self.logger
                ):
                    folder.write_shard(outline, span, batch.parquet)
                    bar.advance(len(span), batch.tokens)
            if stage.fit is not None:
                if not folder.has_artifact(outline):
                    folder.write_artifact(outline, stage.fit(folder.rows(outline), dict(artifacts)))
                artifacts[stage.name] = folder.artifact(outline)
