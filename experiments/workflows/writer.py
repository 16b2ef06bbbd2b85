"""Running a study's stages into a run folder, from wherever the last attempt stopped."""

from __future__ import annotations

import gc
import time
from contextlib import nullcontext
from pathlib import Path

from pandas import DataFrame

import bridgelens as bl
from bridgelens.designs import Artifact
from bridgelens.utils.devices import release

from ..config import study_code
from ..config.protocol import Plan
from ..execution import scheduling
from ..execution.pool import Pool
from ..execution.progress import Bar, Clock
from ..execution.resources import Resources
from ..execution.sizing import sizers
from ..execution.starting import start_pool
from ..execution.worker import Placement
from ..results.run import Run
from ..store import freezing, rows
from ..store.folder import Folder, lock_folder
from ..store.manifest import Attempt, Manifest, outlines
from ..utils import files
from ..utils.console import inform, warn
from ..utils.differences import bullets
from ..utils.model_names import folder_hashes
from . import resuming


def execute(
    plan: Plan,
    out: str | Path | None,
    resources: Resources,
    model: bl.Model | None = None,
    progress: bool = True,
    runs_after: int = 0,
) -> Run:
    """Bring a plan's folder to its end: rows, artifacts, estimates and report.

    The time that is shown as left includes so many `runs_after` this one.
    """
    path = default_folder(plan) if out is None else Path(out).expanduser()
    writer = _Writer(plan, path, resources, progress, runs_after)
    if not writer.find_manifest():  # before the lock, whose file would be a change to the folder
        freezing.require_match(plan)
    with lock_folder(path):
        started = time.monotonic()
        writer.complete(model)
        del writer  # The model and the items make room for the report.
        if time.monotonic() > started + 10:  # In a short run, collecting costs more than it frees.
            gc.collect()
        release()
        result = Run(path, plan.study)
        result._write()
    return result


def default_folder(plan: Plan) -> Path:
    model, protocol = files.slug(plan.protocol.model), plan.protocol.hash()[:8]
    return Path("runs", f"{files.slug(plan.name)}-{model}-{protocol}")


class _Writer:
    def __init__(
        self, plan: Plan, path: Path, resources: Resources, progress: bool, runs_after: int
    ) -> None:
        self.runs_after = runs_after
        self.plan, self.path, self.resources, self.progress = plan, path, resources, progress
        self.stages = plan.study.stages(plan.protocol.n, plan.protocol.seed)
        self.outline = outlines(self.stages)
        self.model_hashes = folder_hashes(plan.study.other_models())
        warn(*plan.notes, *plan.study.cautions())

    def find_manifest(self) -> Manifest | None:
        """The manifest of this run, if the folder holds it."""
        if not (found := resuming.find_resumable(self.path, self.plan, self.outline)):
            return None
        resuming.require_same_folders(self.path, found, self.model_hashes)
        resuming.require_same_code(self.path, found, self.plan)
        return found

    def complete(self, model: bl.Model | None) -> None:
        """See that the folder holds every row and artifact. The caller holds the lock."""
        plan, path, manifest = self.plan, self.path, self.find_manifest()
        finished = manifest is not None and resuming.is_finished(Folder(path, manifest))
        if manifest and finished and not (model or resuming.model_may_differ(manifest, plan)):
            self._discard_unsound(manifest)
        else:
            plan = resuming.pin_plan(plan, manifest)
            with start_pool(
                plan, self.stages, self.outline, self.resources, model, self.progress
            ) as pool:
                folder = self._discard_unsound(
                    self._manifest(manifest, pool.setups[0], model is not None)
                )
                if not finished:
                    inform(f"{'Resuming' if manifest else 'Running into'} {path}", self.progress)
                    warn(*folder.manifest.thinking_note)
                    folder.write_manifest()
                    self._fill(folder, pool)
        if finished:
            inform(f"{path} already holds every row.", self.progress)

    def _manifest(self, stored: Manifest | None, setup: Placement, held: bool) -> Manifest:
        protocol, study = self.plan.protocol, self.plan.study
        attempt = Attempt(
            device=setup.device,
            versions=setup.versions,
            code_hash=study_code.code_digest(type(study)),
            helpers_hash=study_code.helpers_digest(study),
        )
        version = study_code.version(type(study))
        if stored is not None:
            resuming.require_same_model(self.path, stored, setup)
            stored.resumed.append(attempt)
            stored.format, stored.study_version = Manifest.model_fields["format"].default, version
            return stored
        return Manifest(
            **dict(attempt),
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

    def _discard_unsound(self, manifest: Manifest) -> Folder:
        folder = Folder(self.path, manifest)
        for stage in manifest.stages:
            if discarded := folder.discard_unsound(stage):
                where, names = self.path / "discarded", bullets([f.name for f in discarded])
                warn(f"Moved damaged or outdated shards to {where}:{names}")
        return folder

    def _fill(self, folder: Folder, pool: Pool) -> None:
        """Rows and artifacts are read back from disk, so a resumed run sees the same ones."""
        artifacts: dict[str, Artifact] = {}
        trials: dict[str, DataFrame] = {}
        clock = Clock(self.stages, self.runs_after)
        for number, outline in enumerate(folder.manifest.stages):
            folder.discard_unsound(outline)  # those made with an artifact that was just fitted anew
            stage, done = self.stages[number], 0
            for size in stage.looks or [outline.items]:
                if stage.wanted and not stage.wanted(
                    trials | {stage.name: folder.rows(outline, done)}
                ):
                    break
                clock.reach(number, done)
                self._run(folder, pool, number, size, artifacts, clock)
                done = size
            for gap in folder.missing(outline):
                if gap.start >= done:  # A shard without rows marks these items as skipped.
                    folder.write_shard(outline, gap, rows.encode(stage.name, []))
            if any(later.wanted for later in self.stages[number + 1 :]):
                trials[stage.name] = folder.rows(outline)
            if stage.fit is not None:
                if not folder.has_artifact(outline):
                    folder.write_artifact(outline, stage.fit(folder.rows(outline), dict(artifacts)))
                artifacts[stage.name] = folder.artifact(outline)

    def _run(
        self,
        folder: Folder,
        pool: Pool,
        number: int,
        size: int,
        artifacts: dict[str, Artifact],
        clock: Clock,
    ) -> None:
        """Compute the rows that a stage's first `size` items lack."""
        stage, outline = self.stages[number], folder.manifest.stages[number]
        gaps = [gap[: size - gap.start] for gap in folder.missing(outline) if gap.start < size]
        left = sum(map(len, gaps))
        asked = self.plan.protocol.batch_size, self.resources.budget
        sized = sizers(stage, left, pool.setups, *asked)
        bar = Bar(stage.name, size, left, clock)
        with bar.show(pool.under_way) if self.progress and left else nullcontext():
            for span, batch in scheduling.batches(pool, number, stage.name, gaps, sized, artifacts):
                folder.write_shard(outline, span, batch.parquet)
                bar.advance(len(span), batch.tokens)
