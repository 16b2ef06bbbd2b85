"""Self-contained HTML pages. Every piece of text in them is escaped."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..utils import files
from . import display, figures
from .matrices import Matrix

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    grid=display.grid,
    data_url=figures.data_url,
    paragraphs=lambda text: [part for part in re.split(r"\n\s*\n", text) if part.strip()],
)


def page(template: str, **values: Any) -> str:
    return files.printable(_TEMPLATES.get_template(template).render(values))


def report_page(run: display.Reportable) -> str:
    report = run.report
    matrix = None if report.matrix is None else Matrix.of(report.matrix)
    cells = [cell for _, some in matrix.rows for cell in some] if matrix else []
    anchors = {s.name or s.title: f"section-{i}" for i, s in enumerate(report.sections, 1)}
    return page(
        "report.html",
        run=run,
        terms=display.Terms.of([report]),
        anchors=anchors,
        linked={anchors.get(cell.section) for cell in cells},
        matrix=matrix,
        folds=bool(matrix and matrix.tells_all),
        gate_verdict=display.gate_verdict(run),
        freeze_verdict=display.freeze_verdict(run),
        failed=display.gates(run, passed=False),
        passed=display.gates(run, passed=True),
        summary=display.summary(run),
    )
