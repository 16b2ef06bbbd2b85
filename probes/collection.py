"""Recording a model's activations at tokens, words or spans, with every layer in one pass."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from tokenizers.pre_tokenizers import Whitespace
from torch import Tensor

import bridgelens as bl
from bridgelens.tools.identity import digest
from bridgelens.utils.devices import release, round_length
from bridgelens.utils.progress import tracked

from .activations import Activations
from .inputs import DataError
from .sequences import POOLS, pool_tokens
from .store import DTYPES, Inputs, Layout, Store
from .tokens import chat_text, of_chat, of_text

AGENT = "probed"
_READ = {"last": slice(-1, None), "first": slice(0, 1)}
_NAMED = ("tokens", "words", "message")

Row = TypeVar("Row")
Piece = tuple[str, Sequence[int]]


@dataclass(frozen=True)
class _Row:
    """An input, with the text and the tokens of each of its examples."""

    name: str
    text: str
    ids: list[int]
    pieces: list[Piece]


def collect(
    model: bl.Model,
    inputs: Sequence[Any] | pd.Series,
    sites: str | Sequence[str] = "blocks.*.hook_resid_post",
    *,
    at: int | bl.Span | Literal["tokens", "words", "message"] | Sequence[Any] | None = None,
    pool: Literal["last", "first", "mean", "max", "none"] = "last",
    literal: bool = False,
    batch_tokens: int = 2048,
    max_bytes: float = 2**30,
    out: str | Path | None = None,
    dtype: str = "float32",
) -> Activations:
    """Record a model's activations, with all sites in one pass that ends at the last of them.

    Args:
        model: The result of `bl.load`.
        inputs: Texts, lists of words, lists of ids or chats. The index of a Series names its
            inputs in messages.
        sites: A site or several, with `*` for every layer.
        at: What an example is. By default, each whole input. Or else: a position or a `bl.Span` in
            each input; each of its "tokens"; each of its "words"; a chat's last "message"; or, for
            each text, a list of `(start, stop)` ranges of characters. In a chat, words and ranges
            are those of its last message.
        pool: What to keep of an example's tokens: the "last", the "first", their "mean", their
            "max" in each coordinate, or with "none" every one.
        literal: Whether the spelling of a special token in a text stays text.
        batch_tokens: Bounds the tokens in a pass.
        max_bytes: If the activations take more than this, they go to a temporary file.
        out: A folder to keep them in, which `Activations.load` opens. If the call is interrupted,
            the same call goes on where it stopped.
        dtype: How they are stored: "float32", "float16" or "bfloat16".

    Returns:
        `Activations`, which maps each site to an array `[example, width]`.

    Example:
        >>> probes.collect(model, ["I saw a dog", "I saw a chair"], site)[site].shape
        (2, 768)
    """
    sites = [sites] if isinstance(sites, str) else list(sites)
    dtype = str(dtype).removeprefix("torch.")
    if not isinstance(model, bl.Model):
        raise DataError("collect needs the result of bl.load as its model.")
    for name, value, known in [("pool", pool, [*POOLS, "none"]), ("dtype", dtype, [*DTYPES])]:
        if value not in known:
            raise DataError(f"{name} is {value!r}. Choose from {known}.")
    if any(str(site).endswith(("hook_pattern", "hook_attn_scores")) for site in sites):
        raise DataError("hook_pattern has no fixed width, so it cannot be probed. Use hook_z.")
    if not (batch_tokens >= 1 and max_bytes >= 0):
        raise DataError("batch_tokens must be 1 or more, and max_bytes 0 or more.")
    bl.Context(model, bl.Graph(bl.Record(AGENT, *sites)))  # a bad site is no input's fault

    rows = _rows(model, inputs, -1 if at is None and pool == "last" else at, literal)
    read = [[tokens[_READ.get(pool, slice(None))] for _, tokens in row.pieces] for row in rows]
    examples = [(n, some[-1], text) for n, row in enumerate(rows) for text, some in row.pieces]
    texts, ids = [row.text for row in rows], [row.ids for row in rows]
    given = Inputs(texts, ids, examples, [*itertools.chain(*read)], pool)
    counts = [sum(map(len, some)) if pool == "none" else len(some) for some in read]
    runs = list(zip([0, *itertools.accumulate(counts)], counts, strict=False))
    store = Store(Layout("", dtype, sum(counts), len(rows)), None, max_bytes)
    if out is not None:
        if model.fingerprint is None:
            raise DataError("A model with hooks on it cannot be recognised later. Leave `out` out.")
        job = [model.fingerprint, sites, dtype, vars(given)]
        store.layout.job = digest(None, json.dumps(job).encode())
        store = Store.resume(Path(out).expanduser(), store.layout, given)

    def record(batch: Sequence[int]) -> dict[str, Tensor]:
        return _record(model, [ids[n] for n in batch], [read[n] for n in batch], sites, pool)

    left = sorted(range(len(rows)), key=lambda n: -len(ids[n]))[store.layout.done :]
    planned = list(batches(left, batch_tokens, lambda n: round_length(len(ids[n]))))
    for batch in tracked(planned, "Collecting", shown=out is not None):
        try:
            blocks = record(batch)
        except bl.BridgelensError:
            for n in batch:  # the message counts the batch's rows, so find the input at fault
                try:
                    record([n])
                except bl.BridgelensError as error:
                    raise DataError(f"In {rows[n].name}: {error}") from None
            raise
        store.write(blocks, [runs[n] for n in batch])
        if out is not None:
            release()  # Batches of different shapes leave holes in the heap.
    return Activations(store, given, model.device)


def _rows(model: bl.Model, inputs: Any, at: Any, literal: bool) -> list[_Row]:
    if not isinstance(inputs, pd.Series):
        listed = pd.api.types.is_list_like(inputs, allow_sets=False) and not isinstance(
            inputs, dict
        )
        inputs = pd.Series(list(inputs) if listed else [], dtype=object)
    if inputs.empty:
        raise DataError("collect needs a list of inputs. Put a single one in a list.")

    counts = []
    if isinstance(at, bl.Span):
        counts = [len(part) for part in (at.text, at.within) if isinstance(part, tuple)]
        if at.missing != "error":
            raise DataError("Every input needs its span. Leave out the inputs that lack it.")
    elif isinstance(at, list | tuple):
        counts = [len(at)]
    elif not (isinstance(at, Integral | None) or (isinstance(at, str) and at in _NAMED)):
        raise DataError(
            f"at is {at!r}. Give a position, a bl.Span, 'tokens', 'words', 'message', or a list of "
            "(start, stop) ranges for each text."
        )
    if set(counts) - {len(inputs)}:
        raise DataError(f"There are {len(inputs)} inputs, but `at` has {counts[0]}. Give one each.")

    # Most ids, words and positions recur. Keeping one of each saves most of their memory.
    rows, one = [], functools.cache(lambda value: value)
    for index, (label, given) in enumerate(inputs.items()):
        name = f"{inputs.index.name or 'input'} {label}"
        try:
            where = at[index] if isinstance(at, list | tuple) else at
            if isinstance(at, bl.Span):
                where = [x[index] if isinstance(x, tuple) else x for x in (at.text, at.within)]
            text, ids, pieces = _prepare(model, given, where, at, literal)
            examples = [(one(words), one(tuple(tokens))) for words, tokens in pieces]
            rows.append(_Row(name, text, list(map(one, ids)), examples))
        except bl.BridgelensError as error:
            raise DataError(f"In {name}: {error}") from None
    return rows


def _prepare(
    model: bl.Model, given: Any, where: Any, at: Any, literal: bool
) -> tuple[str, list[int], list[Piece]]:
    """An input's text, its ids, and its examples."""
    given = given.tolist() if isinstance(given, np.ndarray | torch.Tensor) else given
    if not (isinstance(given, str | list | tuple) and given):
        raise DataError(f"{given!r} is not an input. Give text, words, token ids or a chat.")
    by_characters = at in ("words", "message") or isinstance(at, list | tuple)
    if all(isinstance(part, dict) for part in given):
        chat: list[Any] = list(given)
        whole, text = chat_text(chat), (given := chat[-1].get("content"))
        ids, offsets = of_chat(model, chat) if by_characters else (model.tokenize(chat), None)
    elif isinstance(given, str) or all(isinstance(part, str) for part in given):
        text = whole = given if isinstance(given, str) else " ".join(given)
        ids, offsets = of_text(model, text, literal)
    elif by_characters:
        raise DataError("words and ranges need text or a chat. For ids, use a bl.Span.")
    else:
        whole, ids = " ".join(f"t{token}" for token in given), model.tokenize(list(given))
    if by_characters:
        return whole, ids, _by_characters(given, text, offsets, where)
    parts = [[n] for n in range(len(ids))] if at == "tokens" else [_tokens(model, ids, where)]
    return whole, ids, [(_text(model, [ids[n] for n in part]), part) for part in parts]


