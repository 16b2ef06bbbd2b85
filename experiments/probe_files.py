"""Labelled examples from a user's files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridgelens import BridgelensError
from bridgelens.designs.probing import Example

from . import conll, probe_labels, tables
from .cells import Pairs
from .probe_rows import examples_in, of_words
from .sources import Source

UNLABELLED = "?"
_TEXTS = ("text", "messages", "conversations", "conversation", "chat")


@dataclass(frozen=True)
class Layout:
    """The user's names for columns, and how to read them."""

    text: str | None = None
    label: str | None = None
    span: str | None = None
    types: str | None = None
    groups: str | None = None
    start: str | None = None
    keep_spaces: bool = False
    needs_labels: bool = True
    """If not, a file without them gives `UNLABELLED` examples."""

    def named(self) -> dict[str, str]:
        """The columns that must be there, by their role."""
        label = self.label or ("label" if self.needs_labels else None)
        names = {"text": self.text, "label": label, "span": self.span, "type": self.types}
        names |= {"group": self.groups, "start": self.start}
        return {role: name for role, name in names.items() if name}


@dataclass(frozen=True)
class Labelled:
    """What `Probing` takes from files."""

    examples: list[Example]
    source: str
    notes: list[str]
    task: str


class _File(NamedTuple):
    source: Source
    examples: list[Example]
    rows: int
    """Its rows or sentences, with the malformed ones."""
    label: str | None
    how: str
    unread: Sequence[str] = ()

    def __str__(self) -> str:
        read_as = f", read as {self.source.encoding}," * bool(self.source.encoding)
        of = f" of {self.label!r}" * bool(self.label)
        return f"{self.source.name}{read_as} has {len(self.examples)} examples{of}. {self.how}"


def read_labelled(
    data: Any, test: Any, layout: Layout, encoding: str | None = None, task: str | None = None
) -> Labelled:
    """The examples of a file, and of any test file after them."""
    files = []
    for given in [data] if test is None else [data, test]:
        source = Source(given, encoding)
        file = (_conll if source.suffix in conll.SUFFIXES else _table)(source, layout)
        task = task or probe_labels.inferred_task(source, file.examples)
        if task == "regression" and file.label:
            file = file._replace(examples=probe_labels.as_amounts(source, file.examples))
        source.finish(file.rows - len(source.faults), file.unread)
        files.append(file)
    for field in ["group"] if task == "regression" else ["label", "group"]:
        probe_labels.require_one_spelling([file[:2] for file in files], field)

    examples = files[0].examples
    for file in files[1:]:
        if _form(file.examples[0]) != _form(examples[0]):
            raise BridgelensError(
                f"{file.source} differs from the training file in having types, a span or chats. "
                "Give both the same columns."
            )
        examples = examples + [example._replace(held_out=True) for example in file.examples]
    notes = [note for file in files for note in file.source.notes]
    return Labelled(examples, " The test split is given: ".join(map(str, files)), notes, str(task))


def read_examples(data: Any, *columns: Any, **options: Any) -> tuple[list[Example], str]:
    """One file's examples, and sentences that say how they were read. The rest is a `Layout`."""
    found = read_labelled(data, None, Layout(*columns, **options))
    return found.examples, found.source


def _form(example: Example) -> tuple[bool, bool]:
    return example.type is None, example.chat is None


def _conll(source: Source, layout: Layout) -> _File:
    if layout.span or layout.types or layout.groups or layout.start:
        raise BridgelensError("A CoNLL file has fixed columns. Choose only its --label.")
    sentences, label = conll.read(source, layout.text, layout.label)
    examples = [example for words in sentences for example in of_words(words)]
    how = "Each word is its own type, and sentences stay whole in the split."
    return _File(source, examples, len(sentences) + len(source.faults), label, how)


def _table(source: Source, layout: Layout) -> _File:
    named = layout.named()
    written = tables.as_written(source, list(named.values()) or ["text"], demanded=bool(named))
    columns = {role: tables.column_name(name) for role, name in named.items()}
    columns.setdefault("text", next((name for name in _TEXTS if name in written), "text"))
    tables.require_columns(source, written, [columns["text"]])
    for role in ("label", "span", "type", "group", "start"):
        is_free = role in written and role not in columns.values()
        if is_free and (role != "start" or "span" in columns):
            columns.setdefault(role, role)
    if "start" in columns and "span" not in columns:
        raise BridgelensError("--start says where a span begins. Name the spans with --span.")

    unread = tables.unread(written, columns.values())
    written = written[list(columns.values())].set_axis(list(columns), axis=1)
    rows = len({*written.index, *source.faults})
    table = tables.tidy(source, written, spaces=("text", "span") if layout.keep_spaces else ())
    table = tables.filled(source, table, {k: name for k, name in columns.items() if k != "start"})
    examples = _examples(source, table, written["text"].loc[table.index].tolist())
    label = named.get("label", columns.get("label"))
    return _File(source, examples, rows, label, _described(columns, examples[0]), unread)


def _examples(source: Source, table: Any, written: list[Any]) -> list[Example]:
    roles, rows, spaced = list(table), [], []
    cells = zip(*(table[role].tolist() for role in roles), strict=True)
    for line, values, text in zip(table.index.tolist(), cells, written, strict=True):
        row = dict(zip(roles, values, strict=True))
        if "label" not in row:
            by_word = isinstance(row["text"], list) and isinstance(row["text"][0], str)
            row["label"] = [UNLABELLED] * len(row["text"]) if by_word else UNLABELLED
        if isinstance(text, list):
            text = [dict(part) if isinstance(part, Pairs) else part for part in text]
        try:
            rows.append(examples_in(line, row, text))
        except ValueError as error:
            source.leave_out(line, str(error))
            continue
        if _lost_spaces(text, row["text"]):
            spaced.append(line)
    source.require_few_faults(len(rows))
    if odd := next((row[0] for row in rows if _form(row[0]) != _form(rows[0][0])), None):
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


def _described(columns: dict[str, str], example: Example) -> str:
    types = f"the column {columns['type']!r}" if "type" in columns else "the labelled words"
    groups = "the texts, whatever their case, spacing and punctuation"
    groups = f"the column {columns['group']!r}" if "group" in columns else groups
    chat = "The texts are chats, probed in the assistant's last turn. " * bool(example.chat)
    span = f"The column {columns['span']!r} says where to probe. " if "span" in columns else ""
    control = f"Types are {types}." if example.type else "There are no types; --types names them."
    return f"{chat}{span}{control} Groups are {groups}."
