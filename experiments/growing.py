"""Raising a run's `n`, and keeping the rows that it already has."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bridgelens import BridgelensError
from bridgelens.designs import Artifact, Stage
from bridgelens.identity import digest

from .folder import LOCK, MANIFEST, Folder
from .manifest import Manifest, Outline, changed_items, outlines
from .model_names import respelled
from .protocol import Plan
from .stored_results import RESULTS

EARLIER = "earlier"
"""The subfolder in which a run keeps its smaller selves, each a whole run folder."""


def outgrown(manifest: Manifest, plan: Plan) -> bool:
    """Whether the plan is that run with a larger `n`."""
    old, new = manifest.protocol.essence(), plan.protocol.essence()
    old["model"] = respelled(old["model"], like=new["model"])
    is_same = old | {"n": new["n"]} == new and old["n"] < new["n"]
    return is_same and plan.study.grows and manifest.has_version_of(type(plan.study))


def set_aside(path: Path, manifest: Manifest) -> None:
    """Copy a run into its own subfolder, then clear its place. The caller holds the lock."""
    kept = path / EARLIER / f"n-{manifest.protocol.n}"
    if not kept.exists():
        draft = kept.with_name(f"{kept.name}.draft")
        ignored = shutil.ignore_patterns(EARLIER, LOCK)
        shutil.copytree(path, draft, ignore=ignored, dirs_exist_ok=True)
        draft.rename(kept)
    for part in ("trials", "artifacts"):
        shutil.rmtree(path / part, ignore_errors=True)
    for stale in path.iterdir():  # Reports that were written from those rows.
        is_report = stale.suffix in (".csv", ".html") or stale.name == RESULTS
        copy = kept / stale.name
        if is_report and copy.is_file() and stale.read_bytes() == copy.read_bytes():
            stale.unlink()


@dataclass(frozen=True)
class Source:
    """A smaller run of the same protocol, model and code."""

    folder: Folder
    stages: Mapping[str, Stage]

    def lend(
        self, target: Folder, outline: Outline, stage: Stage, artifacts: Mapping[str, Artifact]
    ) -> int:
        """Copy the shards that the target lacks and would compute alike. Returns their items."""
        theirs = {one.name: one for one in self.folder.manifest.stages}
        used = artifacts.keys() & stage._used([one.name for one in target.manifest.stages])
        if stage.name not in theirs or not all(
            name in theirs and self._agrees(theirs[name], artifacts[name]) for name in used
        ):
            return 0
        gaps, items, lent = target.missing(outline), self.stages[stage.name].items, 0
        for span, file in self.folder.shards(theirs[stage.name])[0].items():
            some = slice(span.start, span.stop)
            is_lacking = any(gap.start <= span.start and span.stop <= gap.stop for gap in gaps)
            if is_lacking and digest(items[some]) == digest(stage.items[some]):
                target.write_shard(outline, span, file.read_bytes())
                lent += len(span)
        return lent

    def _agrees(self, outline: Outline, now: Artifact) -> bool:
        if not self.folder.has_artifact(outline):
            return False
        was = self.folder.artifact(outline)
        return (
            was.tensors.keys() == now.tensors.keys()
            and all(tensor.equal(now.tensors[name]) for name, tensor in was.tensors.items())
            and all(key in now.data and now.data[key] == value for key, value in was.data.items())
        )


def sources(plan: Plan, run: Manifest, places: Sequence[Path]) -> list[Source]:
    """The runs in these folders that have rows for this one, the largest first.

    A frozen run takes none, since they were made before its freeze.
    """
    found = [] if run.frozen or run.fingerprint is None else list(_sources(plan, run, places))
    return sorted(found, key=lambda source: -source.folder.manifest.protocol.n)


def _sources(plan: Plan, run: Manifest, places: Sequence[Path]) -> Iterator[Source]:
    for place in places:
        with suppress(BridgelensError, OSError):  # A folder that is no sound run lends nothing.
            other = Manifest.read(place / MANIFEST)
            if outgrown(other, plan) and (other.made_with, other.day) == (run.made_with, run.day):
                stages = plan.study.stages(other.protocol.n, other.protocol.seed)
                if not changed_items(other.stages, outlines(stages)):
                    yield Source(Folder(place, other), {stage.name: stage for stage in stages})
