"""The user's own items: from a file, through the study's `items_from`, to a setting."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from bridgelens import BridgelensError
from bridgelens.designs import Study

from . import tables
from .sources import DataSource

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_ITEMS = 100_000
ENCODING, COLUMNS = OPTIONS = ("items_encoding", "items_columns")
"""Settings that say how to read the file, and so are none of the study's."""
_MOST_READINGS = 50
_FAULT = re.compile(r"^line (\d+): (.+)", re.MULTILINE)


class Reading(BaseModel):
    """How a run's file of items was read. The same items give the same run, whatever this says."""

    file: str
    encoding: str | None
    columns: dict[str, str]
    notes: list[str]


def takes_items(kind: type[Study]) -> bool:
    return any("items_from" in vars(parent) for parent in kind.__mro__ if parent is not Study)


def column_pairs(texts: Sequence[str]) -> dict[str, str]:
    """What --column gives."""
    parts = (text.partition("=") for text in texts)
    pairs = {ours.strip(): theirs for ours, equals, theirs in parts if equals and ours.strip()}
    if len(pairs) < len(texts):
        raise BridgelensError("Give --column as OURS=THEIRS, such as question=stem, once for each.")
    return pairs


def read_items(
    kind: type[Study], data: Any, settings: Mapping[str, Any]
) -> tuple[dict[str, Any], Reading]:
    """The settings with the items of a file, DataFrame or Dataset as plain data."""
    settings = dict(settings)
    encoding, columns = settings.pop(ENCODING, None), settings.pop(COLUMNS, {})
    if not (isinstance(encoding, str | None) and isinstance(columns, Mapping)):
        raise BridgelensError(
            f'{ENCODING} must be a name, and {COLUMNS} a table such as {{question = "stem"}}.'
        )
    if len({*map(tables.column_name, columns)}) < len(columns):
        raise BridgelensError(f"--column gives a column twice, among {list(columns)}. Keep one.")
    columns = {tables.column_name(ours): str(theirs) for ours, theirs in columns.items()}
    source = DataSource(data, encoding)
    written = tables.as_written(source, [name for name in columns.values() if name])
    if len(written) > MAX_ITEMS:
        raise BridgelensError(f"{source} is over the limit of {MAX_ITEMS:,} items. Use a sample.")

    mapped = {ours: tables.column_name(theirs) for ours, theirs in columns.items() if theirs}
    taken = {*columns, *mapped.values()}  # OURS with no THEIRS is not read
    names = {name: name for name in written if name not in taken} | mapped
    whole = tables.tidy(source, written)[list(names.values())].set_axis(list(names), axis=1)
    for ours in mapped:
        tables.require_content(source, whole, ours, columns[ours])
    for _ in range(_MOST_READINGS):  # A study may name one fault at a time.
        table = tables.sound(source, whole).copy()
        source.require_few_faults(len(table))
        table.attrs["named"] = list(mapped)
        settings["items"] = _items(kind, source, table, settings)
        if not table.index.isin(source.faults).any():
            break
    else:
        raise source.refusal(len(tables.sound(source, whole)))

    read = table.attrs.get("read", names)
    if idle := [ours for ours in mapped if ours not in read]:
        raise BridgelensError(
            f"--column gives {idle[0]!r}, which this study does not read. Write OURS=THEIRS, "
            "with a column that the study's manual names on the left."
        )
    source.notes += [f"In {source.name}, {note}" for note in table.attrs.get("notes", ())]
    parts = [
        names[ours] + part for ours in read for part in table.attrs.get("parts", {}).get(ours, [""])
    ]
    unread = tables.unread(source, written, parts)
    source.finish(len(table), unread)
    if "passage" not in (*columns, *read):
        passages = table.attrs.get("passages", ())
        likely = [name for name in unread if name.rpartition(".")[2] in passages]
        tables.reach(source, written, likely)
        cells = tables.tidy(source, written[likely])
        if likely := [name for name in likely if any(cells[name])]:
            raise BridgelensError(
                f"In {source}, {likely[0]!r} may be a passage that the questions depend on. To put "
                f"it before each question, give --column passage={likely[0]}. To leave it out, "
                "give --column passage= (the setting is items_columns)."
            )
    found = Reading(file=source.name, encoding=source.encoding, columns=columns, notes=source.notes)
    return settings, found


def _items(
    kind: type[Study], source: DataSource, table: DataFrame, settings: dict[str, Any]
) -> list[dict[str, Any]]:
    """The study's items. The rows that it or its settings refuse are marked in `source`."""
    try:
        items = kind.items_from(table)
    except BridgelensError as error:
        faults = [(int(line), problem) for line, problem in _FAULT.findall(str(error))]
        if not (faults and all(line in table.index for line, _ in faults)):
            joint = ", " if str(error).startswith("line ") else ": "
            raise BridgelensError(f"{source}{joint}{error}") from None
        for fault in faults:
            source.leave_out(*fault)
        return []
    try:
        kind.model_validate(settings | {"items": items})
    except ValidationError as error:
        for found in error.errors():
            match found["loc"]:
                case ("items", int(place), *keys) if len(items) == len(table):
                    where = "".join(f"{key}: " for key in keys if isinstance(key, str))
                    problem = found["msg"].removeprefix("Value error, ").rstrip(".")
                    source.leave_out(int(table.index[place]), f"{where}{problem}.")
    return items
