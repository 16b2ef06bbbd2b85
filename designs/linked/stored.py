"""The files of trained links, as a protocol names them."""

from __future__ import annotations

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import bridgelens as bl

_SHIPPED_MARK = Path(__file__).with_name("mark-SmolLM2-360M-Instruct.safetensors")


def hash_file(file: str | None) -> str:
    """A hash, so that no run resumes across a change to the file. None is the shipped mark."""
    try:
        with _path(file).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise bl.BridgelensError(
            f"Cannot read the link {_path(file)}: {error.strerror}. `bridgelens train` makes one."
        ) from None


def load_link(kind: str, file: str | None, source: bl.Model, target: bl.Model) -> Any:
    """The translator, mark or fuser in a file, on the target's device."""
    path = _path(file)
    found = _read_link(path.resolve(), path.stat().st_mtime_ns, str(target.device))
    sender = "" if source is target else f" --sender {source.name}"
    fix = f"`bridgelens train {kind} --model {target.name}{sender}` makes one"
    if type(found).__name__.lower() != kind:
        raise bl.BridgelensError(f"{path} holds no {kind}. {fix}.")
    for model, wanted in zip((source, target), found.trained_for, strict=True):
        try:
            model.require_identity(wanted)
        except bl.BridgelensError:
            raise bl.BridgelensError(
                f"The {kind} in {path} was fitted to the weights of {wanted}, and here it meets "
                f"{model.name}. {fix} that fits.{model.rounding_note}"
            ) from None
    return found


def _path(file: str | None) -> Path:
    return _SHIPPED_MARK if file is None else Path(file).expanduser()


@lru_cache(maxsize=4)
def _read_link(path: Path, changed: int, device: str) -> Any:
    from torch import nn

    from bridgelens.specs.transforms import steps

    parts = (vars(edge).get(name) for edge in bl.Graph.load(path) for name in ("transform", "fn"))
    modules = [step for part in parts for step in steps(part) if isinstance(step, nn.Module)]
    return modules[0].requires_grad_(False).to(device) if len(modules) == 1 else None
