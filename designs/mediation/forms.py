"""The forms in which users' tables hold multiple-choice items."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase as LETTERS
from typing import TYPE_CHECKING, Any

from bridgelens import BridgelensError

from ..literals import literal
from . import answers

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMNS = {
    "question": ("question", "input", "prompt"),
    "passage": ("passage",),
    "options": ("options", "choices"),
    "answer": (
        *("answer", "target", "correct", "correct_answer", "answer_key", "answerkey"),
        *("label", "gold"),
    ),
    "family": ("family", "task", "category", "subject"),
}
_PASSAGES = ("passage", "context", "article", "paragraph", "para", "story", "task_prefix")
"""What may be a passage, or as well an id or a remark. The user must say which it is."""
_QUESTION_PARTS = (".stem", ".text", ".choices", ".options")
_SCORED = ("mc1_targets", "target_scores")
_LAST_RESORTS = {"options": _SCORED, "answer": ("answer_index",)}
_OPTION_COLUMN = re.compile(r"(?:option|choice|answer)(?!s)_?([a-z]|\d{1,2})|([a-z])")
_SEPARATORS = {"\n": "line ends", "|": "bars (|)", ";": "semicolons (;)"}
_AS_LIST = 'Write the options as a list, as in ["red", "blue"], or give each a column'
_YES_OR_NO = (("Yes", "No"), ("True", "False"), ("valid", "invalid"))


def from_table(table: DataFrame) -> list[dict[str, Any]]:
    """One item for each row. `Item` checks what is left to check."""
    named, apart = _layout(table)
    items, faults, scored = [], [], named.get("options") in _SCORED
    columns = {role: table[name].tolist() for role, name in named.items()}
    separators = _usual_separators(columns.get("options", ()))
    for row, (line, cells) in enumerate(zip(table.index, table[apart].to_numpy(), strict=True)):
        item = {role: column[row] for role, column in columns.items() if column[row]}
        try:
            if isinstance(cell := _unnest(item).get("options"), str):
                item["options"] = _parse_cell(cell, separators)
            items.append(_with_passage(_add_options(item, cells.tolist(), scored)))
        except ValueError as error:
            faults.append(f"line {line}: {error}.")
    if not items and "options" not in named:
        _refuse_empty(table, apart[:2] or COLUMNS["options"])
    if faults:
        raise BridgelensError("\n".join(faults))
    notes = answers.resolve(items, named.get("answer", "answer"))
    if len(items) >= 10 and all(item.get("answer") == "(A)" for item in items):
        notes.append("every answer is (A), and options keep their order. Shuffle them.")
    if "passage" in named and "passage" not in table.attrs.get("named", ()):
        notes.append(
            "'passage' was put before each question. If it is none, give --column passage="
        )
    parts = {named["question"]: _QUESTION_PARTS}
    table.attrs.update(read=[*named.values(), *apart], parts=parts, passages=_PASSAGES, notes=notes)
    return items


def _layout(table: DataFrame) -> tuple[dict[str, str], list[str]]:
    """The column for each role that has one, and those that hold an option each."""
    names = list(table.columns)
    if len(names) > 3 and all(map(str.isdecimal, names)):  # MMLU's files have no header
        return {"question": names[0], "answer": names[-1]}, names[1:-1]
    apart = _option_columns(names)
    named = {role: name for role in COLUMNS if (name := _column(table, role))}
    if "question" not in named:
        _refuse_empty(table, COLUMNS["question"])
        raise BridgelensError(
            f"there is no column 'question' or 'input', only {names!s:.200}. Name the columns in "
            "a header row, or with --column question=NAME."
        )
    if apart and named.get("options") in _SCORED:
        del named["options"]
    if apart and "options" in named:
        raise BridgelensError(f"both {named['options']!r} and {apart[0]!r} hold options. Keep one.")
    return named, apart


def _refuse_empty(table: DataFrame, names: Sequence[str]) -> None:
    """Call a column that is there but holds nothing empty, before it is reported as missing."""
    if empty := [name for name in names if name in table.columns and not any(table[name])]:
        raise BridgelensError(f"the column {empty[0]!r} is empty in every row. Fill it in.")


def _column(table: DataFrame, role: str) -> str | None:
    """One that the user named goes first. One that is empty does not count."""
    stated = list(answers.STATED) if role == "answer" else []
    named = [name for name in COLUMNS[role] if name in table.attrs.get("named", ())]
    for names in (stated, named, COLUMNS[role], _LAST_RESORTS.get(role, ())):
        found = [name for name in names if name in table.columns and any(table[name])]
        if found[1:] and role != "family":
            raise BridgelensError(
                f"{found[0]!r} and {found[1]!r} could each be the {role}. Keep one, or choose "
                f"with --column {role}={found[0]}."
            )
        if found:
            return found[0]
    return None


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


def _unnest(item: dict[str, Any]) -> dict[str, Any]:
    """ARC's own files put the options inside the question, and AGIEval an answer in a list."""
    question = item.get("question")
    if isinstance(question, str) and re.match(r"""\{\s*['"](stem|choices)['"]""", question):
        question = literal(question)
    if isinstance(question, Mapping):
        item["question"] = question.get("stem") or question.get("text")
        if options := question.get("choices") or question.get("options"):
            item.setdefault("options", options)
    if isinstance(answer := item.get("answer"), list) and len(answer) == 1:
        item["answer"] = answer[0]
    return item