def _tokens(model: bl.Model, ids: list[int], where: Any) -> list[int]:
    """The tokens at a position or of a span, or with None all."""
    if where is None:
        return list(range(len(ids)))
    if isinstance(where, list):
        if not (found := model.find(ids, where[0], within=where[1])):
            raise DataError(f"the span {where[0]!r} selects no token. Check its spelling.")
        return list(found)
    if not -len(ids) <= where < len(ids):
        raise DataError(f"there are {len(ids)} tokens, and no position {where}.")
    return [int(where) % len(ids)]


def _by_characters(given: Any, text: str, offsets: Any, where: Any) -> list[Piece]:
    if isinstance(where, str) and where == "message":
        where = 0, len(text)
    if not (isinstance(where, str) and where == "words"):
        ranges = np.asarray(where, dtype=object)
        ranges = ranges[None] if ranges.shape == (2,) else ranges
    elif isinstance(given, str):
        ranges = np.array([place for _, place in Whitespace().pre_tokenize_str(text)])
    else:
        stops = np.cumsum([len(word) + 1 for word in given]) - 1
        ranges = np.column_stack([stops - [len(word) for word in given], stops])
    if ranges.shape[1:] != (2,) or not all(isinstance(end, Integral) for end in ranges.flat):
        raise DataError("there is no word or (start, stop) range to record. Give one or more.")

    pieces: list[Piece] = []
    for start, stop in ranges:
        tokens = np.flatnonzero((offsets[:, 0] < stop) & (offsets[:, 1] > start)).tolist()
        if not (tokens and 0 <= start < stop <= len(text)):
            raise DataError(
                f"characters {start} to {stop} are empty or lie outside the text, which has "
                f"{len(text)}. Correct the word or range."
            )
        pieces.append((text[start:stop], tokens))
    return pieces


