"""Runs a model's layers and attention faster, chiefly on a CPU, with the same results."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from ..utils.devices import mkl_on_amd, needs_gradient, wide_product
from .backend import RUNNING
from .restoring import on_exit, restoring, set_item

Forward = Callable[[Tensor], Tensor]

_FEW_TOKENS, _SMALL_WEIGHT, _CHUNK = 192, 2**16, 768
_FEWEST_SCORES, _MOST_SCORES = 2**16, 2**19
"""How many of one head's scores repay a call to oneDNN, and how many stay in the CPU's cache."""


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


def linear_layers(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if type(part) in (nn.Linear, Conv1D)]


def faster_products(layers: list[Any]) -> dict[nn.Module, Forward]:
    """Products that go around the slow paths of MKL and oneDNN on AMD processors."""
    ways = {torch.float32: _float32_product, torch.bfloat16: _bfloat16_product}
    return {
        layer: partial(ways[weight.dtype], layer)
        for layer in (layers if mkl_on_amd() else ())
        if type(weight := layer.weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype in ways
        and weight.numel() >= _SMALL_WEIGHT
    }


def _bfloat16_product(layer: Any, x: Tensor) -> Tensor:
    is_one_token = type(layer) is nn.Linear and x.numel() == x.shape[-1]
    return _without_onednn(layer, x) if is_one_token else type(layer).forward(layer, x)


@restoring
def _without_onednn(layer: nn.Linear, x: Tensor) -> Tensor:
    """For a single token in bfloat16, torch's own kernel is twice as fast."""
    on_exit(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
    torch._C._set_mkldnn_enabled(False)
    return nn.Linear.forward(layer, x)


class _FrozenProduct(torch.autograd.Function):
    """oneDNN's linear layer, with a gradient for its input alone."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Autograd would not let the model change a view in place.
        return wide_product()(x, weight, bias, "none", [], "").detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), (weight,) = gradients, ctx.saved_tensors
        if needs_gradient(gradient):
            return gradient @ weight, None, None
        return wide_product()(gradient, weight.T, None, "none", [], ""), None, None


def _float32_product(layer: Any, x: Tensor) -> Tensor:
    """MKL uses no AVX-512 on an AMD processor, and oneDNN does.

    For few tokens MKL hardly uses a second thread either, unless it is given the weight as a batch
    of thin slices.
    """
    if needs_gradient(layer.weight, layer.bias):
        return type(layer).forward(layer, x)
    weight, bias = layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias
    (outputs, width), threads = weight.shape, torch.get_num_threads()
    tokens = x.numel() // width
    if tokens and (wide := wide_product()) is not None:
        if needs_gradient(x):
            return _FrozenProduct.apply(x, weight, bias)
        return wide(x, weight, bias, "none", [], "")
    height = math.gcd(outputs, 16 if tokens <= 12 else 64)
    is_sliceable = weight.is_contiguous() and height >= 16 and 1 < threads <= 2 * outputs // height
    if not (is_sliceable and 0 < tokens <= _FEW_TOKENS) or needs_gradient(x):
        return type(layer).forward(layer, x)
    slices = weight.view(-1, height, width).mT
    y = torch.bmm(x.reshape(1, -1, width).expand(len(slices), -1, -1), slices)
    y = y.transpose(0, 1).reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def suits_onednn(
    q: Float[Tensor, "rows head query d"], bias: Float[Tensor, "rows heads queries key"]
) -> bool:
    """Whether `attend_with_onednn` can take this attention, and is faster than the flash kernel."""
    is_large = q.shape[2] * bias.shape[3] >= _FEWEST_SCORES and bias.shape[1:3] == (1, 1)
    return is_large and q.dtype == torch.float32 and mkl_on_amd() and wide_product() is not None


def attend_with_onednn(
    q: Float[Tensor, "rows head query d"],
    keys: Float[Tensor, "rows head key d"],
    values: Float[Tensor, "rows head key d"],
    bias: Float[Tensor, "rows key"],
) -> tuple[Float[Tensor, "rows head query d"], Float[Tensor, "rows head query"]]:
    """Returns the output of attention for scaled queries, and the log-sum-exp of their scores.

    The flash kernel multiplies with MKL. oneDNN has no batched product, so each head's keys and
    values act as two linear layers.
    """
    linear, step = wide_product(), max(64, _MOST_SCORES // keys.shape[2])
    z, mass = q.new_empty(q.shape), q.new_empty(q.shape[:-1])
    for row, head in np.ndindex(q.shape[:2]):
        for start in range(0, q.shape[2], step):
            some = row, head, slice(start, start + step)
            scores = linear(q[some], keys[row, head], bias[row], "none", [], "")
            pattern = scores.softmax(dim=-1)
            z[some] = linear(pattern, values[row, head].T, None, "none", [], "")
            mass[some] = scores.amax(dim=-1) - pattern.amax(dim=-1).log()
    return z, mass