def _add_options(item: dict[str, Any], cells: list[Any], scored: bool) -> dict[str, Any]:
    """The item with its options: from their own columns, from one cell, or from the question."""
    if not item.get("question") or not isinstance(item["question"], str):
        raise ValueError("the question is empty, or is not text. Fill it in")
    while cells and cells[-1] == "":
        cells.pop()
    if cells or "options" in item:
        options, place = cells, None
        if not cells:
            options, place = _list_options(item["options"], item.get("answer"), scored)
        if not all(isinstance(option, str) and option for option in options):
            raise ValueError("an option is empty, or is not text. Fill it in or close the gap")
        if place is not None and place < len(LETTERS):
            item |= {"answer": f"({LETTERS[place]})", "keyed": True}
        return item | {"options": _strip_letters(options)}
    question, options = _split_question(item["question"])
    answer = str(item.get("answer")).casefold()
    implied = (pair for pair in _YES_OR_NO if answer in map(str.casefold, pair))
    if not (options := options or list(next(implied, ()))):
        raise ValueError(
            "the item has no options. Give them in a column called options, in the columns "
            "option_a, option_b and so on, or end the question with lines such as '(A) red'"
        )
    return item | {"question": question, "options": options}


def _with_passage(item: dict[str, Any]) -> dict[str, Any]:
    passage = item.pop("passage", "")
    lines = passage if isinstance(passage, list) else [passage]
    if not all(isinstance(line, str) for line in lines):
        raise ValueError(
            "the passage is not text. Give --column passage=a.b for a part, or passage= for none"
        )
    if (passage := "\n".join(lines)) not in item["question"]:
        item["question"] = f"{passage}\n\n{item['question']}"
    return item


def _list_options(cell: Any, answer: Any, scored: bool) -> tuple[list[Any], int | None]:
    """The options in one cell, and the right one's place if the cell's labels or scores tell."""
    if isinstance(cell, list):
        if not (cell and all(isinstance(option, Mapping) for option in cell)):
            return cell, None
        cell = {key: [option.get(key) for option in cell] for key in cell[0]}
    texts = cell.get("text", cell.get("choices"))
    if isinstance(texts, list):
        # ARC's labels are letters or else count from 1. TruthfulQA's are scores.
        labels, scores = cell.get("label"), cell.get("labels", cell.get("score"))
        if isinstance(labels, list) and answer in labels:
            return texts, labels.index(answer)
        return texts, _best(scores) if isinstance(scores, list) and not answer else None
    if not scored and sorted(map(str.upper, cell)) == list(LETTERS[: len(cell)]):
        return [cell[key] for key in sorted(cell, key=str.upper)], None
    # Arrow gives each row every row's options, with no score for the others.
    own = {option: score for option, score in cell.items() if score != ""}
    return list(own), _best(list(own.values()))


