"""Labelled words, one a line: CoNLL-U treebanks, and the plain columns of CoNLL-2003."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_line

from bridgelens import BridgelensError

from .sources import DataSource, are_few

SUFFIXES = (".conllu", ".conll", ".iob", ".iob2", ".bio")
_COMMENT = re.compile(r"# ?[\w. -]+ ?= ")
_TAG = re.compile(r"O|[BIESLU]([-_].+)?")
_FIELDS = ("upos", "xpos", "deprel")

Sentence = list[tuple[int, Any]]
Words = list[tuple[int, str, str]]
"""A sentence: each word's line, form and label."""


def read(
    source: DataSource, text: str | None, label: str | None, usual: Mapping[str, str] | None = None
) -> tuple[list[Words], str]:
    """The sentences, and the name of their label. One with a malformed line is left out whole.

    `usual` has the columns that a saved probe was fitted on. With it, words need no labels.
    """
    content = unicodedata.normalize("NFC", source.text(source.bytes()))
    lines = [(number, line.strip()) for number, line in enumerate(content.split("\n"), 1)]
    worded = (line for _, line in lines if line and not line.startswith("#"))
    widths = Counter((line.count("\t"), len(line.split())) for line in worded)
    if not widths:
        raise BridgelensError(f"{source} has no words. Export it again.")
    tabs, width = widths.most_common(1)[0][0]
    if source.suffix == ".conllu" or tabs + 1 == len(DEFAULT_FIELDS):
        if text:
            raise BridgelensError("A CoNLL-U file has fixed columns. Choose only its --label.")
        sentences, label = _label_words(source, _treebank(source, lines), label, usual)
    else:
        separator, width = ("\t", tabs + 1) if tabs else (None, width)
        sentences, label = _columns(source, lines, separator, width, text, label, usual)
    source.counted = "sentences"
    source.require_few_faults(len(sentences))
    return sentences, label


def _columns(
    source: DataSource,
    lines: list[tuple[int, str]],
    separator: str | None,
    width: int,
    text: str | None,
    label: str | None,
    usual: Mapping[str, str] | None,
) -> tuple[list[Words], str]:
    """By default the word is in the first column, or after a number."""
    blocks = []
    for is_sentence, block in groupby(lines, key=lambda line: bool(line[1])):
        rows = [
            (number, cells)
            for number, line in block
            if is_sentence and not (line.startswith("-DOCSTART-") or _COMMENT.match(line))
            if len(cells := [cell.strip() for cell in line.split(separator)]) == width
            or not re.match(r"#(?: |$)", line)  # A word may be "#", or a hashtag.
        ]
        if rows:
            blocks.append(rows)
    is_numbered = width > 2 and all(rows[0][1][0] == "1" for rows in blocks)
    if width == 1 and usual is not None:
        return [[(number, cells[0], "") for number, cells in rows] for rows in blocks], ""
    numbers = [str(number) for number in range(1, width + 1)]
    known = {role: name for role, name in (usual or {}).items() if name in numbers}
    text = text or known.get("text") or ("2" if is_numbered else "1")
    free = [name for name in numbers[is_numbered:] if name != text]
    if not label and known.get("label") in free:
        label = known["label"]
    if not label and free[1:] and not lines[0][1].startswith("-DOCSTART-"):  # CoNLL-2003's is last
        label = _tag_column(
            source, [c for rows in blocks for _, c in rows if len(c) == width], free
        )
    named = [text, label or str(width)]
    if len(set(named) & set(numbers)) < 2:
        raise BridgelensError(
            f"{source} has {width} column{'s' if width > 1 else ''} and no header. It needs one of "
            "words and another of labels: give --text and --label their numbers, from 1."
        )
    word, tag = (int(name) - 1 for name in named)
    if others := [str(n) for n in range(1 + is_numbered, width + 1) if str(n) not in named]:
        source.notes.append(f"These columns of {source.name} were not read: {', '.join(others)}.")

    sentences = []
    for rows in blocks:
        odd = [n for n, cells in rows if len(cells) != width or not (cells[word] and cells[tag])]
        if odd:
            source.leave_out(odd[0], f"a word needs {width} columns, as the others have.")
        else:
            sentences.append([(number, cells[word], cells[tag]) for number, cells in rows])
    return sentences, named[1]


def _tag_column(source: DataSource, rows: list[list[str]], names: list[str]) -> str:
    """The one column of tags such as O and B-LOC. Another may hold a lemma, or who tagged it."""
    columns = {name: Counter(row[int(name) - 1] for row in rows) for name in names}
    found = [
        name
        for name, cells in columns.items()
        if are_few(sum(n for cell, n in cells.items() if not _TAG.fullmatch(cell)), len(rows))
    ]
    if len(found) != 1:
        shown = "; ".join(f"{n} has {[*columns[n]][:3]!s:.60}" for n in (found or names)[:10])
        raise BridgelensError(
            f"Several columns of {source} could be the labels: {shown}. Give --label its number."
        )
    return found[0]


def _label_words(
    source: DataSource,
    sentences: list[Sentence],
    label: str | None,
    usual: Mapping[str, str] | None,
) -> tuple[list[Words], str]:
    features = {name for s in sentences for _, word in s for name in word["feats"] or ()}
    known = (usual or {}).get("label", "")
    label = label or (known if known.lower() in _FIELDS or known in features else "upos")
    if (column := label.lower()) not in _FIELDS and label not in features:
        raise BridgelensError(
            f"{source} has no {label!r}. Give --label upos, xpos, deprel, or one of its features: "
            f"{sorted(features)}."
        )

    def value(word: Any) -> Any:
        found = (word["feats"] or {}).get(label, "none") if label in features else word[column]
        return "" if found in (None, "_") else found

    kept = []
    for sentence in sentences:
        words = [(line, word["form"], value(word)) for line, word in sentence]
        if usual is None and (lacking := [line for line, _, found in words if not found]):
            source.leave_out(lacking[0], f"the word has no {label}. Fill it in.")
        else:
            kept.append(words)
    return kept, label


def _treebank(source: DataSource, lines: list[tuple[int, str]]) -> list[Sentence]:
    """Each sentence's words with their lines, without multiword ranges and empty nodes."""
    sentences = []
    for block in _blocks(lines):
        sentence: Sentence = []
        try:
            for number, line in block:
                if not isinstance((word := _word(line))["id"], tuple):
                    if word["id"] != len(sentence) + 1:
                        raise ValueError(f"word {word['id']} is out of turn. Number words from 1.")
                    sentence.append((number, word))
        except ValueError as error:
            source.leave_out(number, str(error))
        else:
            sentences.append(sentence)
    return list(filter(None, sentences))


def _blocks(lines: list[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    """A sentence begins at its first word, whatever empty lines there are."""
    block: list[tuple[int, str]] = []
    for number, line in lines:
        if line.split(maxsplit=1)[:1] == ["1"]:
            yield block
            block = []
        if line and not line.startswith("#"):
            block.append((number, line))
    yield block


def _word(line: str) -> Any:
    cells = [cell.strip() for cell in line.split("\t")]
    if len(cells) != len(DEFAULT_FIELDS) or not all(cells):
        raise ValueError("a word needs 10 columns between tabs, with _ for none.")
    try:
        # The parser would take two spaces inside a cell for a tab.
        return parse_line(re.sub(" +", " ", "\t".join(cells)), DEFAULT_FIELDS)
    except ParseException as error:
        raise ValueError(f"this is not CoNLL-U ({error}). Correct it.") from None