def batches(rows: Sequence[Row], tokens: int, length: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Rows of like length. The longest go first, so that one too long fails at once."""
    rows, start = sorted(rows, key=lambda row: -length(row)), 0
    while start < len(rows):
        size = max(1, tokens // max(1, length(rows[start])))
        yield rows[start : start + size]
        start += size


def _record(
    model: bl.Model, ids: list[list[int]], read: list[list[Sequence[int]]], sites: Any, pool: str
) -> dict[str, Float[Tensor, "example width"]]:
    """Each site's rows for one batch. `read` has the tokens of each example of each input."""
    flat = [list(itertools.chain(*examples)) for examples in read]
    wanted = [sorted({*tokens}) for tokens in flat]
    cache = bl.Context(model).read(AGENT, ids, *sites, positions=wanted)
    rows = np.repeat(np.arange(len(ids)), list(map(len, flat))).tolist()
    columns = np.concatenate(list(map(np.searchsorted, wanted, flat))).tolist()
    lengths = np.array([len(tokens) for examples in read for tokens in examples])
    return {
        site: pool_tokens(values[rows, columns].flatten(1), lengths, pool)
        for site, values in cache.items()
        if site != "hook_pos_embed" or site in sites  # Recording hook_embed brings it along.
    }


def _text(model: bl.Model, ids: list[int]) -> str:
    if model.tokenizer is None:
        return " ".join(map(str, ids))
    return model.decode(ids)
