"""The one reader of users' files: tables as people really save them, with each row's line."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, Any

from bridgelens import BridgelensError

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 200 * 2**20
MAX_CELLS = 20_000_000
MAX_DEPTH = 30
MAX_TITLE_LINES = 50
SEPARATORS = "\t,;|"

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_WRAPPED = re.compile(
    r'\s*\{(?:\s*"[^"]*"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+|\[[^][{}]*\])\s*,)*+'
    r'\s*"(?:examples|items|rows|data|questions|scenarios)"\s*:\s*\[(?=\s*[]{])',
    re.IGNORECASE,
)

# Each row with its line. Rows of a JSON array may share one.
_Records = list[tuple[int, dict[str, Any]]]


def read_table(
    path: str | Path, columns: Sequence[str] = (), *, may_be_empty: Collection[str] = ()
) -> pd.DataFrame:
    """Read CSV, TSV, JSON Lines or a JSON array into a table whose index is each row's `line`.

    `columns` must be there, in any letter case, and filled in every row unless listed in
    `may_be_empty`. They come back first, named as asked; the file's other columns follow, named
    by `column_name`. Cells are stripped text, so "NA" and "007" stay as they are, and an empty
    cell is "". No-break spaces become plain ones. A JSON list stays a list. The array may lie
    in an object, as in `{"examples": [...]}`.
    """
    import pandas as pd

    path = Path(path)
    text = read_text(path)
    suffix = path.suffix.lower()
    is_json = suffix in (".json", ".jsonl", ".ndjson") or re.match(r'[\s\[]*\{\s*"', text)
    records = _json_records(path, text) if is_json else _delimited_records(path, text, columns)
    if not records:
        raise BridgelensError(f"{path} has no rows of data. Add them, or export it again.")

    found = list(dict.fromkeys(name for _, row in records for name in row))
    if len(records) * len(found) > MAX_CELLS:
        raise BridgelensError(f"{path} is over the limit of {MAX_CELLS:,} cells. Use a sample.")
    asked = {column: column_name(column) for column in columns}
    if not set(asked.values()) <= set(found):
        raise _missing_columns(path, columns, found)
    names = asked | {name: name for name in found if name not in asked.values()}
    table = pd.DataFrame(
        {name: [row.get(key, "") for _, row in records] for name, key in names.items()},
        index=pd.Index([line for line, _ in records], name="line"),
        dtype=object,
    )
    for column in columns:
        empty = [line for line, cell in table[column].items() if cell in ("", [])]
        if empty and column not in may_be_empty:
            others = f" (and in {len(empty) - 1} more)" if empty[1:] else ""
            problem = f"{column!r} is empty in this row{others}. Fill it in or delete the row."
            raise line_error(path, empty[0], problem)
    return table


def read_text(path: str | Path, limit: int | None = None) -> str:
    """Read UTF-8, UTF-16, UTF-32 or Windows-1252, giving composed accents and "\\n" line ends."""
    limit = limit or MAX_BYTES
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BridgelensError(f"Cannot read {path}: {cause}. Check the path.") from None
    if len(data) > limit:
        raise BridgelensError(f"{path} is over the limit of {limit >> 20} MB. Use a smaller file.")
    if data.startswith(_BINARY):
        raise BridgelensError(f"{path} is a workbook or an archive. Save it as CSV in UTF-8.")

    # Files that were joined end to end have a byte-order mark at the start of each part.
    text = re.sub(r"\r\n?", "\n", _decode(path, data))
    text = re.sub("(?m)^\ufeff+", "", text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise line_error(path, line, "there is a NUL character. Save the file as plain UTF-8.")
    if not text.strip():
        raise BridgelensError(f"{path} is empty. Export it again.")
    return unicodedata.normalize("NFC", text)


def line_error(path: str | Path, line: int, problem: str) -> BridgelensError:
    """The error to raise for a malformed item."""
    return BridgelensError(f"{path}, line {line}: {problem}")


def column_name(header: str) -> str:
    """The name that a header stands for: "Gold label " is `gold_label`."""
    return re.sub(r"[\s_-]+", "_", header.strip()).casefold()


def _decode(path: str | Path, data: bytes) -> str:
    declared = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if declared is None and data[:4].count(0) == 2:  # UTF-16 without its mark
        declared = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(declared or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # Nearly any bytes decode as Windows-1252, so rule out what would come out garbled: UTF-8 with
    # a stray byte, and the code pages of other scripts, where whole words lie outside ASCII.
    partly_utf8 = not data.decode("utf-8", "ignore").isascii()
    if not (declared or partly_utf8 or re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data)):
        return data.decode("cp1252")
    raise line_error(path, line, "the encoding is damaged or unknown. Save the file as UTF-8.")


def _missing_columns(path: Path, columns: Sequence[str], found: Sequence[str]) -> BridgelensError:
    missing = " or ".join(repr(name) for name in columns if column_name(name) not in found)
    seen = ", ".join(repr(name[:40]) for name in found[:20])
    return BridgelensError(
        f"{path} has no column {missing}; it has {seen}. Name the columns in a header row."
    )


def _names(path: Path, line: int, headers: Sequence[str]) -> list[str]:
    names = [column_name(header) for header in headers]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise line_error(path, line, f"{count} columns are called {name!r}. Rename one.")
    return names


def _delimited_records(path: Path, text: str, columns: Sequence[str]) -> _Records:
    lines = text.split("\n")
    start, separator = _find_header(path, lines, columns) if columns else _guess_header(lines)
    (_, header), *rows = _split(path, lines, start, separator) or [(0, [])]
    names = _names(path, start + 1, header)
    if not any(names):
        return []
    rows = [(line, cells) for line, cells in rows if cells != header]  # left by joining files
    named = max(i for i, name in enumerate(names) if name) + 1

    # A separator may end every row. In some rows only, it may hide cells that have shifted.
    widths = {len(cells) for _, cells in rows}
    width = max(named, *widths) if len(widths) == 1 else len(names)
    for line, cells in rows:
        if len(cells) != width or any(cells[named:]):
            raise line_error(
                path,
                line,
                f"the header has {named} columns but this row has {len(cells)}. Give it one cell "
                f"for each, and put quotes around a cell that holds {separator!r}.",
            )
    return [
        (line, {name: _cell(cell) for name, cell in zip(names, cells, strict=False) if name})
        for line, cells in rows
    ]


def _find_header(path: Path, lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str]:
    """The first line that names all the columns, and the separator that splits it best."""
    wanted = {column_name(column) for column in columns}
    nearest: list[str] = []
    for start, line in enumerate(lines[:MAX_TITLE_LINES]):
        splits = {
            separator: [column_name(cell.strip(' "')) for cell in line.split(separator)]
            for separator in SEPARATORS
        }
        for separator, names in sorted(splits.items(), key=lambda split: -len(split[1])):
            if any(names) and wanted <= set(names):
                return start, separator
            if not any(nearest) or len(wanted & set(names)) > len(wanted & set(nearest)):
                nearest = names
    raise _missing_columns(path, columns, nearest)


def _guess_header(lines: Sequence[str]) -> tuple[int, str]:
    """With no names to look for: the separator on which most rows agree, and the first line that
    is as full as they are. The first cell does not count, since that of an index has no name."""
    opening = [line + "\n" for line in lines[: 4 * MAX_TITLE_LINES]]
    guesses = [((0, 0), next(i for i, line in enumerate(lines) if line.strip()), ",")]
    for separator in SEPARATORS:
        reader = csv.reader(opening, delimiter=separator, skipinitialspace=True)
        rows, start = [], 0
        with suppress(csv.Error):  # the real reading names it
            for cells in reader:
                if filled := sum(bool(cell.strip()) for cell in cells[1:]):
                    rows.append((start, len(cells), filled))
                start = reader.line_num
        if rows:
            agreement = max((n, width) for width, n in Counter(row[1] for row in rows).items())
            usual = median_low(row[2] for row in rows)
            guesses.append((agreement, next(row[0] for row in rows if row[2] >= usual), separator))
    return max(guesses, key=lambda guess: guess[0])[1:]


def _split(
    path: Path, lines: Sequence[str], start: int, separator: str
) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, from the header on, each with the line where it begins."""
    numbered = enumerate(lines[start:], start + 1)
    literal = [(n, [cell.strip() for cell in line.split("\t")]) for n, line in numbered]
    literal = [(n, cells) for n, cells in literal if any(cells)]
    # Many programs write TSV with no quoting. Read as quoted, one row that opens with a quotation
    # mark would swallow every row up to the next.
    may_be_literal = separator == "\t" and len({len(cells) for _, cells in literal}) == 1
    try:
        quoted = list(_split_quoted(path, lines, start, separator))
    except BridgelensError:
        if may_be_literal:
            return literal
        raise
    swallowed = any("\t" in cell and "\n" in cell for _, cells in quoted for cell in cells)
    rows = [(n, [cell.strip() for cell in cells]) for n, cells in quoted]
    return literal if may_be_literal and swallowed else rows


