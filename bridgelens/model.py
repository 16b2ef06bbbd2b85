"""A loaded model: one set of weights that any number of contexts and agents share."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .engine.inputs.encoding import encode
from .engine.passes.interleaving import may_wait
from .engine.self_check import checked_bridge, examine
from .engine.state.edge import Edge
from .engine.state.kv_cache import History, ids_of, length, truncate
from .engine.state.state import State
from .errors import BridgelensError
from .models.backend import user_hooks
from .models.fingerprint import active_settings, weights_version
from .models.loaded import LOADED_MODULES, Loaded
from .models.module_map import all_modules
from .models.restoring import lock_models, restoring


class Model(Loaded):
    """A model that has passed its self-check. `bl.load` makes it.

    Its `usage` has running totals of the tokens, passes and stored bytes of its calls.

    Args:
        root: A transformers model, or a bridge around one.
        tokenizer: Its tokenizer, or None.
        name: The name or folder that it was loaded by.
        revision: The commit of its files on the Hub, if known.
        envoy: The nnsight model around it, if the user holds one.

    Example:
        >>> model.n_layers, model.n_heads, model.width
        (12, 12, 768)
    """

    def __init__(
        self, root: Any, tokenizer: Any, name: str, revision: str | None, envoy: Any = None
    ) -> None:
        super().__init__(root, tokenizer, name, revision, envoy)
        self._checked: list[object] = []
        """The model's structure at its last self-check."""
        self._bridged: tuple[Any, object] | None = None
        """The bridge that was built on the weights, and the model's state at the time."""
        self._catch_up()
        self._version_at_load = self._version

    def tokenize(self, *inputs: Any) -> list[int]:
        """The ids that one row of an agent holds once it is fed these inputs in turn.

        Args:
            inputs: Each is text, chat messages, token ids or embeddings.

        Example:
            >>> model.tokenize("Monday,", " Tuesday")
            [23810, 11, 3431]
        """

        history: History = ()
        for given in inputs:
            chunk = encode(self, given, history, None)
            history = (*truncate(history, length(history) - chunk.replaces), chunk)
        return ids_of(history)

    def str_tokens(self, *inputs: Any) -> list[str]:
        """The text of each token that `tokenize` gives.

        Args:
            inputs: Each is text, chat messages, token ids or embeddings.

        Example:
            >>> model.str_tokens("Monday, Tuesday")
            ['Monday', ',', ' Tuesday']
        """
        return self._token_texts(self.tokenize(*inputs))

    def refusal(self, edge: Edge) -> str | None:
        """Returns the reason why this model does not support an edge, or None if it does.

        Args:
            edge: Such as `bl.Mask("A", 0)`.

        Example:
            >>> model.refusal(bl.Mask("A", 0)) is None
            True
        """
        try:
            State.on(self).enter([edge])
        except BridgelensError as error:
            return str(error).removeprefix(f"{edge}: ")
        return None

    def bridge(self) -> Any:
        """A TransformerLens `TransformerBridge` on the same weights."""
        if self._root is not self.module:
            return self._root
        self._catch_up()
        if self._bridged is None or self._bridged[1] != self._version:
            self._bridged = checked_bridge(self), self._version
            self._bridge_hooks = len(user_hooks(self._bridged[0]))  # Some have hooks of their own.
            LOADED_MODULES.update([self._bridged[0], self._bridged[0].original_model])
        return self._bridged[0]

    def untrained(self, seed: int) -> Model:
        """A model of this one's shape, tokenizer and template, with weights as before training.

        They are drawn on the CPU, so that a seed gives the same model on any device.

        Args:
            seed: What the weights are drawn from.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            config = copy.deepcopy(self.module.config)
            module = type(self.module)._from_config(config, dtype=self.dtype)
        module.generation_config = copy.deepcopy(self.module.generation_config)
        clone = Model(module.to(self.device).eval(), self.tokenizer, f"untrained {self.name}", None)
        clone.usage = self.usage
        return clone.with_template(self.template.variables, self.date)

    def _attach(self) -> None:
        """Readies the model for a call, until the caller ends."""
        is_shared = may_wait(self)
        self._catch_up()
        if self._bridged and len(user_hooks(self._bridged[0])) > self._bridge_hooks:
            raise BridgelensError(
                "model.bridge() carries a hook, which only the bridge's own calls would run. Take "
                "it off with reset_hooks(), and add it to ctx.hooks(agent) or as a bl.Hook edge."
            )
        if not is_shared:
            self._backend.attach()

    @restoring
    def _catch_up(self) -> None:
        """Runs the self-check, at first and whenever the model's modules or config change."""
        lock_models()
        settings, parts = active_settings(self.module.config), all_modules(self._root)
        if [settings, self._vocabulary, parts] != self._checked:
            examine(self)
            self._checked = [copy.deepcopy(settings), self._vocabulary, parts]
        self._version = self._checked[0], weights_version(parts)
