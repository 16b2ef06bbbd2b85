"""One protocol on several models or checkpoints, and the files that compare them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from bridgelens import BridgelensError
from bridgelens.tools.identity import digest

from ..config.protocol import Plan
from ..execution.resources import Resources
from ..results.comparison import Comparison
from ..results.pooled import POOLED
from ..results.run import Run
from ..store.folder import MANIFEST
from ..utils import files
from .seeds import run_seeds
from .writer import execute


def run_each(
    plans: Sequence[Plan], seeds: Sequence[int] | None, out: Path | None, resources: Resources
) -> Iterator[Run]:
    """Run or resume each plan. Several get a subfolder of `out` each."""
    folders = [out] * len(plans)
    if out and plans[1:]:
        if any((out.expanduser() / name).exists() for name in (MANIFEST, POOLED)):
            raise BridgelensError(f"{out} holds a run of one model. Give --out a new folder.")
        folders = [out / _folder_name(plan) for plan in plans]
    for number, (plan, folder) in enumerate(zip(plans, folders, strict=True), 1):
        later = (len(plans) - number) * len(seeds or [0])
        if seeds:
            yield run_seeds(plan, seeds, folder, resources, later)
        else:
            yield execute(plan, folder, resources, runs_after=later)


def write_comparison(runs: Sequence[Run], out: Path | None) -> tuple[Comparison, Path]:
    """Write compare.html, and differences.csv if the study has paired tests."""
    name = (
        f"{files.slug(runs[0].manifest.name)}-compared-{digest([r.folder.name for r in runs])[:8]}"
    )
    folder, comparison = out.expanduser() if out else Path("runs", name), Comparison(runs)
    comparison.write(folder / "compare.html")
    if comparison.paired is not None:
        files.write(folder / "differences.csv", files.csv_text(comparison.paired))
    return comparison, folder / "compare.html"


def _folder_name(plan: Plan) -> str:
    """Two checkpoints' folders may have one name, so a hash of the whole path follows it."""
    model, revision = plan.protocol.model, plan.protocol.revision
    return f"{files.slug(model)}-{digest([str(Path(model)), revision])[:4]}"
