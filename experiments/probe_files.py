"""Labelled examples from a table or a CoNLL-U treebank."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_line

from bridgelens import BridgelensError
from bridgelens.designs.probing import Example

from .tables import line_error, read_table, read_text


def read_examples(
    path: Path,
    text: str | None = None,
    label: str | None = None,
    span: str | None = None,
    types: str | None = None,
    groups: str | None = None,
) -> tuple[list[Example], str]:
    """The examples, and sentences that say how they were read. The arguments name columns."""
    if path.suffix.lower() in (".conllu", ".conll"):
        if text or span or types or groups:
            raise BridgelensError("A CoNLL-U file has fixed columns. Choose only its --label.")
        label = label or "upos"
        examples = list(_treebank_examples(path, label))
        how = "Each word is its own type, and sentences stay whole in the split."
    else:
        label = label or "label"
        named = {
            "text": text or "text",
            "label": label,
            "span": span,
            "type": types,
            "group": groups,
        }
        table, columns = _table(path, named)
        examples = list(_table_examples(path, table))
        _check_spelling(path, examples)
        if "group" in columns:
            _check_groups(path, examples)
        how = _described(columns, typed=examples[0].type is not None)
    return examples, f"{path.name} has {len(examples)} examples of {label!r}. {how}"


def _table(path: Path, named: dict[str, str | None]) -> tuple[pd.DataFrame, dict[str, str]]:
    """A table with a column for each role that the file fills, and the file's names for them."""
    columns = {role: name for role, name in named.items() if name}
    others = read_table(path, list(columns.values())).columns.difference(columns.values())
    columns |= {r: r for r in ("span", "type", "group") if r in others and r not in columns}
    if "span" in columns and "start" in others:
        columns["start"] = "start"
    table = read_table(path, list(columns.values()), may_be_empty=["start"])
    return table[list(columns.values())].set_axis(list(columns), axis=1), columns


def _described(columns: dict[str, str], typed: bool) -> str:
    types = f"the column {columns['type']!r}" if "type" in columns else "the labelled words"
    groups = f"the column {columns['group']!r}" if "group" in columns else "the texts"
    span = f"The column {columns['span']!r} says where to probe. " if "span" in columns else ""
    control = f"Types are {types}." if typed else "There are no types; --types names them."
    return f"{span}{control} Groups are {groups}."


def _table_examples(path: Path, table: pd.DataFrame) -> Iterator[Example]:
    for line, row in zip(table.index, table.to_dict("records"), strict=True):
        text, labels = row["text"], row["label"]
        by_word = isinstance(text, list) and isinstance(labels, list)
        if by_word and (len(text) != len(labels) or "span" in row):
            problem = f"there are {len(text)} words and {len(labels)} labels. Give one label a word"
            raise line_error(path, line, f"{problem}, and no span.")
        others = [cell for role, cell in row.items() if role not in ("text", "label")]
        cells = [*text, *labels, *others] if by_word else [text, labels, *others]
        if not all(isinstance(cell, str) for cell in cells) or (by_word and "" in text + labels):
            problem = "a word or label is empty, or a cell holds more than one value. Correct it."
            raise line_error(path, line, problem)
        if by_word != isinstance(table["label"].iloc[0], list):
            raise line_error(path, line, "give lists of words and labels in every row or in none.")

        if by_word:
            text, ranges = _joined(text)
        else:
            ranges, labels = [_located(path, line, row)], [labels]
        for (start, stop), label in zip(ranges, labels, strict=True):
            word = text[start:stop] if by_word or "span" in row else None
            yield Example(
                line, text, start, stop, label, row.get("type", word), row.get("group", text)
            )


def _located(path: Path, line: int, row: dict[str, Any]) -> tuple[int, int]:
    """Where a row's span is: at `start`, or at its one match. Whole words go before parts."""
    text, span = row["text"], row.get("span", row["text"])
    starts = [found.start() for found in re.finditer(f"(?={re.escape(span)})", text)]
    if not starts:
        raise line_error(path, line, f"the span {span!r} is not in the text. Copy it exactly.")
    if row.get("start"):
        chosen = [start for start in starts if start == _number(row["start"])]
    else:
        whole = re.compile(rf"(?<!\w){re.escape(span)}(?!\w)")
        chosen = [start for start in starts if whole.match(text, start)] or starts
    if len(chosen) != 1:
        given = f", not at {row['start']!r}" if row.get("start") else ""
        raise line_error(
            path,
            line,
            f"the span {span!r} starts at characters {starts} of the text{given}. "
            "Give the one that you mean in a column called start.",
        )
    return chosen[0], chosen[0] + len(span)


