"""Runs a model's own forward pass, while callbacks edit its sites and compute its attention."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ..errors import BridgelensError
from ..utils.devices import with_gradient_of
from .precision import Float32Products
from .restoring import (
    add_hook,
    lock_models,
    on_exit,
    restoring,
    set_attribute,
    set_grad_enabled,
    set_item,
    switch_mode,
)
from .sites import Sites, site_name

Tokens = Float[Tensor, "token ..."]


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into attention weights."""

    scale: float
    softcap: float | None = None
    sinks: Float[Tensor, " head"] | None = None


class Callbacks(ABC):
    """One forward pass as the engine sees it. Every tensor has its tokens along the first axis."""

    ids: Int[Tensor, "batch length"]
    positions: Int[Tensor, "batch length"]
    joining: int = 0
    """How many more tokens join the pass after its first layer."""
    origins: Int[Tensor, " token"] | None = None
    """Which of `ids` each token copies, once some have joined.

    Tokens join at a block's output, where `site` then returns more than it was given. Such a pass
    gives its `ids` as a batch of single tokens.
    """
    reads: Int[Tensor, " read"]
    """The tokens to unembed."""
    reads_only: bool = False
    """Whether the last layer's output matters at no other token."""
    demanded: Sequence[str] = ()
    """The sites to install for this pass, of those that are installed on demand."""
    grad: bool = False

    @abstractmethod
    def site(self, name: str, x: Tokens) -> Tokens:
        """The activation to go on with: `x` itself if nothing changes it."""

    @abstractmethod
    def attend(
        self, layer: int, q: Tokens, k: Tokens, v: Tokens, scoring: Scoring, window: int | None
    ) -> Tokens:
        """Each head's output, from rotated queries and keys, and values."""


@dataclass
class Running:
    """What the hooks share during one pass."""

    backend: Backend
    callbacks: Any
    resid_pre: Tensor | None = None
    attended: int = 0

    def count_layer(self) -> None:
        self.attended += 1
        self.backend.tokens_read += (
            self.callbacks.ids.numel() + self.callbacks.joining
        ) / self.backend.sites.layers


RUNNING: ContextVar[Running | None] = ContextVar("bridgelens", default=None)


