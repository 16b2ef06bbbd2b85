"""A user's file or table while it is read: its text, its malformed rows, and what to tell."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bridgelens import BridgelensError

from ..utils.differences import bullets, with_commas

MAX_BYTES = 200 * 2**20
MAX_CELLS = 20_000_000
FEW_ROWS, FEW_SHARE = 3, 0.02
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_MOST_INFLATED = 10
"""How many times the limit on a file a compressed one may hold."""
_MOST_NAMED = 20
_RECODE = (
    "Save the file as UTF-8, or name a table's encoding with --encoding. Excel on Windows often "
    "writes cp1252."
)


def is_data(value: Any) -> bool:
    """Whether a value is a path, a DataFrame or one of the `datasets` library's."""
    duck = any(hasattr(value, method) for method in ("iloc", "with_format"))
    return duck or isinstance(value, str | os.PathLike)


def are_few(some: int, total: int) -> bool:
    """Whether a file can spare so many rows."""
    return some <= max(FEW_ROWS, FEW_SHARE * total) and 2 * some < total


def line_error(path: str | Path, line: int, problem: str, unit: str = "line") -> BridgelensError:
    return BridgelensError(f"{path}, {unit} {line}: {problem}")


class DataSource:
    """Readers leave their findings here.

    Args:
        data: A path, a DataFrame or a `datasets.Dataset`.
        encoding: That of a text file, if the user named one.
        strict: Whether any malformed row is an error.
    """

    def __init__(self, data: Any, encoding: str | None = None, *, strict: bool = False) -> None:
        if not is_data(data):
            raise BridgelensError(f"{data!r:.60} is no file, DataFrame or Dataset. Give one.")
        self.data, self.strict, self._named_encoding = data, strict, encoding
        self.encoding: str | None = None
        """The one that its text was read in, if it is text."""
        self.path = Path(data) if isinstance(data, str | os.PathLike) else None
        self.name = self.path.name if self.path else f"the {type(data).__name__}"
        self.suffix = self.path.suffix.lower() if self.path else ""
        self.decimal: str | None = None
        """The decimal mark of its numbers, if that is known."""
        self.unit = "line"
        """What the rows' numbers count: the "line" where each begins, or the "row", from 1."""
        self.counted = "rows"
        """What a fault spoils."""
        self.faults: dict[int, str] = {}
        self.beside: dict[str, Any] = {}
        """What a JSON object holds beside its array of rows."""
        self.notes: list[str] = []
        """What the user must hear, in the terminal and in the report."""

    def __str__(self) -> str:
        return str(self.path or self.name)

    def bytes(self, limit: int | None = None) -> bytes:
        limit = limit or MAX_BYTES
        try:
            with Path(self.data).open("rb") as file:
                data = file.read(limit + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise BridgelensError(f"Cannot read {self}: {cause}. Check the path.") from None
        if len(data) > limit:
            raise BridgelensError(f"{self} is over the limit of {limit >> 20} MB. Use less of it.")
        return data

    def text(self, data: Any) -> str:
        """Its bytes as text, with "\\n" line ends."""
        text = self._decode(data) if data else ""
        # Files that were joined end to end have a byte-order mark at the start of each part.
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        text = re.sub("(?m)^\ufeff+", "", text) if "\ufeff" in text else text
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            raise self.error(line, f"there is a NUL character, as in utf-16-le. {_RECODE}")
        if not text.strip():
            raise BridgelensError(f"{self} is empty. Export it again.")
        return text

    def _decode(self, data: Any) -> str:
        """By default as UTF-8, or as the UTF-16 or UTF-32 that the first bytes announce."""
        name = self._named_encoding or json.detect_encoding(data)
        try:
            text, self.encoding = data.decode(name), codecs.lookup(name).name.removesuffix("-sig")
        except LookupError:
            raise BridgelensError(f"{name!r} is no encoding. Give one such as cp1250.") from None
        except ValueError as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise self.error(line, f"the encoding is not {name}. {_RECODE}") from None
        # Nearly any bytes are valid in a code page, so it would garble UTF-8 without an error.
        is_utf_8 = not data.isascii() and data.decode(errors="ignore").encode() == data
        if is_utf_8 and not self.encoding.startswith("utf"):
            raise BridgelensError(
                f"{self} is in UTF-8, and reading it as {name} would garble it. Leave out "
                "--encoding, and save any other file of this command as UTF-8 too."
            )
        return text

    def require_cells(self, count: int) -> None:
        if count > MAX_CELLS:
            raise BridgelensError(f"{self} is over the limit of {MAX_CELLS:,} cells. Use a sample.")

    def require_unpacked(self, size: int) -> None:
        if size > (limit := _MOST_INFLATED * MAX_BYTES):
            raise BridgelensError(f"{self} unpacks to over {limit >> 20} MB. Use a sample.")

    def error(self, line: int, problem: str) -> BridgelensError:
        return line_error(str(self), line, problem, self.unit)

    def leave_out(self, line: int, problem: str) -> None:
        self.faults.setdefault(line, problem)

    def require_few_faults(self, kept: int) -> None:
        """Many malformed rows mean a misread file, and the rest would be no fair sample of it."""
        count = len(self.faults)
        if count and (self.strict or not are_few(count, count + kept)):
            raise self.refusal(kept)
        if not kept:
            raise BridgelensError(f"{self} has no rows of data. Add them, or export it again.")

    def refusal(self, kept: int) -> BridgelensError:
        (line, problem), *others = sorted(self.faults.items())
        if others or not self.strict:
            problem += f"\n{self._count_faults(kept)} malformed, which is too many to leave out."
        return self.error(line, problem + bullets(self._name_faults(others), most=5))

    def finish(self, kept: int, unread: Iterable[str] = ()) -> None:
        """Refuse the file, or note what was left out of it."""
        self.require_few_faults(kept)
        if faults := sorted(self.faults.items()):
            told = self._name_faults(faults[:_MOST_NAMED])
            if rest := ", ".join(str(line) for line, _ in faults[_MOST_NAMED:]):
                told.append(f"and {self.unit}s {rest}.")
            self.notes.append(
                f"In {self.name}, {self._count_faults(kept)} malformed and left out:"
                f"{bullets(told, len(told))}"
            )
        if names := [f"{name!r:.40}" for name in unread]:
            listed = with_commas(names, _MOST_NAMED)
            self.notes.append(f"These columns of {self.name} were not read: {listed}.")

    def _count_faults(self, kept: int) -> str:
        count = len(self.faults)
        return f"{count} of the {count + kept} {self.counted} {'is' if count == 1 else 'are'}"

    def _name_faults(self, faults: Iterable[tuple[int, str]]) -> list[str]:
        return [f"{self.unit} {line}: {problem}" for line, problem in faults]
