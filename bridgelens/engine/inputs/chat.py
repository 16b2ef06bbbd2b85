"""Chat messages through the model's own template, however the chat is cut into calls.

Each call renders the chat so far and the chat with the new messages. The difference is what the
agent reads. It may begin by taking back the template's own last words, such as the opening of a
think block, but never what anyone said: if the template rewrites earlier turns, only what follows
the last of them counts.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from ...errors import BridgelensError, is_integer
from ...models.template import Message, Refusal, Template
from ...models.text import Text
from ..state.kv_cache import History, Said

# Noncharacters: Unicode sets them aside for this use, and no template trims them.
_MARK, _END, _SLOT, _WRITTEN = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_MARKER = "bridgelensmark"
"""Plain letters, which a template leaves as they are even when it writes JSON."""
_ASKED: Message = {"role": "user", "content": "?"}
_SYSTEM = ("system", "developer")
_MORE_CONTENT = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Change:
    """How a KV cache ended and how it ends now, as lists of ids and embeddings."""

    old: list[Any]
    new: list[Any]
    said: Said


def render(template: Template, messages: Sequence[Any], before: History, final: bool) -> Change:
    """What `messages` do to a KV cache. If that is `final`, they can only add to it."""
    text = template.text
    chat, slots = _so_far(before)
    new = [_flatten(text, message, slots) for message in messages]
    for message in new:
        _require_read(template, message)
    final = final or bool(before and before[-1].said is None)
    if not chat:
        held, whole = "", _render(template, new, len(new))
        whole = _without_bos(template, whole) if before else whole
    else:
        held, whole, new = _continue_chat(template, chat, _in_place(template, chat, new), final)

    # Tokens can merge across the cut, but never across a special token or a slot.
    shared = commonprefix([held, whole])
    edges = re.finditer(f"({_SLOT}\\d+{_SLOT}|{_WRITTEN})|{text.special.pattern}", shared)
    start = max((edge.end() if edge[1] else edge.start() for edge in edges), default=0)
    start = len(held) if final else start
    opens = not start and not (before and before[0].said is None)
    old, now = (_parts(text, part[start:], slots, opens) for part in (held, whole))
    return Change(old, now, Said(template.abridge(_append(chat, new)), tuple(slots), template))


def _require_read(template: Template, message: Message) -> None:
    for field in _MORE_CONTENT:
        if message.get(field) and template.exists and field not in template.names:
            raise BridgelensError(
                f"The model's chat template never reads a message's {field!r}, so the model would "
                "not see it. Write it into the message's content."
            )


def _so_far(history: History) -> tuple[list[Message], list[Any]]:
    """The chat so far. Whatever was generated or fed as plain text counts as the assistant's."""
    said = next((chunk.said for chunk in reversed(history) if chunk.said), None)
    if said is None:
        return [], []
    chat = list(said.messages)
    if history[-1].said is None and _is_open(chat[-1]):
        if not chat[-1]["content"].endswith(_WRITTEN):
            chat[-1] = _add_suffix(chat[-1], _WRITTEN)
    elif history[-1].said is None and _opens(chat):
        chat.append({"role": "assistant", "content": _WRITTEN})
    return chat, list(said.slots)


def _in_place(template: Template, chat: list[Message], new: list[Message]) -> list[Message]:
    """The new messages, with system text in the next user turn if the template moves it up."""
    systems = [place for place, message in enumerate(new) if message["role"] in _SYSTEM]
    if not systems or all(message["role"] in _SYSTEM for message in chat):
        return new
    mark = f"{_SLOT}::"
    marked = [
        _add_suffix(each, mark) if place in systems else each for place, each in enumerate(new)
    ]
    if len(new) - 1 in systems:
        marked.append(_ASKED)
    before = ""
    with suppress(Refusal):
        text = _render(template, [*chat[:-1], _add_suffix(chat[-1], _MARK), *marked])
        before = text.rpartition(_MARK)[0]
    if mark not in before:
        return new
    new = new if len(new) - 1 in systems else _fold_system(new, systems)
    if any(message["role"] in _SYSTEM for message in new):
        raise BridgelensError(
            "This chat template moves system text to the top, which the agent has already read. "
            "Feed it first, or together with the user message that follows it."
        )
    return new


def _continue_chat(
    template: Template, chat: list[Message], new: list[Message], final: bool
) -> tuple[str, str, list[Message]]:
    """The text that is held, the text with the new messages, and those messages as they count."""
    held = _render(template, chat)
    answers = new[0]["role"] == "assistant"
    try:
        whole = _extend_text(template, held, chat, new)
        if not final or whole.startswith(held):
            return held, whole, new
    except Refusal:
        if answers or not _opens(chat):
            raise
    if not _opens(chat):
        raise BridgelensError(
            "This chat template joins these messages to the one before. Feed them together."
        )

    # The turn that was opened has to stand, so it is completed.
    reply = new[0] if answers else {"role": "assistant", "content": ""}
    lead = _render(template, [*chat, {"role": "assistant", "content": ""}]) if answers else held
    if not lead.startswith(held):
        block = re.search(r"<([\w:]+)>\s*$", held)
        if block is None:
            raise BridgelensError(
                "This chat template opens a reply that is given otherwise than one that is "
                "generated. Feed the reply together with the message before it."
            )
        lead = f"{held}\n</{block[1]}>\n\n"
    new = [{**reply, "content": _WRITTEN + reply["content"]}, *new[answers:]]
    return held, lead + _render(template, [*chat, *new], len(new)).rpartition(_WRITTEN)[2], new


def _extend_text(template: Template, held: str, chat: list[Message], new: list[Message]) -> str:
    whole = _render(template, _append(chat, new), len(new))
    if whole.startswith(held) or all(message["role"] in _SYSTEM for message in chat):
        return whole
    marked = [*chat[:-1], _add_suffix(chat[-1], _MARK)]
    if _awaits(chat, new):
        later = [*chat[:-1], {**new[0], "content": _MARK + new[0]["content"]}, *new[1:]]
    else:
        later = [*marked, *new]
    (_, was, tail), (_, stays, after) = (
        _render(template, version).rpartition(_MARK) for version in (marked, later)
    )
    if not (was and stays):
        raise BridgelensError(
            f"This chat template drops earlier {chat[-1]['role']} turns, so it cannot continue "
            "one. Feed the messages together."
        )
    gone = len(tail) - len(shared := commonprefix([tail, after]))
    return held[: len(held) - gone] + after[len(shared) :]


def _render(template: Template, chat: list[Message], new: int = 0) -> str:
    """A chat's text up to where its next token belongs. The last `new` messages must be in it."""
    last = chat[-1]
    if last["role"] in _SYSTEM:
        followed = _render(template, [*chat, _ASKED], new and new + 1)
        with suppress(Refusal):
            alone = template.apply(chat, False)
            if followed.startswith(alone) and len(chat) - 1 not in _find_dropped(template, chat):
                return alone
        marked = [*chat[:-1], _add_suffix(last, _END), {**_ASKED, "content": _END}]
        return _render(template, marked).partition(_END)[0]

    chat = _readable(template, chat, new)
    if not _is_open(last):
        return template.apply(chat, _opens(chat))
    # As with `continue_final_message`, a template that trims messages trims this one too.
    text, _, rest = template.apply([*chat[:-1], _add_suffix(last, f"{_END} ")], False).partition(
        _END
    )
    spaces = last["content"][len(last["content"].rstrip()) :]
    return text if rest.startswith(" ") else text.removesuffix(spaces)


def _readable(template: Template, chat: list[Message], new: int) -> list[Message]:
    """The chat, with any system text that the template refuses or drops in the next user turn."""
    systems = [place for place, message in enumerate(chat) if message["role"] in _SYSTEM]
    if not (new or systems):
        return chat
    fault: BridgelensError | None = None
    for folded in dict.fromkeys([(), tuple(filter(None, systems)), tuple(systems)]):
        version = _fold_system(chat, folded)
        try:
            dropped = _find_dropped(template, version)
        except Refusal as refusal:
            fault = fault or refusal
            continue
        fresh = len(version) - new + sum(place >= len(chat) - new for place in folded)
        lost = [version[i] for i in dropped if i >= fresh or version[i]["role"] in _SYSTEM]
        if not lost:
            return version
        fault = BridgelensError(
            f"The model's chat template drops the content or a tool call of a {lost[-1]['role']!r} "
            "message, so the model would never read it. Put that text in a user message."
        )
    assert fault is not None
    raise fault


def _fold_system(chat: list[Message], systems: Sequence[int]) -> list[Message]:
    chat = list(chat)
    for place in reversed(systems):
        if chat[place + 1]["role"] == "user":
            system, user = chat[place : place + 2]
            both = "\n\n".join(filter(None, (system["content"], user["content"])))
            chat[place : place + 2] = [{**user, "content": both}]
    return chat


def _find_dropped(template: Template, chat: list[Message]) -> list[int]:
    """The messages whose content, or one of whose tool calls, the template leaves out."""
    marks: list[tuple[int, str]] = []

    def add_marker(place: int, text: str) -> str:
        marks.append((place, mark := f"{_MARKER}{len(marks)}x"))
        return text + mark

    def mark_call(place: int, call: Any) -> Any:
        if not isinstance(call, Mapping):
            return add_marker(place, call) if isinstance(call, str) else call
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": mark_call(place, call["function"])}
        return {**call, "name": add_marker(place, call["name"])} if "name" in call else call

    version = list(map(dict, chat))
    for place, message in enumerate(version):
        message["content"] = message["content"] and add_marker(place, message["content"])
        if message.get("tool_calls"):
            message["tool_calls"] = [mark_call(place, call) for call in message["tool_calls"]]
    shown = set(re.findall(rf"{_MARKER}\d+x", template.apply(version, _opens(chat))))
    return [place for place, mark in marks if mark not in shown]


def _opens(chat: Sequence[Message]) -> bool:
    """Whether the assistant speaks next."""
    return chat[-1]["role"] not in ("assistant", *_SYSTEM)


def _is_open(message: Message) -> bool:
    """Whether a last message is left for the model to go on with."""
    return message["role"] == "assistant" and not message.get("tool_calls")


def _awaits(chat: Sequence[Message], new: Sequence[Message]) -> bool:
    """Whether the first new message is the content of an assistant's turn that has none yet."""
    is_empty = bool(chat) and _is_open(chat[-1]) and not chat[-1]["content"]
    return is_empty and new[0]["role"] == "assistant"


def _append(chat: Sequence[Message], new: Sequence[Message]) -> list[Message]:
    return [*chat[:-1], *new] if _awaits(chat, new) else [*chat, *new]


def _add_suffix(message: Message, suffix: str) -> Message:
    return {**message, "content": message["content"] + suffix}


def _flatten(text: Text, message: Any, slots: list[Any]) -> Message:
    """The message with plain text for content. Whatever a template must not touch is a slot."""
    if isinstance(message, Mapping) and message.get("tool_calls"):
        message = {**message, "content": message.get("content") or ""}
    if not (isinstance(message, Mapping) and "content" in message and message.get("role")):
        raise BridgelensError(
            f"A chat message needs a role and content, as in {{'role': 'user', 'content': 'Hi'}}, "
            f"not {message!r:.80}."
        )

    def slot(part: Any) -> str:
        slots.append(part)
        return f"{_SLOT}{len(slots) - 1}{_SLOT}"

    def as_text(match: re.Match[str]) -> str:
        return slot(text.continuation_ids(match[0], split_special_tokens=True))

    content = message["content"]
    several = isinstance(content, list | tuple) and not all(map(is_integer, content))
    reserved = re.compile(f"{text.special.pattern}|[{_MARK}-{_WRITTEN}]")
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


def _parts(text: Text, rendered: str, slots: Sequence[Any], opens: bool) -> list[Any]:
    parts: list[Any] = []
    for place, stretch in enumerate(re.split(f"{_SLOT}(\\d+){_SLOT}", rendered)):
        if place % 2:
            parts.append(slots[int(stretch)])
        elif stretch:
            parts.append(
                text.ids(stretch) if opens and not parts else text.continuation_ids(stretch)
            )
    return parts


def _without_bos(template: Template, rendered: str) -> str:
    """Drops a leading BOS, unless it is also the token with which every turn starts."""
    bos = template.text.tokenizer.bos_token
    turns = template.apply([_ASKED, {"role": "assistant", "content": "."}, _ASKED], True)
    return rendered.removeprefix(bos) if bos and turns.count(bos) == 1 else rendered
