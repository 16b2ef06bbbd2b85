"""What every shipped protocol computes on a tiny model.

After a change that is meant to move a number, raise the study's `study_version`. Then
`python tests/pinned.py NAME...` pins those protocols again.
"""

import json
import sys
import tempfile
from io import StringIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
import tiny

from bridgelens import experiments
from bridgelens.experiments.config import protocol
from bridgelens.experiments.store.manifest import outlines

SAMPLES = Path(__file__).with_name("experiments") / "samples"
PINS = SAMPLES / "pinned.zip"

_BRIEF = {"note_tokens": 2, "reflection_tokens": 2, "report_tokens": 2}
# Two copies that read each other answer a token at a time, which short questions keep quick.
_LIVE = _BRIEF | {"readout": "completion"}
_PAPER = ("main", "first", "dose", "balanced", "content-swap")
# A long message of expected embeddings feeds on its own rounding, which differs between machines.
_CHANNELS = [
    {"name": "cipher-short", "channel": "cipher", "max_tokens": 3} if name == "cipher" else name
    for name in protocol.plan("channels").protocol.settings["conditions"]
]
SMALL = {
    **dict.fromkeys(["ownership", "ownership-reflect", *(f"paper-{p}" for p in _PAPER)], _BRIEF),
    **dict.fromkeys(["paper-two-way", "paper-hidden-state"], _LIVE),
    "channels": {"control_share": 1.0, "conditions": _CHANNELS},
    # The mark that ships fits no tiny model, so these keep their plain link alone.
    "marked": {
        "conditions": [{"name": "plain", "channel": "overlay"}],
        "crowd": ["plain"],
        "thresholds.exempt": ["plain"],
    },
    **dict.fromkeys(
        ["marked-decisions", "marked-reflections"], _BRIEF | {"conditions": ["no-link", "link-w2"]}
    ),
    "addressed": {
        "conditions": ["addressed"],
        "crowd": ["addressed"],
        "thresholds.exempt": [],
        "controls": [],
    },
    "repair": {"candidates": 3, "rounds": [1, 1, 1, 1], "controls": ["identical"]},
    "predictions": {"reflection_tokens": 2, "report_tokens": 2},
    "localize": {"bands": 2, "search": 4, "report_tokens": 2},
    "cue-mediation": {"narrative_tokens": 3, "depths": 1},
    "conflict-patching": {"probe_items": 8, "depths": 2, "controls": 2, "randoms": 1},
    "rusi": {
        **{"gates": False, "probe_cases": 8, "depths": 1, "randoms": 1},
        **{"narratization.narrative_tokens": 3, "narratization.depths": 1},
        **{"conciliation.probe_items": 6, "conciliation.attempts": 2, "conciliation.depths": 1},
    },
}
"""The settings that make each protocol small. A quick preset has only its plan pinned."""


def small_run(name, out, model=None):
    # With its usual seed, R/U/S/I divides by a mean gap of 0.0007, which magnifies rounding.
    seed = {"seed": 1} if name == "rusi" else {}
    how = {"n": 4, "settings": SMALL[name], "out": out, "progress": False, **seed}
    return experiments.run(name, model=model or tiny.chat_model(), **how)


def _data(table):
    table = table.map(lambda cell: getattr(cell, "text", cell))
    return json.load(StringIO(table.to_json(orient="split", double_precision=6)))


def _unnumbered(table):
    return {part: table[part] for part in ("columns", "data")}


def computed_by(run):
    """The rows, and all that follows from them: estimates, verdicts, gates and tables."""
    report = run.report
    tables = [section.table for section in report.sections if section.table is not None]
    return {
        "rows": {stage: _data(rows) for stage, rows in run.trials.items()},
        "estimates": _data(run.estimates),
        "gates": _unnumbered(_data(report.gates)),
        "finding": report.finding,
        "breaches": list(report.breaches),
        "matrix": None if report.matrix is None else _data(report.matrix),
        "sections": list(map(_data, tables)),
        "files": {name: _data(table) for name, table in report.tables.items()},
        "labelled": {name: _data(table) for name, table in run.labelled.items()},
    }


def _headed(part):
    """A table with each cell under its column's number and name. Anything else stays as it is."""
    if not (isinstance(part, dict) and {"columns", "data"} <= part.keys()):
        return part
    heads = [f"{number} {name}" for number, name in enumerate(part["columns"])]
    return part | {"data": [dict(zip(heads, row, strict=True)) for row in part["data"]]}


def differences(found, expected, where=""):
    """Each place at which two pieces of JSON differ by more than rounding."""
    found, expected = _headed(found), _headed(expected)
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        for key in found:
            yield from differences(found[key], expected[key], f"{where}/{key}")
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for place, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, f"{where}/{place}")
    elif found != expected:
        numbers = all(isinstance(value, float | int) for value in (found, expected))
        # Rounding can stop a probe's solver a step sooner, which moves its weights by about 1e-3.
        near = 1e-2 if "_coef/" in where or "_intercept/" in where else 1e-3
        if not (
            numbers and isinstance(found, float) and found == pytest.approx(expected, near, near)
        ):
            yield f"{where}: {found!r:.300} is not {expected!r:.300}"


def read(name):
    with ZipFile(PINS) as archive:
        pin = json.loads(archive.read(f"{name}.json"))
    return {part: _unnumbered(held) if part == "gates" else held for part, held in pin.items()}


def write(pins):
    kept = {}
    if PINS.exists():
        with ZipFile(PINS) as archive:
            kept = {file: archive.read(file) for file in archive.namelist()}
    kept |= {f"{name}.json": json.dumps(pin) for name, pin in pins.items()}
    with ZipFile(PINS, "w", ZIP_DEFLATED) as archive:
        for file in sorted(kept):
            archive.writestr(file, kept[file])


def stored_run(study, folder):
    """A run folder as format 1 stored it."""
    with ZipFile(SAMPLES / "shipped-v1.zip") as archive:
        archive.extractall(folder, [n for n in archive.namelist() if n.startswith(f"{study}/")])
    return Path(folder, study)


def pin(name, folder):
    """`name` is a protocol or plan/PROTOCOL."""
    if name.startswith("plan/"):
        plan = protocol.plan(name.removeprefix("plan/"))
        stages = outlines(plan.study.stages(plan.protocol.n, plan.protocol.seed))
        return {
            "protocol": plan.protocol.hashed_settings(),
            "stages": [s.model_dump() for s in stages],
        }
    return computed_by(small_run(name, folder))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            write({name: pin(name, folder)})
