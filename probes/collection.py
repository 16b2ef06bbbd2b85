"""Recording a model's activations at tokens, words or spans, with every layer in one pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from tokenizers.pre_tokenizers import Whitespace

import bridgelens as bl

from .activations import Activations, Block, Store
from .inputs import DataError

POOLS = {"last": slice(-1, None), "first": slice(0, 1), "mean": slice(None)}
_AGENT = "probed"


@dataclass(frozen=True)
class _Row:
    """An input, ready to feed."""

    index: int
    name: str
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
            characters.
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
    bl.Context(model, bl.Graph(bl.Record(_AGENT, *sites)))  # a bad site is no input's fault

    store, examples = Store(max_bytes), []
    for batch in _batches(_rows(model, inputs, at, literal), batch_tokens):
        try:
            found, blocks = _record(model, batch, sites, at, pool)
        except bl.BridgelensError:
            for row in batch:  # the message counts the batch's rows, so find the input at fault
                try:
                    _record(model, [row], sites, at, pool)
                except bl.BridgelensError as error:
                    raise DataError(f"In {row.name}: {error}") from None
            raise
        examples += found
        for site, block in blocks.items():
            store.add(site, block)

    table = pd.DataFrame(examples, columns=["input", "position", "text"])
    table = table.sort_values("input", kind="stable")
    return Activations(store, table.reset_index(drop=True), np.argsort(table.index.to_numpy()))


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
            rows.append(_Row(index, name, *_prepared(model, given, where, at, literal)))
        except DataError as error:
            raise DataError(f"In {name}: {error}") from None
    return rows


def _prepared(
    model: bl.Model, given: Any, where: Any, at: Any, literal: bool
) -> tuple[Any, int, list[tuple[str, list[int]]] | None]:
    """What to feed, about how many tokens it has, and its words or spans."""
    given = given.tolist() if isinstance(given, np.ndarray | torch.Tensor) else given
    if not (isinstance(given, str | list | tuple) and given):
        raise DataError(f"{given!r} is not an input. Give text, words, token ids or a chat.")
    by_words, by_ranges = at == "words", isinstance(at, list | tuple)
    if not all(isinstance(part, str) for part in given):
        if by_words or by_ranges:
            raise DataError("words and ranges need text. For ids or a chat, use a bl.Span.")
        is_chat = isinstance(given[0], dict)
        return list(given), len(str(given)) // 3 if is_chat else len(given), None

    text = given if isinstance(given, str) else " ".join(given)
    ids, offsets = _tokenised(model, text, literal)
    if not (by_words or by_ranges):
        return ids, len(ids), None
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
    return ids, len(ids), pieces


def _tokenised(model: bl.Model, text: str, literal: bool) -> tuple[list[int], np.ndarray]:
    """The ids that `feed` would give a first text, and each one's range of characters."""
    tokenizer = model.tokenizer
    if not getattr(tokenizer, "is_fast", False):
        raise DataError("text needs a fast tokenizer. Pass one to bl.load, or give token ids.")
    options = {"add_special_tokens": False, "split_special_tokens": literal, "verbose": False}
    encoded = tokenizer(text, return_offsets_mapping=True, **options)
    ids = model._text.started(encoded["input_ids"])
    offsets = [(0, 0)] * (len(ids) - len(encoded["input_ids"])) + encoded["offset_mapping"]
    return ids, np.array(offsets).reshape(-1, 2)


def _batches(rows: Sequence[_Row], tokens: int) -> Iterator[Sequence[_Row]]:
    """Rows of like length. The longest go first, so that one too long fails at once."""
    rows, start = sorted(rows, key=lambda row: -row.length), 0
    while start < len(rows):
        size = max(1, tokens // max(1, rows[start].length))
        yield rows[start : start + size]
        start += size


def _record(
    model: bl.Model, batch: Sequence[_Row], sites: Sequence[str], at: Any, pool: str
) -> tuple[list[tuple[int, int, str]], dict[str, Block]]:
    """A batch's examples, and their activations at each site."""
    positions: Any = at if isinstance(at, Integral) else None
    if isinstance(at, bl.Span):
        positions = bl.Span(_for(batch, at.text), within=_for(batch, at.within))
    ctx = bl.Context(model, bl.Graph(bl.Record(_AGENT, *sites, positions=positions)))
    ctx.feed({_AGENT: [row.fed for row in batch]})
    cache = ctx.cache(_AGENT)
    recorded = next(iter(cache.positions.values())).tolist()

    examples: list[tuple[int, int, str]] = []
    picks = []
    for place, (row, ids, held) in enumerate(zip(batch, ctx.tokens(_AGENT), recorded, strict=True)):
        columns = [column for column, position in enumerate(held) if position >= 0]
        parts = [[column] for column in columns] if at == "tokens" else [columns]
        pieces = row.pieces or [
            (_text(model, [ids[held[c]] for c in part]), part) for part in parts
        ]
        for text, part in pieces:
            picks += [(len(examples), place, column) for column in part[POOLS[pool]]]
            examples.append((row.index, held[part[-1]], text))

    example, place, column = torch.tensor(picks).T
    sizes = torch.bincount(example)[:, None]
    blocks = {}
    for site, values in cache.items():
        if not any(fnmatchcase(site, asked) for asked in sites):
            continue  # recording hook_embed brings hook_pos_embed with it
        picked = values[place, column].flatten(1).float().cpu()
        sums = picked.new_zeros(len(examples), picked.shape[1]).index_add_(0, example, picked)
        blocks[site] = (sums / sizes).numpy()
    return examples, blocks


def _for(batch: Sequence[_Row], value: Any) -> Any:
    """A batch's share of what a Span gives per input."""
    return [value[row.index] for row in batch] if isinstance(value, tuple) else value


def _text(model: bl.Model, ids: list[int]) -> str:
    if model.tokenizer is None:
        return " ".join(map(str, ids))
    return model._text.decode(ids)
