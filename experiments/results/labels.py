"""Open text out to someone who cannot see its condition, and their labels back in."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

import pandas as pd

from bridgelens import BridgelensError

from ..datasets.sources import line_error
from ..datasets.tables import column_name, read_table
from ..store.folder import lock_folder
from ..utils import files
from .run import Run


def export(run: Run, path: Path) -> Path:
    """Write a sheet with an empty column for each label, and its codebook. Returns the latter."""
    if path.is_dir():
        raise BridgelensError(f"{path} is a folder. Give --out a file, such as sheet.csv.")
    sheet = run.study.blinded(run.trials)
    table = sheet.texts[["id", "text"]].assign(**dict.fromkeys(sheet.codebook, ""))
    codebook = path.with_name(f"{path.stem}.codebook.txt")
    entries = "".join(f"\n{name}\n    {meaning}\n" for name, meaning in sheet.codebook.items())
    guide = (
        f"In {path.name}, put 1 under each label that a text deserves and 0 under the others.\n"
        "An empty cell means that you did not judge it. Leave the ids and texts as they are.\n"
    )
    # Excel takes a file for UTF-8 only if it begins with a byte-order mark.
    contents = {path: f"\ufeff{files.csv_text(table)}", codebook: guide + entries}
    files.write_new(contents, "It may hold someone's labels, so give --out another file.")
    return codebook


def admit(run: Run, path: Path, name: str, encoding: str | None = None) -> pd.DataFrame:
    """Check a labelled sheet, keep its labels with the run, and give their estimates."""
    sheet = run.study.blinded(run.trials)
    table = read_table(path, ["id"], encoding=encoding)
    texts = dict(zip(sheet.texts["id"].astype(str), sheet.texts["text"], strict=True))
    seen: dict[str, int] = {}
    for line, row in zip(table.index, table.to_dict("records"), strict=True):
        id_ = str(row["id"])
        if id_ in seen:
            problem = f"the id {id_!r} is also on line {seen[id_]}. Keep one of the two rows."
            raise line_error(path, line, problem, table.index.name)
        if id_ not in texts or (row.get("text") and _gist(row["text"]) != _gist(texts[id_])):
            problem = (
                f"the run in {run.folder} has no such text with the id {id_!r}. Use the sheet "
                "that this run exported, with its ids and texts unchanged."
            )
            raise line_error(path, line, problem, table.index.name)
        seen[id_] = line

    used = {column_name(label): label for label in sheet.codebook if column_name(label) in table}
    if not (table[list(used)] != "").any(axis=None):
        raise BridgelensError(
            f"{path} holds no labels. Put 1 or 0 under any of {', '.join(sheet.codebook)}."
        )
    labels = table[["id", *used]].rename(columns=used)
    run.study.unblinded(run.trials, labels)  # a fault in a label raises before anything is kept
    stored = run.folder / "labels" / f"{files.slug(name)}.csv"
    with lock_folder(run.folder):
        fix = "Labels are locked once they are unblinded: give these another --name."
        files.write_new({stored: files.csv_text(labels)}, fix)
        vars(run).pop("_computed", None)  # It lacks these labels.
        run._write()
    return run.labelled[stored.stem]


def _gist(text: object) -> str:
    """What is left of a text after a spreadsheet has changed its spaces, quotes and encoding."""
    return re.sub(r"[^A-Za-z]", "", unicodedata.normalize("NFC", str(text)))
