"""Temporary changes to a model or to torch, which are undone even if Ctrl-C interrupts a call.

A `with` block cannot promise that: an interrupt can fall between a change and the start of its
block, or in the middle of the clean-up. Here the step that undoes a change is noted before the
change is made, and does no harm if it runs twice. Each change lasts until the nearest enclosing
function that is decorated with `restoring` ends.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_UNDO_STEPS: ContextVar[Any] = ContextVar("undo steps", default=None)
_LOCK: Any = threading.RLock()


def restoring(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        steps: list[Callable[[], object]] = [partial(_UNDO_STEPS.set, _UNDO_STEPS.get())]
        try:
            try:
                _UNDO_STEPS.set(steps)
                return function(*args, **kwargs)
            finally:
                _undo(steps)
        finally:
            _undo(steps)  # This finishes the work if the first attempt was interrupted.

    return call


def _undo(steps: list[Callable[[], object]]) -> None:
    while steps:
        steps[-1]()
        steps.pop()


def on_exit(step: Callable[..., object], *arguments: object) -> None:
    _UNDO_STEPS.get().append(partial(step, *arguments))


def set_item(mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
    if key in mapping:
        on_exit(mapping.__setitem__, key, mapping[key])
    else:
        on_exit(mapping.pop, key, None)
    mapping[key] = value


def set_attribute(owner: object, name: str, value: object) -> None:
    on_exit(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def set_grad_enabled(enabled: bool) -> None:
    on_exit(torch.set_grad_enabled, torch.is_grad_enabled())
    torch.set_grad_enabled(enabled)


def switch_mode(mode: TorchFunctionMode, on: bool) -> None:
    """Enters or leaves a torch function mode."""

    def switch(on: bool) -> None:
        if on != (_get_current_function_mode() is mode):
            mode.__enter__() if on else mode.__exit__(None, None, None)

    on_exit(switch, _get_current_function_mode() is mode)
    switch(on)


def add_hook(
    module: nn.Module,
    hook: Callable[..., Any],
    *,
    before: bool = False,
    with_kwargs: bool = False,
    first: bool = False,
) -> None:
    """Adds a forward hook. torch's own call gives no way to remove one until it has returned."""
    table, key = "_forward_pre_hooks" if before else "_forward_hooks", object()
    if with_kwargs:
        set_item(vars(module)[f"{table}_with_kwargs"], key, True)
    set_item(hooks := vars(module)[table], key, hook)
    if first:
        hooks.move_to_end(key, last=False)


def lock_models() -> None:
    """Makes calls on other threads wait, since they may hook the same model."""
    if not _LOCK._is_owned():
        on_exit(lambda: _LOCK._is_owned() and _LOCK.release())
        _LOCK.acquire()
