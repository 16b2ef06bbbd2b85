"""A model's chat template, with its variables and its clock fixed."""

from __future__ import annotations

import copy
import datetime
import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from ..errors import BridgelensError, day, suggestion
from .text import Text

Message = dict[str, Any]

_CLOCK = "strftime_now"
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% set shown = namespace(text=format) %}"
    "{% for code, value in stopped_clock %}"
    "{% set shown.text = shown.text.replace(code, value) %}"
    "{% endfor %}{{ shown.text }}{% endmacro %}\n"
)
"""Goes in front of a template to replace its clock, since transformers passes on no function."""
_PASSED_ON = {"tools", "documents", "chat_template"}
"""The arguments of `apply_chat_template` that shape the text, and not the call."""


class Refusal(BridgelensError):
    """The template raised an error of its own."""


class Template:
    def __init__(self, text: Text, variables: Any = None, date: Any = None) -> None:
        self.text = text
        self.variables = copy.deepcopy(template_variables(variables))
        self.is_dated = date is not None
        """Whether someone chose the date."""
        self.date = day(date) if self.is_dated else datetime.date.today()

    @property
    def exists(self) -> bool:
        return bool(self._source)

    @property
    def words(self) -> list[str]:
        """The words of its source, and so every variable that it can read."""
        return list(dict.fromkeys(re.findall(r"\w+", str(self._source or "").replace("\\n", " "))))

    @property
    def settings(self) -> dict[str, Any]:
        """What its text depends on, besides its source and the messages."""
        return self.variables | ({_CLOCK: self.date} if _CLOCK in self.words else {})

    def apply(self, chat: Sequence[Message], opens: bool, **variables: Any) -> str:
        """The text of a chat. With `opens`, it ends with the header of the assistant's turn."""
        tokenizer = self.text.tokenizer
        if not self.exists:
            raise BridgelensError(
                f"{self.text.model_name} has no chat template, so it cannot read chat messages. "
                "Use a chat model, such as HuggingFaceTB/SmolLM2-360M-Instruct."
            )
        given = self.variables | variables
        source = tokenizer.get_chat_template(given.get("chat_template"), given.get("tools"))
        if _CLOCK in source:
            codes = dict.fromkeys(re.findall(r"%[-_0^]?[A-Za-z]", f"{source}{given}"))
            clock = [(code, self.date.strftime(code)) for code in [*codes, "%%"]]
            given |= {"chat_template": _STOPPED_CLOCK + source, "stopped_clock": clock}
        try:
            return tokenizer.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=opens, **given
            )
        except (TemplateError, TypeError) as error:
            raise Refusal(f"The model's chat template refused the messages: {error}") from None

    def warn_of_unread(self) -> None:
        for name in sorted(self.variables.keys() - {*self.words, "chat_template"}):
            warnings.warn(
                f"The chat template of {self.text.model_name} has no variable {name!r}, so that "
                f"entry of chat_template_kwargs does nothing.{suggestion(name, self.words)}",
                stacklevel=3,
            )

    @property
    def _source(self) -> Any:
        own = getattr(self.text._tokenizer, "chat_template", None)
        return self.variables.get("chat_template") or own


def template_variables(given: Any) -> dict[str, Any]:
    from transformers import PreTrainedTokenizerBase

    given = {} if given is None else given
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise BridgelensError(
            "chat_template_kwargs must map names to values, as in {'enable_thinking': False}, "
            f"not {given!r:.80}."
        )
    arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    for name in given.keys() & {*arguments, "messages", _CLOCK} - _PASSED_ON:
        raise BridgelensError(
            f"bridgelens sets {name!r} itself. Take it out of chat_template_kwargs."
        )
    return dict(given)
