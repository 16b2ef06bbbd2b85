"""One interface to the sparse autoencoders of sae-lens, of sparsify, and of users' own classes."""

from __future__ import annotations

import json
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..errors import BridgelensError
from ..models.restoring import set_attribute

Features = Float[Tensor, "*batch feature"]
_PACKAGES = {"sae_lens": "sae-lens", "sparsify": "eai-sparsify"}


class Autoencoder:
    """It is no torch module itself, so that `bl.train` leaves the autoencoder's weights alone."""

    def __init__(self, module: Any) -> None:
        if not (
            isinstance(module, nn.Module)
            and hasattr(module, "encode")
            and hasattr(module, "decode")
        ):
            raise BridgelensError(
                f"sae must be a torch module with encode and decode, such as an SAE from sae-lens "
                f"or sparsify, not {module!r:.80}."
            )
        self.module: Any = module
        roots = (kind.__module__.partition(".")[0] for kind in type(module).__mro__)
        self.library = next((root for root in roots if root in _PACKAGES), "")
        metadata = module.cfg.metadata.to_dict() if self.library == "sae_lens" else {}  # type: ignore[union-attr,operator]
        self.processing: dict[str, Any] = metadata.get("model_from_pretrained_kwargs") or {}
        """How TransformerLens had changed the weights of the model that it was trained on."""
        self.site: str | None = metadata.get("hook_name")
        if metadata.get("hook_head_index") is not None or "Temporal" in type(module).__name__:
            raise BridgelensError(
                "An SAE must read all of a site, one token at a time. For one that reads a single "
                "head or several tokens, use bl.Hook."
            )

    def __repr__(self) -> str:
        return type(self.module).__name__

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Autoencoder) or type(other.module) is not type(self.module):
            return False
        if other.module is self.module or not self.library:
            return other.module is self.module
        ours, theirs = self._fields(), other._fields()
        pairs = zip(ours.pop("weights"), theirs.pop("weights"), strict=False)
        return ours == theirs and all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)

    def encode(self, x: Float[Tensor, "token ..."]) -> Features:
        for weight in self.module.parameters():
            set_attribute(weight, "requires_grad", False)
        x = self._to_weights(
            x if getattr(self.module, "hook_z_reshaping_mode", False) else x.flatten(1)
        )
        found = self.module.encode(x)
        if self.library == "sparsify":
            return x.new_zeros(len(x), self.module.num_latents).scatter(1, found[1], found[0].to(x))
        return found

    def decode(self, features: Features) -> Tensor:
        """It must follow `encode` of the same tokens, whose norms sae-lens keeps meanwhile."""
        if self.library == "sparsify":  # Its own decoder takes only the k largest features.
            return self._to_weights(features) @ self.module.W_dec + self.module.b_dec
        return self.module.decode(self._to_weights(features))

    def skip(self, x: Float[Tensor, "token ..."]) -> Tensor | float:
        """What a skip transcoder adds to its output."""
        matrix = getattr(self.module, "W_skip", None) if self.library else None
        return 0.0 if matrix is None else self._to_weights(x.flatten(1)) @ matrix.mT

    def _to_weights(self, x: Tensor) -> Tensor:
        return x.to(next(self.module.parameters(), x))

    def _fields(self) -> dict[str, Any]:
        """What a graph's file holds."""
        module = self.module
        if self.library == "sae_lens" and "Training" not in type(module).__name__:
            settings = module.cfg.to_dict() | {"device": "cpu"}
        elif self.library == "sparsify":
            settings = asdict(module.cfg) | {"d_in": module.d_in}
        else:
            raise BridgelensError(
                f"Graphs are saved as data only, and {self} is a class that loading could not "
                "rebuild. Use a finished SAE from sae-lens or sparsify, or add this edge in code."
            )
        names, weights = zip(*module.state_dict().items(), strict=True)
        text = json.dumps(settings, sort_keys=True)
        return {"library": self.library, "settings": text, "names": names, "weights": weights}

    @classmethod
    def _from_fields(cls, library: str, settings: str, names: Any, weights: Any) -> Self:
        package, config = _PACKAGES[library], json.loads(settings)
        if find_spec(library) is None:
            raise BridgelensError(f"This graph has an SAE, which needs `pip install {package}`.")
        # No memory is taken for the sizes that the file claims.
        if library == "sae_lens":
            from sae_lens import SAE

            module = SAE.from_dict(config | {"device": "meta"})
        else:
            from sparsify import SparseCoder, SparseCoderConfig

            module = SparseCoder(config.pop("d_in"), SparseCoderConfig(**config), device="meta")
        try:
            module.load_state_dict(dict(zip(names, weights, strict=True)), assign=True)
        except RuntimeError as error:
            raise ValueError(error) from None
        return cls(module.to("cpu"))
