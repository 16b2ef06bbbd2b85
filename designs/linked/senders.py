"""A partner that runs on another model than the receiver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, model_validator

import bridgelens as bl

from ..chats import answering
from ..settings import Settings
from ..study import Artifact, Stage, require_chat
from . import stored

if TYPE_CHECKING:
    from pandas import DataFrame

STAGE = "sources"


@dataclass(frozen=True)
class Source:
    """The partner's model, and what makes its memory fit the receiver's."""

    model: bl.Model
    transform: tuple[Any, ...] = ()


class Sender(Settings):
    """The partner's model. It takes the receiver's dtype, device and date.

    Attributes:
        model: A hub name or a folder.
        revision: Its commit, branch or tag.
        translator: A file from `bridgelens train translator`, for links that read its memory.
    """

    model: str = Field(min_length=1)
    revision: str | None = None
    translator: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    def _load_beside(self, receiver: bl.Model) -> Source:
        """Loads it once in a process, and again whenever the files in its folder change."""
        written = frozenset(file.stat().st_mtime_ns for file in Path(self.model).glob("*.*"))
        model = _load_model(
            self.model, self.revision, receiver.dtype, str(receiver.device), receiver.date, written
        )
        model.usage = receiver.usage
        if self.translator is None:
            return Source(model)
        return Source(model, (stored.load_link("translator", self.translator, model, receiver),))


def stages(sender: Sender | None, files: Sequence[str | None] = ()) -> list[Stage]:
    """A first stage that records what a run rests on beside its model, if there is any."""
    files = [*files, sender.translator] if sender and sender.translator else files
    item = [stored.hash_file(file) for file in files]
    return [Stage(STAGE, [item], partial(_rows, sender), _artifact)] if sender or files else []


def source(sender: Sender | None, model: bl.Model, fitted: Mapping[str, Artifact]) -> Source:
    from bridgelens.models.loaded import same_weights

    if sender is None:
        return Source(model)
    found = sender._load_beside(model)
    if STAGE in fitted and not same_weights(found.model.identity, fitted[STAGE].data["weights"]):
        raise bl.BridgelensError(
            f"This run began with the sender {fitted[STAGE].data['weights']}, and now meets "
            f"{found.model.identity}. Give --out a new folder, or set sender.revision."
        )
    return found


def translation(source: Source, receiver: bl.Model) -> tuple[Any, ...]:
    """The steps with which a link reads the source's memory."""
    from bridgelens.models.assignment import alike

    if not (source.transform or alike(source.model, receiver)):
        raise bl.BridgelensError(
            f"{receiver.name} cannot read the memory of {source.model.name} as it is. Give "
            f"--translator a file from `bridgelens train translator --model {receiver.name} "
            f"--sender {source.model.name}`."
        )
    return source.transform


def sender_text(sender: Sender | None) -> str:
    """The sentence that opens a finding, with a space after it."""
    if sender is None:
        return ""
    through = ", and its memory was translated" if sender.translator else ""
    return f"The partner ran on {sender.model}{through}. "


def _rows(
    sender: Sender | None, model: bl.Model, items: Sequence[Any], fitted: Mapping[str, Artifact]
) -> list[dict[str, Any]]:
    found = source(sender, model, fitted).model
    return [{"weights": found.identity, "revision": found.revision, "files": items[0]}]


def _artifact(rows: DataFrame, fitted: Mapping[str, Artifact]) -> Artifact:
    return Artifact(data={"weights": rows["weights"].iloc[0]})


@lru_cache(maxsize=1)
def _load_model(
    name: str, revision: str | None, dtype: Any, device: str, date: Any, written: frozenset[int]
) -> bl.Model:
    model = bl.load(name, revision=revision, dtype=dtype, device=device, date=date)
    require_chat(model)
    return answering(model)
