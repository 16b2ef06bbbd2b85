"""A model's chat template, with its variables and its clock fixed."""

from __future__ import annotations

import copy
import datetime
import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import cycle
from typing import Any

from jinja2 import Environment, TemplateError

from ..errors import BridgelensError, day, suggestion
from .text import Text

Message = dict[str, Any]

_FIRST, _LAST = 3, 4
"""How many messages at each end of a chat are always rendered."""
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
        return bool(self.source)

    @property
    def words(self) -> list[str]:
        """The words of its source, and so every variable that it can read."""
        return list(dict.fromkeys(re.findall(r"\w+", str(self.source or "").replace("\\n", " "))))

    @property
    def settings(self) -> dict[str, Any]:
        """What its text depends on, besides its source and the messages."""
        return self.variables | ({_CLOCK: self.date} if _CLOCK in self.words else {})

    def with_tools(self, tools: Any) -> Template:
        if not isinstance(tools, list | tuple) or not all(
            isinstance(t, Mapping) or callable(t) for t in tools
        ):
            raise BridgelensError(
                "tools must be a list of JSON schemas or of functions, as in transformers."
            )
        if "tools" not in self.words:
            raise BridgelensError(
                f"The chat template of {self.text.model_name} has no place for tools, so the model "
                "would never see them. Describe them in a system message."
            )
        if bare := [tool for tool in tools if callable(tool) and not tool.__doc__]:
            raise BridgelensError(f"The tool {bare[0]!r} needs a docstring, for its schema.")
        return Template(self.text, self.variables | {"tools": list(tools)}, self.date)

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

    @cached_property
    def names(self) -> set[str]:
        """The variables, attributes and keys that its code names, without its plain text."""
        tokens = Environment().lex(str(self.source or ""))
        return {text.strip("'\"") for _, kind, text in tokens if kind in ("name", "string")}

    def abridge(self, chat: Sequence[Message]) -> tuple[Message, ...]:
        """The chat without those exchanges in its middle that cannot affect any later text.

        Rendering a whole chat at every turn would take time in proportion to the square of its
        length. An exchange stays if it has more than text, or holds a string that the template's
        code could look for, such as "/no_think".
        """
        if len(chat) < _FIRST + _LAST + 2 or not self._ignores_the_middle:
            return tuple(chat)
        kept = list(chat[:_FIRST])
        for message in chat[_FIRST:-_LAST]:
            pair = kept[max(len(kept) - 2, _FIRST) :]
            roles = [each["role"] for each in (*pair, message)]
            if roles == ["user", "assistant", "user"] and all(map(self._is_plain, pair)):
                del kept[-2:]
            kept.append(message)
        return (*kept, *chat[-_LAST:])

    def _is_plain(self, message: Message) -> bool:
        return len(message) == 2 and not any(sign in message["content"] for sign in self._signs)

    @cached_property
    def _signs(self) -> set[str]:
        """The strings in its code, but for white space and the usual keys and roles."""
        tokens = Environment().lex(str(self.source))
        strings = {
            text[1:-1].replace("\\n", "\n").strip() for _, kind, text in tokens if kind == "string"
        }
        return strings - {"", "role", "content", "system", "user", "assistant", "text", "type"}

    @cached_property
    def _ignores_the_middle(self) -> bool:
        """Whether a long chat ends as a short one does. It does not if turns are numbered."""

        def ending(exchanges: int, opens: bool) -> str:
            texts = [*["Ask.", "Say."] * exchanges, "From here on.", "Say.", "Ask.", "Say."]
            turns = zip(cycle(("user", "assistant")), texts[: len(texts) - opens])
            chat = [{"role": role, "content": text} for role, text in turns]
            return self.apply(chat, opens).rpartition("From here on.")[2]

        with suppress(Refusal):
            return all(
                ending(1, opens) == ending(n, opens) for n in (2, 101) for opens in (True, False)
            )
        return False

    def check_variables(self) -> None:
        """An unread switch is harmless, unless it is a slip for one that the template does read."""
        for name in sorted(self.variables.keys() - {*self.words, "chat_template"}):
            unread = f"The chat template of {self.text.model_name} has no variable {name!r}"
            meant = suggestion(name, filter(str.isidentifier, self.names))
            if meant or name in _PASSED_ON:
                raise BridgelensError(
                    f"{unread}, so the model would never see it.{meant} Correct that entry of "
                    "chat_template_kwargs, or take it out."
                )
            warnings.warn(
                f"{unread}, so that entry of chat_template_kwargs does nothing.", stacklevel=3
            )

    @property
    def source(self) -> Any:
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
