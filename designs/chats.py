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
    switches = dict(_switches(model._template))
    for name in switches.keys() & model.chat_template_kwargs.keys():
        raise bl.BridgelensError(
            "This study reads each answer straight after the assistant's header, but "
            f"chat_template_kwargs turns thinking on with {name}. Leave that out."
        )
    model = model._prompted(switches) if switches else model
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


def is_negative(switch: str) -> bool:
    """Whether a template's variable turns something off by being true, as `no_think` does."""
    return switch.startswith(("no", "disable", "skip", "without"))


def must_alternate(model: bl.Model) -> bool:
    """Whether the model's template refuses two turns of one role in a row."""
    try:
        model._template.apply([_ASKED, _ASKED], True)
    except Refusal:
        return True
    return False


def _switches(template: Template) -> Iterator[tuple[str, bool]]:
    """The variables that leave thinking on as things stand, each with the value that stops it."""
    now = template.apply([_ASKED], True)
    for name in template.words:
        with suppress(Refusal):
            if re.search(_THOUGHT, name):
                stops = is_negative(name)
                on, off = (template.apply([_ASKED], True, **{name: x}) for x in (not stops, stops))
                if now == on != off:
                    yield name, stops


def _first_words(model: bl.Model) -> str:
    ctx = bl.Context(model)
    ctx.feed({"A": [_ASKED, {"role": "assistant", "content": ""}]})
    return ctx.generate("A", max_tokens=4)["A"].text[0]
