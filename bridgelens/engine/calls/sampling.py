"""What comes between the logits and the draw: transformers' processors, in its order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
import transformers
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...errors import BridgelensError, integer, number
from ...models.loaded import Loaded
from ..state.kv_cache import History, real_ids

Logits = Float[Tensor, "rows vocab"]
Processor = Callable[[Any, Logits], Logits]


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    penalty: Processor | None = None
    processors: Sequence[Processor] = ()
    filters: Sequence[Processor] = ()
    stop_strings: Sequence[str] = ()

    @classmethod
    def from_options(
        cls,
        temperature: float,
        repetition_penalty: float | None,
        logits_processor: Any,
        stop_strings: Any,
        **cuts: float | None,
    ) -> Sampler:
        temperature = number("temperature", temperature, least=0)
        filters = [_filter(name, value) for name, value in cuts.items() if value is not None]
        if any(filters) and not temperature:
            raise BridgelensError(
                "top_k, top_p and min_p choose among tokens to sample, but the temperature is 0, "
                "which always takes the likeliest. Give a temperature such as 1, or leave them out."
            )
        penalty = None
        if repetition_penalty is not None:
            factor = number("repetition_penalty", repetition_penalty, least=1e-6)
            penalty = transformers.RepetitionPenaltyLogitsProcessor(factor)
        processors, strings = _as_list(logits_processor), _as_list(stop_strings)
        if not all(map(callable, processors)):
            raise BridgelensError(
                "logits_processor must be a function of ids and logits, or a list of such."
            )
        if not all(isinstance(string, str) and string for string in strings):
            raise BridgelensError(f"stop_strings must be text, none empty, not {stop_strings!r}.")
        return cls(temperature, penalty, processors, [*filter(None, filters)], strings)

    def process_logits(self, model: Loaded, histories: Sequence[History], logits: Logits) -> Logits:
        """The logits before the temperature. The penalty goes row by row, and sees no padding."""
        prompts, written = (
            [torch.tensor(real_ids(history[part]), dtype=torch.long) for history in histories]
            for part in (slice(-1), slice(-1, None))
        )
        if self.penalty:
            rows = (torch.cat(row).to(logits.device) for row in zip(prompts, written, strict=True))
            pairs = zip(rows, logits, strict=True)
            logits = torch.cat([self.penalty(ids[None], row[None]) for ids, row in pairs])
        pad = getattr(model.tokenizer, "pad_token_id", None) or 0
        parts = pad_sequence(prompts, True, pad, "left"), pad_sequence(written, True, pad)
        padded = torch.cat(parts, dim=1).to(logits.device)
        for processor in self.processors:
            shape, logits = logits.shape, processor(padded, logits.clone())
            if getattr(logits, "shape", None) != shape:
                raise BridgelensError(f"A logits_processor must return a tensor {list(shape)}.")
        return logits

    def probabilities(self, logits: Logits) -> Logits:
        # A processor may force tokens with a logit of +inf. They then share all the probability.
        forced = logits.isposinf()
        logits = torch.where(forced.any(dim=-1, keepdim=True), forced.log(), logits)
        logits = logits.double() / self.temperature
        for cut in self.filters:
            logits = cut(None, logits)
        return logits.softmax(dim=-1)

    def ends(self, model: Loaded, history: History) -> bool:
        """Whether the last token completes a stop string, which may begin in the prompt."""
        ids = real_ids(history)[-4 - max(len(string.encode()) for string in self.stop_strings) :]
        text = model.text.decode(ids)
        old = len(commonprefix([text, model.text.decode(ids[:-1])]))
        return any(string in text[max(old - len(string) + 1, 0) :] for string in self.stop_strings)


def _filter(name: str, value: float) -> Processor | None:
    """None for the values that turn a filter off in transformers."""
    if name == "top_k":
        count = integer(name, value, least=0)
        return transformers.TopKLogitsWarper(count) if count else None
    if (share := number(name, value, least=0)) > 1:
        raise BridgelensError(f"{name} must lie between 0 and 1, not {value!r}.")
    if name == "top_p":
        return transformers.TopPLogitsWarper(share) if share < 1 else None
    return transformers.MinPLogitsWarper(share) if share else None


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
