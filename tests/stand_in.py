"""A pytest plugin that stands in for two GPUs, "standin:0" and "standin:1", on a CPU.

Their tensors hold CPU data, and refuse what CUDA refuses: mixing devices, a CPU generator, products
of integers, and `.numpy()`. Like Apple's MPS, they can also be made to refuse float64. They count
each operation, and each point at which the host would have to wait for a real device.

It cannot show what real kernels compute or how fast, nor take a branch on `device.type == "cuda"`.
A backend cannot be unregistered, so it needs a process of its own: `pytest -p stand_in`.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils import backend_registration

NAME = "standin"
aten = torch.ops.aten


@dataclass
class Log:
    waits: int = 0
    uploaded_bytes: int = 0
    operations: Counter = field(default_factory=Counter)


class _Settings:
    log = Log()
    is_like_mps = False


@contextmanager
def logged():
    _Settings.log = Log()
    try:
        yield _Settings.log
    finally:
        _Settings.log = Log()


@contextmanager
def like_mps():
    """No float64, and no 16-bit product with a float32 result."""
    _Settings.is_like_mps = True
    try:
        yield
    finally:
        _Settings.is_like_mps = False


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def around(held, device):
        if held.dtype == torch.float64 and _Settings.is_like_mps:
            raise TypeError("This device has no float64.")
        tensor = torch.Tensor._make_wrapper_subclass(
            DeviceTensor,
            held.shape,
            strides=held.stride(),
            storage_offset=held.storage_offset(),
            dtype=held.dtype,
            device=torch.device(NAME, device.index or 0),
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"held": copy.held})
        return memo.setdefault(id(self), copy)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"Can't convert a {self.device} tensor to numpy. Use .cpu() first.")
        return self.cpu().numpy(force=True)

    def new_tensor(self, values):
        return torch.tensor(values, dtype=self.dtype).to(self.device)

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def _set_data(self, new):
        torch.Tensor.data.__set__(self, new)
        self.held = new.held

    data = property(torch.Tensor.data.__get__, _set_data)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, given = kwargs or {}, []

        def unwrap(tensor):
            given.append(tensor)
            return getattr(tensor, "held", tensor)

        plain_args = _mapped(unwrap, args)
        plain_kwargs = {name: _mapped(unwrap, value) for name, value in kwargs.items()}
        device = _checked_device(op, args, kwargs, given)
        _count(op, args, kwargs)
        if kwargs.get("device"):
            device = kwargs["device"]
            if device.type == NAME:
                plain_kwargs["device"] = "cpu"
        result = _SPECIAL.get(op, op)(*plain_args, **plain_kwargs)

        # An operation in place gives back the tensor that it was given, perhaps in a new shape.
        edited = {id(getattr(x, "held", x)): x for x in given if op._schema.is_mutable}
        for x in edited.values():
            if isinstance(x, cls) and (x.shape, x.stride()) != (x.held.shape, x.held.stride()):
                x.data = cls.around(x.held, x.device)

        def wrap(tensor):
            if id(tensor) in edited:
                return edited[id(tensor)]
            return cls.around(tensor, device) if device.type == NAME else tensor

        return _mapped(wrap, result)


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    return value


_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ACROSS_DEVICES = {aten.copy_, aten._has_compatible_shallow_copy_type}
_TAKE_NUMBERS = {
    aten.masked_fill_,
    aten.fill_,
    aten.index_fill,
    aten.index_fill_,
    aten.floor_divide,
}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}


def _checked_device(op, args, kwargs, given):
    """Where the result belongs. Raises what CUDA would."""
    kind, device = op.overloadpacket, next(x.device for x in given if not x.is_cpu)
    if kind in _INDEXING:
        # Indices may always come from the host, and so may a single number to write.
        device, values = args[0].device, args[2:3]
        given = [at for at in args[1] if at is not None and not at.is_cpu]
        given += [x for x in values if x.ndim]
    elif torch.Tag.pointwise in op.tags or kind in _TAKE_NUMBERS:
        written = args[0] if op._schema.is_mutable else None
        given = [x for x in given if x.ndim or not x.is_cpu or x is written]
    if kind not in _ACROSS_DEVICES and (others := {x.device for x in given} - {device}):
        raise RuntimeError(f"{op} expected all tensors on {device}, and found {others.pop()}.")
    if kind in _PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{op} is not implemented for {args[0].dtype}.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} expected a generator on {device}, and found one on the CPU.")
    return device


_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _count(op, args, kwargs):
    log, kind = _Settings.log, op.overloadpacket
    log.operations[kind.__name__] += 1
    if kind in _INDEXING:
        log.waits += any(at is not None and (at.is_cpu or at.dtype == torch.bool) for at in args[1])
    elif kind is aten.copy_:
        is_upload = args[1].is_cpu
        log.uploaded_bytes += args[1].nbytes * is_upload
        log.waits += args[0].is_cpu or (is_upload and not any(args[2:]))
    elif kind is aten._to_copy:
        log.waits += kwargs.get("device") == torch.device("cpu")
    else:
        log.waits += not _READ_VALUES.isdisjoint(op.tags)


def _mm_with_dtype(left, right, dtype):
    if _Settings.is_like_mps:
        raise NotImplementedError("This device has no product with another dtype for its result.")
    return left.to(dtype) @ right.to(dtype)


_SPECIAL = {
    aten.mm.dtype: _mm_with_dtype,
    aten.histc.default: lambda x, *args, **kwargs: x.float().histc(*args, **kwargs).to(x.dtype),
}


class _Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        """Draws come from the CPU's generator, which has its own state."""


def _made_on_device(op):
    def make(*args, device, pin_memory=None, **kwargs):
        return DeviceTensor.around(op(*args, device="cpu", **kwargs), device)

    return make


def _copy_from(source, target, non_blocking=False):
    """What `torch.tensor(..., device=...)` ends in."""
    _count(aten.copy_.default, (target, source, non_blocking), {})
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def _backward_on_one_thread(*args, **kwargs):
    """`torch.inference_mode(False)` switches autograd's threads on again."""
    with torch.autograd.set_multithreading_enabled(False):
        return _BACKWARD(*args, **kwargs)


_BACKWARD = torch.autograd.backward
_KERNELS = torch.library.Library("aten", "IMPL")


def pytest_configure():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.accelerator.empty_cache = lambda: None
    torch.autograd.set_multithreading_enabled(False)  # These devices have no streams.
    torch.autograd.backward = _backward_on_one_thread
    # As on CUDA, moving a module must leave its parameters the same objects.
    torch.__future__.set_swap_module_params_on_conversion(True)
    _KERNELS.impl(aten._copy_from.default, _copy_from, "PrivateUse1")
    for op in (
        *(aten.empty.memory_format, aten.empty_strided.default, aten.linspace.default),
        *(aten.arange.default, aten.arange.start, aten.arange.start_step),
        *(aten.eye.default, aten.eye.m, aten.randperm.default),
    ):
        _KERNELS.impl(op, _made_on_device(op), "PrivateUse1")
