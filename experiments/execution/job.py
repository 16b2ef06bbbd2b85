"""What a Ray worker is sent: the study itself, and the user's code that it needs."""

from __future__ import annotations

import datetime
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ray import cloudpickle

from bridgelens import BridgelensError
from bridgelens.designs import Study

from ..config import study_code
from ..config.protocol import Plan, Protocol


@dataclass(frozen=True)
class Job:
    protocol: Protocol
    device: str | None
    code_hash: str
    pickled: bytes
    """The study, since a protocol may not hold all of it."""
    path: list[str]
    sources: dict[str, dict[str, bytes]]
    """The files of each of the user's modules, for a machine that lacks them."""

    @classmethod
    def of(cls, plan: Plan, device: str | None) -> Job:
        protocol, study, kind = plan.protocol, plan.study, type(plan.study)
        if (folder := Path(protocol.model)).is_dir():
            protocol = protocol.model_copy(update={"model": str(folder.resolve())})
        # Workers may start on either side of midnight, or in other time zones.
        protocol = protocol.model_copy(update={"date": protocol.date or str(datetime.date.today())})
        try:
            pickled = cloudpickle.dumps(study)
        except Exception as error:  # whatever an object's own __reduce__ raises
            raise BridgelensError(
                f"Cannot send the study {kind.__name__} to workers: {error}. Put its class in a "
                "module, and keep open files, locks and models out of its settings."
            ) from None
        path = [str(Path(entry).resolve()) for entry in sys.path]
        sources = _sources([kind.__module__, *study.modules()])
        return cls(protocol, device, study_code.code_digest(kind), pickled, path, sources)

    def study(self) -> Study:
        sys.path.extend(entry for entry in self.path if entry not in sys.path)
        if lacking := [files for name, files in self.sources.items() if not _location(name)]:
            folder = Path(tempfile.mkdtemp(prefix="bridgelens-"))
            for name, content in (file for files in lacking for file in files.items()):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            sys.path.append(str(folder))
        try:
            return cloudpickle.loads(self.pickled)
        except ImportError as error:
            raise BridgelensError(
                f"A worker cannot import the study {self.protocol.study}: {error}. Install that "
                "on every machine."
            ) from None


def _sources(modules: Iterable[str]) -> dict[str, dict[str, bytes]]:
    """The named modules unless they are installed, and those imported from beside them."""
    named = {module.partition(".")[0] for module in modules} - {"bridgelens"}
    homes = {place.parent for place in map(_location, named) if place}
    homes = {home for home in homes if home.name not in ("site-packages", "dist-packages")}
    imported = {name for name in list(sys.modules) if "." not in name} if homes else set()
    return {
        name: {
            file.relative_to(place.parent).as_posix(): file.read_bytes()
            for file in (place.rglob("*.py") if place.is_dir() else [place])
        }
        for name in (named | imported) - {"bridgelens", "__main__"}
        if (place := _location(name)) and place.parent in homes
    }


def _location(module: str) -> Path | None:
    """The file or folder of a top-level module."""
    if module in sys.modules:
        file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    else:
        file = getattr(find_spec(module), "origin", None)
    if not (isinstance(file, str) and Path(file).is_file()):
        return None
    return Path(file).parent if Path(file).name == "__init__.py" else Path(file)
