"""Recording a model's activations at tokens, words or spans, with every layer in one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
import torch
from tokenizers.pre_tokenizers import Whitespace

import bridgelens as bl

from .activations import Activations, Block, Inputs, Store
from .inputs import DataError
from .tokens import chat_text, of_chat, of_text

POOLS = {"last": slice(-1, None), "first": slice(0, 1), "mean": slice(None)}
AGENT = "probed"

Row = TypeVar("Row")


@dataclass(frozen=True)
class _Row:
    """An input, ready to feed."""

    index: int
    name: str
    text: str
    fed: Any
    length: int
    pieces: list[tuple[str, list[int]]] | None = None
    """The text and tokens of each word or span."""


def collect(
    model: bl.Model,
    inputs: Sequence[Any] | pd.Series,
    sites: str | Sequence[str] = "blocks.*.hook_resid_post",
    *,
    at: int | bl.Span | Literal["tokens", "words"] | Sequence[Any] = -1,
    pool: Literal["last", "first", "mean"] = "last",
    literal: bool = False,
    batch_tokens: int = 2048,
    max_bytes: float = 2**30,
) -> Activations:
    """Record a model's activations, with all sites in one pass.

    Args:
        model: The result of `bl.load`.
        inputs: Texts, lists of words, lists of ids or chats. The index of a Series names its
            inputs in messages.
        sites: A site or several, with `*` for every layer.
        at: What an example is: a position or a `bl.Span` in each input; each of its "tokens";
            each of its "words"; or, for each text, a list of `(start, stop)` ranges of
            characters. In a chat, words and ranges are those of its last message.
        pool: Which of an example's tokens to read: the "last", the "first" or their "mean".
        literal: Whether the spelling of a special token in a text stays text.
        batch_tokens: Bounds the tokens in a pass.
        max_bytes: How much to hold in memory. The rest goes to a temporary file.
    """
    sites = [sites] if isinstance(sites, str) else list(sites)
    if not isinstance(model, bl.Model):
        raise DataError("collect needs the result of bl.load as its model.")
    if pool not in POOLS:
        raise DataError(f"pool is {pool!r}. Choose from {list(POOLS)}.")
    if any(str(site).endswith("hook_pattern") for site in sites):
        raise DataError("hook_pattern has no fixed width, so it cannot be probed. Use hook_z.")
    if not (batch_tokens >= 1 and max_bytes >= 0):
        raise DataError("batch_tokens must be 1 or more, and max_bytes 0 or more.")
    bl.Context(model, bl.Graph(bl.Record(AGENT, *sites)))  # a bad site is no input's fault

    store, examples, rows = Store(max_bytes), [], _rows(model, inputs, at, literal)
    ids: dict[int, list[int]] = {}
    for batch in batches(rows, batch_tokens, lambda row: row.length):
        try:
            found, blocks, tokens = _record(model, batch, sites, at, pool)
        except bl.BridgelensError:
            for row in batch:  # the message counts the batch's rows, so find the input at fault
                try:
                    _record(model, [row], sites, at, pool)
                except bl.BridgelensError as error:
                    raise DataError(f"In {row.name}: {error}") from None
            raise
        examples += found
        ids |= {row.index: held for row, held in zip(batch, tokens, strict=True)}
        for site, block in blocks.items():
            store.add(site, block)

    table = pd.DataFrame(examples, columns=["input", "position", "text", "read"])
    table = table.sort_values("input", kind="stable")
    read = Inputs(
        [row.text for row in rows], [ids[row.index] for row in rows], table.pop("read").tolist()
    )
    places = np.argsort(table.index.to_numpy())
    return Activations(store, table.reset_index(drop=True), places, read)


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
    elif not (isinstance(at, Integral) or (isinstance(at, str) and at in ("tokens", "words"))):
        raise DataError(
            f"at is {at!r}. Give a position, a bl.Span, 'tokens', 'words', or a list of "
            "(start, stop) ranges for each text."
        )
    if set(counts) - {len(inputs)}:
        raise DataError(f"There are {len(inputs)} inputs, but `at` has {counts[0]}. Give one each.")

    rows = []
    for index, (label, given) in enumerate(inputs.items()):
        name = f"{inputs.index.name or 'input'} {label}"
        try:
            where = at[index] if isinstance(at, list | tuple) else at
            rows.append(_Row(index, name, *_prepare(model, given, where, at, literal)))
        except DataError as error:
            raise DataError(f"In {name}: {error}") from None
    return rows


def _prepare(
    model: bl.Model, given: Any, where: Any, at: Any, literal: bool
) -> tuple[str, Any, int, list[tuple[str, list[int]]] | None]:
    """Its text, what to feed, about how many tokens it has, and its words or spans."""
    given = given.tolist() if isinstance(given, np.ndarray | torch.Tensor) else given
    if not (isinstance(given, str | list | tuple) and given):
        raise DataError(f"{given!r} is not an input. Give text, words, token ids or a chat.")
    by_words, by_ranges = at == "words", isinstance(at, list | tuple)
    if all(isinstance(part, dict) for part in given):
        chat: list[Any] = list(given)
        whole = chat_text(chat)
        if not (by_words or by_ranges):
            return whole, chat, len(str(chat)) // 3, None
        ids, offsets = of_chat(model, chat)
        text = given = chat[-1]["content"]
    elif all(isinstance(part, str) for part in given):
        text = whole = given if isinstance(given, str) else " ".join(given)
        ids, offsets = of_text(model, text, literal)
        if not (by_words or by_ranges):
            return text, ids, len(ids), None
    elif by_words or by_ranges:
        raise DataError("words and ranges need text or a chat. For ids, use a bl.Span.")
    else:
        return " ".join(f"t{token}" for token in given), list(given), len(given), None

    if by_ranges:
        ranges = np.asarray(where, dtype=object)
        ranges = ranges[None] if ranges.shape == (2,) else ranges
    elif isinstance(given, str):
        ranges = np.array([place for _, place in Whitespace().pre_tokenize_str(text)])
    else:
        stops = np.cumsum([len(word) + 1 for word in given]) - 1
        ranges = np.column_stack([stops - [len(word) for word in given], stops])
    if ranges.shape[1:] != (2,) or not all(isinstance(end, Integral) for end in ranges.flat):
        raise DataError("there is no word or (start, stop) range to record. Give one or more.")

    pieces = []
    for start, stop in ranges:
        tokens = np.flatnonzero((offsets[:, 0] < stop) & (offsets[:, 1] > start)).tolist()
        if not (tokens and 0 <= start < stop <= len(text)):
            raise DataError(
                f"characters {start} to {stop} are empty or lie outside the text, which has "
                f"{len(text)}. Correct the word or range."
            )
        pieces.append((text[start:stop], tokens))
    return whole, ids, len(ids), pieces


def batches(rows: Sequence[Row], tokens: int, length: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Rows of like length. The longest go first, so that one too long fails at once."""
    rows, start = sorted(rows, key=lambda row: -length(row)), 0
    while start < len(rows):
        size = max(1, tokens // max(1, length(rows[start])))
        yield rows[start : start + size]
        start += size


def _record(
    model: bl.Model, batch: Sequence[_Row], sites: Sequence[str], at: Any, pool: str
) -> tuple[list[tuple[int, int, str, list[int]]], dict[str, Block], list[list[int]]]:
    """A batch's examples, their activations at each site, and its rows' ids."""
    positions: Any = at if isinstance(at, Integral) else None
    if isinstance(at, bl.Span):
        positions = bl.Span(_for(batch, at.text), within=_for(batch, at.within))
    ctx = bl.Context(model, bl.Graph(bl.Record(AGENT, *sites, positions=positions)))
    ctx.feed({AGENT: [row.fed for row in batch]})
    cache = ctx.cache(AGENT)
    recorded = next(iter(cache.positions.values())).tolist()

    examples: list[tuple[int, int, str, list[int]]] = []
    picks, tokens = [], ctx.tokens(AGENT)
    for place, (row, ids, held) in enumerate(zip(batch, tokens, recorded, strict=True)):
        columns = [column for column, position in enumerate(held) if position >= 0]
        parts = [[column] for column in columns] if at == "tokens" else [columns]
        pieces = row.pieces or [
            (_text(model, [ids[held[c]] for c in part]), part) for part in parts
        ]
        for text, part in pieces:
            picks += [(len(examples), place, column) for column in part[POOLS[pool]]]
            examples.append((row.index, held[part[-1]], text, [held[c] for c in part[POOLS[pool]]]))

    example, place, column = torch.tensor(picks).T
    sizes = torch.bincount(example)[:, None]
    blocks = {}
    for site, values in cache.items():
        if not any(fnmatchcase(site, asked) for asked in sites):
            continue  # recording hook_embed brings hook_pos_embed with it
        picked = values[place, column].flatten(1).float().cpu()
        sums = picked.new_zeros(len(examples), picked.shape[1]).index_add_(0, example, picked)
        blocks[site] = (sums / sizes).numpy()
    return examples, blocks, tokens


def _for(batch: Sequence[_Row], value: Any) -> Any:
    """A batch's share of what a Span gives per input."""
    return [value[row.index] for row in batch] if isinstance(value, tuple) else value


def _text(model: bl.Model, ids: list[int]) -> str:
    if model.tokenizer is None:
        return " ".join(map(str, ids))
    return model._text.decode(ids)
