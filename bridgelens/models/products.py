"""Matrix products that go around the slow paths of MKL and oneDNN on AMD processors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import psutil
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..utils.devices import mkl_on_amd, needs_gradient, wide_product
from .backend import RUNNING
from .precision import is_widening
from .restoring import on_exit, restoring

_FEW_TOKENS, _SMALL_WEIGHT = 192, 2**16
_FEWEST_SCORES, _MOST_SCORES = 2**16, 2**19
"""How many of one head's scores repay a call to oneDNN, and how many stay in the CPU's cache."""
_PACK_AFTER, _PACKED_BYTES = 8, 2**30
"""After how many decoding steps weights are packed, and the most memory that this may take."""


def linear_layers(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if type(part) in (nn.Linear, Conv1D)]


def _weight_of(layer: Any) -> Float[Tensor, "output width"]:
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def faster_products(layers: list[Any]) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Forward functions for these linear layers, which must be used for one call only."""
    packed = _PackedWeights()
    ways = {torch.float32: _float32_product, torch.bfloat16: _bfloat16_product}
    return {
        layer: partial(packed.product, ways[weight.dtype], layer)
        for layer in (layers if mkl_on_amd() else ())
        if type(weight := layer.weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype in ways
        and weight.numel() >= _SMALL_WEIGHT
    }


class _PackedWeights:
    """Copies of weights in oneDNN's own layout, into which it otherwise sorts them at every use.

    They are made once a call has decoded several rows for long enough to repay them, and they end
    with the call. So a change to a weight between two calls cannot be missed.
    """

    def __init__(self) -> None:
        self._steps: Counter[nn.Module] = Counter()
        self._copies: dict[nn.Module, tuple[Tensor, Tensor | None]] = {}

    @cached_property
    def _room(self) -> int:
        return min(_PACKED_BYTES, psutil.virtual_memory().available // 4)

    def product(self, usual: Callable[[Any, Tensor], Tensor], layer: Any, x: Tensor) -> Tensor:
        running, tokens = RUNNING.get(), x.numel() // x.shape[-1]
        is_decoding = tokens > 1 and running and running.callbacks.is_decoding
        if not is_decoding or torch.is_grad_enabled() or (wide := wide_product()) is None:
            return usual(layer, x)
        if (packed := self._copies.get(layer)) is not None:
            return wide(x.float() if is_widening() else x, *packed, "none", [], "")
        self._steps[layer] += 1
        if self._steps[layer] == _PACK_AFTER:
            self._pack(layer, tokens)
        return usual(layer, x)

    def _pack(self, layer: Any, tokens: int) -> None:
        """The unembedding's copy is in float32, as the logits must be."""
        weight = _weight_of(layer)
        dtype = torch.float32 if is_widening() else weight.dtype
        if (size := weight.numel() * dtype.itemsize) <= self._room:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), tokens)
            self._copies[layer] = packed, None if layer.bias is None else layer.bias.to(dtype)
            self._room -= size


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
    weight, bias = _weight_of(layer), layer.bias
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
