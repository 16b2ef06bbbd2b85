"""Labelled examples from a user's files."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import pandas as pd

from bridgelens import BridgelensError
from bridgelens.designs.probing import Example

from . import conll, probe_labels, tables
from .cells import Number, as_text
from .probe_rows import examples_in, of_words, unpack
from .sources import JSON_SUFFIXES, DataSource

_TEXTS = ("text", "messages", "conversations", "conversation", "chat")


@dataclass(frozen=True)
class Fitted:
    """What a saved probe was fitted on, as far as that is known."""

    columns: Mapping[str, str] = field(default_factory=dict)
    form: str = ""
    classes: Collection[str] = ()


@dataclass(frozen=True)
class Layout:
    """The user's names for columns, and how to read them."""

    text: str | int | None = None
    label: str | int | None = None
    span: str | int | None = None
    types: str | int | None = None
    groups: str | int | None = None
    start: str | int | None = None
    keep_spaces: bool = False
    decimal: str | None = None
    fitted: Fitted | None = None
    """For a saved probe, whose columns are then the defaults. A label may then be missing: ""."""

    def columns_by_role(self) -> dict[str, str]:
        """The columns that the user named, by their role."""
        names = {"text": self.text, "label": self.label, "span": self.span, "type": self.types}
        names |= {"group": self.groups, "start": self.start}
        return {role: str(name) for role, name in names.items() if name not in (None, "")}


@dataclass(frozen=True)
class Labelled:
    """What `Probing` takes from files."""

    examples: list[Example]
    source: str
    notes: list[str]
    task: str
    columns: dict[str, str]
    form: str
    files: list[str]


class _File(NamedTuple):
    source: DataSource
    examples: list[Example]
    rows: int
    """Its rows or sentences, with the malformed ones."""
    columns: dict[str, str]
    form: str
    how: str
    unread: Sequence[str] = ()

    def __str__(self) -> str:
        read_as = f", read as {self.source.encoding}," if self.source.encoding else ""
        label = self.columns.get("label", "")
        of = (f" of column {label}" if label.isdecimal() else f" of {label!r}") if label else ""
        return f"{self.source.name}{read_as} has {len(self.examples)} examples{of}. {self.how}"


def read_labelled(
    data: Any, test: Any, layout: Layout, encoding: str | None = None, task: str | None = None
) -> Labelled:
    """The examples of a file, and of any test files after them."""
    if layout.decimal not in (None, ".", ","):
        raise BridgelensError(f'--decimal is {layout.decimal!r}. Give "." or ",".')
    if layout.decimal and task == "classification":
        raise BridgelensError("--decimal has no effect on labels that are classes. Leave it out.")
    files: list[_File] = []
    classes = set(layout.fitted.classes if layout.fitted else ())
    is_list = isinstance(test, list | tuple) and not any(isinstance(row, dict) for row in test)
    for given in [data, *(test if is_list else [] if test is None else [test])]:
        source = DataSource(given, encoding)
        source.decimal = layout.decimal
        file = (_conll if source.suffix in conll.SUFFIXES else _table)(source, layout)
        if layout.fitted and layout.fitted.form not in ("", file.form):
            raise BridgelensError(
                f"The probe was fitted on {layout.fitted.form}, but {source} gives {file.form}. "
                "Give it the same: --span names the parts, or they are lists of words. To use the "
                "probe otherwise, copy its file out of the run folder."
            )
        task = task or probe_labels.inferred_task(source, file.examples)
        if task == "regression":
            examples = probe_labels.as_amounts(source, file.examples, not layout.fitted)
        elif classes:
            examples = probe_labels.as_classes(source, file.examples, classes)
        else:
            examples, classes = file.examples, {example.label for example in file.examples}
            probe_labels.require_one_spelling([file[:2]], "label")
        source.finish(file.rows - len(source.faults), file.unread)
        files.append(file._replace(examples=examples))
    probe_labels.require_one_spelling([file[:2] for file in files], "group")

    first, examples = files[0], files[0].examples
    for number, file in enumerate(files[1:], start=1):
        if (file.form, _form(file.examples[0])) != (first.form, _form(examples[0])):
            raise BridgelensError(
                f"{file.source} differs from the training file in having types, a span or chats. "
                "Give both the same columns."
            )
        examples = examples + [example._replace(held_out=number) for example in file.examples]
    notes = [note for file in files for note in file.source.notes]
    tests = " ".join(map(str, files[1:]))
    told = f"{first} The test split is given: {tests}" if tests else str(first)
    names = [file.source.name for file in files]
    names = [f"{x} ({n})" if names.count(x) > 1 else x for n, x in enumerate(names, start=1)]
    return Labelled(examples, told, notes, str(task), first.columns, first.form, names)


def _form(example: Example) -> tuple[bool, bool]:
    return example.type is None, example.chat is None


def _conll(source: DataSource, layout: Layout) -> _File:
    if (named := layout.columns_by_role()).keys() - {"text", "label"}:
        raise BridgelensError("A CoNLL file has fixed columns. Choose only its --label.")
    usual = layout.fitted.columns if layout.fitted else None
    sentences, label = conll.read(source, named.get("text"), named.get("label"), usual)
    examples = [example for words in sentences for example in of_words(words)]
    how = "Each word is its own type, and sentences stay whole in the split."
    rows = len(sentences) + len(source.faults)
    return _File(source, examples, rows, named | {"label": label}, "parts of texts", how)


