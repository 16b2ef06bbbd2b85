"""From a command's flags to the settings that they override."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bridgelens import BridgelensError

from .. import protocol as protocols
from .. import studies


@dataclass(frozen=True)
class Overrides:
    """`--set`, and the flags that are short for it."""

    assignments: Sequence[str] | None = None
    no_gates: bool = False
    features: Sequence[str] | None = None
    items: Path | None = None

    def settings(self) -> dict[str, Any]:
        settings = protocols.assignments(self.assignments or ())
        for flag, (key, value) in self._shorthands().items():
            if any(given.removeprefix("settings.").split(".")[0] == key for given in settings):
                raise BridgelensError(f"{flag} and --set both give {key!r}. Keep one of the two.")
            settings[key] = value
        return settings

    def plan(self, source: str, **options: Any) -> protocols.Plan:
        for flag, (key, _) in self._shorthands().items():
            protocol, files = protocols.read(source, **options)
            near = [file.parent for file in files if file.parent != protocols.SHIPPED]
            if key not in studies.find(protocol.study, near).model_fields:
                raise BridgelensError(
                    f"{flag} gives the setting {key!r}, which the study {protocol.study} does not "
                    "have. Leave it out: `bridgelens show` prints a protocol's settings."
                )
        return protocols.plan(source, self.settings(), **options)

    def _shorthands(self) -> dict[str, tuple[str, Any]]:
        given: dict[str, tuple[str, Any]] = {}
        if self.no_gates:
            given["--no-gates"] = "gates", False
        if self.features:
            given["--feature"] = "features", list(self.features)
        if self.items is not None:
            given["--items"] = "items", str(self.items)
        return given
