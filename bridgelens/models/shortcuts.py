"""Faster ways to run a model's token-wise modules, with the same results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .driver import RUNNING

Forward = Callable[[Tensor], Tensor]

_FEW_TOKENS, _SMALL_WEIGHT, _CHUNK = 256, 2**16, 768


@contextmanager
def replaced(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Swaps in these forward functions, except where someone else has swapped in their own."""
    free = [module for module in forwards if "forward" not in vars(module)]
    try:
        for module in free:
            vars(module)["forward"] = forwards[module]
        yield
    finally:
        for module in free:
            vars(module).pop("forward", None)


def lean_mlp(mlp: nn.Module, last: bool) -> Forward:
    """In the last layer, only the tokens that are read need an MLP.

    On a CPU, many tokens go in chunks, so that their wide activations reuse the same memory.
    """

    def chunked(x: Tensor) -> Tensor:
        count = math.ceil(len(x) / _CHUNK) if x.is_cpu else 1
        parts = [type(mlp).forward(mlp, part[None])[0] for part in x.chunk(max(count, 1))]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def forward(x: Tensor) -> Tensor:
        running, tokens = RUNNING.get(), x.flatten(0, -2)
        if last and running and running.tap.reads_only and len(running.tap.reads) < len(tokens):
            reads, y = running.tap.reads.to(x.device), torch.zeros_like(tokens)
            if len(reads):
                y[reads] = chunked(tokens[reads])
            return y.view(x.shape)
        return type(mlp).forward(mlp, x) if len(tokens) <= _CHUNK else chunked(tokens).view(x.shape)

    return forward


def linear_layers(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if type(part) in (nn.Linear, Conv1D)]


def faster_products(layers: list[Any]) -> dict[nn.Module, Forward]:
    """Float32 products that go around MKL's slow paths on AMD processors.

    MKL uses no AVX-512 there, and oneDNN, which does, ran up to 3 times as fast. For few tokens MKL
    hardly uses a second thread either: given one slice of the weight for each thread, as a batch,
    it ran 1.1 to 2 times as fast on two cores.
    """
    return {
        layer: _faster(layer)
        for layer in (layers if _mkl_on_amd() else ())
        if type(layer.weight) is nn.Parameter
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _SMALL_WEIGHT
    }


def _mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


@cache
def _wide_product() -> Any:
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None) if is_wide else None


def _faster(layer: Any) -> Forward:
    weight, bias = layer.weight.detach(), layer.bias
    weight = weight.T if type(layer) is Conv1D else weight
    (outputs, width), threads = weight.shape, torch.get_num_threads()
    parts, wide = math.gcd(threads, outputs), _wide_product()
    can_slice = weight.is_contiguous() and parts >= max(2, threads / 2)

    def forward(x: Tensor) -> Tensor:
        tokens = x.numel() // width
        if wide is not None and tokens:
            return wide(x, weight, bias, "none", [], "")
        if not (can_slice and 0 < tokens <= _FEW_TOKENS):
            return type(layer).forward(layer, x)
        slices = weight.unflatten(0, (parts, -1)).mT
        y = torch.bmm(x.reshape(1, -1, width).expand(parts, -1, -1), slices)
        y = y.transpose(0, 1).reshape(*x.shape[:-1], -1)
        return y if bias is None else y + bias

    return forward
