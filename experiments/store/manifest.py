"""The JSON records: what a run folder holds, and what was frozen before it ran."""

from __future__ import annotations

import json
import platform
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from bridgelens import BridgelensError
from bridgelens.designs import Stage, Study
from bridgelens.designs.chats import is_negative
from bridgelens.tools.identity import digest

from ..config import studies, study_code
from ..config.protocol import Protocol
from ..datasets.items import Reading
from ..utils.files import open_json

STAGE_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]*"
LIBRARIES = (
    *("bridgelens", "torch", "transformers", "transformer-lens", "nnsight"),
    *("numpy", "scipy", "scikit-learn", "pandas", "pyarrow"),
)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def versions() -> dict[str, str]:
    return {name: _version(name) for name in LIBRARIES} | {"python": platform.python_version()}


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:  # bridgelens also runs straight from a clone.
        return "not installed"


class Outline(BaseModel):
    """A stage, as far as a reader of its rows needs to know it."""

    name: str = Field(pattern=f"^{STAGE_NAME}$")
    items: int = Field(ge=0)
    items_hash: str
    fits: bool
    artifact_hash: str | None = None


def outlines(stages: Sequence[Stage]) -> list[Outline]:
    names = [stage.name for stage in stages]
    distinct = len({name.lower() for name in names}) == len(names)
    if not (names and distinct and all(re.fullmatch(STAGE_NAME, name) for name in names)):
        raise BridgelensError(
            f"The study's stages are called {names}. It needs at least one, and each needs a name "
            "of its own, made of letters, digits, - and _."
        )
    if any(stage.batch_size < 1 for stage in stages):
        raise BridgelensError("A stage has a batch_size below 1. Give it at least 1.")
    return [
        Outline(name=s.name, items=len(s.items), items_hash=digest(s.items), fits=s.fit is not None)
        for s in stages
    ]


def changed_items(old: Sequence[Outline], new: Sequence[Outline]) -> list[str]:
    """Equal protocols give other items when a data file or the study's materials have changed."""
    before, after = (
        {s.name: (i, s.items_hash, s.fits) for i, s in enumerate(x)} for x in (old, new)
    )
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return [f"the items of stage {name!r} (a data file or the study's code)" for name in changed]


class ProtocolFile(BaseModel):
    """A JSON file about a protocol. Keys that a later version adds are kept."""

    model_config = ConfigDict(extra="allow")

    format: int = 1
    """Its default is the newest format, and every earlier one can be read."""
    protocol: Protocol
    protocol_hash: str
    stages: list[Outline]
    code_hash: str
    helpers_hash: str | None = None
    """Of the user's code that lies outside the study's own files or class, if there is any."""
    model_hashes: dict[str, str] = {}
    """Of the files of models that are folders, by each model's role, such as `sender`."""

    @model_validator(mode="after")
    def _is_unedited(self) -> Self:
        if self.protocol.hash() != self.protocol_hash:
            raise ValueError("its protocol does not match its hash. Undo the edit.")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        fix = "Restore it from a copy, or use another folder."
        with open_json(path, cls.model_fields["format"].default, fix) as data:
            return studies.validate(cls, data, str(path))

    def text(self) -> str:
        return json.dumps(self.model_dump(), indent=2, ensure_ascii=False) + "\n"


class Frozen(ProtocolFile):
    """A protocol, its items and its study's code, as they stood before any run."""

    frozen: str = Field(default_factory=now)


class Attempt(BaseModel):
    """A time when rows were made, and with what."""

    started: str = Field(default_factory=now)
    device: str
    versions: dict[str, str] = Field(default_factory=versions)
    code_hash: str
    helpers_hash: str | None = None


class Manifest(Attempt, ProtocolFile):
    """A run. From `revision` to `date` it has what was loaded, whatever the protocol left open."""

    format: int = 2
    study_version: dict[str, int] | None = None
    """As `study_code.version` gives it. Format 1 did not record it."""
    name: str
    model: str
    revision: str | None
    dtype: str
    chat_template_kwargs: dict[str, Any] = {}
    date: str | None = None
    """A run that has none read the clock, so its date is the day that it started."""
    fingerprint: str | None
    held: bool = False
    """Whether the caller held the model, and so may have changed it since it was loaded."""
    seed: int
    frozen: Frozen | None = None
    reading: Reading | None = None
    resumed: list[Attempt] = []
    reused: list[int] = []
    """The `n` of each smaller run from which it took rows."""

    def has_version_of(self, kind: type[Study]) -> bool:
        """Whether the run was made by the version of the study that this class has now."""
        if self.study_version is None:  # The hash of a study's code covers its version.
            return self.code_hash == study_code.code_digest(kind)
        today = study_code.version(kind)
        return all(today.get(part, number) == number for part, number in self.study_version.items())

    @property
    def version_text(self) -> str:
        """The study's version, for a reader."""
        if self.study_version is None:
            return "an earlier release"
        ours = [f"{part} {number}" for part, number in self.study_version.items()][1:]
        first = f"version {next(iter(self.study_version.values()), '')}"
        return f"{first} ({', '.join(ours)})" if ours else first

    @property
    def day(self) -> str:
        return self.date or self.started[:10]

    @property
    def thinking_note(self) -> list[str]:
        """A sentence, if the run turned the model's thinking off by itself."""
        switches = self.chat_template_kwargs.keys() - self.protocol.chat_template_kwargs.keys()
        return [
            f"Thinking is turned off ({name} = {str(value).lower()}), since this study reads each "
            "answer straight after the assistant's header."
            for name in sorted(switches)
            if (value := self.chat_template_kwargs[name]) is is_negative(name)
        ]

    @property
    def made_with(self) -> dict[str, Any]:
        """What two runs must share, beside their protocol, for their rows to be used together."""
        loaded = {"fingerprint", "dtype", "chat_template_kwargs", "model_hashes"}
        code = sorted({attempt.code_hash for attempt in self.attempts})
        return self.model_dump(include=loaded) | {"code": code, "helpers": self.helpers_hash}

    @property
    def attempts(self) -> list[Attempt]:
        return [self, *self.resumed]
