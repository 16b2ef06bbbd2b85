"""Runs a model's own forward pass, while callbacks edit its sites and compute its attention."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ..errors import BridgelensError
from .module_map import all_modules
from .precision import Float32Products
from .recurrent import RecurrentMixer
from .restoring import (
    lock_models,
    on_exit,
    restoring,
    set_attribute,
    set_grad_enabled,
    set_item,
    switch_mode,
)
from .sites import Sites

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
    sites: frozenset[str] = frozenset()
    """The sites to hook in this pass. A backend may call `site` at others too."""
    demanded: Sequence[str] = ()
    """Those of them that are on demand."""
    depth: int | None = None
    """If given, the pass ends after so many layers, and has no logits."""
    grad: bool = False
    is_decoding: bool = False
    """Whether each row has one new token, and no hook of the user's watches the pass."""
    is_step: bool = False
    """Whether `attend` takes `[rows, head, 1, d]`, and gives `[rows, 1, head, d]`."""

    @abstractmethod
    def site(self, name: str, x: Tokens, phase: str = "") -> Tokens:
        """The activation to go on with: `x` itself if nothing changes it.

        A backend can split a site's work in two, with the phases "edit" and "keep".
        """

    def recur(self, layer: int, x: Tokens, mixer: RecurrentMixer) -> Tokens:
        """The output of a recurrent mixer, from its input."""
        raise NotImplementedError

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
    seen: dict[object, Tensor] = field(default_factory=dict)
    """Tensors that a later site needs."""
    mixed: int = 0

    def count_layer(self) -> None:
        self.mixed += 1
        tokens = self.callbacks.ids.numel() + self.callbacks.joining
        self.backend.tokens_read += tokens / self.backend.mixer_count


class Finished(Exception):
    """Ends a pass once it has reached its depth."""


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
    recomputes: bool = False
    """Whether the model mixes tokens itself, so that each pass must give it the whole text."""
    mixers: Mapping[int, RecurrentMixer] = {}
    after_embed: Callable[[Tensor], Tensor] = staticmethod(lambda x: x)
    rereads_ids: bool = False

    def __init__(self) -> None:
        self._attached = False
        self.user_hooks: list[int] = []
        """The keys of the user's hooks on the model, as of the latest call."""
        self.tokens_read = 0.0
        """Rises layer by layer, so that progress shows within a long pass."""

    @cached_property
    def mixer_count(self) -> int:
        return len(self.sites.attending) + len(self.mixers)

    @abstractmethod
    def _install(self) -> None:
        """Makes the changes that last for a call."""

    @abstractmethod
    def _prepare(self, callbacks: Callbacks) -> None:
        """Adds the hooks that last for one pass."""

    @abstractmethod
    def reference(
        self, ids: Int[Tensor, "rows position"], **inputs: Any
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
        self._prepare(callbacks)
        ids, arguments = callbacks.ids, self._arguments(callbacks)
        if self.recomputes:
            self.tokens_read += ids.numel()
        else:
            arguments["position_ids"] = callbacks.positions
        try:
            output = self.module(input_ids=ids, **arguments)
        except Finished:
            return torch.empty(0, 0, device=ids.device)
        if running.mixed != self.mixer_count:
            raise BridgelensError(
                f"its {self.mixer_count} token mixers made {running.mixed} calls in one pass"
            )
        return output.logits.flatten(0, 1).float()

    def _hook(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn(running, ...)` as a torch hook that acts in this backend's passes only."""

        def hook(module: nn.Module, *arguments: Any) -> Any:
            running = RUNNING.get()
            return fn(running, *arguments) if running and running.backend is self else None

        return hook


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
    for module in all_modules(model):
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
        for module in all_modules(model)
        for hooks in hook_tables(module)
        if hooks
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
