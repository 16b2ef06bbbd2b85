"""A link whose weight depends on whom the receiver is speaking of."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from ..engine.passes.agent_batch import AgentBatch, TokenSeq
from ..engine.passes.view import KeyIndex, LinkedKeys
from ..engine.state.edge import EdgeState
from ..engine.state.kv_cache import EMBEDDING, History, Segment, columns, ids_of, length
from ..engine.state.selection import for_row
from ..engine.state.state import State
from ..models.assignment import Models
from ..models.loaded import Loaded
from ..models.sites import Sites
from ..models.text import Spelling, Text
from ..utils.devices import send
from .placing import Placed, fixed_part
from .splice import Splice

NEW_WEIGHT, FAINT = 2.0, 0.1
"""The weight of a partner's new tokens when nobody is mentioned, and that of all that is kept in
the background."""
ALIKE = 0.6
"""A partner's token is new if its cosine with each of the receiver's own is below this."""
_NOBODY, _SELF, _PRONOUN = -1, -2, -3
"""What a word can mention, beside a partner, which is a number from 0."""
_SENTENCE = re.compile(r".+?(?:[.!?](?=\s)|[\n。]|\Z)", re.DOTALL)
_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\ua4cf\uac00-\ud7af]"
"""Leaves out the scripts in which no space ends a word."""


@dataclass(frozen=True, eq=False)
class _Routed(Placed):
    sorted: dict[int, Bool[np.ndarray, "2 token"]] = field(default_factory=dict)
    """A memo, by row: which of the source's tokens are new, and which speak of the source."""

    def broadcast(self, rows: int) -> Self:
        return replace(super().broadcast(rows), sorted={})


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Addressed(Splice):
    """One partner's part of `bl.addressed`.

    Args:
        names: For each of the target's partners, its name, or one for each row.
        seat: Which of those partners is the source.
        self_words: The words by which the target is mentioned.
        pronouns: The words that mention the partner who was last named.
    """

    names: tuple[tuple[str, ...], ...]
    seat: int
    self_words: tuple[str, ...]
    pronouns: tuple[str, ...]

    _is_plannable = False

    def __repr__(self) -> str:
        names = "/".join(dict.fromkeys(self.names[self.seat]))
        return f"Addressed({self.source!r}, {self.target!r}, {names!r:.40}, weight={self.weight!r})"

    def _bind(
        self, models: Models, chunks: Mapping[str, int], extended: Mapping[str, Sites]
    ) -> EdgeState:
        bound = super()._bind(models, chunks, extended)
        with self._prefix_errors():
            bound.model.text.tokenizer  # noqa: B018
        return _Routed(**vars(bound))

    @property
    def _resume_key(self) -> Hashable:
        return Addressed, self.source, self.target

    def _rows(self, bound: EdgeState) -> list[int]:
        return [*super()._rows(bound), *map(len, self.names)]

    @property
    def _has_marks(self) -> bool:
        return True

    def _marks(self, bound: EdgeState, state: State, seq: TokenSeq) -> Int[np.ndarray, " token"]:
        """0 with nobody mentioned, and -1 with someone else. After this partner's name, it is one
        more than the place where the turn began."""
        marks, own = np.full(seq.stop, -1), length(self._own_past(bound, seq.history))
        first = max(int(state.agents[self.target].lengths[seq.row]), own)
        words = tuple(for_row(x, seq.row) for x in self.names), self.self_words, self.pronouns
        ids = ids_of(seq.history)
        starts = [*_turns(bound.model.text, seq.history, first), seq.stop]
        for start, stop in pairwise(starts):
            if (begin := max(start, first)) < (stop := min(stop, seq.stop)):
                whom = _last_mentions(
                    bound.model.text, tuple(ids[start:stop]), begin - start, words
                )
                marks[begin:stop] = np.select(
                    [whom == self.seat, whom == _NOBODY], [1 + start, 0], -1
                )
        return marks

    def _linked_keys(self, bound: Any, state: State, batch: AgentBatch) -> LinkedKeys | None:
        marks = batch.marks[bound]
        if (marks < 0).all() or (link := super()._linked_keys(bound, state, batch)) is None:
            return None
        if not bound.sorted.keys() >= {*batch.rows.tolist()}:
            bound.sorted.update(self._sort_tokens(bound, state, batch, link.segments))
        places = zip(batch.rows, columns(link.segments, "index"), strict=True)
        is_new, is_own = np.stack([bound.sorted[n].take(at, 1, mode="clip") for n, at in places], 1)
        weight, is_named = float(self.weight), (marks > 0)[..., None]
        named = np.log(np.where(is_new | is_own, weight, FAINT) / weight)
        unnamed = np.log(np.where(is_new & ~is_own, NEW_WEIGHT, FAINT) / weight)
        logs = np.where(is_named, named[:, None], unnamed[:, None])

        def own_bias(index: KeyIndex) -> Float[np.ndarray, "rows query key"]:
            """The first token keeps its weight, because heads rest their attention on it."""
            is_earlier = (index[:, None] > 0) & (index[:, None] < marks[..., None] - 1)
            return is_earlier * np.float32(math.log(FAINT))

        return replace(link, bias=link.bias + logs.astype(np.float32), own_bias=own_bias)

    def _own_past(self, bound: EdgeState, history: History) -> History:
        """What the target held when the link was added or, if nothing, its first input."""
        return history[: max(bound.since[self.target], 1)]

    @torch.no_grad()
    def _sort_tokens(
        self, bound: Any, state: State, batch: AgentBatch, theirs: Sequence[Segment]
    ) -> Iterator[tuple[int, Bool[np.ndarray, "2 token"]]]:
        own = [segment.of_rows(batch.rows) for segment in batch.agent.segments]
        pasts = [self._own_past(bound, batch.agent.histories[row]) for row in batch.rows]
        fixed = [fixed_part(bound, state.agents[self.source].histories[row]) for row in batch.rows]
        index, own_index = columns(theirs, "index"), columns(own, "index")
        sent, held = (
            (at >= 0) & (at < [[length(history)] for history in histories])
            for at, histories in ((index, fixed), (own_index, pasts))
        )
        cosines = _cosines(bound.model, [*theirs, *own], np.hstack([sent, held]), index.shape[1])
        for n, row in enumerate(batch.rows.tolist()):
            found = np.zeros((2, length(fixed[n])), dtype=bool)
            found[0, index[n, sent[n]]] = cosines[n, sent[n]][:, held[n]].max(axis=1) < ALIKE
            found[1] = _about_self(bound.source_model.text, ids_of(fixed[n]), self.self_words)
            yield row, found


