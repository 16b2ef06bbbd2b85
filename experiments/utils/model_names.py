"""One folder of weights has many spellings, and is one model under all of them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bridgelens.tools.identity import digest

_MODEL_FILES = (".safetensors", ".json", ".jinja", ".model", ".txt")


def normalise(model: str) -> str:
    """A folder without `./` and the like. What is no folder here must not turn into a hub name."""
    return str(Path(model)) if model and os.path.isdir(model) else model.rstrip("/")  # noqa: PTH112


def respell(model: Any, like: Any) -> str:
    """`like` if the two are the same folder, and else `model`. The weights are checked apart."""
    with suppress(OSError, ValueError, RuntimeError):
        if Path(model) == Path(like) or Path(model).expanduser().samefile(Path(like).expanduser()):
            return like
    return model


def folder_hashes(models: Mapping[str, str]) -> dict[str, str]:
    """For each model that is a folder, a hash of its weights, configuration and tokenizer."""

    def hash_file(file: Path) -> str:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    def hash_folder(folder: Path) -> str:
        files = (file for file in folder.iterdir() if file.suffix in _MODEL_FILES)
        return digest({file.name: hash_file(file) for file in files if file.is_file()})

    return {role: hash_folder(Path(name)) for role, name in models.items() if os.path.isdir(name)}  # noqa: PTH112


def changed_folders(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"the files in the {role}'s folder" for role in old if new.get(role, old[role]) != old[role]
    ]
