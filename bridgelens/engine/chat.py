"""Chat messages through the model's own template, as tokens that only ever append.

A template may rewrite earlier turns, so it never sees the real ones. Later messages are rendered
after a stand-in for the last turn, and only what follows the stand-in is kept.

A chat is left in one of three states: "opened" (an assistant turn with nothing in it yet),
"assistant" (an assistant turn with content, still open) or "system" (a closed system turn).
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from ..errors import BridgelensError, is_integer
from ..models.text import Text

Message = dict[str, Any]

# Noncharacters: Unicode sets them aside for this use, and no template trims them.
_START, _END, _SLOT = "\ufdd0", "\ufdd1", "\ufdd2"
_ASKED: Message = {"role": "user", "content": "?"}


def render(
    text: Text, messages: Sequence[Any], turn: str | None, first: bool
) -> tuple[list[Any], str]:
    """Lists of ids and embeddings that add `messages` to a chat, and the state they leave it in."""
    if not getattr(text.tokenizer, "chat_template", None):
        raise BridgelensError(
            f"{text.model_name} has no chat template, so it cannot read chat messages. Use a chat "
            "model, such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    slots: list[Any] = []
    chat = [_flatten(text, message, slots) for message in messages]
    role = chat[-1]["role"]
    written = bool(chat[-1]["content"])
    if role == "assistant":
        chat[-1]["content"] += _END
    rendered = _continuation(text, chat, turn).partition(_END)[0]
    if not first and (bos := text.tokenizer.bos_token) and turn is None:
        rendered = _without_bos(text, rendered, bos)

    parts: list[Any] = []
    for place, stretch in enumerate(re.split(f"{_SLOT}(\\d+){_SLOT}", rendered)):
        if place % 2:
            parts.append(slots[int(stretch)])
        elif stretch:
            parts.append(text.ids(stretch) if first and not parts else text.continuing(stretch))
    if role == "system":
        return parts, "system"
    return parts, "assistant" if role == "assistant" and written else "opened"


def _flatten(text: Text, message: Any, slots: list[Any]) -> Message:
    """The message with plain text for content. Whatever a template must not touch is a slot."""
    if not (isinstance(message, Mapping) and "content" in message and message.get("role")):
        raise BridgelensError(
            f"A chat message needs a role and content, as in {{'role': 'user', 'content': 'Hi'}}, "
            f"not {message!r:.80}."
        )

    def slot(part: Any) -> str:
        slots.append(part)
        return f"{_SLOT}{len(slots) - 1}{_SLOT}"

    def as_text(match: re.Match[str]) -> str:
        return slot(text.continuing(match[0], split_special_tokens=True))

    content = message["content"]
    several = isinstance(content, list | tuple) and not all(map(is_integer, content))
    reserved = re.compile(f"{text.special.pattern}|[{_START}{_END}{_SLOT}]")
    parts = [
        part["text"]
        if isinstance(part, Mapping) and part.get("type") == "text" and "text" in part
        else part
        for part in (content if several else [content])
    ]
    flat = "".join(
        reserved.sub(as_text, part) if isinstance(part, str) else slot(part) for part in parts
    )
    if not flat and message["role"] == "user":
        raise BridgelensError("A user message is empty. Give it some content.")
    return {**message, "content": flat}


def _continuation(text: Text, chat: list[Message], turn: str | None) -> str:
    if turn is None:
        return _apply(text, chat)
    if turn == "system":
        system = {"role": "system", "content": _START}
        closing = _apply(text, [system]).partition(_START)[2]
        rendered = _apply(text, [system, *chat]).partition(_START)[2]
        if not rendered.startswith(closing):
            raise BridgelensError(
                "This chat template joins the system message to the next one. Feed them together."
            )
        return rendered.removeprefix(closing)
    if turn == "opened" and chat[0]["role"] == "assistant":
        chat = [{**chat[0], "content": _START + chat[0]["content"]}, *chat[1:]]
    else:
        chat = [{"role": "assistant", "content": _START}, *chat]
    _, found, rendered = _apply(text, [_ASKED, *chat]).partition(_START)
    if not found:
        raise BridgelensError(
            "This chat template drops assistant turns, so it cannot continue one."
        )
    return rendered


def _apply(text: Text, chat: list[Message]) -> str:
    """The template's text. If it has no system role, the system text opens the first user turn."""
    if chat[0]["role"] == "system" and not _has_system_role(text):
        system, *chat = chat
        if not chat or chat[0]["role"] != "user":
            raise BridgelensError(
                "This chat template has no system role. Feed the system message together with the "
                "first user message, which it will then open."
            )
        chat[0] = {**chat[0], "content": f"{system['content']}\n\n{chat[0]['content']}"}
    opens = chat[-1]["role"] not in ("assistant", "system")
    try:
        return text.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=opens)
    except TemplateError as error:
        raise BridgelensError(f"The model's chat template refused the messages: {error}") from None


def _has_system_role(text: Text) -> bool:
    chat = [{"role": "system", "content": _START}, _ASKED]
    try:
        return _START in text.tokenizer.apply_chat_template(chat, tokenize=False)
    except TemplateError:
        return False


def _without_bos(text: Text, rendered: str, bos: str) -> str:
    """Drops a leading BOS, unless it is also the token with which every turn starts."""
    turns = _apply(text, [_ASKED, {"role": "assistant", "content": "."}, _ASKED])
    return rendered.removeprefix(bos) if turns.count(bos) == 1 else rendered
