"""Which dtype a model runs in, and float32 logits whichever it is."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ..errors import BridgelensError
from ..utils.devices import cpu_features, mkl_on_amd, needs_gradient, wide_product, with_gradient_of
from .files import optional_file

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_STORED = {"F64": torch.float32, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_CPU_SLICE, _DEVICE_SLICE = 2**21, 2**26
"""How many weights of the unembedding are widened at a time."""


def named_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise BridgelensError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES[name]


def default_dtype(stored: torch.dtype, device: str) -> torch.dtype:
    """The stored dtype where the device is fast in it. Otherwise float32, which holds any other."""
    if device.startswith("cuda") or (device == "auto" and torch.cuda.is_available()):
        fast = stored != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = cpu_features()
        fast = device != "mps" and stored == torch.bfloat16
        fast = fast and any(features.get(name) for name in ("amx_bf16", "avx512_bf16"))
    return stored if fast else torch.float32


def stored_dtype(name: str, revision: str | None, **_: object) -> torch.dtype:
    """The dtype of most of a checkpoint's weights. Its config may be silent about it, or wrong."""
    files = [optional_file(name, SAFE_WEIGHTS_NAME, revision)]
    if files == [None] and (index := optional_file(name, SAFE_WEIGHTS_INDEX_NAME, revision)):
        shards = json.loads(Path(index).read_bytes())["weight_map"].values()
        files = [cached_file(name, shard, revision=revision) for shard in set(shards)]
    counts: Counter[torch.dtype] = Counter()
    for file in filter(None, files):
        with safe_open(file, "pt") as weights:
            for weight in map(weights.get_slice, weights.keys()):
                if weight.get_dtype() in _STORED:
                    counts[_STORED[weight.get_dtype()]] += math.prod(weight.get_shape())
    return max(counts, key=counts.__getitem__, default=torch.float32)


class Float32Products(TorchFunctionMode):
    """Gives linear layers a float32 output, whatever wraps them or fetches their weights.

    In bfloat16, a logit near 100 would be rounded to the nearest half.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (_linear if func is functional.linear else func)(*args, **kwargs or {})


def is_widening() -> bool:
    """Whether linear layers must now give a float32 output."""
    return isinstance(_get_current_function_mode(), Float32Products)


def _linear(
    input: Float[Tensor, "... width"],
    weight: Float[Tensor, "vocab width"],
    bias: Float[Tensor, " vocab"] | None = None,
) -> Float[Tensor, "... vocab"]:
    is_packed = hasattr(weight, "__tensor_flatten__")  # A quantised or sharded weight.
    if is_packed or weight.dtype not in (torch.bfloat16, torch.float16):
        return functional.linear(input, weight, bias)
    with torch.no_grad():
        logits = _product(input.flatten(0, -2), weight).view(*input.shape[:-1], len(weight))
        logits = logits if bias is None else logits + bias
    if needs_gradient(input, weight, bias):
        return with_gradient_of(functional.linear(input, weight, bias).float(), logits)
    return logits


def _product(
    x: Float[Tensor, "token width"], weight: Float[Tensor, "vocab width"]
) -> Float[Tensor, "token vocab"]:
    if len(x) and _widens_itself(weight.device, weight.dtype):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    x = x.float()
    rows = min(len(weight), (_CPU_SLICE if weight.is_cpu else _DEVICE_SLICE) // x.shape[1])
    buffer, y = x.new_empty(rows, x.shape[1]), x.new_empty(len(x), len(weight))
    wide = wide_product() if weight.is_cpu and mkl_on_amd() else None
    for part, out in zip(weight.split(rows), y.split(rows, 1), strict=True) if len(x) else ():
        widened = buffer[: len(part)].copy_(part)
        # oneDNN rearranges its second argument in every call, so that should be the small one.
        out.copy_((wide(widened, x, None, "none", [], "") if wide else widened @ x.T).T)
    return y


@cache
def _widens_itself(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has a 16-bit product with a float32 result, as CUDA has."""
    x = torch.ones(8, 8, dtype=dtype, device=device)
    try:
        torch.mm(x, x, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True