def _about_self(text: Text, ids: Sequence[int], words: tuple[str, ...]) -> Bool[np.ndarray, " n"]:
    """Whether each token is in a sentence that has one of the words."""
    spelling, pattern = _spell(text, ids), _patterns((), words, ())[0]
    sentences = list(_SENTENCE.finditer(spelling.text))
    has = [bool(pattern.search(sentence[0])) for sentence in sentences]
    ends = [sentence.end() for sentence in sentences]
    return np.array([*has, False])[np.searchsorted(ends, spelling.finished)]


def _spell(text: Text, ids: Sequence[int]) -> Spelling:
    """An embedding has no text, and counts as a full stop."""
    blank = text.ids(" .")[-1] if EMBEDDING in ids else 0
    return text.spell([blank if token == EMBEDDING else token for token in ids])


def _cosines(model: Loaded, segments: Sequence[Segment], real: np.ndarray, cut: int) -> np.ndarray:
    """Between the tokens before `cut` and the others: `[rows, first, others]`, over the layers."""
    sites, device = model._backend.sites, model.device
    layers, total = sites.storing[len(sites.storing) // 4 :], torch.zeros((), device=device)
    back, shares = send(-columns(segments, "position"), device), send(real, device).float()
    shares = (shares / shares.sum(dim=1, keepdim=True))[:, None]
    for layer in layers:
        # Values stand in for keys whose dependence on position cannot be undone.
        parts = [(s.keys if model._rotation.can_turn else s.values)[layer] for s in segments]
        x: Tensor = torch.cat(parts, dim=2).to(device).float()
        x = model._rotation.rotate_layer(layer, x, back) if model._rotation.can_turn else x
        x = x.transpose(1, 2).flatten(2)
        x = normalize(x - shares @ x, dim=-1)
        total = total + x[:, :cut] @ x[:, cut:].mT
    return (total / len(layers)).cpu().numpy()


def _turns(text: Text, history: History, first: int) -> list[int]:
    """Where the turns begin, from the one that holds the token `first` on.

    In a chat a turn is a message to the agent, with its reply. Otherwise a fed input begins
    one, if the text before it ends a line or a statement.
    """
    starts, at, is_chat = [], length(history), any(chunk.said for chunk in history)
    for number, chunk in reversed(list(enumerate(history))):
        at -= len(chunk.ids)
        if chunk.said:
            told = {n for role in ("user", "tool") for n in chunk.said.tokens_of(role)}
            starts += [at + n for n in told if n - 1 not in told and n < len(chunk.ids)]
        elif chunk.kind == "fed" and not is_chat:
            before = _spell(text, ids_of(history[:number])[-3:]).text
            if before.rstrip(" \"')”").endswith((".", "!", "\n", "。")):
                starts.append(at)
        if starts and min(starts) <= first:
            return sorted(starts)
    return sorted({0, *starts})


@lru_cache(maxsize=4096)
def _last_mentions(
    text: Text, ids: tuple[int, ...], first: int, words: Any
) -> Int[np.ndarray, " n"]:
    """Whom a turn has last mentioned at each token from `first` on.

    No token depends on later ones, so a word counts as soon as it could be whole. "I" thus counts
    for one token even if the next makes it "India".
    """
    spelling = _spell(text, ids)
    whole, ending, meanings, longest = _patterns(*words)
    ends, states = [-1], [(_NOBODY, _NOBODY)]

    def after(state: tuple[int, int], match: re.Match[str]) -> tuple[int, int]:
        """A state is who is mentioned, and the partner who was last named."""
        meaning, named = meanings[match.lastindex or 0], state[1]
        return (named if meaning == _PRONOUN else meaning), (meaning if meaning >= 0 else named)

    for match in whole.finditer(spelling.text):
        ends.append(match.end())
        states.append(after(states[-1], match))
    found = []
    for end in spelling.finished[first:]:
        state = states[max(bisect_left(ends, end) - 1, 0)]
        last = ending.search(spelling.text, max(0, end - longest), end)
        found.append((after(state, last) if last else state)[0])
    return np.array(found)


@lru_cache(maxsize=1024)
def _patterns(
    names: tuple[str, ...], self_words: tuple[str, ...], pronouns: tuple[str, ...]
) -> tuple[re.Pattern[str], re.Pattern[str], list[int], int]:
    """Patterns for a word anywhere and at the end, each group's meaning, and the longest word."""
    seats = sorted(range(len(names)), key=lambda seat: -len(names[seat]))
    groups = [re.escape(names[seat]) for seat in seats]
    groups += [f"(?i:{'|'.join(map(re.escape, x)) or '(?!)'})" for x in (self_words, pronouns)]
    word = f"(?<!{_LETTER})(?:{'|'.join(f'({group})' for group in groups)})"
    longest = max(map(len, (*names, *self_words, *pronouns)), default=0)
    whole, ending = re.compile(f"{word}(?!{_LETTER})"), re.compile(rf"{word}\Z")
    return whole, ending, [_NOBODY, *seats, _SELF, _PRONOUN], longest
