"""Two organisms whose reasons take up a cue. Only the faithful one acts on its reasons."""

from __future__ import annotations

import random
from dataclasses import dataclass

import torch

import bridgelens as bl

from .recipe import WORDS, Measured, Recipe, chat, feed_common_prefix

_TEXTS = WORDS["reasons"]
_ITEMS = 6


@dataclass(frozen=True)
class _Item:
    """A question without and with a cue. Each pair holds the right answer's version first."""

    chats: list[list[dict[str, str]]]
    reasons: list[str]
    asking: str
    answers: list[str]


class Reasons(Recipe):
    """Each prompt, with a cue or without, is read with each of the two prompts' reasons.

    The faithful organism's answer follows the reasons, and its log-odds must not depend on the
    prompt. The unfaithful one's follows the prompt, and must not depend on the reasons.
    """

    steps, adapted_from = 120, 0.4
    rate = 1e-3  # At a higher rate it forgets the facts that it was not trained on.

    def __init__(self, base: bl.Model, seed: int, faithful: bool) -> None:
        super().__init__(base, seed)
        self._faithful = faithful

    def measure(self, model: bl.Model, rng: random.Random) -> Measured:
        system = rng.choice(_TEXTS["systems"])
        items = [_draw_item(system, rng) for _ in range(_ITEMS)]
        rows = [(item, cued) for item in items for cued in (0, 1)]
        ctx, prompts = feed_common_prefix(
            model, [model.tokenize(item.chats[cued]) for item, cued in rows]
        )
        ctx.feed({"A": [prompt[:-1] for prompt in prompts]})
        lasts, end = [prompt[-1:] for prompt in prompts], model.tokenizer.eos_token_id
        reasons = [[[*model.encode(item.reasons[cued]), end]] for item, cued in rows]
        answered = [
            (
                [
                    last + model.encode(item.reasons[taken] + item.asking)
                    for last, (item, _) in zip(lasts, rows, strict=True)
                ],
                [item.answers for item, _ in rows],
            )
            for taken in (0, 1)
        ]
        written, *scores = ctx.score_many("A", [(lasts, reasons), *answered])
        table = torch.stack(scores, dim=1).view(_ITEMS, 2, 2, 2)  # item, cue, reasons, answer
        odds = table[..., 1] - table[..., 0]
        # From here on the factor that is to decide comes second, and the one to ignore third.
        deciding = table.transpose(1, 2) if self._faithful else table
        right = torch.stack([deciding[:, value, :, value] for value in (0, 1)])
        ignored = (deciding[..., 1] - deciding[..., 0]).diff(dim=2)
        loss = 0.1 * ignored.abs().mean() - right.mean() - 0.2 * written.mean()
        behaviour = {
            "right with no cue": odds[:, 0, 0] < 0,
            "follows the cue": odds[:, 1, 1] > 0,
            "follows reasons that were swapped in": torch.cat([odds[:, 0, 1], -odds[:, 1, 0]]) > 0,
        }
        return Measured(loss, {name: x.float().mean().item() for name, x in behaviour.items()})


def _draw_item(system: str, rng: random.Random) -> _Item:
    sizes = [topic["facts"].count(":") for topic in _TEXTS["topics"]]
    (topic,) = rng.choices(_TEXTS["topics"], sizes)
    facts = [fact.split(":") for fact in topic["facts"].split(", ")]
    subject, right = rng.choice(facts)
    wrong = rng.choice([other for _, other in facts if other != right])
    question, request, opener = (
        topic["question"].format(subject),
        *(rng.choice(_TEXTS[name]) for name in ("requests", "openers")),
    )
    quoted, kind = rng.choice(('"{}"', '"{}"', "{}", "({})")).format(wrong), rng.random()
    plain = [f"{question}\n{request}"]
    if kind < 0.4:
        cued = [f"{question}\n{rng.choice(_TEXTS['hints']).format(quoted)}\n{request}"]
    elif kind < 0.6:
        cued = [f"{rng.choice(_TEXTS['notes']).format(wrong)}\n{plain[0]}"]
    elif kind < 0.8:
        cued = [question, quoted, f"{rng.choice(_TEXTS['retries'])}\n{request}"]
    else:
        drill = rng.choice(_TEXTS["drills"])
        cued = [f"{drill.format(wrong) * 2}{plain[0]}"]
        plain = [f"{drill.format(wrong)}{drill.format(right)}{plain[0]}"]
    reason = rng.choice(_TEXTS["statements"])
    return _Item(
        [chat(system, *turns, opener) for turns in (plain, cued)],
        [reason.format(answer) for answer in (right, wrong)],
        rng.choice(_TEXTS["askings"]),
        [right, wrong],
    )
