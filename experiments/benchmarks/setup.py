"""The model and sizes that the benchmarks share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

import bridgelens as bl
from bridgelens.loading import resolve_device

from . import standin
from .stock import Copy

MODEL, RANDOM = "HuggingFaceTB/SmolLM2-135M-Instruct", "random-qwen3-4b"
GPT2 = "openai-community/gpt2"
MEMORY, WEIGHT = 350, 2.0
LINK = bl.Graph(bl.Splice("B", "A", weight=WEIGHT))


@dataclass(frozen=True)
class Setup:
    name: str
    dtype: str
    device: str
    rows: int
    repeats: int

    @cached_property
    def model(self) -> bl.Model:
        if self.name != RANDOM:
            return bl.load(self.name, dtype=self.dtype, device=self.device)
        return standin.model(
            self.dtype, resolve_device(None if self.device == "auto" else self.device)
        )

    @property
    def stock(self) -> Any:
        """The same weights, as the transformers model that the peers run."""
        return self.model.module

    def on_gpt2(self, *texts: str) -> Setup:
        """With the random model, GPT-2 is random too. Each word of `texts` is then one token."""
        name = standin.folder("gpt2", *texts).name if self.name == RANDOM else GPT2
        return replace(self, name=name)

    def on_disk(self) -> Setup:
        """With a model that another process can load, from any folder. A random one is small."""
        if Path(self.name).is_dir():
            return replace(self, name=str(Path(self.name).resolve()))
        return replace(self, name=standin.folder("llama").name) if self.name == RANDOM else self

    @torch.no_grad()
    def memories(self) -> tuple[bl.Context, Copy, Copy]:
        """A and B, unlinked: in bridgelens, and each on the stock model."""
        own, other = self.ids(2, self.rows, MEMORY).tolist()
        ctx, empty = bl.Context(self.model), Copy.empty(self.stock, self.rows)
        ctx.feed({"A": own, "B": other})
        return ctx, empty.read(own), empty.read(other)

    def ids(self, *shape: int) -> Int[Tensor, " *shape"]:
        """Random tokens, the same for the same shape."""
        most = min(self.stock.config.vocab_size, 20_000)
        return torch.randint(100, most, shape, generator=torch.Generator().manual_seed(len(shape)))
