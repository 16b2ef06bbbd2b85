"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from ..errors import BridgelensError

UNFINISHED = ".*.unfinished"
"""What a killed writer leaves behind. Parquet readers skip names that begin with a dot."""


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that no crash leaves half of it."""
    draft = path.parent / UNFINISHED.replace("*", uuid.uuid4().hex)
    try:
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> BridgelensError:
    return BridgelensError(
        f"Cannot write {path}: {error.strerror}. Check the path, its permissions and the free "
        "space, then try again."
    )
