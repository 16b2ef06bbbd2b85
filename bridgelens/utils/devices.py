"""Indices and masks are made on the host. These take them to a device without waiting for it."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def send(given: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A plain `.to`, or indexing with an array, would first let a GPU finish all its work."""
    x = torch.as_tensor(given)
    if x.is_cpu and device.type == "cuda":
        x = x.pin_memory() if x.is_contiguous() else x.contiguous().pin_memory()
    return x.to(device, non_blocking=device.type not in ("cpu", "mps"))


def index(x: Tensor, *arrays: Int[np.ndarray, " entry"]) -> tuple[Tensor, ...]:
    """The arrays as an index into `x`."""
    return tuple(send(array, x.device) for array in arrays)


def take_at(x: Tensor, *arrays: Int[np.ndarray, " entry"]) -> Tensor:
    """`x[arrays]`, as a copy."""
    at = index(x, *arrays)
    return x.index_select(0, at[0]) if len(at) == 1 else x[at]


def take_along(x: Tensor, at: Int[np.ndarray, ...], dim: int) -> Tensor:
    """As `take_along_dim`, which is many times slower where it must broadcast the indices.

    If the indices would move nothing, it returns `x` itself.
    """
    size = at.shape[dim]
    if size == x.shape[dim] and (np.moveaxis(at, dim, -1) == np.arange(size)).all():
        return x
    shape = [*x.shape]
    shape[dim] = size
    return x.gather(dim, send(at, x.device).expand(shape))


def picker(at: Int[np.ndarray, " entry"], device: torch.device) -> Tensor | slice:
    """Indices that are ready for `pick_rows`. A run of neighbours needs no copy."""
    is_range = (np.diff(at) == 1).all()
    return slice(int(at[0]), int(at[-1]) + 1) if is_range else send(at, device)


def pick_rows(x: Tensor, which: Tensor | slice) -> Tensor:
    return x[which] if isinstance(which, slice) else x.index_select(0, which.to(x.device))


class Gather:
    """Picks entries of a first axis, and gives zeros for -1.

    Padding must not be a copy of another entry: a mask does not hide a NaN.
    """

    def __init__(self, at: Int[np.ndarray, " entry"], device: torch.device) -> None:
        blank = np.flatnonzero(at < 0)
        self._blank = send(blank, device) if len(blank) else None
        self._at = send(at.clip(min=0), device) if len(blank) else picker(at, device)

    def __call__(self, x: Tensor) -> Tensor:
        found = pick_rows(x, self._at)
        return found if self._blank is None else found.index_fill_(0, self._blank.to(x.device), 0)


@cache
def has_float64(device: torch.device) -> bool:
    """Apple's MPS has not."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether work on these must take a path that autograd can follow."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def with_gradient_of(rough: Tensor, exact: Tensor) -> Tensor:
    """The values of `exact`, with the gradient of `rough`, which equals it but for rounding."""
    return exact.detach() + (rough - rough.detach()) if needs_gradient(rough) else exact


def round_length(length: int, per_doubling: int = 8) -> int:
    """The next of a few lengths, so that the shapes of passes repeat.

    On a CPU, oneDNN compiles kernels for each new shape and keeps them, at about 2 MB a shape of
    pass. So batches of ever new shapes would take more and more memory.
    """
    return length + -length % 2 ** max(0, length.bit_length() - per_doubling.bit_length())


def release(*devices: torch.device) -> None:
    """Hand back the memory that allocators keep for later, on the host and on these devices."""
    for kind in {device.type for device in devices} & {"cuda", "mps"}:
        torch.get_device_module(kind).empty_cache()
    with suppress(AttributeError, OSError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def cpu_features() -> Mapping[str, Any]:
    """What torch knows of the CPU. Version 2.10 does not know its name."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    return {"cpu_name": "", "avx512_bf16": torch.cpu._is_avx512_bf16_supported()}


def mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in cpu_features()["cpu_name"]


def wide_product() -> Any:
    """oneDNN's linear layer, on a CPU with AVX-512, which MKL leaves unused if it is AMD's.

    It is None while a step is traced for torch.compile, which cannot compile that operation.
    """
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and not get_proxy_mode()
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None) if is_wide else None
