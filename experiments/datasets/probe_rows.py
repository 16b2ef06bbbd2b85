"""The examples in one row of a table: a text, a span, labelled words, or a turn of a chat."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from bridgelens.designs.literals import literal
from bridgelens.designs.probing import Example

from .cells import Pairs
from .probe_labels import spelled_number
from .sources import are_few

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_WORD_CHARACTER = re.compile(r"\w")
_WORDS = re.compile(r"""\s*\[\s*['"]""")


def unpack(texts: list[Any], labels: list[Any], has_lists: bool) -> Iterator[tuple[Any, Any]]:
    """Each text and label, as a list again if CSV held it as text.

    A text may also be one that looks like a list. So it takes a chat, a list of labels, or words
    in nearly every row of a format that `has_lists` not.
    """
    worded = sum(type(text) is str and bool(_WORDS.match(text)) for text in texts)
    are_words = not has_lists and are_few(len(texts) - worded, len(texts))
    for text, label in zip(texts, labels, strict=True):
        if parts := _list_in(text):
            tags = _list_in(label)
            if are_words or tags or _is_chat(parts):
                text, label = parts, (not _is_chat(parts) and tags) or label
        if isinstance(text, list):
            text = [dict(part) if isinstance(part, Pairs) else part for part in text]
        yield text, label


def _list_in(cell: Any) -> list[Any] | None:
    if type(cell) is not str or not (cell := cell.strip()).startswith("["):
        return None
    found = literal(cell, strip=False) or literal(cell.replace("\xa0", " "), strip=False)
    return found if isinstance(found, list) else None


def examples_in(line: int, row: dict[str, Any], written: Any, needs_labels: bool) -> list[Example]:
    """`written` is the text before it was tidied. A ValueError says what is wrong with the row."""
    text, label, chat = row["text"], row.get("label") or "", None
    if len(row) > 2 and any(type(row[role]) is not str for role in row.keys() - {"text", "label"}):
        raise ValueError("a cell holds more than one value. Correct it.")
    if _is_chat(text):
        messages = _until_reply(text)
        turn = written[len(messages) - 1] if isinstance(written, list) else None
        written = turn.get("content", turn.get("value")) if isinstance(turn, dict) else None
        text, chat = messages[-1]["content"], json.dumps(messages, ensure_ascii=False)
    if type(text) is str and type(label) is str:
        span = row.get("span")
        start, stop = _locate(text, span, row.get("start"), written) if span else (0, len(text))
        return [
            Example(line, text, start, stop, label, row.get("type", span), row.get("group"), chat)
        ]

    if isinstance(text, list) and type(label) is str:
        if label:
            raise ValueError(
                "the text is a list, but has one label. Give one for each word, or join the words. "
                "A text that only looks like a list needs JSON Lines."
            )
        label = [""] * len(text)
    if not (isinstance(text, list) and isinstance(label, list)):
        raise ValueError("the text or the label holds more than one value. Correct it.")
    if len(text) != len(label) or "span" in row:
        raise ValueError(
            f"there are {len(text)} words and {len(label)} labels. Give one each, and no span."
        )
    is_text = all(type(cell) is str for cell in (*text, *label))
    if not (is_text and all(map(str.strip, text + label if needs_labels else text))):
        raise ValueError("a word or label is empty, or is more than one value. Correct it.")
    words = [(line, word, tag) for word, tag in zip(text, label, strict=True)]
    return list(of_words(words, row.get("type"), row.get("group")))


def of_words(
    words: Sequence[tuple[int, str, str]], type_: str | None = None, group: str | None = None
) -> Iterator[Example]:
    """Spaces between all words give each its own tokens, even in "do n't"."""
    text, start = " ".join(word for _, word, _ in words), 0
    for line, word, label in words:
        yield Example(line, text, start, start + len(word), label, type_ or word, group)
        start += len(word) + 1


def _is_chat(cell: Any) -> bool:
    are_dicts = type(cell) is list and all(isinstance(part, dict) for part in cell)
    return are_dicts and any("role" in part or "from" in part for part in cell)


def _until_reply(chat: list[dict[str, Any]]) -> list[dict[str, str]]:
    """The messages up to the assistant's last, or all if it has none."""
    messages = []
    for message in chat:
        role, content = (
            message.get("role", message.get("from")),
            message.get("content", message.get("value")),
        )
        if not (role and isinstance(role, str) and isinstance(content, str)):
            raise ValueError("a message needs a role and its content, both as text.")
        messages.append({"role": _ROLES.get(role.lower(), role.lower()), "content": content})
    replies = [place for place, message in enumerate(messages, 1) if message["role"] == "assistant"]
    messages = messages[: max(replies, default=len(messages))]
    if not messages[-1]["content"].strip():
        raise ValueError("the message to probe is empty. Fill it in.")
    return messages


def _locate(text: str, span: str, start: str | None, written: Any) -> tuple[int, int]:
    """Where a span is: at `start`, or at its one match. Whole words go before parts."""
    starts, at = [], -1
    while (at := text.find(span, at + 1)) >= 0:
        starts.append(at)
    if not starts:
        raise ValueError(f"the span {span!r:.80} is not in the text. Copy it exactly.")
    # Tidying took spaces from the front, and composed accents.
    written = written if isinstance(written, str) else text
    lead = _spaces(written) - _spaces(text)
    if start:
        number = spelled_number(unicodedata.normalize("NFKC", start))
        number = int(number) if isinstance(number, float) and number.is_integer() else -1
        moved = len(unicodedata.normalize("NFC", written[:number])) - lead if number >= 0 else -1
        # A file whose spaces were added later counts in the tidied text.
        chosen = [at for at in (moved, number) if at in starts][:1]
    else:
        chosen = [at for at in starts if _is_whole(text, at, at + len(span))] or starts
    if len(chosen) != 1:
        given = f", not at {start!r:.40}" if start else ""
        raise ValueError(
            f"the span {span!r:.80} starts at characters {[at + lead for at in starts[:10]]} of "
            f"the text{given}. Give the one that you mean in a column called start."
        )
    return chosen[0], chosen[0] + len(span)


def _spaces(text: str) -> int:
    return len(text) - len(text.lstrip())


def _is_whole(text: str, start: int, stop: int) -> bool:
    return not _WORD_CHARACTER.search(text[max(0, start - 1) : start] + text[stop : stop + 1])
