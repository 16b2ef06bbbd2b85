"""Printing. Text from users and models is never read as markup or as control codes."""

from __future__ import annotations

import re
import textwrap

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def literal(words: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], words), style)


def say(words: str = "", style: str = "", *, stderr: bool = False) -> None:
    """Lines are left whole, so that a path or a command can be copied."""
    Console(stderr=stderr).print(literal(words, style), soft_wrap=True)


def say_indented(words: str, style: str = "") -> None:
    say(textwrap.indent(textwrap.fill(words, max(20, Console().width - 2)), "  "), style)


def warn(*warnings: str) -> None:
    for words in warnings:
        say(words, "yellow", stderr=True)


def inform(words: str, shown: bool = True) -> None:
    """News of work that is under way, which the user may have turned off."""
    if shown:
        say(words, stderr=True)
