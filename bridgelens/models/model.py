"""A loaded model: one set of weights that any number of contexts and agents share."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import BridgelensError
from .bridged import BridgeDriver, build_bridge
from .driver import Driver, user_hooks
from .rotation import Rotation
from .text import Text


@dataclass
class Usage:
    """Running totals of the work that a model has done since it was loaded."""

    tokens: int = 0
    """Computed in the first layer. One that rows or agents share counts once."""
    passes: int = 0
    stored_bytes: int = 0
    """Of keys and values written to memories, whether or not they are still held."""


class Model:
    """Made by `bl.load`."""

    # What the self-check found: how keys move, and whether a sweep can run as one pass.
    _rotation: Rotation
    _branches: bool

    def __init__(
        self, driver: Driver, tokenizer: Any, name: str, revision: str | None, envoy: Any = None
    ) -> None:
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self.n_layers = driver.sites.layers
        self.n_heads = driver.sites.heads
        self.width = driver.sites.width
        self.usage = Usage()
        self._driver = driver
        self._module: Any = driver.module
        self._envoy = envoy
        self._text = Text(tokenizer, name)
        self._vocabulary = len(self._table)
        config: Any = self._module.config
        self._limit = _context_limit(config.get_text_config())

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.n_layers} layers, {self.dtype}, on {self.device}>"

    @property
    def dtype(self) -> torch.dtype:
        return self._table.dtype

    @property
    def device(self) -> torch.device:
        return self._table.device

    @property
    def embeddings(self) -> Float[Tensor, "vocab width"]:
        """A copy of the embedding table as the first block gets it, with any scaling applied."""
        with torch.no_grad():
            return type(self._embed).forward(
                self._embed, torch.arange(self._vocabulary, device=self.device)
            )

    @property
    def fingerprint(self) -> str | None:
        """A hash of the weights, configuration, vocabulary and chat template.

        Each weight gives a sample, and the sum of all its bits, which is the same on any device.
        It is None while the model carries the user's hooks, since no hash covers what they do.
        """
        if user_hooks(getattr(self._driver, "bridge", self._module)):
            return None
        words = {} if self.tokenizer is None else self.tokenizer.get_vocab()
        template = getattr(self.tokenizer, "chat_template", None)
        about = [_settings(self._module.config), self._stop_ids, words, template]
        digest = hashlib.sha256(json.dumps(about, sort_keys=True, default=str).encode())
        for name, weight in self._module.named_parameters():
            flat = weight.detach().flatten()
            digest.update(f"{name}{tuple(weight.shape)}".encode())
            digest.update(flat[:: len(flat) // 257 + 1].float().cpu().numpy().tobytes())
            bits = flat.view(torch.int32 if flat.itemsize >= 4 else torch.uint8)
            digest.update(str(int(sum(part.sum() for part in bits.split(2**22)))).encode())
        return digest.hexdigest()

    def encode(self, text: str) -> list[int]:
        """The ids of `text` where it continues other text: no special tokens are added."""
        return self._text.continuing(text)

    def tokenize(self, *inputs: Any) -> list[int]:
        """The ids that one row of an agent holds once it is fed these inputs in turn."""
        from ..engine.inputs import encode
        from ..engine.memory import History, ids_of

        history: History = ()
        for given in inputs:
            history += (encode(self, given, history, None),)
        return ids_of(history)

    def find(self, ids: Sequence[int], text: str, *, within: str | None = None) -> list[int]:
        """The positions of the `ids` that overlap a match of `text`, as for `bl.Span`."""
        return self._text.find(ids, text, within)

    def bridge(self) -> Any:
        """A TransformerLens `TransformerBridge` on the same weights."""
        return self._bridge

    @cached_property
    def _bridge(self) -> Any:
        if isinstance(self._driver, BridgeDriver):
            return self._driver.bridge
        try:
            return build_bridge(self._module, self.tokenizer, self.name)
        except ValueError as error:
            raise BridgelensError(f"TransformerLens cannot bridge {self.name}: {error}") from error

    @property
    def _embed(self) -> Any:
        embed = self._module.get_input_embeddings()
        return getattr(embed, "original_component", embed)

    @property
    def _table(self) -> Tensor:
        return self._embed.weight

    @property
    def _stop_ids(self) -> list[int]:
        settings = getattr(self._module, "generation_config", None) or self._module.config
        ids = getattr(settings, "eos_token_id", None)
        ids = [*(ids if isinstance(ids, list) else [ids])]
        ids.append(getattr(self.tokenizer, "eos_token_id", None))
        return sorted({i for i in ids if i is not None and i < self._vocabulary})


def _settings(config: Any) -> dict[str, Any]:
    """What differs from the family's defaults, so that a key new to transformers does not count."""
    config = config.get_text_config()
    usual = config.default_config_fields()
    idle = ("_", "architectures", "dtype", "output_", "transformers_version", "use_cache")
    given = config.to_dict().items()
    return {k: v for k, v in given if v != usual.get(k) and not k.startswith(idle)}


def _context_limit(config: Any) -> int:
    """How many positions the model handles as one fixed function of its tokens.

    Past their original length, dynamic and long RoPE change the rotation of keys that are already
    stored, and couple the rows of a batch. Chunked attention changes the mask.
    """
    limits = [
        getattr(config, name, None) for name in ("max_position_embeddings", "attention_chunk_size")
    ]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
    return min((limit for limit in limits if limit), default=2**31)
