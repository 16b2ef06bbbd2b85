"""Kept activations as a TransformerLens `ActivationCache`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from .engine.self_check import relative_error, tolerance
from .engine.state.gradients import Gradients
from .engine.state.kv_cache import Kept
from .engine.state.padding import pad_kept
from .errors import BridgelensError
from .model import Model
from .models.places import normalise
from .models.sites import by_key, site_name


class _NotRecorded(BridgelensError, KeyError):
    """Also a KeyError, which TransformerLens's own code expects of a cache."""


class _OneDevice(TorchFunctionMode):
    """Brings the weights of a model that is split over devices to the cache, where they meet it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        devices = {x.device for x in tree_leaves(args) if isinstance(x, Tensor)}
        if len(devices) > 1 and self._device in devices:
            args = tree_map_only(Tensor, lambda x: x.to(self._device), args)
        return func(*args, **kwargs or {})


def _on_real_tokens(method: Callable[..., Any]) -> Callable[..., Any]:
    """TransformerLens takes an entry for the same token at every site, and never for padding."""
    signature = inspect.signature(method)

    @wraps(method)
    def checked(cache: Cache, *args: Any, **kwargs: Any) -> Any:
        outer, cache._read = cache._read, []
        try:
            with _OneDevice(cache._model.device):
                result = method(cache, *args, **kwargs)
            used = set(map(id, cache._read or ()))
            read = [cache._tokens_at(site) for site, x in cache.items() if id(x) in used]
        except KeyError as error:
            if "hook_scale" not in str(error) or "ln_final" in str(error):
                raise
            raise _NotRecorded(
                f"{method.__name__} needs the scale of a norm inside a block. Record "
                "blocks.*.ln1.hook_scale and blocks.*.ln2.hook_scale too."
            ) from None
        finally:
            cache._read = None if outer is None else outer + (cache._read or [])
        _require_aligned(method.__name__, read)
        chosen = signature.bind(cache, *args, **kwargs).arguments.get("pos_slice")
        chosen = chosen if isinstance(chosen, Slice) else Slice(chosen)
        if read and chosen.mode != "identity" and (chosen.apply(read[0], dim=-1) < 0).any():
            raise BridgelensError(
                "The rows differ in length, so these positions are padding in some. To get each "
                "row's last token, record with positions=-1."
            )
        return result

    return checked


def _require_aligned(analysis: str, positions: Sequence[Tensor]) -> None:
    if any(not torch.equal(positions[0], other) for other in positions):
        raise BridgelensError(
            f"{analysis} would mix sites that were recorded at different positions. Name them all "
            "in one Record."
        )


class Cache(ActivationCache):
    """Rows are padded with zeros on the right. TransformerLens's analyses are right, or refuse."""

    positions: dict[str, Int[Tensor, "rows position"]]
    """By site, which of the agent's tokens each entry stands for, or -1 for padding."""

    def __init__(
        self,
        model: Model,
        gradients: Gradients,
        ends: Sequence[int],
        recorded: Mapping[str, Sequence[Kept]],
        written: Collection[str],
    ) -> None:
        self._written = written
        self._read: list[Tensor] | None = None
        """The activations that the analysis in progress has read."""
        activations, self.positions, self._ends = {}, {}, tuple(ends)
        named = model._backend.sites.named
        for site in dict.fromkeys([*filter(recorded.__contains__, named), *recorded]):
            activations[site], self.positions[site] = pad_kept(
                recorded[site], len(ends), site, model.device, gradients
            )
        super().__init__(activations, model)

    @property
    def model(self) -> Any:
        """The bridge that TransformerLens's analyses consult, built only if one does."""
        return self._model.bridge()

    @model.setter
    def model(self, model: Model) -> None:
        self._model = model

    def _tokens_at(self, site: str) -> Int[Tensor, "rows position"]:
        """TransformerLens adds the heads' results to a cache, from hook_z."""
        return self.positions[site if site in self.positions else site.replace("_result", "_z")]

    def __getitem__(self, key: Any) -> Tensor:
        if key != "ln_final.hook_scale" or key in self.cache_dict:
            try:
                found = super().__getitem__(key)
            except KeyError as error:
                raise _NotRecorded(f"{error} is not in the cache. Add it to a Record.") from None
            if self._read is not None:
                self._read.append(found)
            return found
        # `apply_ln=True` asks for the final norm's scale, which follows from its input.
        cfg = self.model.cfg
        x = self[site_name("resid_post", cfg.n_layers - 1)]
        return normalise(x, cfg.normalization_type.startswith("LN"), cfg.eps)[1]

    accumulated_resid = _on_real_tokens(ActivationCache.accumulated_resid)
    apply_ln_to_stack = _on_real_tokens(ActivationCache.apply_ln_to_stack)
    get_neuron_results = _on_real_tokens(ActivationCache.get_neuron_results)
    stack_activation = _on_real_tokens(ActivationCache.stack_activation)
    stack_head_results = _on_real_tokens(ActivationCache.stack_head_results)
    stack_neuron_results = _on_real_tokens(ActivationCache.stack_neuron_results)
    _decompose = _on_real_tokens(ActivationCache.decompose_resid)
    _decompose_fully = _on_real_tokens(ActivationCache.get_full_resid_decomposition)

    def _ensure_head_results(self) -> Any:
        """Where hook_result was not recorded, TransformerLens works it out from the weights."""
        for site in (site_name("result", layer) for layer in range(self._model.n_layers)):
            if site not in self.cache_dict:
                if site in self._written:
                    raise BridgelensError(f"An edge wrote at {site}. Record that site too.")
                self._require_no_adapter()
        return super()._ensure_head_results()

    def _check_neurons_expandable(self, *args: Any, **kwargs: Any) -> None:
        self._require_no_adapter()
        super()._check_neurons_expandable(*args, **kwargs)

    def _require_no_adapter(self) -> None:
        """A bridge of our own shows its weights with any adapter merged in."""
        root = self._model._root
        if root is not self._model.module and any(hasattr(x, "base_layer") for x in root.modules()):
            raise BridgelensError(
                "This analysis reads the bridge's weights, and would miss its adapter. Give "
                "bl.load the PEFT model itself, or merge the adapter."
            )

    def decompose_resid(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: str = "all",
        apply_ln: bool = False,
        pos_slice: Any = None,
        incl_embeds: bool = True,
        return_labels: bool = False,
    ) -> Any:
        if mode == "all" and incl_embeds:
            self._require_sum(layer, mlp_input, self._decompose)
        return self._decompose(
            layer, mlp_input, mode, apply_ln, pos_slice, incl_embeds, return_labels
        )

    def get_full_resid_decomposition(
        self, layer: int | None = None, mlp_input: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        self._require_sum(layer, mlp_input, partial(self._decompose_fully, expand_neurons=False))
        return self._decompose_fully(layer, mlp_input, *args, **kwargs)

    def _require_sum(
        self, layer: int | None, mlp_input: bool, parts: Callable[..., Tensor]
    ) -> None:
        """Where the residual was recorded, its parts must add up to it."""
        layer = self._decomposition_layer(layer)
        sites = [site_name("resid_pre", layer)]
        if layer == self._model.n_layers:
            sites.append(site_name("resid_post", layer - 1))
        for site in {site_name("resid_mid", layer)} if mlp_input else sites:
            total = parts(layer, mlp_input).sum(dim=0) if site in self.cache_dict else None
            if total is not None and total.shape == self[site].shape:
                real = (self.positions[site] >= 0).view(total.shape[:-1]).to(total.device)
                if relative_error(total[real], self[site][real]) > tolerance(self._model):
                    raise BridgelensError(
                        f"The parts do not add up to {site}: hook_embed was not recorded, or an "
                        "edge or a hook wrote between them. Record it, or edit the parts instead."
                    )

    def logit_attrs(
        self,
        residual_stack: Float[Tensor, "part ... width"],
        tokens: Any,
        incorrect_tokens: Any = None,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool = True,
        incl_bias: bool = False,
    ) -> Float[Tensor, "part ..."]:
        """As on a TransformerLens model whose final norm is folded into its unembedding.

        With `incl_bias`, a last part holds what the biases of those two add, so that the parts of
        a whole decomposition sum to the logit, or the logit difference.
        """
        bridge = self.model
        self._require_no_adapter()
        _require_aligned("logit_attrs", [at for s, at in self.positions.items() if not by_key(s)])
        if getattr(self._model.module.config.get_text_config(), "final_logit_softcapping", None):
            raise BridgelensError(
                "This model caps its logits, so they are no sum of parts. Patch the parts instead."
            )
        # The norm leaves a vector of mean 0 alone but for its size, which shows its gain and bias.
        signs = 1 - 2 * (torch.arange(self._model.width, device=self._model.device) % 2)
        probes = torch.stack([100 * signs, 0 * signs]).to(self._model.dtype)
        with torch.no_grad():
            whole, shift = bridge.ln_final(probes[None])[0].to(signs.device)
        scaled = self.apply_ln_to_stack(
            residual_stack, -1, False, pos_slice, batch_slice, has_batch_dim
        )
        parts = scaled * ((whole - shift) * signs).to(scaled.device)
        if incl_bias:
            parts = torch.cat([parts, shift.to(parts).expand_as(parts[:1])])

        def logit(of: Any) -> Tensor:
            ids = torch.as_tensor(bridge.to_single_token(of) if isinstance(of, str) else of)
            by_row = has_batch_dim and parts.ndim == 4 and ids.shape == parts.shape[1:2]
            ids = (ids[:, None] if by_row else ids).to(bridge.W_U.device)
            found = (parts * bridge.W_U.T[ids].detach().to(parts)).sum(dim=-1)
            if incl_bias:
                found[-1] += bridge.b_U[ids].detach().to(found)
            return found * getattr(bridge.adapter, "output_logits_scale", lambda: 1)()

        return logit(tokens) - (0 if incorrect_tokens is None else logit(incorrect_tokens))

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> Cache:
        sliced, clone = super().apply_slice_to_batch_dim(batch_slice), copy.copy(self)
        clone.cache_dict, clone.has_batch_dim = sliced.cache_dict, sliced.has_batch_dim
        chosen = batch_slice if isinstance(batch_slice, Slice) else Slice(batch_slice)
        rows = chosen.apply(torch.arange(len(self._ends))).view(-1)
        clone.positions = {site: at[rows] for site, at in self.positions.items()}
        clone._ends = tuple(self._ends[row] for row in rows)
        return clone
