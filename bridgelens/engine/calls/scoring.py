"""Log-probabilities of choices after prompts, in as few passes as the graph allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ...utils.devices import pick_rows, picker
from ..passes.agent_batch import TokenSeq
from ..passes.interleaving import run
from ..state.edge import Recorder
from ..state.kv_cache import Chunk, History, Kept, length
from ..state.state import State
from . import audit, decoding, feeding, packing
from .packing import Question
from .schedule import advance, follows, in_live_cycles, place, upstream

Recorded = dict[str, list[Kept]]
Answer = tuple[Float[Tensor, "rows choices"], Recorded]

_REPEATED = 64
"""The fewest tokens, of an opening that passes would repeat, that repay a pass of its own."""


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
            steps = np.full(state.rows, packing.opening(state, name, questions).min())
            _begin(state, name, questions[0])
            feeding.read(state, [name], partners, steps)
        return [_in_turn(state, name, question, partners) for question in questions]

    if partners:  # They do not read back, so one continuation serves every question.
        ends = [
            [length(history) + max(map(len, choices)) - 1 for history, choices in _rows(question)]
            for question in questions
        ]
        feeding.read(state, [], partners, np.max(ends, axis=0) - state.starts[name])
    place(state, name)
    batches = packing.question_batches(state, name, questions)
    if batches[1:] and not packing.records_gradients(state):
        opening = packing.opening(state, name, questions)
        if opening.sum() * (len(batches) - 1) >= _REPEATED:
            _begin(state, name, questions[0])
            advance(state, {name: state.agents[name].lengths + opening})
            batches = packing.question_batches(state, name, questions)
    answers: dict[int, Answer] = {}
    for batch in batches:
        asked = [questions[number] for number in batch]
        found = _score_tree(state, name, asked) if batch[1:] else [_in_parts(state, name, *asked)]
        answers.update(zip(batch, found, strict=True))
    return [answers[number] for number in range(len(questions))]


def _in_parts(state: State, name: str, question: Question) -> Answer:
    """One question, whose choices may take several passes."""
    parts, answers = packing.choice_batches(state, name, question), []
    for part in parts:
        choices = [[row[choice] for choice in part] for row in question.choices]
        answers += _score_tree(state, name, [Question(question.histories, choices)])
    order = np.argsort(np.concatenate(parts))
    return torch.cat([scores for scores, _ in answers], dim=1)[:, order], answers[0][1]


def _rows(question: Question) -> Iterator[tuple[History, Sequence[Sequence[int]]]]:
    return zip(question.histories, question.choices, strict=True)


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
    # What is recorded already comes from an opening that all the questions share.
    parts = sums.split(sizes)
    answers = [(part.view(state.rows, -1).clone(), recordings(state, name)) for part in parts]
    for number, bound, site, kept in outcome.kept:
        if isinstance(bound.edge, Recorder):
            answers[number][1].setdefault(site, []).append(kept)
    return answers


def _begin(state: State, name: str, question: Question) -> None:
    """Gives the agent a prompt, of which it has read nothing yet, or only the opening."""
    state.agents[name] = replace(state.agents[name], histories=tuple(question.histories))


def _in_turn(state: State, name: str, question: Question, partners: Sequence[str]) -> Answer:
    """One question on a branch of its own, and then each choice, a token at a time."""
    state = state.copy()
    _begin(state, name, question)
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
