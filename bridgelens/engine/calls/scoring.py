"""Log-probabilities of choices after prompts, in as few passes as the graph allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from os.path import commonprefix

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ...utils.devices import pick_rows, picker
from ..passes.agent_batch import TokenSeq
from ..passes.interleaving import run
from ..passes.view import Hider
from ..state.edge import Recorder
from ..state.kv_cache import Chunk, History, Kept, length
from ..state.state import State
from . import audit, decoding, feeding
from .schedule import follows, in_live_cycles, place, upstream

Recorded = dict[str, list[Kept]]
Answer = tuple[Float[Tensor, "rows choices"], Recorded]

_COLUMNS = 384
"""Tokens a row in one pass. Beyond this, scoring other questions' keys costs more than it saves."""
_CHOICE_COLUMNS = 100
_LOGITS = 2**27


@dataclass(frozen=True)
class Question:
    histories: Sequence[History]
    """Each row's history, ending with the prompt."""
    choices: Sequence[Sequence[Sequence[int]]]


def question(
    state: State, name: str, prompts: Sequence[Chunk], choices: Sequence[Sequence[Sequence[int]]]
) -> Question:
    """Each row's prompt and choices, once it is certain that every edge has something to act on."""
    histories = state.agents[name].with_chunks(prompts).histories
    audit.check_input(state, name, histories)
    longest = max(len(choice) for row in choices for choice in row)
    audit.check_result(state, name, histories, ahead=longest - 1, scored=True)
    return Question(histories, list(choices) * (state.rows // len(choices)))


def recordings(state: State, name: str) -> Recorded:
    found: Recorded = {}
    for bound in state.acting(Recorder, name):
        for site, kept in bound.kept.items():
            found.setdefault(site, []).extend(kept)
    return found


def score(
    state: State, name: str, questions: Sequence[Question], alongside: Sequence[str], record: bool
) -> list[Answer]:
    state.drop([b for b in state.acting(Recorder) if not (record and b.target == name)])
    state.edges = [replace(b, kept={}) if isinstance(b.edge, Recorder) else b for b in state.edges]
    audit.check_upstream(state, name, alongside)
    heard = upstream(state, name, follows, alongside)
    partners = [partner for partner in alongside if partner in heard]
    for partner in partners:
        decoding.begin(state, partner)
    replies = name in upstream(state, name, follows, [name, *partners])
    if state.plain or (replies and (partners or in_live_cycles(state, [name]))):
        if not state.plain and name in in_live_cycles(state, [name, *partners]):
            _read_opening(state, name, questions, partners)
        return [_in_turn(state, name, question, partners) for question in questions]

    if partners:  # They do not read back, so one continuation serves every question.
        ends = [
            [length(history) + max(map(len, choices)) - 1 for history, choices in _rows(question)]
            for question in questions
        ]
        feeding.read(state, [], partners, np.max(ends, axis=0) - state.starts[name])
    place(state, name)
    return [
        answer
        for batch in _batches(state, name, questions)
        for answer in (
            _score_tree(state, name, batch) if batch[1:] else [_in_parts(state, name, *batch)]
        )
    ]


def _in_parts(state: State, name: str, question: Question) -> Answer:
    """One question, with only so many choices in a pass that its prompt is a small part of it."""
    room = max(_CHOICE_COLUMNS, 3 * max(len(history[-1].ids) for history in question.histories))
    # The prompt's gradients would be split among passes, of which a cache has one.
    room = 2**62 if state.grad and state.acting(Recorder) else room
    columns = list(zip(*question.choices, strict=True))
    order = sorted(range(len(columns)), key=columns.__getitem__)
    parts: list[list[int]] = [[]]
    used = 0
    for before, choice in pairwise([order[0], *order]):
        pairs = zip(columns[before], columns[choice], strict=True)
        new = max(len(ids) - 1 - len(commonprefix([old[:-1], ids[:-1]])) for old, ids in pairs)
        if (used := used + new) > room:
            parts.append([])
            used = max(map(len, columns[choice])) - 1
        parts[-1].append(choice)
    answers = []
    for part in parts:
        choices = [[row[choice] for choice in part] for row in question.choices]
        answers += _score_tree(state, name, [Question(question.histories, choices)])
    return torch.cat([scores for scores, _ in answers], dim=1)[:, np.argsort(order)], answers[0][1]


def _rows(question: Question) -> Iterator[tuple[History, Sequence[Sequence[int]]]]:
    return zip(question.histories, question.choices, strict=True)


def _batches(state: State, name: str, questions: Sequence[Question]) -> Iterator[list[Question]]:
    batch: list[Question] = []
    columns = logits = 0
    masked = None
    # Each question's cache needs gradients of its own, also on the tokens that questions share.
    apart = state.grad and state.acting(Recorder)
    for question in questions:
        before, masked = masked, _masked_tokens(state, name, question)
        extra = [sum(len(choice) - 1 for choice in choices) for choices in question.choices]
        width = max(len(history[-1].ids) for history in question.histories) + max(extra)
        reads = (sum(extra) + state.rows) * state.models[name]._vocabulary
        is_full = columns + width > _COLUMNS or logits + reads > _LOGITS
        if batch and (is_full or masked != before or apart):
            yield batch
            batch, columns, logits = [], 0, 0
        batch.append(question)
        columns, logits = columns + width, logits + reads
    if batch:
        yield batch


def _masked_tokens(state: State, name: str, question: Question) -> list[set[int]]:
    """The held tokens that masks select. Questions that differ in these cannot share a pass."""
    held = state.agents[name].lengths
    return [
        {token for token in bound.select(history, row, False) if token < held[row]}
        for bound in state.acting(Hider, name)
        for row, history in enumerate(question.histories)
    ]


def _score_tree(state: State, name: str, questions: Sequence[Question]) -> list[Answer]:
    """All prompts and choices as branches of one tree a row."""
    seqs: list[TokenSeq] = []
    scored: list[tuple[int, Sequence[int]]] = []
    for number, question in enumerate(questions):
        for row, (history, choices) in enumerate(_rows(question)):
            seqs.append(TokenSeq(row, history, length(history), group=number))
            begun: dict[tuple[int, ...], int] = {}
            for choice in choices:
                # A choice is scored as if generated. Its last token is predicted, never read.
                if (read := tuple(choice[:-1])) not in begun:
                    begun[read], branch = len(seqs), (*history, Chunk(read, "generated"))
                    seqs.append(TokenSeq(row, branch, length(branch), len(choice), group=None))
                scored.append((begun[read], choice))
    outcome = run(state, {name: seqs}, store=False)[name]

    reads = np.concatenate([outcome.reads[seq] for seq, _ in scored])
    tokens = np.concatenate([choice for _, choice in scored])
    # The pass may also hold other forks' logits.
    own, reads = np.unique(reads, return_inverse=True)
    logits = pick_rows(outcome.logits, picker(own, outcome.logits.device))
    logs = (logits[reads, tokens] - logits.logsumexp(dim=-1)[reads]).cpu()
    owners = torch.from_numpy(np.arange(len(scored)).repeat([len(c) for _, c in scored]))
    sums = logs.new_zeros(len(scored)).index_add(0, owners, logs)
    sizes = [state.rows * len(question.choices[0]) for question in questions]
    answers: list[Answer] = [(part.view(state.rows, -1).clone(), {}) for part in sums.split(sizes)]
    for number, bound, site, kept in outcome.kept:
        if isinstance(bound.edge, Recorder):
            answers[number][1].setdefault(site, []).append(kept)
    return answers


def _read_opening(
    state: State, name: str, questions: Sequence[Question], partners: Sequence[str]
) -> None:
    """Steps once through the tokens that all prompts begin with, and on which edges act alike."""
    sides = [(b, side) for b in state.edges if b.target == name for side in b.edge._target_sides]
    sides += [(b, True) for b in state.edges if b.source == name and b.edge._same_step]
    opening = state.models[name]._limit
    for row, (first, *others) in enumerate(zip(*(q.histories for q in questions), strict=True)):
        held = int(state.agents[name].lengths[row])
        opening = min(opening, len(first[-1].ids) - 1, *first[-1].vectors)
        for other in others:
            tokens = zip(first[-1].ids, other[-1].ids[:-1], strict=False)
            opening = min(opening, len(list(takewhile(lambda pair: pair[0] == pair[1], tokens))))
            for bound, of_source in sides:
                one, two = ({*bound.select(h, row, of_source)} for h in (first, other))
                opening = min([opening, *(token - held for token in one ^ two)])
    state.agents[name] = replace(state.agents[name], histories=tuple(questions[0].histories))
    feeding.read(state, [name], partners, np.full(state.rows, max(opening, 0)))


def _in_turn(state: State, name: str, question: Question, partners: Sequence[str]) -> Answer:
    """One question on a branch of its own, and then each choice, a token at a time."""
    state = state.copy()
    state.agents[name] = replace(state.agents[name], histories=tuple(question.histories))
    start = state.starts[name]
    feeding.read(state, [name], partners)
    state.starts[name] = start  # The choices go on by the same clock, even after a first input.
    prompted = recordings(state, name)
    state.drop(state.acting(Recorder))
    state.agents[name] = state.agents[name].with_chunks([Chunk((), "generated")] * state.rows)

    scores = torch.zeros(state.rows, len(question.choices[0]))
    for column, choices in enumerate(zip(*question.choices, strict=True)):
        branch = state.copy()
        for step in range(max(map(len, choices))):
            if step:
                tokens = [choice[step - 1] if step < len(choice) else None for choice in choices]
                branch.agents[name] = branch.agents[name].with_tokens(tokens)
                feeding.read(branch, [name], partners)
            logits = branch.agents[name].logits
            assert logits is not None
            rows = [row for row, choice in enumerate(choices) if step < len(choice)]
            logs = logits.log_softmax(dim=-1)[rows, [choices[row][step] for row in rows]]
            scores[rows, column] += logs.cpu()
    return scores, prompted
