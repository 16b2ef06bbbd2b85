"""Runs a model's MLPs and norms faster, chiefly on a CPU, with the same results."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from .backend import RUNNING
from .restoring import set_item

Forward = Callable[[Tensor], Tensor]

_CHUNK = 768


def replace_forwards(forwards: Mapping[nn.Module, Forward]) -> None:
    """Swaps in these forward functions, except where someone else has swapped in their own."""
    for module, forward in forwards.items():
        if "forward" not in vars(module):
            set_item(vars(module), "forward", forward)


def _in_chunks(forward: Forward, x: Tensor) -> Tensor:
    """On a CPU, many tokens go in chunks, so that their temporary values reuse the same memory."""
    count = math.ceil(x.numel() / (_CHUNK * x.shape[-1]))
    if count <= 1 or not x.is_cpu:
        return forward(x)
    parts = [forward(part[None])[0] for part in x.flatten(0, -2).chunk(count)]
    return torch.cat(parts).view(x.shape)


def lean_mlp(mlp: nn.Module, last: bool) -> Forward:
    """In the last layer, only the tokens that are read need an MLP."""
    plain = partial(type(mlp).forward, mlp)

    def forward(x: Tensor) -> Tensor:
        running, is_few = RUNNING.get(), x.numel() <= _CHUNK * x.shape[-1]
        if (is_few and not last) or (
            running and any(".mlp." in s for s in running.callbacks.demanded)
        ):
            return plain(x)
        tokens = x.flatten(0, -2)
        callbacks = running.callbacks if running else None
        if last and callbacks and callbacks.reads_only and len(callbacks.reads) < len(tokens):
            reads, y = callbacks.reads.to(x.device), torch.zeros_like(tokens)
            if len(reads):
                y[reads] = _in_chunks(plain, tokens[reads][None])[0]
            return y.view(x.shape)
        return _in_chunks(plain, x)

    return forward


def fused_norms(model: nn.Module) -> dict[nn.Module, Forward]:
    """Most families copy Llama's norm, which issues eight operations where two will do."""

    def code(kind: Any) -> list[Any]:
        found = getattr(kind.forward, "__code__", None)
        return [getattr(found, part, None) for part in ("co_code", "co_names", "co_consts")]

    def forward(norm: Any, x: Tensor) -> Tensor:
        if x.dtype == torch.float64:  # The model's own code rounds this to float32.
            return type(norm).forward(norm, x)
        return norm.weight * torch.rms_norm(x, x.shape[-1:], None, norm.variance_epsilon)

    norms = (part for part in model.modules() if code(type(part)) == code(LlamaRMSNorm))
    return {norm: partial(_in_chunks, partial(forward, norm)) for norm in norms}