class Backend(ABC):
    """Hooks a model for the length of a call, and leaves it as it was found."""

    module: nn.Module
    """The transformers model."""
    sites: Sites
    windows: list[int | None]
    """Each layer's sliding window, which the self-check learns."""
    plain: bool = True
    """Whether code that is not ours watches the model, and so needs a plain batch of rows."""

    def __init__(self) -> None:
        self._attached = False
        self.user_hooks: list[int] = []
        """The keys of the user's hooks on the model, as of the latest call."""
        self.tokens_read = 0.0
        """Rises layer by layer, so that progress shows within a long pass."""

    @abstractmethod
    def _install(self) -> None:
        """Adds the hooks."""

    @abstractmethod
    def _demand(self, site: str) -> None:
        """Adds the hooks of a site that is installed on demand."""

    @abstractmethod
    def reference(
        self, ids: Int[Tensor, "rows position"], **inputs: Tensor
    ) -> Float[Tensor, "rows position vocab"]:
        """Logits by the model's own attention."""

    def _arguments(self, callbacks: Callbacks) -> dict[str, Any]:
        return {"use_cache": False}

    def attach(self) -> None:
        """Hooks the model until the caller, which must be `restoring`, ends."""
        lock_models()
        if not self._attached:
            evaluate(self.module)
            set_attribute(self, "_attached", True)
            # cuDNN's attention makes a new plan for each shape, and our shapes seldom repeat.
            on_exit(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
            self.user_hooks = [key for _, key in user_hooks(self.module)]
            self._install()

    @restoring
    def run(self, callbacks: Callbacks) -> Float[Tensor, "read vocab"]:
        self.attach()
        on_exit(RUNNING.set, RUNNING.get())
        RUNNING.set(running := Running(self, callbacks))
        set_grad_enabled(callbacks.grad)
        if callbacks.grad:
            _freeze_unless_chosen(self.module)
        for site in callbacks.demanded:
            self._demand(site)
        ids, positions = callbacks.ids, callbacks.positions
        output = self.module(input_ids=ids, position_ids=positions, **self._arguments(callbacks))
        if running.attended != self.sites.layers:
            raise BridgelensError(
                f"only {running.attended} of its {self.sites.layers} layers use transformers' "
                "attention interface, so their memory cannot be linked"
            )
        return output.logits[0].float()

    def _hook(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn(running, ...)` as a torch hook that acts in this backend's passes only."""

        def hook(module: nn.Module, *arguments: Any) -> Any:
            running = RUNNING.get()
            return fn(running, *arguments) if running and running.backend is self else None

        return hook

    def _on_output(
        self, module: nn.Module, fn: Callable[[Running, Tensor], Tensor], prepend: bool = False
    ) -> None:
        def replace(running: Running, args: object, output: Any) -> Any:
            if isinstance(output, tuple):
                return (fn(running, output[0]), *output[1:])
            return fn(running, output)

        add_hook(module, self._hook(replace), first=prepend)

    def _site_hook(self, name: str) -> Callable[[Running, Tensor], Tensor]:
        """Passes a `[batch, length, ...]` tensor through the callbacks as the site `name`."""
        shape = self.sites.shape(name)
        size = math.prod(shape)

        def hook(running: Running, x: Tensor) -> Tensor:
            if x.shape[-1] != size and x.shape[-len(shape) :] != shape:
                raise BridgelensError(
                    f"its {name} would be {list(shape)} for each token, but the tensor there is "
                    f"{list(x.shape)}"
                )
            flat = x.reshape(-1, *shape)
            edited = running.callbacks.site(name, flat)
            return x if edited is flat else edited.reshape(-1, *x.shape[1:])

        return hook

    def _resid_pre_hook(self, layer: int) -> Callable[[Running, Tensor], Tensor]:
        hook = self._site_hook(site_name("resid_pre", layer))

        def resid_pre(running: Running, x: Tensor) -> Tensor:
            running.resid_pre = hook(running, x)
            return running.resid_pre

        return resid_pre

    def _resid_mid_hook(self, layer: int) -> Callable[[Running, Tensor], Tensor]:
        """No module puts out the middle residual, so its edits are made in attention's output."""
        hook = self._site_hook(site_name("resid_mid", layer))

        def resid_mid(running: Running, attn_out: Tensor) -> Tensor:
            assert running.resid_pre is not None
            before = running.resid_pre.to(attn_out.device)
            mid = before + attn_out
            edited = hook(running, mid)
            if edited is mid:
                return attn_out
            # Subtracting would round the entries that the edit left alone, so they keep their
            # values. Their gradient must still go through the edit.
            moved = edited - before
            return with_gradient_of(moved, attn_out.where(edited == mid, moved))

        return resid_mid


def only_reads(
    running: Running, x: Float[Tensor, "batch length width"]
) -> Float[Tensor, "1 read width"]:
    """Narrows the unembedding's input to the tokens that are read, and widens its output."""
    if x.itemsize < 4:
        switch_mode(Float32Products(), on=True)
    return x.flatten(0, 1)[None, running.callbacks.reads.to(x.device)]


def evaluate(model: nn.Module) -> None:
    """Turns off gradients, dropout and compiled code (it skips hooks) until the caller ends."""
    set_grad_enabled(False)
    if compiler := sys.modules.get("torch._dynamo.eval_frame"):
        set_attribute(compiler, "_stance", compiler.DynamoStance("force_eager"))
    for module in model.modules():
        if module.training:
            set_item(vars(module), "training", False)


def _freeze_unless_chosen(model: nn.Module) -> None:
    """Every weight of a new model requires gradients, so that is no request for them."""
    weights = list(model.parameters())
    if all(weight.requires_grad for weight in weights):
        for weight in weights:
            set_attribute(weight, "requires_grad", False)


def user_hooks(model: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """Where each forward or backward hook lies that no model library or backend put there."""
    libraries = ("transformers.", "transformer_lens.model_bridge.", __name__)
    return [
        (hooks, key)
        for module in model.modules()
        for hooks in hook_tables(module)
        for key, hook in hooks.items()
        if not (getattr(hook, "__module__", None) or "").startswith(libraries)
    ]


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def silence_user_hooks(model: nn.Module) -> None:
    """The user's hooks should neither see nor upset a self-check. This lasts until it ends."""
    for hooks, key in user_hooks(model):
        set_item(hooks, key, lambda *arguments: None)
