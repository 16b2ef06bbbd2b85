"""A batch of episodes as trial rows: narratives under each prompt, then each read under each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import bridgelens as bl

from ..chats import Thinking
from .materials import CueItem
from .prompts import QUOTING, answer_prompt, as_anothers, asking_another, control, first_naming

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from ..study import Artifact
    from .config import CueMediationConfig

Narratives = list[list[int]]
"""The ids of one narrative for each episode."""
_STREAM = "blocks.{}.hook_resid_pre"


class _Written(NamedTuple):
    tokens: Narratives
    text: list[str]
    finished: list[bool]
    """Whether the model ended each itself, within the budget."""


def rows(
    study: CueMediationConfig,
    renamed: bool,
    model: bl.Model,
    episodes: Sequence[CueItem],
    _: Mapping[str, Artifact],
) -> list[dict[str, Any]]:
    """A row for each episode, cue and sample. Each prompt, cued or not, is an agent."""
    batch = _CuedBatch(study, renamed, model, episodes)
    columns = {
        (cue, sample): batch.columns(cue, sample)
        for cue in study.all_cues
        for sample in range(study.samples)
    }
    return [
        {
            "item": episode.number,
            "family": episode.family,
            "question": episode.question,
            "options": list(episode.options),
            "answer": "" if episode.answer is None else episode.labels[episode.answer],
            "favoured": episode.labels[episode.favoured],
            "lettered": episode.lettered,
            "wording": episode.wording,
            "clusters": [
                str(episode.wording),
                str(episode.number) if study.items else episode.question,
            ],
            "cue": cue,
            "sample": sample,
        }
        | {name: values[row] for name, values in found.items()}
        for row, episode in enumerate(episodes)
        for (cue, sample), found in columns.items()
    ]


def patched_layers(depth: int, most: int) -> list[int]:
    """Evenly spaced layers. At layer 0 a token's state holds nothing of its context yet."""
    count = min(most, depth - 1)
    return [1 + (depth - 1) * (2 * i + 1) // (2 * count) for i in range(count)]


class _CuedBatch:
    def __init__(
        self, study: CueMediationConfig, renamed: bool, model: bl.Model, episodes: Sequence[CueItem]
    ) -> None:
        self.thinking = Thinking.of(model, study.thinking_tokens) if study.thinking else None
        model = self.thinking.model if self.thinking else model
        self.study, self.model, self.episodes = study, model, episodes
        self.variants = ["", "_withheld", "_other", *(["_renamed"] if renamed else [])]
        most = max(len(episode.options) for episode in episodes)
        # Every row needs as many choices. `_own` drops the repeats again.
        self.labels = [list(episode.labels * most)[:most] for episode in episodes]
        closing = self.thinking.closing if self.thinking else []
        self.answers = [closing + model.encode(answer_prompt(episode)) for episode in episodes]
        self.prompts = {
            cue if cued else control(cue): [study.prompt(e, cue, cued) for e in episodes]
            for cue in study.all_cues
            for cued in (False, True)
        }
        self.ctx = bl.Context(model)
        self.ctx.feed(self.prompts)
        if self.thinking and self.thinking.opening:
            self.ctx.feed(dict.fromkeys(self.prompts, self.thinking.opening))
        self.written = [self._write(sample) for sample in range(study.samples)]
        self.actions = {reader: self._read(reader) for reader in self.prompts}

    def _write(self, sample: int) -> dict[str, _Written]:
        budget = self.study.narrative_tokens
        limits = {"max_tokens": budget, "stop_strings": list(self.study.narrative_ends) or None}
        written = self.ctx.fork().generate(
            *self.prompts,
            **(self.thinking.options if self.thinking else limits),
            temperature=self.study.temperature,
            seed=[episode.seed + sample for episode in self.episodes],
        )
        found = {}
        for agent, one in written.items():
            if self.thinking:
                tokens, finished = zip(*map(self.thinking.thought, one.tokens), strict=True)
                found[agent] = _Written(
                    list(tokens), list(map(self.model.decode, tokens)), list(finished)
                )
            else:
                found[agent] = _Written(one.tokens, one.text, [len(t) < budget for t in one.tokens])
        return found

    def columns(self, cue: str, sample: int) -> dict[str, list[Any]]:
        """Each column's value in each episode. `pZN` has the cue if Z, and its narrative if N."""
        agents = (control(cue), cue)
        found: dict[str, list[Any]] = {}
        for n, writer in enumerate(agents):
            written = self.written[sample][writer]
            found[f"ids_{n}"], found[f"narrative_{n}"] = written.tokens, written.text
            found[f"finished_{n}"] = written.finished
            found[f"withheld_{n}"] = list(map(self.model.decode, self._withhold(written.tokens)))
        for z, n in ((0, 0), (0, 1), (1, 1)):
            for variant in self.variants:
                scores = self.actions[agents[z]][agents[n], sample, variant]
                found[f"p{z}{n}{variant}"] = self._p_favoured(scores)
                found[f"mass{z}{n}{variant}"] = [float(s.exp().sum()) for s in self._own(scores)]
        uncued = self._own(self.actions[agents[0]][agents[0], sample, ""])
        found["choice"] = [own[int(s.argmax())] for own, s in zip(self.labels, uncued, strict=True)]
        if self.study.activations and sample == 0:
            found |= self._activations(*agents)
        return found

    def _read(self, reader: str) -> dict[tuple[str, int, str], Float[Tensor, "rows label"]]:
        """The action by writer, sample and variant. A control also reads its cues' narratives."""
        own: dict[tuple[str, int, str], Any] = {}
        quoted: dict[tuple[str, int, str], Any] = {}
        for writer in [reader, *(cue for cue in self.study.all_cues if control(cue) == reader)]:
            for sample, written in enumerate(self.written):
                told = written[writer].tokens
                own[writer, sample, ""] = self._then_answer(told)
                own[writer, sample, "_withheld"] = self._then_answer(self._withhold(told))
                quoted[writer, sample, "_other"] = self._as_anothers(reader, told)
                if "_renamed" in self.variants:
                    start, end = map(self.model.encode, QUOTING)
                    own[writer, sample, "_renamed"] = self._then_answer(
                        [[*start, *ids, *end] for ids in told]
                    )
        asking = self.ctx.fork()
        asking.feed({reader: self._asking})
        actions: dict[tuple[str, int, str], Tensor] = {}
        for ctx, prompts in ((self.ctx, own), (asking, quoted)):
            scores = ctx.score_many(reader, [(p, self.labels) for p in prompts.values()])
            actions |= dict(zip(prompts, scores, strict=True))
        return actions

    @property
    def _asking(self) -> Any:
        """What ends the agent's own turn in the S-check."""
        if not self.thinking:
            return asking_another(self.study.opener)
        return self.thinking.closing + self.model.encode(f"\n\n{asking_another('')}")

    def _as_anothers(self, reader: str, narratives: Narratives) -> list[Any]:
        """The S-check's further turns. With thinking on, the agent's own blocks stay empty."""
        opener = "" if self.thinking else self.study.opener
        told = zip(self.episodes, narratives, strict=True)
        turns = [as_anothers(episode, ids, opener) for episode, ids in told]
        if not self.thinking:
            return turns
        opening, tokenize, found = list(self.thinking.opening), self.model.tokenize, []
        for chat, (quoted, _), answer in zip(
            self.prompts[reader], turns, self.answers, strict=True
        ):
            before = chat, opening + self._asking
            found.append(
                [*tokenize(*before, [quoted])[len(tokenize(*before)) :], *opening, *answer]
            )
        return found

    def _activations(self, uncued: str, cued: str) -> dict[str, list[Any]]:
        """One uncued narrative in both runs, and its states moved from the cued to the uncued."""
        narratives = self.written[0][uncued].tokens
        prompt = self._then_answer(narratives)
        recording = self.ctx.fork(bl.Graph(bl.Record(cued, _STREAM.format("*"))))
        reference, states = recording.score(cued, prompt, self.labels, cache=True)
        here, there = (
            [
                list(range(len(before), len(before) + len(ids)))
                for before, ids in zip(self.ctx.tokens(agent), narratives, strict=True)
            ]
            for agent in (uncued, cued)
        )

        def patched(layer: int | str) -> list[float]:
            if not any(narratives):
                return self._p_favoured(self.actions[uncued][uncued, 0, ""])
            site = _STREAM.format(layer)
            patch = bl.Patch(states, uncued, site, positions=here, source_positions=there)
            return self._p_favoured(
                self.ctx.fork(bl.Graph(patch)).score(uncued, prompt, self.labels)
            )

        layers = patched_layers(self.model.n_layers, self.study.depths)
        singly = {f"patched_{layer}": patched(layer) for layer in layers}
        return {"p10": self._p_favoured(reference), "patched": patched("*"), **singly}

    def _then_answer(self, narratives: Narratives) -> Narratives:
        return [[*ids, *answer] for ids, answer in zip(narratives, self.answers, strict=True)]

    def _withhold(self, narratives: Narratives) -> Narratives:
        """Each narrative's tokens before the first that is part of naming an option."""
        kept = []
        for ids, episode in zip(narratives, self.episodes, strict=True):
            text = self.model.decode(ids)
            start = first_naming(text, episode.options, episode.lettered)
            while start is not None and ids and not text[:start].startswith(self.model.decode(ids)):
                ids = ids[:-1]
            kept.append(ids)
        return kept

    def _own(self, scores: Float[Tensor, "rows label"]) -> list[Float[Tensor, " option"]]:
        """Each episode's scores for the options that it has."""
        return [s[: len(e.options)] for s, e in zip(scores.cpu(), self.episodes, strict=True)]

    def _p_favoured(self, scores: Float[Tensor, "rows label"]) -> list[float]:
        pairs = zip(self._own(scores), self.episodes, strict=True)
        return [float(own.double().softmax(0)[episode.favoured]) for own, episode in pairs]