def _best(scores: Sequence[Any]) -> int:
    with suppress(TypeError, ValueError):
        values = [float({"true": 1, "false": 0}.get(str(s).lower(), s)) for s in scores]
        if values.count(max(values)) == 1:
            return values.index(max(values))
    raise ValueError(
        "the options need keys A, B and so on, or scores of which one alone is the highest"
    )


def _usual_separators(cells: Sequence[Any]) -> list[str]:
    """Those that nearly every cell has. Any other is then a part of an option's text."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    usual = [one for one in _SEPARATORS if sum(one in text for text in texts) > 0.9 * len(texts)]
    return usual or list(_SEPARATORS)


def _parse_cell(cell: str, separators: Sequence[str]) -> list[Any] | dict[str, Any]:
    """Text with letters or a separator, or a list or dict as JSON, Python or NumPy writes it."""
    is_list = re.fullmatch(r"(?s)\[\s*['\"\d{-].*\]", cell)
    if is_list or cell.startswith(("{", "array([")):
        if isinstance(found := literal(cell), list | dict) and found:
            return found
        if is_list or "array([" in cell:
            raise ValueError(f"{cell!r:.80} is not a list. Put | between the options")
    splits = {
        one: [option.strip() for option in cell.strip(one).split(one)]
        for one in _SEPARATORS
        if one in cell
    }
    lettered = (split for split in splits.values() if split[1:] and _strip_letters(split) != split)
    if options := next(lettered, None) or _split_at_letters(cell):
        return options
    found = [one for one in separators if one in cell]
    if found[1:]:
        raise ValueError(
            f"the options {cell!r:.80} could be separated by {_SEPARATORS[found[0]]} or by "
            f"{_SEPARATORS[found[1]]}. {_AS_LIST}"
        )
    if not found:
        raise ValueError(
            f"{cell!r:.80} is a single option. Separate the options with "
            f"{' or '.join(_SEPARATORS[one] for one in separators)}"
        )
    return splits[found[0]]


def _split_at_letters(text: str) -> list[str]:
    """The options of "(A) red (B) blue", each with its letter, or none for other text."""
    if not (first := re.match(r"(\(?)([Aa])( ?\)|[.:](?=\s))", text)):
        return []
    letters = LETTERS if first[2] == "A" else LETTERS.lower()
    mark = rf"(?<!\S){re.escape(first[1])}([{letters}]){re.escape(first[3])}"
    starts: list[re.Match[str]] = []
    marks = list(re.finditer(mark + ("" if ")" in first[3] else r"(?=\s)"), text))
    if letters[1] not in (found[1] for found in marks):
        return []
    for found in marks:
        place = letters.index(found[1])
        if place == len(starts):
            starts.append(found)
        elif place >= len(starts) - 1:  # An option may cite earlier ones: "both (A) and (B)".
            raise ValueError(f"the letters in {text!r:.80} are out of order. {_AS_LIST}")
    stops = [*(found.start() for found in starts[1:]), len(text)]
    options = [text[found.end() : stop].strip() for found, stop in zip(starts, stops, strict=True)]
    if {option[-1:] for option in options[:-1]} in ({","}, {";"}, {"|"}):
        options = [option.removesuffix(options[0][-1]).strip() for option in options]
    if not all(options):
        raise ValueError("an option is empty. Fill it in or close the gap")
    return [f"({letter}) {option}" for letter, option in zip(LETTERS, options, strict=False)]


def _strip_letters(options: Sequence[str]) -> list[str]:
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
    if len(lines) == 1:
        lines = _split_at_letters(lines[0])
    options = _strip_letters(lines)
    if options == lines:
        raise ValueError("the question's options are unclear. Give one a line, lettered from (A)")
    return text[:start], options