def _split_quoted(
    path: Path, lines: Sequence[str], start: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    source = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        problem = f'a quoted cell is malformed ({error}). Close it, and write " inside it as "".'
        raise line_error(path, line, problem) from None


def _json_records(path: Path, text: str) -> _Records:
    # Numbers stay as they were written, and objects stay pairs so that a repeated key shows.
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=tuple
    )
    text = text.rstrip()
    wrapper = _WRAPPED.match(text)
    if text.lstrip().startswith("[") and text.endswith("]"):
        text = text.replace("[", " ", 1)[:-1]
    records: _Records = []
    line, start, end = 1, 0, wrapper.end() if wrapper else 0
    try:
        if wrapper:
            decoder.decode(text)  # so that nothing is cut off, and nothing follows
        while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
            line, start = line + text.count("\n", start, gap.end()), gap.end()
            if wrapper and text[start] == "]":
                break
            pairs, end = decoder.raw_decode(text, start)
            if not isinstance(pairs, tuple):
                raise line_error(path, line, 'a row must be an object, like {"text": "..."}.')
            names = _names(path, line, [_cell(key) for key, _ in pairs])
            records.append((line, dict(zip(names, (_cell(v) for _, v in pairs), strict=True))))
    except json.JSONDecodeError as error:
        fix = f"See column {error.colno}" if wrapper else "Write one object a line"
        problem = f"this is not JSON ({error.msg}). {fix}."
        raise line_error(path, error.lineno if wrapper else line, problem) from None
    except RecursionError:
        problem = f"this row is nested too deeply, over the limit of {MAX_DEPTH}. Flatten it."
        raise line_error(path, line, problem) from None
    except UnicodeEncodeError:
        problem = "a \\u escape holds half of a character. Complete or delete it."
        raise line_error(path, line, problem) from None
    return records


def _cell(value: Any, depth: int = 1) -> Any:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, tuple):
        return {_cell(key): _cell(item, depth + 1) for key, item in value}
    if isinstance(value, list):
        return [_cell(item, depth + 1) for item in value]
    if isinstance(value, str):  # encoding it finds a lone surrogate
        return unicodedata.normalize("NFC", value.encode().decode()).replace("\xa0", " ").strip()
    return "" if value is None else json.dumps(value)
