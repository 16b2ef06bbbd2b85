"""One whole batch of `paper-main`: cards, notes, reflections and questions in seven conditions."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from pandas import DataFrame
from torch import Tensor
from torch.nn import ModuleList

from bridgelens.designs import Artifact
from bridgelens.designs.linked import questions
from bridgelens.designs.linked.cards import SYSTEM, Vocabulary
from bridgelens.designs.ownership import materials

from ..config.protocol import plan
from .race import Partial, race
from .setup import Setup
from .stock import Copy

Ids = list[list[int]]
Answers = Float[Tensor, "question rows candidate"]


def benchmark(setup: Setup, **settings: Any) -> DataFrame:
    """The peers have less to do: they get their texts tokenised, and record no attention."""
    model = setup.model
    study: Any = plan("paper-main", settings).study
    calibration, main = study.stages(setup.rows, 0)
    fitted = calibration.fit(DataFrame(calibration.rows(model, calibration.items, {})), {})

    def ours() -> Answers:
        rows = DataFrame(main.rows(model, main.items, {calibration.name: fitted}))
        asked = ["condition", "question", "item", "ordering"]
        groups = rows.dropna(subset="logprobs").groupby(asked, sort=False)["logprobs"]
        return torch.tensor([list(logprobs) for _, logprobs in groups])

    stock = _Stock(setup, study, main.items, fitted)
    peers, slow = {"stock, well batched": stock.batched}, {"the paper's method": stock.paper}
    return race(model, ours, peers, slow, setup.repeats)


class _Stock:
    """The batch on stock transformers."""

    def __init__(self, setup: Setup, study: Any, episodes: Sequence[Any], fitted: Artifact) -> None:
        self._setup, self._study, self._fitted = setup, study, fitted
        self._stops = setup.model.stop_ids
        self._partner_rules = [episode.rules[1] for episode in episodes]
        render = Vocabulary.of(setup.model.encode, code_names=study.faithful).render
        own, other = [render(e) for e in episodes], [render(e.mirrored()) for e in episodes]
        self._cards: dict[str, Ids] = {}
        self._prompts: dict[str, Ids] = {}
        system = {"role": "system", "content": SYSTEM}
        for name, views in {"own": own, "original": other, "third-person": other}.items():
            how = {"third_person": name == "third-person", "balanced": False}
            scripts = [materials.paper(each, **how, faithful=study.faithful) for each in views]
            cards = ([system, *_turns(script.card, script.note)] for script in scripts)
            self._cards[name] = list(map(setup.model.tokenize, cards))
            self._prompts[name] = [self._later(script.reflection_prompt) for script in scripts]
        readout = {"readout": "options", "orderings": study.orderings, "facts": study.facts}
        by_row = (questions.pose(each, study.questions, **readout) for each in own)
        self._questions = [
            (
                [self._later(one.prompt) for one in asked],
                torch.tensor([[setup.model.encode(c)[0] for c in one.choices] for one in asked]),
            )
            for asked in zip(*by_row, strict=True)
        ]

    def batched(self) -> Answers:
        """Each copy is prepared once, a cut shares its reflection, and a question is one pass."""
        copies = {name: self._prompted(name) for name in self._cards}
        answers, state = [], copies["own"]
        for condition in self._study.conditions:
            partner = copies[condition.partner]
            with self._steering(condition):
                if condition.timing == "cut":  # It follows its kept link.
                    state = state.cut(partner)
                else:
                    state = self._reflected(condition, copies["own"], partner)
                answers += [_answer(state.read(ids), labels) for ids, labels in self._questions]
        return torch.stack(answers)

    def paper(self) -> Partial:
        """A prefill for each condition, and questions a token at a time from copied caches.

        Only each condition's first question is run. The rest count at the same time for a token.
        """
        answers, skipped = [], 0.0
        ids, labels = self._questions[0]
        first, *later = (max(map(len, rows)) for rows, _ in self._questions)
        for condition in self._study.conditions:
            own = self._prompted("own")
            partner = self._prompted(condition.partner) if condition.weight else own
            with self._steering(condition):
                state = self._reflected(condition, own, partner)
                state = state.cut(partner) if condition.timing == "cut" else state
                state.logits.cpu()  # Waits for a GPU.
                start = time.perf_counter()
                answers.append(_answer(state.read(ids, one_at_a_time=True), labels).cpu())
                skipped += (time.perf_counter() - start) * sum(later) / first
        return Partial(torch.stack(answers), slice(None, None, len(self._questions)), skipped)

    def _prompted(self, name: str) -> Copy:
        """After the card, the note and the prompt to reflect."""
        copy = Copy.empty(self._setup.stock, self._setup.rows).read(self._cards[name])
        noted, _ = copy.generate(self._study.note_tokens, self._stops, may_stop=True)
        return noted.read(self._prompts[name])

    def _reflected(self, condition: Any, own: Copy, partner: Copy) -> Copy:
        start = own.linked(partner, condition.weight) if condition.weight else own
        return start.generate(self._study.reflection_tokens, self._stops)[0]

    @contextmanager
    def _steering(self, condition: Any) -> Iterator[None]:
        if not condition.steering:
            yield
            return
        stock, layer = self._setup.stock, condition.layer(self._setup.model.n_layers)
        vectors = self._fitted.tensors[f"{layer}.steering"][self._partner_rules, None]
        added = (condition.steering * vectors).to(stock.device, stock.dtype)
        block = next(x for x in stock.get_decoder().modules() if isinstance(x, ModuleList))[layer]
        with block.register_forward_pre_hook(lambda _, args: (args[0] + added, *args[1:])):
            yield

    def _later(self, text: str) -> list[int]:
        """The ids that close a generated turn, say `text` and open the reply."""
        model, before = self._setup.model, (_turns("."), [1])
        return model.tokenize(*before, _turns(text))[len(model.tokenize(*before)) :]


def _turns(said: str, opening: str = "") -> list[dict[str, str]]:
    return [{"role": "user", "content": said}, {"role": "assistant", "content": opening}]


def _answer(copy: Copy, labels: Tensor) -> Float[Tensor, "rows candidate"]:
    return copy.logits.log_softmax(-1).gather(1, labels.to(copy.logits.device))
