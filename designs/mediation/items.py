"""A multiple-choice item."""

from __future__ import annotations

import re
from string import ascii_uppercase as LETTERS
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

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


def _same(first: str, second: str) -> bool:
    return first.casefold() == second.casefold()
