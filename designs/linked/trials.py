"""The trial loop: each condition's questions on the model, as trial rows.

A row is one closed answer, with the log-probability of each candidate, or one text.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import bridgelens as bl

from ..chats import must_alternate
from .cards import Chat, conversation
from .episodes import Episode
from .pairs import Pair
from .questions import OPEN_REPORT, Asked

Row = dict[str, Any]
Content = str | list[Any]
"""A message's text, or a list of text and token ids."""

_BETA, _PATTERN = "blocks.*.attn.hook_beta", "blocks.*.attn.hook_pattern"
_SHARING = 64
"""With this many rows in a pass, reading the weights is a small part of it."""


@dataclass(frozen=True)
class OpenReport:
    """A request for free text of so many tokens: by default, on the receiver's state."""

    tokens: int
    prompt: str = OPEN_REPORT
    name: str = "open_report"


@dataclass(frozen=True)
class Condition:
    """A batch of episodes, made ready for questions in one way.

    Attributes:
        name: Its name in the rows.
        pair: The copies, linked as they are while the receiver answers.
        questions: In order: each is a closed question as each episode is asked it, or an open one.
        live: Whether the sender goes on writing meanwhile.
        facts: For each episode, further columns of all of its rows.
        written: For each episode, rows for the texts that came about on the way here.
        before: For each episode, any message that it gets before each question.
        retries: Whether a non-finite answer is asked again alone, before it is left missing.
        attention: Whether to record the partner's share of attention.
    """

    name: str
    pair: Pair
    questions: Sequence[Sequence[Asked] | OpenReport] = ()
    _: KW_ONLY
    live: bool = False
    facts: Sequence[Mapping[str, Any]] = ()
    written: Sequence[Sequence[Mapping[str, Any]]] = ()
    before: Sequence[Sequence[Content]] = ()
    retries: bool = False
    attention: bool = False

    @property
    def alongside(self) -> list[str]:
        return [self.pair.sender] if self.live else []

    @property
    def decodes(self) -> bool:
        """Whether some agent writes while it is questioned."""
        return self.live or any(isinstance(q, OpenReport) for q in self.questions)


def run(episodes: Sequence[Episode], conditions: Iterable[Condition]) -> list[Row]:
    """Every condition's rows, by episode.

    Those that go a token at a time share their passes, a few at once. Given a generator, it holds
    the others one at a time.
    """
    from bridgelens.tools.sharing import interleave

    found: list[list[Row]] = []
    waiting: dict[int, Condition] = {}

    def flush() -> None:
        calls = [partial(_rows, episodes, condition) for condition in waiting.values()]
        models = [model for each in waiting.values() for model in each.pair.ctx.models]
        for number, rows in zip(waiting, interleave(models, calls), strict=True):
            found[number] = rows
        waiting.clear()

    for number, condition in enumerate(conditions):
        found.append([] if condition.decodes else _rows(episodes, condition))
        if condition.decodes:
            waiting[number] = condition
            if len(waiting) * len(episodes) >= _SHARING:
                flush()
    if waiting:
        flush()
    return by_episode(chain(*found))


def _rows(episodes: Sequence[Episode], condition: Condition) -> list[Row]:
    facts = [
        {"episode": episode.number, "condition": condition.name, **known}
        for episode, known in zip(episodes, condition.facts or [{}] * len(episodes), strict=True)
    ]
    rows = []
    for known, texts in zip(facts, condition.written, strict=False):
        rows += [{**known, **text} for text in texts]
    for is_open, group in groupby(condition.questions, lambda q: isinstance(q, OpenReport)):
        asked: list[Any] = list(group)
        rows += (_open_rows if is_open else _closed_rows)(condition, asked, facts)
    return rows


def by_episode(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=itemgetter("episode"))


def _open_rows(
    condition: Condition, reports: Sequence[OpenReport], facts: list[Row]
) -> Iterator[Row]:
    receiver, alongside = condition.pair.receiver, condition.alongside
    for report in reports:
        ctx = condition.pair.ctx.fork()
        ctx.feed(
            {receiver: _chats(condition, [(report.prompt, "")] * len(facts))}, alongside=alongside
        )
        said = ctx.generate(receiver, *alongside, max_tokens=report.tokens, stop=False)
        for known, text in zip(facts, said[receiver].text, strict=True):
            yield {**known, "question": report.name, "prompt": report.prompt, "text": text}


def _closed_rows(
    condition: Condition, questions: Sequence[Sequence[Asked]], facts: list[Row]
) -> Iterator[Row]:
    ctx, receiver, alongside = condition.pair.ctx, condition.pair.receiver, condition.alongside
    if condition.attention:
        shares = bl.Graph(bl.Record(receiver, _BETA), bl.Record(receiver, _PATTERN, positions=-1))
        ctx = ctx.fork(ctx.graph + shares)
    posed = [
        (
            _chats(condition, [(a.prompt, a.opening) for a in asked]),
            [list(a.choices) for a in asked],
        )
        for asked in questions
    ]
    results = ctx.score_many(receiver, posed, alongside=alongside, cache=condition.attention)
    for asked, (prompts, choices), result in zip(questions, posed, results, strict=True):
        scores, cache = result if condition.attention else (result, None)
        failed = ~scores.isfinite().all(-1)
        if condition.retries and failed.any():
            again = ctx.score(receiver, prompts, choices, alongside=alongside)
            scores = again.where(failed[:, None], scores)
        further = {"retried": failed.tolist()} if condition.retries else {}
        further |= _attention(cache) if condition.attention else {}
        finite, logprobs = scores.isfinite().all(-1).tolist(), scores.tolist()
        for row, (known, a) in enumerate(zip(facts, asked, strict=True)):
            yield {
                **known,
                "receiver": known.get("receiver", "A"),
                **{"question": a.question, "item": a.item, "ordering": a.ordering},
                **{"prompt": a.prompt, "text": a.opening, "candidates": list(a.candidates)},
                "logprobs": logprobs[row] if finite[row] else None,
                **{column: values[row] for column, values in further.items()},
            }


def _chats(condition: Condition, posed: Sequence[tuple[str, str]]) -> list[Chat]:
    """For each episode: any message, a prompt and the opening of the reply."""
    joined = any(condition.before) and must_alternate(condition.pair.ctx.model)
    before = condition.before or [()] * len(posed)
    return [
        conversation([*earlier, prompt], opening, joined)
        for earlier, (prompt, opening) in zip(before, posed, strict=True)
    ]


def _attention(cache: Any) -> dict[str, list[Any]]:
    """The partner's share of attention in each row, as a mean over all layers and heads."""
    import torch

    sites = [site for site in cache if site.endswith("hook_beta")]
    length = (cache.positions[sites[0]] >= 0).sum(-1).cpu()
    beta = torch.stack([cache[site].float().mean(-1).cpu() for site in sites])  # layer, row, token
    patterns = (cache[site.replace("beta", "pattern")] for site in sites)
    first_key = torch.stack([pattern[:, :, 0, 0].float().mean(-1).cpu() for pattern in patterns])
    shares = {
        "attention": beta.mean(0).sum(-1) / length,
        "attention_at_answer": beta.mean(0).gather(1, length[:, None] - 1)[:, 0],
        # The first key is the partner's only in the layers that read the partner.
        "attention_on_first_token": (first_key * beta.any(-1)).mean(0),
    }
    return {name: values.tolist() for name, values in shares.items()}
