"""A model's weights, text and template, and what the self-check found out about them."""

from __future__ import annotations

import copy
import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Self
from weakref import WeakSet

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn

from ..errors import BridgelensError
from .backend import Backend, user_hooks
from .fingerprint import fingerprint, identity
from .module_map import device_of, layer_stack
from .rotation import Rotation
from .template import Template
from .text import Text

LOADED_MODULES: WeakSet[nn.Module] = WeakSet()
"""Every model that was loaded, and every bridge around one."""


@dataclass
class Usage:
    """Running totals of the work that a model has done since it was loaded."""

    tokens: int = 0
    """One that rows or agents share in all layers counts once."""
    passes: int = 0
    stored_bytes: int = 0
    """Of keys and values written to KV caches, whether or not they are still held."""


def same_weights(found: str, stored: str) -> bool:
    """Compares identities. One that was stored without its adapters' switches cannot show them."""
    return found.rpartition("(")[2].startswith(stored.rpartition("(")[2].removesuffix(")"))


class Loaded:
    """The part of a `Model` that the engine runs on."""

    # What the self-check found: how to run the model, how keys move, whether tokens can join a
    # pass between layers, and the length of the context.
    _backend: Backend
    _rotation: Rotation
    _joins_late: bool = False
    _limit: int
    _version: object
    """The state of the weights and the config, as of the latest call."""
    _version_at_load: object = None
    _compiled: dict[Any, Any] | None = None
    """If decoding steps are compiled, the latest graphs."""

    def __init__(
        self, root: Any, tokenizer: Any, name: str, revision: str | None, envoy: Any = None
    ) -> None:
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self.usage = Usage()
        self._root = root
        """A transformers model, or the bridge that the user holds around it."""
        self.module: Any = getattr(root, "original_model", root)
        LOADED_MODULES.update([root, self.module])
        self._envoy = envoy
        self.text = Text(tokenizer, name)
        self.template = Template(self.text)

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.n_layers} layers, {self.dtype}, on {self.device}>"

    @property
    def n_layers(self) -> int:
        return self._backend.sites.layers

    @property
    def n_heads(self) -> int:
        return self._backend.sites.heads

    @property
    def width(self) -> int:
        return self._backend.sites.width

    @property
    def dtype(self) -> torch.dtype:
        return self._table.dtype

    @property
    def device(self) -> torch.device:
        return device_of(self._embed)

    @property
    def _layer_devices(self) -> list[torch.device]:
        return [device_of(block) for block in layer_stack(self.module)]

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        """The variables that the chat template is given."""
        return copy.deepcopy(self.template.variables)

    @property
    def date(self) -> datetime.date:
        """The day that the chat template's clock shows."""
        return self.template.date

    @property
    def embeddings(self) -> Float[Tensor, "vocab width"]:
        """A copy of the embedding table as the first block gets it, with any scaling applied."""
        with torch.no_grad():
            ids = torch.arange(self._vocabulary, device=self.device)
            with align_module_device(self._embed):
                return self._backend.after_embed(type(self._embed).forward(self._embed, ids))

    @property
    def fingerprint(self) -> str | None:
        """A hash of the weights, adapters, configuration, vocabulary and chat template.

        It is the same on any device. It is None while the model carries the user's hooks, since no
        hash covers what they do.
        """
        return self._hash(self.template.settings)

    @property
    def checkpoint_fingerprint(self) -> str | None:
        """The same as `fingerprint`, but without the chat template's variables and date."""
        return self._hash({})

    @property
    def tokens_read(self) -> float:
        """Like `usage.tokens`, but it also rises during a pass, as a progress bar needs."""
        return self._backend.tokens_read

    def encode(self, text: str) -> list[int]:
        """The ids of `text` where it continues other text: no special tokens are added.

        Args:
            text: Any text.

        Example:
            >>> model.encode(" Tuesday")
            [3431]
        """
        return self.text.continuation_ids(text)

    def decode(self, ids: Sequence[int]) -> str:
        """The text that the ids add to other text, with any space that they begin with.

        Args:
            ids: One row of token ids.

        Example:
            >>> model.decode([3431])
            ' Tuesday'
        """
        return self.text.decode(ids)

    def _token_texts(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. A character that is split between tokens goes with the last."""
        texts: list[str] = []
        for is_embedding, group in groupby(ids, key=lambda token: token < 0):
            run = list(group)
            if is_embedding or self.tokenizer is None:
                texts += ["<embedding>" if is_embedding else str(token) for token in run]
            else:
                spelling = self.text.spell(run)
                texts += [spelling.text[a:b] for a, b in pairwise([0, *spelling.finished])]
        return texts

    def find(self, ids: Sequence[int], text: str, *, within: str | None = None) -> list[int]:
        """The positions of the `ids` that overlap a match of `text`, as for `bl.Span`.

        Args:
            ids: One row of token ids.
            text: What to look for in their text.
            within: Text that must surround a match.

        Example:
            >>> model.find(model.tokenize("Monday, Tuesday"), "Tuesday")
            [2]
        """
        return self.text.find(ids, text, within)

    def _hash(self, template_settings: Mapping[str, Any]) -> str | None:
        if user_hooks(self._root):
            return None
        words = {} if self.tokenizer is None else self.tokenizer.get_vocab()
        template = getattr(self.tokenizer, "chat_template", None)
        settings = filter(None, [template_settings])
        return fingerprint(self.module, self.stop_ids, words, template, *settings)

    @property
    def identity(self) -> str:
        """How something that was fitted to these weights names them."""
        return f"{self.name} ({identity(self.module)})"

    @property
    def rounding_note(self) -> str:
        """What an error about other weights must add for this model's dtype."""
        is_half = self.dtype == torch.float16
        return " In float16 the same weights may count as others." if is_half else ""

    def require_identity(self, wanted: str, or_else: str = "") -> None:
        """Raises an error unless these are the weights that something was fitted to.

        Args:
            wanted: The `identity` that was stored with it.
            or_else: Another remedy, for the error's message.
        """
        if not same_weights(found := self.identity, wanted):
            raise BridgelensError(
                f"it was fitted to the weights of {wanted}, and here it meets {found}. Use that "
                f"model, with any adapter switched as it was, or fit it again.{or_else}"
                f"{self.rounding_note}"
            )

    def with_template(self, variables: Mapping[str, Any] | None, date: Any = None) -> Self:
        """Returns a model on the same weights whose chat template gets other settings.

        Args:
            variables: Added to `chat_template_kwargs`.
            date: The day that the template's clock shows. By default, this model's.
        """
        clone = copy.copy(self)
        more = self.template.variables | dict(variables or {})
        clone.template = Template(self.text, more, date or self.date)
        return clone

    @property
    def _vocabulary(self) -> int:
        return len(self._table)

    @property
    def _embed(self) -> Any:
        embed = self.module.get_input_embeddings()
        return getattr(embed, "original_component", embed)

    @property
    def _table(self) -> Tensor:
        return self._embed.weight

    @property
    def stop_ids(self) -> list[int]:
        """The model's own stop tokens. To add one, generate with `stop=[*model.stop_ids, id]`."""
        settings = getattr(self.module, "generation_config", None) or self.module.config
        ids = getattr(settings, "eos_token_id", None)
        ids = [*(ids if isinstance(ids, list | tuple) else [ids])]
        ids.append(getattr(self.tokenizer, "eos_token_id", None))
        return sorted({i for i in ids if i is not None and 0 <= i < self._vocabulary})
