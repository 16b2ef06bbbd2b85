"""CSV and TSV. pyarrow reads them, once their separator, header and quoting are known."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from statistics import mode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from . import headers, sources
from .sources import DataSource

SEPARATORS = "\t,;|"
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


def read(source: DataSource, text: str, wanted: headers.Wanted) -> pd.DataFrame:
    csv.field_size_limit(max(csv.field_size_limit(), sources.MAX_BYTES))
    opening = text.split("\n", headers.SAMPLED_ROWS)[: headers.SAMPLED_ROWS]
    start, separator = _layout(opening, wanted)
    headless = headers.is_headless(_sample(opening[start:], separator), wanted)
    start = 0 if headless else start  # With no header, no row can be told to be a title.
    body = text.split("\n", start)[start]
    quoted = _is_quoted(source, body, start, separator)
    if quoted:
        body = _unpad(body, separator, everywhere=f"{separator} " in opening[start])
        rows = [cells for _, cells in _sample(opening[start:], separator)]
    else:
        rows = [line.split(separator) for line in opening[start:]]

    def grid_of(width: int) -> tuple[pd.DataFrame, dict[int, int]]:
        source.require_cells(width * body.count("\n"))
        return _grid(body, start, separator, width, quoted)

    if headless:
        usual = mode(len(row) for row in rows if "".join(row).strip())
        grid, uneven = grid_of(usual)
        for line, width in uneven.items():
            source.leave_out(line, headers.count_error(usual, width, "the usual row"))
        return headers.to_table(source, grid, wanted, headless=True)

    header = rows[0]
    grid, uneven = grid_of(max(1, len(header)))
    # A separator may end every row, or the header alone. In some rows only, it may hide cells
    # that have shifted.
    named = max((place for place, name in enumerate(header, 1) if name.strip()), default=1)
    if len(widths := set(uneven.values())) == 1 and (width := min(widths)) >= named:
        below = grid.iloc[1:]
        if not "".join(below[(below != grid.iloc[0]).any(axis=1)].to_numpy().flat).strip():
            grid, uneven = grid_of(width)[0], {}
            grid.loc[start + 1] = [*header, *[""] * width][:width]
    for line, width in uneven.items():
        source.leave_out(line, headers.count_error(named, width))
    return headers.to_table(source, grid.sort_index(), wanted, headless=False)


def _layout(lines: Sequence[str], wanted: headers.Wanted) -> tuple[int, str]:
    """How many lines come before the header, and the separator."""
    named = []
    for separator in SEPARATORS:  # line by line, since a title may leave a quote open
        rows = [(at, _sample([line], separator)[0][1]) for at, line in enumerate(lines)]
        if (start := headers.naming(rows, wanted)) is not None:
            named.append((start, -len(rows[start][1]), separator))
    if named:
        start, _, separator = min(named)
        return start, separator
    guesses = {one: headers.fullest(_sample(lines, one)) for one in ("," + SEPARATORS)}
    separator = max(guesses, key=lambda one: guesses[one][0])
    return guesses[separator][1], separator


def _sample(lines: Sequence[str], separator: str) -> headers.Rows:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, start = [], 0
    for cells in reader:
        rows.append((start, cells))
        start = reader.line_num
    return rows


def _is_quoted(source: DataSource, body: str, start: int, separator: str) -> bool:
    """Whether quotation marks enclose cells. pyarrow would let an open one swallow later rows."""
    if '"' not in body:
        return True
    cell = rf'(?: *+{_QUOTED} *+|(?! *+")[^{separator}\n]*+)'
    sound = re.match(rf"(?:{cell}(?:[{separator}\n]|\Z))*+", body)
    assert sound is not None
    is_sound = sound.end() == len(body)
    if separator == "\t":  # Many programs write TSV with no quoting.
        widths = Counter(line.count("\t") for line in body.split("\n") if line.strip())
        uneven = widths.total() - max(widths.values())
        cells = re.findall(rf"(?<![^\t\n]) *+{_QUOTED}", body)
        swallows = not uneven and any("\t" in cell and "\n" in cell for cell in cells)
        if swallows or (not is_sound and sources.are_few(uneven, widths.total())):
            return False
    if not is_sound:
        line = start + 1 + body.count("\n", 0, sound.end())
        raise source.error(line, 'a quoted cell is malformed. Close it, and write " in it as "".')
    return True


def _unpad(body: str, separator: str, everywhere: bool) -> str:
    """Without the spaces between a separator and a quoted cell, and without one after every
    separator if the header has it too. Other spaces are the cell's own."""
    if not (everywhere or ' "' in body):
        return body
    padding = '(?: *+(?=")' + (f"|(?<=[{separator}]) " if everywhere else "") + ")"
    return re.sub(rf"(?<![^{separator}\n]){padding}({_QUOTED})?", r"\1", body)


def _grid(
    body: str, start: int, separator: str, width: int, quoted: bool
) -> tuple[pd.DataFrame, dict[int, int]]:
    """The rows of this width by the line where they begin, and the widths of the others."""
    others: list[pyarrow.csv.InvalidRow] = []

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        others.append(row)
        return "skip"

    data, names = f"{body}\n".encode(), [str(place) for place in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char=quoted and '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    columns = table.to_pydict()
    fits = np.ones(len(table) + len(others), dtype=bool)
    fits[[row.number - 1 for row in others]] = False
    heights = np.ones(len(fits), dtype=int)
    if len(fits) < data.count(b"\n"):
        for cells in columns.values():
            heights[fits] += np.array([cell.count("\n") for cell in cells], int)
        heights[~fits] += np.array([row.text.count("\n") for row in others], int)
    lines = start + 1 + heights.cumsum() - heights
    uneven = {
        int(line): row.actual_columns
        for line, row in zip(lines[~fits], others, strict=True)
        if row.text.strip(f'{separator} \t\xa0"')
    }
    return pd.DataFrame(columns, index=lines[fits], dtype=object), uneven