def _check_spelling(path: Path, examples: Sequence[Example]) -> None:
    """Labels such as "Yes", "yes" and "yes." would pass for different classes."""
    first: dict[str | float, Example] = {}
    for example in examples:
        folded = unicodedata.normalize("NFKC", example.label).casefold()
        other = first.setdefault(_number(re.sub(r"(?<=\w)\.$", "", folded)), example)
        if other.label != example.label:
            raise line_error(
                path,
                example.line,
                f"the label {example.label!r} looks like {other.label!r} on line {other.line}. "
                "Spell them alike, or give them names that differ more.",
            )


def _check_groups(path: Path, examples: Sequence[Example]) -> None:
    """A group written as 4 and as 4.0 would be split between training and test."""
    first: dict[str, Example] = {}
    for example in examples:
        other = first.setdefault(re.sub(r"^(\d+)[.,]0+$", r"\1", example.group), example)
        if other.group != example.group:
            problem = f"the group {example.group!r} looks like {other.group!r} on line {other.line}"
            raise line_error(path, example.line, f"{problem}. Spell them alike.")


def _number(text: str) -> str | float:
    """The number that a spreadsheet wrote as 4.0, 4,0 or 4E+00. Other text stays as it is."""
    spelled = re.fullmatch(r"-?(0|[1-9]\d{0,8})([.,]\d+)?([eE][+-]\d+)?", text)
    return float(text.replace(",", ".")) if spelled else text


def _joined(words: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """Spaces between all words give each its own tokens, even in "do n't"."""
    ranges, start = [], 0
    for word in words:
        ranges.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(words), ranges


def _treebank_examples(path: Path, label: str) -> Iterator[Example]:
    sentences = _sentences(path)
    column = label.lower()
    features = {name for s in sentences for _, word in s for name in word["feats"] or ()}
    if column not in ("upos", "xpos", "deprel") and label not in features:
        raise BridgelensError(
            f"{path} has no {label!r}. Give --label upos, xpos, deprel, or one of its features: "
            f"{sorted(features)}."
        )
    for sentence in sentences:
        text, ranges = _joined([word["form"] for _, word in sentence])
        for (line, word), (start, stop) in zip(sentence, ranges, strict=True):
            value = (word["feats"] or {}).get(label, "none") if label in features else word[column]
            if value in (None, "_"):
                raise line_error(path, line, f"the word has no {label}. Fill it in.")
            yield Example(line, text, start, stop, value, word["form"], text)


def _sentences(path: Path) -> list[list[tuple[int, Any]]]:
    """Each sentence's words with their lines, without multiword ranges and empty nodes."""
    sentences: list[list[tuple[int, Any]]] = []
    for line, content in enumerate(read_text(path).split("\n"), 1):
        cells = [cell.strip() for cell in content.strip().split("\t")]
        if not any(cells) or cells[0].startswith("#"):
            continue
        if len(cells) != len(DEFAULT_FIELDS) or not all(cells):
            raise line_error(path, line, "a word needs 10 columns between tabs, with _ for none.")
        try:
            # The parser would take two spaces inside a cell for a tab.
            word = parse_line(re.sub(" +", " ", "\t".join(cells)), DEFAULT_FIELDS)
        except ParseException as error:
            raise line_error(path, line, f"this is not CoNLL-U ({error}). Correct it.") from None
        if isinstance(word["id"], tuple):
            continue
        if word["id"] == 1:
            sentences.append([])
        if not sentences or word["id"] != len(sentences[-1]) + 1:
            raise line_error(
                path, line, f"word {cells[0]} is out of turn. Number each sentence from 1."
            )
        sentences[-1].append((line, word))
    if not sentences:
        raise BridgelensError(f"{path} has no words. Export it again.")
    return sentences
