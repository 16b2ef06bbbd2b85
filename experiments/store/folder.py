"""A run folder on disk: its lock, its shards of trial rows and its artifacts.

A shard's name holds its stage, its range of items and a checksum. The checksum covers the file
and all that its rows depend on, so one test finds shards that are damaged, that come from another
run, or that were made with an artifact which has since been fitted again.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout

from bridgelens import BridgelensError
from bridgelens.designs import Artifact
from bridgelens.tools.identity import digest
from bridgelens.utils.writing import UNFINISHED, cannot_write

from ..utils import files
from .manifest import STAGE_NAME, Manifest, Outline
from .rows import decode

MANIFEST = "manifest.json"
LOCK = ".lock"
_CLUTTER = (LOCK, UNFINISHED, ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep")
_SHARD = re.compile(rf"({STAGE_NAME})\.(\d+)-(\d+)\.[0-9a-f]{{16}}\.parquet")


def stored_manifest(path: Path) -> Manifest | None:
    """The manifest of the run in a folder, or None if a new run may have the folder."""
    if (path / MANIFEST).is_file():
        return Manifest.read(path / MANIFEST)
    if path.exists() and not path.is_dir():
        raise BridgelensError(f"{path} is a file. Give --out a new or empty folder.")
    foreign = sorted(p.name for p in path.glob("*") if not any(map(p.match, _CLUTTER)))
    if foreign:
        raise BridgelensError(
            f"{path} is not a run folder and holds other files, such as {foreign[0]}. "
            "Give --out a new or empty folder."
        )
    return None


@contextmanager
def lock_folder(path: Path) -> Iterator[None]:
    """Be a folder's only writer. A new run that fails before its first rows leaves no trace."""
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    lock = FileLock(path / LOCK, blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise BridgelensError(
            f"Another bridgelens is writing to {path}. Wait for it, or use another folder."
        ) from None
    except OSError as error:
        raise cannot_write(path, error) from None
    was_new = not (path / MANIFEST).exists()
    try:
        for draft in path.rglob(UNFINISHED):
            draft.unlink()
        yield
    except BaseException:
        if was_new and not any(path.glob("trials/*")) and not any(path.glob("artifacts/*")):
            (path / MANIFEST).unlink(missing_ok=True)
            for left in (path / "trials", path / "artifacts", path / LOCK, *made):
                with suppress(OSError):
                    left.rmdir() if left.is_dir() else left.unlink()
        raise
    finally:
        lock.release()


class Folder:
    """The files of one run. Only the holder of the lock calls the methods that write."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest

    def write_manifest(self) -> None:
        files.write(self.path / MANIFEST, self.manifest.text())

    def shards(self, stage: Outline) -> tuple[dict[range, Path], list[Path]]:
        """A stage's sound shards in order, no two with an item in common; then the others."""
        named = ((_SHARD.fullmatch(file.name), file) for file in self.path.glob("trials/*"))
        found = sorted((int(m[2]), int(m[3]), f) for m, f in named if m and m[1] == stage.name)
        sound, unsound, reached = {}, [], 0
        for start, stop, file in found:
            span = range(start, stop)
            if start >= reached and file == self._shard_path(stage, span, file.read_bytes()):
                sound[span], reached = file, stop
            else:
                unsound.append(file)
        return sound, unsound

    def missing(self, stage: Outline) -> list[range]:
        """The stretches of a stage's items that have no sound shard."""
        spans = self.shards(stage)[0]
        starts = [0, *(span.stop for span in spans)]
        stops = [*(span.start for span in spans), stage.items]
        return [gap for gap in map(range, starts, stops) if gap]

    def discard_unsound(self, stage: Outline) -> list[Path]:
        """Move bad shards aside, so that trials/ holds each row once for any reader."""
        unsound = self.shards(stage)[1]
        for file in unsound:
            (self.path / "discarded").mkdir(exist_ok=True)
            shutil.move(file, self.path / "discarded" / f"{file.name}.bad")
        return unsound

    def write_shard(self, stage: Outline, span: range, parquet: bytes) -> None:
        files.write(self._shard_path(stage, span, parquet), parquet)

    def rows(self, stage: Outline, items: int | None = None) -> pd.DataFrame:
        """The rows of a stage, or of its first `items`, in order: all of them, or an error."""
        items = stage.items if items is None else items
        shards = {span: file for span, file in self.shards(stage)[0].items() if span.start < items}
        if (found := sum(map(len, shards))) < items:
            raise BridgelensError(
                f"Stage {stage.name!r} in {self.path} has lost shards, and holds {found} of "
                f"{stage.items} items. Give the run's command again to compute the rest."
            )
        return decode(stage.name, map(Path.read_bytes, shards.values()))

    def rows_hash(self) -> str:
        """Changes whenever any row does, since the name of a shard holds its checksum."""
        stages = self.manifest.stages
        return digest([file.name for stage in stages for file in self.shards(stage)[0].values()])

    def has_artifact(self, stage: Outline) -> bool:
        paths = self._artifact_paths(stage)
        contents = [path.read_bytes() for path in paths if path.is_file()]
        return len(contents) == len(paths) and digest(None, *contents) == stage.artifact_hash

    def write_artifact(self, stage: Outline, artifact: Artifact) -> None:
        from safetensors.torch import save

        try:
            # Cloning parts tensors that share storage, which safetensors refuses.
            tensors = {
                k: v.detach().cpu().contiguous().clone() for k, v in artifact.tensors.items()
            }
            data = json.dumps(dict(artifact.data), indent=2, default=lambda value: value.tolist())
        except (AttributeError, TypeError) as error:
            raise BridgelensError(
                f"Cannot store what stage {stage.name!r} fitted: {error}. Return an Artifact "
                "whose `tensors` are torch tensors and whose `data` JSON can hold."
            ) from None
        contents = save(tensors), f"{data}\n".encode()
        for path, content in zip(self._artifact_paths(stage), contents, strict=True):
            files.write(path, content)
        if (fitted := digest(None, *contents)) != stage.artifact_hash:
            for later in self.manifest.stages[self.manifest.stages.index(stage) + 1 :]:
                later.artifact_hash = None
            stage.artifact_hash = fitted
            self.write_manifest()

    def artifact(self, stage: Outline) -> Artifact:
        from safetensors.torch import load

        if not self.has_artifact(stage):
            raise BridgelensError(
                f"The artifact of stage {stage.name!r} in {self.path} is missing or damaged. "
                "Give the run's command again to fit it anew."
            )
        tensors, data = (path.read_bytes() for path in self._artifact_paths(stage))
        return Artifact(load(tensors), json.loads(data))

    def _artifact_paths(self, stage: Outline) -> list[Path]:
        return [self.path / "artifacts" / f"{stage.name}.{end}" for end in ("safetensors", "json")]

    def _shard_path(self, stage: Outline, span: range, content: bytes) -> Path:
        run = self.manifest
        earlier = [other.artifact_hash for other in run.stages[: run.stages.index(stage)]]
        name = f"{stage.name}.{span.start:07}-{span.stop:07}"
        key = [run.protocol_hash, run.fingerprint, run.dtype, stage.items_hash, earlier, name]
        return self.path / "trials" / f"{name}.{digest(key, content)[:16]}.parquet"
