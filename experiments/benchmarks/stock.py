"""The memory link on stock transformers: both caches joined, under a 4D mask."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from bridgelens import BridgelensError
from bridgelens.models.context_window import window_settings

_LONGEST = 1024


@dataclass(frozen=True)
class Copy:
    """One copy of the model, for a batch of rows. Each method returns a new one."""

    model: Any
    layers: Sequence[tuple[Tensor, Tensor]]
    bias: Float[Tensor, "rows key"]
    """0 on its own keys, the log weight on a partner's, and minus infinity on padding."""
    position: Int[Tensor, " rows"]
    logits: Float[Tensor, "rows vocab"]

    @classmethod
    def empty(cls, model: Any, rows: int) -> Copy:
        windows = window_settings(model.config.get_text_config()).values()
        if any(size and size < _LONGEST for size in windows):
            raise BridgelensError(
                "The stock peers do not apply sliding windows, and this model's is shorter than "
                "the benchmark's texts. Use another model."
            )
        nothing = torch.zeros(rows, 0, device=model.device)
        return cls(model, (), nothing, nothing.sum(1).long(), nothing)

    def linked(self, partner: Copy, weight: float) -> Copy:
        layers = [
            (torch.cat([b[0], a[0]], 2), torch.cat([b[1], a[1]], 2))
            for b, a in zip(partner.layers, self.layers, strict=True)
        ]
        bias = torch.cat([partner.bias + math.log(weight), self.bias], 1)
        return replace(self, layers=layers, bias=bias)

    def cut(self, partner: Copy) -> Copy:
        start = partner.bias.shape[1]
        layers = [(k[:, :, start:], v[:, :, start:]) for k, v in self.layers]
        return replace(self, layers=layers, bias=self.bias[:, start:])

    def read(
        self, rows: Sequence[Sequence[int]], one_at_a_time: bool = False, copied: bool = False
    ) -> Copy:
        ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, padding_side="left")
        copy, cache = self, self._cache(copied or one_at_a_time)
        for part in ids.to(self.model.device).split(1 if one_at_a_time else ids.shape[1], 1):
            copy = copy._pass(part, cache)
        return copy

    def generate(
        self, count: int, stops: Collection[int], may_stop: bool = False
    ) -> tuple[Copy, Int[Tensor, "rows token"]]:
        """Greedy tokens, with -1 from a row's stop on."""
        copy, cache, tokens = self, self._cache(copied=False), []
        ends = torch.tensor(list(stops), dtype=torch.long, device=self.model.device)
        ended = torch.zeros_like(self.position, dtype=torch.bool)
        for _ in range(count):
            logits = copy.logits if may_stop else copy.logits.index_fill(1, ends, -math.inf)
            token = logits.argmax(-1)
            ended |= torch.isin(token, ends)
            if may_stop and ended.all():
                break
            tokens.append(token.where(~ended, -1))
            copy = copy._pass(tokens[-1][:, None], cache)
        return copy, torch.stack(tokens, 1) if tokens else self.position[:, None][:, :0]

    def _cache(self, copied: bool) -> DynamicCache:
        """A new cache copies what it is given. It need not, since a pass never writes in place."""
        if copied or not self.layers:
            return DynamicCache(self.layers or None)
        cache = DynamicCache([(k[:, :, :0], v[:, :, :0]) for k, v in self.layers])
        for layer, (keys, values) in zip(cache.layers, self.layers, strict=True):
            layer.keys, layer.values = keys, values
        return cache

    def _pass(self, ids: Int[Tensor, "rows token"], cache: Any) -> Copy:
        real, held = ids >= 0, self.bias.shape[1]
        bias = torch.cat([self.bias, real.float().log()], 1)
        later = torch.full((ids.shape[1], bias.shape[1]), -math.inf, device=ids.device)
        mask = bias[:, None, None] + later.triu(held + 1)
        logits = self.model(
            ids.clamp(min=0),
            past_key_values=cache,
            position_ids=(self.position[:, None] + real.cumsum(1) - 1).clamp(min=0),
            attention_mask=mask.clamp(min=-1e30).to(self.model.dtype),
            logits_to_keep=1,
        ).logits[:, -1]
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        return Copy(self.model, layers, bias, self.position + real.sum(1), logits.float())
