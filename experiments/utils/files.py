"""Our own files: written whole or not at all, with text that stays text, and read back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bridgelens import BridgelensError
from bridgelens.utils.writing import cannot_write, write_whole

if TYPE_CHECKING:
    from pandas import DataFrame

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write(path: Path, content: str | bytes) -> None:
    """Write a whole file, and make the folders that lead to it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None
    write_whole(path, content.encode() if isinstance(content, str) else content)


def write_new(contents: dict[Path, str], fix: str) -> None:
    """Write files that a user may go on to edit. If one is there with other text, write none."""
    for path, text in contents.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == text.encode()):
            raise BridgelensError(f"{path} is already there, with other content. {fix}")
    for path, text in contents.items():
        write(path, text)


@contextmanager
def open_json(path: Path, newest: int, fix: str) -> Iterator[Any]:
    """The data of a JSON file whose `format` is at most `newest`.

    If the block fails to find what it expects in them, the file is reported as damaged.
    """
    try:
        data = json.loads(path.read_bytes())
        if not 1 <= data["format"] <= newest:
            raise BridgelensError(
                f"{path} has format {data['format']!r}, and this bridgelens reads up to format "
                f"{newest}. Upgrade bridgelens."
            )
        yield data
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BridgelensError(
            f"{path} is damaged, or was not written by bridgelens ({error!r}). {fix}"
        ) from None


def csv_text(table: DataFrame) -> str:
    """Printable CSV. Text that a spreadsheet would run as a formula follows an apostrophe."""
    safe = table.rename(columns=_inert)
    for i, (_, column) in enumerate(table.items()):
        if column.dtype.kind not in "biuf":
            safe.isetitem(i, column.astype(object).map(_inert))
    return printable(safe.to_csv(index=False, lineterminator="\r\n"))


def printable(text: str) -> str:
    """Text without the control characters that XML forbids and spreadsheets choke on, that
    a terminal would obey, or that turn the text around."""
    return _CONTROL.sub("\ufffd", text)


def slug(text: str) -> str:
    """The last part of a name or path, as part of a file name."""
    return re.sub(r"[^\w.]+", "-", Path(text).name).strip("-.")[:60] or "unnamed"


def unescape_cell(cell: Any) -> Any:
    """A cell that `csv_text` wrote, without the apostrophe that it put before a formula."""
    return cell[1:] if isinstance(cell, str) and cell == _inert(cell[1:]) != cell[1:] else cell


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell
