"""Turns what users feed and score into rows of tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import BridgelensError, is_integer
from ...models.loaded import Loaded
from ...models.template import Template
from ...specs.frozen import as_list
from ..state.kv_cache import EMBEDDING, SKIPPED, Chunk, History, ids_of
from .chat import render

_FORMS = "text, chat messages, token ids, embeddings [position, width], or a list of these"
_OTHER = "\x01"  # Content that begins and ends as no real message does.


def split_rows(given: Any) -> list[Any]:
    """An input as a list with one entry per row."""
    if isinstance(given, Tensor | np.ndarray):
        return list(given) if given.ndim == (3 if _is_embedding(given) else 2) else [given]
    if isinstance(given, Mapping):
        return [[given]]
    if isinstance(given, str) or not hasattr(given, "__iter__"):
        return [given]
    items = list(given)
    return [items] if not items or is_integer(items[0]) or _is_chat(items) else items


def encode(
    model: Loaded, row: Any, before: History, label: str | None, own: bool = True, tools: Any = None
) -> Chunk:
    """One row's input, as it follows the chunks `before` it, which may not be the agent's `own`."""
    before = tuple(chunk for chunk in before if chunk.kind != SKIPPED)
    if _is_chat(row):
        messages = [dict(message) if isinstance(message, Mapping) else message for message in row]
        read = partial(_chat, model, _template(model, before, tools), before, not own)
        chunk = read(messages)
        assert chunk.said is not None
        tokens_of = cache(partial(_content_tokens, read, messages, before, chunk))
        chunk = replace(chunk, said=replace(chunk.said, tokens_of=tokens_of))
    elif tools is not None:
        raise BridgelensError("tools go into a chat template. Feed chat messages with them.")
    else:
        text = model.text
        if isinstance(row, str):
            row = row and (text.continuation_ids(row) if before else text.started(text.ids(row)))
        chunk = _join_parts(model, [row])
    if not chunk.ids:
        raise BridgelensError("An input is empty. Give each row at least one token.")
    return replace(chunk, label=label)


def _template(model: Loaded, before: History, tools: Any) -> Template:
    """An agent keeps the tools with which its chat began."""
    said = next((chunk.said for chunk in reversed(before) if chunk.said), None)
    if said is None:
        return model.template if tools is None else model.template.with_tools(tools)
    held = said.template.variables.get("tools")
    if tools is not None and list(tools) != held:
        raise BridgelensError(
            "A chat template lists the tools at the start of a chat, which this agent has already "
            "read. Give tools with its first messages. Later feeds keep them."
        )
    is_own = said.template.text is model.text
    return said.template if is_own else model.template.with_tools(held) if held else model.template


def _content_tokens(
    read: Callable[[Sequence[Any]], Chunk],
    messages: list[Any],
    before: History,
    chunk: Chunk,
    role: str,
) -> list[int]:
    """A message's tokens are those that change if it says something else."""

    def whole(last: Chunk) -> list[int]:
        return [*held[: len(held) - last.replaces], *last.ids]

    held, found = ids_of(before), set[int]()
    ids, start = whole(chunk), len(held) - chunk.replaces
    for place, message in enumerate(messages):
        if message["role"] == role and message.get("content"):
            other = whole(
                read([*messages[:place], message | {"content": _OTHER}, *messages[place + 1 :]])
            )
            first = len(commonprefix([ids, other]))
            after = len(commonprefix([ids[first:][::-1], other[first:][::-1]]))
            found.update(range(max(first - start, 0), len(ids) - after - start))
    return sorted(found)


def _chat(
    model: Loaded, template: Template, before: History, final: bool, messages: Sequence[Any]
) -> Chunk:
    change = render(template, messages, before, final)
    old, new = _join_parts(model, change.old).ids, _join_parts(model, change.new)
    # The last token is always read, so that the agent holds its logits.
    pairs = zip(old, new.ids[:-1], strict=False)
    same = len(list(takewhile(lambda pair: pair[0] == pair[1] != EMBEDDING, pairs)))
    gone = list(old[same:])
    if gone and (len(gone) >= len(held := ids_of(before)) or held[-len(gone) :] != gone):
        return _chat(model, template, before, True, messages)
    vectors = {place - same: vector for place, vector in new.vectors.items()}
    return Chunk(new.ids[same:], vectors=vectors, said=change.said, replaces=len(gone))


def _join_parts(model: Loaded, parts: Sequence[Any]) -> Chunk:
    ids: list[int] = []
    vectors: dict[int, Tensor] = {}
    for part in parts:
        if _is_embedding(part):
            vectors |= enumerate(_embeddings(model, part), start=len(ids))
            ids += [EMBEDDING] * len(part)
        else:
            ids += token_ids(model, part or [] if isinstance(part, str) else part)
    return Chunk(tuple(ids), vectors=vectors)


def token_ids(model: Loaded, given: Any) -> list[int]:
    ids = as_list(given)
    if not isinstance(ids, list) or not all(map(is_integer, ids)):
        raise BridgelensError(f"Cannot read {given!r:.80} as an input. Give {_FORMS}.")
    size = model._vocabulary
    if outside := [i for i in ids if not 0 <= i < size]:
        raise BridgelensError(
            f"Token id {outside[0]} is not in this model's vocabulary, which runs from 0 to "
            f"{size - 1}. Use the model's own tokenizer."
        )
    return list(map(int, ids))


def encode_choices(model: Loaded, given: Any) -> list[list[list[int]]]:
    """The ids of each choice, for one row or for each."""
    choices = as_list(given)
    if not isinstance(choices, list) or not choices or is_integer(choices[0]):
        raise BridgelensError(
            f"choices must be a list of texts or of id lists, such as [' yes', ' no'] or "
            f"[[7], [8, 9]], or one such list per row, not {given!r:.80}."
        )
    first = as_list(choices[0])
    per_row = isinstance(first, list) and first and not is_integer(first[0])
    if per_row:
        rows = [row for listed in choices for row in encode_choices(model, listed)]
        if len(rows) != len(choices) or len(set(map(len, rows))) > 1:
            raise BridgelensError("Give every row one list, with the same number of choices.")
        return rows
    encoded = [model.encode(c) if isinstance(c, str) else token_ids(model, c) for c in choices]
    if not all(encoded):
        raise BridgelensError("A choice is empty. Give each at least one token.")
    return [encoded]


def _is_chat(row: Any) -> bool:
    return isinstance(row, Sequence) and len(row) > 0 and isinstance(row[0], Mapping)


def _is_embedding(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind == "f"
    return isinstance(x, Tensor) and x.is_floating_point()


def _embeddings(model: Loaded, given: Tensor | np.ndarray) -> Tensor:
    if model._backend.rereads_ids:
        raise BridgelensError(
            "This model looks each token up again in every layer, so it cannot read embeddings. "
            "Feed tokens, and replace them at hook_embed with Ablate or Patch."
        )
    x = torch.as_tensor(given).to(model.device, model.dtype, copy=True)
    width = model._table.shape[1]
    if x.ndim != 2 or x.shape[1] != width:
        raise BridgelensError(
            f"A row of embeddings must be [position, {width}], not {list(x.shape)}. "
            "Token ids must be integers."
        )
    if not x.isfinite().all():
        raise BridgelensError("The embeddings hold NaN or infinity. Give finite numbers.")
    return x
