"""Faster ways to run a model's token-wise modules, with the same results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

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


def sliced_products(layers: list[nn.Linear]) -> dict[nn.Module, Forward]:
    """Faster products for few tokens, as in decoding, for those of `layers` that gain.

    On AMD processors MKL hardly uses a second thread for these. Given one slice of the weight for
    each thread, as a batch, it ran 1.1 to 2 times as fast for up to 96 tokens on two cores.
    """
    threads = torch.get_num_threads()
    return {
        layer: _sliced(layer, parts)
        for layer in (layers if _mkl_on_amd() else ())
        if type(layer.weight) is nn.Parameter
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _SMALL_WEIGHT
        and (parts := math.gcd(threads, layer.out_features)) >= max(2, threads / 2)
    }


def _mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def _sliced(layer: nn.Linear, parts: int) -> Forward:
    slices = layer.weight.detach().unflatten(0, (parts, -1)).mT
    width, bias = layer.in_features, layer.bias

    def forward(x: Tensor) -> Tensor:
        if not 0 < x.numel() <= _FEW_TOKENS * width:
            return nn.Linear.forward(layer, x)
        y = torch.bmm(x.reshape(1, -1, width).expand(parts, -1, -1), slices)
        y = y.transpose(0, 1).reshape(*x.shape[:-1], -1)
        return y if bias is None else y + bias

    return forward
