"""Divides questions and choices among forward passes, so that shared tokens are computed once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np

from ..passes.agent_batch import Marker, TokenSeq, new_tokens
from ..passes.view import Hider
from ..state.edge import Recorder
from ..state.kv_cache import History, PerRow, length
from ..state.state import State

_COLUMNS = 320
"""Tokens a row in one pass. Beyond this, scoring other questions' keys costs more than it saves."""
_CHOICE_COLUMNS = 100
_LOGITS = 2**27

Tokens = tuple[Any, ...]


@dataclass(frozen=True)
class Question:
    histories: Sequence[History]
    """Each row's history, ending with the prompt."""
    choices: Sequence[Sequence[Sequence[int]]]


def records_gradients(state: State) -> bool:
    """Each question's cache then needs gradients of its own, also on the tokens that they share."""
    return state.grad and bool(state.acting(Recorder))


def question_batches(state: State, name: str, questions: Sequence[Question]) -> list[list[int]]:
    """The numbers of the questions in each pass."""
    if len(questions) == 1 or records_gradients(state):
        return [[number] for number in range(len(questions))]
    groups: dict[Hashable, list[int]] = {}
    for number, question in enumerate(questions):
        groups.setdefault(_masked_tokens(state, name, question), []).append(number)
    batches = []
    for group in groups.values():
        prompts = [_unread(state, name, questions[number]) for number in group]
        extra = [_columns_of_choices(state, name, questions[number]) for number in group]
        batches += [[group[at] for at in run] for run in _runs(prompts, _COLUMNS, extra)]
    return batches


def choice_batches(state: State, name: str, question: Question) -> list[list[int]]:
    """The numbers of the choices in each pass: so many that the prompt is a small part of it."""
    prompt = max([*map(length, question.histories)] - state.agents[name].lengths)
    room = 2**30 if records_gradients(state) else max(_CHOICE_COLUMNS, 3 * prompt)
    read = [[tuple(ids[:-1]) for ids in rows] for rows in zip(*question.choices, strict=True)]
    return list(_runs(read, room, [0] * len(read)))


def opening(state: State, name: str, questions: Sequence[Question]) -> PerRow:
    """How many tokens all of a row's prompts begin with, on which the edges also act alike.

    A prompt's last token is never among them, since its logits are needed.
    """
    sides = [(b, side) for b in state.edges if b.target == name for side in b.edge._target_sides]
    sides += [(b, True) for b in state.edges if b.source == name and b.edge._same_step]
    prompts, found = [_unread(state, name, question) for question in questions], []
    for row, held in enumerate(state.agents[name].lengths):
        ends = [_shared(*(prompt[row][:-1] for prompt in prompts))]
        for bound, of_source in sides:
            first, *others = ({*bound.select(q.histories[row], row, of_source)} for q in questions)
            ends += [token - held for other in others for token in first ^ other]
        found.append(max(0, min(ends)))
    return np.array(found)


def _runs(
    texts: Sequence[Sequence[Tokens]], room: int, extra: Sequence[int]
) -> Iterator[list[int]]:
    """Sorts texts into runs whose prefix trees have at most `room` columns past their first fork.

    A text has tokens for each row, and takes `extra` columns besides. What the texts on either side
    of a cut share is computed twice, so a run ends where that is least, in its second half.
    """
    order = sorted(range(len(texts)), key=lambda number: list(texts[number]))
    lengths = np.array([list(map(len, texts[number])) for number in order])
    shared = np.zeros_like(lengths)
    for at, (before, after) in enumerate(pairwise(order), start=1):
        shared[at] = list(map(_shared, texts[before], texts[after]))
    used = np.cumsum([0, *((lengths - shared).max(axis=1) + np.take(extra, order))])
    repeated, start = [*shared.max(axis=1), 0], 0
    while start < len(order):
        most = used[start] + room + repeated[start + 1] - repeated[start]
        if (stop := max(int(np.searchsorted(used, most, "right")) - 1, start + 1)) < len(order):
            stop = min(range(stop, (start + stop) // 2, -1), key=repeated.__getitem__)
        yield order[start:stop]
        start = stop


def _shared(*texts: Tokens) -> int:
    return len(commonprefix(texts))


def _unread(state: State, name: str, question: Question) -> list[Tokens]:
    """Each row's prompt, from where its KV cache ends. Tokens that a pass can share are equal."""
    markers, found = [bound for bound in state.acting(Marker, name) if bound.edge._has_marks], []
    for row, history in enumerate(question.histories):
        seq, held = TokenSeq(row, history, length(history)), int(state.agents[name].lengths[row])
        ids, vectors = new_tokens(seq, held)
        identities = (id(vectors.get(at)) for at in range(held, seq.stop))
        marks = (bound.edge._marks(bound, state, seq)[held:].tolist() for bound in markers)
        found.append(tuple(zip(ids, identities, *marks, strict=True)))
    return found


def _columns_of_choices(state: State, name: str, question: Question) -> int:
    """With a large vocabulary or many rows, logits fill a pass before tokens do."""
    extra = [sum(len(choice) - 1 for choice in choices) for choices in question.choices]
    logits = (sum(extra) + state.rows) * state.models[name]._vocabulary
    return max(*extra, _COLUMNS * logits // _LOGITS)


def _masked_tokens(state: State, name: str, question: Question) -> Hashable:
    """The held tokens that masks select. Questions that differ in these cannot share a pass."""
    held = state.agents[name].lengths
    return tuple(
        frozenset(token for token in bound.select(history, row, False) if token < held[row])
        for bound in state.acting(Hider, name)
        for row, history in enumerate(question.histories)
    )
