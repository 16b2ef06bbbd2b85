"""Running a study's stages into a run folder, from wherever the last attempt stopped."""

from __future__ import annotations

import gc
import glob
import time
from pathlib import Path

import bridgelens as bl
from bridgelens.designs import Artifact

from . import files, freezing, growing, resuming, study_code, terminal
from .differences import bullets
from .execution import memory, scheduling
from .execution.pool import Pool, opened
from .execution.resources import Resources
from .execution.sizing import sizers
from .execution.worker import Setup
from .folder import Folder, locked, stored_manifest
from .manifest import Manifest, Sitting, outlines
from .model_names import folder_hashes, spellings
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
    path = default_folder(plan) if out is None else Path(out).expanduser()
    # Default folders differ in their hash alone, and one of them may hold a smaller run.
    beside = [] if out else sorted(path.parent.glob(f"{glob.escape(path.name[:-8])}*"))
    writer = _Writer(plan, path, beside, resources, terminal.Logger(quiet=not progress))
    if not writer.stored():  # before the lock, whose file would be a change to the folder
        freezing.require_match(plan)
    with locked(path):
        started = time.monotonic()
        writer.complete(model)
        del writer  # The model and the items make room for the report.
        if time.monotonic() > started + 10:  # In a short run, collecting costs more than it frees.
            gc.collect()
        memory.release()
        result = Run(path, plan.study)
        result._write()
    return result


def default_folder(plan: Plan) -> Path:
    """Another spelling of a model's folder leads to the same run folder, if that exists."""
    name = f"{files.slug(plan.name)}-{files.slug(plan.protocol.model)}"
    protocols = (
        plan.protocol.model_copy(update={"model": m}) for m in spellings(plan.protocol.model)
    )
    folders = [Path("runs", f"{name}-{protocol.hash()[:8]}") for protocol in protocols]
    return next(filter(Path.exists, folders), folders[0])


class _Writer:
    def __init__(
        self,
        plan: Plan,
        path: Path,
        beside: list[Path],
        resources: Resources,
        logger: terminal.Logger,
    ) -> None:
        self.beside = beside
        self.plan, self.path, self.resources, self.logger = plan, path, resources, logger
        self.stages = plan.study.stages(plan.protocol.n, plan.protocol.seed)
        self.outline = outlines(self.stages)
        self.model_hashes = folder_hashes(plan.study._other_models())
        for caution in [*(plan.reading.notes if plan.reading else ()), *plan.study.cautions()]:
            logger.warn(caution)

    def stored(self) -> Manifest | None:
        """The manifest of this run, if the folder holds it and not a smaller one."""
        if self._smaller() or not (found := resuming.resumable(self.path, self.plan, self.outline)):
            return None
        resuming.require_same_folders(self.path, found, self.model_hashes)
        resuming.require_same_code(self.path, found, self.plan)
        return found

    def _smaller(self) -> Manifest | None:
        manifest = stored_manifest(self.path)
        return manifest if manifest and growing.outgrown(manifest, self.plan) else None

    def complete(self, model: bl.Model | None) -> None:
        """See that the folder holds every row and artifact. The caller holds the lock."""
        plan, path, manifest = self.plan, self.path, self.stored()
        finished = manifest is not None and resuming.is_finished(Folder(path, manifest))
        if manifest and finished and not (model or resuming.model_may_differ(manifest, plan)):
            self._tidied(manifest)
        else:
            smaller = self._smaller()
            plan = resuming.pinned(plan, manifest or smaller)
            with opened(
                plan, self.stages, self.outline, self.resources, model, self.logger
            ) as pool:
                if smaller:
                    resuming.require_same_model(path, smaller, pool.setups[0])
                    growing.set_aside(path, smaller)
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
        protocol, study = self.plan.protocol, self.plan.study
        sitting = Sitting(
            device=setup.device,
            versions=setup.versions,
            code_hash=study_code.code_digest(type(study)),
            helpers_hash=study_code.helpers_digest(study),
        )
        version = study_code.version(type(study))
        if stored is not None:
            resuming.require_same_model(self.path, stored, setup)
            stored.resumed.append(sitting)
            stored.format, stored.study_version = Manifest.model_fields["format"].default, version
            return stored
        return Manifest(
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
            model_hashes=self.model_hashes,
            frozen=freezing.find(self.plan),
            study_version=version,
            reading=self.plan.reading,
        )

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
        places = [*self.path.glob(f"{growing.EARLIER}/*"), *self.beside]
        sources = growing.sources(self.plan, folder.manifest, places)
        for number, outline in enumerate(folder.manifest.stages):
            folder.discard_unsound(outline)  # those made with an artifact that was just fitted anew
            stage = self.stages[number]
            for source in sources:
                if lent := source.lend(folder, outline, stage, artifacts):
                    n = source.folder.manifest.protocol.n
                    self.logger.say(
                        f"{stage.name}: {lent} items are taken from the run with n = {n}"
                    )
                    folder.manifest.reused = sorted({*folder.manifest.reused, n})
                    folder.write_manifest()
            gaps = folder.missing(outline)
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
