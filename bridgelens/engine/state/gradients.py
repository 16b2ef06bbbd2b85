"""Takes the gradients of recorded activations to the contexts that they belong to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor

Reader = Callable[[Tensor], bool]
"""Adds a gradient to a cache, and says whether that cache is still in use."""


class Origin:
    """Stands for the activations that one pass recorded at one site."""


class Gradients:
    """One context's gradients.

    Forks share the activations that were recorded before they parted, so torch's own `.grad` would
    add up all their backward passes. Here a backward pass counts for the contexts whose results it
    went through, and for those that they were forked from. Passes add up until a cache has taken
    the sum, and the next one then starts from zero.
    """

    def __init__(self, parent: Gradients | None = None) -> None:
        self.parent = parent
        self._sums: WeakKeyDictionary[Origin, Tensor] = WeakKeyDictionary()
        self._readers: WeakKeyDictionary[Origin, list[Reader]] = WeakKeyDictionary()
        self._shown: WeakSet[Origin] = WeakSet()
        """Those whose present sum a cache has."""
        self._outdated: list[ref[Tensor]] = []
        """Cached activations whose gradient the next backward pass replaces."""
        self._is_taken = False
        self._backward_pass = -1
        self._forks: WeakSet[Gradients] = WeakSet()
        """Those that the latest backward pass counts for."""

    def track_backward(self, result: Tensor) -> Tensor:
        """Makes any backward pass through a result count for this context."""
        if result.requires_grad:
            result.register_hook(lambda _: self._join())
        return result

    def follow(self, activations: Tensor) -> Origin:
        activations.register_hook(partial(self._receive, origin := Origin()))
        return origin

    def subscribe(self, cached: Tensor, readers: Sequence[tuple[Origin, Reader]]) -> None:
        """Gives a new cache the gradients so far, and perhaps those to come.

        A cache that finds new gradients was taken to read them, and keeps them. Any other was taken
        ahead of a backward pass, and follows the passes until a later cache is taken.
        """
        summed = {origin for origin, _ in readers if origin in self._sums}
        follows = all(origin in self._shown for origin in summed)
        if summed:
            self._is_taken = True
            self._shown |= summed
            self._outdated += [ref(cached)] if follows else []
            for origin, _ in readers:
                self._readers.pop(origin, None)
        for origin, reader in readers:
            if origin in summed:
                reader(self._sums[origin])
            if follows:
                self._readers.setdefault(origin, []).append(reader)

    def _join(self) -> None:
        now = torch._C._current_graph_task_id()
        fork, context = None, self
        while context:
            is_new = context._backward_pass != now
            if is_new:
                if context._is_taken:
                    context._sums.clear()
                    context._shown.clear()
                while context._outdated:
                    if (cached := context._outdated.pop()()) is not None:
                        cached.grad = None
                context._backward_pass, context._is_taken = now, False
                context._forks.clear()
            if fork:
                context._forks.add(fork)
            fork, context = context, context.parent if is_new else None  # type: ignore[assignment]

    def _receive(self, origin: Origin, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        self._join()
        gradient, contexts = gradient.detach().clone(), [self]  # torch may add to it in place.
        for context in contexts:
            sums, readers = context._sums, context._readers.get(origin, [])
            sums[origin] = sums[origin] + gradient if origin in sums else gradient
            readers[:] = [reader for reader in readers if reader(gradient)]
            if readers:
                context._is_taken = True
                context._shown.add(origin)
            contexts += context._forks
