"""Going on with a probe run that an earlier version began, in other words or with fewer stages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bridgelens import BridgelensError
from bridgelens.designs.probing import Probing

from . import protocol, records, resuming
from .folder import MANIFEST
from .manifest import Manifest, outlines
from .probe_files import Layout, read_labelled
from .sources import Source

_PLANNED = ("model", "n", "seed", "dtype", "revision", "chat_template_kwargs", "date")


def begun(
    study: Probing, data: Any, layout: Layout | None, probes: Any, options: Mapping[str, Any]
) -> tuple[Probing, Any]:
    """The study as its folder holds it, and that folder. With none, the study and `out` as given.

    `layout` is None unless the first release could have been given this command. `probes` are
    those that it names.
    """
    out = options.get("out")
    for path, stored in _runs([Path(out).expanduser()] if out else Path("runs").glob("probe-*")):
        settings = stored.protocol.settings
        with suppress(BridgelensError):  # The run itself says what is wrong with `out`.
            if settings.get("examples_hash") == study.examples_hash:
                prose = {"source": settings["source"], "notes": tuple(settings["notes"])}
                earlier = study.model_copy(update=prose)
            elif layout and "task" not in settings and (out or _is_of(data, settings)):
                earlier = _first(study, data, layout, probes, settings["source"])
            else:
                continue
            if out or _is_run(earlier, path, stored, options):
                return earlier, path
    return study, out


def fitted_on(settings: Mapping[str, Any]) -> tuple[dict[str, str], str]:
    """A run's columns and form. The first release has them only in a sentence."""
    if "form" in settings:
        return settings["columns"], settings["form"]
    source = settings.get("source", "")
    patterns = {"label": r"examples of '(.+?)'\.", "span": r"The column '(.+?)' says where"}
    columns = {
        role: m[1] for role, pattern in patterns.items() if (m := re.search(pattern, source))
    }
    if "span" in columns or re.search("its own type|the labelled words", source):
        return columns, "parts of texts"
    return columns, "whole texts" * ("There are no types" in source)


def _runs(paths: Any) -> Iterator[tuple[Path, Manifest]]:
    for path in sorted(paths):
        with suppress(BridgelensError, OSError):
            if (stored := Manifest.read(path / MANIFEST)).protocol.study == "probe":
                yield path, stored


def _is_of(data: Any, settings: Mapping[str, Any]) -> bool:
    return settings["source"].startswith(f"{Source(data).name} has")


def _is_run(study: Probing, path: Path, stored: Manifest, options: Mapping[str, Any]) -> bool:
    """Whether the same command made it. Resuming alone would let an open dtype stand for any."""
    if not isinstance(options["model"], str | Path):
        return False
    asked = {name: options.get(name) for name in _PLANNED} | {"model": str(options["model"])}
    plan = protocol.plan(study, None, **asked)
    if (
        plan.protocol.model_copy(update={"model": stored.protocol.model}).hash()
        != stored.protocol_hash
    ):
        return False
    outline = outlines(study.stages(plan.protocol.n, plan.protocol.seed))
    return resuming.resumable(path, plan, outline) is not None


def _first(study: Probing, data: Any, layout: Layout, probes: Any, source: str) -> Probing:
    """The first release knew only classes, made each text a group, and named rows by their line."""
    found = read_labelled(data, None, layout, task="classification")
    lines = _lines(Source(data))
    examples = [
        e._replace(line=lines.get(e.line, e.line), group=e.group or e.text) for e in found.examples
    ]
    given = study.model_dump(include={"sites", "pool", "controls"})
    given |= {"probes": probes} if probes else {}
    first = Probing(examples=examples, source=source, baselines=False, erase=0, **given)
    first._is_first = True
    return first


def _lines(source: Source) -> dict[int, int]:
    """The line of each row that is now named by its number."""
    text, lines = source.text(source.bytes()), []
    if re.match(r'[\s\[]*\{\s*"', text) and len(records.from_json(source, text)):
        opening = records.ROWS_OPEN.search(text)
        with suppress(ValueError):  # at the array's end
            for line, _ in records.values(text, opening.end() if opening else 0):
                lines.append(line)
    return dict(enumerate(lines, 1)) if source.unit == "row" else {}