def _table(source: DataSource, layout: Layout) -> _File:
    try:
        written, columns = _columns(source, layout)
    except BridgelensError as error:
        if not source.encoding or source.suffix in (".csv", *JSON_SUFFIXES):
            raise
        raise BridgelensError(
            f"{error}\nIf it has a word on each line, as CoNLL-2003 has, end its name in .conll."
        ) from None
    if "start" in columns and "span" not in columns:
        raise BridgelensError("--start says where a span begins. Name the spans with --span.")

    unread = tables.unread(source, written, columns.values())
    is_numbered = source.path and "0" not in written and all(map(str.isdecimal, written))
    written = written[list(columns.values())].set_axis(list(columns), axis=1)
    rows = len({*written.index, *source.faults})
    labels = written["label"].tolist() if "label" in columns else [""] * len(written)
    cells = list(unpack(written["text"].tolist(), labels, source.suffix in JSON_SUFFIXES))
    if any(_is_stored_number(label) for _, label in cells if type(label) is not str):
        source.decimal = "."
    written[["text", "label"]] = pd.DataFrame(cells, written.index, dtype=object)
    table = tables.tidy(source, written, spaces=("text", "span") if layout.keep_spaces else ())
    optional = ("start", "label") if layout.fitted else ("start",)
    required = {k: v for k, v in columns.items() if k not in optional}
    table = tables.filled_rows(source, table, required)
    if is_numbered and len(table) and table.index[0] == written.index[0]:
        classes = layout.fitted.classes if layout.fitted else ()
        if probe_labels.is_heading(table["label"].tolist(), classes):
            source.leave_out(table.index[0], "it looks like a header: no other row has its label.")
            table = tables.sound(source, table)

    examples = _examples(source, table, written["text"].loc[table.index].tolist(), layout)
    first = examples[0]
    in_parts = "span" in columns or (not first.chat and type(table["text"][first.line]) is list)
    form = f"{'parts of' if in_parts else 'whole'} {'chats' if first.chat else 'texts'}"
    return _File(source, examples, rows, columns, form, _describe(columns, first), unread)


def _is_stored_number(label: Any) -> bool:
    """Whether a label was written by a program, as JSON or Python writes numbers in any country."""
    is_number = isinstance(label, Number | float | Decimal) and bool(as_text(label))
    return is_number or pd.api.types.is_list_like(label)


def _columns(source: DataSource, layout: Layout) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table, and its column for each role: as named, as a saved probe had it, or as usual."""
    fitted, named = layout.fitted, layout.columns_by_role()
    if fitted is None:
        named.setdefault("label", "label")
        roles = ["text", "span", "type", "group", "start"]
    else:
        roles = ["text", "label", *([] if fitted.form.startswith("whole") else ["span", "start"])]
    usual = {role: tables.column_name(name) for role, name in (fitted or Fitted()).columns.items()}
    names = {
        role: (usual.get(role, role), *(_TEXTS if role == "text" else [role])) for role in roles
    }
    written = tables.as_written(source, list(({"text": names["text"]} | named).values()))
    tables.reach(source, written, (some[0] for role, some in names.items() if role in usual))

    columns = {role: tables.column_name(name) for role, name in named.items()}
    for role, some in names.items():
        free = [name for name in some if name in written and name not in columns.values()]
        if free and (role != "start" or "span" in columns):
            columns.setdefault(role, free[0])
    tables.require_columns(source, written, [columns.setdefault("text", names["text"][0])])
    return written, columns


def _examples(source: DataSource, table: Any, written: list[Any], layout: Layout) -> list[Example]:
    roles, rows, spaced = list(table), [], []
    cells = zip(*(table[role].tolist() for role in roles), strict=True)
    for line, values, text in zip(table.index.tolist(), cells, written, strict=True):
        row = dict(zip(roles, values, strict=True))
        try:
            rows.append(examples_in(line, row, text, not layout.fitted))
        except ValueError as error:
            source.leave_out(line, str(error))
            continue
        if _lost_spaces(text, row["text"]):
            spaced.append(line)
    source.require_few_faults(len(rows))
    form = _form(rows[0][0])
    if odd := next((row[0] for row in rows if _form(row[0]) != form), None):
        raise source.error(odd.line, "give lists of words, or chats, in every row or in none.")
    if spaced:
        source.notes.append(
            f"Spaces were dropped around {len(spaced)} of the {len(rows)} texts of {source.name}, "
            f"first in {source.unit} {spaced[0]}. For the model to read them, give --keep-spaces."
        )
    return [example for row in rows for example in row]


def _lost_spaces(written: Any, tidied: Any) -> bool:
    if isinstance(written, str):
        return written != written.strip() and type(tidied) is str and tidied == tidied.strip()
    if isinstance(written, dict) and isinstance(tidied, dict):
        written, tidied = list(written.values()), list(tidied.values())
    return isinstance(written, list) and any(map(_lost_spaces, written, tidied))


def _describe(columns: dict[str, str], example: Example) -> str:
    types = f"the column {columns['type']!r}" if "type" in columns else "the labelled words"
    groups = "the texts, whatever their case, spacing and punctuation"
    groups = f"the column {columns['group']!r}" if "group" in columns else groups
    chat = "The texts are chats, probed in the assistant's last turn. " if example.chat else ""
    span = f"The column {columns['span']!r} says where to probe. " if "span" in columns else ""
    shuffled = "Control tasks shuffle the labels. For a random label for each word, give --types."
    control = f"Types are {types}." if example.type else shuffled
    return f"{chat}{span}{control} Groups are {groups}."
