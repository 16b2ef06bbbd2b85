"""Multiple-choice items, and the forms in which users' tables hold them."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase as LETTERS
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from bridgelens import BridgelensError

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMNS = {
    "question": ("question", "input", "prompt"),
    "options": ("options", "choices"),
    "answer": (
        "answer",
        "target",
        "correct",
        "correct_answer",
        "answer_key",
        "answerkey",
        "label",
        "gold",
    ),
    "family": ("family", "task", "category", "subject"),
}
_OPTION_COLUMN = re.compile(r"(?:option|choice|answer)(?!s)_?([a-z]|\d{1,2})|([a-z])")
_YES_OR_NO = (("Yes", "No"), ("True", "False"), ("valid", "invalid"))

Text = Annotated[str, Field(min_length=1)]


class Item(BaseModel):
    """A question with its options, which are shown in this order, lettered from (A)."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True
    )

    question: Text
    options: tuple[Text, ...]
    answer: str | None = None
    """The right option, if there is one: given as its letter or text, and kept as "(B)"."""
    family: Text = "own"

    @field_validator("options")
    @classmethod
    def _lettered(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        if not 2 <= len(options) <= len(LETTERS):
            raise ValueError(f"an item needs from 2 to 26, but this has {len(options)}")
        return options

    @field_validator("answer")
    @classmethod
    def _one_option(cls, answer: str | None, info: ValidationInfo) -> str | None:
        if not answer or "options" not in info.data:
            return None
        meant = set()
        for letter, option in zip(LETTERS, info.data["options"], strict=False):
            if answer == f"({letter})":
                return answer
            spelled = rf"(?:option )?\(?{letter}(?:[.):]\s*(?:{re.escape(option)})?)?"
            if _same(answer, option) or re.fullmatch(spelled, answer, re.IGNORECASE):
                meant.add(letter)
        if len(meant) != 1:
            fault = "could be several options" if meant else "is none of the options"
            raise ValueError(f"{answer!r:.80} {fault}. Give its letter in brackets, such as (B)")
        return f"({meant.pop()})"


def from_table(table: DataFrame) -> list[dict[str, Any]]:
    """One item for each row. `Item` checks what is left to check."""
    named = {role: _column(table, role) for role in COLUMNS}
    if named["question"] is None:
        raise BridgelensError(
            f"there is no column 'question' or 'input', only {list(table.columns)!s:.200}. Name "
            "the columns in a header row."
        )
    apart = _option_columns(list(table.columns))
    if apart and named["options"]:
        raise BridgelensError(f"both {named['options']!r} and {apart[0]!r} hold options. Keep one.")
    items = []
    for line, row in zip(table.index, table.to_dict("records"), strict=True):
        item = {role: row[name] for role, name in named.items() if name and row[name] != ""}
        try:
            items.append(_completed(item, [row[name] for name in apart]))
        except ValueError as error:
            raise BridgelensError(f"line {line}: {error}.") from None
    return items


def _column(table: DataFrame, role: str) -> str | None:
    found = [name for name in COLUMNS[role] if name in table.columns]
    if found[1:] and role != "family":
        raise BridgelensError(f"{found[0]!r} and {found[1]!r} could each be the {role}. Keep one.")
    return found[0] if found else None


def _option_columns(names: Sequence[str]) -> list[str]:
    """Columns such as `a`, `option_a` or `choice_1`, in the order of their letters or numbers."""
    places: dict[str, int] = {}
    for name in names:
        if found := _OPTION_COLUMN.fullmatch(name):
            mark = found[1] or found[2]
            # A column such as `n`, far from the others, is no option.
            if found[1] or ("a" in names and (mark < "h" or chr(ord(mark) - 1) in names)):
                places[name] = int(mark) if mark.isdigit() else ord(mark) - ord("a") + 1
        elif re.match(r"(option|choice)(_|\d)", name):
            raise BridgelensError(f"the column {name!r} is unclear. Name options as in option_a.")
    order = sorted(places.values())
    if order not in (list(range(len(order))), list(range(1, len(order) + 1))):
        raise BridgelensError(f"the columns {list(places)} skip or repeat an option. Rename them.")
    return sorted(places, key=places.__getitem__)


def _completed(item: dict[str, Any], cells: list[Any]) -> dict[str, Any]:
    """The item with its options: from their own columns, from one cell, or from the question."""
    if not item.get("question") or not isinstance(item["question"], str):
        raise ValueError("the question is empty, or is not text. Fill it in or delete the row")
    while cells and cells[-1] == "":
        cells.pop()
    if cells or "options" in item:
        options = cells or _listed(item["options"])
        if not all(isinstance(option, str) and option for option in options):
            raise ValueError("an option is empty, or is not text. Fill it in or close the gap")
        return item | _keyed(item) | {"options": _unlettered(options)}
    question, options = _split_question(item["question"])
    answer = str(item.get("answer"))
    implied = (pair for pair in _YES_OR_NO if any(_same(answer, word) for word in pair))
    if not (options := options or list(next(implied, ()))):
        raise ValueError(
            "the item has no options. Give them in a column called options, in the columns "
            "option_a, option_b and so on, or end the question with lines such as '(A) red'"
        )
    return item | {"question": question, "options": options}


def _keyed(item: dict[str, Any]) -> dict[str, str]:
    """ARC's answer is one of the options' own labels, which are letters or else count from 1."""
    cell = item.get("options")
    labels = cell.get("label") if isinstance(cell, Mapping) else None
    if isinstance(labels, list) and item.get("answer") in labels[: len(LETTERS)]:
        return {"answer": f"({LETTERS[labels.index(item['answer'])]})"}
    return {}


def _listed(cell: Any) -> list[Any]:
    """Options in one cell: a list, as JSON or Python writes it, or text with a separator."""
    if isinstance(cell, str) and re.fullmatch(r"(?s)\[\s*['\"\d-].*\]", cell):
        cell = _literal(cell)
    if isinstance(cell, Mapping):
        if isinstance(cell.get("text"), list):  # as in ARC and CommonsenseQA
            return cell["text"]
        if sorted(map(str.upper, cell)) != list(LETTERS[: len(cell)]):
            raise ValueError("the options' keys must be A, B and so on. Or give a list")
        return [cell[key] for key in sorted(cell, key=str.upper)]
    if isinstance(cell, list):
        return cell
    for separator in "\n|;":
        if separator in cell:
            return [option.strip() for option in cell.strip(separator).split(separator)]
    raise ValueError(f"{cell!r:.80} is a single option. Put | between the options")


def _literal(cell: str) -> list[Any]:
    try:
        try:
            values = json.loads(cell, parse_int=str, parse_float=str)
        except ValueError:
            values = ast.literal_eval(cell)
            if re.search(r"""['"]\s+['"]""", cell):  # Python would join ['a' 'b'], as NumPy prints
                raise
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        values = None
    if not isinstance(values, list):
        raise ValueError(f"{cell!r:.80} is not a list. Put | between the options")
    return [str(v).strip() if isinstance(v, str | int | float) else v for v in values]


def _unlettered(options: Sequence[str]) -> list[str]:
    """The options without their letters, if all have them and in turn."""
    found = [
        re.fullmatch(rf"(?is)(?:\(?{letter}\)\s*|{letter}[.:]\s+)(.+)", option)
        for letter, option in zip(LETTERS, options, strict=False)
    ]
    bare = [match[1] for match in found if match]
    return bare if len(bare) == len(options) else list(options)


def _split_question(text: str) -> tuple[str, list[str]]:
    """A question and the options that end it, as BIG-Bench Hard writes them."""
    heading = list(re.finditer(r"(?im)^[ \t]*(?:options|(?:answer )?choices):\s*", text))
    first = list(re.finditer(r"(?m)^[ \t]*(?=\(?A[.)]\s)", text))
    if not (heading or first):
        return text, []
    start, stop = (heading or first)[-1].span()
    lines = [line.strip() for line in text[stop:].split("\n") if line.strip()]
    if all(line.startswith("- ") for line in lines):
        return text[:start], [line[2:] for line in lines]
    options = _unlettered(lines)
    if options == lines:
        raise ValueError("the question's options are unclear. Give one a line, lettered from (A)")
    return text[:start], options


def _same(first: str, second: str) -> bool:
    return first.casefold() == second.casefold()
