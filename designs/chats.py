"""What the studies need of a chat model, whatever its template."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

import bridgelens as bl
from bridgelens.models.template import Refusal, Template

_ASKED = {"role": "user", "content": "Is water wet? Answer yes or no."}
_THOUGHT = r"(?:think|thought|reasoning)"
_OPENING = rf"[<\[◁](?![^>\]▷]*(?:/|end|no))[^>\]▷\s]*{_THOUGHT}[^>\]▷\s]*[>\]▷]"
"""A tag that opens a think block, such as <think> or [THINK]."""


def answering(model: bl.Model) -> bl.Model:
    """The model with thinking off, so that its answer comes straight after the header."""
    if not model._template.exists:
        return model
    switches = list(_switches(model._template))
    for name in switches:
        if model.chat_template_kwargs.get(name):
            raise bl.BridgelensError(
                "This study reads each answer straight after the assistant's header, but "
                f"chat_template_kwargs turns thinking on with {name}. Leave that out."
            )
    model = model._prompted(dict.fromkeys(switches, False)) if switches else model
    if re.search(rf"{_OPENING}\s*$", model._template.apply([_ASKED], True), re.IGNORECASE):
        cause = "its chat template opens a think block there, and has no switch for that"
    elif re.match(rf"\s*{_OPENING}", _first_words(model), re.IGNORECASE):
        cause = "it starts to think there, and its chat template has no switch that stops it"
    else:
        return model
    raise bl.BridgelensError(
        f"This study reads each answer straight after the assistant's header. {model.name} would "
        f"give none, since {cause}. Use a model that can answer without thinking, or turn it off "
        "with chat_template_kwargs."
    )


def must_alternate(model: bl.Model) -> bool:
    """Whether the model's template refuses two turns of one role in a row."""
    try:
        model._template.apply([_ASKED, _ASKED], True)
    except Refusal:
        return True
    return False


def _switches(template: Template) -> Iterator[str]:
    """The variables that say whether to think, and that are on as things stand."""
    now = template.apply([_ASKED], True)
    for name in template.words:
        with suppress(Refusal):
            if re.search(_THOUGHT, name):
                on, off = (template.apply([_ASKED], True, **{name: x}) for x in (True, False))
                if now == on != off:
                    yield name


def _first_words(model: bl.Model) -> str:
    ctx = bl.Context(model)
    ctx.feed({"A": [_ASKED, {"role": "assistant", "content": ""}]})
    return ctx.generate("A", max_tokens=4)["A"].text[0]
